//! Who makes way for whom. Preemptible tasks do for any other work that cannot otherwise start, and for
//! preemptible work that is owed what they have borrowed. Ordinary jobs do for urgent work, and a task that
//! has left its GPUs idle for too long does for any.

mod quota;
mod victims;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use bus_schema::Milli;
use bus_schema::internal::LaunchId;

pub use self::quota::under_quota;
use self::victims::{
    Leaving, Loan, Victim, by_least_harm, harm, lenders, loan, note_leaving, told,
};
pub use self::victims::{has_idle_holder, overstay};
use crate::core::policy::space::Space;
use crate::core::policy::view::RequestView;
use crate::core::policy::{fair_share, fit, holds, view};
use crate::core::state::State;
use crate::core::state::agent::TrackedAllocation;
use crate::core::state::keys::{AgentKey, RequestKey};

/// So many agents that could make room are compared, besides two for each slot.
const COMPARED: usize = 64;

/// The tasks on one agent that must end for a request to have `slots` there, each with what it is told.
pub struct Eviction {
    pub agent: AgentKey,
    pub slots: u64,
    pub victims: Vec<(LaunchId, String)>,
}

#[derive(Default)]
pub struct Plan {
    pub evictions: Vec<Eviction>,
    /// How many of its slots end no ordinary job.
    pub gentle_slots: u64,
    /// As in [`bus_schema::internal::Availability`].
    pub least_harm: [u32; 3],
}

impl Plan {
    pub fn slots(&self) -> u64 {
        self.evictions.iter().map(|eviction| eviction.slots).sum()
    }
}

struct Choice<'a> {
    slots: u64,
    victims: Vec<Victim<'a>>,
}

/// The fewest and youngest tasks whose end gives the request up to `most` slots on this agent. None
/// is of a higher [`Loan::degree`] than given.
fn eviction<'a>(
    state: &'a State,
    view: &RequestView<'_>,
    key: AgentKey,
    (most, degree): (u64, usize),
    elsewhere: &Leaving,
) -> Option<Choice<'a>> {
    let agent = &state.fleet[key];
    let shape = view.shape;
    let is_claimed = holds::binding_hold(state, agent, view).is_some_and(|hold| hold.reclaiming);
    if is_claimed || fit::admits(state, view, key).is_err() {
        return None;
    }
    let mut tasks: Vec<_> = agent.launches.iter().map(|(&id, tracked)| (id, &**tracked)).collect();
    tasks.sort_by_key(by_least_harm);
    let (mut victims, mut leaving) = (Vec::new(), Leaving::new());
    for (id, tracked) in tasks {
        let loan = loan(state, view, agent, tracked, &[elsewhere, &leaving]);
        let Some(loan) = loan.filter(|it| it.degree() <= degree) else { continue };
        if !matches!(loan, Loan::Returning | Loan::IdleGuarantee) {
            note_leaving(state, &mut leaving, tracked);
        }
        victims.push((id, tracked, loan));
    }
    victims.sort_by_key(|(.., loan)| loan.degree());
    let slots_without = |victims: &mut dyn Iterator<Item = &TrackedAllocation>| {
        let mut space = Space::free(agent, shape);
        victims.for_each(|tracked| space.add(agent, shape, &tracked.assigned));
        fit::narrow(state, view, agent, space).map_or(0, |space| space.slots(&shape.resources))
    };
    let slots = slots_without(&mut victims.iter().map(|&(_, tracked, _)| tracked)).min(most);
    if slots == 0 {
        return None;
    }
    let enough_of = |mut victims: Vec<Victim<'a>>| {
        let prefixes: Vec<usize> = (0..victims.len()).collect();
        let first = |count: usize| slots_without(&mut victims[..count].iter().map(|it| it.1));
        victims.truncate(prefixes.partition_point(|&count| first(count) < slots));
        for spared in (0..victims.len()).rev() {
            let others = victims.iter().enumerate().filter(|&(at, _)| at != spared);
            if slots_without(&mut others.map(|(_, victim)| victim.1)) >= slots {
                victims.remove(spared);
            }
        }
        victims
    };
    // One large task may do what takes several young ones.
    let mut largest_first = victims.clone();
    largest_first.sort_by_key(|(_, tracked, loan)| {
        let size = fair_share::size(&state.accounts.shares, &tracked.assigned.resources);
        (loan.degree(), tracked.gang, Reverse(size))
    });
    let victims = [victims, largest_first].map(enough_of).into_iter().min_by_key(|it| harm(it))?;
    Some(Choice { slots, victims })
}

/// How the request could have up to `wanted` slots, by what is free and what can be taken back,
/// with the least harm first.
pub fn plan_evictions<Free: Iterator<Item = AgentKey>>(
    state: &State,
    key: RequestKey,
    wanted: u64,
    free_agents: impl FnOnce() -> Free,
) -> Plan {
    let (request, view) = (&state.requests[key], view::of(state, key));
    let is_gang = request.shape.gang.is_some();
    // Other preemptible work can be owed only headroom, a guarantee, or what it holds itself.
    let asks_loans_back = !view.shape.preemptible
        || view.shape.resources.gpus > Milli::ZERO
        || guaranteed_slots(state, key).is_some();
    let lenders = || lenders(state, &view, asks_loans_back);
    let has_lender = lenders().next().is_some()
        || request.held.iter().any(|agent| state.fleet.lenders.contains(agent));
    if wanted == 0 || !(has_lender || is_gang) {
        return Plan::default();
    }
    let evicted = &state.fleet.leaving;

    // Room that is free counts for a gang, which cannot take it until there is enough.
    let free = is_gang.then(free_agents).into_iter().flatten();
    let mut seen = BTreeSet::new();
    let agents = request.held.iter().copied().chain(free).chain(lenders());
    let worst = Loan::Urgency.degree();
    let rank = |agent: AgentKey| {
        let (counts, age) = harm(&eviction(state, &view, agent, (1, worst), evicted)?.victims);
        Some((counts, !request.held.contains(&agent), age, agent))
    };
    let ranked = agents.filter(|&agent| seen.insert(agent)).filter_map(rank);
    let mut ranked: Vec<_> = ranked.take(COMPARED + 2 * wanted as usize).collect();
    ranked.sort_unstable();

    // A guarantee is no ground for taking back more than is left of it.
    let wanted =
        guaranteed_slots(state, key).filter(|_| !is_gang).map_or(wanted, |it| it.min(wanted));
    // Evictions that are under way keep their size first, or a new plan would add to the harm.
    let under_way = request.held.iter().filter_map(|&agent| {
        let hold = state.fleet[agent].hold.as_ref().filter(|hold| hold.reclaiming)?;
        Some((agent, u64::from(hold.slots), worst))
    });
    let ranked = &ranked;
    let by_degree =
        (0..=worst).flat_map(|degree| ranked.iter().map(move |it| (it.3, u64::MAX, degree)));
    let mut choices: BTreeMap<AgentKey, Choice<'_>> = BTreeMap::new();
    let (mut slots, mut gentle_slots) = (0, 0);
    // What is evicted already, and the victims of all choices.
    let mut all_leaving = evicted.clone();
    // Only guarantees care what leaves.
    let has_guarantees = !state.accounts.quotas.guaranteed.is_empty();
    let count = |leaving: &mut Leaving, choice: &Choice<'_>, counts: bool| {
        let victims = choice.victims.iter().take_while(|_| has_guarantees);
        for (_, tracked, _) in victims.filter(|it| it.1.evicted.is_none()) {
            let sum = leaving.entry(state.accounts[tracked.tenant].role.clone()).or_default();
            if counts {
                *sum += &tracked.assigned.resources
            } else {
                *sum -= &tracked.assigned.resources
            }
        }
    };
    for (agent, most, degree) in under_way.chain(by_degree) {
        if slots == wanted {
            break;
        }
        let had = choices.get(&agent).map_or(0, |choice| choice.slots);
        choices.get(&agent).into_iter().for_each(|own| count(&mut all_leaving, own, false));
        let bounds = (most.min(had + wanted - slots), degree);
        let choice = eviction(state, &view, agent, bounds, &all_leaving);
        if let Some(choice) = choice.filter(|choice| choice.slots > had) {
            let is_gentle = choice.victims.iter().all(|it| it.2.degree() < worst);
            slots += choice.slots - had;
            gentle_slots += if is_gentle { choice.slots - had } else { 0 };
            choices.insert(agent, choice);
        }
        choices.get(&agent).into_iter().for_each(|own| count(&mut all_leaving, own, true));
    }
    let spell_out = |(agent, Choice { slots, victims })| {
        let victims = victims.into_iter().filter_map(|victim| told(state, &view, victim)).collect();
        Eviction { agent, slots, victims }
    };
    let least_harm = ranked.iter().map(|it| it.0).find(|harm| *harm != [0; 3]).unwrap_or_default();
    Plan { evictions: choices.into_iter().map(spell_out).collect(), gentle_slots, least_harm }
}

/// If a guarantee is the request's ground for preempting: the slots that are left of it.
pub fn guaranteed_slots(state: &State, key: RequestKey) -> Option<u64> {
    let view = view::of(state, key);
    let left = crate::core::policy::quota::guaranteed_slots(
        &state.accounts.quotas,
        view.account,
        view.least_task,
    );
    left.filter(|_| view.shape.preemptible).map(|(_, slots)| slots)
}
