//! One connected client, which can never make the launcher wait.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags};

use crate::wire::{self, Request};

/// A client that falls this far behind is dropped, and gets a snapshot when it connects again.
const MAX_BACKLOG_BYTES: usize = 64 << 20;
const FAREWELL_PATIENCE: Duration = Duration::from_secs(5);

pub(super) struct Peer {
    stream: UnixStream,
    inbox: Vec<u8>,
    outbox: VecDeque<u8>,
    backlog_limit: usize,
    /// It has closed its end and every request that it sent has been taken.
    pub gone: bool,
}

impl Peer {
    pub fn new(stream: UnixStream, snapshot: Vec<u8>) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        let backlog_limit = snapshot.len() + MAX_BACKLOG_BYTES;
        Ok(Self { stream, inbox: Vec::new(), outbox: snapshot.into(), backlog_limit, gone: false })
    }

    pub fn poll_fd(&self) -> PollFd<'_> {
        let mut flags = PollFlags::POLLIN;
        flags.set(PollFlags::POLLOUT, !self.outbox.is_empty());
        PollFd::new(self.stream.as_fd(), flags)
    }

    /// Reads no further than the next request, so a flood waits in the sender's socket.
    pub fn next_request(&mut self) -> io::Result<Option<Request>> {
        let mut chunk = [0; 16 << 10];
        while !self.gone {
            if let Some(request) = wire::take(&mut self.inbox)? {
                return Ok(Some(request));
            }
            match self.stream.read(&mut chunk) {
                Ok(0) => self.gone = true,
                Ok(count) => self.inbox.extend_from_slice(&chunk[..count]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) if wire::is_hangup(&error) => self.gone = true,
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }

    pub fn send(&mut self, frames: &[u8]) -> io::Result<()> {
        self.outbox.extend(frames);
        while !self.outbox.is_empty() {
            match self.stream.write(self.outbox.as_slices().0) {
                Ok(count) => drop(self.outbox.drain(..count)),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                // Its last requests may still be waiting to be read.
                Err(error) if wire::is_hangup(&error) => self.outbox.clear(),
                Err(error) => return Err(error),
            }
        }
        if self.outbox.len() > self.backlog_limit {
            return Err(io::Error::other("it has stopped reading events"));
        }
        if self.outbox.is_empty() {
            // Forking costs more the more memory we hold.
            self.outbox.shrink_to(16 << 10);
        }
        Ok(())
    }

    /// Waits a little for the last events to be taken.
    pub fn part(mut self) -> io::Result<()> {
        self.stream.set_nonblocking(false)?;
        self.stream.set_write_timeout(Some(FAREWELL_PATIENCE))?;
        self.send(&[])
    }
}
