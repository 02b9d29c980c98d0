//! Listings, role settings and questions about the cluster.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Reason, TaskState};
use crate::{
    AgentName, FrameworkName, Milli, ResourceSpec, Resources, RoleName, Seconds, TaskId, UserName,
    WantId,
};

words! {
    /// The last token of a request about the cluster.
    Operation {
        /// [`List`], answered by a [`Page`] of [`AgentRow`].
        Agents = "agents",
        /// [`List`], answered by a [`Page`] of [`TaskRow`].
        Tasks = "tasks",
        /// [`List`], answered by a [`Page`] of [`FrameworkRow`].
        Frameworks = "frameworks",
        /// [`List`], answered by a [`Page`] of [`RoleRow`].
        Roles = "roles",
        /// [`SetRole`], answered by the role's [`RoleSettings`].
        SetRole = "set_role",
        /// [`FairShare`], answered by the same with nothing left out. Only administrators may change it.
        FairShare = "fair_share",
        /// A [`super::Want`], answered by the [`super::Standing`] that it would have. Nothing is offered.
        Fit = "fit",
        /// [`WhyFramework`], answered by a [`super::Explanation`].
        Why = "why",
        /// An empty body, answered by the caller's [`super::Identity`].
        WhoAmI = "whoami",
        /// [`List`], answered by a [`Page`] of [`super::UserRow`].
        Users = "users",
        /// [`super::SetUser`], answered by their [`super::UserRow`].
        SetUser = "set_user",
        /// [`super::RemoveUser`].
        RemoveUser = "remove_user",
        /// [`Maintain`], answered by [`Maintained`]. The agent gets no new tasks until `undrain`.
        Drain = "drain",
        /// [`Maintain`], answered by [`Maintained`].
        Undrain = "undrain",
        /// [`Maintain`], answered by [`Maintained`]. The tasks of an unreachable agent are lost at once.
        Forget = "forget",
    }
}

message! {
    #[derive(Default)]
    pub struct List {
        ;
        /// The `next` of the page before.
        after: Option<String>,
        /// For tasks: also those that ended lately.
        all: bool,
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Page<T> {
    pub items: Vec<T>,
    /// Set while there may be more.
    pub next: Option<String>,
}

impl<T> Page<T> {
    pub fn new(items: Vec<T>, next: Option<String>) -> Self {
        Self { items, next }
    }
}

words! {
    AgentState {
        Active = "active",
        /// It takes no new tasks.
        Draining = "draining",
        Unreachable = "unreachable",
    }
}

message! {
    pub struct AgentRow {
        name: AgentName,
        state: AgentState,
        shard: u16,
        total: Resources,
        /// By tasks; open offers are left out.
        used: Resources,
        ;
        offered: Resources,
        gpus: Vec<GpuRow>,
        hostname: String,
        address: String,
        attributes: BTreeMap<String, String>,
        reserved_for: Option<RoleName>,
        /// What its operator should know, such as GPUs that NVML cannot reach.
        notices: Vec<String>,
        /// Why a job's tasks lately failed to start here, though they started elsewhere. A notice
        /// names the job.
        trouble: Option<Reason>,
        /// Its release of Tender.
        version: String,
    }
}

message! {
    pub struct Maintain {
        agent: AgentName,
        ;
        /// For `drain`: what listings and explanations say of it.
        reason: String,
        /// For `drain`: when it begins. Until then the agent takes tasks whose time limits end before it.
        at_ms: Option<u64>,
    }
}

message! {
    #[derive(Default)]
    pub struct Maintained {
        ;
        /// How many the agent was last known to run.
        tasks: u64,
    }
}

message! {
    pub struct GpuRow {
        uuid: String,
        minor: u32,
        model: String,
        healthy: bool,
        ;
        mem_mib: Option<u64>,
        /// Its profile, if it is a MIG slice of the GPU with that minor.
        mig: Option<String>,
        /// How much of a GPU that slice counts as.
        mig_share: Option<Milli>,
        /// By tasks, up to 1 or its `mig_share`.
        used: Milli,
        /// Why it is out of service.
        fault: Option<String>,
        /// How much of the last moments it spent computing, in percent, if NVML says.
        utilisation: Option<u8>,
        mem_used_mib: Option<u64>,
        /// For how long its holders have left it idle.
        idle_secs: Option<Seconds>,
    }
}

impl GpuRow {
    pub fn capacity(&self) -> Milli {
        self.mig_share.unwrap_or(Milli::ONE)
    }
}

message! {
    pub struct TaskRow {
        user: UserName,
        framework: FrameworkName,
        task: TaskId,
        role: RoleName,
        agent: AgentName,
        state: TaskState,
        ;
        reason: Option<Reason>,
        launch: String,
        resources: Resources,
        gpus: Vec<String>,
        ports: Vec<u16>,
        labels: BTreeMap<String, String>,
    }
}

words! {
    FrameworkState {
        Active = "active",
        Suppressed = "suppressed",
        /// It has made no call for too long, and gets no offers.
        Silent = "silent",
        /// It was torn down, and some of its tasks have not ended yet.
        Removing = "removing",
    }
}

message! {
    pub struct FrameworkRow {
        user: UserName,
        framework: FrameworkName,
        state: FrameworkState,
        ;
        roles: Vec<RoleName>,
        /// It has declared its demand, and gets no classic offers.
        declared: bool,
        tasks: u64,
        /// Tasks that its wants still lack.
        waiting: u64,
        open_offers: u64,
        used: Resources,
        /// In its open offers.
        offered: Resources,
        offers: OfferCounts,
    }
}

message! {
    /// What became of a framework's offers since its proxy last started.
    #[derive(Default)]
    pub struct OfferCounts {
        ;
        /// With at least one task.
        accepted: u64,
        declined: u64,
        /// Unanswered until they expired or were rescinded for another framework.
        lapsed: u64,
        /// How long it held all of those, summed.
        held_secs: Seconds,
    }
}

message! {
    #[derive(Default)]
    pub struct RoleSettings {
        ;
        /// 1 if left out.
        weight: Option<Milli>,
        guarantee: ResourceSpec,
        limit: ResourceSpec,
        /// The time limit of tasks that name none, here and in the roles beneath that set no other.
        default_time_secs: Option<Seconds>,
        /// The longest time limit, here and beneath.
        max_time_secs: Option<Seconds>,
        /// Whether its work may be `urgent`. This and the next two hold in the roles beneath that set no other.
        may_preempt: Option<bool>,
        /// How long an ordinary job must have run before urgent work of this role may take its place.
        min_run_time_secs: Option<Seconds>,
        /// How far a priority counts against other users' work in the role; 0 if left out.
        max_priority: Option<i32>,
        /// A task whose GPUs have been idle for so long is ended if other work needs its place. It holds in
        /// the roles beneath that set no other.
        idle_gpu_timeout_secs: Option<Seconds>,
    }
}

message! {
    /// What is left out is kept. An empty spec clears, and any other replaces the old one whole.
    pub struct SetRole {
        name: RoleName,
        ;
        weight: Option<Milli>,
        guarantee: Option<ResourceSpec>,
        limit: Option<ResourceSpec>,
        /// 0 clears, here and in the next.
        default_time_secs: Option<Seconds>,
        max_time_secs: Option<Seconds>,
        #[serde(skip_serializing_if = "Option::is_none")]
        may_preempt: Option<bool>,
        #[serde(skip_serializing_if = "Option::is_none")]
        min_run_time_secs: Option<Seconds>,
        #[serde(skip_serializing_if = "Option::is_none")]
        max_priority: Option<i32>,
        /// 0 clears.
        #[serde(skip_serializing_if = "Option::is_none")]
        idle_gpu_timeout_secs: Option<Seconds>,
    }
}

pub const DEFAULT_HALF_LIFE: Seconds = Seconds::new(7 * 86_400);

message! {
    /// How past use counts, in the whole cluster. What is left out is kept.
    #[derive(Default)]
    pub struct FairShare {
        ;
        /// After so long, use counts for half. With 0, only what is held now counts.
        half_life_secs: Option<Seconds>,
    }
}

message! {
    /// Amounts include the roles beneath.
    pub struct RoleRow {
        name: RoleName,
        weight: Milli,
        ;
        guarantee: ResourceSpec,
        limit: ResourceSpec,
        default_time_secs: Option<Seconds>,
        max_time_secs: Option<Seconds>,
        used: Resources,
        offered: Resources,
        /// The largest part of any one resource of the cluster that its tasks use, up to 1.
        share: Milli,
        /// Its due of each resource, were every role that holds or waits to want all that it may have.
        entitlement: Resources,
        /// As they hold in this role, wherever they were set.
        may_preempt: bool,
        min_run_time_secs: Seconds,
        max_priority: i32,
        idle_gpu_timeout_secs: Option<Seconds>,
        /// The CPUs and GPUs that it has held, times how long, with older use counting for less.
        past_cpu_secs: Seconds,
        past_gpu_secs: Seconds,
        /// Its past use, over what its weight would give it of all that it and its siblings have used.
        /// Below 1 it is owed a turn. It is left out while none of them has used anything.
        standing: Option<Milli>,
    }
}

message! {
    pub struct WhyFramework {
        framework: FrameworkName,
        ;
        /// The caller if left out.
        user: Option<UserName>,
        /// Empty means all.
        wants: Vec<WantId>,
    }
}
