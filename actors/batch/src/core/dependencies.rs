//! Jobs that wait for others to end, or for a time.

use std::collections::{BTreeMap, BTreeSet};

use bus_schema::Seconds;
use bus_schema::internal::Time;
use bus_schema::v1::{Cause, Finding, JobId, JobSpec, JobState, Problem};

use super::job::Job;
use super::{Change, Core};

const NAMED_AT_MOST: usize = 10;

/// Whether an earlier job's final state is one that lets a later job run.
type Condition = fn(&JobState) -> bool;

/// The jobs that this one runs after.
pub fn of(spec: &JobSpec) -> impl Iterator<Item = (JobId, Condition)> {
    let lists: [(&Vec<JobId>, Condition); 3] = [
        (&spec.after, |state| *state == JobState::Finished),
        (&spec.after_any, |_| true),
        (&spec.after_failure, |state| *state != JobState::Finished),
    ];
    lists.into_iter().flat_map(|(ids, condition)| ids.iter().map(move |&id| (id, condition)))
}

#[derive(Debug, Default)]
pub struct Dependants {
    /// The deferred jobs that wait for each job.
    of: BTreeMap<JobId, BTreeSet<JobId>>,
    /// Those that wait for a time.
    timed: BTreeSet<(Time, JobId)>,
    /// Deferred jobs that may now have to be released or cancelled.
    due: BTreeSet<JobId>,
}

impl Dependants {
    /// Takes account of a job to which `change` has just been applied.
    pub fn track(&mut self, job: &Job, change: &Change) {
        let spec = &job.submission.spec;
        let begin = spec.begin_at_ms.map(|at| (Time(at), job.id));
        if job.is_deferred && matches!(change, Change::Submitted(_)) {
            self.due.insert(job.id);
            self.timed.extend(begin);
            for (id, _) in of(spec) {
                self.of.entry(id).or_default().insert(job.id);
            }
        }
        if job.ended_at.is_none() {
            return;
        }
        if let Some(begin) = begin {
            self.timed.remove(&begin);
        }
        self.due.extend(self.of.remove(&job.id).unwrap_or_default());
        for (id, _) in of(spec) {
            if self.of.get_mut(&id).is_some_and(|rest| rest.remove(&job.id) && rest.is_empty()) {
                self.of.remove(&id);
            }
        }
    }

    fn next_due(&mut self, now: Time) -> Option<JobId> {
        let has_come = self.timed.first().is_some_and(|&(at, _)| at <= now);
        if has_come { self.timed.pop_first().map(|(_, id)| id) } else { self.due.pop_first() }
    }
}

impl<C> Core<C> {
    pub(super) fn check_dependencies(&self, spec: &JobSpec) -> Result<(), Problem> {
        let missing = of(spec).find_map(|(id, _)| self.job(id).err());
        missing.map_or(Ok(()), |it| {
            Err(Problem::new(it.code, format!("cannot run after that job: {}", it.message)))
        })
    }

    /// A job is forgotten only after this has run, so one that is missing here had ended as it had to.
    fn unmet_dependencies(&self, job: &Job) -> impl Iterator<Item = (JobId, JobState)> {
        of(&job.submission.spec).filter_map(|(id, condition)| {
            let state = self.queue.get(&id)?.state_for_dependants();
            (!state.is_final() || !condition(&state)).then_some((id, state))
        })
    }

    pub(super) fn settle_dependants(&mut self) {
        self.queue_on_end_commands();
        while let Some(id) = self.queue.dependants.next_due(self.now) {
            let job = self.queue.get(&id).filter(|it| it.is_deferred && it.ended_at.is_none());
            let Some(job) = job else { continue };
            let failed = self.unmet_dependencies(job).find(|(_, state)| state.is_final());
            let may_begin = job.submission.spec.begin_at_ms <= Some(self.now.0);
            if let Some((job, state)) = failed {
                self.record(id, Change::DependencyFailed { job, state });
            } else if may_begin && self.unmet_dependencies(job).count() == 0 {
                let ended = job.submission.on_end_of.and_then(|id| self.queue.get(&id));
                self.record(id, Change::Released { outcome: ended.map(Job::outcome) });
            }
        }
    }

    pub(super) fn explain_deferral(&self, job: &Job) -> Vec<Finding> {
        let mut findings = Vec::new();
        let begin = job.submission.spec.begin_at_ms.map(Time).filter(|&at| at > self.now);
        if let Some(at) = begin {
            let wait = Seconds::new(at.since(self.now).as_millis().div_ceil(1000));
            findings.push(Finding::new(Cause::BeginTime, format!("it may begin in {wait}")));
        }
        let mut waiting =
            self.unmet_dependencies(job).map(|(id, state)| format!("job {id} ({state})"));
        let named = waiting.by_ref().take(NAMED_AT_MOST).collect::<Vec<_>>().join(", ");
        let message = match waiting.count() {
            0 if named.is_empty() => return findings,
            0 => format!("it runs after {named}"),
            more => format!("it runs after {named} and {more} more"),
        };
        findings.push(Finding::new(Cause::Dependency, message));
        findings
    }
}
