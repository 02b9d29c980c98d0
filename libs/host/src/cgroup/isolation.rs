//! What is, and is not, enforced on this machine.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::HostError;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    /// Thousandths of a CPU: both the task's weight and its ceiling.
    pub cpu_millis: u64,
    /// Memory and swap together.
    pub mem_mib: u64,
    /// Processes and threads together.
    pub max_pids: u64,
}

/// All that a task's cgroup enforces.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Confinement {
    pub limits: Limits,
    pub gpu_minors: Vec<u32>,
    pub extra_devices: Vec<PathBuf>,
    /// If set, a task of whole CPUs gets cores of its own, on these NUMA nodes if it can, and another
    /// shares the rest.
    #[serde(default)]
    pub pinned_near: Option<Vec<u32>>,
}

impl Confinement {
    /// With no device, on any CPU.
    pub fn new(limits: Limits) -> Self {
        Self { limits, gpu_minors: Vec::new(), extra_devices: Vec::new(), pinned_near: None }
    }
}

/// Which mechanism denies devices. Only a hybrid host has both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DeviceControl {
    /// The v2 filter where it works, and otherwise v1 rules.
    #[default]
    Auto,
    V1Rules,
    V2Filter,
}

impl FromStr for DeviceControl {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text {
            "auto" => Ok(Self::Auto),
            "v1" => Ok(Self::V1Rules),
            "v2" => Ok(Self::V2Filter),
            _ => Err(format!("{text:?} is not one of auto, v1 and v2")),
        }
    }
}

impl fmt::Display for DeviceControl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Auto => "auto",
            Self::V1Rules => "v1",
            Self::V2Filter => "v2",
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Isolation {
    Enforced {
        /// Never [`DeviceControl::Auto`].
        devices: DeviceControl,
        /// The launcher's root in each hierarchy.
        roots: Vec<PathBuf>,
        /// What this kernel cannot enforce even so. Usually empty.
        caveats: Vec<String>,
    },
    /// Nothing denies devices, so every task can open every GPU.
    Unisolated {
        cause: HostError,
        remedy: String,
        not_enforced: Vec<String>,
        /// Tasks have cgroups even so, with the limits that `not_enforced` does not name.
        #[serde(default)]
        has_limits: bool,
    },
}

impl Isolation {
    pub(super) fn unisolated(cause: HostError) -> Self {
        let gaps = vec![
            "CPU limits",
            "memory limits",
            "process limits",
            "clean-up of tasks if the launcher is killed",
        ];
        Self::without_device_rules(cause, gaps, false)
    }

    pub(super) fn limits_only(cause: HostError, limits_cpu: bool) -> Self {
        let gaps = if limits_cpu { Vec::new() } else { vec!["CPU limits"] };
        Self::without_device_rules(cause, gaps, true)
    }

    fn without_device_rules(
        cause: HostError,
        mut not_enforced: Vec<&str>,
        has_limits: bool,
    ) -> Self {
        not_enforced.push("device rules (any task can open any GPU)");
        let is_root = nix::unistd::geteuid().is_root();
        if !(is_root && has_limits) {
            not_enforced.push("a private /dev/shm (tasks share the machine's)");
        }
        if !is_root {
            not_enforced.push("separate users (tasks can only run as this one)");
        }
        let not_enforced = not_enforced.into_iter().map(String::from).collect();
        Self::Unisolated { cause, remedy: remedy(), not_enforced, has_limits }
    }

    /// One sentence on what is not enforced and why, unless everything is.
    pub fn warning(&self) -> Option<String> {
        match self {
            Self::Enforced { caveats, .. } => (!caveats.is_empty()).then(|| caveats.join("; ")),
            Self::Unisolated { not_enforced, has_limits: true, .. }
                if !nix::unistd::geteuid().is_root() =>
            {
                Some(format!(
                    "without root, tasks are isolated only in part. Not enforced: {}",
                    not_enforced.join(", ")
                ))
            }
            Self::Unisolated { cause, remedy, not_enforced, .. } => Some(format!(
                "tasks are not isolated: {cause}. Not enforced: {}. To isolate them, {remedy}",
                not_enforced.join(", ")
            )),
        }
    }
}

pub fn remedy() -> String {
    let root = if nix::unistd::geteuid().is_root() { "" } else { " as root," };
    format!(
        "run Tender{root} in a writable cgroup of its own: `systemd-run --scope -p Delegate=yes \
         tender ...`, a unit with `Delegate=yes`, or a privileged container"
    )
}
