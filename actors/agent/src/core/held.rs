//! What the live launches hold, and the final check that another fits.

use std::collections::{BTreeMap, BTreeSet};

use bus_schema::internal::{Allocation, Gpu, Machine};
use bus_schema::{Milli, Resources, quote};

#[derive(Debug, Default)]
pub(super) struct HeldResources {
    pub(super) used: Resources,
    gpu_shares: BTreeMap<String, Milli>,
    ports: BTreeSet<u16>,
}

impl HeldResources {
    pub(super) fn take(&mut self, allocation: &Allocation) {
        self.used += &allocation.resources;
        self.ports.extend(&allocation.ports);
        for uuid in &allocation.gpus {
            self.gpu_shares.entry(uuid.clone()).or_default().0 += allocation.share_of_each_gpu().0;
        }
    }

    pub(super) fn give_back(&mut self, allocation: &Allocation) {
        self.used -= &allocation.resources;
        for port in &allocation.ports {
            self.ports.remove(port);
        }
        for uuid in &allocation.gpus {
            if let Some(share) = self.gpu_shares.get_mut(uuid) {
                share.0 = share.0.saturating_sub(allocation.share_of_each_gpu().0);
            }
        }
    }

    pub(super) fn holds_port(&self, port: u16) -> bool {
        self.ports.contains(&port)
    }

    pub(super) fn holds_gpu(&self, uuid: &str) -> bool {
        self.share_of_gpu(uuid) > Milli::ZERO
    }

    pub(super) fn share_of_gpu(&self, uuid: &str) -> Milli {
        self.gpu_shares.get(uuid).copied().unwrap_or_default()
    }

    /// Why this launch cannot be given what it names, if it cannot.
    pub(super) fn obstacle(
        &self,
        machine: &Machine,
        allocation: &Allocation,
        fault_of: impl Fn(&Gpu) -> Option<String>,
    ) -> Option<String> {
        let asked = &allocation.resources;
        if let Some(problem) = asked.task_shape_problem() {
            return Some(problem);
        }
        let free = machine.total.minus(&self.used);
        if let Some(kind) = asked.shortage_in(&free) {
            let (needed, left) = (kind.describe(asked.get(kind)), kind.number(free.get(kind)));
            return Some(format!("it needs {needed}, and there is {left} free"));
        }
        if !names_exactly(&allocation.gpus, asked.gpus.0.div_ceil(Milli::ONE.0)) {
            return Some(format!("the GPUs that it names do not make {}", asked.gpus));
        }
        if !names_exactly(&allocation.ports, asked.ports) {
            return Some(format!("the ports that it names do not make {}", asked.ports));
        }
        let taken = |port: &&u16| !machine.ports.contains(**port) || self.ports.contains(port);
        if let Some(port) = allocation.ports.iter().find(taken) {
            return Some(format!("port {port} is not free"));
        }
        allocation.gpus.iter().find_map(|uuid| {
            let Some(gpu) = machine.gpus.iter().find(|gpu| gpu.uuid == *uuid) else {
                return Some(format!("the agent has no GPU {}", quote(uuid)));
            };
            if let Some(fault) = fault_of(gpu) {
                return Some(format!("GPU {uuid} is out of service: {fault}"));
            }
            let held = self.share_of_gpu(uuid);
            let share = allocation.share_of_each_gpu();
            (held.0 + share.0 > Milli::ONE.0)
                .then(|| format!("it needs {share} of GPU {uuid}, and {held} of that is in use"))
        })
    }
}

fn names_exactly<T: Ord>(items: &[T], count: u64) -> bool {
    items.len() as u64 == count && items.iter().collect::<BTreeSet<_>>().len() == items.len()
}
