//! Takes back what was lent to preemptible tasks: headroom, unused guarantees and held resources.
//! Nothing else is ever preempted.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use bus_schema::internal::{KillOrder, LaunchId, LaunchRef, Post, Time, ToAgent};
use bus_schema::v1::Reason;
use bus_schema::{Milli, Resources, RoleName, Seconds};

use super::access::{Seeker, Space};
use super::agent::{Agent, Placed};
use super::fleet::AgentKey;
use super::framework::RequestKey;
use super::glance::Glance;
use super::{Allocator, clamp, headroom};

/// The borrower does not get to choose how long the owner waits.
const LONGEST_GRACE: Seconds = Seconds::new(120);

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
    agent: AgentKey,
    pub slots: u64,
    victims: Vec<(LaunchId, String)>,
}

/// By role, what its tasks hold that are being evicted or are about to be.
type Leaving = BTreeMap<RoleName, Resources>;

impl Allocator {
    fn note_leaving(&self, leaving: &mut Leaving, placed: &Placed) {
        let role = self.accounts[placed.tenant].role.clone();
        *leaving.entry(role).or_default() += &placed.lot.resources;
    }

    /// What this task has borrowed that the request may ask back.
    fn loan(
        &self,
        seeker: &Seeker<'_>,
        agent: &Agent,
        placed: &Placed,
        leaving: &Leaving,
    ) -> Option<Loan<'_>> {
        let (shape, quotas, task) = (seeker.shape, &self.accounts.quotas, &placed.lot.resources);
        if !placed.preemptible {
            return None;
        }
        if placed.evicted.is_some() {
            return Some(Loan::Returning);
        }
        if placed.backfilled
            && agent.hold.as_ref().is_some_and(|hold| Some(hold.request) == seeker.request)
        {
            return Some(Loan::Hold);
        }
        if shape.resources.gpus > Milli::ZERO && task.gpus == Milli::ZERO {
            let kept = headroom::now(agent, agent.idle_gpu_count(), &self.accounts.cluster);
            if !kept.fits_in(&agent.machine.total.minus(&agent.used)) {
                return Some(Loan::Headroom);
            }
        }
        // It would be borrowing the headroom of the GPUs that it freed, and the two would evict each other for ever.
        if shape.preemptible && shape.resources.gpus == Milli::ZERO && task.gpus > Milli::ZERO {
            return None;
        }
        // A guarantee that cannot cover a whole gang is no ground for clearing room for a part of it.
        let needed = shape
            .gang
            .map_or(1, |size| if seeker.orders.take > 0 { seeker.orders.take } else { size });
        let (owner, _) = quotas
            .guaranteed_slots(seeker.account, &shape.resources)
            .filter(|&(_, slots)| slots >= needed.into())?;
        let tenant = &self.accounts[placed.tenant];
        let borrowed = !tenant.role.is_within(owner)
            && !quotas.is_covered(tenant.account, task, &shape.role, leaving);
        borrowed.then_some(Loan::Guarantee(owner))
    }

    /// The fewest and youngest tasks whose end gives the request up to `most` slots on this agent.
    fn eviction(
        &self,
        seeker: &Seeker<'_>,
        key: AgentKey,
        most: u64,
        mut leaving: Leaving,
    ) -> Option<Eviction> {
        let (agent, shape) = (&self.fleet[key], seeker.shape);
        if self.admits(seeker, key).is_err() || self.binding_hold(agent, seeker).is_some() {
            return None;
        }
        let mut youngest_first: Vec<_> =
            agent.launches.iter().map(|(id, placed)| (id, &**placed)).collect();
        youngest_first.sort_by_key(|&(&id, placed)| {
            (placed.evicted.is_none(), Reverse((placed.started, id)))
        });
        let mut victims = Vec::new();
        for (&id, placed) in youngest_first {
            let Some(loan) = self.loan(seeker, agent, placed, &leaving) else { continue };
            if !matches!(loan, Loan::Returning) {
                self.note_leaving(&mut leaving, placed);
            }
            victims.push((id, placed, loan));
        }
        let slots_without = |victims: &mut dyn Iterator<Item = &Placed>| {
            let mut space = Space::free(agent, shape);
            victims.for_each(|placed| space.add(agent, shape, &placed.lot));
            self.narrow(seeker, agent, space).map_or(0, |space| space.slots(&shape.resources))
        };
        let slots = slots_without(&mut victims.iter().map(|&(_, placed, _)| placed)).min(most);
        if slots == 0 {
            return None;
        }
        let prefixes: Vec<usize> = (0..victims.len()).collect();
        let first = |count: usize| {
            slots_without(&mut victims[..count].iter().map(|&(_, placed, _)| placed))
        };
        victims.truncate(prefixes.partition_point(|&count| first(count) < slots));
        for spared in (0..victims.len()).rev() {
            let others = victims.iter().enumerate().filter(|&(at, _)| at != spared);
            if slots_without(&mut others.map(|(_, &(_, placed, _))| placed)) >= slots {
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
        Some(Eviction {
            agent: key,
            slots,
            victims: victims.into_iter().filter_map(told).collect(),
        })
    }

    /// How the request could have up to `wanted` slots, by what is free and what can be taken back,
    /// with the least harm first.
    pub(super) fn plan_evictions(&self, key: RequestKey, wanted: u64) -> Vec<Eviction> {
        if self.fleet.lenders.is_empty()
            && self.requests[key].shape.gang.is_none()
            && self.requests[key].held.is_empty()
        {
            return Vec::new();
        }
        let (seeker, request) = (self.seeker(key), &self.requests[key]);
        let quotas = &self.accounts.quotas;
        let guaranteed = quotas
            .guaranteed_slots(seeker.account, &request.shape.resources)
            .map(|(_, slots)| slots);
        let lenders = self.fleet.lenders.iter().copied();
        // Room that is free counts for a gang, which cannot take it until there is enough.
        let open = request
            .shape
            .gang
            .map(|_| self.places(&seeker, 0, 0))
            .into_iter()
            .flatten()
            .map(Glance::key);
        let agents = lenders.chain(open.filter(|agent| !self.fleet.lenders.contains(agent)));
        let mut evicted = Leaving::new();
        let lent = self.fleet.lenders.iter().flat_map(|&agent| self.fleet[agent].launches.values());
        lent.filter(|placed| placed.evicted.is_some())
            .for_each(|placed| self.note_leaving(&mut evicted, placed));
        let harm = |agent: AgentKey| {
            let harm = self.eviction(&seeker, agent, 1, evicted.clone())?.victims.len();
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
            let hold = self.fleet[agent].hold.as_ref().filter(|hold| hold.reclaiming)?;
            Some((agent, u64::from(hold.slots)))
        });
        let mut plan: BTreeMap<AgentKey, Eviction> = BTreeMap::new();
        for (agent, most) in
            under_way.chain(ranked.into_iter().map(|(_, _, agent)| (agent, u64::MAX)))
        {
            let had = plan.get(&agent).map_or(0, |eviction| eviction.slots);
            if left == 0 {
                break;
            }
            let mut leaving = evicted.clone();
            for other in plan.values().filter(|other| other.agent != agent) {
                let launches = &self.fleet[other.agent].launches;
                let victims = other.victims.iter().filter_map(|(launch, _)| launches.get(launch));
                victims.for_each(|placed| self.note_leaving(&mut leaving, placed));
            }
            if let Some(eviction) = self.eviction(&seeker, agent, most.min(had + left), leaving) {
                left = had + left - eviction.slots;
                plan.insert(agent, eviction);
            }
        }
        plan.into_values().collect()
    }

    pub(super) fn reclaim(&mut self, key: RequestKey, plan: Vec<Eviction>) {
        if plan.iter().all(|eviction| eviction.victims.is_empty()) {
            return;
        }
        self.release_holds(key);
        for Eviction { agent, slots, victims } in plan {
            self.set_hold(key, agent, clamp(slots), true);
            for (launch, message) in victims {
                if let Some(placed) = self.fleet.notes(agent).launches.get_mut(&launch) {
                    placed.evicted = Some(message);
                }
            }
            self.send_evictions(agent);
        }
    }

    fn send_evictions(&mut self, key: AgentKey) {
        let agent = &self.fleet[key];
        for (&launch, placed) in agent.launches.iter() {
            let Some(message) = placed.evicted.clone() else { continue };
            let launches =
                vec![LaunchRef { launch, until: placed.unconfirmed_until.unwrap_or(Time(0)) }];
            let order = KillOrder {
                reason: Reason::Reclaimed,
                message,
                grace: Some(placed.grace.min(LONGEST_GRACE)),
            };
            let framework = self.accounts[placed.tenant].framework.clone();
            let kill = ToAgent::Kill { framework, launches, order, proxies: self.proxies };
            self.posts.push(Post::Agent(agent.name.clone(), kill));
        }
    }

    pub(super) fn repeat_evictions(&mut self) {
        for key in self.fleet.lenders.clone() {
            if self.fleet[key].launches.values().any(|placed| placed.preemptible) {
                self.send_evictions(key);
            } else {
                self.fleet.lenders.remove(&key);
            }
        }
    }
}
