//! One task's cgroup: who is in it, what they used, and getting rid of both.

mod oom;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use super::dirs::Dirs;
use super::{Limits, file};
use crate::error::{During, if_present};
use crate::{HostError, process};

/// Of the kernel's caches. They count towards the next task's peak.
const MAX_LEFT_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// Processes killed for memory. It can be above zero even when the task exits 0.
    pub oom_kills: u64,
    /// They were killed because the machine, or a cgroup above the task's, ran out.
    #[serde(default)]
    pub machine_ran_out: bool,
    pub peak_memory_bytes: Option<u64>,
    pub cpu_time: Option<Duration>,
}

/// Whether a process is in a cgroup that is named for this launch. Users can name their own cgroups as
/// they like, so check its user too.
pub fn holds_process(launch: &str, pid: u32) -> Result<bool, HostError> {
    let (name, path) = (format!("{}{launch}", super::TASK_PREFIX), format!("/proc/{pid}/cgroup"));
    let listed = fs::read_to_string(&path).during_at("find a process's cgroups", &path)?;
    Ok(listed.split(['/', '\n']).any(|part| part == name))
}

/// It may not exist yet, or exist only in part; every method copes with that.
#[derive(Debug, Serialize, Deserialize)]
pub struct TaskCgroup {
    pub(super) dirs: Dirs,
    /// What its v2 folder had counted before the task came.
    earlier_cpu_time: Duration,
}

impl TaskCgroup {
    pub(super) fn new(dirs: Dirs) -> Self {
        Self { dirs, earlier_cpu_time: Duration::ZERO }
    }

    /// Of an earlier launcher's task, in whichever hierarchies it was made.
    pub(super) fn surviving(mut dirs: Dirs) -> Result<Self, HostError> {
        let Some(lasting) = lasting_unified(&dirs)?.filter(|dir| dir.exists()) else {
            return Ok(Self::new(dirs.existing()));
        };
        dirs.unified = Some(lasting);
        // Its CPU time cannot be told from its predecessors'.
        Ok(Self { dirs: dirs.existing(), earlier_cpu_time: Duration::MAX })
    }

    /// The folder to give to `CLONE_INTO_CGROUP`.
    pub fn unified(&self) -> Option<&Path> {
        self.dirs.unified.as_deref()
    }

    /// The v1 files that a new process writes 0 to. `cgroup.procs` would take a global lock.
    pub fn v1_doors(&self) -> Vec<PathBuf> {
        let v1 = self.dirs.distinct().into_iter().filter(|&dir| Some(dir) != self.unified());
        v1.map(|dir| dir.join("tasks")).collect()
    }

    pub fn members(&self) -> Result<Vec<u32>, HostError> {
        let action = "list the cgroup's processes";
        let mut members = Vec::new();
        for path in file::subtree(&self.dirs.pids)?.iter().map(|dir| dir.join("cgroup.procs")) {
            for line in if_present(file::read(action, &path))?.unwrap_or_default().lines() {
                members.push(file::parse(action, &path, line)? as u32);
            }
        }
        Ok(members)
    }

    /// Whether it has no members, which its count of processes mostly shows for less.
    pub fn is_empty(&self) -> Result<bool, HostError> {
        Ok(self.dirs.counts_no_process()? || self.members()?.is_empty())
    }

    /// Proves that the task is gone as [`Self::remove`] does, since a process counts until it is reaped.
    pub fn counts_no_process(&self) -> Result<bool, HostError> {
        self.dirs.counts_no_process()
    }

    /// Whether the task that has left it left nothing that would show in another's usage. Only v1 can
    /// rename a cgroup and reset its counters.
    pub fn is_as_new(&self, usage: &Usage, limits: Limits) -> Result<bool, HostError> {
        let half = limits.mem_mib.saturating_mul(1 << 19);
        if self.dirs.v2 || usage.peak_memory_bytes >= Some(half) {
            return Ok(false);
        }
        let held = self.dirs.memory.join("memory.usage_in_bytes");
        Ok(file::number("read the cgroup's usage", &held)?.is_some_and(|it| it <= MAX_LEFT_BYTES))
    }

    /// Takes over the folders of one that [is as new](Self::is_as_new), with their limits. Tells whether
    /// its device rules came with them.
    pub(super) fn inherit(&mut self, spare: &Self) -> Result<bool, HostError> {
        let action = "use an earlier task's cgroup again";
        for (old, new) in spare.dirs.distinct().into_iter().zip(self.dirs.distinct()) {
            if Some(new) != self.unified() {
                fs::rename(old, new).during_at(action, old)?;
            }
        }
        let cpu_time = self.dirs.cpuacct.iter().map(|dir| dir.join("cpuacct.usage"));
        let mut counters = cpu_time.chain([self.dirs.memory.join("memory.max_usage_in_bytes")]);
        counters.try_for_each(|counter| file::write(action, &counter, 0))?;

        self.dirs.unified = lasting_unified(&self.dirs)?;
        let Some((old, new)) = spare.unified().zip(self.unified()) else { return Ok(true) };
        if old != new {
            fs::remove_dir(old).and_then(|()| fs::create_dir(new)).during_at(action, old)?;
            return Ok(false);
        }
        self.earlier_cpu_time = self.cpu_time()?.unwrap_or_default();
        Ok(true)
    }

    pub fn signal(&self, signal: Signal) -> Result<(), HostError> {
        self.members()?.into_iter().try_for_each(|pid| process::signal(pid, signal))
    }

    /// Without `cgroup.kill` one round can miss a new process, so repeat until removal succeeds.
    pub fn kill(&self) -> Result<(), HostError> {
        let action = "kill the cgroup";
        if let Some(dir) = self.unified()
            && if_present(file::write(action, &dir.join("cgroup.kill"), 1))?.is_some()
        {
            return Ok(());
        }
        // With no more forks, even a fork bomb runs out.
        if_present(file::write(action, &self.dirs.pids.join("pids.max"), 0))?;
        self.signal(Signal::SIGKILL)
    }

    /// Less the cached files that it has not used lately, which the kernel takes back first.
    pub fn memory_in_use(&self) -> Result<Option<u64>, HostError> {
        let (action, memory) = ("read the cgroup's usage", &self.dirs.memory);
        let (current, idle) = match self.dirs.v2 {
            true => ("memory.current", "inactive_file"),
            false => ("memory.usage_in_bytes", "total_inactive_file"),
        };
        let idle = file::keyed(action, &memory.join("memory.stat"), idle)?.unwrap_or(0);
        Ok(file::number(action, &memory.join(current))?.map(|bytes| bytes.saturating_sub(idle)))
    }

    fn cpu_time(&self) -> Result<Option<Duration>, HostError> {
        let action = "read the cgroup's usage";
        Ok(match (&self.dirs.cpuacct, self.unified()) {
            (Some(dir), _) => {
                file::number(action, &dir.join("cpuacct.usage"))?.map(Duration::from_nanos)
            }
            (None, Some(dir)) => file::keyed(action, &dir.join("cpu.stat"), "usage_usec")?
                .and_then(|all| Duration::from_micros(all).checked_sub(self.earlier_cpu_time)),
            (None, None) => None,
        })
    }

    pub fn usage(&self) -> Result<Usage, HostError> {
        let action = "read the cgroup's usage";
        let Dirs { memory, v2, .. } = &self.dirs;
        let (events, peak) = match v2 {
            true => ("memory.events", "memory.peak"),
            false => ("memory.oom_control", "memory.max_usage_in_bytes"),
        };
        let oom_kills = file::keyed(action, &memory.join(events), "oom_kill")?.unwrap_or(0);
        Ok(Usage {
            oom_kills,
            machine_ran_out: oom_kills > 0 && !oom::was_at_own_limit(&self.dirs)?,
            peak_memory_bytes: file::number(action, &memory.join(peak))?,
            cpu_time: self.cpu_time()?,
        })
    }

    /// The only proof that the task is gone: a dying process leaves `cgroup.procs` before it has
    /// closed its GPUs, but the kernel refuses the removal until then.
    pub fn remove(&self) -> Result<bool, HostError> {
        if self.dirs.remove()? {
            return Ok(true);
        }
        for dir in self.dirs.distinct() {
            for nested in file::subtree(dir)?.iter().skip(1).rev() {
                if !file::remove_dir(nested)? {
                    return Ok(false);
                }
            }
        }
        self.dirs.remove()
    }
}

/// A hybrid host's v2 folder cannot be renamed with the others. So one that serves several tasks is named
/// after what a rename keeps.
fn lasting_unified(dirs: &Dirs) -> Result<Option<PathBuf>, HostError> {
    let Some(unified) = dirs.unified.as_ref().filter(|_| !dirs.v2) else { return Ok(None) };
    let pids = if_present(fs::metadata(&dirs.pids).during_at("find the cgroup", &dirs.pids))?;
    Ok(pids.map(|pids| unified.with_file_name(format!("slot-{}", pids.ino()))))
}
