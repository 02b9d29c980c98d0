//! What allocators say to each other, and the role settings that they all follow.

use std::collections::BTreeMap;

use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};

use super::{AgentReport, FrameworkNote, PastUse, ShardRun};
use crate::v1::RoleSettings;
use crate::{FrameworkId, Milli, Resources, RoleName, Seconds, UserName};

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct RoleTable {
    pub revision: u64,
    pub roles: BTreeMap<RoleName, RoleSettings>,
    /// After so long, use counts for half. The first release stored none.
    #[serde(default)]
    pub half_life: Option<Seconds>,
}

impl RoleTable {
    /// Where the store keeps it.
    pub const KEY: &str = "roles";

    fn above(&self, role: &RoleName) -> impl Iterator<Item = (&RoleName, &RoleSettings)> {
        let start = (!self.roles.is_empty()).then(|| role.clone());
        std::iter::successors(start, RoleName::parent)
            .filter_map(|role| self.roles.get_key_value(&role))
    }

    pub fn half_life(&self) -> Seconds {
        self.half_life.unwrap_or(crate::v1::DEFAULT_HALF_LIFE)
    }

    /// How far a request in this role may outrank other users'.
    pub fn max_priority(&self, role: &RoleName) -> i32 {
        self.above(role).find_map(|(_, settings)| settings.max_priority).unwrap_or(0)
    }

    /// How long an ordinary job must have run before an urgent one in this role may take its place.
    /// `None` if the role may not preempt.
    pub fn preempts_after(&self, role: &RoleName) -> Option<Seconds> {
        let may = self.above(role).find_map(|(_, settings)| settings.may_preempt)?;
        let least = self.above(role).find_map(|(_, settings)| settings.min_run_time_secs);
        may.then(|| least.unwrap_or_default())
    }

    pub fn idle_gpu_timeout(&self, role: &RoleName) -> Option<Seconds> {
        self.above(role).find_map(|(_, settings)| settings.idle_gpu_timeout_secs)
    }

    /// The longest that a task in this role may run, and the role that says so.
    pub fn max_time(&self, role: &RoleName) -> Option<(Seconds, &RoleName)> {
        self.above(role).filter_map(|(name, settings)| Some((settings.max_time_secs?, name))).min()
    }

    /// The time limit of a task in this role that asks for `asked`.
    pub fn time_limit(&self, role: &RoleName, asked: Option<Seconds>) -> Option<Seconds> {
        let default = || self.above(role).find_map(|(_, settings)| settings.default_time_secs);
        asked.or_else(default).into_iter().chain(self.max_time(role).map(|(most, _)| most)).min()
    }
}

/// Tasks and open offers.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    #[serde(serialize_with = "without_zeros")]
    pub all: Resources,
    /// The part that cannot be preempted.
    #[serde(serialize_with = "without_zeros")]
    pub firm: Resources,
}

/// A digest is JSON and has thousands of these. A missing amount is read as zero.
fn without_zeros<S: Serializer>(resources: &Resources, serializer: S) -> Result<S::Ok, S::Error> {
    if !serializer.is_human_readable() {
        return resources.serialize(serializer);
    }
    let Resources { cpus, mem_mib, gpus, disk_mib, ports, custom } = resources;
    let mut map = serializer.serialize_map(None)?;
    for (name, amount) in [("cpus", cpus), ("gpus", gpus)] {
        if *amount > Milli::ZERO {
            map.serialize_entry(name, amount)?;
        }
    }
    for (name, amount) in [("mem_mib", mem_mib), ("disk_mib", disk_mib), ("ports", ports)] {
        if *amount > 0 {
            map.serialize_entry(name, amount)?;
        }
    }
    if !custom.is_empty() {
        map.serialize_entry("custom", custom)?;
    }
    map.end()
}

/// A shard's capacity, as far as the others need to know it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Capacity {
    pub total: Resources,
    /// The GPUs' pro-rata parts of their agents: of all GPUs, and of those that are idle.
    pub beside_gpus: Resources,
    pub beside_idle_gpus: Resources,
    pub agents_without_gpus: u32,
}

/// One user's work under one framework in one role. Only batch has work of several users.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Party(pub RoleName, pub FrameworkId, pub UserName);

/// Broadcast by each shard, so that shares and headroom are cluster-wide.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Digest {
    pub from: ShardRun,
    pub seq: u64,
    pub capacity: Capacity,
    pub usage: Vec<(Party, Usage)>,
    /// How many agents it has, and how many of those are unreachable.
    pub agents: (u32, u32),
    pub gpu_work_waits: bool,
    pub launching: bool,
}

/// Asks the ledger whether offers may go out. A shard heeds only the answer to its latest request.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct BudgetRequest {
    pub from: ShardRun,
    pub seq: u64,
    pub total: Resources,
    /// All that the shard uses, less `offers`. It replaces what the ledger had, which is how unused
    /// budget comes back.
    pub usage: Vec<(RoleName, Usage)>,
    pub offers: Vec<(u64, RoleName, Usage)>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct BudgetVerdict {
    pub to: ShardRun,
    pub seq: u64,
    /// The other offers of the request are denied.
    pub granted: Vec<u64>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum ToShard {
    Agent(AgentReport),
    Framework(FrameworkNote),
    Digest(Digest),
    BudgetRequest(BudgetRequest),
    BudgetVerdict(BudgetVerdict),
    Roles(RoleTable),
    PastUse(PastUse),
    /// Its usage is only what has changed since the digest before.
    DigestChange(Digest),
    /// Likewise, its usage is only of the roles that have changed since an earlier request.
    BudgetChange {
        since: u64,
        request: BudgetRequest,
    },
}
