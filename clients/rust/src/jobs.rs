//! Submitting jobs and asking after them.

use std::time::Duration;

use bus_schema::v1::{
    CancelJob, ChangeJob, Follow, GetJob, GetTasks, JobExplanation, JobId, JobOperation, JobRef,
    JobRow, JobSpec, JobStatus, JobTasks, ListJobs, ListUsage, LogChunk, MAX_JOB_WAIT_MS, Progress,
    ReadKept, Reply, Submit, Submitted, UpdateJob, UsageRow,
};
use bus_schema::{Indexes, subject};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::client::Ask;
use crate::{Client, Error};

/// How long an outage may last before we stop waiting for a job, which goes on regardless.
pub(crate) const OUTAGE_PATIENCE: Duration = Duration::from_secs(600);
/// Short, since a request that a dying server took with it is repeated only after this.
pub(crate) const POLL_MS: u64 = 2000;

impl Client {
    /// Returns once the job is stored. However often the request has to be repeated, it makes one job.
    pub async fn submit(&self, job: JobSpec) -> Result<JobId, Error> {
        Ok(self.submit_with_warnings(job).await?.body.id)
    }

    /// As [`Client::submit`], with what the cluster remarks on the job.
    pub async fn submit_with_warnings(&self, job: JobSpec) -> Result<Reply<Submitted>, Error> {
        let mut submit = Submit::new(job);
        submit.token = Some(nuid::next().to_string());
        self.submit_in_full(&submit).await
    }

    /// For a caller that keeps its own tokens, and so can repeat a submit after its own restart.
    pub async fn submit_with_token(&self, submit: &Submit) -> Result<JobId, Error> {
        Ok(self.submit_in_full(submit).await?.body.id)
    }

    /// As [`Client::submit_with_token`], with what the cluster remarks on the job.
    pub async fn submit_in_full(&self, submit: &Submit) -> Result<Reply<Submitted>, Error> {
        let ask = Ask::new(subject::job_request(self.user(), &JobOperation::Submit), submit)?;
        match submit.token {
            Some(_) => self.ask(&ask).await,
            None => self.ask_once(&ask).await,
        }
    }

    /// Every user's jobs, oldest first.
    pub async fn jobs(&self) -> Result<Vec<JobRow>, Error> {
        self.find_jobs(ListJobs::new()).await
    }

    /// The jobs that meet the filter, oldest first.
    pub async fn find_jobs(&self, filter: ListJobs) -> Result<Vec<JobRow>, Error> {
        let subject = subject::job_request(self.user(), &JobOperation::List);
        let mut rows: Vec<JobRow> = self.all_pages(subject, filter, |it| &mut it.after).await?;
        rows.sort_by_key(|row| row.id);
        rows.dedup_by_key(|row| row.id);
        Ok(rows)
    }

    pub async fn status(&self, get: &GetJob) -> Result<JobStatus, Error> {
        self.about_job(JobOperation::Status, get, get.wait_ms).await
    }

    /// Returns when the job has ended. Once it has found the job, it outlasts an outage of ten minutes.
    pub async fn wait(&self, job: JobId) -> Result<JobStatus, Error> {
        let mut get = GetJob::new(job);
        let mut status = self.status(&get).await?;
        get.wait_ms = POLL_MS;
        let patient = self.clone().with_patience(OUTAGE_PATIENCE);
        while !status.job.state.is_final() {
            status = patient.status(&get).await?;
        }
        Ok(status)
    }

    /// Which of the job's tasks wait, and where all the others are.
    pub async fn job_tasks(&self, job: JobId) -> Result<JobTasks, Error> {
        let mut get = GetTasks::new(job);
        let mut all: JobTasks = self.about_job(JobOperation::Tasks, &get, 0).await?;
        while let Some(last) = all.placed.last().filter(|it| all.more && Some(it.index) > get.after)
        {
            get.after = Some(last.index);
            let page: JobTasks = self.about_job(JobOperation::Tasks, &get, 0).await?;
            all.placed.extend(page.placed);
            all.more = page.more;
        }
        Ok(all)
    }

    /// One page of the job's attempts. [`Client::output`] reads them all, with their logs.
    pub async fn follow(&self, follow: &Follow) -> Result<Progress, Error> {
        self.about_job(JobOperation::Follow, follow, follow.wait_ms).await
    }

    /// Returns once that is stored. The job ends when its tasks have.
    pub async fn cancel(&self, job: JobId) -> Result<JobRow, Error> {
        self.cancel_in_full(&CancelJob::new(job)).await
    }

    /// Cancels only these indexes of an array.
    pub async fn cancel_indexes(&self, job: JobId, indexes: Indexes) -> Result<JobRow, Error> {
        let mut cancel = CancelJob::new(job);
        cancel.indexes = Some(indexes);
        self.cancel_in_full(&cancel).await
    }

    pub async fn cancel_in_full(&self, cancel: &CancelJob) -> Result<JobRow, Error> {
        self.about_job(JobOperation::Cancel, cancel, 0).await
    }

    pub async fn update(&self, mut update: UpdateJob) -> Result<JobRow, Error> {
        update.token.get_or_insert_with(|| nuid::next().to_string());
        self.about_job(JobOperation::Update, &update, 0).await
    }

    /// No more of its tasks start until it is released. Those that run go on.
    pub async fn hold(&self, change: ChangeJob) -> Result<JobRow, Error> {
        self.change(JobOperation::Hold, change).await
    }

    pub async fn release(&self, change: ChangeJob) -> Result<JobRow, Error> {
        self.change(JobOperation::Release, change).await
    }

    /// Ends its running tasks, and queues them again at no cost to their retries.
    pub async fn requeue(&self, change: ChangeJob) -> Result<JobRow, Error> {
        self.change(JobOperation::Requeue, change).await
    }

    async fn change(
        &self,
        operation: JobOperation,
        mut change: ChangeJob,
    ) -> Result<JobRow, Error> {
        change.token.get_or_insert_with(|| nuid::next().to_string());
        self.about_job(operation, &change, 0).await
    }

    /// The end of an attempt's output, for when its agent cannot give that.
    pub async fn read_kept(&self, read: &ReadKept) -> Result<LogChunk, Error> {
        self.about_job(JobOperation::Output, read, 0).await
    }

    /// What each user's jobs have used in each role.
    pub async fn usage(&self) -> Result<Vec<UsageRow>, Error> {
        self.usage_in(ListUsage::new()).await
    }

    pub async fn usage_in(&self, period: ListUsage) -> Result<Vec<UsageRow>, Error> {
        let subject = subject::job_request(self.user(), &JobOperation::Usage);
        self.all_pages(subject, period, |it| &mut it.after).await
    }

    pub async fn why(&self, job: JobId) -> Result<JobExplanation, Error> {
        self.about_job(JobOperation::Why, &JobRef::new(job), 0).await
    }

    async fn about_job<T: DeserializeOwned>(
        &self,
        operation: JobOperation,
        body: &impl Serialize,
        wait_ms: u64,
    ) -> Result<T, Error> {
        let ask = Ask::new(subject::job_request(self.user(), &operation), body)?;
        Ok(self.ask(&ask.waiting(wait_ms.min(MAX_JOB_WAIT_MS))).await?.body)
    }
}
