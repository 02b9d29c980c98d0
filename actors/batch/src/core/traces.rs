//! Which of a job's launches belong in its trace.

use bus_schema::internal::Time;
use bus_schema::v1::JobId;

use super::Core;

/// So many of a job's lowest indexes, with so many launches each, are in its trace.
const TRACED_INDEXES: usize = 100;
const TRACED_LAUNCHES: u32 = 5;

pub struct LaunchTrace<'a> {
    /// The job's.
    pub traceparent: &'a str,
    /// False for a launch that the job's trace has no room for.
    pub is_within: bool,
    pub queued_at: Time,
}

impl<C> Core<C> {
    /// `launch` counts an index's launches from 1.
    pub(crate) fn trace_of(&self, job: JobId, index: u32, launch: u32) -> Option<LaunchTrace<'_>> {
        let job = self.queue.get(&job)?;
        let traceparent = job.submission.traceparent.as_deref()?;
        let is_early = match &job.submission.spec.array {
            Some(array) => array.indexes().iter().take(TRACED_INDEXES).any(|it| it == index),
            None => (index as usize) < TRACED_INDEXES,
        };
        Some(LaunchTrace {
            traceparent,
            is_within: is_early && launch <= TRACED_LAUNCHES,
            queued_at: if launch == 1 { job.submitted_at } else { job.waiting_since },
        })
    }
}
