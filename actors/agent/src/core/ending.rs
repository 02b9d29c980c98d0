//! Puts a launch's end into a state, a reason and words.

use bus_schema::internal::{Allocation, KillOrder, Status};
use bus_schema::task::TaskResult;
use bus_schema::v1::{Reason, TaskState};
use bus_schema::{AgentName, Seconds, format_mib};
use nix::sys::signal::Signal;
use tender_launcher::Intervention;

use super::{Ending, Outcome};

const HUNG_UP: &str = "it hung up the task's terminal, whose user had been gone for 10 minutes";

/// The status of a launch that the agent would not take.
pub(super) fn refused(allocation: Allocation, agent: &AgentName, obstacle: &str) -> Status {
    let message = format!("it did not fit on {agent}, so nothing ran: {obstacle}; launch it again");
    Status::with_result(
        allocation,
        TaskResult::because(TaskState::Lost, Reason::NeverStarted, message),
    )
}

pub(super) fn not_reached(allocation: Allocation, state: TaskState, agent: &AgentName) -> Status {
    let message = format!("it was given ahead and got no slot on {agent}, so nothing ran");
    Status::with_result(allocation, TaskResult::because(state, Reason::NotReached, message))
}

pub(super) fn at_time_limit(limit: Seconds) -> KillOrder {
    let message = format!("it reached its time limit of {limit}; ask for more time");
    KillOrder { reason: Reason::TimeLimit, message, grace: None }
}

pub(super) fn status(
    allocation: Allocation,
    kill: Option<KillOrder>,
    ending: Ending,
    agent: &AgentName,
) -> Status {
    // No kill had reached the launcher by then.
    let kill = allocation.time_limit.filter(|_| ending.timed_out).map(at_time_limit).or(kill);
    let (state, reason, message) = match (kill, failure(&allocation, &ending, agent)) {
        (Some(KillOrder { reason, mut message, .. }), _) => {
            if reason == Reason::TimeLimit {
                message += &remark(&ending);
            }
            (state_after_kill(&reason), Some(reason), message)
        }
        (None, Some((reason, message))) => {
            let state = if is_a_loss(&reason) { TaskState::Lost } else { TaskState::Failed };
            (state, Some(reason), message)
        }
        (None, None) => {
            let (reason, message) = gap(&ending, agent).unzip();
            (TaskState::Finished, reason, message.unwrap_or_default())
        }
    };
    let (exit_code, signal) = match ending.outcome {
        Outcome::Exited(code) => (Some(code), None),
        Outcome::Signaled(signal) => (None, Some(signal)),
        _ => (None, None),
    };
    let mut result = TaskResult { state, reason, message, exit_code, signal, ..ending.measured };
    if result.state == TaskState::Finished {
        // Nobody looks for the cause of a success, and every update would carry it.
        result.stderr_tail.clear();
    }
    Status::with_result(allocation, result)
}

/// Why exit code 0 is not the whole truth.
fn gap(ending: &Ending, agent: &AgentName) -> Option<(Reason, String)> {
    if ending.lost_input {
        let message = "its stdin was ended early, since whoever wrote to it had been gone for 10 \
                       minutes; it may not have had all its input";
        return Some((Reason::InputLost, message.into()));
    }
    let message = || {
        format!(
            "some of its output is lost: it wrote more than {agent} keeps, or the disk was full or \
             failed; use --output with a file on a disk that has room"
        )
    };
    ending.lost_output.then(|| (Reason::OutputLost, message()))
}

/// Whether the task is not to blame, so that its job is queued again at no cost.
fn is_a_loss(reason: &Reason) -> bool {
    use Reason::{AgentLost, MachineOutOfMemory, MachineShutdown, NeverStarted};
    matches!(reason, AgentLost | MachineOutOfMemory | MachineShutdown | NeverStarted)
}

fn state_after_kill(reason: &Reason) -> TaskState {
    match reason {
        Reason::Reclaimed => TaskState::Preempted,
        Reason::TimeLimit | Reason::GangFailed | Reason::GpuMemory | Reason::GpuIdle => {
            TaskState::Failed
        }
        _ if is_a_loss(reason) => TaskState::Lost,
        _ => TaskState::Killed,
    }
}

/// What the ending itself shows to have gone wrong, if anything did.
fn failure(
    allocation: &Allocation,
    ending: &Ending,
    agent: &AgentName,
) -> Option<(Reason, String)> {
    // These come first, since a task can exit 0 on SIGTERM, or after its child was killed for memory.
    if ending.oom_kills > 0 {
        return Some(out_of_memory(allocation, ending, agent));
    }
    if ending.intervention == Some(Intervention::Shutdown) {
        let message = format!(
            "Tender ended it because its launcher on {agent} was stopped, as it is when the \
             machine shuts down; launch it again"
        );
        return Some((Reason::MachineShutdown, message));
    }
    Some(match &ending.outcome {
        Outcome::Exited(0) => return None,
        Outcome::Exited(code) => {
            let hint = match (ending.measured.stderr_bytes, ending.measured.stderr_tail.is_empty())
            {
                (1.., _) => "see its stderr",
                (0, false) => "see what its terminal showed",
                (0, true) => "its stderr is empty",
            };
            let message = format!("the command exited with code {code}; {hint}");
            (Reason::ExitCode, message + &remark(ending))
        }
        Outcome::Signaled(signal) => (Reason::Signal, signal_message(*signal, ending, agent)),
        Outcome::NotRun { reason, message } => (reason.clone(), message.clone()),
        Outcome::NeverStarted => {
            let message = format!(
                "agent {agent} or its launcher stopped just before the launch, so nothing ran; \
                 launch it again"
            );
            (Reason::NeverStarted, message)
        }
        Outcome::Rebooted => {
            let message = format!(
                "{agent} was restarted or lost power before the task's end was recorded; launch \
                 it again"
            );
            (Reason::MachineShutdown, message)
        }
        Outcome::Unknown(cause) => {
            let message = format!(
                "its exit code is not known, because {cause}; see its output for how far it got"
            );
            (Reason::ExitUnknown, message)
        }
    })
}

fn out_of_memory(allocation: &Allocation, ending: &Ending, agent: &AgentName) -> (Reason, String) {
    let (limit, killed) = (format_mib(allocation.resources.mem_mib), ending.oom_kills);
    if ending.machine_ran_out {
        let message = format!(
            "{agent} ran out of memory, and the kernel killed {killed} of the task's processes, \
             though it was within its limit of {limit}; launch it again, and tell the operator"
        );
        return (Reason::MachineOutOfMemory, message);
    }
    let message = format!(
        "it ran out of memory: its limit is {limit}, and the kernel killed {killed} of its \
         processes; ask for more memory"
    );
    (Reason::OutOfMemory, message)
}

fn signal_message(number: i32, ending: &Ending, agent: &AgentName) -> String {
    use Signal::{SIGABRT, SIGBUS, SIGFPE, SIGHUP, SIGILL, SIGSEGV, SIGTRAP};
    let signal = Signal::try_from(number).ok();
    let name = signal.map(|signal| format!(" ({signal})")).unwrap_or_default();
    let origin = match (ending.intervention, signal) {
        (Some(Intervention::Warned { signal }), _) if signal == number => {
            "which Tender sent as the warning before its time limit; have the program handle it, \
             and start that with `exec` if a script wraps it"
                .to_owned()
        }
        (Some(Intervention::Signalled { signal }), _) if signal == number => {
            "which was sent with `tender signal`".to_owned()
        }
        (Some(Intervention::HungUp), Some(SIGHUP)) => format!("which Tender sent: {HUNG_UP}"),
        (_, Some(SIGABRT | SIGBUS | SIGFPE | SIGILL | SIGSEGV | SIGTRAP)) => {
            "which Tender did not send; the program crashed, so see its stderr".to_owned()
        }
        _ => format!(
            "which Tender did not send; see its stderr, and what else on {agent} could have sent it"
        ),
    };
    format!("the command was ended by signal {number}{name}, {origin}")
}

/// A sentence to add, on a signal of Tender's that may explain the end.
fn remark(ending: &Ending) -> String {
    let name = |number: i32| Signal::try_from(number).map_or("signal", Signal::as_str);
    match ending.intervention {
        Some(Intervention::Warned { signal }) => {
            format!(". Tender had sent it {} as the warning before its time limit", name(signal))
        }
        Some(Intervention::WarningWithheld { signal }) => {
            format!(
                ". The warning was not sent, since none of its processes handled {}",
                name(signal)
            )
        }
        Some(Intervention::Signalled { signal }) => {
            format!(". It had been sent {} with `tender signal`", name(signal))
        }
        Some(Intervention::HungUp) => format!(". Tender had sent it SIGHUP: {HUNG_UP}"),
        Some(Intervention::Shutdown) | None => String::new(),
    }
}
