//! The states of a working GPU in which CUDA cannot start on it, and the driver's own verdict.
#![allow(unsafe_code)]

use nvml_wrapper::Device;
use nvml_wrapper::enum_wrappers::device::ComputeMode;
use nvml_wrapper::enums::device::SampleValue;
use nvml_wrapper::error::{NvmlError, nvml_sym, nvml_try};
use nvml_wrapper::structs::device::FieldId;
use nvml_wrapper::sys_exports::field_id::NVML_FI_DEV_GET_GPU_RECOVERY_ACTION;

const NO_FABRIC: u8 = 0;
const FABRIC_COMPLETED: u8 = 3;
const CHECK_FABRIC: &str = "see `systemctl status nvidia-fabricmanager`";

/// What the driver says that it takes before the GPU can be used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recovery {
    Nothing,
    Reset,
    Reboot,
    DrainPeers,
    Other(u64),
}

impl Recovery {
    /// Why the GPU is not to be used, and what to do.
    pub fn advice(self, uuid: &str) -> Option<String> {
        Some(match self {
            Self::Nothing => return None,
            Self::Reset => format!("the driver says that it needs a reset; {}", how_to_reset(uuid)),
            Self::Reboot => "the driver says that it needs a reboot; restart the machine".into(),
            Self::DrainPeers => "the driver says that its traffic with other GPUs must stop; end \
                                 the tasks that use it"
                .into(),
            Self::Other(action) => format!(
                "the driver asks for recovery action {action}; `nvidia-smi -q -i {uuid}` names it"
            ),
        })
    }
}

/// The driver refuses to reset a GPU that any process has open, and an agent has.
pub fn how_to_reset(uuid: &str) -> String {
    format!("restart the machine, or stop the agent and run `nvidia-smi --gpu-reset -i {uuid}`")
}

pub(super) fn recovery(device: &Device) -> Result<Recovery, NvmlError> {
    let mut samples = device.field_values_for(&[FieldId(NVML_FI_DEV_GET_GPU_RECOVERY_ACTION)])?;
    let action = match samples.pop().ok_or(NvmlError::NotSupported)??.value {
        Ok(SampleValue::U32(action)) => action.into(),
        Ok(SampleValue::U64(action)) => action,
        // The last is what a driver says of a field that is newer than itself.
        Ok(_) | Err(NvmlError::InvalidArg) => return Err(NvmlError::NotSupported),
        Err(error) => return Err(error),
    };
    // `nvmlDeviceGpuRecoveryAction_t`, in which 4 is a drain and a reset.
    Ok(match action {
        0 => Recovery::Nothing,
        1 | 4 => Recovery::Reset,
        2 | 7 => Recovery::Reboot,
        3 => Recovery::DrainPeers,
        other => Recovery::Other(other),
    })
}

pub(super) fn mig(device: &Device, uuid: &str) -> Result<Option<String>, NvmlError> {
    Ok(super::mig::is_enabled(device)?.then(|| {
        format!(
            "it is in MIG mode, and the agent found no slices of it when it started; stop the agent, \
             and make some or run `nvidia-smi -i {uuid} -mig 0`"
        )
    }))
}

pub(super) fn compute_mode(device: &Device, uuid: &str) -> Result<Option<String>, NvmlError> {
    Ok((device.compute_mode()? == ComputeMode::Prohibited).then(|| {
        format!(
            "its compute mode is Prohibited, so CUDA cannot start; run \
             `nvidia-smi -i {uuid} -c DEFAULT`"
        )
    }))
}

pub(super) fn fabric(device: &Device) -> Result<Option<String>, NvmlError> {
    let (state, status) = fabric_registration(device)?;
    Ok(match (state, nvml_try(status)) {
        (NO_FABRIC, _) | (FABRIC_COMPLETED, Ok(())) => None,
        (FABRIC_COMPLETED, Err(error)) => Some(format!(
            "Fabric Manager failed to set it up ({error}), so CUDA cannot start; {CHECK_FABRIC}"
        )),
        _ => Some(format!(
            "Fabric Manager has not finished with it, so CUDA cannot start; if that lasts, {CHECK_FABRIC}"
        )),
    })
}

/// The state and its status. nvml-wrapper has no safe form of this query.
fn fabric_registration(device: &Device) -> Result<(u8, u32), NvmlError> {
    let library = device.nvml().lib();
    // The first form is in more drivers, but is deprecated.
    if let Ok(query) = &library.nvmlDeviceGetGpuFabricInfo {
        // SAFETY: the handle is of this library, and the call fills a struct of plain integers.
        return unsafe {
            let mut info = std::mem::zeroed();
            nvml_try(query(device.handle(), &mut info))?;
            Ok((info.state, info.status))
        };
    }
    /// `nvmlGpuFabricInfo_v2_t`.
    #[derive(Default)]
    #[repr(C)]
    struct Info {
        version: u32,
        cluster_uuid: [u8; 16],
        status: u32,
        clique: u32,
        state: u8,
        health: u32,
    }
    let query = nvml_sym(library.nvmlDeviceGetGpuFabricInfoV.as_ref())?;
    let mut info = Info { version: size_of::<Info>() as u32 | 2 << 24, ..Info::default() };
    // SAFETY: the handle is of this library, which writes only the struct that `version` names.
    nvml_try(unsafe { query(device.handle(), (&raw mut info).cast()) })?;
    Ok((info.state, info.status))
}
