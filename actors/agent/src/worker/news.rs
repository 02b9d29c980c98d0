//! Turns what the launcher says into what the core is told.

use std::path::Path;
use std::time::Duration;

use bus_schema::task::TaskResult;
use bus_schema::v1::{Reason, TaskState};
use bus_schema::{AgentName, quote};
use nix::errno::Errno;
use tender_host::{Concern, HostError};
use tender_launcher::{self as launcher, Flaw, LaunchState};
use tracing::warn;

use super::agent_error;
use crate::core::{Ending, Outcome, Progress};

pub(super) const LAUNCHER_DIED: &str = "the launcher that started it died";

pub(super) fn progress(state: LaunchState, agent: &AgentName) -> Option<Progress> {
    match state {
        LaunchState::Starting => None,
        LaunchState::Running { .. } => Some(Progress::Started),
        LaunchState::Stuck { .. } => Some(Progress::Stuck),
        LaunchState::Ended(ending) => Some(ended(ending, agent)),
    }
}

pub(crate) fn outcome(outcome: launcher::Outcome, agent: &AgentName) -> Outcome {
    match outcome {
        launcher::Outcome::Exited { code } => Outcome::Exited(code),
        launcher::Outcome::Signaled { signal } => Outcome::Signaled(signal),
        launcher::Outcome::ExecFailed { errno, path, flaw } => {
            exec_failed(errno, &path, flaw, agent)
        }
        launcher::Outcome::SetupFailed(error) => setup_failed(&error, agent),
        launcher::Outcome::ExitUnknown => {
            Outcome::Unknown(format!("{LAUNCHER_DIED}, or its relay did during the start"))
        }
    }
}

pub(super) fn ended(ending: launcher::Ending, agent: &AgentName) -> Progress {
    let outcome = outcome(ending.outcome, agent);
    // The end of an output file is then some other run's.
    let has_run = !matches!(outcome, Outcome::NotRun { .. });
    Progress::Ended(Ending {
        outcome,
        oom_kills: ending.usage.oom_kills,
        machine_ran_out: ending.usage.machine_ran_out,
        intervention: ending.intervention,
        timed_out: ending.timed_out,
        lost_input: ending.lost_input,
        lost_output: ending.lost_output,
        measured: TaskResult {
            stderr_tail: if has_run { ending.stderr_tail } else { String::new() },
            stdout_bytes: ending.stdout_bytes,
            stderr_bytes: ending.stderr_bytes,
            peak_mem_mib: ending.usage.peak_memory_bytes.map(|bytes| bytes.div_ceil(1 << 20)),
            // To the nearest millisecond, or many brief tasks would add up to almost nothing.
            cpu_secs: ending
                .usage
                .cpu_time
                .map(|it| it.saturating_add(Duration::from_micros(500)).into()),
            run_secs: ending.run_time.map(Into::into),
            ..TaskResult::new(TaskState::Running)
        },
    })
}

fn exec_failed(errno: i32, program: &Path, flaw: Option<Flaw>, agent: &AgentName) -> Outcome {
    let (errno, program) = (Errno::from_raw(errno), program.to_string_lossy());
    let cause = match flaw {
        Some(flaw) => explain(&flaw),
        None => format!("{}; {}", errno.desc(), exec_remedy(errno, &program)),
    };
    let message = format!("cannot execute {} on {agent}: {cause}", quote(&program));
    Outcome::NotRun { reason: Reason::ExecFailed, message }
}

fn explain(flaw: &Flaw) -> String {
    match flaw {
        Flaw::CarriageReturn => "its first line ends in CR LF, as lines do on Windows, and the \
                                 carriage return spoils its `#!` line; convert it with `dos2unix`"
            .into(),
        Flaw::ByteOrderMark => "it begins with a byte order mark (BOM), which hides its `#!` \
                                line; save it as UTF-8 without one"
            .into(),
        Flaw::NoShebang => {
            "it names no interpreter; a script needs a first line such as `#!/bin/sh`".into()
        }
        Flaw::Interpreter { path } => format!(
            "the interpreter {} on its `#!` line is missing there, or cannot be executed; install \
             it, or name another",
            quote(path)
        ),
        Flaw::Loader { path } => format!(
            "its dynamic loader{} is missing there, so it was built for another system; build \
             it for this one, or run it in an image",
            path.as_ref().map(|path| format!(" {}", quote(path))).unwrap_or_default()
        ),
        Flaw::ForeignBinary => "it is not a program for that machine's processor and system; \
                                build it for those"
            .into(),
    }
}

fn exec_remedy(errno: Errno, program: &str) -> &'static str {
    match errno {
        Errno::ENOENT if program.contains('/') => "check that it exists there",
        Errno::ENOENT if program.contains(' ') => {
            "no shell reads the command, so give each argument apart, or use `sh -c`"
        }
        Errno::ENOENT => {
            "it is not on the task's PATH: install it there, or give its path, as in `./train.sh`"
        }
        Errno::EACCES => "check that it is a file that the task's user may execute (`chmod +x`)",
        Errno::ENOEXEC => "a script needs a first line such as `#!/bin/sh`",
        Errno::E2BIG => "shorten its arguments or its environment",
        _ => "check that it can be run there",
    }
}

fn setup_failed(error: &HostError, agent: &AgentName) -> Outcome {
    // A cgroup that may have no more children gives this too, but then there is a path.
    if error.errno == Some(Errno::EAGAIN as i32) && error.path.is_none() {
        let cause = format!(
            "Tender {error}: the machine has run out of process ids, or Tender has reached its \
             limit on processes (`TasksMax`, `pids.max`, `kernel.threads-max`)"
        );
        warn!(%agent, "a task could not start: {cause}");
        return agent_error(agent, cause);
    }
    let (reason, remedy) = match error.concern {
        Concern::Workdir => {
            (Reason::WorkdirUnusable, "name a folder that the task's user can enter there")
        }
        Concern::Volume => (
            Reason::VolumeUnusable,
            "name a source that the task's user can reach there, and a target of its kind",
        ),
        Concern::Container => {
            (Reason::ContainerFailed, "check the image, and run `tender doctor` there")
        }
        Concern::OutputFile => {
            (Reason::OutputUnusable, "name a file that the task's user can write there")
        }
        Concern::Account => {
            (Reason::AccountUnusable, "run the agent as root, or with --run-as its own user")
        }
        Concern::Command => (Reason::ExecFailed, "correct the command or its environment"),
        Concern::Agent => return agent_error(agent, error),
        Concern::Isolation => (Reason::IsolationFailed, "run `tender doctor` there"),
    };
    let message = format!("the command never ran: {agent} {error}; {remedy}");
    Outcome::NotRun { reason, message }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_brief_tasks_cpu_time_is_not_rounded_away() {
        let json = r#"{"outcome":{"exited":{"code":0}},"run_time":null,"stdout_bytes":0,
            "stderr_bytes":0,"stderr_tail":"","usage":{"oom_kills":0,"peak_memory_bytes":null,
            "cpu_time":{"secs":0,"nanos":800000}}}"#;
        let progress = ended(serde_json::from_str(json).unwrap(), &"n1".parse().unwrap());
        let Progress::Ended(ending) = progress else { panic!("{progress:?}") };
        assert_eq!(ending.measured.cpu_secs, Some(bus_schema::Seconds::from_millis(1)));
    }
}
