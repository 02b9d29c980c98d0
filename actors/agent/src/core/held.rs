//! What the live launches hold, and the final check that another fits.

use std::collections::BTreeSet;

use bus_schema::internal::{Allocation, DeviceKind, Devices, Gpu, Machine};
use bus_schema::{Milli, Resources, quote};

#[derive(Debug, Default)]
pub(super) struct HeldResources {
    pub(super) used: Resources,
    pub(super) devices: Devices,
}

impl HeldResources {
    pub(super) fn take(&mut self, machine: &Machine, allocation: &Allocation) {
        self.used += &allocation.resources;
        self.devices.add(&machine.devices_of(allocation));
    }

    pub(super) fn give_back(&mut self, machine: &Machine, allocation: &Allocation) {
        self.used -= &allocation.resources;
        self.devices.subtract(&machine.devices_of(allocation));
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
        for gpu in machine.gpus.iter().filter(|gpu| allocation.gpus.contains(&gpu.uuid)) {
            if let Some(fault) = fault_of(gpu) {
                return Some(format!("GPU {} is out of service: {fault}", gpu.uuid));
            }
        }
        DeviceKind::ALL.into_iter().find_map(|kind| self.obstacle_among(kind, machine, allocation))
    }

    fn obstacle_among(
        &self,
        kind: DeviceKind,
        machine: &Machine,
        allocation: &Allocation,
    ) -> Option<String> {
        let (names, amount) =
            (allocation.device_names(kind), kind.amount_in(&allocation.resources));
        let are_distinct = BTreeSet::from_iter(&names).len() == names.len();
        if !are_distinct || names.len() as u64 != amount.0.div_ceil(Milli::ONE.0) {
            return Some(format!("the {kind}s that it names do not make {amount}"));
        }
        let (in_service, share) = (machine.devices(kind), allocation.share_of_each(kind));
        for name in &names {
            let number = machine.device_number(kind, name);
            let Some(number) = number.filter(|&it| in_service.get(it) > Milli::ZERO) else {
                return Some(format!("the agent has no {kind} {}", quote(name)));
            };
            let (held, all) = (self.devices[kind].get(number), in_service.get(number));
            if all < Milli::ONE && share != all {
                return Some(format!(
                    "{name} is a MIG slice, which counts as {all} and not {share}"
                ));
            }
            if held == all {
                return Some(format!("{kind} {name} is not free"));
            }
            if held.0 + share.0 > all.0 {
                return Some(format!(
                    "it needs {share} of {kind} {name}, and {held} of that is in use"
                ));
            }
        }
        None
    }
}
