//! A task's relay: a small process, forked by the launcher, that holds the far ends of the task's
//! stdin, stdout and stderr.
//!
//! It stays outside the task's cgroups and outlives both the agent and the launcher, so a task's
//! output, terminal and warning signal do too. For a plain task it also creates the process, as the
//! launcher's child.

mod capture;
mod exec;
mod feed;
mod handle;
mod life;
mod line;
mod pool;
mod requests;
mod source;
mod warning;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener, UnixStream};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::unistd::getppid;

pub(super) use handle::{Farewell, Handle, announce_termination};
pub(super) use pool::{Birth, Relays};

use self::capture::{Capture, Destination};
use self::exec::Exec;
use self::feed::Feed;
use self::life::Life;
use self::line::Heard;
use self::requests::Waiting;
use super::namespace::NamespaceKeeper;
use super::plan::{Inheritance, Plan};
use super::stdio::RelayEnds;
use super::sys::{self, log};
use crate::files::{Gaps, Output};
use crate::relay::SOCKET_NAME;
use crate::{Intervention, LaunchSpec, TaskFiles, Warning, wire};
use tender_host::cgroup::TaskCgroup;
use tender_host::error::During;
use tender_host::{HostError, process};

const BUFFER_BYTES: usize = 64 << 10;
const IDLE_CHECK: Duration = Duration::from_secs(5);
/// Only a later launcher and the warning need the pid's file, so most short tasks are spared one.
const PID_LINGER: Duration = Duration::from_millis(100);
/// How often the warning is tried again while no process handles it.
const WARNING_RETRY: Duration = Duration::from_secs(1);
/// A task whose writer has been silent for so long would wait for its input for ever.
const WRITER_PATIENCE: Duration = Duration::from_secs(600);
/// The same for its live reader, and for that once the task has been asked to end.
const READER_PATIENCE: Duration = Duration::from_secs(600);
const LAST_READER_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub(super) struct Task<'a> {
    pub spec: &'a LaunchSpec,
    pub plan: &'a Plan,
    pub files: &'a TaskFiles,
    pub cgroup: Option<&'a TaskCgroup>,
    pub inheritance: &'a Inheritance,
}

/// The descriptors that a relay holds for one task.
struct Gear {
    listener: UnixListener,
    output: Output,
}

impl Gear {
    fn new(files: &TaskFiles, output: Output) -> Result<Self, HostError> {
        // Connecting needs write permission, which our umask keeps from everyone else.
        let listener =
            wire::with_socket_path(life::START, &files.folder, SOCKET_NAME, UnixListener::bind)?;
        listener.set_nonblocking(true).during(life::START)?;
        Ok(Self { listener, output })
    }

    fn descriptors(&self) -> [RawFd; 3] {
        [self.listener.as_raw_fd(), self.output.stdout.as_raw_fd(), self.output.stderr.as_raw_fd()]
    }
}

struct Relay<'a> {
    task: Task<'a>,
    life: &'a mut Life,
    listener: UnixListener,
    keeper: Option<NamespaceKeeper>,
    feed: Feed,
    writer_heard: Option<Instant>,
    lost_input: bool,
    /// Stdout and stderr.
    outputs: [Capture<'a>; 2],
    reader_heard: Option<Instant>,
    reader_patience: Duration,
    recorded_gaps: Gaps,
    gaps_were_refused: bool,
    execs: BTreeMap<String, Exec>,
    waiting: Vec<Waiting>,
    warn_at: Option<Instant>,
    /// When its time limit and its grace are over. The launcher sees to that, unless it has died.
    kill_at: Option<Instant>,
    /// Of the process that we created, and when it is to be recorded at the latest.
    unrecorded_pid: Option<(u32, Instant)>,
    next_idle_check: Instant,
    finish_by: Option<Instant>,
    /// Held until we are done, which the launcher is waiting for.
    launcher: Option<UnixStream>,
}

impl<'a> Relay<'a> {
    /// `began` is when the launch reached us, which a slow exec leaves well in the past.
    fn new(
        task: Task<'a>,
        Gear { listener, output }: Gear,
        ends: RelayEnds,
        keeper: Option<NamespaceKeeper>,
        life: &'a mut Life,
        began: Instant,
    ) -> Self {
        let (now, options) = (Instant::now(), &task.spec.options);
        let room = options.log_cap_bytes.unwrap_or(u64::MAX);
        let log_in = |file| Destination::Log { file, room };
        let stdout = match ends.output_slot {
            Some(slot) => Destination::Own { slot, file: None, user: task.plan.user.as_ref() },
            None => log_in(output.stdout),
        };
        Self {
            task,
            life,
            listener,
            keeper,
            feed: Feed::new(ends.stdin, ends.terminal),
            writer_heard: options.stdin.then_some(now),
            lost_input: false,
            outputs: [(Some(ends.stdout), stdout), (ends.stderr, log_in(output.stderr))]
                .map(|(end, to)| Capture::new(end, to, options.live_output)),
            reader_heard: options.live_output.then_some(now),
            reader_patience: READER_PATIENCE,
            recorded_gaps: Gaps::default(),
            gaps_were_refused: false,
            execs: BTreeMap::new(),
            waiting: Vec::new(),
            warn_at: options.warning.and_then(|warning| began.checked_add(warning.after)),
            kill_at: (options.time_limit)
                .and_then(|limit| began.checked_add(limit.saturating_add(options.grace))),
            unrecorded_pid: None,
            next_idle_check: now + IDLE_CHECK,
            finish_by: None,
            launcher: None,
        }
    }

    fn with_unrecorded(self, pid: u32) -> Self {
        Self { unrecorded_pid: Some((pid, Instant::now() + PID_LINGER)), ..self }
    }

    /// After an error the launcher takes the task's output for lost.
    fn run(mut self) -> Result<(), HostError> {
        let hold = |name| UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?);
        let marks = self.task.spec.options.marks.iter().map(hold).collect::<io::Result<Vec<_>>>();
        let _marks = marks.during("mark the task's GPUs as taken").map_err(log);
        let watcher =
            super::script::Watcher::start(self.task.plan, self.keeper.as_ref()).map_err(log);
        while !self.finish_by.is_some_and(|by| self.execs.is_empty() || Instant::now() >= by) {
            self.take_turn()?;
        }
        drop(watcher);
        self.outputs.iter_mut().for_each(|output| output.drain(&mut self.life.buffer));
        // Only a relay with nothing left over serves another task.
        let is_drained = self.outputs.iter().all(|output| output.source.is_closed());
        self.outputs.iter_mut().for_each(|output| output.source.close());
        self.try_to_record_gaps();
        self.answer_waiting();
        while self.outputs.iter().any(|output| output.held_bytes() > 0) {
            self.take_turn()?;
        }
        self.record_gaps(true)?;
        self.record_tail().unwrap_or_else(log);
        self.life
            .line
            .take_if(|_| !is_drained || !self.execs.is_empty() || self.launcher.is_some());
        Ok(())
    }

    fn take_turn(&mut self) -> Result<(), HostError> {
        self.record_pid_if_due(Instant::now()).unwrap_or_else(log);
        let [has_caller, has_exits, has_word] = self.wait()?;
        self.outputs.iter_mut().for_each(|output| output.pump(&mut self.life.buffer));
        self.feed.pump();
        if has_exits {
            self.reap().unwrap_or_else(log);
        }
        self.execs.values_mut().for_each(|exec| exec.pump(&mut self.life.buffer));
        if has_caller {
            self.accept().during("take a request").unwrap_or_else(log);
        }
        if has_word {
            self.hear_launcher().unwrap_or_else(log);
        }
        self.answer_waiting();
        self.execs.retain(|_, exec| !exec.is_over());
        self.on_time(Instant::now()).unwrap_or_else(log);
        self.try_to_record_gaps();
        Ok(())
    }

    /// A full disk may refuse even this, which must not end a task that we serve.
    fn try_to_record_gaps(&mut self) {
        if let Err(error) = self.record_gaps(false)
            && !std::mem::replace(&mut self.gaps_were_refused, true)
        {
            log(error);
        }
    }

    /// Until the last time, output that is held counts as lost, since we may die with it.
    fn record_gaps(&mut self, is_last: bool) -> Result<(), HostError> {
        let cut = self.outputs.each_ref().map(Capture::cut);
        let is_lost = |output: &Capture| output.is_lost || (!is_last && output.cut().is_some());
        let lost_output = self.outputs.iter().any(is_lost);
        let gaps = Gaps { cut, lost_input: self.lost_input, lost_output };
        let outline = |it: Gaps| (it.cut.map(|cut| cut.is_some()), it.lost_input, it.lost_output);
        if outline(gaps) != outline(self.recorded_gaps) || (is_last && gaps != self.recorded_gaps) {
            self.task.files.record_gaps(gaps)?;
            self.recorded_gaps = gaps;
        }
        Ok(())
    }

    /// Its last words, if its captured stderr does not end with them.
    fn record_tail(&self) -> Result<(), HostError> {
        let [stdout, stderr] = &self.outputs;
        if self.task.plan.output.is_some() || self.feed.is_terminal() {
            return self.task.files.record_tail(&stdout.tail);
        }
        stderr.cut().map_or(Ok(()), |_| self.task.files.record_tail(&stderr.tail))
    }

    fn record_pid_if_due(&mut self, now: Instant) -> Result<(), HostError> {
        let is_needed = self.life.line.is_none() || self.warn_at.is_some();
        let due = self.unrecorded_pid.take_if(|(_, by)| is_needed || *by <= now);
        due.map_or(Ok(()), |(pid, _)| self.task.files.record_pid(pid))
    }

    fn hear_launcher(&mut self) -> Result<(), HostError> {
        let Some(line) = self.life.line.take() else { return Ok(()) };
        match line.listen().during("hear from the launcher")? {
            Heard::Nothing | Heard::Born(_) => {}
            Heard::Finished => self.finish(),
            Heard::HungUp => return Ok(()),
        }
        self.life.line = Some(line);
        Ok(())
    }

    /// Whether there is a caller, a child that has ended, and word from the launcher.
    fn wait(&self) -> Result<[bool; 3], HostError> {
        let finish_by = self.finish_by.filter(|&by| by > Instant::now());
        let own = [self.warn_at, finish_by, self.feed.next_check()].into_iter().flatten();
        let wake = own
            .chain(self.unrecorded_pid.map(|(_, by)| by))
            .chain(self.execs.values().filter_map(Exec::next_check))
            .chain(self.waiting.iter().map(|waiting| waiting.until))
            .fold(self.next_idle_check, Instant::min);
        let millis = wake.saturating_duration_since(Instant::now()).as_micros().div_ceil(1000);
        let streams = [self.outputs[0].poll_fd(), self.outputs[1].poll_fd(), self.feed.poll_fd()];
        let line = self.life.line.as_ref().map(AsFd::as_fd);
        let watched = [Some(self.listener.as_fd()), Some(self.life.exits.as_fd()), line];
        let mut fds: Vec<_> = (watched.into_iter().flatten())
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN))
            .chain(streams.into_iter().flatten())
            .chain(self.execs.values().flat_map(Exec::poll_fds))
            .collect();
        match poll(&mut fds, u16::try_from(millis).unwrap_or(u16::MAX)) {
            Ok(_) | Err(Errno::EINTR) => {
                Ok([0, 1, 2].map(|at| watched[at].is_some() && fds[at].any() != Some(false)))
            }
            Err(errno) => Err(HostError::os("wait for the task's output", errno)),
        }
    }

    fn reap(&mut self) -> Result<(), HostError> {
        let action = "collect a command's exit status";
        if self.life.exits.read_signal().during(action)?.is_some() {
            while let Some(reaped) = sys::reap().during(action)? {
                self.execs
                    .values_mut()
                    .for_each(|exec| exec.on_reaped(reaped.pid, &reaped.outcome));
            }
        }
        Ok(())
    }

    fn on_time(&mut self, now: Instant) -> Result<(), HostError> {
        if self.warn_at.take_if(|at| *at <= now).is_some() && self.finish_by.is_none() {
            self.warn(now)?;
        }
        if now < self.next_idle_check {
            return Ok(());
        }
        self.next_idle_check = now + IDLE_CHECK;
        if self.reader_heard.take_if(|at| now - *at >= self.reader_patience).is_some() {
            self.outputs.iter_mut().for_each(Capture::give_up_reader);
        }
        if self.writer_heard.take_if(|at| now - *at >= WRITER_PATIENCE).is_some() {
            // What has all arrived stays for the task, however late that reads it.
            if self.feed.is_terminal() || !self.feed.is_closed() {
                self.lost_input |= !self.feed.is_terminal();
                self.feed.close();
            }
            if self.feed.is_terminal() {
                // Closing the last copy of our side hangs the terminal up.
                self.outputs[0].source.close();
                self.task.files.record_intervention(Intervention::HungUp)?;
            }
        }
        if getppid() == self.life.parent {
            return Ok(());
        }
        if let Some((cgroup, _)) = self.task.cgroup.zip(self.kill_at.filter(|at| *at <= now)) {
            cgroup.kill().unwrap_or_else(log);
        }
        // With the launcher dead, nobody may ever tell us that the task has ended.
        if !self.task_lives()? {
            self.execs.values().for_each(Exec::kill);
            self.finish_by.get_or_insert(now);
        }
        Ok(())
    }

    fn task_lives(&self) -> Result<bool, HostError> {
        Ok(match (self.task.cgroup, self.task.files.recorded_pid()?) {
            (Some(cgroup), _) => !cgroup.members()?.is_empty(),
            (None, Some(leader)) => process::start_time(leader)?.is_some(),
            (None, None) => false,
        })
    }

    /// A program that is still starting gets the warning once it has set its handler.
    fn warn(&mut self, now: Instant) -> Result<(), HostError> {
        let Some(Warning { signal, .. }) = self.task.spec.options.warning else { return Ok(()) };
        // Until then its processes may be the container's runtime, which handles every signal.
        let is_set_up =
            self.keeper.as_ref().map_or(Ok(true), |it| it.namespace().map(|it| it.is_some()))?;
        if is_set_up && warning::send(&self.task, signal)? {
            return Ok(());
        }
        self.warn_at = Some(now + WARNING_RETRY);
        self.task.files.record_intervention(Intervention::WarningWithheld { signal })
    }
}
