//! Kills, which are repeated and stored until their tasks have ended.

use std::collections::BTreeSet;

use bus_schema::internal::KillOrder;
use bus_schema::internal::timing::QUERY_EVERY;
use bus_schema::limits::MAX_MESSAGE_BYTES;
use bus_schema::v1::{Code, Kill, Reason};
use bus_schema::{TaskId, quote};

use super::{Entry, TaskFollower};
use crate::core::session::StoredKill;

/// What a record has room for beside the largest demand.
const MAX_STORED_BYTES: usize = MAX_MESSAGE_BYTES / 4;

impl TaskFollower<'_> {
    pub fn kill(&mut self, request: Kill) {
        for task in request.tasks.iter().filter(|task| self.tasks.get(task).is_none()) {
            let task = quote(task.as_str());
            let message = format!("task {task} is not known: reconcile it to learn its fate");
            self.out.warn(Code::NotFound, message);
        }
        let (reason, message) = match request.requeue {
            true => (Reason::Requeued, "it was ended on request, to run again"),
            false => (Reason::KillRequested, "killed at its framework's request"),
        };
        let order = KillOrder { reason, message: message.into(), grace: request.grace_secs };
        self.kill_for_good(request.tasks, order);
        if self.session.record().is_some_and(|record| !record.kills.is_empty()) {
            self.session.store_again();
        }
    }

    /// An unknown task is killed too, if an agent that is yet to be heard turns out to have it.
    pub(super) fn kill_for_good(&mut self, mut tasks: Vec<TaskId>, order: KillOrder) {
        tasks.retain(|task| match self.tasks.get(task) {
            Some(entry) => !entry.is_final() && entry.kill.as_ref() != Some(&order),
            None => !self.recovery.is_complete(),
        });
        tasks.iter().for_each(|task| self.order_kill(task, order.clone()));
        // Batch has its kills in its own log, and repeats them.
        if !tasks.is_empty() && !self.ctx.id.is_batch() {
            self.store_kill(Some(tasks.into_iter().collect()), order);
        }
    }

    /// For every task so far, those of earlier proxies too.
    pub fn store_kill_of_all(&mut self, order: KillOrder) {
        self.store_kill(Some(self.tasks.ids().into_iter().collect()), order.clone());
        if self.session.is_restored() {
            self.store_kill(None, order);
        }
    }

    fn store_kill(&mut self, tasks: Option<BTreeSet<TaskId>>, order: KillOrder) {
        let before = self.tasks.next_origin(self.ctx, self.session);
        let kill = StoredKill { tasks, before, order };
        self.session.change_kills(|kills| {
            let is_stored = add_if_room(kills, kill);
            if !is_stored {
                let message = "too many kills are open for this one to be stored: it is in force, but \
                               repeat it after a gap in `seq`";
                self.out.warn(Code::TooLarge, message.into());
            }
            is_stored
        });
    }

    pub(super) fn order_kill(&mut self, task: &TaskId, order: KillOrder) {
        let Some(entry) = self.tasks.get_mut(task).filter(|entry| !entry.is_final()) else {
            return;
        };
        entry.kill = Some(order.clone());
        let kill = (entry.agent.clone(), order, entry.reference());
        self.tasks.kills.push(kill);
        self.tasks.set_due(task, self.ctx.now + QUERY_EVERY);
    }

    pub(super) fn enforce_stored_kills(&mut self, task: &TaskId) {
        let (Some(record), Some(entry)) = (self.session.record(), self.tasks.get(task)) else {
            return;
        };
        let origin = entry.status.allocation.origin;
        let kills = record.kills.iter().filter(|kill| kill.covers(task, origin));
        for order in kills.map(|kill| kill.order.clone()).collect::<Vec<_>>() {
            self.order_kill(task, order);
        }
    }

    /// Forgets the stored kills whose tasks have all ended.
    pub fn prune_kills(&mut self) {
        if !self.recovery.is_complete() {
            return;
        }
        let is_open = |kill: &mut StoredKill| {
            let before = kill.before;
            let lives = |it: &Entry| !it.is_final() && it.status.allocation.origin < before;
            let Some(tasks) = &mut kill.tasks else {
                return self.tasks.launched_after(None).any(lives);
            };
            tasks.retain(|task| self.tasks.get(task).is_some_and(lives));
            !tasks.is_empty()
        };
        self.session.change_kills(|kills| {
            let count = kills.len();
            kills.retain_mut(is_open);
            kills.len() < count
        });
    }
}

/// It joins the last kill if that is alike. Tells whether the record still has room.
fn add_if_room(kills: &mut Vec<StoredKill>, kill: StoredKill) -> bool {
    let (count, last) = (kills.len(), kills.last().cloned());
    let alike =
        kills.last_mut().filter(|last| last.before == kill.before && last.order == kill.order);
    match (alike.and_then(|last| last.tasks.as_mut()), &kill.tasks) {
        (Some(stored), Some(tasks)) => stored.extend(tasks.iter().cloned()),
        _ => kills.push(kill),
    }
    let fits = serde_json::to_vec(kills).is_ok_and(|json| json.len() <= MAX_STORED_BYTES);
    if !fits {
        kills.truncate(count.saturating_sub(1));
        kills.extend(last);
    }
    fits
}
