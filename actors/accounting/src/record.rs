//! What is stored of an attempt. These types may only grow by optional fields.

use bus_schema::internal::{LaunchId, Time};
use bus_schema::v1::{Reason, TaskState};
use bus_schema::{AgentName, FrameworkId, Resources, RoleName, Seconds, TaskId, UserName};
use serde::{Deserialize, Serialize};

/// There is one when an attempt starts, and one when it ends. Either may be repeated after a failover.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub launch: LaunchId,
    pub framework: FrameworkId,
    pub task: TaskId,
    pub owner: UserName,
    pub role: RoleName,
    pub agent: AgentName,
    pub resources: Resources,
    /// How many members its gang has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gang: Option<u32>,
    pub started_at_ms: Time,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub end: Option<End>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct End {
    pub at_ms: Time,
    pub state: TaskState,
    pub reason: Option<Reason>,
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    pub cpu_secs: Option<Seconds>,
    pub peak_mem_mib: Option<u64>,
    /// Other members of its gang still ran.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub was_outlived: bool,
}

impl Record {
    /// If it shows how long such work runs when it is left alone. A gang counts once.
    pub(crate) fn whole_run(&self) -> Option<Seconds> {
        let end = self.end.as_ref().filter(|end| !end.was_outlived)?;
        let was_cut_short = matches!(end.state, TaskState::Preempted | TaskState::Lost);
        (!was_cut_short).then(|| end.at_ms.since(self.started_at_ms))
    }
}
