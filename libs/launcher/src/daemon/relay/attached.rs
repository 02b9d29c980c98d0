//! A later step of a task, or a connection to one of its ports, and the caller who is attached to that.
//! Its output is held only until the caller has read it.

use std::fs::File;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, TcpStream};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use bus_schema::task::ProcessSpec;
use nix::poll::PollFd;
use nix::sys::signal::Signal;
use tender_host::HostError;
use tender_host::error::During;
use tender_host::rights::as_user;

use super::feed::Feed;
use super::source::Source;
use super::{Task, log};
use crate::Outcome;
use crate::daemon::child::Child;
use crate::daemon::plan::Plan;
use crate::daemon::stdio;
use crate::daemon::step::Step;
use crate::daemon::sys::Reaped;
use crate::relay::{Answer, MAX_BYTES};

/// A caller that says nothing for so long has gone.
const CALLER_PATIENCE: Duration = Duration::from_secs(10);
const HANG_UP_GRACE: Duration = Duration::from_secs(2);
/// On loopback, only a listener whose queue is full takes longer, and the relay has other work.
const CONNECT_PATIENCE: Duration = Duration::from_millis(20);
const WINDOW_BYTES: usize = MAX_BYTES / 2;

/// The part of an output that the caller has not given up yet.
struct Window {
    source: Source,
    start: u64,
    bytes: Vec<u8>,
}

impl Window {
    fn new(end: Option<File>) -> Self {
        Self { source: Source::new(end), start: 0, bytes: Vec::new() }
    }

    fn room(&self) -> usize {
        WINDOW_BYTES - self.bytes.len()
    }
}

enum Caller {
    Heard(Instant),
    Gone { kill_at: Option<Instant> },
}

pub(super) struct AttachedStep {
    /// `None` for a connection.
    step: Option<Step>,
    /// A connection's, until the end of its input has been passed on.
    socket: Option<TcpStream>,
    pub feed: Feed,
    outputs: [Window; 2],
    caller: Caller,
}

impl AttachedStep {
    pub fn start(task: Task, process: &ProcessSpec) -> Result<Self, HostError> {
        let plan = Plan { joins: true, ..Plan::new(&task.spec.allocation, process, task.files)? };
        let (stdio, ends) = stdio::connect(&plan)?;
        Ok(Self {
            step: Some(Step::start(&Child { plan: &plan, stdio: &stdio, ..*task.first })?),
            socket: None,
            feed: Feed::new(ends.stdin, ends.terminal),
            outputs: [Some(ends.stdout), ends.stderr].map(Window::new),
            caller: Caller::Heard(Instant::now()),
        })
    }

    /// As the task's user, so that it reaches nothing that the task could not. `None` while the listener is busy.
    pub fn connect(task: Task, port: u16) -> Result<Option<Self>, HostError> {
        const ACTION: &str = "connect to that port on the task's machine";
        let to = |host: IpAddr| TcpStream::connect_timeout(&(host, port).into(), CONNECT_PATIENCE);
        let connect = || {
            to(Ipv4Addr::LOCALHOST.into())
                .or_else(|first| to(Ipv6Addr::LOCALHOST.into()).or(Err(first)))
        };
        let socket = match as_user(task.first.plan.user.as_ref(), connect).during(ACTION)? {
            Err(error) if error.kind() == std::io::ErrorKind::TimedOut => return Ok(None),
            other => other.during(ACTION)?,
        };
        socket.set_nonblocking(true).and(socket.set_nodelay(true)).during(ACTION)?;
        let end = || socket.try_clone().map(|it| File::from(OwnedFd::from(it))).during(ACTION);
        Ok(Some(Self {
            step: None,
            feed: Feed::new(Some(end()?), None),
            outputs: [Some(end()?), None].map(Window::new),
            socket: Some(socket),
            caller: Caller::Heard(Instant::now()),
        }))
    }

    pub fn is_connection(&self) -> bool {
        self.step.is_none()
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

    /// Closing our copy of a socket tells the other side nothing while its output is open.
    pub fn pass_end_on(&mut self) {
        let ended = self.socket.take_if(|_| self.feed.is_over());
        if let Some(Err(error)) = ended.map(|socket| socket.shutdown(Shutdown::Write))
            && error.kind() != io::ErrorKind::NotConnected
        {
            log(HostError::os("end a connection", error));
        }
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
        let outcome = match &self.step {
            _ if !drained => None,
            Some(step) => step.end().map(|(outcome, _)| outcome.clone()),
            None => Some(Outcome::Exited { code: 0 }),
        };
        let bytes = [&stdout.bytes[..], &stderr.bytes].concat();
        let has_news = outcome.is_some() || !bytes.is_empty();
        let answer = Answer::Output { stdout_bytes: stdout.bytes.len(), outcome };
        (has_news || !may_wait).then_some((answer, bytes))
    }

    pub fn has_pid(&self, pid: u32) -> bool {
        self.step.as_ref().is_some_and(|step| step.pid == pid && step.end().is_none())
    }

    pub fn on_reaped(&mut self, reaped: Reaped) {
        if matches!(self.caller, Caller::Gone { .. }) {
            // The last moment at which its group's number is sure to be its own.
            self.signal(Signal::SIGKILL);
        }
        if let Some(step) = &mut self.step {
            step.on_reaped(reaped);
        }
    }

    fn signal(&self, signal: Signal) {
        self.step.iter().for_each(|step| step.signal(signal).unwrap_or_else(log));
    }

    pub fn hang_up(&mut self) {
        self.caller = Caller::Gone { kill_at: Some(Instant::now() + HANG_UP_GRACE) };
        // Before stdin is closed, lest a cut input pass for a whole one.
        self.signal(Signal::SIGHUP);
        self.feed.close();
        self.outputs.iter_mut().for_each(|window| window.source.close());
    }

    pub fn kill(&self) {
        self.step.iter().for_each(|step| step.kill().unwrap_or_else(log));
    }

    pub fn is_over(&self) -> bool {
        self.step.as_ref().is_none_or(|step| step.end().is_some())
            && matches!(self.caller, Caller::Gone { .. })
    }

    fn fill_windows(&mut self, buffer: &mut [u8]) {
        for window in &mut self.outputs {
            while let room @ 1.. = window.room().min(buffer.len()) {
                let bytes = window.source.read(&mut buffer[..room]);
                window.bytes.extend(bytes);
                if bytes.is_empty() {
                    // What it left in the background may hold the pipe open for ever.
                    if self.step.as_ref().is_some_and(|step| step.end().is_some()) {
                        window.source.close();
                    }
                    break;
                }
            }
        }
    }
}
