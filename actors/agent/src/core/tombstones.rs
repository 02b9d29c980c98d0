//! Launches that must not start, remembered for as long as their permits could start them.

use std::collections::BTreeSet;

use bus_schema::internal::{LaunchId, Time};

const MAX_TOMBSTONES: usize = 1_000_000;

/// They need not outlive the process, since a permit is for one incarnation.
#[derive(Debug, Default)]
pub(super) struct Tombstones {
    launches: BTreeSet<LaunchId>,
    by_end: BTreeSet<(Time, LaunchId)>,
    /// Permits that end by this time may have been forgotten, so none of them holds.
    forgotten_until: Time,
}

impl Tombstones {
    pub(super) fn add(&mut self, launch: LaunchId, until: Time) {
        if self.launches.insert(launch) {
            self.by_end.insert((until, launch));
        }
        if self.launches.len() > MAX_TOMBSTONES {
            self.forget_first();
        }
    }

    pub(super) fn forbids(&self, launch: LaunchId, until: Time) -> bool {
        until <= self.forgotten_until || self.launches.contains(&launch)
    }

    pub(super) fn expire(&mut self, now: Time) {
        while self.by_end.first().is_some_and(|&(until, _)| until < now) {
            self.forget_first();
        }
    }

    fn forget_first(&mut self) {
        if let Some((until, launch)) = self.by_end.pop_first() {
            self.launches.remove(&launch);
            self.forgotten_until = self.forgotten_until.max(until);
        }
    }
}
