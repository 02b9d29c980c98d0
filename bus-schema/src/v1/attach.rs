//! Working with a running task through its agent: its stdin, its terminal, and more commands in it.

use super::logs::{from_base64, to_base64};
use super::{Recipients, Signal, TerminalSize};
use crate::Seconds;

words! {
    /// The last token of a request about a running task. Only its owner may ask, and for `signal`
    /// and `use` also administrators. Each but `signal` may be repeated safely.
    AttachOperation {
        /// [`WriteInput`], answered by [`InputTaken`].
        Write = "write",
        /// [`Resize`], answered by [`super::Empty`].
        Resize = "resize",
        /// [`Exec`], answered by [`super::Empty`].
        Exec = "exec",
        /// [`ReadExec`], answered by [`ExecOutput`].
        Read = "read",
        /// [`CloseExec`], answered by [`super::Empty`].
        Close = "close",
        /// [`Connect`], answered by [`super::Empty`].
        Connect = "connect",
        /// [`ReadScreen`], answered by a [`super::LogChunk`].
        Screen = "screen",
        /// [`SendSignal`], answered by [`super::Empty`].
        Signal = "signal",
        /// [`GetUse`], answered by [`TaskUse`].
        Use = "use",
        /// [`super::NumberStep`], answered by a [`super::StepNumber`]. A repeat gets another number.
        NumberStep = "number_step",
        /// [`super::StartStep`], answered by [`super::StepStarted`].
        Step = "step",
        /// [`super::ReadStep`], answered by [`super::StepNews`].
        ReadStep = "read_step",
    }
}

/// The most that one [`WriteInput`] holds.
pub const MAX_INPUT_BYTES: usize = 256 * 1024;
/// The longest that `write` waits for room, and `read` for output.
pub const MAX_ATTACH_WAIT_MS: u64 = 5000;

message! {
    /// Writes to stdin. What lies before [`InputTaken::offset`] is skipped, so nothing is doubled.
    pub struct WriteInput {
        /// From the task's update.
        launch: String,
        ;
        /// The task's own stdin if left out.
        exec: Option<String>,
        /// Which of a step's tasks is written to.
        task: u32,
        /// It goes to that task's channel, and not to its stdin.
        channel: bool,
        /// Of `data`, in all that has been written.
        offset: u64,
        #[serde(serialize_with = "to_base64", deserialize_with = "from_base64")]
        data: Vec<u8>,
        /// The end of file follows `data`.
        end: bool,
        /// If `data` does not fit, wait so long for the reader.
        wait_ms: u64,
    }
}

message! {
    pub struct InputTaken {
        /// How much has been taken in all. Send the rest again from here.
        offset: u64,
        ;
        /// No more will be taken.
        closed: bool,
    }
}

message! {
    pub struct Resize {
        launch: String,
        size: TerminalSize,
        ;
        /// The task's own terminal if left out.
        exec: Option<String>,
    }
}

message! {
    /// Starts a command in a task's cgroups, with its user, environment and folder. The command is
    /// ended once no request has named it for 10 s.
    pub struct Exec {
        launch: String,
        /// Any short text that the caller has not used in this task before. It names the command.
        exec: String,
        /// The program and its arguments. No shell reads them.
        command: Vec<String>,
        ;
        pty: Option<TerminalSize>,
        /// Replaces the task's `TERM`.
        term: Option<String>,
    }
}

message! {
    /// Gives up the output before these offsets, and asks for what follows. A command whose output is
    /// not read has to wait.
    pub struct ReadExec {
        launch: String,
        exec: String,
        ;
        stdout_offset: u64,
        stderr_offset: u64,
        /// If there is nothing to tell, wait so long.
        wait_ms: u64,
    }
}

message! {
    #[derive(Default)]
    pub struct ExecOutput {
        ;
        #[serde(serialize_with = "to_base64", deserialize_with = "from_base64")]
        stdout: Vec<u8>,
        #[serde(serialize_with = "to_base64", deserialize_with = "from_base64")]
        stderr: Vec<u8>,
        /// The command has ended, and no output follows this. It is the command's own code, 128+N for
        /// a signal, 127 if it could not be executed, or 125 if it could not be set up.
        exit_code: Option<u8>,
        /// Why, if the code is not the command's own.
        message: String,
    }
}

message! {
    /// Forgets a command or a step. If it still runs it gets SIGHUP, and SIGKILL 2 s later.
    pub struct CloseExec { launch: String, exec: String, ; }
}

message! {
    /// Connects to a TCP port on the loopback address of the task's machine, as the task's user. From then
    /// on it is like a command, whose stdin and stdout are the connection.
    pub struct Connect { launch: String, exec: String, port: u16, ; }
}

message! {
    /// Asks for what the task's terminal has shown from `offset` on. Only the last of that is kept, so the
    /// answer may begin later.
    pub struct ReadScreen {
        launch: String,
        ;
        offset: u64,
        /// If there is nothing to tell, wait so long.
        wait_ms: u64,
    }
}

message! {
    /// It goes to the task's processes that handle it, and to all of them if none does.
    pub struct SendSignal {
        launch: String,
        signal: Signal,
        ;
        /// All of the task's processes if left out.
        to: Option<Recipients>,
        /// Only those of this step.
        exec: Option<String>,
    }
}

message! {
    pub struct GetUse { launch: String, ; }
}

message! {
    #[derive(Default)]
    pub struct TaskUse {
        ;
        /// Oldest first. The longer the task has run, the further apart they are. While it runs, the last
        /// is of this moment.
        samples: Vec<UseSample>,
    }
}

message! {
    #[derive(Copy)]
    pub struct UseSample {
        at_ms: u64,
        ;
        /// Since the task began.
        cpu_secs: Seconds,
        /// Less the files in the page cache that it has not used lately.
        mem_mib: u64,
        /// The mean over its GPUs, in percent. This and the next count all tasks on a shared GPU.
        gpu_utilisation: Option<u8>,
        gpu_mem_mib: Option<u64>,
    }
}
