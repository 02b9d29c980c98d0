//! What the GPUs' health means for offers and for tasks.

use bus_schema::internal::{DeviceKind, GpuUse, Status};
use bus_schema::v1::TaskState;
use bus_schema::{Milli, Resources};

use super::Agent;
use crate::GpuState;

impl Agent {
    /// For each of the machine's GPUs, whether a launch holds any of it.
    pub fn gpus_held(&self) -> Vec<bool> {
        self.gpu_shares().map(|share| share > Milli::ZERO).collect()
    }

    /// What launches hold in all, and of each of the machine's GPUs.
    pub fn held(&self) -> (Resources, Vec<Milli>) {
        (self.held.used.clone(), self.gpu_shares().collect())
    }

    fn gpu_shares(&self) -> impl Iterator<Item = Milli> {
        let numbers = (0..).take(self.settings.machine.gpus.len());
        numbers.map(|number| self.held.devices[DeviceKind::Gpu].get(number))
    }

    pub(super) fn on_gpus(&mut self, states: Vec<GpuState>) {
        self.note_activity(&states);
        self.note_gpu_memory(&states);
        let usage = |&GpuState { utilisation, mem_used_mib, .. }: &GpuState| GpuUse {
            utilisation,
            mem_used_mib,
            idle_secs: 0,
        };
        self.gpu_use = states.iter().map(usage).collect();
        let mut changed = false;
        for (gpu, state) in self.settings.machine.gpus.iter_mut().zip(states) {
            changed |= gpu.fault != state.fault;
            gpu.fault = state.fault;
        }
        if changed {
            self.register();
        }
    }

    /// A task that fails on a faulty GPU rarely knows why itself.
    pub(super) fn with_gpu_faults(&self, mut status: Status) -> Status {
        let its = self
            .settings
            .machine
            .gpus
            .iter()
            .filter(|it| status.allocation.gpus.contains(&it.uuid));
        let mut faulty = its.filter_map(|gpu| Some((&gpu.uuid, gpu.fault.as_ref()?)));
        if let Some((uuid, fault)) =
            faulty.next().filter(|_| status.result.state == TaskState::Failed)
        {
            let agent = &self.settings.name;
            status.result.gpu_fault = true;
            status.result.message +=
                &format!(". Its GPU {uuid} on {agent} is out of service: {fault}");
        }
        status
    }
}
