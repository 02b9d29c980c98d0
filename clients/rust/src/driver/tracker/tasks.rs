//! Follows each task from its accept to the ack of its end, so that the framework hears of each change once.

use bus_schema::TaskId;
use bus_schema::v1::{
    Accept, Accepted, Code, Kill, Reason, RejectedTask, TaskState, Update, UpdateRef,
};

use super::Tracker;
use super::queue::Plan;
use crate::Error;
use crate::driver::Notice;

const CLOSED_LAUNCHES_KEPT: usize = 100_000;
/// After so many launches that never started, a queued task's `lost` is passed on.
const MAX_FALSE_STARTS: u32 = 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    /// In a queue.
    Waiting,
    /// In an accept that has no answer yet.
    Accepting,
    /// The cluster has it, or has yet to say that it does not.
    Live,
    /// Its final update is among the notices.
    Ended,
    /// The framework has seen that.
    Told,
}

#[derive(Debug)]
pub struct Entry {
    pub phase: Phase,
    pub plan: Option<Plan>,
    pub may_have_run: bool,
    last: Option<Update>,
    /// It was reconciled since its accept, so a denial of it is not left over from an earlier run.
    asked: bool,
    /// The framework wants its next update even if nothing has changed.
    repeat: bool,
    kill: Option<Kill>,
}

impl Entry {
    pub fn new(phase: Phase) -> Self {
        let (plan, last, kill) = (None, None, None);
        Self { phase, plan, may_have_run: false, last, asked: false, repeat: false, kill }
    }

    /// Tells whether it is to be named in a reconcile now.
    pub fn ask(&mut self) -> bool {
        self.asked |= self.phase == Phase::Live;
        self.phase == Phase::Live
    }

    fn has_ended(&self) -> bool {
        matches!(self.phase, Phase::Ended | Phase::Told)
    }

    /// Whether this end leaves a queued task as if it had never been launched.
    fn is_false_start(&self, update: &Update) -> bool {
        let nothing_ran = match update.reason {
            Some(Reason::NeverStarted) => true,
            Some(Reason::UnknownTask) => !self.may_have_run,
            _ => false,
        };
        let may_retry = self.plan.as_ref().is_some_and(|plan| plan.false_starts < MAX_FALSE_STARTS);
        update.state == TaskState::Lost && nothing_ran && may_retry && self.kill.is_none()
    }
}

/// An end that the cluster does not know of.
fn own_end(task: &TaskId, state: TaskState, reason: Reason, message: String) -> Update {
    let mut update = Update::new(task.clone(), 0, state, true);
    update.reason = Some(reason);
    update.message = message;
    update
}

impl Tracker {
    pub(super) fn on_update(&mut self, update: Update) {
        let task = update.task.clone();
        let entry = match &update.launch {
            Some(launch) if self.closed.contains(launch) => {
                if update.is_final {
                    self.acks.push(UpdateRef::new(task.clone(), update.version));
                    // This may have stood in for the answer about a later run of the same id.
                    self.asks.insert(task);
                }
                return;
            }
            Some(_) => self.tasks.entry(task.clone()).or_insert_with(|| Entry::new(Phase::Live)),
            None => match self.tasks.get_mut(&task).filter(|entry| entry.asked) {
                Some(entry) => entry,
                None => return,
            },
        };
        if entry.has_ended() {
            // A new server numbers it anew, and takes no ack of the old version.
            if let Some(last) = entry.last.as_mut().filter(|last| last.launch == update.launch) {
                last.version = update.version;
            }
            return;
        }
        if entry.is_false_start(&update) {
            entry.plan.iter_mut().for_each(|plan| plan.false_starts += 1);
            self.close(&update);
            return self.requeue(&task);
        }
        if update.is_final {
            return self.end(update);
        }
        entry.phase = Phase::Live;
        entry.may_have_run |= update.launch.is_some();
        // The server that took the kill may have died before it passed it on.
        if let Some(kill) = entry.kill.clone().filter(|_| update.launch.is_some()) {
            self.kills.insert(task, kill);
        }
        entry.last.iter_mut().for_each(|last| last.version = update.version);
        if std::mem::take(&mut entry.repeat) || entry.last.as_ref() != Some(&update) {
            entry.last = Some(update.clone());
            self.tell(Notice::Update(Box::new(update)));
        }
    }

    fn end(&mut self, update: Update) {
        if let Some(entry) = self.tasks.get_mut(&update.task) {
            entry.phase = Phase::Ended;
            entry.last = Some(update.clone());
            self.tell(Notice::Update(Box::new(update)));
        }
    }

    fn requeue(&mut self, task: &TaskId) {
        let Some(entry) = self.tasks.get_mut(task) else { return };
        *entry = Entry { plan: entry.plan.take(), ..Entry::new(Phase::Waiting) };
        if let Some(queue) = entry.plan.as_ref().and_then(|plan| self.queues.get_mut(&plan.want)) {
            queue.waiting.push_front(task.clone());
        }
    }

    pub(super) fn on_told(&mut self, task: &TaskId) {
        if let Some(entry) = self.tasks.get_mut(task).filter(|it| it.phase == Phase::Ended) {
            entry.phase = Phase::Told;
            self.told += 1;
            self.last_told = Some(task.clone());
        }
    }

    pub fn ack(&mut self, task: &TaskId) {
        if self.tasks.get(task).is_some_and(|entry| entry.phase == Phase::Told)
            && let Some(entry) = self.tasks.remove(task)
        {
            self.told -= 1;
            entry.plan.iter().for_each(|plan| self.leave_queue(&plan.want));
            entry.last.iter().for_each(|last| self.close(last));
        }
    }

    fn close(&mut self, end: &Update) {
        let Some(launch) = &end.launch else { return };
        self.acks.push(UpdateRef::new(end.task.clone(), end.version));
        self.closed.insert(launch.clone());
        self.closed_order.push_back(launch.clone());
        if self.closed_order.len() > CLOSED_LAUNCHES_KEPT
            && let Some(oldest) = self.closed_order.pop_front()
        {
            self.closed.remove(&oldest);
        }
    }

    pub fn reconcile(&mut self, mut tasks: Vec<TaskId>) {
        if tasks.is_empty() {
            self.ask_all = true;
            tasks.extend(self.tasks.keys().cloned());
        }
        for task in tasks {
            let entry = self.tasks.entry(task.clone()).or_insert_with(|| Entry::new(Phase::Live));
            entry.repeat = true;
            match entry.last.clone().filter(|_| entry.phase == Phase::Told) {
                Some(end) => {
                    self.told -= 1;
                    self.end(end);
                }
                None => drop(self.asks.insert(task)),
            }
        }
    }

    /// Returns what is left for the cluster to do.
    pub fn kill(&mut self, kill: &Kill) -> Kill {
        let mut rest = Kill::new();
        rest.grace_secs = kill.grace_secs;
        let mut single = rest.clone();
        for task in &kill.tasks {
            match self.tasks.get_mut(task) {
                Some(entry) if entry.phase == Phase::Waiting => {
                    let message = "killed at its framework's request, while queued".to_owned();
                    self.end(own_end(task, TaskState::Killed, Reason::KillRequested, message));
                }
                Some(entry) if entry.has_ended() => {}
                entry => {
                    single.tasks = vec![task.clone()];
                    entry.into_iter().for_each(|entry| entry.kill = Some(single.clone()));
                    rest.tasks.push(task.clone());
                }
            }
        }
        rest
    }

    pub fn on_accepting(&mut self, accept: &Accept) {
        self.forget_offers(&accept.offers);
        for task in accept.task_ids() {
            self.tasks.entry(task.clone()).or_insert_with(|| Entry::new(Phase::Accepting));
        }
    }

    pub fn on_accept_outcome(
        &mut self,
        accept: &Accept,
        outcome: Result<Accepted, Error>,
    ) -> Result<Accepted, Error> {
        let ids = accept.task_ids();
        let reply = match outcome {
            Ok(reply) => reply,
            Err(error) if error.code() == Some(Code::OutcomeUnknown) => {
                let mut reply = Accepted::new();
                reply.accepted.extend(ids.cloned());
                self.asks.extend(reply.accepted.iter().cloned());
                reply
            }
            Err(error) => {
                ids.for_each(|task| self.on_refused(task, error.to_string()));
                return Err(error);
            }
        };
        for task in &reply.accepted {
            self.accepting(task).into_iter().for_each(|entry| entry.phase = Phase::Live);
        }
        // Backwards, so that those that are queued again keep their order.
        for RejectedTask { task, code, message, .. } in reply.rejected.iter().rev() {
            let Ok(task) = task.parse::<TaskId>() else { continue };
            let queued = self.accepting(&task).filter(|entry| entry.plan.is_some());
            match (queued, code) {
                (Some(_), Code::StaleOffer) => self.requeue(&task),
                (Some(_), Code::TooLarge) if !reply.accepted.is_empty() => self.requeue(&task),
                // An earlier process launched it.
                (Some(entry), Code::DuplicateTask) => {
                    entry.phase = Phase::Live;
                    self.asks.insert(task);
                }
                _ => self.on_refused(&task, format!("{code}: {message}")),
            }
        }
        Ok(reply)
    }

    fn accepting(&mut self, task: &TaskId) -> Option<&mut Entry> {
        self.tasks.get_mut(task).filter(|entry| entry.phase == Phase::Accepting)
    }

    fn on_refused(&mut self, task: &TaskId, cause: String) {
        match self.accepting(task).map(|entry| entry.plan.is_some()) {
            Some(true) => {
                let message = format!("its launch was refused: {cause}");
                self.end(own_end(task, TaskState::Failed, Reason::NeverStarted, message));
            }
            Some(false) => drop(self.tasks.remove(task)),
            None => {}
        }
    }
}
