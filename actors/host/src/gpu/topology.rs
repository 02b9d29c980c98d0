//! How well each pair of GPUs is connected.

use std::collections::BTreeSet;

use nvml_wrapper::Device;
use nvml_wrapper::enum_wrappers::device::TopologyLevel;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::PciInfo;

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

type PciAddress = (u32, u32, u32);

#[derive(Default)]
struct Links {
    own: Option<PciAddress>,
    remotes: BTreeSet<PciAddress>,
}

pub(super) fn matrix(devices: &[(u32, Device)], problems: &mut Vec<String>) -> Vec<Vec<Closeness>> {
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
    let address = |pci: PciInfo| (pci.domain, pci.bus, pci.device);
    let mut links = Links { own: Some(address(device.pci_info()?)), ..Links::default() };
    for link in (0..MAX_NVLINKS).map(|number| device.link_wrapper_for(number)) {
        match link.is_active() {
            Ok(true) => drop(links.remotes.insert(address(link.remote_pci_info()?))),
            Ok(false) | Err(NvmlError::NotSupported | NvmlError::InvalidArg) => {}
            Err(error) => return Err(error),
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
        Ok(TopologyLevel::System) | Err(NvmlError::NotSupported) => Closeness::System,
        Err(error) => return Err(error),
    })
}
