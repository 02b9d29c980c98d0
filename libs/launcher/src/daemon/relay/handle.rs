//! The launcher's side of a task's end: telling its relay, and waiting for it to store the last output.

use std::io::{ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};
use tender_host::HostError;
use tender_host::error::During;

use crate::relay::{self, Request, SOCKET_NAME};
use crate::{TaskFiles, wire};

const FINISH_PATIENCE: Duration = Duration::from_secs(10);
/// For a relay that may be waiting for a slow reader, or for a busy disk.
const LONG_PATIENCE: Duration = Duration::from_secs(3600);

/// It works also for a relay that an earlier launcher started.
pub(in crate::daemon) struct RelayExit {
    since: Instant,
    /// The relay's exit closes it.
    stream: Option<UnixStream>,
}

impl RelayExit {
    pub fn new(now: Instant) -> Self {
        Self { since: now, stream: None }
    }

    /// Whether the relay is done. It never blocks, and an error means that we have given up.
    pub fn is_done(
        &mut self,
        now: Instant,
        files: &TaskFiles,
        may_linger: bool,
    ) -> Result<bool, HostError> {
        let action = "wait for the last of the task's output";
        let is_overdue =
            now - self.since >= if may_linger { LONG_PATIENCE } else { FINISH_PATIENCE };
        match self.look(action, files) {
            Ok(true) => Ok(true),
            Err(error) if relay::has_exited(&error) => Ok(true),
            Ok(false) if is_overdue => Err(HostError::new(action, "its relay does not answer")),
            Err(error) if is_overdue => Err(error),
            Ok(false) | Err(_) => Ok(false),
        }
    }

    fn look(&mut self, action: &str, files: &TaskFiles) -> Result<bool, HostError> {
        let stream = match &mut self.stream {
            Some(stream) => stream,
            none => none.insert(tell(action, files, &Request::Finish)?),
        };
        match stream.read(&mut [0]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
            other => other.map(|count| count == 0).during(action),
        }
    }
}

pub(in crate::daemon) fn announce_termination(files: &TaskFiles) -> Result<(), HostError> {
    announce("tell the relay that its task is ending", files, &Request::Terminating)
}

pub(in crate::daemon) fn announce_extension(
    files: &TaskFiles,
    left: Duration,
) -> Result<(), HostError> {
    announce("tell the relay of its task's new time limit", files, &Request::Extend { left })
}

fn announce(action: &str, files: &TaskFiles, request: &Request) -> Result<(), HostError> {
    match tell(action, files, request) {
        Err(error) if !relay::has_exited(&error) => Err(error),
        _ => Ok(()),
    }
}

pub(in crate::daemon) fn ask_to_warn(files: &TaskFiles) -> Result<(), HostError> {
    tell("have the relay warn its task", files, &Request::Preempted).map(drop)
}

/// It never blocks, and nor does the stream that it returns.
fn tell(action: &str, files: &TaskFiles, request: &Request) -> Result<UnixStream, HostError> {
    wire::with_socket_path(action, &files.folder, SOCKET_NAME, |path| {
        let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
        let stream = UnixStream::from(socket(AddressFamily::Unix, SockType::Stream, flags, None)?);
        connect(stream.as_raw_fd(), &UnixAddr::new(&path)?)?;
        relay::send(&stream, request, &[])?;
        Ok(stream)
    })
}
