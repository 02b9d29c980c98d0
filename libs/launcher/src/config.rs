use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tender_host::cgroup::DeviceControl;

use super::{LaunchId, TaskFiles};

/// How a launcher is set up. One that is already running keeps the settings that it started with.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Config {
    /// The agent's folder, which gets the launcher's socket, lock and log. It also decides the
    /// name of the cgroup root, so two agents never share one.
    pub dir: PathBuf,
    /// Gets one folder per launch. Tasks' users need search permission on every folder above it.
    pub tasks_dir: PathBuf,
    pub device_control: DeviceControl,
    /// Run tasks without cgroups where isolation is impossible, instead of refusing to start.
    pub allow_unisolated: bool,
    /// When this process ends, however it ends, the launcher kills every task and cleans up.
    pub exit_with_pid: Option<u32>,
    /// How long after SIGKILL a task that is still there counts as stuck.
    pub stuck_after: Duration,
}

impl Config {
    /// An isolating launcher that outlives its agent. `dir` should be absolute.
    pub fn new(dir: impl Into<PathBuf>) -> Self {
        let dir = dir.into();
        Self {
            tasks_dir: dir.join("tasks"),
            dir,
            device_control: DeviceControl::Auto,
            allow_unisolated: false,
            exit_with_pid: None,
            stuck_after: Duration::from_secs(30),
        }
    }

    /// Where a launch's sandbox and output are, or will be. Only the launcher may create them.
    pub fn files(&self, id: &LaunchId) -> TaskFiles {
        TaskFiles::new(self.tasks_dir.join(id.as_str()))
    }

    pub(super) fn log_path(&self) -> PathBuf {
        self.dir.join("launcher.log")
    }
}

/// A command line that calls [`main`](super::main), such as this binary and a hidden subcommand.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LauncherCommand {
    pub program: PathBuf,
    pub args: Vec<OsString>,
}
