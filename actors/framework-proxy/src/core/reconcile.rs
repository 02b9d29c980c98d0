//! The `reconcile` call, and the fate of tasks that the framework believes in and the proxy does not know.

use std::collections::{BTreeMap, BTreeSet};

use bus_schema::internal::timing::AGENT_LOST_AFTER;
use bus_schema::internal::{CountPart, ShardId, Time};
use bus_schema::limits::MAX_TASKS_PER_FRAMEWORK;
use bus_schema::v1::{AwaitedTask, Code, Problem, Reason, Reconcile, TaskState, Update};
use bus_schema::{AgentName, Seconds, TaskId};

use super::Proxy;
use super::recount::Parts;
use super::tasks::Entry;

const LOST: &str = "no agent knows of this task: it never started, its final update was \
                    acknowledged, or its agent was given up";
const UNHEARD: &str =
    "no agent that is being heard knows of this task, but some have not been heard yet";
const CENSUS_EVERY: Seconds = Seconds::new(1);
/// Batch asks every 2 s about a task that it still waits for.
const AWAITED_FOR: Seconds = Seconds::new(30);

/// An unknown task is lost only once the recount is complete and every shard hears all its agents.
#[derive(Default)]
pub struct Doubts {
    tasks: BTreeMap<TaskId, Doubt>,
    witnesses: BTreeMap<AgentName, Parts>,
    asked: Option<Time>,
    answers: BTreeMap<ShardId, bool>,
}

struct Doubt {
    since: Time,
    last_asked: Time,
    /// The framework has been told since then that it is unreachable.
    is_told: bool,
    /// The agent that has yet to say that it lacks the task, however long it has been given up.
    witness: Option<AgentName>,
}

impl Doubts {
    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    pub fn dismiss(&mut self, task: &TaskId) {
        self.tasks.remove(task);
    }

    /// Returns the agent whose word it waits for.
    fn raise(&mut self, now: Time, task: TaskId, agent: Option<AgentName>) -> Option<AgentName> {
        let new = || Doubt { since: now, last_asked: now, is_told: false, witness: agent.clone() };
        let doubt = self.tasks.entry(task).or_insert_with(new);
        (doubt.last_asked, doubt.is_told) = (now, false);
        doubt.witness.take_if(|_| agent.is_none());
        doubt.witness.clone()
    }

    pub fn hear_witness(&mut self, agent: &AgentName, part: CountPart) {
        if self.witnesses.get_mut(agent).is_some_and(|parts| parts.add(part)) {
            self.excuse_witness(agent, part.round);
        }
    }

    /// The doubts from up to `as_of` no longer wait for this agent.
    pub fn excuse_witness(&mut self, agent: &AgentName, as_of: Time) {
        if self.witnesses.remove(agent).is_some() {
            for doubt in self.tasks.values_mut().filter(|doubt| doubt.since <= as_of) {
                doubt.witness.take_if(|witness| witness == agent);
            }
        }
    }
}

impl Proxy {
    pub(super) fn reconcile(&mut self, request: Reconcile) -> Result<(), Problem> {
        let Reconcile { tasks, awaited, .. } = request;
        if !awaited.is_empty() && !self.id.is_batch() {
            let message = "only the batch framework may give `awaited`: use `tasks`";
            return Err(Problem::new(Code::NotPermitted, message));
        }
        if self.doubts.tasks.len() + tasks.len() + awaited.len() > MAX_TASKS_PER_FRAMEWORK {
            let message = format!(
                "{MAX_TASKS_PER_FRAMEWORK} unknown tasks already wait for an answer: try again once they have it"
            );
            return Err(Problem::new(Code::TooFast, message));
        }
        if tasks.is_empty() && awaited.is_empty() {
            self.updates.extend(self.tasks.launched_after(None).map(Entry::update));
        }
        for task in &tasks {
            if self.tasks.get(task).is_some_and(Entry::is_awaited) {
                self.give_up(task, &format!("has been silent for over {AGENT_LOST_AFTER}"));
            }
        }
        let (mut doubted, mut witnesses) = (false, BTreeSet::new());
        let plain = tasks.into_iter().map(AwaitedTask::new);
        for AwaitedTask { task, agent, .. } in plain.chain(awaited) {
            match self.tasks.get(&task) {
                Some(entry) => self.updates.push(entry.update()),
                None => {
                    witnesses.extend(self.doubts.raise(self.now, task, agent));
                    doubted = true;
                }
            }
        }
        for agent in witnesses {
            self.doubts.witnesses.entry(agent.clone()).or_default();
            self.report_missing(&agent);
            self.ask_to_count(agent);
        }
        if doubted {
            self.take_census();
        }
        Ok(())
    }

    pub(super) fn take_census(&mut self) {
        self.doubts.asked = Some(self.now);
        self.doubts.answers.clear();
        self.links.iter_mut().for_each(|link| link.census = true);
    }

    pub(super) fn on_census(&mut self, shard: ShardId, all_heard: bool) {
        self.doubts.answers.insert(shard, all_heard);
        if self.doubts.answers.len() < self.links.len() {
            return;
        }
        let is_whole = self.recount.is_complete() && self.doubts.answers.values().all(|&it| it);
        match is_whole && self.recount.was_early && !self.doubts.is_empty() {
            true => self.recount.start_again(self.now, false),
            false => self.answer_doubts(is_whole),
        }
    }

    pub(super) fn resolve_doubts(&mut self) {
        if !self.doubts.tasks.is_empty()
            && self.doubts.asked.is_none_or(|at| self.now >= at + CENSUS_EVERY)
        {
            self.answer_doubts(false);
            self.take_census();
        }
    }

    /// `is_whole` if every agent that is not given up has been counted and is heard.
    fn answer_doubts(&mut self, is_whole: bool) {
        for (task, mut doubt) in std::mem::take(&mut self.doubts.tasks) {
            let is_lost = is_whole && doubt.witness.is_none();
            if is_lost || !std::mem::replace(&mut doubt.is_told, true) {
                let (state, message) = match is_lost {
                    true => (TaskState::Lost, LOST),
                    false => (TaskState::Unreachable, UNHEARD),
                };
                let mut update = Update::new(task.clone(), self.next_version(), state, is_lost);
                (update.reason, update.message) = (Some(Reason::UnknownTask), message.to_owned());
                self.updates.push(update);
            }
            let is_dropped = doubt.witness.is_some() && self.now >= doubt.last_asked + AWAITED_FOR;
            if !is_lost && !is_dropped {
                self.doubts.tasks.insert(task, doubt);
            }
        }
        if self.doubts.is_empty() {
            self.doubts.witnesses.clear();
        }
    }
}
