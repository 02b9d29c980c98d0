//! How a new process tells the launcher that it reached exec, or why it did not.
//!
//! The pipe closes on exec and on death alike, so the child says when only exec is left.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::fcntl::OFlag;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use tender_host::error::During;
use tender_host::{Step, StepError};

use crate::Outcome;

const ABOUT_TO_EXEC: &[u8] = b"\n";
/// Ends the timed steps, which come first if there are any. JSON never holds it.
const END_OF_STEPS: u8 = 0;
const STEP: &str = "hear from the new process";

pub(super) enum Report {
    Executed,
    Failed(Outcome),
    /// Its wait status says how.
    DiedEarly,
}

pub(super) struct Handshake(File);

impl Handshake {
    /// Also returns the child's end.
    pub fn new() -> Result<(Self, OwnedFd), StepError> {
        let (read, write) = nix::unistd::pipe2(OFlag::O_CLOEXEC).during(STEP)?;
        Ok((Self(read.into()), write))
    }

    pub fn has_hung_up(&self) -> Result<bool, StepError> {
        let mut pipe = [PollFd::new(self.as_fd(), PollFlags::empty())];
        Ok(poll(&mut pipe, PollTimeout::ZERO).during(STEP)? > 0)
    }

    /// Blocks unless the pipe has hung up or the child has been reaped.
    pub fn finish(self) -> Result<Report, StepError> {
        self.finish_timed(&mut Vec::new())
    }

    /// The same, and adds the steps that the child timed, with exec as the last.
    pub fn finish_timed(mut self, steps: &mut Vec<Step>) -> Result<Report, StepError> {
        let mut said = Vec::new();
        // Through `take`, so that the pipe is not first asked for its size and position.
        (&mut self.0).take(u64::MAX).read_to_end(&mut said).during(STEP)?;
        if let Some(end) = said.iter().position(|&byte| byte == END_OF_STEPS) {
            steps.extend(serde_json::from_slice::<Vec<Step>>(&said[..end]).during(STEP)?);
            said.drain(..=end);
            let last = steps.last().filter(|_| said.starts_with(ABOUT_TO_EXEC));
            steps.extend(last.map(|last| last.followed_by("exec", said != ABOUT_TO_EXEC)));
        }
        Ok(match said.as_slice() {
            [] => Report::DiedEarly,
            ABOUT_TO_EXEC => Report::Executed,
            failure => Report::Failed(serde_json::from_slice(failure).during(STEP)?),
        })
    }
}

impl AsFd for Handshake {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub(super) fn announce_steps(mut pipe: &File, steps: &[Step]) -> io::Result<()> {
    if steps.is_empty() {
        return Ok(());
    }
    pipe.write_all(&[serde_json::to_vec(steps)?, vec![END_OF_STEPS]].concat())
}

pub(super) fn announce_exec(mut pipe: &File) -> io::Result<()> {
    pipe.write_all(ABOUT_TO_EXEC)
}

pub(super) fn announce_failure(mut pipe: &File, failure: &Outcome) -> io::Result<()> {
    pipe.write_all(&serde_json::to_vec(failure)?)
}
