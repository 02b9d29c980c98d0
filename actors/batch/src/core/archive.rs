//! What goes into the archive, and what is asked of it: jobs that have left the log, and the ends of
//! attempts' output.

use std::sync::Arc;

use bus_schema::internal::{Directory, Time};
use bus_schema::v1::{
    Attempt, GetJob, JobExplanation, JobId, JobStatus, ListJobs, Problem, ReadKept, Verdict,
};
use bus_schema::{AgentName, UserName};
use serde::{Deserialize, Serialize};

use super::job::Job;
use super::spec::json_bytes;
use super::{Answer, Caller, Core, Effect};

const MAX_ARCHIVED_BYTES: usize = 16 * 1024;
/// Of an array, only so many failures have their output kept.
const FAILURES_WITH_OUTPUT: u64 = 100;

/// This is stored.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ArchivedJob {
    pub status: JobStatus,
    /// As [`super::Submission::user_since`].
    user_since: Time,
}

impl ArchivedJob {
    /// Of a large job it leaves out details, the least useful first.
    pub fn of(job: &Job, now: Time) -> Self {
        let cuts: [fn(&mut JobStatus); 4] = [
            |it| drop(it.attempts.drain(..it.attempts.len().saturating_sub(4))),
            |it| it.failures.iter_mut().skip(1).for_each(|it| it.example.stderr_tail.clear()),
            |it| it.failures.clear(),
            |it| *it = JobStatus::new(it.job.clone()),
        ];
        let mut status = job.status(job.row(now), true, true);
        for cut in cuts {
            if json_bytes(&status) > MAX_ARCHIVED_BYTES {
                cut(&mut status);
            }
        }
        Self { status, user_since: job.submission.user_since }
    }

    pub fn answer(self, reader: &Rights, get: Option<&GetJob>) -> Answer {
        let mut status = self.status;
        if !reader.may_see(&status.job.user, self.user_since) {
            status = JobStatus::new(status.job);
        }
        let Some(get) = get else {
            let mut explanation = JobExplanation::new(status.job);
            explanation.failures = status.failures;
            return Answer::Why(Box::new(explanation));
        };
        status.spec.take_if(|_| !get.with_spec);
        if !get.with_history {
            status.history.clear();
            status.attempts.clear();
        }
        Answer::Status(Box::new(status))
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct Rights {
    pub user: UserName,
    since: Time,
    pub is_admin: bool,
}

impl Rights {
    /// Whether they may change a job of this owner, and see its command, environment and output.
    pub fn may_see(&self, owner: &UserName, owner_since: Time) -> bool {
        self.is_admin || (self.user == *owner && self.since == owner_since)
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum ArchiveQuery {
    /// Without `get` it answers `why`. `missing` is the answer if the archive lacks the job too.
    Job {
        id: JobId,
        get: Option<GetJob>,
        reader: Rights,
        missing: Problem,
    },
    List {
        filter: Box<ListJobs>,
        after: u64,
    },
    Output {
        owner: UserName,
        read: ReadKept,
    },
}

/// An attempt that has just ended, whose agent is to be asked for the end of its output.
#[derive(Debug, Clone, PartialEq)]
pub struct OutputToKeep {
    pub owner: UserName,
    pub job: JobId,
    pub index: u32,
    pub agent: AgentName,
    pub launch: String,
    /// Of stdout and stderr.
    pub bytes: [u64; 2],
}

impl OutputToKeep {
    /// `job` has yet to take this end in.
    pub fn of(job: &Job, ended: &Attempt) -> Option<Self> {
        let spec = &job.submission.spec;
        let is_wanted = match ended.verdict.as_ref()? {
            _ if spec.array.as_ref().is_none_or(|array| array.indexes().len() == 1) => true,
            verdict => *verdict == Verdict::Failed && job.failed < FAILURES_WITH_OUTPUT,
        };
        let bytes = [ended.stdout_bytes, ended.stderr_bytes];
        if !is_wanted || spec.output.is_some() || bytes == [0, 0] {
            return None;
        }
        let (agent, launch) = ended.agent.clone().zip(ended.launch.clone())?;
        let owner = job.submission.user.clone();
        Some(Self { owner, job: job.id, index: ended.index, agent, launch, bytes })
    }
}

impl<C> Core<C> {
    pub(super) fn users_for(&self, caller: &Caller<C>) -> Arc<Directory> {
        if caller.is_in_job { self.users.in_job_of(&caller.user) } else { self.users.clone() }
    }

    pub(super) fn rights(&self, caller: &Caller<C>) -> Rights {
        let (user, users) = (caller.user.clone(), self.users_for(caller));
        Rights { since: users.since(&user), is_admin: users.is_admin(&user), user }
    }

    pub(super) fn may_be_archived(&self, id: JobId) -> bool {
        id < self.queue.next_id() && !self.queue.jobs.contains_key(&id)
    }

    /// For a job that the queue does not have, as `missing` says.
    pub(super) fn ask_archive(
        &mut self,
        to: Caller<C>,
        id: JobId,
        get: Option<GetJob>,
        missing: Problem,
    ) {
        if !self.may_be_archived(id) {
            return self.answer(to, Err(missing));
        }
        let query = ArchiveQuery::Job { id, get, reader: self.rights(&to), missing };
        self.effects.push(Effect::AnswerFromArchive { to, query });
    }

    pub(super) fn on_read_kept(&mut self, to: Caller<C>, read: ReadKept) {
        match self.own_job(&self.rights(&to), read.id, "read") {
            Ok(job) => {
                let query = ArchiveQuery::Output { owner: job.submission.user.clone(), read };
                self.effects.push(Effect::AnswerFromArchive { to, query });
            }
            Err(problem) => self.answer(to, Err(problem)),
        }
    }
}
