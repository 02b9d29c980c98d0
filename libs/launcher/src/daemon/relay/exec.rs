//! One more command inside a running task. Its output is held only until its caller has read it.

use std::time::{Duration, Instant};

use nix::poll::PollFd;
use nix::sys::signal::Signal;
use tender_host::{HostError, process};

use super::feed::Feed;
use super::source::Source;
use super::{Task, log};
use crate::daemon::child::Child;
use crate::daemon::handshake::{Handshake, Report};
use crate::daemon::namespace::NamespaceKeeper;
use crate::daemon::plan::Plan;
use crate::daemon::stdio;
use crate::relay::{Answer, MAX_BYTES};
use crate::{Outcome, TerminalSize};

/// A caller that says nothing for so long has gone.
const CALLER_PATIENCE: Duration = Duration::from_secs(10);
const HANG_UP_GRACE: Duration = Duration::from_secs(2);
const WINDOW_BYTES: usize = MAX_BYTES / 2;

/// The part of an output that the caller has not given up yet.
struct Window {
    source: Source,
    start: u64,
    bytes: Vec<u8>,
}

impl Window {
    fn room(&self) -> usize {
        WINDOW_BYTES - self.bytes.len()
    }
}

enum Caller {
    Heard(Instant),
    Gone { kill_at: Option<Instant> },
}

pub(super) struct Exec {
    pid: u32,
    /// Read once the process has been reaped, which is when a failure to start matters.
    handshake: Option<Handshake>,
    outcome: Option<Outcome>,
    pub feed: Feed,
    outputs: [Window; 2],
    caller: Caller,
}

impl Exec {
    pub fn start(
        task: &Task,
        keeper: Option<&NamespaceKeeper>,
        argv: &[String],
        pty: Option<TerminalSize>,
        term: Option<&String>,
    ) -> Result<Self, HostError> {
        let mut spec = task.spec.clone();
        (spec.argv, spec.options.output, spec.options.script) = (argv.to_vec(), None, None);
        spec.env.extend(term.map(|term| ("TERM".to_owned(), term.clone())));
        let plan = Plan { joins: true, ..Plan::new(&spec, task.files)? };
        let (stdio, ends) = stdio::connect(true, pty, &plan)?;
        let Task { cgroup, inheritance, .. } = *task;
        let child = Child { plan: &plan, stdio: &stdio, cgroup, keeper, inheritance };
        let (pid, handshake) = child.spawn()?;
        let window = |end| Window { source: Source::new(end), start: 0, bytes: Vec::new() };
        Ok(Self {
            pid,
            handshake: Some(handshake),
            outcome: None,
            feed: Feed::new(ends.stdin, ends.terminal),
            outputs: [Some(ends.stdout), ends.stderr].map(window),
            caller: Caller::Heard(Instant::now()),
        })
    }

    pub fn poll_fds(&self) -> impl Iterator<Item = PollFd<'_>> {
        let hungry = self.outputs.iter().filter(|window| window.room() > 0);
        hungry.filter_map(|window| window.source.poll_fd()).chain(self.feed.poll_fd())
    }

    pub fn next_check(&self) -> Option<Instant> {
        let own = match self.caller {
            Caller::Heard(at) => Some(at + CALLER_PATIENCE),
            Caller::Gone { kill_at } => kill_at,
        };
        own.into_iter().chain(self.feed.next_check()).min()
    }

    /// `None` if it is too late for that.
    pub fn hear_caller(&mut self) -> Option<&mut Self> {
        let Caller::Heard(at) = &mut self.caller else { return None };
        *at = Instant::now();
        Some(self)
    }

    pub fn pump(&mut self, buffer: &mut [u8]) {
        let now = Instant::now();
        match self.caller {
            Caller::Heard(at) if now >= at + CALLER_PATIENCE => self.hang_up(),
            Caller::Gone { kill_at: Some(at) } if now >= at => {
                self.caller = Caller::Gone { kill_at: None };
                self.kill();
            }
            _ => {}
        }
        self.feed.pump();
        self.fill_windows(buffer);
    }

    /// `None` means that there is nothing to tell yet, and that the caller `may_wait`.
    pub fn read(
        &mut self,
        offsets: [u64; 2],
        may_wait: bool,
        buffer: &mut [u8],
    ) -> Option<(Answer, Vec<u8>)> {
        for (window, offset) in self.outputs.iter_mut().zip(offsets) {
            let done = offset.checked_sub(window.start);
            let Some(done) = done.filter(|&done| done <= window.bytes.len() as u64) else {
                let problem = format!("the output at offset {offset} is not held");
                return Some((Answer::Invalid(problem), Vec::new()));
            };
            window.bytes.drain(..done as usize);
            window.start = offset;
        }
        self.fill_windows(buffer);
        let [stdout, stderr] = &self.outputs;
        let drained = stdout.source.is_closed() && stderr.source.is_closed();
        let outcome = self.outcome.clone().filter(|_| drained);
        let bytes = [&stdout.bytes[..], &stderr.bytes].concat();
        let has_news = outcome.is_some() || !bytes.is_empty();
        let answer = Answer::Output { stdout_bytes: stdout.bytes.len(), outcome };
        (has_news || !may_wait).then_some((answer, bytes))
    }

    pub fn on_reaped(&mut self, pid: u32, outcome: &Outcome) {
        let Some(handshake) = self.handshake.take_if(|_| pid == self.pid) else { return };
        if matches!(self.caller, Caller::Gone { .. }) {
            // The last moment at which its group's number is sure to be its own.
            process::signal_group(pid, Signal::SIGKILL).unwrap_or_else(log);
        }
        self.outcome = Some(match handshake.finish() {
            Ok(Report::Executed | Report::DiedEarly) => outcome.clone(),
            Ok(Report::Failed(failure)) => failure,
            Err(error) => Outcome::SetupFailed(error),
        });
    }

    pub fn hang_up(&mut self) {
        self.caller = Caller::Gone { kill_at: Some(Instant::now() + HANG_UP_GRACE) };
        // Before stdin is closed, lest a cut input pass for a whole one.
        if self.outcome.is_none() {
            process::signal_group(self.pid, Signal::SIGHUP).unwrap_or_else(log);
        }
        self.feed.close();
        self.outputs.iter_mut().for_each(|window| window.source.close());
    }

    pub fn kill(&self) {
        if self.outcome.is_none() {
            // A very young process does not lead a group yet.
            process::signal(self.pid, Signal::SIGKILL).unwrap_or_else(log);
            process::signal_group(self.pid, Signal::SIGKILL).unwrap_or_else(log);
        }
    }

    pub fn is_over(&self) -> bool {
        self.outcome.is_some() && matches!(self.caller, Caller::Gone { .. })
    }

    fn fill_windows(&mut self, buffer: &mut [u8]) {
        for window in &mut self.outputs {
            while let room @ 1.. = window.room().min(buffer.len()) {
                let bytes = window.source.read(&mut buffer[..room]);
                window.bytes.extend(bytes);
                if bytes.is_empty() {
                    // What it left in the background may hold the pipe open for ever.
                    if self.outcome.is_some() {
                        window.source.close();
                    }
                    break;
                }
            }
        }
    }
}
