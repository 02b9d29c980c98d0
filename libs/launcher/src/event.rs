//! What the launcher tells the agent.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tender_host::cgroup::{Isolation, Usage};
use tender_host::{HostError, Timing};

use super::LaunchId;

/// The launcher's state when a client connected. Events continue from exactly here.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    pub launcher_pid: u32,
    pub isolation: Isolation,
    /// Every launch that has not been released.
    pub launches: Vec<(LaunchId, LaunchState)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(clippy::large_enum_variant, reason = "every launch comes to its end")]
pub enum LaunchState {
    /// The process exists, but has not reached exec.
    Starting,
    /// `pid` is 0 for an adopted task whose first process is not known.
    Running {
        pid: u32,
    },
    Stuck {
        pids: Vec<u32>,
    },
    Ended(Ending),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(clippy::large_enum_variant, reason = "half of all events are ends")]
pub enum Event {
    /// Exec succeeded. A launch that fails or is killed before then goes straight to `Ended`.
    Started {
        id: LaunchId,
        pid: u32,
        /// Of a timed launch, and told only once.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        timings: Vec<Timing>,
    },
    /// Nothing of the task is left, so its resources are free. Kept until it is released.
    Ended { id: LaunchId, ending: Ending },
    /// SIGKILL has not emptied the cgroup in time. `Ended` follows if it ever does.
    Stuck { id: LaunchId, pids: Vec<u32> },
    /// A kill named a launch that this launcher does not know.
    NotFound { id: LaunchId },
    /// Something for the operator's log, which changes no launch's state.
    Warning { message: String },
}

/// Agents' folders store it, and an earlier launcher tells of the tasks that it still has, so a new field
/// needs a default.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ending {
    pub outcome: Outcome,
    pub usage: Usage,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub intervention: Option<Intervention>,
    /// The launcher ended it at its time limit.
    #[serde(default)]
    pub timed_out: bool,
    /// Not known for a task that never ran, or that an earlier launcher started.
    pub run_time: Option<Duration>,
    #[serde(default)]
    pub lost_input: bool,
    #[serde(default)]
    pub lost_output: bool,
    /// How much it wrote to be captured. The files hold less if they were cut.
    pub stdout_bytes: u64,
    pub stderr_bytes: u64,
    /// The last 2 KiB of stderr, the terminal or the output file, with invalid UTF-8 replaced.
    pub stderr_tail: String,
    /// Of a timed launch that was never announced as started.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub timings: Vec<Timing>,
}

/// The last thing that the launcher or the relay did to a task without being asked by the agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Intervention {
    Warned {
        signal: i32,
    },
    /// The warning was due, but no process handled its signal.
    WarningWithheld {
        signal: i32,
    },
    /// Its owner or an administrator sent it this.
    Signalled {
        signal: i32,
    },
    /// Its terminal was hung up, since nobody wrote to it any more.
    HungUp,
    /// The launcher was stopped, and ended the task first.
    Shutdown,
}

/// What is wrong with a program whose file is there and may be executed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Flaw {
    /// Its `#!` line ends in CR LF.
    CarriageReturn,
    ByteOrderMark,
    NoShebang,
    /// The one that its `#!` line names is missing or cannot be executed.
    Interpreter {
        path: String,
    },
    /// The same of an ELF file's dynamic loader.
    Loader {
        path: Option<String>,
    },
    ForeignBinary,
}

/// What became of the task's first process.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Exited {
        code: i32,
    },
    Signaled {
        signal: i32,
    },
    /// The command never ran. `path` is the program as it was given, or the file that was refused.
    ExecFailed {
        errno: i32,
        path: PathBuf,
        flaw: Option<Flaw>,
    },
    /// The command never ran.
    SetupFailed(HostError),
    /// The launcher that started the task died, and the exit status with it.
    ExitUnknown,
}
