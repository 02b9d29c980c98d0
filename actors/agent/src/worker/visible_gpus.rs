//! Tells a task which GPUs are its own, in the numbers that CUDA will use in it.
//!
//! CUDA and NVML list only the GPUs that a process can open, and number those from 0.

use bus_schema::internal::{Gpu, Launch, Machine};
use tender_launcher::LaunchSpec;

use crate::Config;

/// The GPUs that its cgroup lets it open. NCCL expects to reach those of its neighbours, but cannot
/// reach from one MIG slice to another.
pub(super) fn reachable<'a>(launch: &Launch, machine: &'a Machine) -> Vec<&'a Gpu> {
    let is_own = |gpu: &Gpu| launch.allocation.gpus.contains(&gpu.uuid);
    let has_slice = machine.gpus.iter().any(|gpu| gpu.slice.is_some() && is_own(gpu));
    let group = launch.neighbours.as_ref().filter(|_| !has_slice);
    let is_beside =
        |gpu: &Gpu| gpu.slice.is_none() && group.is_some_and(|it| it.gpus.contains(&gpu.uuid));
    machine.gpus.iter().filter(|gpu| is_own(gpu) || is_beside(gpu)).collect()
}

/// Without a device filter, the task can open all of the machine's GPUs, offered or not.
pub(super) fn announce(spec: &mut LaunchSpec, own: &[String], config: &Config, is_filtered: bool) {
    let open = config
        .machine
        .gpus
        .iter()
        .filter(|gpu| spec.allocation.confinement.gpu_minors.contains(&gpu.minor));
    let mut open: Vec<_> =
        open.map(|gpu| (config.gpus.find(&gpu.uuid).map(|it| it.pci_place), gpu)).collect();
    open.sort_by_key(|&(place, gpu)| (place, &gpu.uuid));
    let (mut numbers, mut uuids) = (Vec::new(), Vec::new());
    for (among_open, (among_all, Gpu { uuid, minor, slice, .. })) in (0..).zip(open) {
        if own.contains(uuid) {
            let number = among_all.filter(|_| !is_filtered).unwrap_or(among_open);
            // CUDA has no number for a slice.
            numbers.push(if slice.is_some() { uuid.clone() } else { number.to_string() });
            uuids.push(uuid.as_str());
            spec.allocation.gpus.push(*minor);
        }
    }
    spec.allocation.is_filtered = is_filtered;
    for (name, value) in [
        ("CUDA_VISIBLE_DEVICES", numbers.join(",")),
        // By default CUDA puts the fastest GPU first.
        ("CUDA_DEVICE_ORDER", "PCI_BUS_ID".into()),
        ("TENDER_GPU_UUIDS", uuids.join(",")),
    ] {
        spec.process.env.insert(name.into(), value);
    }
}
