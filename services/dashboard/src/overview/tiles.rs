//! Agents and their GPUs, in few bytes each.

use bus_schema::v1::{AgentRow, AgentState};
use bus_schema::{AgentName, RoleName};
use serde::{Deserialize, Serialize};

use crate::view::{GpuState, gpu_states};

/// More would slow a browser down. The others are found by a filter.
const AGENTS_SHOWN: usize = 2000;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Filter {
    /// Part of an agent's name, or of its GPUs' model.
    pub find: String,
    /// Only agents that have a GPU in this state.
    pub state: Option<GpuState>,
}

#[derive(Serialize)]
pub struct Tiles<'a> {
    pub agents: Vec<Agent<'a>>,
    pub matching: usize,
}

#[derive(Serialize)]
pub struct Agent<'a> {
    pub name: &'a AgentName,
    state: &'a AgentState,
    #[serde(skip_serializing_if = "Option::is_none")]
    reserved_for: Option<&'a RoleName>,
    pub gpus: Vec<GpuState>,
    /// In percent.
    cpus_allocated: u64,
}

pub fn of<'a>(agents: &'a [AgentRow], filter: &Filter) -> Tiles<'a> {
    let wanted = filter.find.trim().to_lowercase();
    let has = |text: &str| wanted.is_empty() || text.to_lowercase().contains(&wanted);
    let mut matching: Vec<&AgentRow> = (agents.iter())
        .filter(|agent| has(agent.name.as_str()) || agent.gpus.iter().any(|gpu| has(&gpu.model)))
        .filter(|agent| filter.state.is_none_or(|state| gpu_states(agent).any(|it| it == state)))
        .collect();
    matching.sort_by_key(|agent| agent.gpus.is_empty());
    let tile = |agent: &&'a AgentRow| Agent {
        name: &agent.name,
        state: &agent.state,
        reserved_for: agent.reserved_for.as_ref(),
        gpus: gpu_states(agent).collect(),
        cpus_allocated: (agent.used.cpus.0 * 100).checked_div(agent.total.cpus.0).unwrap_or(0),
    };
    Tiles {
        agents: matching.iter().take(AGENTS_SHOWN).map(tile).collect(),
        matching: matching.len(),
    }
}
