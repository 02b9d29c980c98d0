//! The pipes or the terminal between a process and its relay.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::fchown;
use std::os::unix::net::UnixDatagram;

use bus_schema::v1::TerminalSize;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::termios::{InputFlags, SetArg, tcgetattr, tcsetattr};
use tender_host::HostError;
use tender_host::error::{Action, Concern, During};

use super::plan::Plan;
use super::sys;

const ACTION: Action = Concern::Agent.action("set up the task's stdin, stdout and stderr");

pub(super) struct ProcessEnds {
    pub stdin: OwnedFd,
    pub stdout: OwnedFd,
    pub stderr: OwnedFd,
    pub is_terminal: bool,
    /// If it has an output file: where to send that, once it has opened it.
    pub output_slot: Option<OwnedFd>,
    /// A socket to its caller, and the descriptor that this is to be.
    pub channel: Option<(OwnedFd, RawFd)>,
}

/// None of these blocks.
pub(super) struct RelayEnds {
    pub stdin: Option<File>,
    pub stdout: File,
    /// A terminal has none.
    pub stderr: Option<File>,
    /// The process's side of a terminal. Held open, so that the process may close and reopen it.
    pub terminal: Option<OwnedFd>,
    pub output_slot: Option<OwnedFd>,
}

impl RelayEnds {
    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        let files = self.stdin.iter().chain([&self.stdout]).chain(&self.stderr);
        let others = self.terminal.iter().chain(&self.output_slot);
        files.map(File::as_raw_fd).chain(others.map(OwnedFd::as_raw_fd))
    }
}

pub(super) fn connect(plan: &Plan) -> Result<(ProcessEnds, RelayEnds), HostError> {
    let uid = plan.user.as_ref().map(|user| user.uid);
    let (mut process, mut relay) = match plan.pty {
        Some(size) => terminal(size, uid)?,
        None => pipes(plan.stdin, uid)?,
    };
    let slot = plan.output.as_ref().map(|_| UnixDatagram::pair()).transpose().during(ACTION)?;
    (process.output_slot, relay.output_slot) = slot.map(|(a, b)| (a.into(), b.into())).unzip();
    Ok((process, relay))
}

fn pipes(with_stdin: bool, uid: Option<u32>) -> Result<(ProcessEnds, RelayEnds), HostError> {
    let pipe = || {
        let (read, write) = nix::unistd::pipe2(OFlag::O_CLOEXEC).during(ACTION)?;
        // Opening /dev/stdout checks the owner afresh.
        fchown(&read, uid, None).during(ACTION)?;
        Ok::<_, HostError>((read, write))
    };
    let (stdin, feed) = match with_stdin {
        true => pipe().map(|(read, write)| (read, Some(write)))?,
        false => (File::open("/dev/null").during_at(ACTION, "/dev/null")?.into(), None),
    };
    let ((from_stdout, stdout), (from_stderr, stderr)) = (pipe()?, pipe()?);
    let relay = RelayEnds {
        stdin: feed.map(nonblocking).transpose()?,
        stdout: nonblocking(from_stdout)?,
        stderr: Some(nonblocking(from_stderr)?),
        terminal: None,
        output_slot: None,
    };
    Ok((
        ProcessEnds { stdin, stdout, stderr, is_terminal: false, output_slot: None, channel: None },
        relay,
    ))
}

fn terminal(size: TerminalSize, uid: Option<u32>) -> Result<(ProcessEnds, RelayEnds), HostError> {
    let pty = nix::pty::openpty(None, None).during(ACTION)?;
    sys::resize_terminal(pty.master.as_fd(), size).during(ACTION)?;
    fchown(&pty.slave, uid, None).during(ACTION)?;
    let mut modes = tcgetattr(&pty.slave).during(ACTION)?;
    modes.input_flags.insert(InputFlags::IUTF8);
    tcsetattr(&pty.slave, SetArg::TCSANOW, &modes).during(ACTION)?;

    let copy = || pty.slave.try_clone().during(ACTION);
    let process = ProcessEnds {
        stdin: copy()?,
        stdout: copy()?,
        stderr: copy()?,
        is_terminal: true,
        output_slot: None,
        channel: None,
    };
    let stdout = nonblocking(pty.master)?;
    let stdin = Some(stdout.try_clone().during(ACTION)?);
    Ok((
        process,
        RelayEnds { stdin, stdout, stderr: None, terminal: Some(pty.slave), output_slot: None },
    ))
}

pub(super) fn nonblocking(end: OwnedFd) -> Result<File, HostError> {
    fcntl(&end, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).during(ACTION)?;
    Ok(end.into())
}
