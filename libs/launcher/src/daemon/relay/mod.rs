//! A task's relay: a small process, forked by the launcher, that holds the far ends of the task's
//! stdin, stdout and stderr.
//!
//! It stays outside the task's cgroups and outlives both the agent and the launcher, so a task's
//! output, terminal and warning signal do too. It also starts the task's later steps, and
//! the tasks that follow it in its [slot](super::slots).

mod attached;
mod capture;
mod feed;
mod handle;
mod member;
mod news;
mod requests;
mod share;
mod source;
mod starting;
mod steps;
mod successors;
mod warning;

use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener, UnixStream};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, getpid, getppid};
use tender_host::error::{Action, Concern, During};
use tender_host::{HostError, process};

pub(super) use handle::{RelayExit, announce_extension, announce_termination, ask_to_warn};
pub(super) use successors::{Order, send_order};

use self::attached::AttachedStep;
use self::capture::{Capture, Destination};
use self::feed::Feed;
use self::member::Member;
use self::requests::Waiting;
use self::steps::Steps;
use super::child::Child;
use super::stdio::RelayEnds;
use super::sys::{self, log};
use crate::files::{Gaps, Output};
use crate::{Intervention, LaunchSpec, TaskFiles};

pub(super) const START: Action = Concern::Agent.action("start the relay for the task's output");
const BUFFER_BYTES: usize = 64 << 10;
const IDLE_CHECK: Duration = Duration::from_secs(5);
/// A task whose writer has been silent for so long would wait for its input for ever.
const WRITER_PATIENCE: Duration = Duration::from_secs(600);
/// The same for its live reader, and for that once the task has been asked to end.
const READER_PATIENCE: Duration = Duration::from_secs(600);
const LAST_READER_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub(super) struct Task<'a> {
    pub spec: &'a LaunchSpec,
    pub files: &'a TaskFiles,
    /// How its first step is started. The later ones differ only in their plan and their stdio.
    pub first: &'a Child<'a>,
}

/// The relay's side of a task.
pub(super) struct Streams {
    pub listener: UnixListener,
    pub ends: RelayEnds,
    pub output: Output,
}

/// Starts a task's relay, and returns its pid.
pub(super) fn spawn(task: Task, streams: Streams) -> Result<u32, HostError> {
    let Streams { listener, ends, output } = &streams;
    let mut kept = vec![listener.as_raw_fd(), output.stdout.as_raw_fd(), output.stderr.as_raw_fd()];
    kept.extend(ends.descriptors());
    kept.extend(task.first.keeper.iter().flat_map(|keeper| keeper.descriptors()));
    let parent = getpid();
    sys::fork_helper(c"task-relay", kept, || successors::serve(task, parent, streams)).during(START)
}

struct Relay<'a> {
    task: Task<'a>,
    /// The launcher that started us.
    parent: Pid,
    listener: UnixListener,
    /// Readable when a step has ended.
    exits: SignalFd,
    buffer: &'a mut [u8],
    feed: Feed,
    writer_heard: Option<Instant>,
    lost_input: bool,
    /// Stdout and stderr.
    outputs: [Capture<'a>; 2],
    reader_heard: Option<Instant>,
    reader_patience: Duration,
    recorded_gaps: Gaps,
    gaps_were_refused: bool,
    steps: Steps,
    waiting: Vec<Waiting>,
    warn_at: Option<Instant>,
    /// It has had its warning's signal, and has been asked to end.
    is_warned: bool,
    is_terminating: bool,
    /// When its time limit ends. The launcher sees to that, unless it has died.
    deadline: Option<Instant>,
    next_idle_check: Instant,
    finish_by: Option<Instant>,
    /// Held until we are done, which the launcher is waiting for.
    launcher: Option<UnixStream>,
    /// It has asked us to stand by for another task.
    stands_by: bool,
    /// If we started the task: the stream that its order came on, and its pid with the time to record that.
    orders: Option<UnixStream>,
    unrecorded_pid: Option<(u32, Instant)>,
}

impl<'a> Relay<'a> {
    fn new(
        task: Task<'a>,
        parent: Pid,
        streams: Streams,
        buffer: &'a mut [u8],
    ) -> Result<Self, HostError> {
        let Streams { listener, ends, output } = streams;
        let flags = SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC;
        let exits = SignalFd::with_flags(&SigSet::from(Signal::SIGCHLD), flags);
        let LaunchSpec { allocation, process } = task.spec;
        let now = Instant::now();
        let room = allocation.log_cap_bytes.unwrap_or(u64::MAX);
        let has_reader = process.live_output && process.output.is_none();
        let log_in = |file| Destination::Log { file, room };
        let stdout = match ends.output_slot {
            Some(slot) => {
                Destination::Own { slot, file: None, user: task.first.plan.user.as_ref() }
            }
            None => log_in(output.stdout),
        };
        Ok(Self {
            task,
            parent,
            listener,
            exits: exits.during("watch for the end of steps")?,
            buffer,
            feed: Feed::new(ends.stdin, ends.terminal),
            writer_heard: process.stdin.then_some(now),
            lost_input: false,
            outputs: [(Some(ends.stdout), stdout), (ends.stderr, log_in(output.stderr))]
                .map(|(end, to)| Capture::new(end, to, has_reader, process.pty.is_some())),
            reader_heard: process.live_output.then_some(now),
            reader_patience: READER_PATIENCE,
            recorded_gaps: Gaps::default(),
            gaps_were_refused: false,
            steps: Steps::default(),
            is_warned: false,
            is_terminating: false,
            waiting: Vec::new(),
            warn_at: warning::delay(task.spec).and_then(|delay| now.checked_add(delay)),
            deadline: allocation.time_limit.and_then(|limit| now.checked_add(limit)),
            next_idle_check: now + IDLE_CHECK,
            finish_by: None,
            launcher: None,
            stands_by: false,
            orders: None,
            unrecorded_pid: None,
        })
    }

    /// After an error the launcher takes the task's output for lost. Returns the launcher's stream if we
    /// may stand by.
    fn run(mut self) -> Result<Option<UnixStream>, HostError> {
        let hold = |name| UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(name)?);
        let marks =
            self.task.spec.allocation.marks.iter().map(hold).collect::<io::Result<Vec<_>>>();
        let _marks = marks.during("mark the task's GPUs as taken").map_err(log);
        let watcher = super::script::Watcher::start(self.task.first.plan, self.task.first.keeper)
            .map_err(log);
        while !self
            .finish_by
            .is_some_and(|by| self.steps.by_name.is_empty() || Instant::now() >= by)
        {
            self.take_turn()?;
        }
        drop(watcher);
        self.outputs.iter_mut().for_each(|output| output.drain(self.buffer));
        let of_the_task = self.outputs_of_the_task();
        self.outputs[..of_the_task].iter_mut().for_each(Capture::sync);
        self.outputs.iter_mut().for_each(|output| output.source.close());
        self.try_to_record_gaps();
        self.answer_waiting();
        while self.outputs.iter().any(|output| output.held_bytes() > 0) {
            self.take_turn()?;
        }
        self.record_gaps(true)?;
        // It is asked to stand by only after a success, whose last words nobody is shown.
        if !self.stands_by {
            self.record_tail().unwrap_or_else(log);
        }
        Ok(self.launcher.filter(|_| self.stands_by && self.steps.were_none()))
    }

    /// Beside an output file, the captured stderr holds only our own note, which is no loss.
    fn outputs_of_the_task(&self) -> usize {
        if self.task.first.plan.output.is_some() { 1 } else { 2 }
    }

    fn take_turn(&mut self) -> Result<(), HostError> {
        let [has_caller, has_exits, has_word] = self.wait()?;
        if has_word {
            self.hear_launcher();
        }
        self.record_pid(has_caller).unwrap_or_else(log);
        self.outputs.iter_mut().for_each(|output| output.pump(self.buffer));
        self.feed.pump();
        if has_exits {
            self.reap().unwrap_or_else(log);
        }
        self.steps.by_name.values_mut().for_each(|step| step.pump(self.buffer));
        if has_caller {
            self.accept().during("take a request").unwrap_or_else(log);
        }
        self.answer_waiting();
        let members = self.steps.by_name.values_mut().flat_map(|step| &mut step.members);
        members.for_each(Member::pass_end_on);
        // A step that waits may have its turn once another has been closed.
        if self.steps.by_name.extract_if(.., |_, step| step.is_over()).count() > 0 {
            self.answer_waiting();
        }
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
        let own = &self.outputs[..self.outputs_of_the_task()];
        let cut = [0, 1].map(|at| own.get(at).and_then(Capture::cut));
        let is_lost = |output: &Capture| output.is_lost || (!is_last && output.cut().is_some());
        let lost_output = own.iter().any(is_lost);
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
        if self.task.first.plan.output.is_some() || self.feed.is_terminal() {
            return self.task.files.record_tail(&stdout.last_words());
        }
        stderr.cut().map_or(Ok(()), |_| self.task.files.record_tail(&stderr.last_words()))
    }

    /// Whether there is a caller, whether a step has ended, and whether the launcher has a word for us.
    fn wait(&self) -> Result<[bool; 3], HostError> {
        let finish_by = self.finish_by.filter(|&by| by > Instant::now());
        let record_at = self.unrecorded_pid.map(|(_, at)| at);
        let own =
            [self.warn_at, finish_by, record_at, self.feed.next_check()].into_iter().flatten();
        let wake = own
            .chain(self.steps.by_name.values().filter_map(AttachedStep::next_check))
            .chain(self.waiting.iter().map(|waiting| waiting.until))
            .fold(self.next_idle_check, Instant::min);
        let millis = wake.saturating_duration_since(Instant::now()).as_micros().div_ceil(1000);
        let streams = [self.outputs[0].poll_fd(), self.outputs[1].poll_fd(), self.feed.poll_fd()];
        let mut fds: Vec<_> = [self.listener.as_fd(), self.exits.as_fd()]
            .into_iter()
            .chain(self.orders.as_ref().map(AsFd::as_fd))
            .map(|fd| PollFd::new(fd, PollFlags::POLLIN))
            .chain(streams.into_iter().flatten())
            .chain(self.steps.by_name.values().flat_map(AttachedStep::poll_fds))
            .collect();
        match poll(&mut fds, u16::try_from(millis).unwrap_or(u16::MAX)) {
            Ok(_) | Err(Errno::EINTR) => {
                let is_ready = |at: usize| fds[at].any() != Some(false);
                Ok([is_ready(0), is_ready(1), self.orders.is_some() && is_ready(2)])
            }
            Err(errno) => Err(HostError::os("wait for the task's output", errno)),
        }
    }

    fn reap(&mut self) -> Result<(), HostError> {
        let action = "collect a step's exit status";
        if self.exits.read_signal().during(action)?.is_some() {
            while let Some(reaped) = sys::reap().during(action)? {
                self.steps.on_reaped(reaped);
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
        if getppid() == self.parent {
            return Ok(());
        }
        let kill_at = self.deadline.and_then(|at| at.checked_add(self.task.spec.allocation.grace));
        if let Some((cgroup, _)) = self.task.first.cgroup.zip(kill_at.filter(|at| *at <= now)) {
            cgroup.kill().unwrap_or_else(log);
        }
        // With the launcher dead, nobody may ever tell us that the task has ended.
        if !self.task_lives()? {
            self.steps.by_name.values().for_each(AttachedStep::kill);
            self.finish_by.get_or_insert(now);
        }
        Ok(())
    }

    fn task_lives(&self) -> Result<bool, HostError> {
        Ok(match (self.task.first.cgroup, self.task.files.recorded_pid()?) {
            (Some(cgroup), _) => !cgroup.members()?.is_empty(),
            (None, Some(leader)) => process::start_time(leader)?.is_some(),
            (None, None) => false,
        })
    }

    /// A task that has had its warning gets another before its new limit.
    fn extend(&mut self, left: Duration) {
        /// Less than this is the same limit, told again.
        const LEAST: Duration = Duration::from_millis(500);
        let Some((old, new)) = self.deadline.zip(Instant::now().checked_add(left)) else { return };
        if new > old + LEAST {
            self.deadline = Some(new);
            let before = self.task.spec.process.warning.as_ref().map(|it| it.before_secs.into());
            self.warn_at = before.map(|before| new - left.min(before));
        }
    }
}
