//! Passes input to a process: in order, once, and no faster than it reads.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use bus_schema::v1::TerminalSize;
use nix::poll::{PollFd, PollFlags};
use tender_host::HostError;

use super::log;
use crate::daemon::sys;
use crate::relay::Answer;

const MAX_PENDING_BYTES: usize = 64 << 10;
const CTRL_D: u8 = 4;
/// A terminal's end of file lasts for one read, and is lost if the reader changes modes first.
const CTRL_D_PERIOD: Duration = Duration::from_millis(500);

pub(super) struct Feed {
    sink: Option<File>,
    terminal: Option<OwnedFd>,
    pending: VecDeque<u8>,
    taken: u64,
    ended: bool,
    next_ctrl_d: Option<Instant>,
}

impl Feed {
    pub fn new(sink: Option<File>, terminal: Option<OwnedFd>) -> Self {
        Self { sink, terminal, pending: VecDeque::new(), taken: 0, ended: false, next_ctrl_d: None }
    }

    pub fn poll_fd(&self) -> Option<PollFd<'_>> {
        let sink = self.sink.as_ref().filter(|_| !self.pending.is_empty());
        sink.map(|sink| PollFd::new(sink.as_fd(), PollFlags::POLLOUT))
    }

    pub fn next_check(&self) -> Option<Instant> {
        self.next_ctrl_d.filter(|_| self.pending.is_empty() && self.sink.is_some())
    }

    /// Takes what is new of `bytes` and fits. `None` asks for them again, if the caller `may_wait`.
    pub fn offer(
        &mut self,
        offset: u64,
        bytes: &[u8],
        end: bool,
        may_wait: bool,
    ) -> Option<Answer> {
        let Some(known) = self.taken.checked_sub(offset) else {
            let gap = format!("stdin has taken {} bytes, so {offset} leaves a gap", self.taken);
            return Some(Answer::Invalid(gap));
        };
        let mut fresh = &bytes[known.min(bytes.len() as u64) as usize..];
        while !self.is_closed() && !fresh.is_empty() && self.pending.len() < MAX_PENDING_BYTES {
            let count = fresh.len().min(MAX_PENDING_BYTES - self.pending.len());
            self.pending.extend(&fresh[..count]);
            fresh = &fresh[count..];
            self.taken += count as u64;
            self.pump();
        }
        if end && self.taken - offset == bytes.len() as u64 {
            self.end();
        }
        let closed = self.is_closed();
        (fresh.is_empty() || closed || !may_wait)
            .then_some(Answer::Taken { offset: self.taken, closed })
    }

    pub fn end(&mut self) {
        self.ended = true;
        self.pump();
    }

    pub fn pump(&mut self) {
        let now = Instant::now();
        if self.next_check().is_some_and(|due| due <= now) {
            self.pending.push_back(CTRL_D);
            self.next_ctrl_d = Some(now + CTRL_D_PERIOD);
        }
        while let (Some(sink), false) = (&mut self.sink, self.pending.is_empty()) {
            match sink.write(self.pending.as_slices().0) {
                Ok(count) => drop(self.pending.drain(..count)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                Err(error) if error.kind() == ErrorKind::BrokenPipe => self.close(),
                Err(error) => {
                    log(HostError::os("write to the task's stdin", error));
                    self.close();
                }
            }
        }
        match (self.ended, self.is_terminal()) {
            (true, true) => self.next_ctrl_d = self.next_ctrl_d.or(Some(now)),
            (true, false) => self.close(),
            (false, _) => {}
        }
    }

    pub fn resize(&self, size: TerminalSize) -> Answer {
        match self.terminal.as_ref().map(|terminal| sys::resize_terminal(terminal.as_fd(), size)) {
            Some(Ok(())) => Answer::Done,
            Some(Err(errno)) => Answer::Invalid(format!("the terminal cannot be resized: {errno}")),
            None => Answer::Invalid("it has no terminal to resize".into()),
        }
    }

    pub fn is_terminal(&self) -> bool {
        self.terminal.is_some()
    }

    pub fn close(&mut self) {
        self.sink = None;
        self.pending.clear();
    }

    /// Nothing more will be written.
    pub fn is_over(&self) -> bool {
        self.sink.is_none()
    }

    pub fn is_closed(&self) -> bool {
        self.ended || self.sink.is_none()
    }
}
