//! Finding jobs, and what has happened to one.

use super::{JobId, JobRow, JobState, Reason, Stream, TaskState, Verdict};
use crate::{AgentName, Array, Indexes, RoleName, Seconds, UserName};

/// How many ended jobs count as recent, of those that ended in the last day.
pub const RECENT_JOBS: usize = 20;
/// In one [`ListJobs`].
pub const MAX_LISTED_IDS: usize = 500;
/// Of the end of each stream, in [`ReadKept`].
pub const KEPT_OUTPUT_BYTES: u64 = 64 * 1024;

message! {
    /// A job is listed if it meets every filter that is given.
    #[derive(Default)]
    pub struct ListJobs {
        ;
        /// The `next` of the page before.
        after: Option<String>,
        /// Also the jobs in the archive. They come first, in no order, and one may come twice.
        all: bool,
        /// Leaves out all ended jobs but the last [`RECENT_JOBS`] of the last day.
        recent: bool,
        ids: Vec<JobId>,
        user: Option<UserName>,
        states: Vec<JobState>,
        /// The whole name.
        name: Option<String>,
        /// This role or one beneath it.
        role: Option<RoleName>,
        /// Leaves out the jobs that ended before then.
        since_ms: Option<u64>,
    }
}

impl ListJobs {
    /// It leaves `recent` aside, which depends on other jobs.
    pub fn matches(&self, job: &JobRow) -> bool {
        (self.ids.is_empty() || self.ids.contains(&job.id))
            && self.user.as_ref().is_none_or(|user| *user == job.user)
            && (self.states.is_empty() || self.states.contains(&job.state))
            && self.name.as_ref().is_none_or(|name| *name == job.name)
            && self.role.as_ref().is_none_or(|role| job.role.is_within(role))
            && job.ended_at_ms.is_none_or(|ended| Some(ended) >= self.since_ms)
    }
}

message! {
    pub struct GetTasks {
        id: JobId,
        ;
        /// Leaves out the placed tasks up to this index.
        after: Option<u32>,
    }
}

message! {
    /// Which of a job's tasks wait, and where the others are. Every user may ask.
    pub struct JobTasks {
        job: JobRow,
        ;
        array: Option<Array>,
        queued: Indexes,
        /// By rising index.
        placed: Vec<PlacedTask>,
        /// There are placed tasks after these.
        more: bool,
    }
}

message! {
    pub struct PlacedTask {
        index: u32,
        /// From 1, as in `TENDER_ATTEMPT`.
        attempt: u32,
        ;
        agent: Option<AgentName>,
        /// This and the next are set once it runs.
        launch: Option<String>,
        started_at_ms: Option<u64>,
        time_limit_secs: Option<Seconds>,
    }
}

message! {
    /// Something that happened to a job as a whole.
    pub struct JobEvent {
        at_ms: u64,
        message: String,
        ;
        /// Who asked for it, unless it was Tender's doing.
        by: Option<UserName>,
    }
}

message! {
    /// One try at one index, from the queue to its end.
    pub struct AttemptSummary {
        index: u32,
        number: u32,
        state: TaskState,
        queued_at_ms: u64,
        ;
        started_at_ms: Option<u64>,
        ended_at_ms: Option<u64>,
        agent: Option<AgentName>,
        launch: Option<String>,
        verdict: Option<Verdict>,
        reason: Option<Reason>,
        exit_code: Option<i32>,
        /// Only its beginning.
        message: String,
    }
}

message! {
    /// Asks for the copy that servers keep of the end of an attempt's output. It is answered by a
    /// [`super::LogChunk`], which may begin later than `offset`.
    pub struct ReadKept {
        id: JobId,
        index: u32,
        launch: String,
        stream: Stream,
        ;
        offset: u64,
    }
}
