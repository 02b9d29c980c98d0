//! Keeps freed resources for a request that does not fit yet, so that smaller ones cannot starve it.
//!
//! A hold binds only requests that are behind its holder or barely ahead, so holds yield to fair share.
//! Between gangs the order is exact, and all shards share it, so two cannot each hold what the other needs.

use bus_schema::internal::timing::HOLD_STALLS_AFTER;
use bus_schema::internal::{Shape, Time};
use bus_schema::{Milli, Seconds};

use crate::core::policy::space::Space;
use crate::core::policy::view::RequestView;
use crate::core::policy::{fit, headroom, order, view};
use crate::core::state::State;
use crate::core::state::agent::{Agent, Hold, TrackedAllocation};
use crate::core::state::keys::{AgentKey, RequestKey};

/// Each holder leaves resources idle, so only the first few in line on a shard get to hold any.
const MAX_HOLDERS: usize = 4;
/// An agent whose time limits make room within this is chosen over one that only has more free.
pub const SOON: Seconds = Seconds::new(600);

/// Whether it would strand GPUs, when time limits make room, and its [`shortfall`]. Lower is better.
type Closeness = (bool, Time, u64);

/// In thousandths, the largest part of any resource of so many slots that is not free.
fn shortfall(agent: &Agent, shape: &Shape, slots: u64) -> u64 {
    let needed = shape.resources.times(slots);
    let free = Space::free(agent, shape).resources;
    let missing = needed
        .iter()
        .map(|(kind, amount)| amount.saturating_sub(free.get(kind)).saturating_mul(1000) / amount);
    missing.max().unwrap_or(0)
}

/// The agent's hold, if this request has to respect it.
pub fn binding_hold<'a>(
    state: &State,
    agent: &'a Agent,
    view: &RequestView<'_>,
) -> Option<&'a Hold> {
    let hold = agent.hold.as_ref().filter(|hold| view.request != Some(hold.request))?;
    // A gang that has stopped taking its parts may be waiting for this other gang's holds.
    let is_stopped_gang = state.requests[hold.request].orders.take == 0;
    let binds_all = hold.reclaiming && !(is_stopped_gang && view.shape.gang.is_some());
    let is_ahead = binds_all || view.request.is_none_or(|other| binds(state, hold.request, other));
    (is_ahead && is_in_force(state, hold, agent)).then_some(hold)
}

/// The leeway ends for one that has waited half as long, or two holders could block each other for ever.
fn binds(state: &State, holder: RequestKey, other: RequestKey) -> bool {
    let waited = |key: RequestKey| state.now.since(state.requests[key].since).as_millis();
    if state.requests[other].is_stalled && waited(other) >= waited(holder) / 2 {
        return order::compare(state, holder, other).is_lt();
    }
    is_ahead_or_level(state, holder, other)
}

pub fn is_ahead_or_level(state: &State, holder: RequestKey, other: RequestKey) -> bool {
    let [mine, theirs] = [holder, other].map(|key| &state.requests[key]);
    let are_gangs = mine.shape.gang.is_some() && theirs.shape.gang.is_some();
    let [(_, my_rank), (_, their_rank)] =
        order::rivals(&state.accounts.shares, (mine.node, mine.lane), (theirs.node, theirs.lane));
    (!are_gangs && my_rank.with_leeway() < their_rank)
        || order::compare(state, holder, other).is_lt()
}

pub fn is_in_force(state: &State, hold: &Hold, agent: &Agent) -> bool {
    let holder = view::of(state, hold.request);
    (hold.reclaiming && !headroom::waits_for_gpu_work(state, &holder))
        || slots_when_drained(state, &holder, agent) > 0
}

/// With the headroom of today: holding an agent that it still could not use would strand it.
fn slots_when_drained(state: &State, view: &RequestView<'_>, agent: &Agent) -> u64 {
    if headroom::waits_for_gpu_work(state, view) {
        return 0;
    }
    let mut space = Space::whole(agent, view.shape);
    if headroom::yields_to_gpus(state, view) {
        space.keep_back(&headroom::now(agent, agent.healthy_gpu_count(), &state.accounts.cluster));
    }
    space.slots(&view.shape.resources)
}

/// Until when others may use what is held. A gang cannot start before the last of its agents is ready.
pub fn backfill_until(state: &State, hold: &Hold) -> Option<Time> {
    hold.ready_by.map(|ready| ready.max(state.requests[hold.request].orders.ready_by))
}

pub fn may_backfill(state: &State, hold: &Hold, shape: &Shape) -> bool {
    let ends_first = shape
        .time_limit
        .zip(backfill_until(state, hold))
        .is_some_and(|(limit, until)| state.now + limit <= until);
    !hold.reclaiming && (shape.preemptible || ends_first)
}

/// When all that the request holds here will be ready, if time limits say.
pub fn holds_ready_by(state: &State, key: RequestKey) -> Option<Time> {
    let mut holds =
        state.requests[key].held.iter().filter_map(|&agent| state.fleet[agent].hold.as_ref());
    holds.try_fold(Time(0), |latest, hold| Some(latest.max(hold.ready_by?)))
}

/// One more than its orders once it has waited long, in case a held agent never drains.
pub fn most_held(state: &State, key: RequestKey) -> u32 {
    let request = &state.requests[key];
    let stalled = request.orders.hold > 0 && state.now >= request.since + HOLD_STALLS_AFTER;
    request.orders.hold + u32::from(stalled)
}

pub fn held_slots(state: &State, key: RequestKey, counts: impl Fn(&Hold) -> bool) -> u32 {
    let holds =
        state.requests[key].held.iter().filter_map(|&agent| state.fleet[agent].hold.as_ref());
    holds.filter(|hold| counts(hold)).map(|hold| hold.slots).sum()
}

pub fn wants_hold(state: &State, key: RequestKey) -> bool {
    let request = &state.requests[key];
    !request.hold_sought && held_slots(state, key, |_| true) < most_held(state, key)
}

pub fn ready_by(agent: &Agent, shape: &Shape, slots: u32) -> Option<Time> {
    let mut ending: Vec<(Time, &TrackedAllocation)> = Vec::new();
    for tracked in agent.launches.values() {
        let ends =
            if tracked.backfilled && tracked.preemptible { Some(Time(0)) } else { tracked.ends_by };
        ending.extend(ends.map(|ends| (ends, &**tracked)));
    }
    ending.sort_by_key(|&(ends, _)| ends);
    let mut space = Space::free(agent, shape);
    let mut ready = Time(0);
    let mut ending = ending.into_iter();
    while space.slots(&shape.resources) < slots.into() {
        let (ends, tracked) = ending.next()?;
        space.add(agent, shape, &tracked.assigned);
        ready = ends;
    }
    Some(ready)
}

/// Adds each number of slots, up to `wanted` more, that the request could hold on this agent.
pub fn add_options(
    state: &State,
    view: &RequestView<'_>,
    key: AgentKey,
    wanted: u32,
    options: &mut Vec<(Closeness, AgentKey, u32)>,
) {
    let agent = &state.fleet[key];
    if binding_hold(state, agent, view).is_some() || fit::admits(state, view, key).is_err() {
        return;
    }
    let own = agent.hold.as_ref().filter(|hold| Some(hold.request) == view.request);
    let own = own.map_or(0, |hold| hold.slots);
    let most =
        slots_when_drained(state, view, agent).min((own + wanted).min(view.orders.hold).into());
    let strands_gpus = agent.has_gpus() && view.shape.resources.gpus == Milli::ZERO;
    for slots in own + 1..=most as u32 {
        let ready = ready_by(agent, view.shape, slots).filter(|&ready| ready <= state.now + SOON);
        let lacking = shortfall(agent, view.shape, slots.into());
        options.push(((strands_gpus, ready.unwrap_or(Time(u64::MAX)), lacking), key, slots));
    }
}

/// The last in line of the other holders, if there may be no more.
pub fn holder_to_displace(state: &State, view: Option<RequestKey>) -> Option<RequestKey> {
    let others = state.waiting.holders.iter().copied().filter(|&other| {
        Some(other) != view && held_slots(state, other, |hold| hold.reclaiming) == 0
    });
    others.clone().nth(MAX_HOLDERS - 1)?;
    others.max_by(|&a, &b| order::compare(state, a, b))
}
