//! Where GPUs sit on the PCI bus, which is the order in which tasks number them.

use nvml_wrapper::struct_wrappers::device::PciInfo;
use serde::{Deserialize, Serialize};

use super::Gpu;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct PciAddress {
    pub domain: u32,
    pub bus: u32,
    pub device: u32,
}

impl From<PciInfo> for PciAddress {
    fn from(PciInfo { domain, bus, device, .. }: PciInfo) -> Self {
        Self { domain, bus, device }
    }
}

/// NVML usually lists GPUs in PCI order but does not promise to. So those with a known address are
/// sorted among their indexes, and any other, listed here or not, is taken to be where NVML has it.
pub(super) fn assign_places(gpus: &mut [Gpu]) {
    gpus.iter_mut().for_each(|gpu| gpu.pci_place = gpu.index);
    let mut addressed: Vec<&mut Gpu> = gpus.iter_mut().filter(|gpu| gpu.pci.is_some()).collect();
    let mut places: Vec<u32> = addressed.iter().map(|gpu| gpu.index).collect();
    places.sort_unstable();
    addressed.sort_by_key(|gpu| (gpu.pci, gpu.index));
    for (gpu, place) in addressed.into_iter().zip(places) {
        gpu.pci_place = place;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn places_follow_addresses_and_leave_room_for_gpus_that_cannot_be_read() {
        let gpu = |(index, address): (u32, Option<(u32, u32)>)| Gpu {
            uuid: String::new(),
            index,
            minor: 0,
            model: String::new(),
            mem_mib: None,
            pci: address.map(|(domain, bus)| PciAddress { domain, bus, device: 0 }),
            pci_place: 0,
            slice: None,
            numa_nodes: Vec::new(),
        };
        let mut gpus =
            [(0, Some((1, 2))), (2, None), (3, Some((0, 9))), (4, Some((0, 3)))].map(gpu);
        assign_places(&mut gpus);
        assert_eq!(gpus.map(|gpu| gpu.pci_place), [4, 2, 3, 0]);
    }
}
