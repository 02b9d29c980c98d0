//! Gathering the news of a long array, which would otherwise cost several messages for each task.

use bus_schema::v1::Verdict;

use super::job::Job;
use super::{Change, Core, Effect};

/// A shorter queue is soon over, and its last results should not wait.
pub const LONG_QUEUE: u64 = 64;
/// So many results or attempts are worth a message, however fast they came.
pub const WORTH_A_MESSAGE: usize = 512;

impl Job {
    /// A job that runs only so many at once has none: each of its acks lets the next task start.
    pub fn has_long_queue(&self) -> bool {
        let array = self.submission.spec.array.as_ref();
        array.is_some_and(|array| array.at_once().is_none()) && self.launchable() >= LONG_QUEUE
    }
}

impl<C> Core<C> {
    /// Whether demand or acks from earlier inputs wait only for the proxy.
    pub(super) fn has_urgent_news(&self) -> bool {
        !self.session.is_put_off && (self.queue.wants.changed || !self.session.acks.is_empty())
    }

    /// Whether demand and acks may wait for the next tick, given that nothing older is urgent.
    ///
    /// An unacknowledged result still counts against its want, so leaving both the count and the ack
    /// as they were leaves the unmet part of the want exact.
    pub(super) fn may_put_off(&self) -> bool {
        let mut stored = self.effects.iter().filter_map(|effect| match effect {
            Effect::Store(job, entry) => Some((job, &entry.change)),
            _ => None,
        });
        let has_cause = self.session.is_put_off || stored.clone().next().is_some();
        has_cause
            && self.session.declared.is_some()
            && self.session.acks.len() < WORTH_A_MESSAGE
            && stored.all(|(job, change)| {
                queues_nothing(change) && self.queue.get(job).is_some_and(Job::has_long_queue)
            })
    }
}

fn queues_nothing(change: &Change) -> bool {
    match change {
        Change::Launched { .. } => true,
        Change::Attempt(attempt) => {
            matches!(attempt.verdict, None | Some(Verdict::Finished | Verdict::Failed))
        }
        _ => false,
    }
}
