//! Sends the warning signal to the processes that ask for it, since it would end any other: a
//! wrapping shell, `torchrun`, or a worker that loads data.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use nix::sys::signal::Signal;
use tender_host::error::During;
use tender_host::machine::Account;
use tender_host::rights::as_user;
use tender_host::{HostError, process};

use super::{Task, log};
use crate::{Intervention, LaunchSpec};

const ACTION: &str = "send a signal to the task";

/// How much a process wants a signal. It goes to those of the task that want it most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Interest {
    None,
    /// It takes every signal, which says nothing of this one. Bash does so to run an EXIT trap
    /// before it dies, and an init to pass the signal on to a child that may die of it.
    AnySignal,
    ThisSignal,
}

/// From the launch to the warning, if there is to be one.
pub(super) fn delay(spec: &LaunchSpec) -> Option<Duration> {
    let before = Duration::from(spec.process.warning.as_ref()?.before_secs);
    let limit = spec.allocation.time_limit?;
    // At the very start it would end a task that has had no time to catch it.
    Some(if before < limit { limit - before } else { limit / 2 })
}

fn members(task: &Task) -> Result<Vec<u32>, HostError> {
    match task.first.cgroup {
        Some(cgroup) => cgroup.members(),
        None => task.files.recorded_pid()?.map_or(Ok(Vec::new()), process::family),
    }
}

/// For a task that is preempted. SIGTERM on top of the warning would cut its checkpoint short.
pub(super) fn send_or_terminate(task: &Task) -> Result<(), HostError> {
    let signal = task.spec.process.warning.as_ref().map(|warning| warning.signal.number());
    let sent = signal.map_or(Ok(false), |signal| send_to(task, signal, Interest::ThisSignal));
    if !matches!(sent, Ok(true)) {
        members(task)?.into_iter().try_for_each(|pid| process::signal(pid, Signal::SIGTERM))?;
    }
    sent.map(drop)
}

/// `false` means that no process asks for it yet.
pub(super) fn send(task: &Task, signal: i32) -> Result<bool, HostError> {
    send_to(task, signal, Interest::AnySignal)
}

/// One that was asked for goes to every process if none handles it, as it would from a shell.
pub(super) fn send_asked(task: &Task, number: i32) -> Result<(), HostError> {
    let (signal, asked) =
        (Signal::try_from(number).during(ACTION)?, Intervention::Signalled { signal: number });
    // A process needs no handler to be continued.
    if signal != Signal::SIGCONT && send_as(task, signal, Interest::ThisSignal, asked)? {
        return Ok(());
    }
    send_as(task, signal, Interest::None, asked).map(drop)
}

fn send_to(task: &Task, signal: i32, least: Interest) -> Result<bool, HostError> {
    send_as(task, Signal::try_from(signal).during(ACTION)?, least, Intervention::Warned { signal })
}

fn send_as(
    task: &Task,
    signal: Signal,
    least: Interest,
    why: Intervention,
) -> Result<bool, HostError> {
    let leader = task.files.recorded_pid()?;
    let mut members = members(task)?;
    // A script must hear it before the end of the program under it lets the script run on.
    members.sort_by_key(|&pid| (Some(pid) != leader, pid));
    members.dedup();
    let user = task.first.plan.user.as_ref();
    let interests: Vec<_> = members.iter().map(|&pid| interest(pid, signal, user)).collect();
    let Some(&most) = interests.iter().max().filter(|&&most| most >= least) else {
        return Ok(false);
    };
    task.files.record_intervention(why).unwrap_or_else(log);
    for (pid, _) in
        members.into_iter().zip(interests).filter(|&(_, it)| it == most || least == Interest::None)
    {
        let is_stopped = process::is_stopped(pid)?;
        process::signal(pid, signal)?;
        if is_stopped && !matches!(signal, Signal::SIGSTOP | Signal::SIGTSTP) {
            process::signal(pid, Signal::SIGCONT)?;
        }
    }
    Ok(true)
}

/// A process or thread whose files cannot be read has just ended.
fn interest(pid: u32, signal: Signal, user: Option<&Account>) -> Interest {
    // These cannot be handled, so whoever names one means it.
    if matches!(signal, Signal::SIGKILL | Signal::SIGSTOP) {
        return Interest::ThisSignal;
    }
    let listing = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let threads: Vec<_> = listing.filter_map(|entry| Thread::read(entry.path())).collect();
    let Some(caught) = threads.first().map(|thread| thread.caught) else { return Interest::None };
    // A signal that is not caught ends the process unless every thread holds it back.
    let held = threads.iter().fold(u64::MAX, |held, thread| held & thread.held(user));
    let wants = |signal| (caught | held) & bit(signal) != 0;
    // Go's runtime catches them all too, SIGURG among them, and comes to no harm.
    let wants_all = wants(Signal::SIGVTALRM) && wants(Signal::SIGSYS);
    match wants(signal) {
        false => Interest::None,
        true if wants_all && caught & bit(Signal::SIGURG) == 0 => Interest::AnySignal,
        true => Interest::ThisSignal,
    }
}

fn bit(signal: Signal) -> u64 {
    1 << (signal as i32 - 1)
}

struct Thread {
    dir: PathBuf,
    is_asleep: bool,
    caught: u64,
    blocked: u64,
}

impl Thread {
    fn read(dir: PathBuf) -> Option<Self> {
        let status = fs::read(dir.join("status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        let mask = |name| u64::from_str_radix(field(name)?, 16).ok();
        let state = field("State:").filter(|state| !state.starts_with(['Z', 'X']))?;
        let is_asleep = state.starts_with('S');
        Some(Self { dir, is_asleep, caught: mask("SigCgt:")?, blocked: mask("SigBlk:")? })
    }

    /// The signals that it keeps for `sigwait`, `signalfd` or `sigpending`.
    fn held(&self, user: Option<&Account>) -> u64 {
        // Shells and C libraries block everything for the moment that it takes to start a program.
        if self.blocked & bit(Signal::SIGSEGV) != 0 && !self.is_asleep {
            return 0;
        }
        // While it sleeps in `sigwait`, the kernel shows the signals that it waits for as unblocked.
        // In a container, only its own user may see where it sleeps, and nobody what it waits for.
        let place = as_user(user, || fs::read_to_string(self.dir.join("wchan")));
        match place {
            Ok(Ok(place)) if place.contains("sigtimedwait") => {
                self.blocked | awaited(&self.dir).unwrap_or(u64::MAX)
            }
            _ => self.blocked,
        }
    }
}

/// The set to which the first argument of the thread's system call points.
fn awaited(thread: &Path) -> Option<u64> {
    let call = fs::read_to_string(thread.join("syscall")).ok()?;
    let address = call.split(' ').nth(1)?.strip_prefix("0x")?;
    let (address, mut set) = (u64::from_str_radix(address, 16).ok()?, [0; 8]);
    File::open(thread.join("mem")).ok()?.read_exact_at(&mut set, address).ok()?;
    Some(u64::from_ne_bytes(set))
}
