//! Keeps tasks to the CPUs that [`Cores`] gives them.
//!
//! An affinity alone would not do: MPI and OpenMP set their own, from all that the cpuset allows.

use std::path::{Path, PathBuf};

use super::cores::Cores;
use super::dirs::Dirs;
use super::{file, limits, scope};
use crate::error::if_present;
use crate::{HostError, machine};

const ACTION: &str = "give the cgroup its CPUs";

/// Tasks go by their folders.
pub(super) struct Cpusets {
    cores: Cores<PathBuf>,
    /// On v1, where a new cpuset has no memory nodes: all of them.
    memory_nodes: Option<String>,
}

impl Cpusets {
    /// Makes `root` ready to hold tasks' cpusets.
    pub fn open(root: &Dirs) -> Result<Self, HostError> {
        let missing = || HostError::new("find the cpuset controller", "it is not mounted");
        let dir = root.cpuset.as_deref().ok_or_else(missing)?;
        let mut memory_nodes = None;
        if root.v2 {
            scope::require_controller(dir, "cpuset")?;
        } else {
            file::ensure_dir("create the root cgroup for tasks", dir)?;
            let inherit = |kind: &str| {
                let all =
                    file::read(ACTION, &dir.with_file_name(format!("cpuset.effective_{kind}")))?;
                file::write(ACTION, &dir.join(format!("cpuset.{kind}")), &all).map(|()| all)
            };
            inherit("cpus")?;
            memory_nodes = Some(inherit("mems")?);
        }
        Ok(Self { cores: Cores::new(machine::cpus()?), memory_nodes })
    }

    /// `near` are NUMA nodes. Whatever comes of it, the task is to be released.
    pub fn admit(&mut self, dir: &Path, cpu_millis: u64, near: &[u32]) -> Result<(), HostError> {
        if let Some(nodes) = &self.memory_nodes {
            // The root's balancing covers it, and with its own the kernel would plan all of that anew.
            file::write(ACTION, &dir.join("cpuset.sched_load_balance"), 0)?;
            file::write(ACTION, &dir.join("cpuset.mems"), nodes)?;
        }
        match self.cores.admit(&dir.into(), cpu_millis, near) {
            Some(own) => set(dir, &own).and_then(|()| self.move_sharers()),
            None => set(dir, &self.cores.shared().1),
        }
    }

    /// For a task that an earlier launcher started. One that has no CPUs named was never pinned.
    pub fn adopt(&mut self, task: &Dirs) -> Result<(), HostError> {
        let Some(dir) = &task.cpuset else { return Ok(()) };
        let list = if_present(file::read(ACTION, &dir.join("cpuset.cpus")))?.unwrap_or_default();
        let ranges = list.split(',').filter_map(|range| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            Some(first.parse().ok()?..=last.parse().ok()?)
        });
        let cpus: Vec<u32> = ranges.flatten().collect();
        if !cpus.is_empty() {
            self.cores.adopt(dir, limits::cpu_millis(task)?.unwrap_or(0), &cpus);
        }
        Ok(())
    }

    pub fn release(&mut self, dir: &Path) -> Result<(), HostError> {
        if self.cores.release(&dir.into()) { self.move_sharers() } else { Ok(()) }
    }

    fn move_sharers(&self) -> Result<(), HostError> {
        let (sharers, cpus) = self.cores.shared();
        // A task's cgroup goes before its end is dealt with.
        sharers.iter().try_for_each(|dir| if_present(set(dir, &cpus)).map(drop))
    }
}

fn set(dir: &Path, cpus: &[u32]) -> Result<(), HostError> {
    let list: Vec<_> = cpus.iter().map(u32::to_string).collect();
    file::write(ACTION, &dir.join("cpuset.cpus"), list.join(","))
}
