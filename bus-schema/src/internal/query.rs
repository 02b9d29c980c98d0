//! Questions that a shard answers by request and reply.

use serde::{Deserialize, Serialize};

use super::{RoleTable, Shape};
use crate::v1::{AgentRow, Cause, Finding, Maintained, Problem};
use crate::{AgentName, FrameworkId, Milli, Resources, RoleName, Seconds, WantId};

/// A request whose prospects are asked about. It need not be waiting.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[expect(clippy::large_enum_variant, reason = "nearly every inquiry is about a want")]
pub enum Inquiry {
    Want { id: WantId, shape: Shape },
    Classic { role: RoleName, preemptible: bool },
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum ShardQuery {
    /// The first agents by name after this one.
    Agents {
        after: Option<AgentName>,
        limit: u32,
    },
    RoleUsage,
    Explain {
        framework: Option<FrameworkId>,
        inquiries: Vec<Inquiry>,
    },
    /// As [`super::ToShard::Roles`], for a sender that waits until they are in force.
    AdoptRoles(RoleTable),
    /// For the agent's own shard, which answers once the change is stored.
    Maintain(AgentName, Maintenance),
    /// Whether this shard's agents alone would fit it, if they were empty.
    CouldFit(Box<Shape>),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Maintenance {
    /// With the reason to show.
    Drain(String),
    Undrain,
    Forget,
    /// A drain from this time on. Until then the agent takes only what ends before it.
    Plan(String, super::Time),
}

/// Agents that one cause rules out.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct AgentGroup {
    pub cause: Cause,
    /// What follows "1 agent" and "2 agents": "has no GPUs", "have no GPUs".
    pub predicate: (String, String),
    pub agents: u32,
    /// For those that come closest: how close, higher being closer, and the particulars.
    pub examples: Vec<(u64, String)>,
    /// One of them has enough that no task holds, so it is this cause that keeps the request off it.
    pub has_room: bool,
}

/// One shard's view of an [`Inquiry`].
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ShardExplanation {
    pub groups: Vec<AgentGroup>,
    /// Causes that are not about particular agents.
    pub findings: Vec<Finding>,
    /// Slots that it could have now, and on empty agents: by place if it must keep within one, and
    /// otherwise under an empty name.
    pub slots: std::collections::BTreeMap<String, (u64, u64)>,
    /// If it waits there.
    pub outlook: Option<StartOutlook>,
}

impl ShardExplanation {
    /// In any one place: now, and on empty agents.
    pub fn most_slots(&self) -> (u64, u64) {
        self.slots.values().fold((0, 0), |most, it| (most.0.max(it.0), most.1.max(it.1)))
    }
}

/// What one shard knows of when a request may start.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StartOutlook {
    /// For the first slots, up to as many as it needs at once: how long until tasks make room, if they all
    /// end early, and as expected.
    pub soonest_rooms: Vec<Seconds>,
    pub expected_rooms: Vec<Seconds>,
    /// If a quota bars it: when the first task here that counts there is expected to end.
    pub quota_frees_in: Option<Seconds>,
    /// How long the whole cluster would take over the other waiting work.
    pub other_work: Seconds,
    /// Its user's part of the cluster among those who wait.
    pub part: Milli,
    /// How many of its tasks the quotas allow at once.
    pub most_allowed: u64,
    /// How long one of its own tasks runs if it is short, and on average.
    pub short_run: Seconds,
    pub run: Seconds,
}

/// What the tasks and the open offers directly in one role hold on one shard.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct RoleUse {
    pub role: RoleName,
    pub used: Resources,
    pub offered: Resources,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum ShardAnswer {
    Agents(Vec<AgentRow>),
    RoleUsage { total: Resources, roles: Vec<RoleUse> },
    Explanations(Vec<ShardExplanation>),
    Adopted,
    Maintained(Result<Maintained, Problem>),
    CouldFit(bool),
}
