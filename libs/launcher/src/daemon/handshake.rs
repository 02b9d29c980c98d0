//! How a new process tells the launcher that it reached exec, or why it did not.
//!
//! The pipe closes on exec and on death alike, so the child says when only exec is left.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tender_host::error::During;
use tender_host::{HostError, Timing};

use crate::Outcome;

const ABOUT_TO_EXEC: &[u8] = b"\n";
/// Ends the timings, which come first if there are any. JSON never holds it.
const END_OF_TIMINGS: u8 = 0;
const ACTION: &str = "hear from the new process";

pub(super) enum Report {
    Executed,
    Failed(Outcome),
    /// Its wait status says how.
    DiedEarly,
}

pub(super) struct Handshake(File);

impl Handshake {
    /// Also returns the child's end.
    pub fn new() -> Result<(Self, OwnedFd), HostError> {
        let (read, write) = nix::unistd::pipe2(OFlag::O_CLOEXEC).during(ACTION)?;
        Ok((Self(read.into()), write))
    }

    /// `None` while the process has neither reached exec nor ended. Adds the phases that it timed.
    pub fn report(&mut self, timings: &mut Vec<Timing>) -> Result<Option<Report>, HostError> {
        let mut pipe = [PollFd::new(self.as_fd(), PollFlags::empty())];
        if poll(&mut pipe, PollTimeout::ZERO).during(ACTION)? == 0 {
            return Ok(None);
        }
        let mut said = Vec::new();
        // Through `take`, so that the pipe is not first asked for its size and position.
        (&mut self.0).take(u64::MAX).read_to_end(&mut said).during(ACTION)?;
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
        self.0.as_fd()
    }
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
