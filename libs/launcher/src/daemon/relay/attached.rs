//! A later step of a task, and the caller who is attached to it. Its output is held only until that
//! caller has read it.

use std::time::{Duration, Instant};

use bus_schema::task::ProcessSpec;
use nix::poll::PollFd;
use nix::sys::signal::Signal;
use tender_host::HostError;

use super::feed::Feed;
use super::source::Source;
use super::{Task, log};
use crate::daemon::child::Child;
use crate::daemon::plan::Plan;
use crate::daemon::stdio;
use crate::daemon::step::Step;
use crate::daemon::sys::Reaped;
use crate::relay::{Answer, MAX_BYTES};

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

pub(super) struct AttachedStep {
    step: Step,
    pub feed: Feed,
    outputs: [Window; 2],
    caller: Caller,
}

impl AttachedStep {
    pub fn start(task: Task, process: &ProcessSpec) -> Result<Self, HostError> {
        let plan = Plan { joins: true, ..Plan::new(&task.spec.allocation, process, task.files)? };
        let (stdio, ends) = stdio::connect(&plan)?;
        let window = |end| Window { source: Source::new(end), start: 0, bytes: Vec::new() };
        Ok(Self {
            step: Step::start(&Child { plan: &plan, stdio: &stdio, ..*task.first })?,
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
        let outcome = self.step.end().filter(|_| drained).map(|(outcome, _)| outcome.clone());
        let bytes = [&stdout.bytes[..], &stderr.bytes].concat();
        let has_news = outcome.is_some() || !bytes.is_empty();
        let answer = Answer::Output { stdout_bytes: stdout.bytes.len(), outcome };
        (has_news || !may_wait).then_some((answer, bytes))
    }

    pub fn has_pid(&self, pid: u32) -> bool {
        self.step.pid == pid && self.step.end().is_none()
    }

    pub fn on_reaped(&mut self, reaped: Reaped) {
        if matches!(self.caller, Caller::Gone { .. }) {
            // The last moment at which its group's number is sure to be its own.
            self.step.signal(Signal::SIGKILL).unwrap_or_else(log);
        }
        self.step.on_reaped(reaped);
    }

    pub fn hang_up(&mut self) {
        self.caller = Caller::Gone { kill_at: Some(Instant::now() + HANG_UP_GRACE) };
        // Before stdin is closed, lest a cut input pass for a whole one.
        self.step.signal(Signal::SIGHUP).unwrap_or_else(log);
        self.feed.close();
        self.outputs.iter_mut().for_each(|window| window.source.close());
    }

    pub fn kill(&self) {
        self.step.kill().unwrap_or_else(log);
    }

    pub fn is_over(&self) -> bool {
        self.step.end().is_some() && matches!(self.caller, Caller::Gone { .. })
    }

    fn fill_windows(&mut self, buffer: &mut [u8]) {
        for window in &mut self.outputs {
            while let room @ 1.. = window.room().min(buffer.len()) {
                let bytes = window.source.read(&mut buffer[..room]);
                window.bytes.extend(bytes);
                if bytes.is_empty() {
                    // What it left in the background may hold the pipe open for ever.
                    if self.step.end().is_some() {
                        window.source.close();
                    }
                    break;
                }
            }
        }
    }
}
