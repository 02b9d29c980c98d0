//! Users who hold, release, requeue and update jobs in the midst of the faults.

use anyhow::Result;
use bus_schema::Seconds;
use bus_schema::v1::{ChangeJob, Code, JobId, Problem, UpdateJob};
use tender_batch::core::{Answer, Control, JobRequest};

use super::cluster::Cluster;
use super::jobs::{Asker, OWNERS};

impl Cluster {
    pub(super) fn change_a_job(&mut self) -> Result<()> {
        let at = self.rng.usize(..=self.submitter.jobs.len());
        let Some((job, id)) = self.submitter.jobs.get(at).and_then(|job| Some((job, job.id?)))
        else {
            return Ok(());
        };
        let (spec, is_owner) = (&job.submit.job, self.rng.u8(..5) > 0);
        self.submitter.changes += 1;
        let number = self.submitter.changes;
        let (mut change, mut update) = (ChangeJob::new(id), UpdateJob::new(id));
        change.token = Some(number.to_string());
        update.token.clone_from(&change.token);
        // None of these keeps a job from running, or from ending in time.
        update.priority = Some(self.rng.i32(-1..=2));
        update.mem_mib = self.rng.bool().then(|| spec.resources.mem_mib - self.rng.u64(..2));
        update.mem_mib.take_if(|_| spec.resources.mem_mib > 512);
        let longer =
            |limit: Seconds| Seconds::from_millis(limit.as_millis() + self.rng.u64(..9000));
        update.time_limit_secs = spec.time_limit_secs.map(longer);
        let (request, must_store) = match self.rng.u8(..6) {
            0 => (JobRequest::Control(Control::Hold, change), false),
            1 => (JobRequest::Control(Control::Release, change), false),
            2 => {
                if is_owner {
                    self.referee.on_requeue(id);
                }
                (JobRequest::Control(Control::Requeue, change), true)
            }
            _ => (JobRequest::Update(Box::new(update)), true),
        };
        self.trace(|| format!("CHANGE {request:?}"));
        let user = OWNERS[(at + usize::from(!is_owner)) % OWNERS.len()];
        self.ask_batch(user, Asker::Change { id, number, is_owner, must_store }, request)
    }

    pub(super) fn release_jobs(&mut self) -> Result<()> {
        let held = self.submitter.rows.values().filter(|row| row.held);
        for (id, user) in held.map(|row| (row.id, row.user.clone())).collect::<Vec<_>>() {
            let request = JobRequest::Control(Control::Release, ChangeJob::new(id));
            self.ask_batch(user.as_str(), Asker::Other, request)?;
        }
        Ok(())
    }

    /// A hold or a release that changes nothing need store nothing.
    pub(super) fn check_change(
        &mut self,
        (id, number): (JobId, u64),
        is_owner: bool,
        must_store: bool,
        outcome: &Result<Answer, Problem>,
    ) {
        let requests = self.store.jobs.iter().filter(|(job, _)| *job == id);
        let mut tokens = requests.filter_map(|(_, entry)| entry.request.as_ref()?.token.as_ref());
        let is_stored = tokens.any(|token| *token == number.to_string());
        let is_right = match outcome {
            Ok(_) => is_owner && (is_stored || !must_store),
            Err(Problem { code: Code::NotPermitted, .. }) => !is_owner && !is_stored,
            Err(_) => !is_stored,
        };
        self.count(if is_stored { "jobs changed" } else { "changes of jobs refused or needless" });
        self.referee.expect(is_right, 15, || {
            format!("change {number} of job {id} is answered {outcome:?}; stored: {is_stored}")
        });
    }
}
