//! What is stored of a framework. Its tasks are not: agents keep those.

use std::collections::BTreeSet;

use bus_schema::internal::{KillOrder, Origin};
use bus_schema::v1::Want;
use bus_schema::{RoleName, Seconds, TaskId};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub(in crate::core) session: u64,
    pub(in crate::core) roles: Vec<RoleName>,
    pub(in crate::core) preemptible: bool,
    pub(super) failover_secs: Seconds,
    /// Whether roles are suppressed, except for those in `exceptions`.
    pub(super) suppressed: bool,
    pub(super) exceptions: BTreeSet<RoleName>,
    /// `None` until it declares its demand.
    pub(in crate::core) wants: Option<Vec<Want>>,
    /// Why it is being removed, while some of its tasks have yet to end.
    pub(super) removal: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(in crate::core) kills: Vec<StoredKill>,
    /// A successor's terms are higher, even if its clock is behind.
    #[serde(default)]
    pub(super) term: u64,
}

impl Record {
    pub(in crate::core) fn suppresses(&self, role: &RoleName) -> bool {
        self.suppressed != self.exceptions.contains(role)
    }
}

/// Kills are stored until their tasks have ended, since an agent that is away may outlast this proxy.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StoredKill {
    /// `None` means all.
    pub tasks: Option<BTreeSet<TaskId>>,
    /// It spares a later launch that uses one of the ids again.
    pub before: Origin,
    pub order: KillOrder,
}

impl StoredKill {
    pub fn covers(&self, task: &TaskId, origin: Origin) -> bool {
        origin < self.before && self.tasks.as_ref().is_none_or(|tasks| tasks.contains(task))
    }
}
