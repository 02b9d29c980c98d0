//! The `reconcile` call, and the fate of tasks that the framework believes in and the proxy does not know.

use std::collections::BTreeMap;

use bus_schema::internal::{ShardId, Time};
use bus_schema::limits::MAX_TASKS_PER_FRAMEWORK;
use bus_schema::v1::{Code, Problem, Reason, Reconcile, TaskState, Update};
use bus_schema::{Seconds, TaskId};

use super::Proxy;
use super::tasks::Entry;

const CENSUS_EVERY: Seconds = Seconds::new(1);

/// An unknown task is lost only once the recount is complete and every shard hears all its agents.
#[derive(Default)]
pub struct Doubts {
    /// Each with whether the framework has been told that it is unreachable.
    tasks: BTreeMap<TaskId, bool>,
    asked: Option<Time>,
    answers: BTreeMap<ShardId, bool>,
}

impl Doubts {
    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    pub fn dismiss(&mut self, task: &TaskId) {
        self.tasks.remove(task);
    }
}

impl Proxy {
    pub(super) fn reconcile(&mut self, request: Reconcile) -> Result<(), Problem> {
        if self.doubts.tasks.len() + request.tasks.len() > MAX_TASKS_PER_FRAMEWORK {
            let message = format!(
                "{MAX_TASKS_PER_FRAMEWORK} unknown tasks already wait for an answer: try again once they have it"
            );
            return Err(Problem::new(Code::TooFast, message));
        }
        if request.tasks.is_empty() {
            self.updates.extend(self.tasks.launched_after(None).map(Entry::update));
        }
        let mut doubted = false;
        for task in request.tasks {
            match self.tasks.get(&task) {
                Some(entry) => self.updates.push(entry.update()),
                None => {
                    self.doubts.tasks.insert(task, false);
                    doubted = true;
                }
            }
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

    fn answer_doubts(&mut self, certain: bool) {
        let (state, message) = if certain {
            (
                TaskState::Lost,
                "no agent knows of this task: it never started, its final update was acknowledged, or its agent was given up",
            )
        } else {
            (
                TaskState::Unreachable,
                "no agent that is being heard knows of this task, but some have not been heard yet",
            )
        };
        for (task, told) in std::mem::take(&mut self.doubts.tasks) {
            if certain || !told {
                let mut update =
                    Update::new(task.clone(), self.next_version(), state.clone(), certain);
                (update.reason, update.message) = (Some(Reason::UnknownTask), message.to_owned());
                self.updates.push(update);
            }
            if !certain {
                self.doubts.tasks.insert(task, true);
            }
        }
    }
}
