//! The slices that an operator has made of a GPU, and the device nodes that open each.
#![allow(unsafe_code)]

use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use nvml_wrapper::Device;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use serde::{Deserialize, Serialize};

use super::{Gpu, is_lacking, nodes};
use crate::HostError;
use crate::error::During;

const ENABLED: u32 = 1;
/// A line for each capability that there could be, with the minor of its node.
const MINORS: &str = "/proc/driver/nvidia-caps/mig-minors";
const FOLDER: &str = "/dev/nvidia-caps";
const DRIVER: &str = "nvidia-caps";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slice {
    pub parent_uuid: String,
    /// Among its GPU's MIG devices.
    pub index: u32,
    /// Such as `1g.10gb`.
    pub profile: String,
    /// Its part of the GPU's computing units.
    pub thousandths: u64,
    /// The minors of the capabilities for its GPU instance and its compute instance.
    pub capabilities: [u32; 2],
}

impl Slice {
    /// What a process must open beside the GPU's own node.
    pub fn nodes(&self) -> [PathBuf; 2] {
        self.capabilities.map(|minor| format!("{FOLDER}/nvidia-cap{minor}").into())
    }

    /// Of those nodes, if the driver is loaded.
    pub(crate) fn major() -> Result<Option<u32>, HostError> {
        nodes::major_of(DRIVER)
    }

    /// CUDA makes missing nodes through a setuid helper, which a confined task cannot run.
    pub(super) fn provide_nodes(&self) -> Result<(), HostError> {
        let action = "make a MIG slice's device node";
        let all = self.nodes().into_iter().zip(self.capabilities);
        for (path, minor) in all.filter(|(path, _)| !path.exists()) {
            let major = Self::major()?;
            let major =
                major.ok_or_else(|| HostError::new(action, "the driver has no nvidia-caps"))?;
            fs::DirBuilder::new()
                .recursive(true)
                .mode(0o755)
                .create(FOLDER)
                .during_at(action, FOLDER)?;
            nodes::make(&path, major, minor, 0o444)?;
        }
        Ok(())
    }

    pub(super) fn obstacle(&self) -> Option<String> {
        let missing = self.nodes().into_iter().find(|path| !path.exists())?;
        Some(format!("{} is missing; run `nvidia-smi` as root, which makes it", missing.display()))
    }

    /// `None` if the operator has removed it, or has put another in its place.
    pub(super) fn open<'a>(
        &self,
        parent: &Device<'a>,
        uuid: &str,
    ) -> Result<Option<Device<'a>>, NvmlError> {
        let Some(device) = device_at(parent, self.index)? else { return Ok(None) };
        let is_same = device.uuid()? == uuid && profile_in(&device.name()?) == Some(&self.profile);
        Ok(is_same.then_some(device))
    }
}

pub(super) fn is_enabled(device: &Device) -> Result<bool, NvmlError> {
    Ok(device.mig_mode()?.current == ENABLED)
}

fn device_at<'a>(parent: &Device<'a>, index: u32) -> Result<Option<Device<'a>>, NvmlError> {
    match parent.mig_device_by_index(index) {
        Err(NvmlError::NotFound | NvmlError::NotSupported) => Ok(None),
        other => other.map(Some),
    }
}

/// A slice is named as in `NVIDIA A100-SXM4-40GB MIG 1g.5gb`.
fn profile_in(name: &str) -> Option<&str> {
    Some(name.rsplit_once("MIG ")?.1.trim())
}

/// The units that it computes with, and those of its GPU instance: 1 and 3 in `1c.3g.20gb`.
fn units_of(profile: &str) -> Option<(u64, u64)> {
    let count = |unit: char| -> Option<u64> {
        profile.split('.').find_map(|part| part.strip_suffix(unit)?.parse().ok())
    };
    let of_instance = count('g').filter(|&units| units > 0)?;
    Some((count('c').unwrap_or(of_instance).clamp(1, of_instance), of_instance))
}

/// None if it is not in MIG mode.
pub(super) fn slices_of(device: &Device, whole: &Gpu) -> Result<Vec<Gpu>, String> {
    let failed = |error: NvmlError| format!("NVML could not read them: {error}");
    match is_enabled(device) {
        Ok(true) => {}
        Err(error) if !is_lacking(&error) => return Err(failed(error)),
        _ => return Ok(Vec::new()),
    }
    let (most, mut slices) = (device.mig_device_count().map_err(failed)?, Vec::new());
    for index in 0..most.min(super::MAX_GPUS) {
        let Some(slice) = device_at(device, index).map_err(failed)? else { continue };
        let name = slice.name().map_err(failed)?;
        let profile = profile_in(&name).and_then(|it| Some((it, units_of(it)?)));
        let (profile, (units, of_instance)) =
            profile.ok_or_else(|| format!("the name {name:?} has no profile"))?;
        let (gpu_instance, compute_instance) = instances_of(&slice).map_err(failed)?;
        let capabilities = capabilities(whole.minor, gpu_instance, compute_instance);
        // The compute instances of one GPU instance share its memory.
        let mem_mib = (slice.memory_info().map_err(failed)?.total >> 20) * units / of_instance;
        slices.push(Gpu {
            uuid: slice.uuid().map_err(failed)?,
            mem_mib: Some(mem_mib),
            slice: Some(Slice {
                parent_uuid: whole.uuid.clone(),
                index,
                profile: profile.into(),
                thousandths: (units.saturating_mul(1000) / u64::from(most)).clamp(1, 1000),
                capabilities: capabilities.map_err(|error| format!("Tender {error}"))?,
            }),
            ..whole.clone()
        });
    }
    Ok(slices)
}

/// nvml-wrapper has no safe form of these queries.
fn instances_of(slice: &Device) -> Result<(u32, u32), NvmlError> {
    let library = slice.nvml().lib();
    let of_gpu = nvml_sym(library.nvmlDeviceGetGpuInstanceId.as_ref())?;
    let of_compute = nvml_sym(library.nvmlDeviceGetComputeInstanceId.as_ref())?;
    let mut ids = (0, 0);
    // SAFETY: the handle is of this library, and each call writes one integer.
    unsafe {
        nvml_try(of_gpu(slice.handle(), &mut ids.0))?;
        nvml_try(of_compute(slice.handle(), &mut ids.1))?;
    }
    Ok(ids)
}

/// The driver numbers GPUs there by their minors.
fn capabilities(
    gpu_minor: u32,
    gpu_instance: u32,
    compute_instance: u32,
) -> Result<[u32; 2], HostError> {
    let action = "look up a MIG slice's device nodes";
    let table = fs::read_to_string(MINORS).during_at(action, MINORS)?;
    let find = |name: String| {
        let minor = table.lines().find_map(|line| line.strip_prefix(&name)?.trim().parse().ok());
        minor.ok_or_else(|| {
            HostError::new(action, "it is not listed").at(Path::new(MINORS)).with_value(name)
        })
    };
    let instance = format!("gpu{gpu_minor}/gi{gpu_instance}");
    Ok([
        find(format!("{instance}/access"))?,
        find(format!("{instance}/ci{compute_instance}/access"))?,
    ])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_tells_the_profile_and_its_units() {
        let units = |name| profile_in(name).and_then(units_of);
        assert_eq!(units("NVIDIA A100-SXM4-40GB MIG 3g.20gb"), Some((3, 3)));
        assert_eq!(units("NVIDIA H100 80GB HBM3 MIG 1g.10gb+me"), Some((1, 1)));
        assert_eq!(units("NVIDIA A100-SXM4-40GB MIG 1c.3g.20gb"), Some((1, 3)));
        assert_eq!(units("NVIDIA A100-SXM4-40GB"), None);
        assert_eq!(units("MIG 0g.5gb"), None);
    }
}
