//! How a new process tells the launcher that it reached exec, or why it did not.
//!
//! The pipe closes on exec and on death alike, so the child says when only exec is left.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::fcntl::OFlag;

use crate::StepError;
use crate::error::During;
use crate::launcher::Outcome;

const ABOUT_TO_EXEC: &[u8] = b"\n";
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

    /// Blocks unless the pipe has hung up or the child has been reaped.
    pub fn finish(mut self) -> Result<Report, StepError> {
        let mut said = Vec::new();
        self.0.read_to_end(&mut said).during(STEP)?;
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

pub(super) fn announce_exec(mut pipe: &File) -> io::Result<()> {
    pipe.write_all(ABOUT_TO_EXEC)
}

pub(super) fn announce_failure(mut pipe: &File, failure: &Outcome) -> io::Result<()> {
    pipe.write_all(&serde_json::to_vec(failure)?)
}
