//! Tells a task which GPUs are its own, in the numbers that CUDA will use in it.
//!
//! CUDA and NVML list only the GPUs that a process can open, and number those from 0.

use bus_schema::internal::Launch;
use tender_launcher::LaunchSpec;

use crate::Config;

/// The GPUs that its cgroup lets it open. NCCL expects to reach those of its neighbours.
pub(super) fn reachable(launch: &Launch) -> Vec<&String> {
    let of_neighbours = launch.neighbours.iter().flat_map(|group| &group.gpus);
    launch.allocation.gpus.iter().chain(of_neighbours).collect()
}

/// Without a device filter, the task can open all of the machine's GPUs, offered or not.
pub(super) fn announce(spec: &mut LaunchSpec, own: &[String], config: &Config, is_filtered: bool) {
    let open = config
        .machine
        .gpus
        .iter()
        .filter(|gpu| spec.allocation.confinement.gpu_minors.contains(&gpu.minor));
    let mut open: Vec<_> =
        open.map(|gpu| (config.gpus.pci_place(&gpu.uuid), &gpu.uuid, gpu.minor)).collect();
    open.sort();
    let (mut numbers, mut uuids) = (Vec::new(), Vec::new());
    for (among_open, (among_all, uuid, minor)) in (0..).zip(open) {
        if own.contains(uuid) {
            numbers.push(among_all.filter(|_| !is_filtered).unwrap_or(among_open).to_string());
            uuids.push(uuid.as_str());
            spec.allocation.gpus.push(minor);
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
