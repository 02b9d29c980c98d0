//! What a brief task leaves for the next of its series: its relay, which holds its container, and the
//! parts of its cgroup that can be made as new. Making those costs more than such a task does.
//!
//! A slot holds no resources, so it has no say in whose task comes next.

use std::collections::VecDeque;
use std::fs;
use std::net::Ipv4Addr;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use tender_host::HostError;
use tender_host::cgroup::{Confinement, TaskCgroup};
use tender_host::machine::Account;

use super::tmpdir::Spare;
use crate::{AllocationSpec, Container};

/// A longer task would gain nothing.
pub(super) const BRIEF: Duration = Duration::from_secs(2);
const KEPT_FOR: Duration = Duration::from_secs(1);
const MAX_IDLE: usize = 512;
/// Each leaves a little in its relay's memory, and a container's copies of the host's files grow old.
const MAX_TASKS: u32 = 256;

/// All that tasks must agree on to share a slot.
#[derive(PartialEq)]
pub(super) struct Kind {
    series: String,
    pub user: Option<Account>,
    address: Option<Ipv4Addr>,
    pub confinement: Confinement,
    container: Option<Container>,
    /// When the image was unpacked, since it may have been evicted and pulled again.
    unpacked: Option<(i64, i64)>,
}

impl Kind {
    pub fn of(spec: &AllocationSpec) -> Option<Self> {
        let series = spec.series_of_slot()?.clone();
        let mut container = spec.container.as_deref().cloned();
        let mut unpacked = None;
        if let Some(container) = &mut container {
            let own = std::mem::take(&mut container.own_places);
            container.volumes.retain(|volume| !own.contains(&volume.target));
            let image = fs::metadata(&container.rootfs).ok()?;
            unpacked = Some((image.ctime(), image.ctime_nsec()));
        }
        let (user, confinement) = (spec.user.clone(), spec.confinement.clone());
        Some(Self { series, user, address: spec.address, confinement, container, unpacked })
    }
}

/// A live task's claim to leave a slot.
pub(super) struct Lineage {
    pub kind: Kind,
    pub relay: u32,
    /// How many have run there, this one included.
    pub tasks: u32,
    /// The stream on which its relay got the order, if it did.
    pub orders: Option<UnixStream>,
    /// Once it has ended.
    pub tmpdir: Option<Spare>,
}

impl Lineage {
    pub fn may_go_on(&self) -> bool {
        self.tasks < MAX_TASKS
    }
}

pub(super) struct Slot {
    pub lineage: Lineage,
    /// The relay leaves when this is closed.
    pub orders: UnixStream,
    /// It is empty, and still has its last task's name.
    pub cgroup: Option<TaskCgroup>,
}

impl Slot {
    pub fn discard(self) -> Result<(), HostError> {
        self.cgroup.as_ref().map_or(Ok(()), remove_empty)
    }
}

pub(super) fn remove_empty(cgroup: &TaskCgroup) -> Result<(), HostError> {
    let entered = || HostError::new("remove an ended task's cgroup", "a process has entered it");
    cgroup.remove()?.then_some(()).ok_or_else(entered)
}

/// The idle ones, oldest first, each with the time at which it goes.
#[derive(Default)]
pub(super) struct Slots(VecDeque<(Instant, Slot)>);

impl Slots {
    pub fn keep(&mut self, now: Instant, slot: Slot) -> Result<(), HostError> {
        self.0.push_back((now + KEPT_FOR, slot));
        let excess = (self.0.len() > MAX_IDLE).then(|| self.0.pop_front()).flatten();
        excess.map_or(Ok(()), |(_, slot)| slot.discard())
    }

    pub fn take(&mut self, kind: &Kind) -> Option<Slot> {
        let at = self.0.iter().position(|(_, slot)| slot.lineage.kind == *kind)?;
        self.0.remove(at).map(|(_, slot)| slot)
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn next_check(&self) -> Option<Instant> {
        self.0.front().map(|(until, _)| *until)
    }

    /// Discards those that are due, or with `None` all. Returns the first failure.
    pub fn discard_by(&mut self, now: Option<Instant>) -> Result<(), HostError> {
        let is_due = |(until, _): &mut (Instant, Slot)| now.is_none_or(|now| *until <= now);
        let due = std::iter::from_fn(|| self.0.pop_front_if(is_due));
        due.map(|(_, slot)| slot.discard()).collect::<Vec<_>>().into_iter().collect()
    }
}
