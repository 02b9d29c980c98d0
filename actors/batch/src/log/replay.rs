//! Gives the log's records to the core. An ended job's first record may have been written again
//! without its secrets, and then comes after the others.

use std::collections::{BTreeMap, BTreeSet};

use bus_schema::v1::JobId;
use tender_runtime::RuntimeError;

use super::{REMOVALS, USAGE_PREFIX, record};
use crate::core::{Change, Core, Entry};

pub struct Replay<'a, C> {
    core: &'a mut Core<C>,
    submitted: BTreeSet<JobId>,
    /// The records that have come before their job's first, with their sequences.
    early: BTreeMap<JobId, Vec<(u64, Vec<Entry>)>>,
}

impl<'a, C> Replay<'a, C> {
    pub fn new(core: &'a mut Core<C>) -> Self {
        Self { core, submitted: BTreeSet::new(), early: BTreeMap::new() }
    }

    pub fn take(&mut self, sequence: u64, subject: &str, bytes: &[u8]) -> Result<(), RuntimeError> {
        if subject.starts_with(USAGE_PREFIX) {
            let rows = record::decode(sequence, bytes)?;
            rows.into_iter().for_each(|row| self.core.replay_usage(sequence, row));
        } else if subject == REMOVALS {
            record::decode(sequence, bytes)?.iter().for_each(|it| self.core.replay_removal(it));
        } else {
            let (replaced, entries) = record::decode_with_origin(sequence, bytes)?;
            if let Some(job) = subject.rsplit('.').next().and_then(|id| id.parse().ok()) {
                self.take_entries(replaced.unwrap_or(sequence), job, entries);
            }
        }
        Ok(())
    }

    fn take_entries(&mut self, sequence: u64, job: JobId, entries: Vec<Entry>) {
        let is_first = matches!(entries.first(), Some(Entry { change: Change::Submitted(_), .. }));
        match (is_first, self.submitted.contains(&job)) {
            // The record that it replaces was not removed yet.
            (true, true) => {}
            (true, false) => {
                self.submitted.insert(job);
                let early = self.early.remove(&job).unwrap_or_default();
                self.give(job, [(sequence, entries)].into_iter().chain(early));
            }
            (false, true) => self.give(job, [(sequence, entries)]),
            (false, false) => self.early.entry(job).or_default().push((sequence, entries)),
        }
    }

    fn give(&mut self, job: JobId, records: impl IntoIterator<Item = (u64, Vec<Entry>)>) {
        for (sequence, entries) in records {
            entries.iter().for_each(|entry| self.core.replay(sequence, job, entry));
        }
    }

    /// What is left belongs to jobs that were being removed.
    pub fn finish(mut self) {
        while let Some((job, records)) = self.early.pop_first() {
            self.give(job, records);
        }
    }
}
