//! What goes into the core and what comes out. `C` stands for a caller who awaits an answer.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use bus_schema::UserName;
use bus_schema::internal::{Directory, JobImage};
use bus_schema::v1::{
    Accept, Accepted, Ack, CancelJob, ChangeJob, Code, Decline, Demand, Demanded, Envelope,
    Explain, Explanation, Extend, Follow, GetJob, GetTasks, JobExplanation, JobId, JobRef, JobRow,
    JobStatus, JobTasks, Kill, ListJobs, ListUsage, LogChunk, Page, Problem, ReadKept, Reconcile,
    Reply, Roles, Standing, Submit, Submitted, Subscribe, Subscribed, UpdateJob, UsageRow, Want,
};
use serde::Serialize;

use super::{ArchiveQuery, ArchivedJob, Control, Entry, OutputToKeep, Removal, StoredTotal};

#[derive(Debug)]
pub enum Input<C> {
    Request {
        from: Caller<C>,
        request: JobRequest,
    },
    Event(Envelope),
    Answered {
        call: CallId,
        outcome: Result<CallReply, Problem>,
    },
    /// By an agent, which has looked up a job's tag.
    ImageProposed {
        reply: C,
        proposal: JobImage,
    },
    /// At the start, and whenever it changes.
    Users(Arc<Directory>),
    Tick,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Caller<C> {
    pub user: UserName,
    /// The request comes from inside one of their jobs.
    pub is_in_job: bool,
    pub reply: C,
    /// These go out with the answer.
    pub warnings: Vec<Problem>,
    /// For the job that it submits.
    pub traceparent: Option<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum JobRequest {
    Submit(Box<Submit>),
    List(Box<ListJobs>),
    Status(GetJob),
    Follow(Follow),
    Tasks(GetTasks),
    Cancel(CancelJob),
    Why(JobRef),
    Usage(ListUsage),
    Control(Control, ChangeJob),
    Update(Box<UpdateJob>),
    Output(ReadKept),
}

/// Effects take place in order, and none before every earlier [`Effect::Store`] is durable. That one
/// rule is what stores a job before its id is told, a launch before its accept and a result before
/// its ack. Only a [`Call::Demand`], which commits to nothing, may go before the stores that precede it.
#[derive(Debug, Clone, PartialEq)]
pub enum Effect<C> {
    Store(JobId, Entry),
    /// Stores a total, which holds every earlier [`Effect::Store`] and no later one.
    StoreUsage(StoredTotal),
    /// Stores nothing, but fails as a store would if another server has taken over the log.
    CheckLease,
    /// Takes an ended job's secrets out of its records.
    Erase(JobId),
    StoreRemoval(Removal),
    /// Removes a job's records.
    Forget(JobId),
    /// Puts a job in the archive, and then removes its records.
    Archive(Box<ArchivedJob>),
    KeepOutput(Box<OutputToKeep>),
    AnswerFromArchive {
        to: Caller<C>,
        query: ArchiveQuery,
    },
    Call {
        id: CallId,
        session: Option<u64>,
        call: Call,
    },
    Answer(C, Result<Reply<Answer>, Problem>),
    /// Answers `follow` from the log, which holds `logged` attempts of the job.
    AnswerFromLog {
        to: Caller<C>,
        job: Box<JobRow>,
        cursor: Cursor,
        logged: u64,
    },
}

#[derive(Debug, Clone, PartialEq, Serialize)]
#[serde(untagged)]
pub enum Answer {
    Submitted(Submitted),
    Jobs(Page<JobRow>),
    Job(Box<JobRow>),
    Status(Box<JobStatus>),
    Tasks(Box<JobTasks>),
    Why(Box<JobExplanation>),
    Usage(Page<UsageRow>),
    Output(LogChunk),
    Image(JobImage),
}

#[derive(Debug, Clone, PartialEq)]
pub enum Call {
    Subscribe(Subscribe),
    Revive(Roles),
    Demand(Demand),
    Accept(Accept),
    Decline(Decline),
    Kill(Kill),
    Extend(Extend),
    Ack(Ack),
    Reconcile(Reconcile),
    Explain(Explain),
    Heartbeat,
    Fit(Box<Want>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallId(pub u64);

#[derive(Debug, Clone, PartialEq)]
pub enum CallReply {
    Subscribed(Subscribed),
    Demanded(Demanded),
    Accepted(Accepted),
    Explained(Explanation),
    Fits(Box<Standing>),
    Done,
}

/// How far a follower has read.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Cursor {
    pub attempts: u64,
    /// Of the last record read.
    pub sequence: u64,
}

impl FromStr for Cursor {
    type Err = Problem;

    fn from_str(text: &str) -> Result<Self, Problem> {
        let read = || {
            let (attempts, sequence) = text.split_once('-')?;
            Some(Self { attempts: attempts.parse().ok()?, sequence: sequence.parse().ok()? })
        };
        let message = "the cursor is not one that `follow` gave: leave it out to start again";
        read().ok_or_else(|| Problem::new(Code::BadRequest, message))
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.attempts, self.sequence)
    }
}
