//! How an agent is set up.

use std::path::PathBuf;
use std::time::Duration;

use bus_schema::internal::Machine;
use bus_schema::{AgentName, UserName};
use tender_host::machine::{Account, LockedMemory};
use tender_launcher::{self as launcher, LauncherCommand};

use crate::{GpuWatch, HealthScript, Script};

#[derive(Debug, Clone)]
pub struct Config {
    pub name: AgentName,
    pub machine: Machine,
    pub gpus: GpuWatch,
    /// Its tasks of whole CPUs get cores of their own.
    pub pins_tasks: bool,
    pub run_as: RunAs,
    pub policy: TaskPolicy,
    pub health_script: Option<HealthScript>,
    /// Its `dir` is the agent's folder.
    pub launcher: launcher::Config,
    pub launcher_command: LauncherCommand,
}

/// What the operator sets for every task, as in [`launcher::AllocationSpec`].
#[derive(Debug, Clone)]
pub struct TaskPolicy {
    pub log_cap_bytes: u64,
    pub extra_devices: Vec<PathBuf>,
    pub locked_memory: LockedMemory,
    pub allow_new_privileges: bool,
    pub image_cache_bytes: u64,
    /// Registries that may be spoken to without TLS, beside those on loopback.
    pub insecure_registries: Vec<String>,
    /// How long a registry may send nothing.
    pub pull_timeout: Duration,
    pub cdi_dirs: Vec<PathBuf>,
    pub prolog: Option<Script>,
    pub epilog: Option<Script>,
}

/// Which Unix account a task gets.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum RunAs {
    /// The one that is named as the task's owner.
    Owner { allow_root: bool },
    /// This one, even if it is root.
    Account(String),
    /// The agent's own for this user, who started it, and their own for anyone else.
    AgentFor(UserName),
}

impl RunAs {
    /// Whether a task of this account gets just what the agent has, with no change of user.
    pub(crate) fn stays(&self, account: &Account) -> bool {
        matches!(self, Self::AgentFor(_)) && account.uid == nix::unistd::geteuid().as_raw()
    }
}
