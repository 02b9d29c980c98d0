//! CPU, memory and process limits.
//!
//! Only cgroups-rs's direct setters are used: its builder hides the kernel's refusals, and its
//! getters turn a failed read into a default.

use std::error::Error as _;
use std::fmt::Display;
use std::io;
use std::path::Path;

use cgroups_rs::fs::MaxValue;
use cgroups_rs::fs::cpu::CpuController;
use cgroups_rs::fs::error::Error as SetterError;
use cgroups_rs::fs::memory::MemController;
use cgroups_rs::fs::pid::PidController;

use super::dirs::Dirs;
use super::{Limits, file};
use crate::HostError;
use crate::machine::TaskBudget;

const CPU_PERIOD_MICROS: u64 = 100_000;
/// The kernel takes no quota under a millisecond in each period.
const MIN_CPU_MILLIS: u64 = 10;
/// These two are beyond any machine, and within what the kernel stores exactly.
const MAX_CPU_MILLIS: u64 = 1 << 30;
const MAX_MEM_MIB: u64 = 1 << 40;

/// The most that one task is given, whatever it asks for.
#[derive(Clone, Copy)]
pub(super) struct Ceilings {
    /// An operator may overstate an agent's CPUs, and v1 refuses a quota above the parent's.
    /// `None` means that we do not have the controller.
    pub cpu_millis: Option<u64>,
    pub pids: u64,
}

pub(super) fn apply(dirs: &Dirs, limits: Limits, ceilings: Ceilings) -> Result<(), HostError> {
    if let Some(ceiling) = ceilings.cpu_millis {
        let millis = limits.cpu_millis.min(ceiling).clamp(MIN_CPU_MILLIS, MAX_CPU_MILLIS);
        limit_cpu(dirs, millis)?;
    }
    limit_memory(dirs, limits.mem_mib)?;
    limit_swap(dirs, limits.mem_mib)?;
    limit_pids(dirs, limits.max_pids.min(ceilings.pids))
}

/// Bounds the cgroup that holds all tasks, whatever their own limits add up to.
pub(super) fn apply_to_root(dirs: &Dirs, budget: TaskBudget) -> Result<(), HostError> {
    limit_memory(dirs, budget.mem_mib)?;
    limit_pids(dirs, budget.pids)
}

pub(super) fn swap_file(dirs: &Dirs) -> &'static str {
    if dirs.v2 { "memory.swap.max" } else { "memory.memsw.limit_in_bytes" }
}

fn limit_cpu(dirs: &Dirs, millis: u64) -> Result<(), HostError> {
    let (dir, quota) = (&dirs.cpu, millis * CPU_PERIOD_MICROS / 1000);
    let cpu = CpuController::new(dir.clone(), dir.clone(), dirs.v2);
    // One CPU gets the kernel's default weight.
    let (weight_file, weight, quota_file, quota_text) = if dirs.v2 {
        let quota = format!("{quota} {CPU_PERIOD_MICROS}");
        ("cpu.weight", (millis / 10).clamp(1, 10_000), "cpu.max", quota)
    } else {
        let shares = (millis * 1024 / 1000).clamp(2, 262_144);
        ("cpu.shares", shares, "cpu.cfs_quota_us", quota.to_string())
    };
    let action = "set the cgroup's CPU weight";
    confirm(action, &dir.join(weight_file), weight, cpu.set_shares(weight))?;
    // Each write of either makes the kernel check every CPU cgroup, and the period is the default.
    let action = "read the cgroup's CPU period";
    let has_period = !dirs.v2
        && file::number(action, &dir.join("cpu.cfs_period_us"))? == Some(CPU_PERIOD_MICROS);
    let period = (!has_period).then_some(CPU_PERIOD_MICROS);
    let written = cpu.set_cfs_quota_and_period(Some(quota as i64), period);
    confirm("set the cgroup's CPU quota", &dir.join(quota_file), quota_text, written)
}

/// The quota that a task was given, if it got so far.
pub(super) fn cpu_millis(task: &Dirs) -> Result<Option<u64>, HostError> {
    let path = task.cpu.join(if task.v2 { "cpu.max" } else { "cpu.cfs_quota_us" });
    let text = crate::error::if_present(file::read("read the cgroup's CPU quota", &path))?;
    let quota = text.and_then(|text| text.split(' ').next()?.parse::<u64>().ok());
    Ok(quota.map(|micros| micros.saturating_mul(1000) / CPU_PERIOD_MICROS))
}

fn in_bytes(mem_mib: u64) -> i64 {
    (mem_mib.min(MAX_MEM_MIB) << 20) as i64
}

fn limit_memory(dirs: &Dirs, mem_mib: u64) -> Result<(), HostError> {
    let (dir, bytes) = (&dirs.memory, in_bytes(mem_mib));
    let memory = MemController::new(dir.clone(), dir.clone(), dirs.v2);
    let limit = dir.join(if dirs.v2 { "memory.max" } else { "memory.limit_in_bytes" });
    confirm("set the cgroup's memory limit", &limit, bytes, memory.set_limit(bytes))
}

fn limit_swap(dirs: &Dirs, mem_mib: u64) -> Result<(), HostError> {
    let dir = &dirs.memory;
    let memory = MemController::new(dir.clone(), dir.clone(), dirs.v2);
    let (action, swap) = ("set the cgroup's swap limit", dir.join(swap_file(dirs)));
    if swap.exists() {
        // v2 limits swap alone; v1 limits the sum, and only once memory is limited.
        let bytes = if dirs.v2 { 0 } else { in_bytes(mem_mib) };
        confirm(action, &swap, bytes, memory.set_memswap_limit(bytes))
    } else if dirs.v2 {
        // The root reports this as a caveat if the machine has swap.
        Ok(())
    } else {
        confirm(action, &dir.join("memory.swappiness"), 0, memory.set_swappiness(0))
    }
}

fn limit_pids(dirs: &Dirs, max: u64) -> Result<(), HostError> {
    let pids = PidController::new(dirs.pids.clone(), dirs.pids.clone(), dirs.v2);
    let written = pids.set_pid_max(MaxValue::Value(max as i64));
    confirm("set the cgroup's process limit", &dirs.pids.join("pids.max"), max, written)
}

/// Checks both that the write succeeded and that the kernel now shows the value.
fn confirm(
    action: &str,
    path: &Path,
    value: impl Display,
    written: Result<(), SetterError>,
) -> Result<(), HostError> {
    let error = match written {
        Ok(()) => match file::read(action, path)? {
            shown if shown == value.to_string() => return Ok(()),
            shown => HostError::new(action, format!("the kernel shows {shown} instead")),
        },
        Err(error) => match errno_of(&error) {
            Some(errno) => HostError::os(action, io::Error::from_raw_os_error(errno)),
            None => HostError::new(action, error),
        },
    };
    Err(error.at(path).with_value(value))
}

fn errno_of(error: &SetterError) -> Option<i32> {
    error.source()?.downcast_ref::<io::Error>()?.raw_os_error()
}
