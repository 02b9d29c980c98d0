//! Cancelling a job, or some indexes of an array.

use bus_schema::Indexes;
use bus_schema::limits::MAX_ARRAY_RANGES;
use bus_schema::v1::{CancelJob, Code, JobId, Problem};

use super::job::Job;
use super::{Answer, Caller, Change, Core, Submission};

impl<C> Core<C> {
    pub(super) fn cancel_jobs_of_removed_users(&mut self) {
        let live = self
            .queue
            .jobs
            .values()
            .map(Box::as_ref)
            .filter(|it| it.ended_at.is_none() && !it.is_cancelled());
        let orphans = live.filter(|job| {
            let Submission { user, user_since, .. } = &job.submission;
            self.users.removed.contains(user) || self.users.since(user) > *user_since
        });
        for id in orphans.map(|job| job.id).collect::<Vec<_>>() {
            self.record(id, Change::Cancelled {});
            self.kill_doomed(id);
        }
    }

    pub(super) fn kill_doomed(&mut self, id: JobId) {
        let doomed = self.queue.get(&id).into_iter().flat_map(Job::doomed_tasks);
        self.kill(&doomed.collect::<Vec<_>>());
    }

    /// There is no job left to answer with, so this is told as a refusal.
    fn cancel_orphans(&mut self, from: &Caller<C>, id: JobId) -> Result<(), Problem> {
        let tasks = self.orphans_of(id);
        if tasks.is_empty() || self.queue.jobs.contains_key(&id) {
            return Ok(());
        }
        self.users_for(from)
            .require_admin(&from.user, "end the tasks of a job whose record is lost")?;
        self.kill(&tasks);
        let message = format!(
            "the record of job {id} is lost; its {} live task(s) are being killed",
            tasks.len()
        );
        Err(Problem::new(Code::NotFound, message))
    }

    pub(super) fn cancel(
        &mut self,
        from: &Caller<C>,
        cancel: CancelJob,
    ) -> Result<Answer, Problem> {
        self.cancel_orphans(from, cancel.id)?;
        let request = super::control::requested(&from.user, cancel.reason, None)?;
        let job = self.own_job(&self.rights(from), cancel.id, "cancel")?;
        if let Some(indexes) = &cancel.indexes {
            check(job, indexes)?;
        }
        let mut orphans = self.orphans_of(cancel.id);
        orphans.retain(|key| cancel.indexes.as_ref().is_none_or(|it| it.contains(key.index)));
        let change = match cancel.indexes {
            _ if job.ended_at.is_some() || job.is_cancelled() => None,
            Some(indexes) => {
                job.has_work_at(&indexes).then_some(Change::IndexesCancelled { indexes })
            }
            None => Some(Change::Cancelled {}),
        };
        if let Some(change) = change {
            self.record_request(cancel.id, change, request);
            self.kill_doomed(cancel.id);
        }
        self.kill(&orphans);
        self.row_answer(cancel.id)
    }
}

fn check(job: &Job, indexes: &Indexes) -> Result<(), Problem> {
    let id = job.id;
    let refuse =
        |code, why: String| Err(Problem::new(code, format!("nothing was cancelled: {why}")));
    let Some(array) = &job.submission.spec.array else {
        return refuse(Code::BadRequest, format!("job {id} is not an array, so cancel it whole"));
    };
    if indexes.is_empty() {
        return refuse(Code::BadRequest, "the list of indexes is empty".into());
    }
    if let Some(index) = indexes.iter().find(|&index| !array.indexes().contains(index)) {
        let own = array.indexes().to_string();
        return refuse(Code::NotFound, format!("job {id} has no index {index}, only {own:.200}"));
    }
    if job.untried_without(indexes).parts() > MAX_ARRAY_RANGES {
        let why = format!("job {id} would be left in more than {MAX_ARRAY_RANGES} ranges");
        return refuse(Code::TooLarge, why);
    }
    Ok(())
}
