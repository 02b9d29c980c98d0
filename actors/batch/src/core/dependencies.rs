//! Jobs that run after others.

use std::collections::{BTreeMap, BTreeSet};

use bus_schema::v1::{Cause, Finding, JobId, JobSpec, JobState, Problem};

use super::job::Job;
use super::{Change, Core};

const NAMED_AT_MOST: usize = 10;

#[derive(Debug, Default)]
pub struct Dependants {
    /// The held jobs that wait for each job.
    of: BTreeMap<JobId, BTreeSet<JobId>>,
    /// Held jobs that may now have to be released or cancelled.
    due: BTreeSet<JobId>,
}

impl Dependants {
    /// Takes account of a job to which `change` has just been applied.
    pub fn track(&mut self, job: &Job, change: &Change) {
        let earlier = &job.submission.spec.after;
        if job.is_held && matches!(change, Change::Submitted(_)) {
            self.due.insert(job.id);
            for &id in earlier {
                self.of.entry(id).or_default().insert(job.id);
            }
        }
        if job.ended_at.is_none() {
            return;
        }
        self.due.extend(self.of.remove(&job.id).unwrap_or_default());
        for id in earlier {
            if self.of.get_mut(id).is_some_and(|rest| rest.remove(&job.id) && rest.is_empty()) {
                self.of.remove(id);
            }
        }
    }
}

impl<C> Core<C> {
    pub(super) fn check_dependencies(&self, spec: &JobSpec) -> Result<(), Problem> {
        let missing = spec.after.iter().find_map(|&id| self.job(id).err());
        missing.map_or(Ok(()), |it| {
            Err(Problem::new(it.code, format!("cannot run after that job: {}", it.message)))
        })
    }

    /// A job is forgotten only after this has run, so one that is missing here had finished.
    fn unfinished_before(&self, job: &Job) -> impl Iterator<Item = (JobId, JobState)> {
        let kept = job.submission.spec.after.iter().filter_map(|id| self.queue.jobs.get(id));
        kept.map(|it| (it.id, it.state_for_dependants()))
            .filter(|(_, state)| *state != JobState::Finished)
    }

    pub(super) fn settle_dependants(&mut self) {
        while let Some(id) = self.queue.dependants.due.pop_first() {
            let held = self.queue.jobs.get(&id).filter(|it| it.is_held && it.ended_at.is_none());
            let Some(job) = held else { continue };
            let failed = self.unfinished_before(job).find(|(_, state)| state.is_final());
            if let Some((job, state)) = failed {
                self.record(id, Change::DependencyFailed { job, state });
            } else if self.unfinished_before(job).count() == 0 {
                self.record(id, Change::Released {});
            }
        }
    }

    pub(super) fn explain_hold(&self, job: &Job) -> Finding {
        let mut waiting =
            self.unfinished_before(job).map(|(id, state)| format!("job {id} ({state})"));
        let named = waiting.by_ref().take(NAMED_AT_MOST).collect::<Vec<_>>().join(", ");
        let message = match waiting.count() {
            0 => format!("it runs after {named}"),
            more => format!("it runs after {named} and {more} more"),
        };
        Finding::new(Cause::Dependency, message)
    }
}
