//! How a new process tells the launcher that it reached exec, or why it did not.
//!
//! The pipe closes on exec and on death alike, so the child says when only exec is left.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::fcntl::OFlag;
use tender_host::error::During;
use tender_host::{HostError, Timing};

use crate::Outcome;

const ABOUT_TO_EXEC: &[u8] = b"\n";
/// Comes before all else, with its pid, from a process that the launcher did not create itself.
const BORN: u8 = 1;
/// Ends the timings, which come next if there are any. JSON never holds it.
const END_OF_TIMINGS: u8 = 0;
const ACTION: &str = "hear from the new process";

pub(super) enum Report {
    Executed,
    Failed(Outcome),
    /// Its wait status says how.
    DiedEarly,
}

pub(super) struct Handshake {
    pipe: File,
    said: Vec<u8>,
}

impl Handshake {
    /// Also returns the child's end. All that it can say fits the pipe.
    pub fn new() -> Result<(Self, OwnedFd), HostError> {
        let flags = OFlag::O_CLOEXEC | OFlag::O_NONBLOCK;
        let (read, write) = nix::unistd::pipe2(flags).during(ACTION)?;
        Ok((Self { pipe: read.into(), said: Vec::new() }, write))
    }

    /// As far as [`Self::report`] has read.
    pub fn pid(&self) -> Option<u32> {
        Some(u32::from_ne_bytes(*self.said.strip_prefix(&[BORN])?.first_chunk()?))
    }

    pub fn is_at_exec(&self) -> bool {
        self.after_birth().ends_with(ABOUT_TO_EXEC)
    }

    fn after_birth(&self) -> &[u8] {
        &self.said[self.pid().map_or(0, |pid| 1 + size_of_val(&pid))..]
    }

    /// `None` while the process has neither reached exec nor ended. Adds the phases that it timed.
    ///
    /// A relay may still hold the pipe of a process that `has_ended`.
    pub fn report(
        &mut self,
        has_ended: bool,
        timings: &mut Vec<Timing>,
    ) -> Result<Option<Report>, HostError> {
        // Through `take`, so that the pipe is not first asked for its size and position.
        match (&mut self.pipe).take(u64::MAX).read_to_end(&mut self.said) {
            Err(error) if error.kind() != ErrorKind::WouldBlock => {
                return Err(error).during(ACTION);
            }
            Err(_) if !has_ended => return Ok(None),
            _ => {}
        }
        let mut said = self.after_birth().to_vec();
        if let Some(end) = said.iter().position(|&byte| byte == END_OF_TIMINGS) {
            timings.extend(serde_json::from_slice::<Vec<Timing>>(&said[..end]).during(ACTION)?);
            said.drain(..=end);
            let last = timings.last().filter(|_| said.starts_with(ABOUT_TO_EXEC));
            timings.extend(last.map(|last| last.followed_by("exec", said != ABOUT_TO_EXEC)));
        }
        Ok(Some(match said.as_slice() {
            [] => Report::DiedEarly,
            ABOUT_TO_EXEC => Report::Executed,
            failure => Report::Failed(serde_json::from_slice(failure).during(ACTION)?),
        }))
    }
}

impl AsFd for Handshake {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pipe.as_fd()
    }
}

pub(super) fn announce_birth(mut pipe: &File) -> io::Result<()> {
    let [a, b, c, d] = std::process::id().to_ne_bytes();
    pipe.write_all(&[BORN, a, b, c, d])
}

pub(super) fn announce_timings(mut pipe: &File, timings: &[Timing]) -> io::Result<()> {
    if timings.is_empty() {
        return Ok(());
    }
    pipe.write_all(&[serde_json::to_vec(timings)?, vec![END_OF_TIMINGS]].concat())
}

pub(super) fn announce_exec(mut pipe: &File) -> io::Result<()> {
    pipe.write_all(ABOUT_TO_EXEC)
}

pub(super) fn announce_failure(mut pipe: &File, failure: &Outcome) -> io::Result<()> {
    pipe.write_all(&serde_json::to_vec(failure)?)
}
