//! Copies one of a task's outputs to where it is kept, and holds what does not fit for a live reader.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};

use nix::poll::PollFd;
use nix::sys::socket::MsgFlags;
use tender_host::HostError;
use tender_host::machine::Account;
use tender_host::rights::as_user;

use super::log;
use super::source::Source;
use crate::daemon::sys;
use crate::files::TAIL_BYTES;
use crate::relay::MAX_BYTES;

/// More than a pipe can hold, so that a writer outside the task cannot keep the relay for ever.
const MAX_DRAINED_BYTES: usize = 4 << 20;
/// With so much held for its reader, the task has to wait.
const MAX_HELD_BYTES: usize = 4 * MAX_BYTES;

pub(super) enum Destination<'a> {
    /// In the task's folder. It takes `room` more bytes.
    Log { file: File, room: u64 },
    /// The user's own file, which the task's process sends to `slot` before it writes anything.
    Own { slot: OwnedFd, file: Option<File>, user: Option<&'a Account> },
}

pub(super) struct Capture<'a> {
    pub source: Source,
    to: Destination<'a>,
    pub written: u64,
    /// Once the log is cut: the last of what was written, which the live reader has yet to take.
    held: Option<VecDeque<u8>>,
    has_reader: bool,
    pub is_lost: bool,
    /// The true end, whatever was cut.
    tail: VecDeque<u8>,
    tail_room: usize,
}

impl<'a> Capture<'a> {
    pub fn new(
        end: Option<File>,
        to: Destination<'a>,
        has_reader: bool,
        is_terminal: bool,
    ) -> Self {
        let (source, tail) = (Source::new(end), VecDeque::new());
        // Whoever attaches to a terminal is shown this much of its past.
        let tail_room = if is_terminal { MAX_BYTES } else { TAIL_BYTES };
        Self { source, to, written: 0, held: None, has_reader, is_lost: false, tail, tail_room }
    }

    /// What is left of the output from `offset` on, and where that begins.
    pub fn tail_from(&self, offset: u64) -> (u64, Vec<u8>) {
        let kept_from = self.written - self.tail.len() as u64;
        let begins = offset.clamp(kept_from, self.written);
        (begins, self.tail.range((begins - kept_from) as usize..).copied().collect())
    }

    pub fn last_words(&self) -> Vec<u8> {
        self.tail_from(self.written.saturating_sub(TAIL_BYTES as u64)).1
    }

    /// If the log is cut, how much the task has written.
    pub fn cut(&self) -> Option<u64> {
        self.held.as_ref().map(|_| self.written)
    }

    pub fn held_bytes(&self) -> usize {
        self.held.as_ref().map_or(0, VecDeque::len)
    }

    pub fn poll_fd(&self) -> Option<PollFd<'_>> {
        self.source.poll_fd().filter(|_| self.held_bytes() < MAX_HELD_BYTES)
    }

    pub fn pump(&mut self, buffer: &mut [u8]) {
        if self.held_bytes() < MAX_HELD_BYTES {
            self.copy(buffer);
        }
    }

    /// Takes what the task has left behind.
    pub fn drain(&mut self, buffer: &mut [u8]) {
        let mut drained = 0;
        while drained < MAX_DRAINED_BYTES
            && let count @ 1.. = self.copy(buffer)
        {
            drained += count;
        }
    }

    /// Before anyone hears of the task's end. NFS may only now refuse what was written.
    pub fn sync(&mut self) {
        let file = match &self.to {
            Destination::Log { file, .. } => Some(file),
            Destination::Own { file, .. } => file.as_ref(),
        };
        match file.filter(|_| self.written > 0).map(File::sync_data) {
            // Such as /dev/null.
            Some(Err(error)) if error.kind() == io::ErrorKind::InvalidInput => {}
            Some(Err(error)) => self.lose(error),
            _ => {}
        }
    }

    /// What follows `offset`, if that is held or will be. All before it is given up.
    pub fn pass(&mut self, offset: u64) -> Option<Vec<u8>> {
        let held = self.held.as_mut().filter(|_| self.has_reader)?;
        let taken = offset.checked_sub(self.written - held.len() as u64)?;
        held.drain(..taken.min(held.len() as u64) as usize);
        Some(held.iter().take(MAX_BYTES).copied().collect())
    }

    pub fn give_up_reader(&mut self) {
        self.is_lost |= self.held_bytes() > 0;
        self.held.iter_mut().for_each(VecDeque::clear);
        self.has_reader = false;
    }

    /// Returns how much there was to read.
    fn copy(&mut self, buffer: &mut [u8]) -> usize {
        let bytes = self.source.read(buffer);
        if bytes.is_empty() {
            return 0;
        }
        self.tail.extend(&bytes[bytes.len().saturating_sub(self.tail_room)..]);
        self.tail.drain(..self.tail.len().saturating_sub(self.tail_room));
        self.written += bytes.len() as u64;
        let rest = match &mut self.to {
            Destination::Log { .. } if self.held.is_some() => bytes,
            Destination::Log { file, room } => &bytes[store(file, room, bytes)..],
            Destination::Own { slot, file, user } => {
                append(slot, file, *user, bytes).unwrap_or_else(|error| self.lose(error));
                &[]
            }
        };
        if !rest.is_empty() {
            let held = self.held.get_or_insert_default();
            held.extend(if self.has_reader { rest } else { &[] });
            self.is_lost |= !self.has_reader;
        }
        bytes.len()
    }

    fn lose(&mut self, error: io::Error) {
        if !std::mem::replace(&mut self.is_lost, true) {
            log(HostError::os("write the task's output file", error));
        }
    }
}

/// Returns how much the log has taken.
fn store(file: &mut File, room: &mut u64, bytes: &[u8]) -> usize {
    let (fitting, mut stored) = ((*room).min(bytes.len() as u64) as usize, 0);
    while stored < fitting {
        match file.write(&bytes[stored..fitting]) {
            Ok(0) => break,
            Ok(count) => stored += count,
            Err(error) => {
                log(HostError::os("store the task's output", error));
                break;
            }
        }
    }
    *room -= stored as u64;
    stored
}

/// As the user, so that their quota holds.
fn append(
    slot: &OwnedFd,
    file: &mut Option<File>,
    user: Option<&Account>,
    bytes: &[u8],
) -> io::Result<()> {
    if file.is_none() {
        let (_, mut sent) = sys::receive_with(slot.as_fd(), &mut [0], MsgFlags::MSG_DONTWAIT)?;
        *file = sent.pop().map(File::from);
    }
    let file = file.as_mut().ok_or(io::ErrorKind::NotFound)?;
    as_user(user, || file.write_all(bytes))?
}
