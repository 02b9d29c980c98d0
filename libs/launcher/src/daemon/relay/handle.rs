//! The launcher's side of a task's end: telling its relay, and waiting for it to store the last output.

use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};
use tender_host::HostError;
use tender_host::error::During;

use super::successors::STAND_BY;
use crate::daemon::slots::Lineage;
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
    request: Request,
    stands_by: bool,
}

impl RelayExit {
    /// With a lineage, the relay is asked to stand by.
    pub fn new(now: Instant, lineage: Option<&mut Lineage>) -> Self {
        let request = if lineage.is_some() { Request::StandBy } else { Request::Finish };
        // If this way is shut, its socket tells what has become of it.
        let is_told = |mut stream: &UnixStream| stream.write_all(&[STAND_BY]).is_ok();
        let stream = lineage.and_then(|it| it.orders.take()).filter(|it| is_told(it));
        Self { since: now, stream, request, stands_by: false }
    }

    /// It is readable once a relay that may stand by is done. No exit tells of that.
    pub fn answer(&self) -> Option<BorrowedFd<'_>> {
        self.stream.as_ref().filter(|_| self.request == Request::StandBy).map(AsFd::as_fd)
    }

    /// The way to a relay that is done, and waits for an order.
    pub fn standing_by(&mut self) -> Option<UnixStream> {
        self.stream.take().filter(|_| self.stands_by)
    }

    pub fn stands_by(&self) -> bool {
        self.stands_by
    }

    /// Whether the relay is done. It never blocks, and an error means that we have given up.
    ///
    /// Only its exit status tells whether a relay that has left lost any output, so one that
    /// `is_unreaped` is waited for.
    pub fn is_done(
        &mut self,
        now: Instant,
        files: &TaskFiles,
        may_linger: bool,
        is_unreaped: bool,
    ) -> Result<bool, HostError> {
        let action = "wait for the last of the task's output";
        let is_overdue =
            now - self.since >= if may_linger { LONG_PATIENCE } else { FINISH_PATIENCE };
        let looked = self.look(action, files);
        let has_left = looked.as_ref().map_or_else(relay::has_exited, |&it| it && !self.stands_by);
        self.stream.take_if(|_| has_left);
        match looked {
            _ if self.stands_by || (has_left && !is_unreaped) => Ok(true),
            _ if !is_overdue => Ok(false),
            Ok(_) => Err(HostError::new(action, "its relay does not answer")),
            Err(error) => Err(error),
        }
    }

    fn look(&mut self, action: &str, files: &TaskFiles) -> Result<bool, HostError> {
        let stream = match &mut self.stream {
            Some(stream) => stream,
            none => none.insert(tell(action, files, &self.request)?),
        };
        match stream.read(&mut [0]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
            other => {
                self.stands_by = other.during(action)? > 0;
                Ok(true)
            }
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
        match request {
            Request::StandBy => (&stream).write_all(&wire::encode(request)?)?,
            _ => relay::send(&stream, request, &[])?,
        }
        Ok(stream)
    })
}
