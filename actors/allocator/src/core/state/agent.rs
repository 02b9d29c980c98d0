//! The allocator's picture of one agent.

use std::collections::BTreeSet;

use bus_schema::internal::timing::LAUNCH_WINDOW;
use bus_schema::internal::{
    DeviceKind, Devices, Epoch, Forecast, Gpu, GpuUse, LaunchId, Machine, Permit, Pool, Time,
};
use bus_schema::{AgentName, FrameworkId, Milli, Resources, Seconds, UserName};

use crate::core::state::keys::{FrameworkKey, OfferKey, RequestKey, TenantKey};
use crate::core::state::maps::SmallMap;

pub const WHOLE: u64 = Milli::ONE.0;

/// Resources of one agent, down to the particular devices.
#[derive(Debug, Clone, Default)]
pub struct AssignedResources {
    pub resources: Resources,
    pub devices: Devices,
    /// Whose its fractions of GPUs are.
    pub sharer: Option<UserName>,
}

impl AssignedResources {
    /// Thousandths, by the GPU's place in the agent's list.
    pub fn gpus(&self) -> impl Iterator<Item = (usize, u64)> {
        self.devices[DeviceKind::Gpu].iter().map(|(number, share)| (number.into(), share.0))
    }

    pub fn add(&mut self, other: &AssignedResources) {
        self.resources += &other.resources;
        self.devices.add(&other.devices);
        self.sharer.clone_from(&other.sharer);
    }
}

/// A launch that holds resources.
#[derive(Debug)]
pub struct TrackedAllocation {
    pub tenant: TenantKey,
    pub assigned: AssignedResources,
    pub preemptible: bool,
    pub urgent: bool,
    /// How many members its gang has.
    pub gang: Option<u32>,
    /// It has none if an earlier allocator placed it.
    pub forecast: Option<Forecast>,
    /// It was let into resources that were held for another.
    pub backfilled: bool,
    pub started: Time,
    pub ends_by: Option<Time>,
    pub grace: Seconds,
    /// Until the agent has reported it: when its permit ends, by the agent's clock.
    pub unconfirmed_until: Option<Time>,
    /// Set once it has been told to make way: what it was told.
    pub evicted: Option<String>,
    /// That was for leaving its GPUs idle.
    pub was_idle: bool,
}

/// Who has had this agent's free resources since they last went round.
#[derive(Debug, Default)]
pub struct Turns {
    pub declined_by: BTreeSet<FrameworkKey>,
    /// The idle frameworks have one turn between them, or enough of them could pass it on for ever.
    pub idle: bool,
}

/// Why an agent that is willing is not offered.
#[derive(Debug, PartialEq, Eq)]
pub enum Hindrance {
    /// Its record is not stored yet.
    Unlisted,
    /// It was given up, and still runs tasks from before.
    Returned,
    Drained(String),
}

fn healthy_gpus(machine: &Machine) -> u64 {
    machine.gpus.iter().rev().fold(0, |bits, gpu| bits << 1 | u64::from(gpu.fault.is_none()))
}

#[derive(Debug)]
pub struct Agent {
    pub name: AgentName,
    pub identity: u64,
    pub incarnation: Time,
    pub seq: u64,
    /// `seq` has skipped a number since it last registered.
    pub missed_a_report: bool,
    /// Its clock in its last report, and ours then.
    pub clock: Time,
    pub heard: Time,
    pub reachable: bool,
    /// Launches that its registration announced and that have not come yet.
    pub unreported: u32,
    pub hindrance: Option<Hindrance>,
    /// When a planned drain will begin, and why.
    pub closing: Option<Box<(Time, String)>>,
    /// Those whose launches or final statuses it may have, and whether it says so itself.
    pub frameworks: Vec<FrameworkId>,
    pub lists_frameworks: bool,
    /// The epoch of the proxies' lease that it had seen when it last listed them.
    pub proxies: Epoch,

    pub machine: Machine,
    /// Each GPU's place in the fleet's list of models.
    pub models: Vec<usize>,
    pub used: Resources,
    pub offered: Resources,
    pub free: Resources,
    /// A bit for each GPU that is in service.
    healthy: u64,
    pub used_devices: Devices,
    offered_devices: Devices,
    /// The GPUs in classic offers. Those may well go to tasks without GPUs, so they still count as idle.
    in_classic_offers: Pool,
    /// From its last heartbeat.
    pub gpu_readings: Vec<GpuUse>,
    /// Thousandths of each. These three follow from the rest, and are kept since every search reads them.
    pub gpu_free: Vec<u64>,
    idle_gpus: u64,
    pub beside_idle_gpus: Resources,

    pub launches: SmallMap<LaunchId, Box<TrackedAllocation>>,
    /// Some of those may be unconfirmed.
    pub awaits_launches: bool,
    pub offers: SmallMap<OfferKey, ()>,
    pub hold: Option<Hold>,
    pub turns: Turns,
}

impl Agent {
    pub fn new(name: AgentName, machine: Machine, models: Vec<usize>) -> Self {
        let mut agent = Self {
            name,
            identity: 0,
            incarnation: Time(0),
            seq: 0,
            missed_a_report: false,
            clock: Time(0),
            heard: Time(0),
            reachable: true,
            unreported: 0,
            hindrance: Some(Hindrance::Unlisted),
            closing: None,
            frameworks: Vec::new(),
            lists_frameworks: false,
            proxies: Epoch(0),
            models,
            used: Resources::default(),
            offered: Resources::default(),
            free: Resources::default(),
            healthy: healthy_gpus(&machine),
            used_devices: Devices::default(),
            offered_devices: Devices::default(),
            in_classic_offers: Pool::default(),
            idle_gpus: 0,
            gpu_readings: Vec::new(),
            gpu_free: vec![0; machine.gpus.len()],
            beside_idle_gpus: Resources::default(),
            machine,
            launches: SmallMap::default(),
            awaits_launches: false,
            offers: SmallMap::default(),
            hold: None,
            turns: Turns::default(),
        };
        agent.recount_free(|_| true);
        agent
    }

    /// Whether all that it runs is known.
    pub fn is_heard(&self) -> bool {
        self.reachable && self.unreported == 0
    }

    pub fn is_available(&self) -> bool {
        self.is_heard() && self.machine.draining.is_none() && self.hindrance.is_none()
    }

    /// Why it gets no new tasks although it is heard.
    pub fn reasons_to_drain(&self) -> impl Iterator<Item = &str> {
        let hindrance = self.hindrance.as_ref().map(|hindrance| match hindrance {
            Hindrance::Unlisted => "it is offered once JetStream has stored its name",
            Hindrance::Returned => {
                "it was given up, and is offered again once its lost tasks are gone"
            }
            Hindrance::Drained(reason) => reason,
        });
        let planned = self.closing.as_ref().map(|closing| closing.1.as_str());
        self.machine.draining.as_deref().into_iter().chain(hindrance).chain(planned)
    }

    /// Whether a task that starts now with this time limit could run into a planned drain.
    pub fn closes_within(&self, now: Time, limit: Option<Seconds>) -> bool {
        self.closing.as_ref().is_some_and(|it| limit.is_none_or(|limit| now + limit >= it.0))
    }

    pub fn holds_nothing(&self) -> bool {
        self.lists_frameworks && self.frameworks.is_empty()
    }

    /// Whether all that launches and offers refer to is the same in `machine`.
    pub fn has_the_parts_of(&self, machine: &Machine) -> bool {
        let parts = |machine: &Machine| {
            let part = |gpu: &Gpu| (gpu.uuid.clone(), gpu.model.clone(), gpu.slice.clone());
            machine.gpus.iter().map(part).collect::<Vec<_>>()
        };
        self.machine.ports == machine.ports && parts(&self.machine) == parts(machine)
    }

    /// Takes a new description, of the same parts.
    pub fn change_condition(&mut self, machine: Machine) {
        self.healthy = healthy_gpus(&machine);
        self.machine = machine;
        self.recount_free(|_| true);
    }

    pub fn has_gpus(&self) -> bool {
        !self.machine.gpus.is_empty()
    }

    pub fn permit(&self, now: Time) -> Permit {
        Permit {
            incarnation: self.incarnation,
            until: self.clock + now.since(self.heard) + LAUNCH_WINDOW,
        }
    }

    pub fn is_healthy(&self, gpu: usize) -> bool {
        self.healthy >> gpu & 1 == 1
    }

    pub fn capacity_of(&self, gpu: usize) -> u64 {
        self.machine.gpus[gpu].capacity().0
    }

    pub fn healthy_gpu_count(&self) -> u64 {
        self.healthy.count_ones().into()
    }

    pub fn idle_gpu_count(&self) -> u64 {
        self.idle_gpus
    }

    /// Those that are in service, and neither used nor offered.
    pub fn free_devices(&self, kind: DeviceKind) -> Pool {
        let mut free = self.machine.devices(kind);
        free.subtract(&self.used_devices[kind]);
        free.subtract(&self.offered_devices[kind]);
        free
    }

    /// The pro-rata part of its CPUs, memory and disk that goes with so many GPUs.
    pub fn beside_gpus(&self, gpus: u64) -> Resources {
        let total = &self.machine.total;
        let part = |amount: u64| {
            amount.saturating_mul(gpus).checked_div(self.models.len() as u64).unwrap_or(0)
        };
        let mut beside = Resources::new(Milli(part(total.cpus.0)), part(total.mem_mib));
        beside.disk_mib = part(total.disk_mib);
        beside
    }

    pub fn add_launch(&mut self, id: LaunchId, tracked: TrackedAllocation) {
        self.used += &tracked.assigned.resources;
        self.used_devices.add(&tracked.assigned.devices);
        self.recount_after(&tracked.assigned);
        self.awaits_launches |= tracked.unconfirmed_until.is_some();
        self.launches.insert(id, Box::new(tracked));
    }

    pub fn remove_launch(&mut self, id: LaunchId) -> Option<Box<TrackedAllocation>> {
        let tracked = self.launches.remove(&id)?;
        self.used -= &tracked.assigned.resources;
        self.used_devices.subtract(&tracked.assigned.devices);
        self.recount_after(&tracked.assigned);
        Some(tracked)
    }

    /// Moves free resources into an offer.
    pub fn add_offered(&mut self, assigned: &AssignedResources, classic: bool) {
        self.offered += &assigned.resources;
        self.offered_devices.add(&assigned.devices);
        if classic {
            self.in_classic_offers.add(&assigned.devices[DeviceKind::Gpu]);
        }
        self.recount_after(assigned);
    }

    pub fn remove_offer(&mut self, key: OfferKey, assigned: &AssignedResources, classic: bool) {
        self.offers.remove(&key);
        self.offered -= &assigned.resources;
        self.offered_devices.subtract(&assigned.devices);
        if classic {
            self.in_classic_offers.subtract(&assigned.devices[DeviceKind::Gpu]);
        }
        self.recount_after(assigned);
    }

    fn recount_after(&mut self, moved: &AssignedResources) {
        self.recount_free(|kind| !moved.devices[kind].is_empty());
    }

    /// Devices lie elsewhere in memory, so only the kinds that have changed are looked at.
    fn recount_free(&mut self, has_changed: impl Fn(DeviceKind) -> bool) {
        let (gpus, ports) = (self.free.gpus, self.free.ports);
        self.free = self.machine.total.minus(&self.used);
        self.free -= &self.offered;
        self.free.gpus = gpus;
        self.free.ports = ports;
        if has_changed(DeviceKind::Port) {
            self.free.ports = self.free_devices(DeviceKind::Port).whole_count();
        }
        if has_changed(DeviceKind::Gpu) && self.has_gpus() {
            self.recount_gpus();
        }
    }

    fn recount_gpus(&mut self) {
        self.idle_gpus = 0;
        for (number, place) in (0..).zip(0..self.gpu_free.len()) {
            let used = self.used_devices[DeviceKind::Gpu].get(number).0;
            let offered = self.offered_devices[DeviceKind::Gpu].get(number).0;
            let capacity = if self.is_healthy(place) { self.capacity_of(place) } else { 0 };
            self.gpu_free[place] = capacity.saturating_sub(used + offered);
            let is_idle = used == 0 && offered == self.in_classic_offers.get(number).0;
            self.idle_gpus += u64::from(capacity > 0 && is_idle);
        }
        self.free.gpus = Milli(self.gpu_free.iter().sum());
        self.beside_idle_gpus = self.beside_gpus(self.idle_gpus);
    }
}

#[derive(Debug, Clone)]
pub struct Hold {
    pub request: RequestKey,
    pub slots: u32,
    /// When time limits will have made room at the latest, if they say.
    pub ready_by: Option<Time>,
    /// When a task last ended there.
    pub freed_at: Time,
    /// Tasks are being preempted for it. Then it binds everyone, or they would just be started again.
    pub reclaiming: bool,
}
