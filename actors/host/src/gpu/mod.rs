//! Finds NVIDIA GPUs through NVML, with no flag.

pub(crate) mod nodes;
mod topology;

use std::path::PathBuf;

use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};

pub use topology::Closeness;

use crate::StepError;

/// More than a machine can have: device minors end at 255.
const MAX_GPUS: u32 = 254;

#[derive(Debug)]
pub enum Discovery {
    /// A CPU machine, which needs no comment.
    NoGpus,
    /// There are signs of GPUs, but they cannot be used. Say so loudly.
    Unusable {
        cause: String,
        remedy: String,
    },
    Found(Inventory),
}

#[derive(Debug)]
pub struct Inventory {
    pub handle: NvmlHandle,
    pub gpus: Vec<Gpu>,
    /// `closeness[a][b]`, by position in `gpus`. It is symmetric, with `NvLink` on its diagonal.
    pub closeness: Vec<Vec<Closeness>>,
    /// Sentences for the operator, such as which GPU is left out because a query failed.
    pub problems: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gpu {
    /// The only name that is stable across boots.
    pub uuid: String,
    /// NVML's index, as `nvidia-smi` shows it.
    pub index: u32,
    /// The N of `/dev/nvidiaN`.
    pub minor: u32,
    pub model: String,
    /// `None` on GPUs that share the machine's memory.
    pub mem_mib: Option<u64>,
}

/// Keeps NVML initialised. It can move between threads.
#[derive(Debug)]
pub struct NvmlHandle(Box<Nvml>);

impl NvmlHandle {
    pub fn driver_version(&self) -> Result<String, StepError> {
        let version = self.0.sys_driver_version();
        version.map_err(|error| StepError::new("read the NVIDIA driver's version", error))
    }
}

/// Can take seconds, and hangs if the driver does.
pub fn discover() -> Discovery {
    match Nvml::init() {
        Ok(nvml) => survey(nvml),
        Err(error) => match nodes::present() {
            Ok(nodes) => explain(&error, &nodes),
            Err(listing) => Discovery::Unusable {
                cause: format!("NVML did not start ({error}), and Tender {listing}"),
                remedy: "let the agent read /dev".into(),
            },
        },
    }
}

fn survey(nvml: Nvml) -> Discovery {
    let count = match nvml.device_count() {
        Ok(count) => count.min(MAX_GPUS),
        Err(error) => return unusable(format!("NVML could not count the GPUs: {error}")),
    };
    let (mut gpus, mut devices, mut problems) = (Vec::<Gpu>::new(), Vec::new(), Vec::new());
    for index in 0..count {
        match describe(&nvml, index, &mut problems) {
            Ok((gpu, _)) if gpus.iter().any(|g| g.uuid == gpu.uuid || g.minor == gpu.minor) => {
                problems.push(format!("GPU {index} is left out: another has its UUID or minor"));
            }
            Ok((gpu, device)) => {
                gpus.push(gpu);
                devices.push((index, device));
            }
            Err(problem) => problems.push(format!("GPU {index} is left out: {problem}")),
        }
    }
    if count == 0 {
        return unusable("NVML works but sees no GPU".into());
    }
    if gpus.is_empty() {
        return unusable(problems.join("; "));
    }
    let closeness = topology::matrix(&devices, &mut problems);
    problems.extend(missing_uvm().unwrap_or_else(|error| Some(error.to_string())));
    Discovery::Found(Inventory { handle: NvmlHandle(Box::new(nvml)), gpus, closeness, problems })
}

/// CUDA loads this module on first use through a setuid helper, which a confined task cannot run.
fn missing_uvm() -> Result<Option<String>, StepError> {
    let missing = !nodes::present()?.is_empty() && nodes::uvm_major()?.is_none();
    let problem = "CUDA will fail in tasks until the nvidia-uvm module is loaded: \
                   run `nvidia-modprobe -u -c 0` as root";
    Ok(missing.then(|| problem.into()))
}

fn describe<'nvml>(
    nvml: &'nvml Nvml,
    index: u32,
    problems: &mut Vec<String>,
) -> Result<(Gpu, Device<'nvml>), String> {
    let failed = |what, error: NvmlError| format!("NVML could not {what}: {error}");
    let device = nvml.device_by_index(index).map_err(|error| failed("open it", error))?;
    let uuid = device.uuid().map_err(|error| failed("read its UUID", error))?;
    let minor = device.minor_number().map_err(|error| failed("read its device minor", error))?;
    let mut tolerate = |what, error| {
        problems.push(format!("GPU {index} is usable, but {}", failed(what, error)));
    };
    let model = device.name().unwrap_or_else(|error| {
        tolerate("read its model", error);
        "unknown".into()
    });
    let mem_mib = match device.memory_info() {
        Ok(memory) => Some(memory.total >> 20).filter(|&mib| mib > 0),
        Err(NvmlError::NotSupported) => None,
        Err(error) => {
            tolerate("read its memory size", error);
            None
        }
    };
    Ok((Gpu { uuid, index, minor, model, mem_mib }, device))
}

pub(crate) const CHECK_THE_DRIVER: &str =
    "check that `nvidia-smi` lists the GPUs, and look for NVRM in `dmesg`";

fn unusable(cause: String) -> Discovery {
    Discovery::Unusable { cause, remedy: CHECK_THE_DRIVER.into() }
}

fn explain(error: &NvmlError, nodes: &[PathBuf]) -> Discovery {
    let remedy = match (error, nodes.first()) {
        (NvmlError::LibloadingError(_), None) => return Discovery::NoGpus,
        (NvmlError::LibloadingError(loading), Some(node)) => {
            let detail = std::error::Error::source(loading).unwrap_or(loading);
            return Discovery::Unusable {
                cause: format!("{} exists, but NVML did not load: {detail}", node.display()),
                remedy: "install the driver's libnvidia-ml.so.1 or put its folder on \
                         LD_LIBRARY_PATH; in a container, use the NVIDIA Container Toolkit"
                    .into(),
            };
        }
        (NvmlError::DriverNotLoaded, _) => "load the driver with `modprobe nvidia`",
        (NvmlError::LibRmVersionMismatch, _) => {
            "the driver was upgraded while in use: reboot, or reload the nvidia modules"
        }
        (NvmlError::NoPermission, _) => "let the agent read and write /dev/nvidia*",
        _ => CHECK_THE_DRIVER,
    };
    Discovery::Unusable { cause: format!("NVML did not start: {error}"), remedy: remedy.into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_library_matters_only_where_there_are_gpu_nodes() {
        let missing = Nvml::builder().lib_path("libnvidia-none.so".as_ref()).init().unwrap_err();
        assert!(matches!(explain(&missing, &[]), Discovery::NoGpus));
        let Discovery::Unusable { cause, remedy } = explain(&missing, &["/dev/nvidia0".into()])
        else {
            panic!("GPU nodes without NVML went unreported")
        };
        assert!(cause.contains("/dev/nvidia0") && cause.contains("libnvidia-none.so"), "{cause}");
        assert!(remedy.contains("libnvidia-ml.so.1"));
    }

    #[test]
    fn the_handle_can_move_between_threads() {
        fn movable<T: Send>() {}
        movable::<Discovery>();
    }
}
