//! Each task's latest status, and when to tell it again. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bus_schema::TaskId;
use bus_schema::internal::Backoff;
use bus_schema::v1::{Reason, TaskState, Update};

use crate::wire::status::{RECONCILIATION, Status};

const FIRST_REPEAT: Duration = Duration::from_secs(10);
const SLOWEST_REPEAT: Duration = Duration::from_secs(600);
/// The driver holds each until its answer is read, and a scheduler can ask faster than it reads.
pub const MAX_OPEN_QUESTIONS: usize = 50_000;

struct Entry {
    update: Update,
    /// Until it is acknowledged: when it is next told, and how often it has been.
    repeat: Option<(Duration, u32)>,
}

/// Times count from the subscription. It holds only tasks that the cluster holds, which bounds it.
#[derive(Default)]
pub struct Tasks {
    partition_aware: bool,
    entries: BTreeMap<TaskId, Entry>,
    repeats: BTreeSet<(Duration, TaskId)>,
    /// Answers to a reconciliation, which go out as fast as they are read.
    asked: BTreeSet<TaskId>,
    /// Unknown tasks that the cluster was asked about.
    open_questions: BTreeSet<TaskId>,
}

impl Tasks {
    pub fn new(partition_aware: bool) -> Self {
        Self { partition_aware, ..Self::default() }
    }

    pub fn knows(&self, task: &TaskId) -> bool {
        self.entries.contains_key(task)
    }

    pub fn is_live(&self, task: &TaskId) -> bool {
        self.entries.get(task).is_some_and(|entry| !entry.update.is_final)
    }

    pub fn on_launching(&mut self, task: &TaskId, agent: Option<&str>) {
        let mut update = Update::new(task.clone(), 0, TaskState::Staging, false);
        update.agent = agent.and_then(|agent| agent.parse().ok());
        self.remove(task);
        self.entries.insert(task.clone(), Entry { update, repeat: None });
    }

    /// Spares a task of that id that the cluster has told of meanwhile.
    pub fn on_refused(&mut self, task: &TaskId) {
        if self.entries.get(task).is_some_and(|entry| entry.update.launch.is_none()) {
            self.remove(task);
        }
    }

    fn remove(&mut self, task: &TaskId) -> Option<Update> {
        let entry = self.entries.remove(task)?;
        if let Some((due, _)) = entry.repeat {
            self.repeats.remove(&(due, task.clone()));
        }
        Some(entry.update)
    }

    /// Returns what to tell. An end with no `uuid` needs no acknowledgement, and is forgotten.
    pub fn on_update(&mut self, update: Update, now: Duration) -> Option<Status> {
        // To call it lost, as Mesos does, would have the framework run it twice.
        let is_doubt = update.reason == Some(Reason::UnknownTask);
        if update.state == TaskState::Unreachable && (is_doubt || !self.partition_aware) {
            return None;
        }
        let (task, mut status) = (update.task.clone(), Status::of(&update, self.partition_aware));
        self.open_questions.remove(&task);
        let is_news = self.remove(&task).is_some();
        if !is_news && !update.is_final {
            status.reason = Some(RECONCILIATION);
        }
        // Mesos tells of staging only in a reconciliation, and frameworks take it for a mistake.
        let is_staging = update.state == TaskState::Staging;
        if is_staging {
            status.uuid = None;
        }
        let repeat = status.uuid.as_ref().map(|_| (now + FIRST_REPEAT, 1));
        self.repeats.extend(repeat.map(|(due, _)| (due, task.clone())));
        if repeat.is_some() || !update.is_final {
            self.entries.insert(task, Entry { update, repeat });
        }
        (!is_staging || !is_news).then_some(status)
    }

    /// Tells whether that was the task's end. An update that a later one has replaced needs nothing.
    pub fn acknowledge(&mut self, task: &TaskId, uuid: &str) -> bool {
        let Some(entry) = self.entries.get_mut(task) else { return false };
        if Status::of(&entry.update, self.partition_aware).uuid.as_deref() != Some(uuid) {
            return false;
        }
        if let Some((due, _)) = entry.repeat.take() {
            self.repeats.remove(&(due, task.clone()));
        }
        entry.update.is_final && self.remove(task).is_some()
    }

    pub fn reconcile_all(&mut self) {
        self.asked.extend(self.entries.keys().cloned());
    }

    /// Returns those to ask the cluster about, and how many more there is no room for.
    pub fn reconcile(&mut self, tasks: Vec<TaskId>) -> (Vec<TaskId>, usize) {
        let (known, mut unknown): (Vec<_>, _) = tasks.into_iter().partition(|it| self.knows(it));
        self.asked.extend(known);
        let (named, open) = (unknown.len(), &mut self.open_questions);
        unknown.retain(|task| {
            open.contains(task) || (open.len() < MAX_OPEN_QUESTIONS && open.insert(task.clone()))
        });
        let left_out = named - unknown.len();
        (unknown, left_out)
    }

    pub fn next_due(&mut self, now: Duration) -> Option<Status> {
        while let Some(task) = self.asked.pop_first() {
            if let Some(entry) = self.entries.get(&task) {
                let status = Status::of(&entry.update, self.partition_aware);
                return Some(Status { reason: Some(RECONCILIATION), uuid: None, ..status });
            }
        }
        self.repeats.first().filter(|(due, _)| *due <= now)?;
        let (_, task) = self.repeats.pop_first()?;
        let entry = self.entries.get_mut(&task)?;
        let (_, sent) = entry.repeat?;
        let wait =
            Duration::from(Backoff::new(FIRST_REPEAT.into(), SLOWEST_REPEAT.into()).pause(sent));
        entry.repeat = Some((now + wait, sent.saturating_add(1)));
        self.repeats.insert((now + wait, task));
        Some(Status::of(&entry.update, self.partition_aware))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn update(version: u64, state: TaskState) -> Update {
        let mut update =
            Update::new("t".parse().unwrap(), version, state.clone(), state.is_final());
        update.agent = Some("a".parse().unwrap());
        update.launch = Some("l".into());
        update
    }

    #[test]
    fn the_latest_update_is_repeated_ever_more_slowly_until_it_is_acknowledged() {
        let (mut tasks, task, at) = (Tasks::new(false), "t".parse().unwrap(), Duration::from_secs);
        tasks.on_launching(&task, None);
        assert!(tasks.on_update(update(1, TaskState::Staging), at(0)).is_none());
        let running = tasks.on_update(update(2, TaskState::Running), at(0)).unwrap();
        let end = tasks.on_update(update(3, TaskState::Failed), at(1)).unwrap();
        assert!(!tasks.acknowledge(&task, &running.uuid.unwrap()));
        let told = |now: &u64| tasks.next_due(at(*now)).is_some_and(|it| it.uuid == end.uuid);
        assert_eq!((0..100).filter(told).collect::<Vec<_>>(), [11, 31, 71]);
        assert!(tasks.acknowledge(&task, &end.uuid.unwrap()));
        assert!(tasks.next_due(at(9999)).is_none() && !tasks.knows(&task));
    }

    #[test]
    fn questions_about_unknown_tasks_are_bounded_until_their_answers_are_told() {
        let (mut tasks, id) = (Tasks::new(false), |text: &str| text.parse::<TaskId>().unwrap());
        let many = (0..MAX_OPEN_QUESTIONS + 2).map(|it| id(&it.to_string())).collect();
        let (asked, left_out) = tasks.reconcile(many);
        assert_eq!((asked.len(), left_out), (MAX_OPEN_QUESTIONS, 2));
        assert_eq!(tasks.reconcile(vec![id("late"), id("0")]), (vec![id("0")], 1));
        tasks.on_update(Update::new(id("0"), 1, TaskState::Lost, true), FIRST_REPEAT).unwrap();
        assert_eq!(tasks.reconcile(vec![id("late")]), (vec![id("late")], 0));
    }

    #[test]
    fn only_a_partition_aware_framework_hears_that_a_task_is_unreachable() {
        for (aware, told) in [(true, Some("TASK_UNREACHABLE")), (false, None)] {
            let status =
                Tasks::new(aware).on_update(update(1, TaskState::Unreachable), FIRST_REPEAT);
            assert_eq!(status.map(|status| status.state), told);
        }
    }
}
