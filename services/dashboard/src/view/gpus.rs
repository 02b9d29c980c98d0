//! The one state that each GPU is shown in.

use bus_schema::Milli;
use bus_schema::v1::{AgentRow, AgentState};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GpuState {
    /// Wholly allocated, and computing or with no reading.
    Busy,
    /// The same, with some of it left.
    Partial,
    /// Allocated, and it has not computed for a while.
    Idle,
    Offered,
    Free,
    /// Unallocated, on an agent that takes no new tasks.
    Draining,
    OutOfService,
    Unreachable,
}

/// In the order of its GPUs. A listing says how many are offered and not which: we take the first.
pub fn gpu_states(agent: &AgentRow) -> impl Iterator<Item = GpuState> {
    let mut offered = agent.offered.gpus.0;
    agent.gpus.iter().map(move |gpu| match () {
        () if agent.state == AgentState::Unreachable => GpuState::Unreachable,
        () if !gpu.healthy => GpuState::OutOfService,
        () if gpu.used > Milli::ZERO => match gpu.idle_secs {
            Some(_) => GpuState::Idle,
            _ if gpu.used < gpu.capacity() => GpuState::Partial,
            _ => GpuState::Busy,
        },
        () if agent.state != AgentState::Active => GpuState::Draining,
        () if offered > 0 => {
            offered = offered.saturating_sub(gpu.capacity().0);
            GpuState::Offered
        }
        () => GpuState::Free,
    })
}
