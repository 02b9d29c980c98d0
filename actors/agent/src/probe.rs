//! How an agent is, for its metrics and its health route.

use bus_schema::internal::Machine;
use bus_schema::v1::GpuRow;
use bus_schema::{AgentName, Resources};
use tender_runtime::Bus;
use tokio::sync::watch;

use crate::GpuState;
use crate::actor::Condition;

/// Reads what the agent last said of itself, from any thread and without waiting for it.
#[derive(Clone)]
pub struct Probe {
    pub(crate) name: AgentName,
    pub(crate) machine: Machine,
    pub(crate) bus: Bus,
    pub(crate) condition: watch::Receiver<Condition>,
    pub(crate) gpus: watch::Receiver<Vec<GpuState>>,
}

pub struct Vitals {
    pub name: AgentName,
    pub is_connected: bool,
    /// An allocator has accepted it, and answers its heartbeats.
    pub is_registered: bool,
    pub total: Resources,
    pub used: Resources,
    pub tasks: usize,
    pub gpus: Vec<GpuRow>,
}

impl Probe {
    pub fn vitals(&self) -> Vitals {
        let (condition, states) = (self.condition.borrow().clone(), self.gpus.borrow().clone());
        let gpus = self.machine.gpus.iter().enumerate().map(|(at, gpu)| {
            let state = states.get(at).cloned().unwrap_or_default();
            let healthy = state.fault.is_none();
            let mut row = GpuRow::new(gpu.uuid.clone(), gpu.minor, gpu.model.clone(), healthy);
            row.used = condition.gpu_shares.get(at).copied().unwrap_or_default();
            row.mem_mib = gpu.mem_mib;
            row.mem_used_mib = state.mem_used_mib;
            row.fault = state.fault;
            row.utilisation = state.utilisation;
            row
        });
        Vitals {
            name: self.name.clone(),
            is_connected: self.bus.is_connected(),
            is_registered: condition.answered && condition.failure.is_none(),
            total: self.machine.total.clone(),
            gpus: gpus.collect(),
            used: condition.used,
            tasks: condition.running,
        }
    }
}
