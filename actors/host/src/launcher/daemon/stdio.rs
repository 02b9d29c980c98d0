//! The pipes or the terminal between a process and its relay.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::fchown;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::termios::{InputFlags, SetArg, tcgetattr, tcsetattr};

use super::sys;
use crate::StepError;
use crate::error::During;
use crate::launcher::TerminalSize;
use crate::machine::Account;

const STEP: &str = "set up the task's stdin, stdout and stderr";

pub(super) struct ProcessEnds {
    pub stdin: OwnedFd,
    pub stdout: OwnedFd,
    pub stderr: OwnedFd,
    pub is_terminal: bool,
}

/// None of these blocks.
pub(super) struct RelayEnds {
    pub stdin: Option<File>,
    pub stdout: File,
    /// A terminal has none.
    pub stderr: Option<File>,
    /// The process's side of a terminal. Held open, so that the process may close and reopen it.
    pub terminal: Option<OwnedFd>,
}

impl RelayEnds {
    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        let files = self.stdin.iter().chain([&self.stdout]).chain(&self.stderr);
        files.map(File::as_raw_fd).chain(self.terminal.iter().map(OwnedFd::as_raw_fd))
    }
}

pub(super) fn connect(
    with_stdin: bool,
    pty: Option<TerminalSize>,
    user: Option<&Account>,
) -> Result<(ProcessEnds, RelayEnds), StepError> {
    let uid = user.map(|user| user.uid);
    match pty {
        Some(size) => terminal(size, uid),
        None => pipes(with_stdin, uid),
    }
}

fn pipes(with_stdin: bool, uid: Option<u32>) -> Result<(ProcessEnds, RelayEnds), StepError> {
    let pipe = || {
        let (read, write) = nix::unistd::pipe2(OFlag::O_CLOEXEC).during(STEP)?;
        // Opening /dev/stdout checks the owner afresh.
        fchown(&read, uid, None).during(STEP)?;
        Ok::<_, StepError>((read, write))
    };
    let (stdin, feed) = match with_stdin {
        true => pipe().map(|(read, write)| (read, Some(write)))?,
        false => (File::open("/dev/null").during_at(STEP, "/dev/null")?.into(), None),
    };
    let ((from_stdout, stdout), (from_stderr, stderr)) = (pipe()?, pipe()?);
    let relay = RelayEnds {
        stdin: feed.map(nonblocking).transpose()?,
        stdout: nonblocking(from_stdout)?,
        stderr: Some(nonblocking(from_stderr)?),
        terminal: None,
    };
    Ok((ProcessEnds { stdin, stdout, stderr, is_terminal: false }, relay))
}

fn terminal(size: TerminalSize, uid: Option<u32>) -> Result<(ProcessEnds, RelayEnds), StepError> {
    let pty = nix::pty::openpty(None, None).during(STEP)?;
    sys::resize_terminal(pty.master.as_fd(), size).during(STEP)?;
    fchown(&pty.slave, uid, None).during(STEP)?;
    let mut modes = tcgetattr(&pty.slave).during(STEP)?;
    modes.input_flags.insert(InputFlags::IUTF8);
    tcsetattr(&pty.slave, SetArg::TCSANOW, &modes).during(STEP)?;

    let copy = || pty.slave.try_clone().during(STEP);
    let process =
        ProcessEnds { stdin: copy()?, stdout: copy()?, stderr: copy()?, is_terminal: true };
    let stdout = nonblocking(pty.master)?;
    let stdin = Some(stdout.try_clone().during(STEP)?);
    Ok((process, RelayEnds { stdin, stdout, stderr: None, terminal: Some(pty.slave) }))
}

fn nonblocking(end: OwnedFd) -> Result<File, StepError> {
    fcntl(&end, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).during(STEP)?;
    Ok(end.into())
}
