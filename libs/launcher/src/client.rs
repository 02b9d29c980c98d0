//! The agent's blocking side of the launcher's socket.

use std::io::{BufReader, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;
use tender_host::HostError;
use tender_host::error::During;

use super::wire::{self, Greeting, Known, Request, Startup};
use super::{Config, Event, LaunchId, LaunchSpec, LauncherCommand, Snapshot, spawn};

/// How long a launcher may take to start, to greet, or to take a request.
pub(super) const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    /// Only when [`Config::allow_unisolated`] is off.
    #[error("tasks cannot be isolated here: {cause}; {remedy}")]
    CannotIsolate { cause: Box<HostError>, remedy: String },
    #[error(transparent)]
    Failed(#[from] HostError),
}

/// Dropping a connection leaves the launcher and its tasks running.
#[derive(Debug)]
pub struct Connection {
    pub snapshot: Snapshot,
    pub sender: Sender,
    pub receiver: Receiver,
}

/// Connects to the launcher of `config.dir`, and first starts one with `command` if none runs.
pub fn connect_or_spawn(
    config: &Config,
    command: &LauncherCommand,
) -> Result<Connection, ConnectError> {
    let deadline = Instant::now() + PATIENCE;
    while Instant::now() < deadline {
        if let Some(connection) = connect(&config.dir)? {
            return Ok(connection);
        }
        match spawn::launcher(config, command)? {
            Startup::Listening => {}
            // It holds the lock but does not answer, so it is just starting or just leaving.
            Startup::AlreadyRunning => thread::sleep(Duration::from_millis(50)),
            Startup::CannotIsolate { cause, remedy } => {
                return Err(ConnectError::CannotIsolate { cause, remedy });
            }
            Startup::Failed(error) => return Err(error.into()),
        }
    }
    let cause = format!("it did not answer within {PATIENCE:?}; see its log");
    Err(HostError::new("reach the launcher", cause).at(config.log_path()).into())
}

/// Connects to the launcher of `dir`. `None` means that none is running.
pub fn connect(dir: &Path) -> Result<Option<Connection>, HostError> {
    let action = "connect to the launcher";
    let stream = match wire::with_socket_path(action, dir, wire::SOCKET_NAME, UnixStream::connect) {
        Ok(stream) => stream,
        Err(error) if error.is(libc::ENOENT) || error.is(libc::ECONNREFUSED) => return Ok(None),
        Err(error) => return Err(error),
    };
    stream.set_write_timeout(Some(PATIENCE)).during(action)?;
    let mut receiver = Receiver { stream: BufReader::new(stream.try_clone().during(action)?) };
    receiver.set_timeout(Some(PATIENCE))?;
    let Some(Greeting { launcher_pid, isolation, launches: count, revision }) = receiver.frame()?
    else {
        return Ok(None);
    };
    let mut launches = Vec::new();
    for _ in 0..count {
        let Some(known) = receiver.frame::<Known>()? else { return Ok(None) };
        launches.push(known);
    }
    receiver.set_timeout(None)?;
    let snapshot = Snapshot { launcher_pid, isolation, launches };
    Ok(Some(Connection { snapshot, sender: Sender { stream, revision }, receiver }))
}

/// Requests are handled in order and answered by events. After an error, connect again.
#[derive(Debug)]
pub struct Sender {
    stream: UnixStream,
    revision: u32,
}

impl Sender {
    /// Whether the launcher is of an earlier release, which would confine a task less than is asked.
    pub fn is_outdated(&self) -> bool {
        self.revision < wire::REVISION
    }

    /// Starts a task at most once. A repeat gets the launch's latest event again, or
    /// [`Outcome::ExitUnknown`](super::Outcome::ExitUnknown) if only its folder is left.
    pub fn launch(&mut self, spec: LaunchSpec) -> Result<(), HostError> {
        if self.is_outdated() {
            return Err(HostError::new("start a task", "the launcher is of an earlier release"));
        }
        self.send(&Request::Launch(Box::new(spec)))
    }

    /// Sends SIGTERM to the task's processes, and SIGKILL after `grace`, which a repeat can shorten.
    /// A task that is preempted gets its warning signal instead of SIGTERM, if any process handles that.
    pub fn kill(
        &mut self,
        id: LaunchId,
        grace: Duration,
        is_preempted: bool,
    ) -> Result<(), HostError> {
        self.send(&Request::Kill { id, grace, is_preempted })
    }

    /// Puts the end of the task's time limit off until `left` from now, unless it is later already.
    pub fn extend(&mut self, id: LaunchId, left: Duration) -> Result<(), HostError> {
        // The first release's launcher leaves time limits to the agent, and would hang up on this.
        if self.is_outdated() { Ok(()) } else { self.send(&Request::Extend { id, left }) }
    }

    /// Forgets an ended launch. Its files stay until [`TaskFiles::remove`](super::TaskFiles::remove).
    pub fn release(&mut self, id: LaunchId) -> Result<(), HostError> {
        self.send(&Request::Release { id })
    }

    /// Kills every task and removes every cgroup. The receiver reaches its end once that is done.
    pub fn shutdown(&mut self) -> Result<(), HostError> {
        self.send(&Request::Shutdown)
    }

    /// Closes the connection, which wakes a thread that is blocked in [`Receiver::recv`].
    pub fn disconnect(&self) -> Result<(), HostError> {
        self.stream.shutdown(Shutdown::Both).during("disconnect from the launcher")
    }

    fn send(&mut self, request: &Request) -> Result<(), HostError> {
        let action = "send a request to the launcher";
        self.stream.write_all(&wire::encode(request).during(action)?).during(action)
    }
}

#[derive(Debug)]
pub struct Receiver {
    stream: BufReader<UnixStream>,
}

impl Receiver {
    /// Blocks for the next event. `None` means that the launcher has gone or has hung up.
    pub fn recv(&mut self) -> Result<Option<Event>, HostError> {
        self.frame()
    }

    /// Makes [`recv`](Self::recv) fail after this much silence. Connect again after that.
    pub fn set_timeout(&self, timeout: Option<Duration>) -> Result<(), HostError> {
        self.stream.get_ref().set_read_timeout(timeout).during("set the launcher's timeout")
    }

    fn frame<T: DeserializeOwned>(&mut self) -> Result<Option<T>, HostError> {
        wire::read(&mut self.stream).during("hear from the launcher")
    }
}
