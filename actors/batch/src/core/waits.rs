//! How long jobs waited, for the metrics.

use bus_schema::Seconds;

use super::{Change, Core, Effect};

impl<C> Core<C> {
    /// If this effect of the last input is a job's first launch: whether the job has GPUs, and how
    /// long it waited since its submit, or since the jobs that it was to run after finished.
    pub fn wait_ended_by(&self, effect: &Effect<C>) -> Option<(bool, Seconds)> {
        let Effect::Store(id, entry) = effect else { return None };
        let Change::Launched { indexes, .. } = &entry.change else { return None };
        let job = self.queue.get(id)?;
        // The lowest indexes are launched first, and none has ended.
        let is_first = job.attempts_logged == 0 && indexes.contains(*job.live.keys().next()?);
        let has_gpus = job.submission.spec.placement().has_gpus();
        is_first.then(|| (has_gpus, entry.at_ms.since(job.waiting_since)))
    }
}
