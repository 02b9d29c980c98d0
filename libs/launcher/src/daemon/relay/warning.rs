//! Sends the warning signal to the processes that ask for it, since it would end any other: a
//! wrapping shell, `torchrun`, or a worker that loads data.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bus_schema::v1::Recipients;
use nix::sys::signal::Signal;
use tender_host::error::During;
use tender_host::machine::Account;
use tender_host::rights::as_user;
use tender_host::{HostError, process};

use super::{Relay, Task, log};
use crate::{Intervention, LaunchSpec};

/// How often the warning is tried again while no process handles it.
const WARNING_RETRY: Duration = Duration::from_secs(1);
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

impl Relay<'_> {
    pub(super) fn recipients(&self, to: Option<Recipients>) -> Result<Vec<u32>, HostError> {
        match (to, self.task.first.cgroup) {
            (Some(Recipients::Steps), _) => self.steps.pids(),
            (Some(Recipients::Command), _) => {
                let (mut all, leader) = (self.recipients(None)?, self.task.files.recorded_pid()?);
                all.retain(|&pid| Some(pid) == leader);
                Ok(all)
            }
            (None, Some(cgroup)) => cgroup.members(),
            (None, None) => {
                let own = self.task.files.recorded_pid()?.map_or(Ok(Vec::new()), process::family);
                Ok([own?, self.steps.pids()?].concat())
            }
        }
    }

    /// `false` means that no process asks for it yet.
    fn send_warning(&mut self, least: Interest) -> Result<bool, HostError> {
        let Some(warning) = &self.task.spec.process.warning else { return Ok(false) };
        let (number, to) = (warning.signal.number(), self.recipients(warning.to)?);
        let (signal, why) = (Signal::try_from(number), Intervention::Warned { signal: number });
        let is_sent = send_as(&self.task, to, signal.during(ACTION)?, least, why)?;
        self.is_warned |= is_sent;
        Ok(is_sent)
    }

    /// A program that is still starting gets the warning once it has set its handler.
    pub(super) fn warn(&mut self, now: Instant) -> Result<(), HostError> {
        let Some(warning) = &self.task.spec.process.warning else { return Ok(()) };
        let signal = warning.signal.number();
        // Until then its processes may be the container's runtime, which handles every signal.
        let is_set_up =
            self.task.first.keeper.map_or(Ok(true), |it| it.namespace().map(|it| it.is_some()))?;
        if is_set_up && self.send_warning(Interest::AnySignal)? {
            return Ok(());
        }
        self.warn_at = Some(now + WARNING_RETRY);
        self.task.files.record_intervention(Intervention::WarningWithheld { signal })
    }

    /// For a task that is preempted or requeued. SIGTERM on top of the warning would cut its checkpoint short.
    pub(super) fn warn_or_terminate(&mut self) -> Result<(), HostError> {
        let to = self.task.spec.process.warning.as_ref().and_then(|warning| warning.to);
        // Programs that are written for Slurm answer the warning with a requeue, and expect SIGTERM next.
        let is_repeat = to.is_some() && self.is_warned;
        let sent = if is_repeat { Ok(false) } else { self.send_warning(Interest::ThisSignal) };
        let spared = match sent {
            // The script must not go on as if its step had finished.
            Ok(true) if to == Some(Recipients::Steps) => self.steps.pids()?,
            Ok(true) => return Ok(()),
            _ => Vec::new(),
        };
        let mut others = self.recipients(None)?.into_iter().filter(|pid| !spared.contains(pid));
        others.try_for_each(|pid| process::signal(pid, Signal::SIGTERM)).and(sent.map(drop))
    }
}

/// One that was asked for goes to every process if none handles it, as it would from a shell.
pub(super) fn send_asked(task: &Task, to: Vec<u32>, signal: Signal) -> Result<(), HostError> {
    let asked = Intervention::Signalled { signal: signal as i32 };
    // A process needs no handler to be continued.
    if signal != Signal::SIGCONT && send_as(task, to.clone(), signal, Interest::ThisSignal, asked)?
    {
        return Ok(());
    }
    send_as(task, to, signal, Interest::None, asked).map(drop)
}

fn send_as(
    task: &Task,
    mut members: Vec<u32>,
    signal: Signal,
    least: Interest,
    why: Intervention,
) -> Result<bool, HostError> {
    let leader = task.files.recorded_pid()?;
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
