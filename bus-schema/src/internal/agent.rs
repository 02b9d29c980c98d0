//! What agents say and are told.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Epoch, LaunchId, OfferId, ShardRun, Time};
use crate::task::{ProcessSpec, TaskResult};
use crate::v1::{Reason, TaskState};
use crate::{
    AgentName, FrameworkId, Milli, PortSet, Resources, RoleName, Seconds, TaskId, UserName, WantId,
};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Gpu {
    pub uuid: String,
    pub minor: u32,
    pub model: String,
    pub mem_mib: Option<u64>,
    /// Set if it is a MIG slice of the GPU with that minor and model.
    pub slice: Option<Slice>,
    /// How well it is connected to each of the agent's GPUs, in their order. Higher is better.
    pub closeness: Vec<u8>,
    /// Why it is out of service.
    pub fault: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slice {
    pub profile: String,
    /// The part of a GPU that it counts as. One task holds all of that, or none.
    pub share: Milli,
}

impl Gpu {
    /// How much of it there is to hold.
    pub fn capacity(&self) -> Milli {
        self.slice.as_ref().map_or(Milli::ONE, |slice| slice.share)
    }

    pub fn profile(&self) -> Option<String> {
        self.slice.as_ref().map(|slice| slice.profile.clone())
    }
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    pub hostname: String,
    pub address: String,
    /// Its GPUs and ports are the sums of the lists below.
    pub total: Resources,
    pub gpus: Vec<Gpu>,
    pub ports: PortSet,
    pub attributes: BTreeMap<String, String>,
    pub reserved_for: Option<RoleName>,
    pub notices: Vec<String>,
    /// Why it should be given no new tasks.
    pub draining: Option<String>,
    pub images: ImageSupport,
    /// Its agent's release.
    pub version: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum ImageSupport {
    Ready,
    /// Why not, and the remedy.
    Unable(String),
}

impl Default for ImageSupport {
    fn default() -> Self {
        Self::Unable("it has not looked for a container runtime".into())
    }
}

/// The resources that one launch holds on an agent, for whom and for how long. That is enough for a new
/// allocator or proxy to rebuild its counts.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Allocation {
    pub launch: LaunchId,
    pub framework: FrameworkId,
    pub task: TaskId,
    /// The framework's user, or the one that batch launched it for.
    pub owner: UserName,
    /// As [`super::UserSettings::since`], so that whoever is later given the name cannot read its output.
    /// The first release's journals lack it.
    #[serde(default)]
    pub owner_since: Time,
    pub role: RoleName,
    pub want: Option<WantId>,
    pub resources: Resources,
    /// By UUID. The launch holds [`Allocation::share_of_each`] of each.
    pub gpus: Vec<String>,
    pub ports: Vec<u16>,
    pub preemptible: bool,
    /// The first release's journals lack these two.
    #[serde(default)]
    pub urgent: bool,
    /// How many members its gang has.
    #[serde(default)]
    pub gang: Option<u32>,
    pub time_limit: Option<Seconds>,
    /// Between SIGTERM and SIGKILL, unless a kill says otherwise.
    pub grace: Seconds,
    pub labels: BTreeMap<String, String>,
    pub origin: Origin,
    /// If it was given ahead and has started: the launch for which its resources were first set aside.
    #[serde(default)]
    pub heir_of: Option<LaunchId>,
}

impl Allocation {
    /// What its allocator knows its resources by. That hears nothing when they pass to an heir.
    pub fn slot(&self) -> LaunchId {
        self.heir_of.unwrap_or(self.launch)
    }

    /// Whether its allocator's picture would stay true with this in the place of the other.
    pub fn may_follow(&self, other: &Self) -> bool {
        let terms = |it: &Self| (it.launch.offer, it.preemptible, it.time_limit, it.grace, it.gang);
        terms(self) == terms(other)
            && (&self.resources, &self.owner) == (&other.resources, &other.owner)
            && (self.resources.gpus, self.resources.ports, self.gang) == (Milli::ZERO, 0, None)
    }
}

/// Which proxy accepted a launch, and when. Of two launches with one task id, the higher is the later.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Origin {
    /// The proxy's first term.
    pub proxy: u64,
    pub serial: u64,
    /// Of its lease. What the first release stored lacks it.
    #[serde(default)]
    pub epoch: Epoch,
}

/// Which life of an agent may start a launch, and until when by that agent's clock. It is fixed when
/// the offer is made, so no delay on the way can lengthen it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Permit {
    pub incarnation: Time,
    pub until: Time,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Launch {
    pub allocation: Allocation,
    pub permit: Permit,
    /// Its first step.
    pub process: ProcessSpec,
    /// The Unix account that the operator has mapped its owner to, if not the one of the same name.
    pub account: Option<String>,
    /// Nothing has proved its owner's name, so it must not get the account of that name.
    pub owner_is_claimed: bool,
    /// Set if other members of its gang run on the same machine.
    pub neighbours: Option<Neighbours>,
    pub traceparent: Option<String>,
    /// Nothing is set aside for it, and it waits for a launch that it [may follow](Allocation::may_follow).
    pub is_ahead: bool,
}

impl Launch {
    pub fn new(allocation: Allocation, permit: Permit, process: ProcessSpec) -> Self {
        Self {
            allocation,
            permit,
            process,
            account: None,
            owner_is_claimed: false,
            neighbours: None,
            traceparent: None,
            is_ahead: false,
        }
    }
}

/// The members of one gang on one machine. They share a `/dev/shm` and can open each other's GPUs,
/// as NCCL expects of ranks with one hostname.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Neighbours {
    /// The launch of the first of them, which names the group.
    pub id: LaunchId,
    pub members: u32,
    /// All that they hold and this one can open, by UUID.
    pub gpus: Vec<String>,
}

/// Completes the launches of one offer, once their GPUs are picked. A gang has one offer on each agent.
pub fn list_neighbours_gpus(launches: &mut [Launch], machine: &Machine) {
    // Nothing reaches into a MIG slice, or out of one.
    let is_slice =
        |uuid: &String| machine.gpus.iter().any(|it| it.slice.is_some() && it.uuid == *uuid);
    let is_member =
        |it: &&mut Launch| it.neighbours.is_some() && !it.allocation.gpus.iter().any(is_slice);
    let members: Vec<_> = launches.iter_mut().filter(is_member).collect();
    let held: BTreeSet<String> = members.iter().flat_map(|it| it.allocation.gpus.clone()).collect();
    for neighbours in members.into_iter().flat_map(|launch| &mut launch.neighbours) {
        neighbours.gpus = held.iter().cloned().collect();
    }
}

/// A launch that a proxy has accepted, and that its agent may not have heard of yet.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct LaunchRef {
    pub launch: LaunchId,
    /// The end of its permit. An agent that does not know the launch answers [`super::ToProxy::NeverStarted`],
    /// and refuses it until then.
    pub until: Time,
}

/// Why a task is ended. The first cause to reach the agent is the one reported.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct KillOrder {
    /// `Reclaimed` ends as `preempted`, `AgentLost` as `lost`, `TimeLimit`, `GangFailed` and those about GPUs as `failed`,
    /// and the others as `killed`.
    pub reason: Reason,
    pub message: String,
    pub grace: Option<Seconds>,
}

/// `proxies` is the highest epoch of the proxies' lease that the sender knows of. An agent drops a command
/// with a lower one than it has seen, and a launch that was accepted under a lower one.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum ToAgent {
    /// Asks the agents of this shard to register. It is broadcast when an allocator starts, and sent
    /// to an agent that is unknown, is out of step, or wrote to the wrong shard: whichever shard it
    /// comes from, `shards` tells the agent where it belongs.
    RollCall { from: ShardRun, shards: u16 },
    /// Answers each registration and heartbeat. Until the first, an agent takes no launch and says
    /// nothing to proxies, since it may be a second agent of its name. After several heartbeats with
    /// no welcome it registers with the first shard.
    Welcome {
        from: ShardRun,
        incarnation: Time,
        /// Between heartbeats. It is kept within the bounds in [`super::timing`].
        pause: Seconds,
        proxies: Epoch,
    },
    /// Another live agent has this name.
    Refused { identity: u64, message: String },
    /// A launch that is known is ignored. One with a lower epoch than the agent has seen from that
    /// shard, or a permit that does not hold, is dropped. One that does not fit ends as `lost`,
    /// `never_started`. Dropped or ended, the allocator is told that it was released.
    Launch {
        from: ShardRun,
        #[serde(with = "super::packing::launches")]
        launches: Vec<Launch>,
    },
    /// From a proxy or an allocator, repeated until the launch has ended.
    Kill {
        framework: FrameworkId,
        launches: Vec<LaunchRef>,
        /// An allocator means whichever launches have these [slots](Allocation::slot) now.
        are_slots: bool,
        order: KillOrder,
        proxies: Epoch,
    },
    /// Others are owed this offer's slots, so what was given ahead with it is not to start.
    Recall(OfferId),
    /// Raises the time limits of these launches, and asks for their statuses.
    Extend { framework: FrameworkId, launches: Vec<LaunchId>, limit: Seconds, proxies: Epoch },
    /// Asks for the status of these launches.
    Query { framework: FrameworkId, launches: Vec<LaunchRef>, proxies: Epoch },
    /// These final statuses need not be kept any longer.
    Ack { launches: Vec<LaunchId>, proxies: Epoch },
    /// From a new proxy: send the status of all the framework's launches, in numbered parts.
    Count { framework: FrameworkId, round: Time, proxies: Epoch },
    /// An administrator has undrained it, so it forgets that its prolog or epilog failed.
    Resume,
}

impl ToAgent {
    pub fn proxies(&self) -> Option<Epoch> {
        match self {
            Self::Welcome { proxies, .. }
            | Self::Kill { proxies, .. }
            | Self::Extend { proxies, .. }
            | Self::Query { proxies, .. }
            | Self::Ack { proxies, .. }
            | Self::Count { proxies, .. } => Some(*proxies),
            _ => None,
        }
    }
}

/// From an agent to its allocator. It names each launch by its [slot](Allocation::slot).
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AgentReport {
    pub agent: AgentName,
    /// Random, and kept in the agent's folder: it tells a restarted agent from a second one of its name.
    pub identity: u64,
    /// When this process started; higher in each life.
    pub incarnation: Time,
    /// Rises with each report of an incarnation.
    pub seq: u64,
    pub clock: Time,
    pub news: AgentNews,
    /// With a heartbeat: the latest readings, in the order of the machine's GPUs.
    pub gpu_use: Vec<GpuUse>,
    /// With a registration or a heartbeat: whose launches or unacknowledged final statuses it has.
    /// An agent leaves it out if there are too many, and is then asked by the proxies of all frameworks.
    pub frameworks: Option<Vec<FrameworkId>>,
    /// The highest epoch of the proxies' lease that it has seen.
    pub proxies: Epoch,
}

/// As the fields of these names in [`crate::v1::GpuRow`].
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GpuUse {
    pub utilisation: Option<u8>,
    pub mem_used_mib: Option<u64>,
    /// 0 unless its holders have left it idle.
    pub idle_secs: u32,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum AgentNews {
    /// Sent at the start, on a roll call and when the machine changes. Once that is welcomed, the
    /// agent also sends every status that it keeps to the proxies.
    Register {
        machine: Box<Machine>,
        /// The launches that hold resources, each with how long it has run. Labels are left out, and
        /// only the first [`REGISTERED_AT_ONCE`] go here; the rest follow at once in `MoreLaunches`.
        launches: Vec<(Allocation, Seconds)>,
        /// How many launches hold resources in all.
        count: u32,
        /// The highest that the agent has seen from this shard.
        highest_epoch: Epoch,
    },
    MoreLaunches(Vec<(Allocation, Seconds)>),
    /// Every launch that holds resources.
    Heartbeat(Vec<LaunchId>),
    /// Their cgroups are empty, or they never started. Sent before their final statuses.
    Released(Vec<LaunchId>),
}

/// Keeps a registration within one message.
pub const REGISTERED_AT_ONCE: usize = 400;

/// From an agent to a proxy: on `running`, on the end, and when asked. The state is `staging`,
/// `running` or a final one.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub allocation: Allocation,
    pub result: TaskResult,
    /// How long it has run, while it runs.
    #[serde(default)]
    pub age: Seconds,
}

impl Status {
    pub fn new(allocation: Allocation, state: TaskState) -> Self {
        Self::with_result(allocation, TaskResult::new(state))
    }

    pub fn with_result(allocation: Allocation, result: TaskResult) -> Self {
        Self { allocation, result, age: Seconds::default() }
    }
}
