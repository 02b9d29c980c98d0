//! The launcher's side of a relay: starting it, and waiting for it to store the last output.

use std::io::{ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use nix::sys::socket::{AddressFamily, SockFlag, SockType, UnixAddr, connect, socket};

use super::{Relay, Task, log};
use crate::StepError;
use crate::error::During;
use crate::launcher::daemon::stdio::RelayEnds;
use crate::launcher::daemon::sys::{self, Fork};
use crate::launcher::files::Output;
use crate::launcher::relay::{self, Request, SOCKET_NAME};
use crate::launcher::{TaskFiles, wire};

const FINISH_PATIENCE: Duration = Duration::from_secs(10);

/// Returns its pid.
pub(in crate::launcher::daemon) fn spawn(
    task: Task,
    ends: RelayEnds,
    output: Output,
) -> Result<u32, StepError> {
    let step = "start the relay for the task's output";
    // Connecting needs write permission, which our umask keeps from everyone else.
    let listener =
        wire::with_socket_path(step, &task.files.folder, SOCKET_NAME, UnixListener::bind)?;
    listener.set_nonblocking(true).during(step)?;
    let launcher = nix::unistd::getpid();
    if let Fork::Parent { child } = sys::fork_into(None).during(step)? {
        return Ok(child);
    }
    let own = [listener.as_raw_fd(), output.stdout.as_raw_fd(), output.stderr.as_raw_fd()];
    let run = || {
        sys::close_all_but(ends.descriptors().chain(own).collect()).during(step)?;
        Relay::new(task, launcher, listener, ends, output)?.run()
    };
    // Not even a panic may return into the launcher's code.
    let outcome = catch_unwind(AssertUnwindSafe(|| run().map_err(log)));
    sys::exit_now(if matches!(outcome, Ok(Ok(()))) { 0 } else { 1 })
}

/// It works also for a relay that an earlier launcher started.
pub(in crate::launcher::daemon) struct Farewell {
    since: Instant,
    /// The relay's exit closes it.
    stream: Option<UnixStream>,
}

impl Farewell {
    pub fn new(now: Instant) -> Self {
        Self { since: now, stream: None }
    }

    /// Whether the relay has exited. It never blocks, and an error means that we have given up.
    pub fn is_done(&mut self, now: Instant, files: &TaskFiles) -> Result<bool, StepError> {
        let step = "wait for the last of the task's output";
        let is_overdue = now - self.since >= FINISH_PATIENCE;
        match self.look(step, files) {
            Ok(true) => Ok(true),
            Err(error) if relay::has_exited(&error) => Ok(true),
            Ok(false) if is_overdue => Err(StepError::new(step, "its relay does not answer")),
            Err(error) if is_overdue => Err(error),
            Ok(false) | Err(_) => Ok(false),
        }
    }

    fn look(&mut self, step: &str, files: &TaskFiles) -> Result<bool, StepError> {
        let stream = match &mut self.stream {
            Some(stream) => stream,
            none => none.insert(tell(step, files, &Request::Finish)?),
        };
        match stream.read(&mut [0]) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(false),
            other => other.map(|count| count == 0).during(step),
        }
    }
}

pub(in crate::launcher::daemon) fn announce_termination(
    files: &TaskFiles,
) -> Result<(), StepError> {
    match tell("tell the relay that its task is ending", files, &Request::Terminating) {
        Err(error) if !relay::has_exited(&error) => Err(error),
        _ => Ok(()),
    }
}

/// It never blocks, and nor does the stream that it returns.
fn tell(step: &str, files: &TaskFiles, request: &Request) -> Result<UnixStream, StepError> {
    wire::with_socket_path(step, &files.folder, SOCKET_NAME, |path| {
        let flags = SockFlag::SOCK_NONBLOCK | SockFlag::SOCK_CLOEXEC;
        let stream = UnixStream::from(socket(AddressFamily::Unix, SockType::Stream, flags, None)?);
        connect(stream.as_raw_fd(), &UnixAddr::new(&path)?)?;
        relay::send(&stream, request, &[])?;
        Ok(stream)
    })
}
