//! How much of a machine its tasks may take, so that the system and Tender always have the rest.

use nix::sys::resource::{Resource, getrlimit};

use super::usable_mem_mib;
use crate::HostError;
use crate::cgroup::{Layout, file};
use crate::error::During;

/// For the kernel, the system's daemons and Tender's. A fiftieth of the machine is added.
const RESERVE_MIB: u64 = 512;
const MAX_MARGIN_MIB: u64 = 1024;
/// The kernel's `PID_MAX_LIMIT`.
const MOST_PIDS: u64 = 1 << 22;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TaskBudget {
    /// For all tasks together.
    pub mem_mib: u64,
    /// Processes and threads, for all tasks together.
    pub pids: u64,
    pub pids_per_task: u64,
}

impl TaskBudget {
    pub fn detect() -> Result<Self, HostError> {
        let (action, layout) = ("read the machine's limits on threads", Layout::detect()?);
        let mut limits = vec![layout.pids_ceiling()?];
        for path in ["/proc/sys/kernel/threads-max", "/proc/sys/kernel/pid_max"] {
            limits.push(file::number(action, path.as_ref())?);
        }
        let pids = limits.into_iter().flatten().fold(MOST_PIDS, u64::min);
        let (pids_per_account, _) = getrlimit(Resource::RLIMIT_NPROC).during(action)?;
        Ok(Self::within(usable_mem_mib(&layout)?, pids, pids_per_account))
    }

    fn within(mem_mib: u64, pids: u64, pids_per_account: u64) -> Self {
        let reserve_mib = (RESERVE_MIB + mem_mib / 50).min(mem_mib / 4);
        let pids = pids - pids / 8;
        // One task leaves as many again to other users' tasks, and to its own user's.
        let pids_per_task = pids.min(pids_per_account) / 2;
        Self { mem_mib: mem_mib - reserve_mib, pids, pids_per_task }
    }

    /// The kernel charges the tasks' common cgroup for each cgroup in it. Without a margin, a task that
    /// has the whole offer would meet the common limit before its own, and the machine would be blamed.
    pub fn offered_mem_mib(&self) -> u64 {
        self.mem_mib - (self.mem_mib / 64).min(MAX_MARGIN_MIB)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reserve_grows_with_the_machine_and_leaves_most_of_a_small_one() {
        for (machine, limit, offer) in
            [(0, 0, 0), (1000, 750, 739), (16_000, 15_168, 14_931), (1_000_000, 979_488, 978_464)]
        {
            let budget = TaskBudget::within(machine, MOST_PIDS, u64::MAX);
            assert_eq!((budget.mem_mib, budget.offered_mem_mib()), (limit, offer));
        }
    }

    #[test]
    fn a_task_gets_half_of_the_tightest_limit_on_threads() {
        let pids = |machine, account| {
            let budget = TaskBudget::within(1000, machine, account);
            (budget.pids, budget.pids_per_task)
        };
        assert_eq!(pids(32_768, u64::MAX), (28_672, 14_336));
        assert_eq!(pids(16_000, 8000), (14_000, 4000));
    }
}
