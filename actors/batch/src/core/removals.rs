//! Taking ended jobs' secrets and records out of the log, and remembering which went when.

use std::collections::BTreeMap;

use bus_schema::internal::Time;
use bus_schema::v1::JobId;
use serde::{Deserialize, Serialize};

use super::{ArchivedJob, Core, Effect};

/// So that a backlog never holds up other work.
const FORGOTTEN_PER_TICK: usize = 100;
const ERASED_PER_TICK: usize = 10;
/// Of jobs that were removed. The log keeps as many [`Removal`]s.
pub const MAX_REMEMBERED: usize = 50_000;

/// This is stored.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Removal {
    at_ms: Time,
    jobs: Vec<JobId>,
}

#[derive(Debug, Default)]
pub struct Removals(BTreeMap<JobId, Time>);

impl Removals {
    pub fn add(&mut self, removal: &Removal) {
        self.0.extend(removal.jobs.iter().map(|&job| (job, removal.at_ms)));
        while self.0.len() > MAX_REMEMBERED {
            self.0.pop_first();
        }
    }

    pub fn contains(&self, job: JobId) -> bool {
        self.0.contains_key(&job)
    }

    /// For an id that was given out.
    pub fn explain(&self, job: JobId) -> String {
        let why = "the job log needed the space and its owner kept the most there";
        match self.0.get(&job) {
            Some(at) => format!(
                "job {job} is no longer kept: it was removed at {at}, when {why}; `tender show {job}` \
                 reads what the archive has of it"
            ),
            None => format!(
                "job {job} is no longer kept: it was removed long ago, when {why}, or JetStream \
                 has lost it"
            ),
        }
    }
}

impl<C> Core<C> {
    pub fn replay_removal(&mut self, removal: &Removal) {
        self.removals.add(removal);
    }

    pub(super) fn tidy_log(&mut self) {
        let unerased = std::iter::from_fn(|| self.queue.unerased.pop_first());
        self.effects.extend(unerased.take(ERASED_PER_TICK).map(Effect::Erase));
        let leftovers = std::iter::from_fn(|| self.leftovers.pop_first());
        self.effects.extend(leftovers.take(FORGOTTEN_PER_TICK).map(Effect::Forget));

        let (mut jobs, mut archived) = (Vec::new(), Vec::new());
        while jobs.len() < FORGOTTEN_PER_TICK
            && let Some(job) = self.queue.drop_excess(self.now)
        {
            self.effects.extend(self.queue.totals.take_unstored(&job).map(Effect::StoreUsage));
            self.queue.unerased.remove(&job.id);
            jobs.push(job.id);
            archived.push(Effect::Archive(Box::new(ArchivedJob::of(&job, self.now))));
        }
        if !jobs.is_empty() {
            let removal = Removal { at_ms: self.now, jobs };
            self.removals.add(&removal);
            self.effects.push(Effect::StoreRemoval(removal));
            self.effects.extend(archived);
        }
    }
}
