//! Watches an agent's GPUs.
//!
//! Each GPU has one thread that talks to NVML, for the agent's whole life and never waited for, so a
//! call that hangs costs only that GPU. The [`Monitor`] hears from them, and [`health`] decides.

mod health;
pub(crate) mod memory;
mod monitor;
#[cfg(test)]
mod tests;
mod xid;

use std::time::Duration;

use tender_host::gpu::{self, Gpu, NvmlHandle};

pub(crate) use monitor::Monitor;

/// Which GPUs an agent watches, and how. It comes from [`crate::machine::Hardware::watch`].
#[derive(Debug, Clone, Default)]
pub struct GpuWatch {
    pub(crate) gpus: Vec<(NvmlHandle, Gpu)>,
    pub(crate) policy: GpuPolicy,
}

impl GpuWatch {
    pub(crate) fn find(&self, uuid: &str) -> Option<&Gpu> {
        self.gpus.iter().map(|(_, gpu)| gpu).find(|gpu| gpu.uuid == uuid)
    }

    /// The branch of the machine's driver, if these GPUs can run the libraries of a newer one above
    /// it. NVIDIA's forward compatibility refuses to start on consumer and most workstation cards.
    pub(crate) fn upgradable_driver(&self, uuids: &[String]) -> Option<u32> {
        let marks = ["GeForce", "TITAN", "Quadro", "RTX", "T400", "T600", "T1000"];
        let is_consumer = |gpu: &Gpu| marks.iter().any(|it| gpu.model.contains(it));
        if self.gpus.iter().any(|(_, gpu)| uuids.contains(&gpu.uuid) && is_consumer(gpu)) {
            return None;
        }
        self.gpus.first()?.0.driver_branch()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct GpuPolicy {
    pub strangers: Strangers,
    /// How long a GPU must be idle and check clean after its first Xid of no known remedy.
    pub probation: Duration,
    /// How long NVML may take over one GPU.
    pub timeout: Duration,
}

impl Default for GpuPolicy {
    fn default() -> Self {
        let probation = Duration::from_secs(5 * 60);
        Self { strangers: Strangers::Avoid, probation, timeout: gpu::USUAL_PATIENCE }
    }
}

/// What to do about a GPU with a compute process that Tender did not start.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Strangers {
    /// Take it out of service.
    Avoid,
    Warn,
    Allow,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct GpuState {
    pub uuid: String,
    /// Why it is out of service.
    pub fault: Option<String>,
    /// In percent.
    pub utilisation: Option<u8>,
    /// As in [`gpu::Reading`].
    pub is_spinning: bool,
    pub mem_used_mib: Option<u64>,
    pub memory_by_launch: gpu::MemoryByLaunch,
}
