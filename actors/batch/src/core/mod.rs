//! The job queue and its side of the framework protocol, with no clock and no I/O.

mod avoidance;
mod cancel;
mod change;
mod dependencies;
mod failures;
mod image;
mod io;
mod job;
mod launch;
mod offers;
pub(crate) mod output;
mod pace;
mod queue;
mod requests;
mod session;
mod silence;
mod spec;
mod start_failures;
mod submit;
mod task;
#[cfg(test)]
mod tests;
mod traces;
mod updates;
mod usage;
mod waits;
mod wants;
mod why;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bus_schema::internal::{Directory, Time};
use bus_schema::v1::{JobId, UsageRow};

pub use change::{Change, Entry, Submission};
pub use io::{Answer, Call, CallId, CallReply, Caller, Cursor, Effect, Input, JobRequest};
use queue::Queue;
use requests::Waiter;
use session::Session;
pub(crate) use task::TaskKey;

/// So that forgetting a backlog never holds up other work.
const FORGOTTEN_PER_TICK: usize = 100;

pub struct Core<C> {
    now: Time,
    queue: Queue,
    users: Arc<Directory>,
    session: Session<C>,
    undecided: start_failures::Undecided,
    waiters: BTreeMap<JobId, Vec<Waiter<C>>>,
    waiter_count: usize,
    /// Jobs that the current input has changed.
    touched: BTreeSet<JobId>,
    /// Jobs that were forgotten, and whose records were only partly removed.
    leftovers: BTreeSet<JobId>,
    /// Live tasks of jobs that the log has lost.
    orphans: BTreeSet<task::TaskKey>,
    effects: Vec<Effect<C>>,
}

impl<C> Default for Core<C> {
    fn default() -> Self {
        Self {
            now: Time::default(),
            queue: Queue::default(),
            users: Arc::default(),
            session: Session::default(),
            undecided: BTreeMap::new(),
            waiters: BTreeMap::new(),
            waiter_count: 0,
            touched: BTreeSet::new(),
            leftovers: BTreeSet::new(),
            orphans: BTreeSet::new(),
            effects: Vec::new(),
        }
    }
}

impl<C> Core<C> {
    /// For a log that has replaced a lost one, whose ids must not be given again.
    pub fn begin_ids_at(&mut self, first: JobId) {
        self.queue.reserve(JobId(first.0.saturating_sub(1)));
    }

    /// Takes the log's entries in order, before any input.
    pub fn replay(&mut self, job: JobId, entry: &Entry) {
        if !self.queue.apply(job, entry) {
            self.leftovers.insert(job);
        }
    }

    /// Takes a stored total, at its place among the entries.
    pub fn replay_usage(&mut self, row: UsageRow) {
        self.queue.totals.restore(row);
    }

    pub fn handle(&mut self, now: Time, input: Input<C>) -> Vec<Effect<C>> {
        self.now = now;
        let is_urgent = matches!(input, Input::Tick) || self.has_urgent_news();
        // The log may stop between a job's end and what that means for its dependants.
        self.settle_dependants();
        match input {
            Input::Request { from, request } => self.on_request(from, request),
            Input::Event(envelope) => self.on_event(envelope),
            Input::Answered { call, outcome } => self.on_answer(call, outcome),
            Input::ImageProposed { reply, proposal } => self.on_image_proposed(reply, proposal),
            Input::Users(users) => {
                self.users = users;
                self.cancel_jobs_of_removed_users();
            }
            Input::Tick => {
                self.keep_session();
                self.wake_overdue_waiters();
                self.forget_old_jobs();
            }
        }
        self.settle_dependants();
        self.session.is_put_off = !is_urgent && self.may_put_off();
        if !self.session.is_put_off {
            self.declare_demand_then_ack();
        }
        for job in std::mem::take(&mut self.touched) {
            self.wake_waiters(job);
        }
        std::mem::take(&mut self.effects)
    }

    fn record(&mut self, job: JobId, change: Change) {
        let entry = Entry { at_ms: self.now, change };
        self.queue.apply(job, &entry);
        self.touched.insert(job);
        self.effects.push(Effect::Store(job, entry));
    }

    fn forget_old_jobs(&mut self) {
        for _ in 0..FORGOTTEN_PER_TICK {
            if let Some(id) = self.leftovers.pop_first() {
                self.effects.push(Effect::Forget(id));
            } else if let Some(job) = self.queue.drop_oldest(self.now) {
                self.effects.extend(self.queue.totals.take_unstored(&job).map(Effect::StoreUsage));
                self.effects.push(Effect::Forget(job.id));
            } else {
                break;
            }
        }
    }
}
