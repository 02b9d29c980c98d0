//! The log's last records, which is where a follower that keeps up reads.

use std::collections::VecDeque;

use bus_schema::v1::JobId;
use bytes::Bytes;

const MAX_RECORDS: usize = 1024;
const MAX_BYTES: usize = 1 << 20;

/// Only what JetStream has acknowledged, and with no gap.
#[derive(Default)]
pub struct Recent {
    /// With the job, for those that are about one.
    records: VecDeque<(Option<JobId>, Bytes)>,
    last_sequence: u64,
    bytes: usize,
}

impl Recent {
    /// `sequence` follows that of the last one.
    pub fn push(&mut self, sequence: u64, job: Option<JobId>, payload: Bytes) {
        self.last_sequence = sequence;
        self.bytes += payload.len();
        self.records.push_back((job, payload));
        while (self.records.len() > MAX_RECORDS || self.bytes > MAX_BYTES)
            && let Some((_, oldest)) = self.records.pop_front()
        {
            self.bytes -= oldest.len();
        }
    }

    /// The job's first record after `sequence`. `None` means that only the log can tell.
    pub fn next(&self, job: JobId, sequence: u64) -> Option<(u64, Bytes)> {
        let before_first = self.last_sequence - self.records.len() as u64;
        let known = usize::try_from(sequence.checked_sub(before_first)?).ok()?;
        let mut later = self.records.iter().zip(before_first + 1..).skip(known);
        later.find(|((of, _), _)| *of == Some(job)).map(|((_, payload), at)| (at, payload.clone()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_is_given_only_if_none_before_it_can_be_missing() {
        let (mut recent, job) = (Recent::default(), JobId(1));
        assert_eq!(recent.next(job, 0), None);
        recent.push(11, Some(job), "a".into());
        recent.push(12, None, "fence".into());
        recent.push(13, Some(JobId(2)), "other".into());
        recent.push(14, Some(job), "b".into());
        assert_eq!(recent.next(job, 9), None);
        assert_eq!(recent.next(job, 10), Some((11, "a".into())));
        assert_eq!(recent.next(job, 11), Some((14, "b".into())));
        assert_eq!(recent.next(job, 14), None);
        assert_eq!(recent.next(job, u64::MAX), None);
    }

    #[test]
    fn the_oldest_go_when_there_are_too_many_or_they_are_too_large() {
        let (mut recent, job) = (Recent::default(), JobId(1));
        (1..=MAX_RECORDS as u64 + 1).for_each(|at| recent.push(at, Some(job), "a".into()));
        assert_eq!((recent.next(job, 0), recent.next(job, 1)), (None, Some((2, "a".into()))));
        recent.push(MAX_RECORDS as u64 + 2, Some(job), vec![0; MAX_BYTES].into());
        assert_eq!((recent.records.len(), recent.bytes), (1, MAX_BYTES));
    }
}
