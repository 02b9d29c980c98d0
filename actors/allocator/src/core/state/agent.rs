//! The allocator's picture of one agent.

use std::collections::{BTreeMap, BTreeSet};

use bus_schema::internal::timing::LAUNCH_WINDOW;
use bus_schema::internal::{Epoch, GpuUse, LaunchId, Machine, Permit, Time};
use bus_schema::{AgentName, FrameworkId, Milli, PortSet, Resources, Seconds, UserName};

use crate::core::state::keys::{FrameworkKey, OfferKey, RequestKey, TenantKey};
use crate::core::state::maps::SmallMap;

pub const WHOLE: u64 = Milli::ONE.0;

/// Resources of one agent, down to the particular GPUs and ports.
#[derive(Debug, Clone, Default)]
pub struct AssignedResources {
    pub resources: Resources,
    /// Thousandths, by the GPU's place in the agent's list.
    pub gpus: BTreeMap<usize, u64>,
    pub ports: PortSet,
    /// Whose its fractions of GPUs are.
    pub sharer: Option<UserName>,
}

impl AssignedResources {
    pub fn add(&mut self, other: &AssignedResources) {
        self.resources += &other.resources;
        other.gpus.iter().for_each(|(&gpu, share)| *self.gpus.entry(gpu).or_default() += share);
        self.ports.add(&other.ports);
        self.sharer.clone_from(&other.sharer);
    }
}

/// A launch that holds resources.
#[derive(Debug)]
pub struct TrackedAllocation {
    pub tenant: TenantKey,
    pub assigned: AssignedResources,
    pub preemptible: bool,
    /// It was let into resources that were held for another.
    pub backfilled: bool,
    pub started: Time,
    pub ends_by: Option<Time>,
    pub grace: Seconds,
    /// Until the agent has reported it: when its permit ends, by the agent's clock.
    pub unconfirmed_until: Option<Time>,
    /// Set once it has been told to make way: what it was told.
    pub evicted: Option<String>,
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

/// Thousandths of one GPU.
#[derive(Debug, Clone, Copy, Default)]
struct Taken {
    used: u64,
    offered: u64,
    /// The part of `offered` in classic offers. Those may well go to tasks without GPUs, so the GPUs
    /// in them still count as idle.
    in_classic: u64,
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
    gpu_taken: Vec<Taken>,
    /// From its last heartbeat.
    pub gpu_readings: Vec<GpuUse>,
    pub gpu_free: Vec<u64>,
    pub beside_idle_gpus: Resources,
    pub free_ports: PortSet,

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
            frameworks: Vec::new(),
            lists_frameworks: false,
            proxies: Epoch(0),
            models,
            used: Resources::default(),
            offered: Resources::default(),
            free: Resources::default(),
            healthy: healthy_gpus(&machine),
            gpu_taken: vec![Taken::default(); machine.gpus.len()],
            gpu_readings: Vec::new(),
            gpu_free: vec![0; machine.gpus.len()],
            beside_idle_gpus: Resources::default(),
            free_ports: machine.ports.clone(),
            machine,
            launches: SmallMap::default(),
            awaits_launches: false,
            offers: SmallMap::default(),
            hold: None,
            turns: Turns::default(),
        };
        agent.recount_free(true);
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
        self.machine.draining.as_deref().into_iter().chain(hindrance)
    }

    pub fn holds_nothing(&self) -> bool {
        self.lists_frameworks && self.frameworks.is_empty()
    }

    /// Whether all that launches and offers refer to is the same in `machine`.
    pub fn has_the_parts_of(&self, machine: &Machine) -> bool {
        let parts = |machine: &Machine| {
            machine.gpus.iter().map(|gpu| (gpu.uuid.clone(), gpu.model.clone())).collect::<Vec<_>>()
        };
        self.machine.ports == machine.ports && parts(&self.machine) == parts(machine)
    }

    /// Takes a new description, of the same parts.
    pub fn change_condition(&mut self, machine: Machine) {
        self.healthy = healthy_gpus(&machine);
        self.machine = machine;
        self.recount_free(true);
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

    pub fn healthy_gpu_count(&self) -> u64 {
        self.healthy.count_ones().into()
    }

    pub fn idle_gpu_count(&self) -> u64 {
        let is_idle = |&(at, gpu): &(usize, &Taken)| {
            self.is_healthy(at) && gpu.used == 0 && gpu.offered == gpu.in_classic
        };
        self.gpu_taken.iter().enumerate().filter(is_idle).count() as u64
    }

    pub fn gpus_used(&self) -> impl Iterator<Item = u64> {
        self.gpu_taken.iter().map(|gpu| gpu.used)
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
        tracked.assigned.gpus.iter().for_each(|(&gpu, share)| self.gpu_taken[gpu].used += share);
        self.take_ports(&tracked.assigned.ports);
        self.recount_free(!tracked.assigned.ports.is_empty());
        self.awaits_launches |= tracked.unconfirmed_until.is_some();
        self.launches.insert(id, Box::new(tracked));
    }

    pub fn remove_launch(&mut self, id: LaunchId) -> Option<Box<TrackedAllocation>> {
        let tracked = self.launches.remove(&id)?;
        self.used -= &tracked.assigned.resources;
        tracked.assigned.gpus.iter().for_each(|(&gpu, share)| self.gpu_taken[gpu].used -= share);
        if !tracked.assigned.ports.is_empty() {
            // An agent can come back with another port range while its tasks keep their old ports.
            let own =
                tracked.assigned.ports.iter().filter(|&port| self.machine.ports.contains(port));
            self.free_ports.add(&own.collect());
        }
        self.recount_free(!tracked.assigned.ports.is_empty());
        Some(tracked)
    }

    fn take_ports(&mut self, ports: &PortSet) {
        for port in ports.iter() {
            self.free_ports.remove(port);
        }
    }

    /// Moves free resources into an offer. The ports are picked here.
    pub fn add_offered(&mut self, assigned: &mut AssignedResources, classic: bool) {
        assigned.ports = self.free_ports.take(assigned.resources.ports);
        self.offered += &assigned.resources;
        for (&gpu, &share) in &assigned.gpus {
            self.gpu_taken[gpu].offered += share;
            self.gpu_taken[gpu].in_classic += if classic { share } else { 0 };
        }
        self.recount_free(!assigned.ports.is_empty());
    }

    pub fn remove_offer(&mut self, key: OfferKey, assigned: &AssignedResources, classic: bool) {
        self.offers.remove(&key);
        self.free_ports.add(&assigned.ports);
        self.offered -= &assigned.resources;
        for (&gpu, &share) in &assigned.gpus {
            self.gpu_taken[gpu].offered -= share;
            self.gpu_taken[gpu].in_classic -= if classic { share } else { 0 };
        }
        self.recount_free(!assigned.ports.is_empty());
    }

    /// The ports lie elsewhere in memory, and most tasks have none.
    fn recount_free(&mut self, ports_changed: bool) {
        for (at, gpu) in self.gpu_taken.iter().enumerate() {
            let capacity = if self.is_healthy(at) { WHOLE } else { 0 };
            self.gpu_free[at] = capacity.saturating_sub(gpu.used + gpu.offered);
        }
        let ports = self.free.ports;
        self.free = self.machine.total.minus(&self.used);
        self.free -= &self.offered;
        self.free.gpus = Milli(self.gpu_free.iter().sum());
        self.free.ports = if ports_changed { self.free_ports.len() } else { ports };
        if self.has_gpus() {
            self.beside_idle_gpus = self.beside_gpus(self.idle_gpu_count());
        }
    }
}

#[derive(Debug, Clone)]
pub struct Hold {
    pub request: RequestKey,
    pub slots: u32,
    /// When time limits will have made room at the latest, if they say.
    pub ready_by: Option<Time>,
    /// Tasks are being preempted for it. Then it binds everyone, or they would just be started again.
    pub reclaiming: bool,
}
