//! What this machine has, as far as this process may use it.

mod account;
mod budget;
mod cpus;
mod locked_memory;

use std::fs;
use std::path::Path;

pub use account::Account;
pub use budget::TaskBudget;
pub(crate) use cpus::{Cpu, cpus};
pub use cpus::{allowed_cpus, are_cpus_crowded, claim_cores};
pub use locked_memory::LockedMemory;

use crate::HostError;
use crate::cgroup::Layout;
use crate::error::During;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Machine {
    pub hostname: String,
    /// Changes at every boot, after which recorded pids and cgroups mean nothing.
    pub boot_id: String,
    /// Thousandths of a CPU, within our affinity and our cgroup's quota.
    pub cpu_millis: u64,
    /// Less huge pages, and within our cgroup's limit. Tasks get a [`TaskBudget`] of it.
    pub mem_mib: u64,
}

impl Machine {
    pub fn detect() -> Result<Self, HostError> {
        let layout = Layout::detect()?;
        let hostname = nix::unistd::gethostname().during("read the hostname")?;
        let cpu_ceiling = layout.cpu_ceiling_millis()?.unwrap_or(u64::MAX);
        Ok(Self {
            hostname: hostname.to_string_lossy().into_owned(),
            boot_id: boot_id()?,
            cpu_millis: (allowed_cpus()?.len() as u64 * 1000).min(cpu_ceiling),
            mem_mib: usable_mem_mib(&layout)?,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DiskSpace {
    pub total_mib: u64,
    /// What an ordinary user could still write.
    pub available_mib: u64,
}

/// The space on the filesystem that holds `folder`, which must exist.
pub fn disk_space(folder: &Path) -> Result<DiskSpace, HostError> {
    let stats = nix::sys::statvfs::statvfs(folder).during_at("measure disk space", folder)?;
    let mib = |blocks: u64| blocks.saturating_mul(stats.fragment_size()) >> 20;
    Ok(DiskSpace { total_mib: mib(stats.blocks()), available_mib: mib(stats.blocks_available()) })
}

pub fn boot_id() -> Result<String, HostError> {
    let path = "/proc/sys/kernel/random/boot_id";
    Ok(fs::read_to_string(path).during_at("read the boot id", path)?.trim().to_owned())
}

/// Makes the kernel kill almost anything else first when the machine runs out of memory. Children
/// inherit this, and tasks shed it. Without `CAP_SYS_RESOURCE` it fails.
pub fn shield_from_oom_killer() -> Result<(), HostError> {
    let (action, path) = ("shield Tender from the OOM killer", "/proc/self/oom_score_adj");
    // An operator's own setting stays.
    if fs::read_to_string(path).during_at(action, path)?.trim() == "0" {
        fs::write(path, "-900").during_at(action, path)?;
    }
    Ok(())
}

fn usable_mem_mib(layout: &Layout) -> Result<u64, HostError> {
    // Huge pages that are set aside serve only programs that ask for them. Not every kernel has any.
    let huge_pages = meminfo_bytes("Hugetlb").unwrap_or(0);
    let bytes = meminfo_bytes("MemTotal")?.saturating_sub(huge_pages);
    Ok(bytes.min(layout.memory_ceiling_bytes()?.unwrap_or(u64::MAX)) >> 20)
}

pub(crate) fn meminfo_bytes(key: &str) -> Result<u64, HostError> {
    let (action, path) = ("read the size of memory", "/proc/meminfo");
    let text = fs::read_to_string(path).during_at(action, path)?;
    bytes_in_meminfo(&text, key)
        .map_err(|error| HostError::new(action, error).at(path).with_value(key))
}

pub(crate) fn bytes_in_meminfo(text: &str, key: &str) -> Result<u64, std::num::ParseIntError> {
    let value = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'));
    let kib = value.unwrap_or_default().trim_end_matches("kB").trim().parse::<u64>();
    kib.map(|kib| kib.saturating_mul(1024))
}
