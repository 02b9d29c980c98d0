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
    /// That agent has said so. Our question has fenced it off from earlier proxies, so its word stays true.
    is_denied: bool,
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
        let new = || Unknown {
            since: now,
            last_asked: now,
            is_told: false,
            witness: agent.clone(),
            is_denied: false,
        };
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
            let asked_about = self.tasks.values_mut().filter(|it| it.since <= part.round);
            asked_about.for_each(|it| it.is_denied |= it.witness.as_ref() == Some(agent));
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

    /// `is_whole` if every agent that is not given up has been counted and is heard. `is_settled` if no
    /// agent's answer is being withheld.
    pub fn judge(
        &mut self,
        now: Time,
        is_whole: bool,
        is_settled: bool,
    ) -> Vec<(TaskId, UnknownFate)> {
        let mut fates = Vec::new();
        self.tasks.retain(|task, unknown| {
            if (is_whole && unknown.witness.is_none()) || (is_settled && unknown.is_denied) {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_word_of_the_agent_that_a_task_was_sent_to_is_enough_while_others_are_away() {
        let (mut unknown, agent) = (UnknownTasks::default(), "a".parse::<AgentName>().unwrap());
        unknown.add(Time(5), "sent".parse().unwrap(), Some(agent.clone()));
        unknown.add(Time(5), "anywhere".parse().unwrap(), None);
        let lost = |unknown: &mut UnknownTasks, is_settled| -> Vec<_> {
            let fates = unknown.judge(Time(9), false, is_settled).into_iter();
            fates.filter(|it| it.1 == UnknownFate::Lost).map(|it| it.0.to_string()).collect()
        };
        assert!(lost(&mut unknown, true).is_empty());
        unknown.hear_witness(&agent, CountPart { round: Time(5), index: 0, parts: 1 });
        assert!(lost(&mut unknown, false).is_empty());
        assert_eq!(lost(&mut unknown, true), ["sent"]);
    }
}
