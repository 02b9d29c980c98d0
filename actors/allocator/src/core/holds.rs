//! Keeps freed resources for a request that does not fit yet, so that smaller ones cannot starve it.
//!
//! A hold binds only requests that are behind its holder or barely ahead, so holds yield to fair share.
//! Between gangs the order is exact, and all shards share it, so two cannot each hold what the other needs.

use bus_schema::internal::timing::HOLD_STALLS_AFTER;
use bus_schema::internal::{Shape, Time};
use bus_schema::{Milli, Seconds};

use super::access::{Seeker, Space};
use super::agent::{Agent, Placed};
use super::fleet::AgentKey;
use super::framework::RequestKey;
use super::glance::Glance;
use super::room::size_of;
use super::shares::Fence;
use super::supply::Claim;
use super::{Allocator, headroom};

/// Each holder leaves resources idle, so only the first few in line on a shard get to hold any.
const MAX_HOLDERS: usize = 4;
/// An agent whose time limits make room within this is chosen over one that only has more free.
const SOON: Seconds = Seconds::new(600);

/// A shard with up to so many agents compares them all for a hold.
const ALL_COMPARED: usize = 64;
const GLANCED_AT: usize = 32;
/// Searches beyond the shortlists may go on to so many agents in a tick. A request whose search was
/// in vain rests, so that those behind it get their turns.
pub const HOLD_SCANS_A_TICK: u64 = 100_000;
const REST_MS_AN_AGENT: u64 = 2;

/// Whether it would strand GPUs, when time limits make room, and its [`shortfall`]. Lower is better.
type Closeness = (bool, Time, u64);

#[derive(Debug, Clone)]
pub struct Hold {
    pub request: RequestKey,
    pub slots: u32,
    /// When time limits will have made room at the latest, if they say.
    pub ready_by: Option<Time>,
    /// Tasks are being preempted for it. Then it binds everyone, or they would just be started again.
    pub reclaiming: bool,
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
    /// The agent's hold, if this request has to respect it.
    pub(super) fn binding_hold<'a>(
        &self,
        agent: &'a Agent,
        seeker: &Seeker<'_>,
    ) -> Option<&'a Hold> {
        let hold = agent.hold.as_ref().filter(|hold| seeker.request != Some(hold.request))?;
        // A gang that has stopped taking its parts may be waiting for this other gang's holds.
        let is_stopped_gang = self.requests[hold.request].orders.take == 0;
        let binds_all = hold.reclaiming && !(is_stopped_gang && seeker.shape.gang.is_some());
        let is_ahead =
            binds_all || seeker.request.is_none_or(|other| self.binds(hold.request, other));
        (is_ahead && self.is_in_force(hold, agent)).then_some(hold)
    }

    /// The leeway ends for one that has waited half as long, or two holders could block each other for ever.
    fn binds(&self, holder: RequestKey, other: RequestKey) -> bool {
        let waited = |key: RequestKey| self.now.since(self.requests[key].since).as_millis();
        if self.requests[other].is_stalled && waited(other) >= waited(holder) / 2 {
            return self.order(holder, other).is_lt();
        }
        self.is_ahead_or_level(holder, other)
    }

    fn is_ahead_or_level(&self, holder: RequestKey, other: RequestKey) -> bool {
        let [mine, theirs] = [holder, other].map(|key| &self.requests[key]);
        let are_gangs = mine.shape.gang.is_some() && theirs.shape.gang.is_some();
        let [(_, my_rank), (_, their_rank)] =
            self.accounts.shares.rivals((mine.node, mine.lane), (theirs.node, theirs.lane));
        (!are_gangs && my_rank.with_leeway() < their_rank) || self.order(holder, other).is_lt()
    }

    /// The holder is ahead of, or level with, all that are behind it.
    pub(super) fn holder_fence(&self, holder: RequestKey, claim: Claim) -> Fence {
        let fence = self.fence(holder, claim);
        if self.requests[holder].shape.gang.is_some() { fence } else { fence.with_leeway() }
    }

    pub(super) fn is_in_force(&self, hold: &Hold, agent: &Agent) -> bool {
        let holder = self.seeker(hold.request);
        (hold.reclaiming && !self.waits_for_gpu_work(&holder))
            || self.slots_when_drained(&holder, agent) > 0
    }

    /// With the headroom of today: holding an agent that it still could not use would strand it.
    fn slots_when_drained(&self, seeker: &Seeker<'_>, agent: &Agent) -> u64 {
        if self.waits_for_gpu_work(seeker) {
            return 0;
        }
        let mut space = Space::whole(agent, seeker.shape);
        if self.yields_to_gpus(seeker) {
            space.keep_back(&headroom::now(
                agent,
                agent.healthy_gpu_count(),
                &self.accounts.cluster,
            ));
        }
        space.slots(&seeker.shape.resources)
    }

    /// Until when others may use what is held. A gang cannot start before the last of its agents is ready.
    pub(super) fn backfill_until(&self, hold: &Hold) -> Option<Time> {
        hold.ready_by.map(|ready| ready.max(self.requests[hold.request].orders.ready_by))
    }

    pub(super) fn may_backfill(&self, hold: &Hold, shape: &Shape) -> bool {
        let ends_first = shape
            .time_limit
            .zip(self.backfill_until(hold))
            .is_some_and(|(limit, until)| self.now + limit <= until);
        !hold.reclaiming && (shape.preemptible || ends_first)
    }

    /// When all that the request holds here will be ready, if time limits say.
    pub(super) fn holds_ready_by(&self, key: RequestKey) -> Option<Time> {
        let mut holds =
            self.requests[key].held.iter().filter_map(|&agent| self.fleet[agent].hold.as_ref());
        holds.try_fold(Time(0), |latest, hold| Some(latest.max(hold.ready_by?)))
    }

    /// One more than its orders once it has waited long, in case a held agent never drains.
    pub(super) fn most_held(&self, key: RequestKey) -> u32 {
        let request = &self.requests[key];
        let stalled = request.orders.hold > 0 && self.now >= request.since + HOLD_STALLS_AFTER;
        request.orders.hold + u32::from(stalled)
    }

    pub(super) fn held_slots(&self, key: RequestKey, counts: impl Fn(&Hold) -> bool) -> u32 {
        let holds =
            self.requests[key].held.iter().filter_map(|&agent| self.fleet[agent].hold.as_ref());
        holds.filter(|hold| counts(hold)).map(|hold| hold.slots).sum()
    }

    pub(super) fn wants_hold(&self, key: RequestKey) -> bool {
        let request = &self.requests[key];
        !request.hold_sought && self.held_slots(key, |_| true) < self.most_held(key)
    }

    /// After whatever may change [`Self::wants_hold`], or how long the request has waited.
    pub(super) fn note_hold_wish(&mut self, key: RequestKey) {
        let new = (self.wants_hold(key), self.now >= self.requests[key].since + HOLD_STALLS_AFTER);
        let request = &mut self.requests[key];
        if (request.seeks_hold, request.is_stalled) != new {
            (request.seeks_hold, request.is_stalled) = new;
            self.accounts.shares.set_needs(request.node, request.needs());
        }
    }

    fn ready_by(&self, agent: &Agent, shape: &Shape, slots: u32) -> Option<Time> {
        let mut ending: Vec<(Time, &Placed)> = Vec::new();
        for placed in agent.launches.values() {
            let ends = if placed.backfilled && placed.preemptible {
                Some(Time(0))
            } else {
                placed.ends_by
            };
            ending.extend(ends.map(|ends| (ends, &**placed)));
        }
        ending.sort_by_key(|&(ends, _)| ends);
        let (mut space, mut ready) = (Space::free(agent, shape), Time(0));
        let mut ending = ending.into_iter();
        while space.slots(&shape.resources) < slots.into() {
            let (ends, placed) = ending.next()?;
            space.add(agent, shape, &placed.lot);
            ready = ends;
        }
        Some(ready)
    }

    /// All the agents of a small shard. Of a large one, those that seem closest to having room: some
    /// that lack least, and some where time limits end first.
    fn promising_agents(&self, seeker: &Seeker<'_>, wanted: usize) -> Vec<AgentKey> {
        if self.fleet.len() <= ALL_COMPARED {
            return self.fleet.iter().map(|(key, _)| key).collect();
        }
        let (shape, openings) = (&seeker.shape.resources, &self.fleet.openings);
        let (looked_at, compared) = (GLANCED_AT + 4 * wanted, wanted + 1);
        let fresh = openings.gained_since(self.settled).take(GLANCED_AT);
        let glances = fresh.chain(openings.closest_to(shape).take(looked_at));
        let needed = size_of(shape).0;
        let lacks = |glance: &Glance| {
            let pairs = needed.into_iter().zip(glance.size().0);
            let parts = pairs.map(|(needed, free)| {
                u64::from(needed.saturating_sub(free)) * 1000 / u64::from(needed.max(1))
            });
            (glance.has_gpus() && shape.gpus == Milli::ZERO, parts.max(), glance.key())
        };
        let mut closest: Vec<_> = (glances
            .filter(|glance| shape.fits_in(self.fleet.total_of(glance.class()))))
        .map(lacks)
        .collect();
        if closest.len() > compared {
            closest.select_nth_unstable(compared);
            closest.truncate(compared);
        }
        let ending = self.fleet.ending_by(self.now + SOON).take(looked_at);
        let ending = ending.filter(|&agent| shape.fits_in(&self.fleet[agent].machine.total));
        closest.into_iter().map(|(.., agent)| agent).chain(ending.take(compared)).collect()
    }

    /// Adds each number of slots, up to `wanted` more, that the request could hold on this agent.
    fn add_options(
        &self,
        seeker: &Seeker<'_>,
        key: AgentKey,
        wanted: u32,
        options: &mut Vec<(Closeness, AgentKey, u32)>,
    ) {
        let agent = &self.fleet[key];
        if self.binding_hold(agent, seeker).is_some() || self.admits(seeker, key).is_err() {
            return;
        }
        let own = agent.hold.as_ref().filter(|hold| Some(hold.request) == seeker.request);
        let own = own.map_or(0, |hold| hold.slots);
        let most = self
            .slots_when_drained(seeker, agent)
            .min((own + wanted).min(seeker.orders.hold).into());
        let strands_gpus = agent.has_gpus() && seeker.shape.resources.gpus == Milli::ZERO;
        for slots in own + 1..=most as u32 {
            let ready =
                self.ready_by(agent, seeker.shape, slots).filter(|&ready| ready <= self.now + SOON);
            let lacking = shortfall(agent, seeker.shape, slots.into());
            options.push(((strands_gpus, ready.unwrap_or(Time(u64::MAX)), lacking), key, slots));
        }
    }

    /// The last in line of the other holders, if there may be no more.
    pub(super) fn holder_to_displace(&self, seeker: Option<RequestKey>) -> Option<RequestKey> {
        let others = self.holders.iter().copied().filter(|&other| {
            Some(other) != seeker && self.held_slots(other, |hold| hold.reclaiming) == 0
        });
        others.clone().nth(MAX_HOLDERS - 1)?;
        others.max_by(|&a, &b| self.order(a, b))
    }

    /// Holds the agents that are closest to having room, until the request has the slots that it may hold.
    /// Tells whether it found any.
    pub(super) fn seek_holds(&mut self, key: RequestKey) -> bool {
        self.requests[key].hold_sought = true;
        self.note_hold_wish(key);
        let seeker = self.seeker(key);
        if self.quota_bar(&seeker, &self.requests[key].at_once()).is_some() {
            return false;
        }
        let displaced = self.holder_to_displace(Some(key));
        if displaced.is_some_and(|last| self.is_ahead_or_level(last, key)) {
            return false;
        }

        let wanted = self.most_held(key).saturating_sub(self.held_slots(key, |_| true));
        let mut options = Vec::new();
        let mut tried = self.promising_agents(&seeker, wanted as usize);
        tried.extend(&self.requests[key].held);
        tried.sort_unstable();
        tried.dedup();
        tried.iter().for_each(|&agent| self.add_options(&seeker, agent, wanted, &mut options));
        if self.hold_scans_left > 0 && self.now >= self.requests[key].next_hold_scan {
            // So that the only agent that could be held is not missed.
            let mut scanned = 0;
            for agent in self.fleet.big_enough(&seeker.shape.resources) {
                if options.len() >= wanted as usize {
                    break;
                }
                if tried.binary_search(&agent).is_err() {
                    self.add_options(&seeker, agent, wanted, &mut options);
                    scanned += 1;
                }
            }
            self.hold_scans_left = self.hold_scans_left.saturating_sub(scanned);
            if options.is_empty() {
                self.requests[key].next_hold_scan =
                    self.now + Seconds::from_millis(scanned * REST_MS_AN_AGENT);
            }
        }
        options.sort_unstable();
        options.truncate(wanted as usize);
        if let Some(last) = displaced.filter(|_| !options.is_empty()) {
            self.release_holds(last);
        }
        for &(_, agent, slots) in &options {
            self.set_hold(key, agent, slots, false);
        }
        !options.is_empty()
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
            let hold =
                Hold { request: key, slots, ready_by, reclaiming: reclaiming || was_reclaiming };
            self.fleet.mark(agent, |agent| agent.hold = Some(hold));
            let request = &mut self.requests[key];
            request.held.insert(agent);
            if reclaiming {
                self.accounts.shares.set_needs(request.node, request.needs());
            }
            self.holders.insert(key);
            self.note_hold_wish(key);
        }
    }

    pub(super) fn clear_hold(&mut self, agent: AgentKey) {
        if self.fleet[agent].hold.is_none() {
            return;
        }
        let Some(hold) = self.vacate(agent, |agent| agent.hold.take()) else { return };
        let request = &mut self.requests[hold.request];
        request.held.remove(&agent);
        request.next_hold_scan = Time(0);
        if request.held.is_empty() {
            self.holders.remove(&hold.request);
        }
        self.note_hold_wish(hold.request);
    }

    pub(super) fn release_holds(&mut self, key: RequestKey) {
        if self.requests[key].held.is_empty() {
            return;
        }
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
        self.note_hold_wish(key);
    }
}
