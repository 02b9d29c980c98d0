//! What the core is told, and what it asks for.

use bus_schema::Seconds;
use bus_schema::internal::{KillOrder, Launch, LaunchId, Post, ToAgent};
use bus_schema::task::TaskResult;
use bus_schema::v1::{Reason, TaskState};
use tender_launcher::Intervention;

use super::{Disk, Record, Vitals};
use crate::GpuState;

#[derive(Debug, Clone, PartialEq)]
pub enum Input {
    Message(ToAgent),
    /// News of launches. It may repeat.
    Launcher(Vec<(LaunchId, Progress)>),
    Tick,
    /// It comes every so often, and output is removed only then.
    Disk(Disk),
    /// The bytes that these launches' folders take.
    Measured(Vec<(LaunchId, u64)>),
    /// The bus is back, and whatever was posted meanwhile is lost.
    Reconnected,
    /// Why the machine should be given no new tasks, or `None` if it is healthy. It may repeat.
    Health(Option<String>),
    /// How the GPUs are now, in the machine's order.
    Gpus(Vec<GpuState>),
    /// Every so often, for the tasks that run. Only those with GPUs have any.
    Vitals(Vec<(LaunchId, Option<Vitals>)>),
    /// For some of the machine's ports, whether any process has it.
    Ports(Vec<(u16, bool)>),
    /// The agent is about to stop for good: it kills every task, takes no more, and tells its
    /// allocator nothing further, so that nothing is offered again.
    Close(KillOrder),
}

/// Carry these out in order, except that a post need not wait for the others.
#[derive(Debug, Clone, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "most effects are posts")]
pub enum Effect {
    Post(Post),
    /// Write this to the journal.
    Record(Record),
    /// Start the task once the records before this are on disk. [`Progress`] must follow.
    Start(Box<Launch>),
    /// Find out what became of a launch of an earlier life. [`Progress`] must follow.
    Inquire(LaunchId),
    /// SIGTERM, and SIGKILL after `grace`.
    Kill {
        launch: LaunchId,
        grace: Seconds,
        /// Then it gets its warning signal, if it has one, in the place of SIGTERM.
        is_preempted: bool,
    },
    /// Tell the launcher when its time limit ends, as the journal now has that.
    Extend(LaunchId),
    /// The launcher may forget how this launch ended, once the records before this are written.
    Forget(LaunchId),
    /// [`Input::Measured`] should follow.
    Measure(LaunchId),
    /// Delete its sandbox and output, and then measure it.
    Collect(LaunchId),
    /// The agent must stop, for this reason.
    Exit(String),
}

#[derive(Debug, Clone, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "every launch comes to its end")]
pub enum Progress {
    /// How far the pull of its image is. This repeats until the pull ends.
    Pulling(String),
    /// Exec has succeeded.
    Started,
    /// SIGKILL has not emptied its cgroup.
    Stuck,
    /// It has ended, and keeps its resources while its epilog runs. No kill changes how it ended.
    Over,
    /// Nothing of it is left.
    Ended(Ending),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Ending {
    pub outcome: Outcome,
    /// Of its processes, how many were killed for memory.
    pub oom_kills: u64,
    /// They were killed because the machine ran out, and not at the task's own limit.
    pub machine_ran_out: bool,
    pub intervention: Option<Intervention>,
    /// The launcher ended it at its time limit.
    pub timed_out: bool,
    pub lost_input: bool,
    pub lost_output: bool,
    /// Its output and its usage. The core adds the state, the reason and the words.
    pub measured: TaskResult,
}

impl From<Outcome> for Ending {
    fn from(outcome: Outcome) -> Self {
        Self {
            outcome,
            oom_kills: 0,
            machine_ran_out: false,
            intervention: None,
            timed_out: false,
            lost_input: false,
            lost_output: false,
            measured: TaskResult::new(TaskState::Running),
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Outcome {
    Exited(i32),
    Signaled(i32),
    /// Something before the command failed, so it never ran.
    NotRun {
        reason: Reason,
        message: String,
    },
    /// The launcher never heard of it.
    NeverStarted,
    /// The machine was restarted, and no launcher saw the task end.
    Rebooted,
    /// It is gone, and how it ended is not known, for this cause.
    Unknown(String),
}
