//! Submitting jobs and following them.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use super::{AttemptSummary, Cause, Finding, JobEvent, Reason, Standing, TaskState, Usage};
use crate::{AgentName, Array, Indexes, ParseError, Resources, RoleName, Seconds, UserName, quote};

words! {
    /// The last token of a request about jobs. Each may be repeated safely, a submit or a requeue if it has a token.
    JobOperation {
        /// [`Submit`], answered by [`Submitted`].
        Submit = "submit",
        /// [`super::ListJobs`], answered by a [`super::Page`] of [`JobRow`].
        List = "list",
        /// [`GetJob`], answered by [`JobStatus`].
        Status = "status",
        /// [`Follow`], answered by [`Progress`].
        Follow = "follow",
        /// [`super::GetTasks`], answered by [`super::JobTasks`].
        Tasks = "tasks",
        /// [`CancelJob`], answered by the job's [`JobRow`].
        Cancel = "cancel",
        /// [`super::UpdateJob`], answered by the job's [`JobRow`].
        Update = "update",
        /// [`super::ChangeJob`], answered by the job's [`JobRow`]. No more of its tasks start.
        Hold = "hold",
        /// [`super::ChangeJob`], answered by the job's [`JobRow`]. It undoes `hold`.
        Release = "release",
        /// [`super::ChangeJob`], answered by the job's [`JobRow`]. What runs is ended and queued again.
        Requeue = "requeue",
        /// [`super::ReadKept`], answered by a [`super::LogChunk`].
        Output = "output",
        /// [`JobRef`], answered by a [`JobExplanation`].
        Why = "why",
        /// [`super::ListUsage`], answered by a [`super::Page`] of [`super::UsageRow`].
        Usage = "usage",
    }
}

/// The longest that `status` and `follow` wait for news before they answer.
pub const MAX_JOB_WAIT_MS: u64 = 5000;

/// Jobs are numbered from 1. In JSON the number is a string.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JobId(pub u64);

impl FromStr for JobId {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let invalid = |_| ParseError(format!("{} is not a job id such as 42", quote(text)));
        text.parse().map(Self).map_err(invalid)
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

serde_as_text!(JobId);

message! {
    /// What to run. A field that the server does not know refuses the job.
    pub struct JobSpec with [process_fields, placement_fields] {
        /// The program and its arguments. No shell reads them. With an image they follow its
        /// entrypoint, and if there are none, the image's own command does.
        #[serde(default)]
        command: Vec<String>,
        /// For each task.
        resources: Resources,
        ;
        /// Every user can see it. The program's file name if left out.
        name: Option<String>,
        /// A task for each index. With neither this nor `gang`, there is one task, of index 0.
        array: Option<Array>,
        /// So many tasks, indexed from 0, that start together and fail together.
        gang: Option<u32>,
        /// Only the first member of its gang runs the command. The others hold their resources for its
        /// steps, and end with it.
        once: bool,
        preemptible: bool,
        /// A task that has begun fails where it would be queued again, as when it is lost or preempted.
        no_requeue: bool,
        /// It is on hold from the start.
        held: bool,
        /// Any texts, for the program that submits it. Every user can see them.
        labels: BTreeMap<String, String>,
        /// A task is queued again when its silent agent is given up, though it may still be running.
        requeue_lost: bool,
        /// Between SIGTERM and SIGKILL; [`super::DEFAULT_GRACE`] if left out.
        grace_secs: Option<Seconds>,
        /// More tries for each index that fails, or for the gang as a whole.
        retries: u32,
        /// It starts once all of these have finished, and is cancelled if one ends in any other way.
        after: Vec<JobId>,
        /// It starts once all of these have ended, in whatever way.
        after_any: Vec<JobId>,
        /// It starts once all of these have failed or were cancelled, and is cancelled if one finishes.
        after_failure: Vec<JobId>,
        /// It starts no earlier than this.
        begin_at_ms: Option<u64>,
        /// More attempts after a time limit, which use none of its `retries`.
        resumes: u32,
        /// An attempt whose GPUs make no progress for so long fails, and is tried again elsewhere.
        #[serde(skip_serializing_if = "Option::is_none")]
        stall_timeout_secs: Option<Seconds>,
        /// A line for `/bin/sh`, which runs as a small job of its own once this one has ended.
        on_end: Option<String>,
        /// Which variables of `env` were given by name. These names outlive `env`.
        named_env: Vec<String>,
    }
}

impl JobSpec {
    /// The variables that Tender sets in every task of a job, whatever `env` says.
    pub const VARIABLES: &[&str] = &[
        "CUDA_DEVICE_ORDER",
        "CUDA_VISIBLE_DEVICES",
        "TENDER_AGENT",
        "TENDER_ATTEMPT",
        "TENDER_CPUS",
        "TENDER_GPU_UUIDS",
        "TENDER_JOB_ID",
        "TENDER_JOB_SOCKET",
        "TENDER_JOB_USER",
        "TENDER_PORTS",
        "TENDER_SANDBOX",
        "TENDER_TASK_ID",
        "TENDER_TASK_INDEX",
        "TENDER_THREADS",
    ];
    /// Those that it sets besides in a gang.
    pub const GANG_VARIABLES: &[&str] = &[
        "MASTER_ADDR",
        "MASTER_PORT",
        "NNODES",
        "NODE_RANK",
        "PET_MASTER_ADDR",
        "PET_MASTER_PORT",
        "PET_NNODES",
        "PET_NODE_RANK",
        "TENDER_AGENTS",
        "TENDER_HOSTS",
        "TENDER_INTERFACE",
    ];
}

message! {
    pub struct Submit {
        job: JobSpec,
        ;
        /// Any short text. A user's submits with the same token make one job.
        token: Option<String>,
    }
}

message! {
    /// The job is stored.
    pub struct Submitted { id: JobId, ; }
}

message! {
    pub struct JobRef { id: JobId, ; }
}

message! {
    pub struct CancelJob {
        id: JobId,
        ;
        /// Only these indexes of an array. The whole job if left out.
        indexes: Option<Indexes>,
        /// It becomes part of the job's `message`, which every user can see.
        reason: Option<String>,
    }
}

words! {
    /// Why a job's end is not just that of its tasks.
    JobReason {
        /// A job that it was to run after did not end as it had to.
        DependencyFailed = "dependency_failed",
        /// It has finished, but a task lacked some of its input or lost some of its output.
        Incomplete = "incomplete",
        /// Someone other than its owner cancelled it, or a reason was given.
        CancelRequested = "cancel_requested",
    }
}

words! {
    JobState {
        /// None of its tasks is on an agent.
        Queued = "queued",
        Running = "running",
        Finished = "finished",
        Failed = "failed",
        Cancelled = "cancelled",
    }
}

impl JobState {
    pub fn is_final(&self) -> bool {
        matches!(self, Self::Finished | Self::Failed | Self::Cancelled)
    }
}

message! {
    /// How many of a job's indexes are in each state.
    #[derive(Default)]
    pub struct TaskCounts {
        ;
        total: u64,
        queued: u64,
        running: u64,
        finished: u64,
        failed: u64,
        cancelled: u64,
    }
}

message! {
    /// What every user may know of a job. Times are milliseconds since 1970.
    pub struct JobRow {
        id: JobId,
        state: JobState,
        user: UserName,
        role: RoleName,
        ;
        name: String,
        /// For each task.
        resources: Resources,
        /// As in its spec.
        gpu_mem_mib: Option<u64>,
        mig: Option<String>,
        gang: bool,
        tasks: TaskCounts,
        submitted_at_ms: u64,
        started_at_ms: Option<u64>,
        ended_at_ms: Option<u64>,
        /// What `tender wait` exits with, once the job has ended.
        exit_code: Option<u8>,
        priority: i32,
        /// With `message`, set if the tasks' own ends do not explain the job's.
        reason: Option<JobReason>,
        message: String,
        usage: Usage,
        /// None of its tasks will start until it is released.
        held: bool,
        /// What it waits for, if that lies in the job queue. `why` also knows the cluster's causes.
        waits_for: Option<Cause>,
        /// The first few agents on which its tasks run, or once it has ended, on which the last of them ran.
        agents: Vec<AgentName>,
        /// The job's, or that which its role gave a running task.
        time_limit_secs: Option<Seconds>,
        /// Until the first of its running tasks reaches its limit.
        time_left_secs: Option<Seconds>,
        /// Set if it is the `on_end` command of that job.
        on_end_of: Option<JobId>,
        array: bool,
        labels: BTreeMap<String, String>,
        /// How the task failed whose code is `exit_code`.
        failure: Option<Reason>,
        /// For how long the GPUs of all its running tasks have been idle.
        idle_secs: Option<Seconds>,
        /// For how long it, or one of an array's tasks, has been stalled.
        stalled_secs: Option<Seconds>,
    }
}

words! {
    /// What the end of an attempt means for its index.
    Verdict {
        Finished = "finished",
        Failed = "failed",
        /// It failed, and uses one of its retries.
        Retry = "retry",
        /// It was interrupted or never began, and is queued again at no cost.
        Requeue = "requeue",
        /// It ran out of time, and uses one of its resumes.
        Resume = "resume",
        Cancelled = "cancelled",
        /// It ended because another member did, whose verdict holds for the gang.
        WithGang = "with_gang",
    }
}

message! {
    /// One try at one index, as it was when it started or when it ended.
    pub struct Attempt with [result_fields] {
        index: u32,
        /// From 1, as in `TENDER_ATTEMPT`.
        number: u32,
        state: TaskState,
        ;
        /// Set once it has ended.
        verdict: Option<Verdict>,
        /// With `launch`, where its logs are.
        agent: Option<AgentName>,
        launch: Option<String>,
        gpus: Vec<String>,
        ports: Vec<u16>,
        /// The job's, or its role's.
        time_limit_secs: Option<Seconds>,
        /// In what `follow` tells: when this was so.
        at_ms: Option<u64>,
    }
}

message! {
    /// The indexes that failed in one way.
    pub struct Failure {
        /// The lowest of them.
        example: Attempt,
        count: u64,
        /// Fewer than `count` once the job has failed at [`crate::limits::MAX_ARRAY_RANGES`] indexes.
        indexes: Indexes,
        ;
    }
}

message! {
    pub struct GetJob {
        id: JobId,
        ;
        /// If the job has not ended, wait so long for its end.
        wait_ms: u64,
        /// Also send what was submitted.
        with_spec: bool,
        /// Also send its history and its attempts.
        with_history: bool,
    }
}

message! {
    /// Only the job's owner gets more than `job`.
    pub struct JobStatus {
        job: JobRow,
        ;
        /// Its `env` and `script` are erased once the job has ended, and it never has `registry_auth`.
        spec: Option<JobSpec>,
        /// By lowest index. Of a gang, the one that brought down the others.
        failures: Vec<Failure>,
        /// Oldest first. Of a long history, only the first event and the latest are kept.
        history: Vec<JobEvent>,
        /// The latest few, oldest first. `follow` has them all.
        attempts: Vec<AttemptSummary>,
        trace_id: Option<String>,
    }
}

message! {
    /// Asks for the starts and ends of a job's attempts. The reader keeps the cursor, so a slow one
    /// misses nothing. Only the job's owner may ask.
    pub struct Follow {
        id: JobId,
        ;
        /// From the last [`Progress`]; the beginning if left out.
        cursor: Option<String>,
        /// If there is nothing past the cursor and the job lives, wait so long for more.
        wait_ms: u64,
    }
}

message! {
    pub struct Progress {
        job: JobRow,
        cursor: String,
        ;
        /// In the order of events. A short attempt may appear only at its end.
        attempts: Vec<Attempt>,
        /// There is more past `cursor` already. Without it, a job in a final state is fully told.
        more: bool,
    }
}

message! {
    pub struct JobExplanation {
        job: JobRow,
        ;
        /// How long it has had work queued and none running.
        waited_secs: Option<Seconds>,
        /// How its request stands in the cluster, while it has work queued.
        standing: Option<Standing>,
        /// What else holds it up.
        causes: Vec<Finding>,
        /// Which of all those causes it chiefly waits for, while it has work queued.
        chief: Option<Finding>,
        /// When its next task is likely to start, while it waits only for its turn and for room.
        start: Option<super::TimeRange>,
        /// As in [`JobStatus`].
        failures: Vec<Failure>,
    }
}
