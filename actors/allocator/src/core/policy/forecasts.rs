//! When tasks are expected to end, and so to make room. A forecast never ends a task: it only decides
//! who goes first, what is held and what may use that meanwhile.

use bus_schema::Seconds;
use bus_schema::internal::{Shape, Time};

use crate::core::policy::space::Space;
use crate::core::state::agent::{Agent, TrackedAllocation};
use crate::core::state::request::Request;

/// For a request of which nothing is known, so that one with a shorter time limit goes first.
const UNKNOWN_RUN: Seconds = Seconds::new(86_400);
/// A task with no forecast is expected to run as long again, once it has run for this long.
const TELLING_AGE: Seconds = Seconds::new(600);

pub fn mean_run(request: &Request) -> Seconds {
    request.forecast.map(|it| it.mean()).or(request.shape.time_limit).unwrap_or(UNKNOWN_RUN)
}

/// `None` if there is nothing to judge by.
pub fn remaining(now: Time, tracked: &TrackedAllocation) -> Option<Seconds> {
    let age = now.since(tracked.started);
    let expected = tracked.forecast.map(|it| it.remaining(age));
    let expected = expected.or((age >= TELLING_AGE).then_some(age));
    expected.into_iter().chain(tracked.ends_by.map(|end| end.since(now))).min()
}

/// What it takes for an agent to have room.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Drain {
    /// Until the last of the tasks that must end is expected to.
    pub time: Seconds,
    /// The sum of what they all have left. Of two agents that take as long, the one that waits for fewer
    /// tasks is the likelier to be ready then.
    pub effort: u64,
    /// Of one of them nothing is known.
    pub is_guess: bool,
}

/// For each number of slots from 1, as far as the agent could ever have them. `left` says how long a
/// task has left.
pub fn drains<'a>(
    agent: &'a Agent,
    shape: &'a Shape,
    left: impl Fn(&TrackedAllocation) -> Option<Seconds>,
) -> impl Iterator<Item = Drain> + 'a {
    let time = |tracked: &TrackedAllocation| {
        let gives_way = tracked.evicted.is_some() || (tracked.preemptible && !shape.preemptible);
        let left = if gives_way { Some(Seconds::default()) } else { left(tracked) };
        (left.unwrap_or(UNKNOWN_RUN), left.is_none())
    };
    let mut ending: Vec<_> = agent.launches.values().map(|it| (time(it), &**it)).collect();
    ending.sort_by_key(|&(time, _)| time);
    let mut ending = ending.into_iter();
    let mut space = Space::free(agent, shape);
    let mut drain = Drain::default();
    (1..).map_while(move |slots| {
        while space.slots(&shape.resources) < slots {
            let ((time, is_guess), tracked) = ending.next()?;
            space.add(agent, shape, &tracked.assigned);
            let effort = drain.effort.saturating_add(time.as_millis());
            drain = Drain { time, effort, is_guess: drain.is_guess || is_guess };
        }
        Some(drain)
    })
}
