//! What the agent asks the launcher to run.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tender_host::HostError;
use tender_host::cgroup::{Confinement, Limits};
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
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LaunchSpec {
    pub id: LaunchId,
    /// A program without a `/` is looked up on the `PATH` in `env`.
    pub argv: Vec<String>,
    /// The whole environment: the launcher adds only `TMPDIR`, if it is missing.
    pub env: BTreeMap<String, String>,
    /// Entered as the task's user. `None` means the sandbox, where a relative path also starts.
    pub workdir: Option<PathBuf>,
    /// `None` means the launcher's own account.
    pub user: Option<Account>,
    pub limits: Limits,
    /// The GPUs that the task may open, by [`Gpu::minor`](tender_host::gpu::Gpu::minor).
    pub gpu_minors: Vec<u32>,
    #[serde(default)]
    pub options: ProcessOptions,
}

impl LaunchSpec {
    pub fn confinement(&self) -> Confinement {
        Confinement {
            limits: self.limits,
            gpu_minors: self.gpu_minors.clone(),
            extra_devices: self.options.extra_devices.clone(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ProcessOptions {
    /// `None` means 0o022.
    pub umask: Option<u32>,
    pub soft_limits: SoftLimits,
    /// Stdout and stderr are appended to this file as the task's user, and not captured.
    pub output: Option<PathBuf>,
    pub script: Option<Script>,
    /// How much of each of stdout and stderr is captured. `None` means all of it.
    pub log_cap_bytes: Option<u64>,
    /// What is not captured waits for [`Request::Pass`](super::relay::Request::Pass).
    pub live_output: bool,
    pub warning: Option<Warning>,
    /// The launcher ends the task after so long, with or without an agent.
    pub time_limit: Option<Duration>,
    /// Between SIGTERM and SIGKILL at the time limit, or if the launcher itself gets SIGTERM.
    pub grace: Duration,
    pub neighbours: Option<Neighbours>,
    /// Stdin is written through the [`relay`](super::relay), and is not `/dev/null`.
    pub stdin: bool,
    /// Stdin, stdout and stderr are one terminal, which is captured as stdout.
    pub pty: Option<TerminalSize>,
    /// Abstract sockets for its relay to hold, as in [`Claim::mark`](tender_host::gpu::Claim::mark).
    pub marks: Vec<String>,
    /// Character devices, or folders of them, that the task may open if they are there.
    pub extra_devices: Vec<PathBuf>,
    pub locked_memory: LockedMemory,
    /// Lets setuid programs work, except in a container.
    pub allow_new_privileges: bool,
    pub container: Option<Box<Container>>,
    /// Report when each step before the command ran.
    pub timed: bool,
}

/// The submitter's, which the task gets where they were raised. `u64::MAX` is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SoftLimits {
    pub open_files: Option<u64>,
    pub processes: Option<u64>,
    pub stack_bytes: Option<u64>,
    pub core_bytes: Option<u64>,
}

/// What the task is to find in the file that this word of its command names.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Script {
    pub path: String,
    pub text: Vec<u8>,
    pub mode: u32,
}

/// The launches that name the same `id` share one `/dev/shm`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Neighbours {
    pub id: LaunchId,
    pub members: u32,
}

/// A signal to the task's processes that handle it, once, so long after its launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Warning {
    pub signal: i32,
    pub after: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TerminalSize {
    pub rows: u16,
    pub columns: u16,
}
