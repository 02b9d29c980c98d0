//! The CPUs that we may run on, and where they sit.

use std::fs;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::LazyLock;

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

use crate::HostError;
use crate::error::During;

/// A hardware thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cpu {
    pub number: u32,
    /// The number of the first thread of its core.
    pub core: u32,
    /// Its NUMA node.
    pub node: u32,
}

/// Whether each of the machine's CPUs has another process waiting at this moment. It is only a hint, so
/// it says no if the kernel does not tell.
pub fn are_cpus_crowded() -> bool {
    static ONLINE: LazyLock<Option<u32>> = LazyLock::new(|| {
        let list = fs::read_to_string("/sys/devices/system/cpu/online").ok()?;
        Some(list.trim().rsplit([',', '-']).next()?.parse::<u32>().ok()? + 1)
    });
    let runnable = || {
        let load = fs::read_to_string("/proc/loadavg").ok()?;
        load.split(' ').nth(3)?.split_once('/')?.0.parse::<u32>().ok()
    };
    ONLINE.zip(runnable()).is_some_and(|(cpus, runnable)| runnable > 2 * cpus)
}

pub fn allowed_cpus() -> Result<Vec<u32>, HostError> {
    let allowed = sched_getaffinity(Pid::from_raw(0)).during("read our CPU affinity")?;
    Ok((0..CpuSet::count())
        .filter(|&cpu| allowed.is_set(cpu) == Ok(true))
        .map(|it| it as u32)
        .collect())
}

pub(crate) fn cpus() -> Result<Vec<Cpu>, HostError> {
    let action = "read where a CPU sits";
    let describe = |number: u32| {
        let dir = format!("/sys/devices/system/cpu/cpu{number}");
        let path = format!("{dir}/topology/thread_siblings_list");
        let siblings = fs::read_to_string(&path).during_at(action, &path)?;
        let core = siblings.trim().split([',', '-']).next().unwrap_or_default();
        let core = core.parse().map_err(|error| HostError::new(action, error).at(&path))?;
        // A kernel without NUMA has no such link.
        let mut entries = fs::read_dir(&dir).during_at(action, &dir)?.flatten();
        let node =
            entries.find_map(|it| it.file_name().to_str()?.strip_prefix("node")?.parse().ok());
        Ok(Cpu { number, core, node: node.unwrap_or(0) })
    };
    allowed_cpus()?.into_iter().map(describe).collect()
}

/// Makes this process, until it ends, the one on the machine that gives out cores. Two would give out the same.
pub fn claim_cores() -> Result<(), HostError> {
    let name = SocketAddr::from_abstract_name("tender/cores");
    let claim = name.and_then(|name| UnixDatagram::bind_addr(&name));
    claim.map(std::mem::forget).during("claim the machine's cores, which another agent may have")
}
