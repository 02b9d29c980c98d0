//! The relay's end of a process's stdout or stderr.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::fd::AsFd;

use nix::poll::{PollFd, PollFlags};
use tender_host::HostError;

use super::log;

pub(super) struct Source(Option<File>);

impl Source {
    pub fn new(end: Option<File>) -> Self {
        Self(end)
    }

    pub fn poll_fd(&self) -> Option<PollFd<'_>> {
        self.0.as_ref().map(|end| PollFd::new(end.as_fd(), PollFlags::POLLIN))
    }

    /// What is there now, which may be nothing. `buffer` must not be empty.
    pub fn read<'a>(&mut self, buffer: &'a mut [u8]) -> &'a [u8] {
        match self.0.as_mut().map(|end| end.read(buffer)) {
            Some(Ok(0)) | None => self.close(),
            Some(Ok(count)) => return &buffer[..count],
            Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => {}
            Some(Err(error)) => {
                log(HostError::os("read the task's output", error));
                self.close();
            }
        }
        &[]
    }

    pub fn close(&mut self) {
        self.0 = None;
    }

    pub fn is_closed(&self) -> bool {
        self.0.is_none()
    }
}
