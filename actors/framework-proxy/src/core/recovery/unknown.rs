//! Tasks that the framework believes in, and that the proxy does not know.

use std::collections::BTreeMap;

use bus_schema::internal::timing::AWAITED_TASK_KEPT_FOR;
use bus_schema::internal::{CountPart, Time};
use bus_schema::{AgentName, TaskId};

use super::count::Parts;

/// What the framework is to be told of such a task.
#[derive(Clone, Copy, PartialEq)]
pub enum UnknownFate {
    Lost,
    /// Some agent that may have it has not been heard.
    Unreachable,
}

#[derive(Default)]
pub(super) struct UnknownTasks {
    tasks: BTreeMap<TaskId, Unknown>,
    /// The agents whose word some of them wait for, and what has come of their answers.
    witnesses: BTreeMap<AgentName, Parts>,
}

struct Unknown {
    since: Time,
    last_asked: Time,
    /// The framework has been told since then that it is unreachable.
    is_told: bool,
    /// The agent that has yet to say that it lacks the task, however long it has been given up.
    witness: Option<AgentName>,
}

impl UnknownTasks {
    pub fn len(&self) -> usize {
        self.tasks.len()
    }

    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    pub fn remove(&mut self, task: &TaskId) {
        self.tasks.remove(task);
    }

    /// Returns the agent whose word it waits for.
    pub fn add(&mut self, now: Time, task: TaskId, agent: Option<AgentName>) -> Option<AgentName> {
        let new =
            || Unknown { since: now, last_asked: now, is_told: false, witness: agent.clone() };
        let unknown = self.tasks.entry(task).or_insert_with(new);
        unknown.last_asked = now;
        unknown.is_told = false;
        if agent.is_none() {
            unknown.witness = None;
        }
        let witness = unknown.witness.clone()?;
        self.witnesses.entry(witness.clone()).or_default();
        Some(witness)
    }

    pub fn hear_witness(&mut self, agent: &AgentName, part: CountPart) {
        if self.witnesses.get_mut(agent).is_some_and(|parts| parts.add(part)) {
            self.excuse_witness(agent, part.round);
        }
    }

    /// The tasks that were unknown by `as_of` no longer wait for this agent.
    pub fn excuse_witness(&mut self, agent: &AgentName, as_of: Time) {
        if self.witnesses.remove(agent).is_some() {
            for unknown in self.tasks.values_mut().filter(|unknown| unknown.since <= as_of) {
                unknown.witness.take_if(|witness| witness == agent);
            }
        }
    }

    /// `is_whole` if every agent that is not given up has been counted and is heard.
    pub fn judge(&mut self, now: Time, is_whole: bool) -> Vec<(TaskId, UnknownFate)> {
        let mut fates = Vec::new();
        self.tasks.retain(|task, unknown| {
            if is_whole && unknown.witness.is_none() {
                fates.push((task.clone(), UnknownFate::Lost));
                return false;
            }
            if !unknown.is_told {
                unknown.is_told = true;
                fates.push((task.clone(), UnknownFate::Unreachable));
            }
            unknown.witness.is_none() || now < unknown.last_asked + AWAITED_TASK_KEPT_FOR
        });
        if self.is_empty() {
            self.witnesses.clear();
        }
        fates
    }
}
