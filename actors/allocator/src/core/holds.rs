//! Keeps freed resources for a request that does not fit yet, so that smaller ones cannot starve it.
//!
//! A hold binds only requests that are behind its holder, in an order that all shards share. So holds
//! yield to fair share, and two gangs cannot each hold what the other needs.

use bus_schema::internal::{Shape, Time};

use super::Allocator;
use super::access::{Seeker, Space};
use super::agent::{Agent, Placed};
use super::fleet::AgentKey;
use super::framework::RequestKey;

/// Each holder leaves resources idle, so only the first few in line on a shard get to hold any.
const MAX_HOLDERS: usize = 4;

#[derive(Debug, Clone)]
pub struct Hold {
    pub request: RequestKey,
    pub slots: u32,
    /// When time limits will have made room at the latest, if they say.
    pub ready_by: Option<Time>,
    /// Tasks are being preempted for it. Then it binds everyone, or they would just be started again.
    pub reclaiming: bool,
}

impl Hold {
    pub fn lets_in(&self, shape: &Shape, now: Time) -> bool {
        let ends_first =
            shape.time_limit.zip(self.ready_by).is_some_and(|(limit, ready)| now + limit <= ready);
        !self.reclaiming && (shape.preemptible || ends_first)
    }
}

/// In thousandths, the largest part of any resource of so many slots that is not free.
fn shortfall(agent: &Agent, shape: &Shape, slots: u64) -> u64 {
    let (needed, free) = (shape.resources.times(slots), Space::free(agent, shape).resources);
    let missing = needed
        .iter()
        .map(|(kind, amount)| amount.saturating_sub(free.get(kind)).saturating_mul(1000) / amount);
    missing.max().unwrap_or(0)
}

impl Allocator {
    pub(super) fn hold_binds(&self, hold: &Hold, seeker: &Seeker<'_>) -> bool {
        seeker.request != Some(hold.request)
            && (hold.reclaiming || self.goes_before(hold.request, seeker))
    }

    pub(super) fn held_slots(&self, key: RequestKey, counts: impl Fn(&Hold) -> bool) -> u32 {
        let holds =
            self.requests[key].held.iter().filter_map(|&agent| self.fleet[agent].hold.as_ref());
        holds.filter(|hold| counts(hold)).map(|hold| hold.slots).sum()
    }

    pub(super) fn wants_hold(&self, key: RequestKey) -> bool {
        let request = &self.requests[key];
        !request.hold_sought && self.held_slots(key, |_| true) < request.orders.hold
    }

    fn ready_by(&self, agent: &Agent, shape: &Shape, slots: u32) -> Option<Time> {
        let mut ending: Vec<(Time, &Placed)> = Vec::new();
        for placed in agent.launches.values() {
            let ends = if placed.backfilled && placed.preemptible {
                Some(self.now)
            } else {
                placed.ends_by
            };
            ending.extend(ends.map(|ends| (ends, placed)));
        }
        ending.sort_by_key(|&(ends, _)| ends);
        let (mut space, mut ready) = (Space::free(agent, shape), self.now);
        let mut ending = ending.into_iter();
        while space.slots(&shape.resources) < slots.into() {
            let (ends, placed) = ending.next()?;
            space.add(agent, shape, &placed.lot);
            ready = ends;
        }
        Some(ready)
    }

    /// Holds the agents that are closest to having room, until the request has the slots that it may hold.
    pub(super) fn seek_holds(&mut self, key: RequestKey) {
        self.requests[key].hold_sought = true;
        let seeker = self.seeker(key);
        if !self.quota_admits(&seeker, &self.requests[key].at_once()) {
            return;
        }
        let others =
            self.holders.iter().copied().filter(|&other| {
                other != key && self.held_slots(other, |hold| hold.reclaiming) == 0
            });
        let (count, last) = (others.clone().count(), others.max_by(|&a, &b| self.order(a, b)));
        let displaced = last.filter(|_| count >= MAX_HOLDERS);
        if displaced.is_some_and(|last| self.order(last, key).is_lt()) {
            return;
        }

        let wanted = seeker.orders.hold.saturating_sub(self.held_slots(key, |_| true));
        let mut options = Vec::new();
        for (agent_key, agent) in self.fleet.iter() {
            let taken = agent.hold.as_ref().is_some_and(|hold| self.hold_binds(hold, &seeker));
            if taken || self.admits(&seeker, agent_key).is_err() {
                continue;
            }
            let own =
                agent.hold.as_ref().filter(|hold| hold.request == key).map_or(0, |hold| hold.slots);
            let (plain, with_headroom) = self.slots_ever(seeker.shape, agent);
            let most = if seeker.orders.needs_headroom { with_headroom } else { plain };
            for slots in u64::from(own) + 1..=most.min(u64::from(own + wanted)) {
                let strands_gpus = agent.has_gpus() && seeker.shape.resources.gpus.0 == 0;
                options.push((
                    strands_gpus,
                    shortfall(agent, seeker.shape, slots),
                    agent_key,
                    slots as u32,
                ));
            }
        }
        options.sort_unstable();
        options.truncate(wanted as usize);
        if let Some(last) = displaced.filter(|_| !options.is_empty()) {
            self.release_holds(last);
        }
        for (_, _, agent, slots) in options {
            self.set_hold(key, agent, slots, false);
        }
    }

    pub(super) fn set_hold(
        &mut self,
        key: RequestKey,
        agent: AgentKey,
        slots: u32,
        reclaiming: bool,
    ) {
        let own = self.fleet[agent].hold.as_ref().filter(|hold| hold.request == key);
        let (old_slots, was_reclaiming) =
            own.map_or((0, false), |hold| (hold.slots, hold.reclaiming));
        if old_slots == 0 || slots < old_slots {
            self.clear_hold(agent);
        }
        if slots > 0 {
            let ready_by = self.ready_by(&self.fleet[agent], &self.requests[key].shape, slots);
            self.fleet.notes(agent).hold = Some(Hold {
                request: key,
                slots,
                ready_by,
                reclaiming: reclaiming || was_reclaiming,
            });
            self.requests[key].held.insert(agent);
            self.holders.insert(key);
        }
    }

    pub(super) fn clear_hold(&mut self, agent: AgentKey) {
        if self.fleet[agent].hold.is_none() {
            return;
        }
        let Some(hold) = self.vacate(agent, |agent| agent.hold.take()) else { return };
        let request = &mut self.requests[hold.request];
        request.held.remove(&agent);
        request.hold_sought = false;
        if request.held.is_empty() {
            self.holders.remove(&hold.request);
        }
    }

    pub(super) fn release_holds(&mut self, key: RequestKey) {
        for agent in self.requests[key].held.clone() {
            self.clear_hold(agent);
        }
    }

    /// Shrinks a request's holds to so many slots. What is being reclaimed goes last.
    pub(super) fn trim_holds(&mut self, key: RequestKey, most: u32) {
        let hold_on = |&agent: &AgentKey| {
            self.fleet[agent].hold.as_ref().map(|hold| (!hold.reclaiming, agent, hold.slots))
        };
        let mut holds: Vec<_> = self.requests[key].held.iter().filter_map(hold_on).collect();
        holds.sort_unstable();
        let mut left = most;
        for (_, agent, slots) in holds {
            self.set_hold(key, agent, slots.min(left), false);
            left = left.saturating_sub(slots);
        }
    }

    /// After the request got a slot on this agent.
    pub(super) fn use_hold(&mut self, key: RequestKey, agent: AgentKey) {
        if let Some(hold) = self.fleet[agent].hold.as_ref().filter(|hold| hold.request == key) {
            self.set_hold(key, agent, hold.slots - 1, false);
        }
        let still_reclaiming = self.held_slots(key, |hold| hold.reclaiming);
        self.trim_holds(key, still_reclaiming.min(self.requests[key].left));
        self.requests[key].hold_sought = false;
    }
}
