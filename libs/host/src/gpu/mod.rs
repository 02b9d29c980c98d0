//! Finds NVIDIA GPUs through NVML, with no flag, and reads their health.

mod claim;
mod mig;
pub mod nodes;
mod patience;
mod pci;
mod probe;
mod processes;
mod readiness;
mod topology;
mod uvm;

use std::path::PathBuf;
use std::time::Duration;

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;
use serde::{Deserialize, Serialize};

pub use claim::{Claimant, GpuClaim};
pub use mig::Slice;
pub use nodes::COMPANION_DEVICES;
pub use pci::PciAddress;
pub use probe::{MemoryByLaunch, Probe, Reading};
pub use processes::{Process, ProcessOwner, Tasks};
pub use readiness::{Recovery, how_to_reset};
pub use topology::Closeness;

use crate::HostError;

/// How long NVML may take over one GPU before that counts as hung.
pub const USUAL_PATIENCE: Duration = Duration::from_secs(20);
/// Without persistence mode, NVML's start wakes every GPU in turn.
const INIT_PATIENCE: Duration = Duration::from_secs(60);
/// More than a machine can have: device minors end at 255.
const MAX_GPUS: u32 = 254;
/// `NVML_AFFINITY_SCOPE_NODE`.
const NODE_SCOPE: u32 = 0;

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

impl Inventory {
    /// One reading of each GPU, or why there is none. It changes nothing on the machine.
    pub fn read_all(&self) -> Vec<Result<Reading, String>> {
        let probe = |gpu: &Gpu| Probe::new(self.handle, gpu.clone(), Tasks::default());
        let reads = self.gpus.iter().map(probe).map(|mut probe| move || probe.read());
        patience::all(USUAL_PATIENCE, reads).into_iter().map(Result::flatten).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
    pub pci: Option<PciAddress>,
    /// Its place in PCI order among all of the machine's GPUs, those that cannot be read included.
    /// That is its number in CUDA for a process that can open them all.
    #[serde(default)]
    pub pci_place: u32,
    /// Set if it is a MIG slice. All but its UUID and its memory are then its GPU's.
    #[serde(default)]
    pub slice: Option<Slice>,
    /// The NUMA nodes that it is closest to, if NVML says.
    #[serde(default)]
    pub numa_nodes: Vec<u32>,
}

impl Gpu {
    /// For a slice, its GPU's.
    pub fn whole_uuid(&self) -> &str {
        self.slice.as_ref().map_or(&self.uuid, |slice| &slice.parent_uuid)
    }
}

/// NVML, which is never shut down: that call could hang, and others may be hanging in it.
#[derive(Clone, Copy, Debug)]
pub struct NvmlHandle {
    nvml: &'static Nvml,
    driver_branch: Option<u32>,
}

impl NvmlHandle {
    fn new(nvml: Nvml) -> Self {
        let mut handle = Self { nvml: Box::leak(Box::new(nvml)), driver_branch: None };
        // `doctor` reports a version that cannot be read.
        let version = handle.driver_version().unwrap_or_default();
        handle.driver_branch = version.split('.').next().and_then(|it| it.parse().ok());
        handle
    }

    /// The 550 of version 550.54.15.
    pub fn driver_branch(&self) -> Option<u32> {
        self.driver_branch
    }

    pub fn driver_version(&self) -> Result<String, HostError> {
        let version = self.nvml.sys_driver_version();
        version.map_err(|error| HostError::new("read the NVIDIA driver's version", error))
    }
}

pub fn discover() -> Discovery {
    discover_among(&[], USUAL_PATIENCE)
}

/// Can take seconds. A GPU that fails or hangs is left out, unless `known` says what it is.
pub fn discover_among(known: &[Gpu], patience: Duration) -> Discovery {
    let start = || Nvml::init().map(|nvml| (nvml.device_count(), NvmlHandle::new(nvml)));
    match patience::one(INIT_PATIENCE, start) {
        Ok(Ok((Ok(0), _))) => unusable("NVML works but sees no GPU".into()),
        Ok(Ok((Ok(count), handle))) => survey(handle, count.min(MAX_GPUS), known, patience),
        Ok(Ok((Err(error), _))) => unusable(format!("NVML could not count the GPUs: {error}")),
        Ok(Err(error)) => match nodes::present() {
            Ok(nodes) => explain(&error, &nodes),
            Err(listing) => Discovery::Unusable {
                cause: format!("NVML did not start ({error}), and Tender {listing}"),
                remedy: "let the agent read /dev".into(),
            },
        },
        Err(silence) => unusable(silence),
    }
}

fn survey(handle: NvmlHandle, count: u32, known: &[Gpu], patience: Duration) -> Discovery {
    let nvml = handle.nvml;
    let answers = patience::all(patience, (0..count).map(|index| move || describe(nvml, index)));
    let (mut gpus, mut failed, mut problems) = (Vec::<Gpu>::new(), Vec::new(), Vec::new());
    let clash = |a: &Gpu, b: &Gpu| a.index != b.index && (a.uuid == b.uuid || a.minor == b.minor);
    for (index, answer) in (0..).zip(answers) {
        match answer.flatten() {
            Ok((parts, _)) if parts.iter().any(|it| gpus.iter().any(|other| clash(other, it))) => {
                problems.push(format!("GPU {index} is left out: another has its UUID or minor"));
            }
            Ok((parts, tolerated)) => {
                gpus.extend(parts);
                problems.extend(tolerated);
            }
            Err(problem) => failed.push((index, problem)),
        }
    }
    let mut answering: Vec<u32> = gpus.iter().map(|gpu| gpu.index).collect();
    answering.dedup();
    for (index, problem) in failed {
        let fits = |gpu: &&Gpu| gpu.index == index && !gpus.iter().any(|other| clash(other, gpu));
        let parts: Vec<_> = known.iter().filter(fits).cloned().collect();
        problems.extend(parts.is_empty().then(|| format!("GPU {index} is left out: {problem}")));
        gpus.extend(parts);
    }
    gpus.sort_by_key(|gpu| gpu.index);
    pci::assign_places(&mut gpus);
    if gpus.is_empty() {
        return unusable(problems.join("; "));
    }
    let closeness = topology::among(nvml, &gpus, answering, patience, &mut problems);
    Discovery::Found(Inventory { handle, gpus, closeness, problems })
}

/// The GPU or else its MIG slices, and what could not be learnt of it.
fn describe(nvml: &Nvml, index: u32) -> Result<(Vec<Gpu>, Vec<String>), String> {
    let mut problems = Vec::new();
    let failed = |what, error: NvmlError| format!("NVML could not {what}: {error}");
    let device = nvml.device_by_index(index).map_err(|error| failed("open it", error))?;
    let uuid = device.uuid().map_err(|error| failed("read its UUID", error))?;
    let minor = device.minor_number().map_err(|error| failed("read its device minor", error))?;
    let mut tolerate = |what, error| {
        if !is_lacking(&error) {
            problems.push(format!("GPU {index} is usable, but {}", failed(what, error)));
        }
    };
    let model = device.name().unwrap_or_else(|error| {
        tolerate("read its model", error);
        "unknown".into()
    });
    let memory = device.memory_info().map_err(|error| tolerate("read its memory size", error));
    let mem_mib = memory.ok().map(|memory| memory.total >> 20).filter(|&mib| mib > 0);
    let pci = device.pci_info().map_err(|error| tolerate("read its PCI address", error));
    let pci = pci.ok().map(PciAddress::from);
    let nodes = device.memory_affinity(1, NODE_SCOPE);
    let nodes = nodes.map_err(|error| tolerate("read its NUMA node", error)).unwrap_or_default();
    let is_near = |node: &u32| nodes.first().is_some_and(|mask| mask >> node & 1 == 1);
    let numa_nodes = (0..std::ffi::c_ulong::BITS).filter(is_near).collect();
    let whole =
        Gpu { uuid, index, minor, model, mem_mib, pci, pci_place: index, slice: None, numa_nodes };
    let slices = mig::slices_of(&device, &whole).unwrap_or_else(|problem| {
        problems.push(format!("the MIG slices of GPU {index} are left out: {problem}"));
        Vec::new()
    });
    Ok((if slices.is_empty() { vec![whole] } else { slices }, problems))
}

/// Whether the GPU or its driver has no such query, which is no fault.
fn is_lacking(error: &NvmlError) -> bool {
    use NvmlError::{FailedToLoadSymbol, FunctionNotFound, NotSupported, VgpuEccNotSupported};
    matches!(error, NotSupported | FailedToLoadSymbol(_) | FunctionNotFound | VgpuEccNotSupported)
}

pub const CHECK_THE_DRIVER: &str =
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
