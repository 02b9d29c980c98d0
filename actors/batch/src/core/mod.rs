//! The job queue and its side of the framework protocol, with no clock and no I/O.

mod archive;
mod avoidance;
mod cancel;
mod change;
mod control;
mod dependencies;
mod failures;
pub mod fit;
mod image;
mod io;
mod job;
mod launch;
mod listing;
mod offers;
mod on_end;
pub mod ordering;
pub(crate) mod output;
mod pace;
mod queue;
mod removals;
mod requests;
mod restore;
mod session;
mod silence;
mod spec;
mod stalls;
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
use bus_schema::v1::JobId;

pub use archive::{ArchiveQuery, ArchivedJob, OutputToKeep};
pub use change::{Change, Entry, Requested, Submission};
pub use control::Control;
pub use io::{Answer, Call, CallId, CallReply, Caller, Cursor, Effect, Input, JobRequest};
pub(crate) use listing::{ARCHIVE_CURSOR, JOBS_PER_PAGE};
use queue::Queue;
pub(crate) use removals::MAX_REMEMBERED;
pub use removals::Removal;
use requests::Waiter;
use session::Session;
pub(crate) use spec::{CALL_BUDGET, erase_secrets, json_bytes};
pub(crate) use task::TaskKey;
pub use usage::StoredTotal;

pub struct Core<C> {
    now: Time,
    queue: Queue,
    users: Arc<Directory>,
    session: Session<C>,
    undecided: start_failures::Undecided,
    waiters: BTreeMap<JobId, Vec<Waiter<C>>>,
    /// Jobs that the current input has changed.
    touched: BTreeSet<JobId>,
    /// Jobs that were forgotten, and whose records were only partly removed.
    leftovers: BTreeSet<JobId>,
    removals: removals::Removals,
    /// Live tasks whose launches the log has lost.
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
            touched: BTreeSet::new(),
            leftovers: BTreeSet::new(),
            removals: Default::default(),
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

    /// Takes the log's entries before any input, each with its place there, and each job's in order.
    pub fn replay(&mut self, sequence: u64, job: JobId, entry: &Entry) {
        if !self.queue.apply(sequence, job, entry) {
            self.leftovers.insert(job);
        }
    }

    /// Takes a stored total, at its place among the entries.
    pub fn replay_usage(&mut self, sequence: u64, row: StoredTotal) {
        self.queue.totals.restore(sequence, row);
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
                self.tidy_log();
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
        self.enter(job, Entry { at_ms: self.now, change, request: None });
    }

    fn record_request(&mut self, job: JobId, change: Change, request: Requested) {
        self.enter(job, Entry { at_ms: self.now, change, request: Some(Box::new(request)) });
    }

    fn enter(&mut self, job: JobId, entry: Entry) {
        self.queue.apply(u64::MAX, job, &entry);
        self.touched.insert(job);
        self.effects.push(Effect::Store(job, entry));
    }
}
