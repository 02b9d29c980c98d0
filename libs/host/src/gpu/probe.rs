//! Asks NVML how one GPU is. Any call here can hang.

use std::collections::{BTreeMap, BTreeSet};
use std::thread;
use std::time::{Duration, Instant};

use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError};
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, EventSet, Nvml};

use super::{Gpu, NvmlHandle, Process, Recovery, Slice, Tasks, is_lacking, readiness, uvm};

/// What NVML reports when it cannot tell which Xid it was.
const UNKNOWN_XID: u64 = 999;
/// Of its power limit.
const SPINNING_BELOW_PERCENT: u64 = 40;

/// In MiB.
pub type MemoryByLaunch = BTreeMap<String, u64>;

/// `None` is what this GPU or its driver did not tell.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reading {
    pub utilisation: Option<u8>,
    /// A kernel runs that moves no data and takes little power, as one does that waits for other ranks.
    pub is_spinning: bool,
    pub mem_used_mib: Option<u64>,
    pub memory_by_launch: MemoryByLaunch,
    /// Since the GPU was last reset.
    pub uncorrectable_errors: Option<u64>,
    /// Those that compute and draw nothing, with the clients of an MPS server.
    pub processes: Option<Vec<Process>>,
    pub recovery: Option<Recovery>,
    /// Why CUDA cannot start on it although it works, and what to do.
    pub obstacle: Option<String>,
    /// Queries that failed in a way that does not condemn the GPU.
    pub gaps: Vec<String>,
}

pub struct Probe {
    nvml: &'static Nvml,
    gpu: Gpu,
    tasks: Tasks,
    events: Option<EventSet<'static>>,
}

impl Probe {
    pub fn new(handle: NvmlHandle, gpu: Gpu, tasks: Tasks) -> Self {
        Self { nvml: handle.nvml, gpu, tasks, events: None }
    }

    /// As [`read`](Self::read), after making the device nodes that are missing.
    pub fn prepare_and_read(&mut self) -> Result<Reading, String> {
        let of_slice = self.gpu.slice.as_ref().map_or(Ok(()), Slice::provide_nodes);
        let provided = uvm::provide(self.gpu.minor).and(of_slice);
        let mut reading = self.read()?;
        reading.gaps.extend(provided.err().map(|error| format!("the agent {error}")));
        Ok(reading)
    }

    /// An error says why the GPU cannot be used.
    pub fn read(&mut self) -> Result<Reading, String> {
        let device = self.open().map_err(|error| unusable(&error))?;
        let mut gaps = Vec::new();
        // Device rules go by the minor, so with another they would open the wrong GPU.
        let minor = sift("its device minor", device.minor_number(), &mut gaps)?;
        if minor.is_some_and(|minor| minor != self.gpu.minor) {
            return Err("its device minor has changed; restart the agent".into());
        }
        if self.events.is_none() {
            self.events = sift("its Xid events", self.listen(&device), &mut gaps)?;
        }
        let slice = self.gpu.slice.as_ref().map(|slice| {
            let found = slice.open(&device, &self.gpu.uuid).map_err(|error| unusable(&error))?;
            found.ok_or_else(|| {
                "this MIG slice is gone; restart the agent to find the present ones".to_owned()
            })
        });
        let slice = slice.transpose()?;
        let own = slice.as_ref().unwrap_or(&device);
        // NVML has none for a slice.
        let rates =
            if slice.is_some() { Err(NvmlError::NotSupported) } else { device.utilization_rates() };
        let rates = sift("its utilisation", rates, &mut gaps)?;
        let memory = sift("its memory in use", own.memory_info(), &mut gaps)?;
        let errors = device.total_ecc_errors(MemoryError::Uncorrected, EccCounter::Volatile);
        let errors = sift("its ECC errors", errors, &mut gaps)?;
        let is_spinning = rates.as_ref().is_some_and(|rates| rates.gpu >= 99 && rates.memory == 0)
            && {
                let used = sift("its power", device.power_usage(), &mut gaps)?;
                let limit = sift("its power limit", device.enforced_power_limit(), &mut gaps)?;
                let is_low = |(used, limit)| {
                    u64::from(used) * 100 < u64::from(limit) * SPINNING_BELOW_PERCENT
                };
                used.zip(limit).is_some_and(is_low)
            };
        let (processes, memory_by_launch) = self.processes(own, &mut gaps)?.unzip();
        Ok(Reading {
            utilisation: rates.map(|rates| rates.gpu.min(100) as u8),
            is_spinning,
            memory_by_launch: memory_by_launch.unwrap_or_default(),
            mem_used_mib: memory.map(|memory| memory.used >> 20),
            uncorrectable_errors: errors,
            processes,
            recovery: sift("its recovery action", readiness::recovery(&device), &mut gaps)?,
            obstacle: self.obstacle(&device, &mut gaps)?,
            gaps,
        })
    }

    /// Also returns the memory of each launch's processes, in MiB.
    fn processes(
        &self,
        device: &Device,
        gaps: &mut Vec<String>,
    ) -> Result<Option<(Vec<Process>, MemoryByLaunch)>, String> {
        let Some(mut all) = sift("its processes", device.running_compute_processes(), gaps)? else {
            return Ok(None);
        };
        let mut drawing = None;
        if !all.is_empty() {
            let clients = sift("its MPS clients", device.mps_running_compute_processes(), gaps)?;
            all.extend(clients.unwrap_or_default());
            drawing = sift("its graphics processes", device.running_graphics_processes(), gaps)?;
        }
        let (mut processes, mut memory, mut seen) = (Vec::new(), BTreeMap::new(), BTreeSet::new());
        for listed in all.iter().filter(|it| seen.insert(it.pid)) {
            let (process, launch) = self.tasks.identify(listed.pid);
            if let (Some(launch), UsedGpuMemory::Used(bytes)) = (launch, &listed.used_gpu_memory) {
                *memory.entry(launch).or_default() += bytes >> 20;
            }
            // A desktop's remote-display daemon computes too, and is there for good.
            if !drawing.iter().flatten().any(|it| it.pid == process.pid) {
                processes.push(process);
            }
        }
        Ok(Some((processes, memory)))
    }

    fn obstacle(&self, device: &Device, gaps: &mut Vec<String>) -> Result<Option<String>, String> {
        let uuid = self.gpu.whole_uuid();
        let obstacles = [
            match &self.gpu.slice {
                Some(slice) => slice.obstacle(),
                None => sift("its MIG mode", readiness::mig(device, uuid), gaps)?.flatten(),
            },
            sift("its compute mode", readiness::compute_mode(device, uuid), gaps)?.flatten(),
            sift("its fabric's state", readiness::fabric(device), gaps)?.flatten(),
            uvm::obstacle(self.gpu.minor),
        ];
        Ok(obstacles.into_iter().flatten().reduce(|first, next| format!("{first}. Also, {next}")))
    }

    /// Returns the next Xid as soon as it comes, or `None` at the deadline.
    pub fn next_xid(&mut self, deadline: Instant) -> Option<u64> {
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            let millis = u32::try_from(left.as_millis() + 1).unwrap_or(u32::MAX);
            match self.events.as_ref().map(|events| events.wait(millis).map(|it| it.event_data)) {
                Some(Ok(Some(XidError::Value(xid)))) => return Some(xid),
                Some(Ok(Some(XidError::Unknown))) => return Some(UNKNOWN_XID),
                // A signal also ends the wait, and some drivers do not wait at all.
                Some(Ok(None) | Err(NvmlError::Timeout)) => {
                    thread::sleep(Duration::from_millis(10))
                }
                // The next reading listens afresh, and reports what stands in the way.
                Some(Err(_)) => {
                    self.events = None;
                    thread::sleep(Duration::from_millis(10));
                    return None;
                }
                None => thread::sleep(left),
            }
        }
        None
    }

    /// By index first, because a search by UUID touches the other GPUs, and one of them may hang.
    fn open(&self) -> Result<Device<'static>, NvmlError> {
        match self.nvml.device_by_index(self.gpu.index) {
            Ok(device) if device.uuid()? == self.gpu.whole_uuid() => Ok(device),
            Ok(_) | Err(NvmlError::InvalidArg) => self.nvml.device_by_uuid(self.gpu.whole_uuid()),
            Err(error) => Err(error),
        }
    }

    fn listen(&self, device: &Device<'static>) -> Result<EventSet<'static>, NvmlError> {
        let set = self.nvml.create_event_set()?;
        device.register_events(EventTypes::CRITICAL_XID_ERROR, set).map_err(|it| it.error)
    }
}

/// Many working GPUs cannot answer one query or another, so only a few errors condemn one.
fn sift<T>(
    what: &str,
    answer: Result<T, NvmlError>,
    gaps: &mut Vec<String>,
) -> Result<Option<T>, String> {
    use NvmlError::{DriverNotLoaded, GpuLost, InsufficientSize, ResetRequired};
    match answer {
        Ok(value) => return Ok(Some(value)),
        Err(error @ (GpuLost | ResetRequired | DriverNotLoaded)) => return Err(unusable(&error)),
        // A list grew between being counted and being read.
        Err(InsufficientSize(_)) => {}
        Err(error) if is_lacking(&error) => {}
        Err(error) => gaps.push(format!("NVML could not read {what}: {error}")),
    }
    Ok(None)
}

fn unusable(error: &NvmlError) -> String {
    match error {
        NvmlError::GpuLost | NvmlError::NotFound => {
            "it has vanished from the bus; look for NVRM in `dmesg`, and restart the machine".into()
        }
        NvmlError::ResetRequired => {
            "the driver says that it needs a reset; reset it, or restart the machine".into()
        }
        other => format!("NVML cannot open it: {other}; see if `nvidia-smi` can"),
    }
}
