//! "Are my GPUs busy, and if not, why?", answered in two sentences.

use std::cmp::Reverse;

use bus_schema::Milli;
use bus_schema::v1::Cause;
use serde::Serialize;

use super::{Queue, counted, number};
use crate::view::{Census, GpuState, Snapshot, Wait};

#[derive(Debug, Serialize)]
pub struct Headline {
    pub answer: String,
    pub because: String,
    /// Something is going to waste.
    pub is_wasteful: bool,
}

pub fn of(snapshot: &Snapshot, queue: &Queue) -> Headline {
    let census = &snapshot.census;
    if census.agents.is_empty() {
        let (answer, because) = ("No agent has registered.", "Start one with `tender agent`.");
        return Headline { answer: answer.into(), because: because.into(), is_wasteful: false };
    }
    if census.gpus.is_empty() { of_cpus(snapshot) } else { of_gpus(snapshot, queue) }
}

fn of_cpus(snapshot: &Snapshot) -> Headline {
    let (used, total) = (snapshot.census.used.cpus, snapshot.census.total.cpus);
    let amount = |it: Milli| if it.is_whole() { number(it.0 / 1000) } else { it.to_string() };
    let answer = format!("{} of {} CPUs are allocated.", amount(used), amount(total));
    let chief = commonest(snapshot.waits.iter());
    let because = match chief {
        Some(wait) => capitalised(reason(wait, snapshot)) + ".",
        None => "Nothing is waiting.".into(),
    };
    let is_wasteful = used < total && chief.is_some_and(|it| it.obstacle.cause != Cause::Busy);
    Headline { answer, because, is_wasteful }
}

fn of_gpus(snapshot: &Snapshot, queue: &Queue) -> Headline {
    let census = &snapshot.census;
    let all: u64 = census.gpus.values().sum();
    let busy = census.count(GpuState::Busy) + census.count(GpuState::Partial);
    let answer = match (busy, all) {
        (0, 1) => "The GPU is not busy.".into(),
        (_, 1) => "The GPU is busy.".into(),
        (0, _) => format!("None of the {} GPUs is busy.", number(all)),
        (1, _) => format!("1 of {} GPUs is busy.", number(all)),
        _ if busy == all => format!("All {} GPUs are busy.", number(all)),
        _ => format!("{} of {} GPUs are busy.", number(busy), number(all)),
    };
    let free = census.count(GpuState::Free) + census.count(GpuState::Offered);
    let chief = commonest(snapshot.waits.iter().filter(|it| it.is_for_gpus()));
    let (lost, are_free) = (lost(census), counted(free, "is free", "are free"));
    let mut because: Vec<String> = match chief {
        Some(wait) if free > 0 => vec![format!("{are_free} while {}.", reason(wait, snapshot))],
        None if free > 0 && queue.unexplained_jobs > 0 => vec![format!("{are_free}.")],
        None if free > 0 => vec![format!("{are_free}, and nothing waits for a GPU.")],
        _ => Vec::new(),
    };
    because.extend(lost.clone());
    if free == 0 {
        let is_empty = queue.jobs + queue.frameworks == 0;
        because.push(if is_empty { "Nothing is waiting.".into() } else { waiting(queue) + "." });
    }
    let is_wasteful = lost.is_some() || (free > 0 && chief.is_some());
    Headline { answer, because: because.join(" "), is_wasteful }
}

/// The GPUs that neither work nor can be had.
fn lost(census: &Census) -> Option<String> {
    let states = [
        (GpuState::Idle, "allocated but idle"),
        (GpuState::OutOfService, "out of service"),
        (GpuState::Draining, "draining"),
        (GpuState::Unreachable, "unreachable"),
    ];
    let states = states.into_iter().filter(|&(state, _)| census.count(state) > 0);
    let say = |(state, words)| format!("{} {words}", counted(census.count(state), "is", "are"));
    let parts: Vec<String> = states.map(say).collect();
    Some(match parts.split_last()? {
        (only, []) => format!("{only}."),
        (last, others) => format!("{} and {last}.", others.join(", ")),
    })
}

fn waiting(queue: &Queue) -> String {
    let (jobs, frameworks) = (queue.jobs as u64, queue.frameworks as u64);
    let (of_jobs, of_frameworks) =
        (counted(jobs, "job", "jobs"), counted(frameworks, "framework", "frameworks"));
    let verb = if jobs + frameworks == 1 { "is" } else { "are" };
    match (jobs, frameworks) {
        (_, 0) => format!("{of_jobs} {verb} waiting"),
        (0, _) => format!("{of_frameworks} {verb} waiting"),
        _ => format!("{of_jobs} and {of_frameworks} are waiting"),
    }
}

/// The oldest wait that has the commonest obstacle. Those that wait by their own choice come last,
/// after those behind a hold, whose root cause is the holder's.
fn commonest<'a>(waits: impl Iterator<Item = &'a Wait> + Clone) -> Option<&'a Wait> {
    waits.clone().min_by_key(|wait| {
        let like = waits.clone().filter(|it| it.obstacle.label == wait.obstacle.label).count();
        let is_chosen = matches!(wait.obstacle.cause, Cause::Dependency | Cause::ArrayLimit);
        (is_chosen, wait.obstacle.cause == Cause::Hold, Reverse(like))
    })
}

fn reason(wait: &Wait, snapshot: &Snapshot) -> String {
    let like = snapshot.waits.iter().filter(|it| it.obstacle.label == wait.obstacle.label);
    let others = match like.count() {
        ..=1 => "",
        _ => ", like others,",
    };
    format!("{}{others} waits because {}", wait.who, wait.obstacle.label)
}

fn capitalised(mut text: String) -> String {
    text.get_mut(..1).into_iter().for_each(str::make_ascii_uppercase);
    text
}
