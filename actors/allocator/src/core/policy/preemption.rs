//! Takes back what was lent to preemptible tasks: headroom, unused guarantees and held resources.
//! Nothing else is ever preempted.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use bus_schema::internal::LaunchId;
use bus_schema::{Milli, Resources, RoleName};

use crate::core::policy::space::Space;
use crate::core::policy::view::RequestView;
use crate::core::policy::{fit, headroom, holds, quota, view};
use crate::core::state::State;
use crate::core::state::agent::{Agent, TrackedAllocation};
use crate::core::state::keys::{AgentKey, RequestKey};

/// By role, what its tasks hold that are being evicted or are about to be.
type Leaving = BTreeMap<RoleName, Resources>;

#[derive(Clone, Copy)]
enum Loan<'a> {
    Headroom,
    Guarantee(&'a RoleName),
    Hold,
    /// It is ending already.
    Returning,
}

/// The tasks on one agent that must end for a request to have `slots` there.
pub struct Eviction {
    pub agent: AgentKey,
    pub slots: u64,
    pub victims: Vec<(LaunchId, String)>,
}

fn note_leaving(state: &State, leaving: &mut Leaving, tracked: &TrackedAllocation) {
    let role = state.accounts[tracked.tenant].role.clone();
    *leaving.entry(role).or_default() += &tracked.assigned.resources;
}

/// What this task has borrowed that the request may ask back.
fn loan<'a>(
    state: &'a State,
    view: &RequestView<'_>,
    agent: &Agent,
    tracked: &TrackedAllocation,
    leaving: &Leaving,
) -> Option<Loan<'a>> {
    let shape = view.shape;
    let quotas = &state.accounts.quotas;
    let task = &tracked.assigned.resources;
    if !tracked.preemptible {
        return None;
    }
    if tracked.evicted.is_some() {
        return Some(Loan::Returning);
    }
    if tracked.backfilled
        && agent.hold.as_ref().is_some_and(|hold| Some(hold.request) == view.request)
    {
        return Some(Loan::Hold);
    }
    if shape.resources.gpus > Milli::ZERO && task.gpus == Milli::ZERO {
        let kept = headroom::now(agent, agent.idle_gpu_count(), &state.accounts.cluster);
        if !kept.fits_in(&agent.machine.total.minus(&agent.used)) {
            return Some(Loan::Headroom);
        }
    }
    // It would be borrowing the headroom of the GPUs that it freed, and the two would evict each other for ever.
    if shape.preemptible && shape.resources.gpus == Milli::ZERO && task.gpus > Milli::ZERO {
        return None;
    }
    // A guarantee that cannot cover a whole gang is no ground for clearing room for a part of it.
    let needed =
        shape.gang.map_or(1, |size| if view.orders.take > 0 { view.orders.take } else { size });
    let (owner, _) = quota::guaranteed_slots(quotas, view.account, &shape.resources)
        .filter(|&(_, slots)| slots >= needed.into())?;
    let tenant = &state.accounts[tracked.tenant];
    let borrowed = !tenant.role.is_within(owner)
        && !quota::is_covered(quotas, tenant.account, task, &shape.role, leaving);
    borrowed.then_some(Loan::Guarantee(owner))
}

/// The fewest and youngest tasks whose end gives the request up to `most` slots on this agent.
fn eviction(
    state: &State,
    view: &RequestView<'_>,
    key: AgentKey,
    most: u64,
    mut leaving: Leaving,
) -> Option<Eviction> {
    let agent = &state.fleet[key];
    let shape = view.shape;
    if fit::admits(state, view, key).is_err() || holds::binding_hold(state, agent, view).is_some() {
        return None;
    }
    let mut youngest_first: Vec<_> =
        agent.launches.iter().map(|(id, tracked)| (id, &**tracked)).collect();
    youngest_first
        .sort_by_key(|&(&id, tracked)| (tracked.evicted.is_none(), Reverse((tracked.started, id))));
    let mut victims = Vec::new();
    for (&id, tracked) in youngest_first {
        let Some(loan) = loan(state, view, agent, tracked, &leaving) else { continue };
        if !matches!(loan, Loan::Returning) {
            note_leaving(state, &mut leaving, tracked);
        }
        victims.push((id, tracked, loan));
    }
    let slots_without = |victims: &mut dyn Iterator<Item = &TrackedAllocation>| {
        let mut space = Space::free(agent, shape);
        victims.for_each(|tracked| space.add(agent, shape, &tracked.assigned));
        fit::narrow(state, view, agent, space).map_or(0, |space| space.slots(&shape.resources))
    };
    let slots = slots_without(&mut victims.iter().map(|&(_, tracked, _)| tracked)).min(most);
    if slots == 0 {
        return None;
    }
    let prefixes: Vec<usize> = (0..victims.len()).collect();
    let first =
        |count: usize| slots_without(&mut victims[..count].iter().map(|&(_, tracked, _)| tracked));
    victims.truncate(prefixes.partition_point(|&count| first(count) < slots));
    for spared in (0..victims.len()).rev() {
        let others = victims.iter().enumerate().filter(|&(at, _)| at != spared);
        if slots_without(&mut others.map(|(_, &(_, tracked, _))| tracked)) >= slots {
            victims.remove(spared);
        }
    }
    let told = |(id, _, loan): (LaunchId, _, Loan<'_>)| {
        let lent = match loan {
            Loan::Headroom => "resources that are kept for GPU tasks".to_owned(),
            Loan::Guarantee(role) => format!("part of the guarantee of role {role}"),
            Loan::Hold => "resources that were held for a bigger request".to_owned(),
            Loan::Returning => return None,
        };
        Some((
            id,
            format!(
                "preempted: it had borrowed {lent}, and the owner now needs {}",
                shape.resources
            ),
        ))
    };
    Some(Eviction { agent: key, slots, victims: victims.into_iter().filter_map(told).collect() })
}

/// How the request could have up to `wanted` slots, by what is free and what can be taken back,
/// with the least harm first.
pub fn plan_evictions(
    state: &State,
    key: RequestKey,
    wanted: u64,
    free_agents: impl FnOnce() -> Vec<AgentKey>,
) -> Vec<Eviction> {
    if state.fleet.lenders.is_empty()
        && state.requests[key].shape.gang.is_none()
        && state.requests[key].held.is_empty()
    {
        return Vec::new();
    }
    let view = view::of(state, key);
    let request = &state.requests[key];
    let quotas = &state.accounts.quotas;
    let guaranteed = quota::guaranteed_slots(quotas, view.account, &request.shape.resources)
        .map(|(_, slots)| slots);
    let lenders = state.fleet.lenders.iter().copied();
    // Room that is free counts for a gang, which cannot take it until there is enough.
    let open = request.shape.gang.map(|_| free_agents()).into_iter().flatten();
    let agents = lenders.chain(open.filter(|agent| !state.fleet.lenders.contains(agent)));
    let mut evicted = Leaving::new();
    let lent = state.fleet.lenders.iter().flat_map(|&agent| state.fleet[agent].launches.values());
    lent.filter(|tracked| tracked.evicted.is_some())
        .for_each(|tracked| note_leaving(state, &mut evicted, tracked));
    let harm = |agent: AgentKey| {
        let harm = eviction(state, &view, agent, 1, evicted.clone())?.victims.len();
        Some((!request.held.contains(&agent), harm, agent))
    };
    let mut ranked: Vec<_> = agents.filter_map(harm).collect();
    ranked.sort_unstable_by_key(|&(unheld, harm, agent)| (harm, unheld, agent));

    // A guarantee is no ground for taking back more than is left of it.
    let mut left = match guaranteed {
        Some(slots) if request.shape.gang.is_none() => wanted.min(slots),
        _ => wanted,
    };
    // Evictions that are under way keep their size first, or a new plan would add to the harm.
    let under_way = request.held.iter().filter_map(|&agent| {
        let hold = state.fleet[agent].hold.as_ref().filter(|hold| hold.reclaiming)?;
        Some((agent, u64::from(hold.slots)))
    });
    let mut plan: BTreeMap<AgentKey, Eviction> = BTreeMap::new();
    for (agent, most) in under_way.chain(ranked.into_iter().map(|(_, _, agent)| (agent, u64::MAX)))
    {
        let had = plan.get(&agent).map_or(0, |eviction| eviction.slots);
        if left == 0 {
            break;
        }
        let mut leaving = evicted.clone();
        for other in plan.values().filter(|other| other.agent != agent) {
            let launches = &state.fleet[other.agent].launches;
            let victims = other.victims.iter().filter_map(|(launch, _)| launches.get(launch));
            victims.for_each(|tracked| note_leaving(state, &mut leaving, tracked));
        }
        if let Some(eviction) = eviction(state, &view, agent, most.min(had + left), leaving) {
            left = had + left - eviction.slots;
            plan.insert(agent, eviction);
        }
    }
    plan.into_values().collect()
}
