//! The agents on which one job's tasks have failed to start, or have stalled.
//!
//! Such an agent is always free, so it would get every next try. The job avoids it instead, and other
//! jobs are not affected. This follows from the job's log alone.

use std::collections::{BTreeMap, BTreeSet};

use bus_schema::internal::Backoff;
use bus_schema::internal::Time;
use bus_schema::limits::MAX_AVOIDED_AGENTS;
use bus_schema::v1::{Attempt, Reason, TaskState, Verdict};
use bus_schema::{AgentName, Seconds};

/// How long a task or a gang that has started nowhere waits for another agent. It may well fail on all.
pub const PATIENCE: Seconds = Seconds::new(15);
/// On how many agents a task of such a job is tried at no cost.
pub const MAX_MOVES: u32 = 5;
/// A task that was moved so often, and then fails where others start, is itself at fault.
const SUSPECT_MOVES: u32 = 2;
/// When agents are tried again by a job that starts elsewhere. It doubles each time.
pub const FIRST_PAUSE: Seconds = Seconds::new(60);
const LONGEST_PAUSE: Seconds = Seconds::new(64 * 60);
const MESSAGE_BYTES: usize = 400;

#[derive(Debug, Clone, PartialEq)]
pub struct StartFailure {
    pub reason: Reason,
    pub message: String,
    pub count: u64,
    pub is_avoided: bool,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Avoidance {
    /// The agents whose last try at the job failed, and those whose last try worked.
    pub failing: BTreeMap<AgentName, StartFailure>,
    working: BTreeSet<AgentName>,
    last_failure: Time,
    pauses: u32,
    /// It found no agent that works, so failures count until a task starts.
    has_given_up: bool,
    /// An array waits for busy agents, or one idle and bad agent would fail all its indexes.
    is_array: bool,
}

impl Avoidance {
    pub fn new(is_array: bool) -> Self {
        Self { is_array, ..Self::default() }
    }

    fn keeps_avoiding(&self) -> bool {
        self.is_array || self.starts_elsewhere()
    }

    pub fn starts_elsewhere(&self) -> bool {
        !self.working.is_empty()
    }

    pub fn avoids(&self, agent: &AgentName) -> bool {
        self.failing.get(agent).is_some_and(|failure| failure.is_avoided)
    }

    pub fn avoided(&self) -> impl Iterator<Item = &AgentName> {
        self.failing.iter().filter(|(_, failure)| failure.is_avoided).map(|(agent, _)| agent)
    }

    /// Whether this agent may be to blame for a task that has been moved so often.
    pub fn may_blame(&self, agent: &AgentName, moves: u32) -> bool {
        let is_suspect = match self.working.contains(agent) {
            true => moves >= SUSPECT_MOVES,
            false => moves.min(self.failing.len() as u32) >= MAX_MOVES && !self.starts_elsewhere(),
        };
        !is_suspect && !self.has_given_up && self.has_room_for(agent)
    }

    fn has_room_for(&self, agent: &AgentName) -> bool {
        self.failing.len() < MAX_AVOIDED_AGENTS || self.failing.contains_key(agent)
    }

    pub fn note_failure(&mut self, at: Time, attempt: &Attempt) {
        let reason =
            attempt.reason.clone().filter(|it| it.is_failure_to_start() || *it == Reason::Stalled);
        let moves = if reason == Some(Reason::Stalled) { Verdict::Retry } else { Verdict::Requeue };
        let Some((agent, reason)) = attempt.agent.as_ref().zip(reason) else { return };
        self.working.remove(agent);
        self.last_failure = at;
        if self.has_room_for(agent) {
            let message = &attempt.message;
            let failure = StartFailure {
                reason,
                message: message[..message.floor_char_boundary(MESSAGE_BYTES)].to_owned(),
                count: self.failing.get(agent).map_or(1, |earlier| earlier.count + 1),
                is_avoided: self.avoids(agent) || attempt.verdict == Some(moves),
            };
            self.failing.insert(agent.clone(), failure);
        }
    }

    /// Takes the first news of a launch, which for a short task is its end.
    pub fn note_start(&mut self, attempt: &Attempt) {
        let has_run = matches!(attempt.state, TaskState::Running | TaskState::Finished)
            || matches!(
                attempt.reason,
                Some(Reason::ExitCode | Reason::Signal | Reason::OutOfMemory)
            );
        if let Some(agent) = attempt.agent.as_ref().filter(|_| has_run) {
            self.has_given_up = false;
            self.failing.remove(agent);
            if self.working.len() < MAX_AVOIDED_AGENTS && !self.working.contains(agent) {
                self.working.insert(agent.clone());
            }
        }
    }

    /// When to stop avoiding. A task that is on its way may yet show that the job can start.
    pub fn ends_at(&self, has_live_tasks: bool) -> Option<Time> {
        self.avoided().next()?;
        if self.keeps_avoiding() {
            return Some(
                self.last_failure + Backoff::new(FIRST_PAUSE, LONGEST_PAUSE).pause(self.pauses),
            );
        }
        (!has_live_tasks).then(|| self.last_failure + PATIENCE)
    }

    pub fn end(&mut self) {
        self.failing.values_mut().for_each(|failure| failure.is_avoided = false);
        self.has_given_up = !self.keeps_avoiding();
        self.pauses += u32::from(self.keeps_avoiding());
    }

    /// Keeps no more than an ended job has to tell.
    pub fn close(&mut self) {
        self.working =
            self.working.pop_first().filter(|_| !self.failing.is_empty()).into_iter().collect();
    }
}
