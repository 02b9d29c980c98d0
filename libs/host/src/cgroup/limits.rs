//! CPU, memory and process limits.

use std::fmt::Display;
use std::path::Path;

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
    let (set_weight, set_quota) = ("set the cgroup's CPU weight", "set the cgroup's CPU quota");
    // One CPU gets the kernel's default weight.
    if dirs.v2 {
        set(set_weight, &dir.join("cpu.weight"), (millis / 10).clamp(1, 10_000))?;
        return set(set_quota, &dir.join("cpu.max"), format!("{quota} {CPU_PERIOD_MICROS}"));
    }
    set(set_weight, &dir.join("cpu.shares"), (millis * 1024 / 1000).clamp(2, 262_144))?;
    // Each write of either makes the kernel check every CPU cgroup, and the period is the default.
    let period = dir.join("cpu.cfs_period_us");
    if file::number("read the cgroup's CPU period", &period)? != Some(CPU_PERIOD_MICROS) {
        set("set the cgroup's CPU period", &period, CPU_PERIOD_MICROS)?;
    }
    set(set_quota, &dir.join("cpu.cfs_quota_us"), quota)
}

/// The quota that a task was given, if it got so far.
pub(super) fn cpu_millis(task: &Dirs) -> Result<Option<u64>, HostError> {
    let path = task.cpu.join(if task.v2 { "cpu.max" } else { "cpu.cfs_quota_us" });
    let text = crate::error::if_present(file::read("read the cgroup's CPU quota", &path))?;
    let quota = text.and_then(|text| text.split(' ').next()?.parse::<u64>().ok());
    Ok(quota.map(|micros| micros.saturating_mul(1000) / CPU_PERIOD_MICROS))
}

fn in_bytes(mem_mib: u64) -> u64 {
    mem_mib.min(MAX_MEM_MIB) << 20
}

fn limit_memory(dirs: &Dirs, mem_mib: u64) -> Result<(), HostError> {
    let limit = dirs.memory.join(if dirs.v2 { "memory.max" } else { "memory.limit_in_bytes" });
    set("set the cgroup's memory limit", &limit, in_bytes(mem_mib))
}

fn limit_swap(dirs: &Dirs, mem_mib: u64) -> Result<(), HostError> {
    let (action, swap) = ("set the cgroup's swap limit", dirs.memory.join(swap_file(dirs)));
    if swap.exists() {
        // v2 limits swap alone; v1 limits the sum, and only once memory is limited.
        set(action, &swap, if dirs.v2 { 0 } else { in_bytes(mem_mib) })
    } else if dirs.v2 {
        // The root reports this as a caveat if the machine has swap.
        Ok(())
    } else {
        set(action, &dirs.memory.join("memory.swappiness"), 0)
    }
}

fn limit_pids(dirs: &Dirs, max: u64) -> Result<(), HostError> {
    set("set the cgroup's process limit", &dirs.pids.join("pids.max"), max)
}

/// Checks both that the write succeeded and that the kernel now shows the value.
fn set(action: &str, path: &Path, value: impl Display) -> Result<(), HostError> {
    let value = value.to_string();
    file::write(action, path, &value)?;
    match file::read(action, path)? {
        shown if shown == value => Ok(()),
        shown => Err(HostError::new(action, format!("the kernel shows {shown} instead"))
            .at(path)
            .with_value(value)),
    }
}
