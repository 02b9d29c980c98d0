//! What the first page says, as a function of a snapshot.

mod headline;
mod notes;
#[cfg(test)]
mod tests;
mod tiles;

use std::collections::BTreeMap;

use bus_schema::Resources;
use bus_schema::v1::{JobId, JobRow, RoleRow, TaskRow};
use serde::Serialize;

pub use tiles::Filter;

use crate::view::{GpuState, Likeness, Snapshot, Wait, Waiter};

const ROLES_SHOWN: usize = 40;

#[derive(Serialize)]
pub struct Overview<'a> {
    headline: headline::Headline,
    notes: Vec<notes::Note>,
    total: &'a Resources,
    used: &'a Resources,
    gpus: &'a BTreeMap<GpuState, u64>,
    agent_count: usize,
    tiles: tiles::Tiles<'a>,
    /// Those with the largest shares, by name.
    roles: Vec<&'a RoleRow>,
    role_count: usize,
    waits: &'a [Wait],
    queue: Queue,
}

#[derive(Debug, Serialize)]
struct Queue {
    /// With tasks queued.
    jobs: usize,
    /// With wants unmet.
    frameworks: usize,
    /// For each explained job, how many more its row stands for.
    like_jobs: BTreeMap<JobId, usize>,
    /// Those that no row stands for.
    unexplained_jobs: usize,
}

impl Queue {
    fn of(snapshot: &Snapshot) -> Self {
        let mut unexplained: BTreeMap<Likeness, Vec<JobId>> = BTreeMap::new();
        for job in snapshot.jobs.iter().filter(|job| job.tasks.queued > 0) {
            unexplained.entry(Likeness::of(job)).or_default().push(job.id);
        }
        let jobs = unexplained.values().map(Vec::len).sum();
        let mut like_jobs = BTreeMap::new();
        for wait in &snapshot.waits {
            // The listed row gives the likeness, since the job may have changed when it was asked.
            let Waiter::Job { job, .. } = &wait.who else { continue };
            let Some(listed) = listed_job(snapshot, job.id) else { continue };
            let alike = unexplained.remove(&Likeness::of(listed)).unwrap_or_default();
            like_jobs.insert(job.id, alike.iter().filter(|&&id| id != job.id).count());
        }
        let frameworks = snapshot.census.frameworks.iter();
        let frameworks = frameworks.filter(|it| it.row.waiting > 0 && !it.id().is_batch()).count();
        let unexplained_jobs = unexplained.values().map(Vec::len).sum();
        Self { jobs, frameworks, like_jobs, unexplained_jobs }
    }
}

impl<'a> Overview<'a> {
    /// `tasks` serve only to name who holds idle GPUs.
    pub fn new(snapshot: &'a Snapshot, tasks: &[TaskRow], filter: &Filter) -> Self {
        let (census, queue) = (&snapshot.census, Queue::of(snapshot));
        let mut roles: Vec<&RoleRow> = snapshot.roles.iter().collect();
        roles.sort_by_key(|role| std::cmp::Reverse(role.share));
        roles.truncate(ROLES_SHOWN);
        roles.sort_by(|a, b| a.name.as_str().split('/').cmp(b.name.as_str().split('/')));
        Self {
            headline: headline::of(snapshot, &queue),
            notes: notes::of(snapshot, tasks),
            total: &census.total,
            used: &census.used,
            gpus: &census.gpus,
            agent_count: census.agents.len(),
            tiles: tiles::of(&census.agents, filter),
            roles,
            role_count: snapshot.roles.len(),
            waits: &snapshot.waits,
            queue,
        }
    }
}

/// The job that a task belongs to. Other frameworks too may give their tasks the label `job`.
pub fn job_of<'a>(snapshot: &'a Snapshot, task: &TaskRow) -> Option<&'a JobRow> {
    let batch = bus_schema::FrameworkId::batch();
    let id = task.labels.get("job").filter(|_| task.framework == batch.name)?.parse().ok()?;
    listed_job(snapshot, id).filter(|job| job.user == task.user)
}

fn listed_job(snapshot: &Snapshot, id: JobId) -> Option<&JobRow> {
    snapshot.jobs.get(snapshot.jobs.binary_search_by_key(&id, |job| job.id).ok()?)
}

/// `8,000`.
fn number(count: u64) -> String {
    match count {
        ..1000 => count.to_string(),
        _ => format!("{},{:03}", number(count / 1000), count % 1000),
    }
}

/// `1 GPU is`, `2 GPUs are`.
fn counted(count: u64, one: &str, many: &str) -> String {
    format!("{} {}", number(count), if count == 1 { one } else { many })
}
