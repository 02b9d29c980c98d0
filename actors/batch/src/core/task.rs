//! How a job's launches are named and counted.

use bus_schema::TaskId;
use bus_schema::v1::{Attempt, JobId, Reason, TaskState, Verdict};

/// What has become of the earlier launches of one index.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Tries {
    pub retries: u32,
    pub resumes: u32,
    pub interrupted: u32,
    pub preempted: u32,
    pub never_began: u32,
    /// It failed to start, and went to another agent.
    pub moved: u32,
    /// Numbers that may have been used after a backup.
    pub skipped: u32,
}

impl Tries {
    /// `TENDER_ATTEMPT`. A launch in which nothing ran does not count.
    pub fn attempt(self) -> u32 {
        1 + self.retries + self.resumes + self.interrupted + self.preempted
    }

    pub fn launch(self) -> u32 {
        self.attempt() + self.never_began + self.moved + self.skipped
    }

    #[must_use]
    pub fn after(mut self, ended: &Attempt) -> Self {
        match ended.verdict {
            Some(Verdict::Retry) => self.retries += 1,
            Some(Verdict::Resume) => self.resumes += 1,
            _ if never_began(ended) => self.never_began += 1,
            _ if failed_to_start(ended) => self.moved += 1,
            _ => return self.after_interruption(ended),
        }
        self
    }

    #[must_use]
    pub fn after_interruption(mut self, ended: &Attempt) -> Self {
        match ended.state {
            TaskState::Preempted => self.preempted += 1,
            _ => self.interrupted += 1,
        }
        self
    }
}

pub fn never_began(attempt: &Attempt) -> bool {
    matches!(attempt.reason, Some(Reason::NeverStarted | Reason::NotReached | Reason::UnknownTask))
}

pub fn failed_to_start(attempt: &Attempt) -> bool {
    attempt.reason.as_ref().is_some_and(Reason::is_failure_to_start)
}

/// One launch, whose task id is `<job>.<index>.<launch>`. No id is used twice, so a late update cannot
/// be taken for news of a later launch.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct TaskKey {
    pub job: JobId,
    pub index: u32,
    pub launch: u32,
}

impl TaskKey {
    pub fn read(id: &str) -> Option<Self> {
        let (job, rest) = id.split_once('.')?;
        let (index, launch) = rest.split_once('.')?;
        Some(Self {
            job: job.parse().ok()?,
            index: index.parse().ok()?,
            launch: launch.parse().ok()?,
        })
    }

    pub fn id(self) -> TaskId {
        let id = format!("{}.{}.{}", self.job, self.index, self.launch).parse();
        id.unwrap_or_else(|_| unreachable!("three numbers are a valid id"))
    }
}
