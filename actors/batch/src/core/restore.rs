//! Jobs that have come back from a backup. They may have run since, and their tasks may still be running.

use bus_schema::internal::Time;
use bus_schema::v1::{Code, JobId, Problem};

use super::task::TaskKey;
use super::{Change, Core, Entry};

/// 2025 in seconds since 1970. Launches are numbered from the seconds since then.
const LAUNCH_ERA: u64 = 1_735_689_600;
const LEAST_SKIPPED: u64 = 1_000_000;

impl<C> Core<C> {
    /// The next id, and an entry for each unfinished job.
    pub fn after_restore(&self, backed_up: Time, now: Time) -> (JobId, Vec<(JobId, Entry)>) {
        let seconds = (now.0 / 1000).saturating_sub(LAUNCH_ERA);
        let skipped_launches = seconds.clamp(LEAST_SKIPPED, (u32::MAX / 2).into()) as u32;
        let change = Change::Restored { backed_up, skipped_launches };
        let entry = Entry { at_ms: now, change, request: None };
        let unfinished = self.queue.jobs.values().filter(|job| job.ended_at.is_none());
        (self.queue.next_id(), unfinished.map(|job| (job.id, entry.clone())).collect())
    }

    /// Whether this may have been launched after the backup, by a log that is lost.
    pub(super) fn is_from_lost_log(&self, key: TaskKey) -> bool {
        self.queue.get(&key.job).is_some_and(|job| {
            let is_known =
                job.live.get(&key.index).is_some_and(|it| it.tries.launch() == key.launch);
            key.launch <= job.skipped_launches && !is_known
        })
    }

    pub(super) fn orphans_of(&self, job: JobId) -> Vec<TaskKey> {
        self.orphans.iter().copied().filter(|key| key.job == job).collect()
    }

    pub(super) fn require_no_orphans(&self, job: JobId) -> Result<(), Problem> {
        let count @ 1.. = self.orphans_of(job).len() else { return Ok(()) };
        let message = format!(
            "{count} task(s) that job {job} started after the backup still run, and must not run twice \
             at once: wait for them, as `tender tasks` shows, or cancel the job"
        );
        Err(Problem::new(Code::BadRequest, message))
    }
}
