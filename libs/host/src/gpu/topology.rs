//! How well each pair of GPUs is connected.

use std::collections::BTreeSet;
use std::time::Duration;

use nvml_wrapper::enum_wrappers::device::TopologyLevel;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

use super::{Gpu, PciAddress, is_lacking, patience};

const MAX_NVLINKS: u32 = 36;

/// Greater is closer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Closeness {
    System,
    NumaNode,
    PcieSwitch,
    /// Directly or through an NVSwitch.
    NvLink,
}

#[derive(Default)]
struct Links {
    own: Option<PciAddress>,
    remotes: BTreeSet<PciAddress>,
}

/// By position in `gpus`. Only those whose indexes are in `answering` are asked; the rest are far away.
pub(super) fn among(
    nvml: &'static Nvml,
    gpus: &[Gpu],
    answering: Vec<u32>,
    patience: Duration,
    problems: &mut Vec<String>,
) -> Vec<Vec<Closeness>> {
    let ask = move || {
        let open = |&index: &u32| nvml.device_by_index(index).map(|device| (index, device));
        let devices: Result<Vec<_>, _> = answering.iter().map(open).collect();
        let mut problems = Vec::new();
        let matrix = matrix(&devices.map_err(|error| error.to_string())?, &mut problems);
        Ok((answering, matrix, problems))
    };
    let (asked, matrix, more) = patience::one(patience, ask).flatten().unwrap_or_else(|cause| {
        (Vec::new(), Vec::new(), vec![format!("how the GPUs are connected is unknown: {cause}")])
    });
    problems.extend(more);
    let place = |gpu: &Gpu| asked.iter().position(|&index| index == gpu.index);
    let between = |a: &Gpu, b: &Gpu| match (place(a), place(b)) {
        (Some(a), Some(b)) => matrix[a][b],
        _ if a == b => Closeness::NvLink,
        _ => Closeness::System,
    };
    gpus.iter().map(|a| gpus.iter().map(|b| between(a, b)).collect()).collect()
}

fn matrix(devices: &[(u32, Device)], problems: &mut Vec<String>) -> Vec<Vec<Closeness>> {
    let mut links = Vec::new();
    for (index, device) in devices {
        links.push(links_of(device).unwrap_or_else(|error| {
            problems.push(format!("GPU {index} is usable, but its NVLinks are unknown: {error}"));
            Links::default()
        }));
    }
    let mut matrix = vec![vec![Closeness::NvLink; devices.len()]; devices.len()];
    for (a, (index, device)) in devices.iter().enumerate() {
        let mut failure = None;
        for (b, (_, other)) in devices.iter().enumerate().take(a) {
            if !nvlinked(&links[a], &links[b], &links) {
                let closeness = over_pcie(device, other).unwrap_or_else(|error| {
                    failure = Some(error);
                    Closeness::System
                });
                (matrix[a][b], matrix[b][a]) = (closeness, closeness);
            }
        }
        problems.extend(failure.map(|error| {
            format!("GPU {index} is usable, but its PCIe neighbours are unknown: {error}")
        }));
    }
    matrix
}

fn links_of(device: &Device) -> Result<Links, NvmlError> {
    // A link that does not exist, or does not tell where it leads, says nothing of the others.
    fn if_told<T>(answer: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
        match answer {
            Err(error) if is_lacking(&error) || matches!(error, NvmlError::InvalidArg) => Ok(None),
            other => other.map(Some),
        }
    }
    let own = if_told(device.pci_info())?.map(PciAddress::from);
    let mut links = Links { own, ..Links::default() };
    for link in (0..MAX_NVLINKS).map(|number| device.link_wrapper_for(number)) {
        if if_told(link.is_active())? == Some(true) {
            links.remotes.extend(if_told(link.remote_pci_info())?.map(PciAddress::from));
        }
    }
    Ok(links)
}

/// NVML does not say what is at a link's far end, so whatever is not a GPU counts as a switch.
fn nvlinked(a: &Links, b: &Links, all: &[Links]) -> bool {
    let is_gpu = |address: &PciAddress| all.iter().any(|gpu| gpu.own == Some(*address));
    b.own.is_some_and(|own| a.remotes.contains(&own))
        || a.remotes.intersection(&b.remotes).any(|shared| !is_gpu(shared))
}

fn over_pcie(a: &Device, b: &Device) -> Result<Closeness, NvmlError> {
    // The query consumes its argument, so it gets a handle of its own.
    let b = b.nvml().device_by_index(b.index()?)?;
    Ok(match a.topology_common_ancestor(b) {
        Ok(TopologyLevel::Internal | TopologyLevel::Single | TopologyLevel::Multiple) => {
            Closeness::PcieSwitch
        }
        Ok(TopologyLevel::HostBridge | TopologyLevel::Node) => Closeness::NumaNode,
        Ok(TopologyLevel::System) => Closeness::System,
        Err(error) if is_lacking(&error) => Closeness::System,
        Err(error) => return Err(error),
    })
}
