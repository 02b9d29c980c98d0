//! What the launcher gives its tasks to run in: cgroups, temporary folders, shared memory and warm slots.

use std::time::Instant;

use tender_host::HostError;
use tender_host::cgroup::{Root, TaskCgroup};
use tender_host::timings::Stopwatch;

use super::handshake::Handshake;
use super::namespace;
use super::neighbours::Groups;
use super::plan::Inheritance;
use super::relay::{self, Order};
use super::setup::Setup;
use super::slots::{Kind, Lineage, Slot, Slots};
use super::step::Step;
use super::tmpdir::{self, TempFolders};
use crate::{Config, LaunchId, LaunchSpec, TaskFiles};

pub(super) struct Provisions {
    /// `None` when running unisolated.
    pub root: Option<Root>,
    pub inheritance: Inheritance,
    pub temp_folders: TempFolders,
    pub slots: Slots,
    neighbours: Groups,
}

impl Provisions {
    /// Takes over what these tasks of a dead launcher have, and removes the rest.
    pub fn adopting<'a>(
        config: &Config,
        root: Option<Root>,
        inheritance: Inheritance,
        survivors: impl Iterator<Item = &'a LaunchId> + Clone,
    ) -> Result<Self, HostError> {
        let temp_folders = TempFolders::open(&config.dir)?;
        let leftovers = temp_folders.leftovers(survivors.clone())?;
        if !leftovers.is_empty() {
            tmpdir::remove_in_background(&leftovers)?;
        }
        let neighbours = Groups::adopting(config, survivors)?;
        Ok(Self { root, inheritance, temp_folders, slots: Slots::default(), neighbours })
    }

    /// Sets the allocation up, and starts its relay and its first step. `on_relay` gets the relay's pid, even if
    /// the step then fails.
    pub fn start(
        &mut self,
        spec: &mut LaunchSpec,
        files: &TaskFiles,
        mut cgroup: Option<&mut TaskCgroup>,
        watch: &mut Stopwatch,
        on_relay: impl FnOnce(u32),
    ) -> Result<(Step, Option<Lineage>), HostError> {
        let kind = cgroup.as_ref().and_then(|_| Kind::of(&spec.allocation));
        let mut slot = kind.as_ref().and_then(|kind| self.slots.take(kind));
        let confined = match (&mut self.root, &mut cgroup) {
            (Some(root), Some(cgroup)) => {
                let spare = slot.as_ref().and_then(|slot| slot.cgroup.as_ref());
                root.confine(cgroup, &spec.allocation.confinement, spare, watch)
            }
            _ => Ok(()),
        };
        if let Err(error) = confined {
            return Err(error.then(slot.map_or(Ok(()), Slot::discard)));
        }
        let cgroup = cgroup.as_deref();
        self.temp_folders.provide(spec, slot.as_mut().and_then(|it| it.lineage.tmpdir.take()))?;
        let allocation = &spec.allocation;
        if let Some(group) = &allocation.neighbours
            && namespace::is_possible(cgroup)
        {
            self.neighbours.join(allocation, group, files)?;
        }
        if let Some((Slot { lineage, orders, .. }, cgroup)) = slot.zip(cgroup) {
            let (handshake, pipe) = Handshake::new()?;
            let order = Order { spec: &*spec, folder: files.folder.clone(), cgroup };
            // If the relay has died, or the order is too large to send at once, a new one serves as well.
            if relay::send_order(&orders, &order, pipe).is_ok() {
                on_relay(lineage.relay);
                let lineage = Lineage { tasks: lineage.tasks + 1, orders: Some(orders), ..lineage };
                return Ok((Step::awaited(handshake), Some(lineage)));
            }
        }
        let (setup, stdio, streams) = Setup::new(spec, files, cgroup, watch)?;
        let first = setup.first_step(cgroup, &self.inheritance);
        let task = relay::Task { spec, files, first: &first };
        let relay = watch.lap("relay.start", relay::spawn(task, streams))?;
        on_relay(relay);
        let step = Step::start(&first, &stdio)?;
        Ok((step, kind.map(|kind| Lineage { kind, relay, tasks: 1, orders: None, tmpdir: None })))
    }

    /// Of a task that has ended.
    pub fn take_back(&mut self, id: &LaunchId, now: Instant) -> [Result<(), HostError>; 2] {
        let removed = self.neighbours.on_ended(id, now);
        [removed, self.root.as_mut().map_or(Ok(()), |root| root.release(id.as_str()))]
    }

    pub fn on_time(&mut self, now: Instant) -> Result<(), HostError> {
        self.neighbours.on_time(now).and(self.slots.discard_by(Some(now)))
    }

    pub fn next_check(&self) -> Option<Instant> {
        [self.neighbours.next_check(), self.slots.next_check()].into_iter().flatten().min()
    }

    pub fn remove_all_but<'a>(
        &mut self,
        live: impl Iterator<Item = &'a LaunchId>,
    ) -> [Result<(), HostError>; 3] {
        let removed = self.temp_folders.leftovers(live).and_then(|it| tmpdir::remove(&it));
        [removed, self.neighbours.remove_all(), self.slots.discard_by(None)]
    }
}
