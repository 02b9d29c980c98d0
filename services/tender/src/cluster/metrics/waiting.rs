//! What waits, by the chief reason for it.

use std::collections::BTreeMap;

use bus_schema::v1::{Cause, JobId, JobRow, JobState};
use bus_schema::{Milli, RoleName};
use tender_dashboard::view::{Likeness, Snapshot, Wait, Waiter};
use tender_runtime::metrics::{Page, Samples, known, seconds};

use super::quantities::units;

/// Only the first of a long queue are explained, and none of those is like this work.
const UNEXAMINED: &str = "unexamined";

pub fn write(page: &mut Page, snapshot: &Snapshot) {
    let reasons = [Cause::KNOWN, &[UNEXAMINED]].concat();
    let [mut tasks, mut gpus] = [(); 2].map(|()| Samples::zeroes("reason", &reasons));
    let mut add = |wait: Option<&Wait>, count: u64, gpus_each: Milli| {
        let reason = wait.map_or(UNEXAMINED, |it| known(Cause::KNOWN, it.obstacle.cause.as_str()));
        tasks.add(&[("reason", reason)], count as f64);
        gpus.add(&[("reason", reason)], count as f64 * units(gpus_each));
    };
    let explained = Explained::among(&snapshot.waits);
    let mut jobs = Samples::zeroes("state", &["queued", "running"]);
    for job in snapshot.jobs.iter().filter(|job| !job.state.is_final()) {
        jobs.add(&[("state", known(JobState::KNOWN, job.state.as_str()))], 1.0);
        add(explained.for_job(job), job.tasks.queued, job.resources.gpus);
    }
    for framework in snapshot.census.frameworks.iter().filter(|it| !it.id().is_batch()) {
        let wait = explained.frameworks.get(framework.id().to_string().as_str()).copied();
        add(wait, framework.row.waiting, wait.map_or(Milli::ZERO, |it| it.resources.gpus));
    }
    page.gauge("jobs", "Jobs that have not ended, by state", jobs);
    page.gauge("waiting_tasks", "Tasks that wait, by the chief reason", tasks);
    page.gauge("waiting_gpus", "The GPUs that waiting tasks ask for, by the chief reason", gpus);

    let waited = snapshot.waits.iter().filter_map(|wait| match wait.who {
        Waiter::Job { waited_secs, .. } if !is_self_imposed(wait) => waited_secs,
        _ => None,
    });
    let help = "The longest that a job has been waiting for resources";
    page.gauge("longest_wait_seconds", help, waited.map(seconds).fold(0.0, f64::max));
}

/// The queued tasks of jobs, with those of the roles beneath.
pub fn by_role(jobs: &[JobRow]) -> BTreeMap<RoleName, u64> {
    let mut queued = BTreeMap::new();
    for job in jobs.iter().filter(|job| job.tasks.queued > 0) {
        for role in std::iter::successors(Some(job.role.clone()), RoleName::parent) {
            *queued.entry(role).or_default() += job.tasks.queued;
        }
    }
    queued
}

/// The job's own options hold it back, whatever the cluster has.
fn is_self_imposed(wait: &Wait) -> bool {
    matches!(
        wait.obstacle.cause,
        Cause::Dependency | Cause::ArrayLimit | Cause::JobHeld | Cause::BeginTime
    )
}

#[derive(Default)]
struct Explained<'a> {
    jobs: BTreeMap<JobId, &'a Wait>,
    alike: BTreeMap<Likeness<'a>, &'a Wait>,
    /// The first unmet want of each.
    frameworks: BTreeMap<&'a str, &'a Wait>,
}

impl<'a> Explained<'a> {
    fn among(waits: &'a [Wait]) -> Self {
        let mut explained = Self::default();
        for wait in waits {
            match &wait.who {
                Waiter::Job { job, .. } => {
                    explained.jobs.insert(job.id, wait);
                    explained.alike.insert(Likeness::of(job), wait);
                }
                Waiter::Want { framework, .. } => {
                    explained.frameworks.entry(framework).or_insert(wait);
                }
            }
        }
        explained
    }

    fn for_job(&self, job: &'a JobRow) -> Option<&'a Wait> {
        self.jobs.get(&job.id).or_else(|| self.alike.get(&Likeness::of(job))).copied()
    }
}
