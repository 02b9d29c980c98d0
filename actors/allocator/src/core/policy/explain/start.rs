//! What this shard knows of when a request may start.

use bus_schema::internal::{RoomOutlook, StartOutlook};
use bus_schema::{Milli, Seconds};

use crate::core::policy::view::RequestView;
use crate::core::policy::{fair_share, fit, forecasts, holds, quota, view, waiters};
use crate::core::state::State;
use crate::core::state::agent::{Agent, TrackedAllocation};
use crate::core::state::keys::RequestKey;
use crate::core::state::request::Request;
use crate::core::state::shares::{Class, FULL_SHARE};

/// Until any task has ended, those without a time limit are taken to run for so long.
const FIRST_GUESS: Seconds = Seconds::new(3600);

fn run_of(request: &Request) -> Seconds {
    request.forecast.map(|it| it.mean()).or(request.shape.time_limit).unwrap_or(FIRST_GUESS)
}

/// For the first slots that it needs at once, from the soonest. `until` is when an agent is open to it.
fn rooms(
    state: &State,
    view: &RequestView<'_>,
    left: impl Fn(&TrackedAllocation) -> Seconds,
    until: impl Fn(&Agent) -> Seconds,
) -> Vec<Seconds> {
    let needed = view.shape.gang.unwrap_or(1) as usize;
    let mut rooms = Vec::new();
    for (_, agent) in state.fleet.iter().filter(|&(key, _)| fit::admits(state, view, key).is_ok()) {
        let drains = forecasts::drains(agent, view.shape, |it| Some(left(it))).take(needed);
        rooms.extend(drains.map(|drain| drain.time.max(until(agent))));
    }
    rooms.sort_unstable();
    rooms.truncate(needed);
    rooms
}

/// How long the whole cluster would take over all other waiting work of its kind.
fn other_work(state: &State, key: RequestKey) -> Seconds {
    let own = &state.requests[key];
    let competes = |other: &&Request| {
        other.is_waiting()
            && other.lane.gpus == own.lane.gpus
            && (other.class() != Class::Preemptible || own.shape.preemptible)
            && (other.class() == Class::Urgent || own.class() != Class::Urgent)
    };
    let area = |other: &Request| {
        let all = other.shape.resources.times(other.shape.gang.unwrap_or(other.left).into());
        let size = fair_share::size(&state.accounts.shares, &all) as f64 / FULL_SHARE as f64;
        run_of(other).as_millis() as f64 * size
    };
    let others = state.requests.iter().filter(|&(other, _)| other != key).map(|(_, other)| other);
    Seconds::from_millis(others.filter(competes).map(area).sum::<f64>() as u64)
}

/// How many of its tasks the limits and guarantees would allow on an empty cluster.
fn most_allowed(state: &State, view: &RequestView<'_>) -> u64 {
    let quotas = &state.accounts.unused_quotas;
    let under = |scope| {
        view.least_task.iter().filter_map(move |(kind, amount)| {
            Some(quota::room(quotas, scope, view.account, view.shape.preemptible, kind)? / amount)
        })
    };
    quotas.scopes(view.account).flat_map(under).min().unwrap_or(u32::MAX.into())
}

pub fn outlook(state: &State, key: RequestKey) -> StartOutlook {
    let (request, view) = (&state.requests[key], view::of(state, key));
    let (run, no_time) = (run_of(request), Seconds::default());
    let age = |tracked: &TrackedAllocation| state.now.since(tracked.started);
    let soonest = |tracked: &TrackedAllocation| match tracked.forecast {
        Some(it) if request.class() != Class::Urgent => {
            (tracked.started + it.short()).since(state.now)
        }
        _ => no_time,
    };
    let expected = |it: &TrackedAllocation| {
        let left = forecasts::remaining(state.now, it).unwrap_or(age(it).max(run));
        let is_job = state.accounts[it.tenant].framework.is_batch() && !it.urgent;
        let after = request.shape.preempts_after.filter(|_| is_job);
        after.map_or(left, |after| left.min((it.started + after).max(state.now).since(state.now)))
    };
    let bar = waiters::quota_bar(state, &view, &request.at_once()).map(|bar| bar.scope);
    let quota_frees_in = bar.and_then(|scope| {
        let counts = |it: &&TrackedAllocation| {
            state.accounts.quotas.scopes(state.accounts[it.tenant].account).any(|it| it == scope)
        };
        let tasks = state.fleet.iter().flat_map(|(_, it)| it.launches.values().map(|it| &**it));
        tasks.filter(counts).map(expected).min()
    });
    let open_after = |agent: &Agent| {
        let holder =
            holds::binding_hold(state, agent, &view).map(|hold| &state.requests[hold.request]);
        holder.map_or(no_time, |holder| match holder.room.last {
            RoomOutlook::By(by) => (by.max(state.now) + run_of(holder)).since(state.now),
            _ => run_of(holder),
        })
    };
    StartOutlook {
        soonest_rooms: rooms(state, &view, soonest, |_| no_time),
        expected_rooms: rooms(state, &view, expected, open_after),
        quota_frees_in,
        other_work: other_work(state, key),
        part: Milli((fair_share::part(&state.accounts.shares, request.node) * 1000.0).ceil() as u64),
        most_allowed: most_allowed(state, &view),
        short_run: request.forecast.map_or(no_time, |it| it.short()),
        run,
    }
}
