//! What the agent asks the launcher to run.

use std::fmt;
use std::time::Duration;

use bus_schema::task::ProcessSpec;
use serde::{Deserialize, Serialize};
use tender_host::HostError;
use tender_host::cgroup::Confinement;
use tender_host::machine::{Account, LockedMemory};

use super::Container;

/// Names one launch for ever. It is part of a folder's and a cgroup's name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct LaunchId(String);

impl LaunchId {
    /// Accepts 1 to 200 letters, digits, `-`, `_` and `.`, not starting with a dot.
    pub fn new(id: impl Into<String>) -> Result<Self, HostError> {
        let id = id.into();
        let plain = id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
        if plain && (1..=200).contains(&id.len()) && !id.starts_with('.') {
            return Ok(Self(id));
        }
        let rule = "use 1 to 200 letters, digits, '-', '_' and '.', with no leading dot";
        Err(HostError::new("accept the launch id", rule).with_value(format!("{id:.200?}")))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for LaunchId {
    type Error = HostError;

    fn try_from(id: String) -> Result<Self, HostError> {
        Self::new(id)
    }
}

impl From<LaunchId> for String {
    fn from(id: LaunchId) -> Self {
        id.0
    }
}

impl fmt::Display for LaunchId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// One task to start. Its sandbox and output are at [`Config::files`](super::Config::files).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LaunchSpec {
    pub allocation: AllocationSpec,
    /// Its first step, with which the allocation ends. The launcher adds only `TMPDIR` to `env`, and
    /// leaves the image to [`AllocationSpec::container`].
    pub process: ProcessSpec,
}

/// What all the steps of a task share.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AllocationSpec {
    pub id: LaunchId,
    /// `None` means the launcher's own account.
    pub user: Option<Account>,
    pub confinement: Confinement,
    /// The minors of the GPUs that it holds, in the order of its variables. Its steps share these out.
    #[serde(default)]
    pub gpus: Vec<u32>,
    /// It can open only the devices of its confinement.
    #[serde(default)]
    pub is_filtered: bool,
    /// The launcher ends the task after so long, with or without an agent.
    pub time_limit: Option<Duration>,
    /// Between SIGTERM and SIGKILL at the time limit, or if the launcher itself gets SIGTERM.
    pub grace: Duration,
    pub container: Option<Box<Container>>,
    pub neighbours: Option<Neighbours>,
    /// Where the other members of its gang reach it. The machine's own name stands for this in the task.
    #[serde(default)]
    pub address: Option<std::net::Ipv4Addr>,
    /// Abstract sockets for its relay to hold, as in [`GpuClaim::mark`](tender_host::gpu::GpuClaim::mark).
    pub marks: Vec<String>,
    /// How much of each of stdout and stderr is captured. `None` means all of it.
    pub log_cap_bytes: Option<u64>,
    pub locked_memory: LockedMemory,
    /// Lets setuid programs work, except in a container.
    pub allow_new_privileges: bool,
    /// Launches that name the same series, and are confined alike, may follow each other in one slot.
    #[serde(default)]
    pub series: Option<String>,
    /// Report when each phase before the command ran.
    pub timed: bool,
}

impl AllocationSpec {
    /// Its series, if it may share a slot. One that shares a `/dev/shm` with neighbours may not.
    pub(crate) fn series_of_slot(&self) -> Option<&String> {
        self.series.as_ref().filter(|_| self.neighbours.is_none())
    }

    /// For the launcher's own account, with no time limit.
    pub fn new(id: LaunchId, confinement: Confinement) -> Self {
        Self {
            id,
            user: None,
            confinement,
            gpus: Vec::new(),
            is_filtered: false,
            time_limit: None,
            grace: Duration::ZERO,
            container: None,
            neighbours: None,
            address: None,
            marks: Vec::new(),
            log_cap_bytes: None,
            locked_memory: LockedMemory::default(),
            allow_new_privileges: false,
            series: None,
            timed: false,
        }
    }
}

/// The launches that name the same `id` share one `/dev/shm`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Neighbours {
    pub id: LaunchId,
    pub members: u32,
}
