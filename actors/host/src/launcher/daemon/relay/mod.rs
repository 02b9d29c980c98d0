//! A task's relay: a small process, forked by the launcher, that holds the far ends of the task's
//! stdin, stdout and stderr.
//!
//! It stays outside the task's cgroups and outlives both the agent and the launcher, so a task's
//! output, terminal and warning signal do too.

mod capture;
mod exec;
mod feed;
mod handle;
mod requests;
mod source;
mod tail;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, getppid};

pub(super) use handle::{Farewell, announce_termination, spawn};

use self::capture::Capture;
use self::exec::Exec;
use self::feed::Feed;
use self::requests::Waiting;
use super::plan::{Inheritance, Plan};
use super::stdio::RelayEnds;
use super::sys;
use crate::cgroup::TaskCgroup;
use crate::error::During;
use crate::launcher::files::Output;
use crate::launcher::{LaunchSpec, TaskFiles};
use crate::{StepError, process};

const BUFFER_BYTES: usize = 64 << 10;
const IDLE_CHECK: Duration = Duration::from_secs(5);
/// A task whose writer has been silent for so long would wait for its input for ever.
const WRITER_PATIENCE: Duration = Duration::from_secs(600);

#[derive(Clone, Copy)]
pub(super) struct Task<'a> {
    pub spec: &'a LaunchSpec,
    pub plan: &'a Plan,
    pub files: &'a TaskFiles,
    pub cgroup: Option<&'a TaskCgroup>,
    pub inheritance: &'a Inheritance,
}

struct Relay<'a> {
    task: Task<'a>,
    parent: Pid,
    listener: UnixListener,
    exits: SignalFd,
    feed: Feed,
    writer_heard: Option<Instant>,
    stdout: Capture,
    stderr: Capture,
    execs: BTreeMap<String, Exec>,
    waiting: Vec<Waiting>,
    warn_at: Option<Instant>,
    next_idle_check: Instant,
    finish_by: Option<Instant>,
    /// Held until our exit, which the launcher is waiting for.
    launcher: Option<UnixStream>,
    buffer: Vec<u8>,
}

impl<'a> Relay<'a> {
    fn new(
        task: Task<'a>,
        parent: Pid,
        listener: UnixListener,
        ends: RelayEnds,
        output: Output,
    ) -> Result<Self, StepError> {
        // So that whoever kills the launcher by its name spares the tasks' output.
        process::rename(c"task-relay").unwrap_or_else(log);
        let flags = SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC;
        let exits = SignalFd::with_flags(&SigSet::from(Signal::SIGCHLD), flags);
        let (now, options) = (Instant::now(), &task.spec.options);
        Ok(Self {
            task,
            parent,
            listener,
            exits: exits.during("watch for the end of commands")?,
            feed: Feed::new(ends.stdin, ends.terminal),
            writer_heard: options.stdin.then_some(now),
            stdout: Capture::new("stdout", Some(ends.stdout), output.stdout, options.log_cap_bytes),
            stderr: Capture::new("stderr", ends.stderr, output.stderr, options.log_cap_bytes),
            execs: BTreeMap::new(),
            waiting: Vec::new(),
            warn_at: options.warning.and_then(|warning| now.checked_add(warning.after)),
            next_idle_check: now + IDLE_CHECK,
            finish_by: None,
            launcher: None,
            buffer: vec![0; BUFFER_BYTES],
        })
    }

    fn run(mut self) -> Result<(), StepError> {
        while !self.finish_by.is_some_and(|by| self.execs.is_empty() || Instant::now() >= by) {
            self.wait()?;
            self.stdout.pump(&mut self.buffer);
            self.stderr.pump(&mut self.buffer);
            self.feed.pump();
            self.reap().unwrap_or_else(log);
            self.execs.values_mut().for_each(|exec| exec.pump(&mut self.buffer));
            self.accept().during("take a request").unwrap_or_else(log);
            self.answer_waiting();
            self.execs.retain(|_, exec| !exec.is_over());
            self.on_time(Instant::now()).unwrap_or_else(log);
        }
        self.stdout.drain(&mut self.buffer);
        self.stderr.drain(&mut self.buffer);
        self.record_tail()
    }

    fn wait(&self) -> Result<(), StepError> {
        let own = [self.warn_at, self.finish_by, self.feed.next_check()].into_iter().flatten();
        let wake = own
            .chain(self.execs.values().filter_map(Exec::next_check))
            .chain(self.waiting.iter().map(|waiting| waiting.until))
            .fold(self.next_idle_check, Instant::min);
        let millis = wake.saturating_duration_since(Instant::now()).as_micros().div_ceil(1000);
        let streams =
            [self.stdout.source.poll_fd(), self.stderr.source.poll_fd(), self.feed.poll_fd()];
        let mut fds: Vec<_> = [self.listener.as_fd(), self.exits.as_fd()]
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN))
            .into_iter()
            .chain(streams.into_iter().flatten())
            .chain(self.execs.values().flat_map(Exec::poll_fds))
            .collect();
        match poll(&mut fds, u16::try_from(millis).unwrap_or(u16::MAX)) {
            Ok(_) | Err(Errno::EINTR) => Ok(()),
            Err(errno) => Err(StepError::os("wait for the task's output", errno)),
        }
    }

    fn reap(&mut self) -> Result<(), StepError> {
        let step = "collect a command's exit status";
        if self.exits.read_signal().during(step)?.is_some() {
            while let Some(reaped) = sys::reap().during(step)? {
                self.execs
                    .values_mut()
                    .for_each(|exec| exec.on_reaped(reaped.pid, &reaped.outcome));
            }
        }
        Ok(())
    }

    fn on_time(&mut self, now: Instant) -> Result<(), StepError> {
        if self.warn_at.take_if(|at| *at <= now).is_some() && self.finish_by.is_none() {
            self.warn()?;
        }
        if now < self.next_idle_check {
            return Ok(());
        }
        self.next_idle_check = now + IDLE_CHECK;
        if self.writer_heard.take_if(|at| now - *at >= WRITER_PATIENCE).is_some() {
            self.feed.close();
            if self.feed.is_terminal() {
                // Closing the last copy of our side hangs the terminal up.
                self.stdout.source.close();
            }
        }
        // With the launcher dead, nobody may ever tell us that the task has ended.
        if getppid() != self.parent && !self.task_lives()? {
            self.execs.values().for_each(Exec::kill);
            self.finish_by.get_or_insert(now);
        }
        Ok(())
    }

    fn task_lives(&self) -> Result<bool, StepError> {
        Ok(match (self.task.cgroup, self.task.files.recorded_pid()?) {
            (Some(cgroup), _) => !cgroup.members()?.is_empty(),
            (None, Some(leader)) => process::start_time(leader)?.is_some(),
            (None, None) => false,
        })
    }

    fn warn(&self) -> Result<(), StepError> {
        let Some(warning) = self.task.spec.options.warning else { return Ok(()) };
        let signal = Signal::try_from(warning.signal).during("send the warning signal")?;
        let leader = self.task.files.recorded_pid()?;
        let Some(cgroup) = self.task.cgroup else {
            return leader.map_or(Ok(()), |leader| process::signal_group(leader, signal));
        };
        let mut members = cgroup.members()?;
        // A script must hear it before the end of the program under it lets the script run on.
        members.sort_by_key(|&pid| (Some(pid) != leader, pid));
        members.dedup();
        members.into_iter().try_for_each(|pid| process::signal(pid, signal))
    }
}

/// To the launcher's log.
fn log(problem: impl Display) {
    let line = format!("relay {}: {problem}\n", std::process::id());
    // The task depends on us, so a log that fails, with nowhere left to say so, must not end us.
    match std::io::stderr().write_all(line.as_bytes()) {
        Ok(()) | Err(_) => {}
    }
}
