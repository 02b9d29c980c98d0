//! Keeps freed resources for a request that does not fit yet, so that smaller ones cannot starve it.
//!
//! A hold binds only requests that are behind its holder or barely ahead, so holds yield to fair share.
//! Between gangs the order is exact, and all shards share it, so two cannot each hold what the other needs.

use bus_schema::internal::timing::BRIEF_WAIT;
use bus_schema::internal::{RoomOutlook, Rooms, Shape, Time};
use bus_schema::{Milli, Seconds};

use crate::core::policy::forecasts::Drain;
use crate::core::policy::space::Space;
use crate::core::policy::view::RequestView;
use crate::core::policy::{fit, forecasts, headroom, order, view};
use crate::core::state::State;
use crate::core::state::agent::{Agent, Hold, TrackedAllocation};
use crate::core::state::keys::{AgentKey, RequestKey};

/// Each holder leaves resources idle, so only the first few in line on a shard get to hold any.
const MAX_HOLDERS: usize = 4;
/// On a large shard, the agents whose time limits make room within this are among those compared.
pub const SOON: Seconds = Seconds::new(600);
/// A gang's members end a moment apart, and its holder's outlook takes a moment to show that.
const SETTLES_IN: Seconds = Seconds::from_millis(250);

/// Whether a gang did not have it, whether it would strand GPUs, the effort of its drain, and its
/// [`shortfall`]. Lower is better.
type Closeness = (bool, bool, u64, u64);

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
        || fit::slots_when_drained(state, &holder, agent) > 0
}

/// Until when others may use what is held. A gang cannot start before the last of its agents is ready.
pub fn backfill_until(state: &State, hold: &Hold) -> Option<Time> {
    hold.ready_by.map(|ready| ready.max(state.requests[hold.request].orders.ready_by))
}

/// Until when work that is only forecast to end may use what is held.
pub fn expected_until(state: &State, hold: &Hold) -> Option<Time> {
    let holder = &state.requests[hold.request];
    let RoomOutlook::By(own) = holder.room.last else { return None };
    let until = own.max(holder.orders.expected_by);
    (until > state.now + BRIEF_WAIT).then_some(until)
}

pub fn may_backfill(state: &State, hold: &Hold, view: &RequestView<'_>) -> bool {
    let ends_by = |run: Option<Seconds>, until: Option<Time>| {
        run.zip(until).is_some_and(|(run, until)| state.now + run <= until)
    };
    let is_settled = state.now >= hold.freed_at + SETTLES_IN;
    // An urgent holder waits for the tasks there to have had their time, which a new one has not.
    let is_urgent = state.requests[hold.request].shape.preempts_after.is_some();
    !hold.reclaiming
        && (view.shape.preemptible || !is_urgent)
        && (view.shape.preemptible
            || ends_by(view.shape.time_limit, backfill_until(state, hold))
            || (is_settled
                && ends_by(view.forecast.map(|it| it.long()), expected_until(state, hold))))
}

/// When all that the request holds here will be ready, if time limits say.
pub fn holds_ready_by(state: &State, key: RequestKey) -> Option<Time> {
    let mut holds =
        state.requests[key].held.iter().filter_map(|&agent| state.fleet[agent].hold.as_ref());
    holds.try_fold(Time(0), |latest, hold| Some(latest.max(hold.ready_by?)))
}

pub fn most_held(state: &State, key: RequestKey) -> u32 {
    let orders = state.requests[key].orders;
    if orders.may_hold && orders.hold > 0 { orders.hold + u32::from(orders.holds_spare) } else { 0 }
}

pub fn held_slots(state: &State, key: RequestKey, counts: impl Fn(&Hold) -> bool) -> u32 {
    let holds =
        state.requests[key].held.iter().filter_map(|&agent| state.fleet[agent].hold.as_ref());
    holds.filter(|hold| counts(hold)).map(|hold| hold.slots).sum()
}

/// One that has all its holds still looks for better ones.
pub fn wants_hold(state: &State, key: RequestKey) -> bool {
    !state.requests[key].hold_sought && most_held(state, key) > 0
}

pub fn ready_by(now: Time, agent: &Agent, shape: &Shape, slots: u32) -> Option<Time> {
    let left = |tracked: &TrackedAllocation| match tracked.ends_by {
        _ if tracked.backfilled && tracked.preemptible => Some(Seconds::default()),
        end => end.map(|end| end.since(now)),
    };
    let drain = forecasts::drains(agent, shape, left).nth(slots.checked_sub(1)? as usize)?;
    (!drain.is_guess).then(|| now + drain.time)
}

/// How many slots the request could hold on this agent, were no other hold in the way.
fn most_on(state: &State, view: &RequestView<'_>, key: AgentKey, most: u32) -> usize {
    let admitted = fit::admits(state, view, key).ok();
    let slots = admitted.map_or(0, |()| fit::slots_when_drained(state, view, &state.fleet[key]));
    slots.min(most.into()) as usize
}

/// Adds each number of slots that the request could hold on this agent.
pub fn add_options(
    state: &State,
    view: &RequestView<'_>,
    key: AgentKey,
    options: &mut Vec<(Closeness, AgentKey, u32)>,
) {
    let agent = &state.fleet[key];
    if binding_hold(state, agent, view).is_some() {
        return;
    }
    let is_held = agent.hold.as_ref().is_some_and(|hold| Some(hold.request) == view.request);
    let kept = view.request.and_then(|own| state.requests[own].kept.get(&agent.name));
    let strands_gpus = agent.has_gpus() && view.shape.resources.gpus == Milli::ZERO;
    let drains = forecasts::drains(agent, view.shape, |it| forecasts::remaining(state.now, it));
    for (slots, drain) in (1..).zip(drains.take(most_on(state, view, key, view.orders.hold))) {
        // Only a clearly better agent is worth giving up what a hold has gathered.
        let effort = if is_held { drain.effort / 2 } else { drain.effort };
        let lacking = shortfall(agent, view.shape, slots.into());
        let is_kept = kept.is_some_and(|&members| slots <= members);
        options.push(((!is_kept, strands_gpus, effort, lacking), key, slots));
    }
}

/// For how many milliseconds the one who holds this agent against the request is expected to run.
pub fn wait_for_holder(state: &State, agent: &Agent, view: &RequestView<'_>) -> u64 {
    let holder = binding_hold(state, agent, view).map(|hold| &state.requests[hold.request]);
    holder.map_or(0, |it| forecasts::mean_run(it).as_millis())
}

/// When the best of these agents could give the request the slots that it is to hold.
pub fn outlook(state: &State, key: RequestKey, agents: Vec<AgentKey>) -> Rooms {
    let (request, view) = (&state.requests[key], view::of(state, key));
    let slots = if request.shape.gang.is_some() { request.orders.hold } else { 1 };
    // Tasks that outlast their forecasts must not put a holder off for ever, by letting more of their kind in.
    let left = |tracked: &TrackedAllocation| match request.orders.is_out_of_patience {
        true if tracked.backfilled => Some(Seconds::default()),
        _ => forecasts::remaining(state.now, tracked),
    };
    let drains = |agent: AgentKey| {
        let after = wait_for_holder(state, &state.fleet[agent], &view);
        let drains = forecasts::drains(&state.fleet[agent], view.shape, left).take(most_on(
            state,
            &view,
            agent,
            slots + 1,
        ));
        drains
            .map(move |it| Drain { time: Seconds::from_millis(it.time.as_millis() + after), ..it })
    };
    let mut all: Vec<_> = agents.into_iter().flat_map(drains).collect();
    all.sort_unstable_by_key(|drain| (drain.is_guess, drain.time));
    let of_slot = |number: u32| match number.checked_sub(1).map(|at| all.get(at as usize)) {
        None => RoomOutlook::NotAsked,
        Some(Some(drain)) if !drain.is_guess => RoomOutlook::By(state.now + drain.time),
        Some(_) => RoomOutlook::Unknown,
    };
    Rooms { slots, last: of_slot(slots), next: of_slot(slots + 1) }
}

/// The last in line of the other holders, if there may be no more.
pub fn holder_to_displace(state: &State, view: Option<RequestKey>) -> Option<RequestKey> {
    let others = state.waiting.holders.iter().copied().filter(|&other| {
        Some(other) != view && held_slots(state, other, |hold| hold.reclaiming) == 0
    });
    others.clone().nth(MAX_HOLDERS - 1)?;
    others.max_by(|&a, &b| order::compare(state, a, b))
}
