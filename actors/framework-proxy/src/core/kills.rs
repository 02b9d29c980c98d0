//! The `kill` call. Kills are stored until their tasks have ended, since an agent that is away may
//! outlast this proxy.

use std::collections::BTreeSet;

use bus_schema::internal::{KillOrder, Origin};
use bus_schema::limits::MAX_MESSAGE_BYTES;
use bus_schema::v1::{Code, Kill, Reason};
use bus_schema::{TaskId, quote};
use serde::{Deserialize, Serialize};

use super::Proxy;
use super::tasks::Entry;
use super::updates::CHASE_EVERY;

/// What a record has room for beside the largest demand.
const MAX_STORED_BYTES: usize = MAX_MESSAGE_BYTES / 4;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StoredKill {
    /// `None` means all.
    tasks: Option<BTreeSet<TaskId>>,
    /// It spares a later launch that uses one of the ids again.
    before: Origin,
    order: KillOrder,
}

impl StoredKill {
    fn covers(&self, task: &TaskId, origin: Origin) -> bool {
        origin < self.before && self.tasks.as_ref().is_none_or(|tasks| tasks.contains(task))
    }
}

impl Proxy {
    pub(super) fn kill(&mut self, request: Kill) {
        for task in &request.tasks {
            if self.tasks.get(task).is_none() {
                let task = quote(task.as_str());
                let message = format!("task {task} is not known: reconcile it to learn its fate");
                self.warn(Code::NotFound, message);
            }
        }
        let order = KillOrder {
            reason: Reason::KillRequested,
            message: "killed at its framework's request".into(),
            grace: request.grace_secs,
        };
        self.kill_for_good(request.tasks, order);
        // The answer to a repeat waits for the store too, which may not have the first yet.
        self.record_changed |= self.record.as_ref().is_some_and(|it| !it.kills.is_empty());
    }

    /// An unknown task is killed too, if an agent that is yet to be heard turns out to have it.
    pub(super) fn kill_for_good(&mut self, mut tasks: Vec<TaskId>, order: KillOrder) {
        tasks.retain(|task| match self.tasks.get(task) {
            Some(entry) => !entry.is_final() && entry.kill.as_ref() != Some(&order),
            None => !self.recount.is_complete(),
        });
        tasks.iter().for_each(|task| self.order_kill(task, order.clone()));
        // Batch has its kills in its own log, and repeats them.
        if !tasks.is_empty() && !self.id.is_batch() {
            self.store_kill(Some(tasks.into_iter().collect()), order);
        }
    }

    pub(super) fn store_kill(&mut self, tasks: Option<BTreeSet<TaskId>>, order: KillOrder) {
        let before = self.next_origin();
        let Some(record) = &mut self.record else { return };
        let alike =
            record.kills.last_mut().filter(|last| last.before == before && last.order == order);
        let last = alike.as_deref().cloned();
        match (alike.and_then(|last| last.tasks.as_mut()), tasks) {
            (Some(stored), Some(tasks)) => stored.extend(tasks),
            (_, tasks) => record.kills.push(StoredKill { tasks, before, order }),
        }
        if serde_json::to_vec(&record.kills).is_ok_and(|json| json.len() <= MAX_STORED_BYTES) {
            self.record_changed = true;
            return;
        }
        record.kills.pop();
        record.kills.extend(last.filter(|last| record.kills.last() != Some(last)));
        let message = "too many kills are open for this one to be stored: it is in force, but \
                       repeat it after a gap in `seq`";
        self.warn(Code::TooLarge, message.into());
    }

    pub(super) fn order_kill(&mut self, task: &TaskId, order: KillOrder) {
        let Some(entry) = self.tasks.get_mut(task).filter(|entry| !entry.is_final()) else {
            return;
        };
        entry.kill = Some(order.clone());
        let kill = (entry.agent.clone(), order, entry.reference());
        self.tasks.kills.push(kill);
        self.tasks.set_due(task, self.now + CHASE_EVERY);
    }

    /// The id is in use again, so the launch that a stored kill meant by it is over.
    pub(super) fn spare(&mut self, task: &TaskId) {
        let kills = self.record.iter_mut().flat_map(|record| &mut record.kills);
        for tasks in kills.filter_map(|kill| kill.tasks.as_mut()) {
            self.record_changed |= tasks.remove(task);
        }
    }

    pub(super) fn enforce_stored_kills(&mut self, task: &TaskId) {
        let (Some(record), Some(entry)) = (&self.record, self.tasks.get(task)) else { return };
        let kills =
            record.kills.iter().filter(|kill| kill.covers(task, entry.status.allocation.origin));
        for order in kills.map(|kill| kill.order.clone()).collect::<Vec<_>>() {
            self.order_kill(task, order);
        }
    }

    pub(super) fn prune_kills(&mut self) {
        let Some(record) = self.record.as_mut().filter(|_| self.recount.is_complete()) else {
            return;
        };
        let count = record.kills.len();
        record.kills.retain_mut(|kill| {
            let before = kill.before;
            let is_open = |it: &Entry| !it.is_final() && it.status.allocation.origin < before;
            let Some(tasks) = &mut kill.tasks else {
                return self.tasks.launched_after(None).any(is_open);
            };
            tasks.retain(|task| self.tasks.get(task).is_some_and(is_open));
            !tasks.is_empty()
        });
        self.record_changed |= record.kills.len() < count;
    }
}
