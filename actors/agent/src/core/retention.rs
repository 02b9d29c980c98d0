//! The sandboxes and output of acknowledged launches, which are kept until their space is needed.

use std::collections::BTreeMap;

use bus_schema::internal::{LaunchId, Time};
use bus_schema::{Seconds, UserName};
use tender_runtime::shares::{Amount, Shares};

use super::{Agent, Effect, Record};

/// Each takes some of the agent's memory, and of its journal.
pub const MAX_SANDBOXES: usize = 200_000;
/// Of those that were removed, so many are remembered with the time.
pub const MAX_REMOVALS: usize = 20_000;
/// About what an empty one takes on a disk.
const LEAST_BYTES: u64 = 16 << 10;
/// For whoever is still reading it.
const KEPT_AT_LEAST: Seconds = Seconds::new(60);
/// Well above the rate at which a machine can start tasks.
const COLLECTED_PER_TICK: usize = 2048;

/// The filesystem of the agent's folder, in bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Disk {
    pub size: u64,
    pub free: u64,
}

impl Disk {
    /// A quarter of it, or less if that would leave running tasks less than is kept.
    fn room(self, kept: u64) -> Amount {
        let bytes = (kept.saturating_add(self.free) / 2).clamp(self.size / 64, self.size / 4);
        Amount { items: MAX_SANDBOXES, bytes }
    }
}

#[derive(Debug)]
struct Kept {
    owner: UserName,
    owner_since: Time,
    at: Time,
}

#[derive(Debug, Default)]
pub(super) struct Sandboxes {
    kept: BTreeMap<LaunchId, Kept>,
    shares: Shares<LaunchId>,
    removals: BTreeMap<LaunchId, Time>,
    /// The last that is being deleted, and the bytes that will be free by the time that it has gone.
    deleting: Option<(LaunchId, u64)>,
}

impl Sandboxes {
    pub(super) fn owner(&self, launch: LaunchId) -> Option<(&UserName, Time)> {
        self.kept.get(&launch).map(|kept| (&kept.owner, kept.owner_since))
    }

    pub(super) fn on_measured(&mut self, launch: LaunchId, bytes: u64) {
        self.deleting.take_if(|(last, _)| *last == launch);
        if let Some(Kept { owner, at, .. }) = self.kept.get(&launch) {
            self.shares.keep(owner, (*at, launch), bytes.clamp(LEAST_BYTES, 1 << 44));
        }
    }

    pub(super) fn on_removed(&mut self, launch: LaunchId, at: Time) {
        if let Some(kept) = self.kept.remove(&launch) {
            self.shares.remove(&kept.owner, (kept.at, launch));
        }
        self.removals.insert(launch, at);
        if self.removals.len() > MAX_REMOVALS {
            self.removals.pop_first();
        }
    }

    fn next_to_go(&self, now: Time, room: Amount) -> Option<LaunchId> {
        let (at, launch) = self.shares.excess(room)?.1.next()?;
        (now.since(at) >= KEPT_AT_LEAST).then_some(launch)
    }
}

impl Agent {
    /// When a launch's output was removed, if that is still known.
    pub fn removed_at(&self, launch: LaunchId) -> Option<Time> {
        self.sandboxes.removals.get(&launch).copied().filter(|&at| at > Time(0))
    }

    pub(super) fn keep_sandbox(
        &mut self,
        launch: LaunchId,
        (owner, owner_since): (UserName, Time),
        at: Time,
    ) {
        self.sandboxes.kept.insert(launch, Kept { owner, owner_since, at });
        self.sandboxes.on_measured(launch, 0);
        self.emit(Effect::Measure(launch));
    }

    pub(super) fn collect_sandboxes(&mut self, disk: Disk) {
        let kept = self.sandboxes.shares.total().bytes;
        let counted = kept + self.sandboxes.deleting.map_or(0, |(_, bytes)| bytes);
        let room = disk.room(counted);
        for _ in 0..COLLECTED_PER_TICK {
            let Some(launch) = self.sandboxes.next_to_go(self.now, room) else { break };
            self.sandboxes.on_removed(launch, self.now);
            self.sandboxes.deleting = Some((launch, counted - self.sandboxes.shares.total().bytes));
            self.emit(Effect::Collect(launch));
            self.emit(Effect::Record(Record::Collected { launch, at: self.now }));
        }
    }
}
