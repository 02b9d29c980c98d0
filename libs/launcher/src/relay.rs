//! Talking to a task's relay: the process that captures its output, feeds its stdin and starts its
//! later steps.
//!
//! A connection carries one request and its answer. Each is a frame, then raw bytes up to the end of
//! the stream. Every request but a signal may be repeated.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use bus_schema::v1::{Recipients, StartStep, TerminalSize};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tender_host::HostError;
use tender_host::process::Signs;

use super::{Container, Outcome, TaskFiles, wire};

pub(super) const SOCKET_NAME: &str = "relay.sock";
/// The most raw bytes in a request or an answer.
pub const MAX_BYTES: usize = 256 << 10;
/// For an answer, beyond the wait that its request asks for.
const PATIENCE: Duration = Duration::from_secs(3);

/// `step` names one that [`Request::StartStep`] started. Where it is `None`, the first is meant.
///
/// A relay outlives upgrades, and would take a `step` that it does not find for the first. So that
/// field's name on the wire must not change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    /// The raw bytes are stdin from `offset` on. It waits until all of them are taken.
    Write {
        #[serde(rename = "exec")]
        step: Option<String>,
        task: u32,
        channel: bool,
        offset: u64,
        end: bool,
        wait: Duration,
    },
    Resize {
        #[serde(rename = "exec")]
        step: Option<String>,
        size: TerminalSize,
    },
    StartStep(Box<StepSpec>),
    NumberStep,
    /// Gives up so many of the step's events, and waits for what follows them.
    ReadStep {
        step: String,
        cursor: u64,
        wait: Duration,
    },
    /// Gives up the stdout and stderr before these offsets, and waits for what follows them.
    Read {
        #[serde(rename = "exec")]
        step: String,
        offsets: [u64; 2],
        wait: Duration,
    },
    /// From the task's live reader: gives up its stdout (0) or stderr (1) before this offset, and
    /// waits for what follows it and is not stored. [`Answer::Done`] means that none is held.
    Pass {
        stream: usize,
        offset: u64,
        wait: Duration,
    },
    /// Ends the step if it still runs, and forgets it.
    Close {
        #[serde(rename = "exec")]
        step: String,
    },
    /// Starts a step that is no process, but a connection to this port on the loopback address.
    Connect {
        step: String,
        port: u16,
    },
    /// Waits for what the task's terminal has shown from `offset` on.
    Screen {
        offset: u64,
        wait: Duration,
    },
    Signal {
        signal: i32,
        to: Option<Recipients>,
        /// It goes to the first process of each of this step's tasks, whether that handles it or not.
        step: Option<String>,
    },
    Measure,
    /// From the launcher: the time limit ends no sooner than after so long.
    Extend {
        left: Duration,
    },
    /// From the launcher: the task has been asked to end. An interactive shell ignores SIGTERM, so a
    /// terminal's input is ended too.
    Terminating,
    /// From the launcher, which then sends no SIGTERM: the task gets its warning signal or else that.
    Preempted,
    /// From the launcher: nothing of the task is left. The relay's exit is the answer.
    Finish,
    /// The same, but the relay may answer with a byte, and then start another task when it is told to.
    StandBy,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StepSpec {
    pub asked: StartStep,
    /// Its caller is a person, whose silence soon ends it. What it leaves in the background stays.
    pub is_exec: bool,
    /// Made from the image that was asked for, with the variables that go with that.
    pub container: Option<(Container, BTreeMap<String, String>)>,
}

/// What one of a step's tasks has done.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Deed {
    /// So many of the raw bytes are its stdout (0), its stderr (1) or from its channel (2).
    Wrote {
        stream: usize,
        bytes: usize,
    },
    Ended(Outcome),
}

impl Request {
    pub(super) fn wait(&self) -> Duration {
        match self {
            Self::Write { wait, .. }
            | Self::Read { wait, .. }
            | Self::ReadStep { wait, .. }
            | Self::Pass { wait, .. }
            | Self::Screen { wait, .. } => *wait,
            Self::StartStep(step) => Duration::from_millis(step.asked.wait_ms),
            _ => Duration::ZERO,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    Done,
    /// So many bytes of stdin have been taken in all. Once it is closed no more will be.
    Taken {
        offset: u64,
        closed: bool,
    },
    /// The raw bytes are so much stdout, and then stderr. With an outcome, nothing follows them.
    Output {
        stdout_bytes: usize,
        outcome: Option<Outcome>,
    },
    /// Each with the place of its task.
    Events(Vec<(u32, Deed)>),
    Numbered(u32),
    /// Why a step has not got its share.
    Waits(String),
    /// The raw bytes are what the terminal has shown from this offset on.
    Shown {
        offset: u64,
    },
    Measured {
        cpu_time: Duration,
        memory_bytes: u64,
        /// Of a task with GPUs: its processes' signs, and how much output it has written.
        #[serde(default)]
        signs: Option<(Signs, u64)>,
    },
    /// The task or the step is gone.
    Gone,
    Busy(String),
    /// It is worth another try.
    NotNow(String),
    Invalid(String),
}

/// Blocks for the answer of the relay of the task that has these files.
pub fn ask(
    files: &TaskFiles,
    request: &Request,
    bytes: &[u8],
) -> Result<(Answer, Vec<u8>), HostError> {
    let exchange = |path| {
        let stream = UnixStream::connect(path)?;
        stream.set_write_timeout(Some(PATIENCE))?;
        stream.set_read_timeout(Some(PATIENCE.saturating_add(request.wait())))?;
        send(&stream, request, bytes)?;
        receive(&stream)
    };
    match wire::with_socket_path("reach the task's relay", &files.folder, SOCKET_NAME, exchange) {
        Ok(Some(answer)) => Ok(answer),
        Ok(None) if matches!(request, Request::StartStep(_) | Request::NumberStep) => {
            let problem = "the task was started by an earlier release of Tender, so this one cannot \
                           run a command in it";
            Ok((Answer::Invalid(problem.into()), Vec::new()))
        }
        Err(error) if !has_exited(&error) => Err(error),
        _ => Ok((Answer::Gone, Vec::new())),
    }
}

pub(super) fn has_exited(error: &HostError) -> bool {
    [libc::ENOENT, libc::ECONNREFUSED, libc::ECONNRESET, libc::EPIPE].iter().any(|&it| error.is(it))
}

pub(super) fn send(mut stream: &UnixStream, head: &impl Serialize, bytes: &[u8]) -> io::Result<()> {
    stream.write_all(&wire::encode(head)?)?;
    stream.write_all(bytes)?;
    stream.shutdown(Shutdown::Write)
}

pub(super) fn receive<T: DeserializeOwned>(
    mut stream: &UnixStream,
) -> io::Result<Option<(T, Vec<u8>)>> {
    wire::read(&mut stream)?.map(|head| Ok((head, receive_bytes(stream)?))).transpose()
}

pub(super) fn receive_bytes(stream: &UnixStream) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if stream.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)? > MAX_BYTES {
        return Err(io::Error::other(format!("a message has more than {MAX_BYTES} bytes")));
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn input_for_a_later_step_never_reaches_the_first_through_a_relay_that_outlived_an_upgrade() {
        let (step, wait) = (String::from("later"), Duration::ZERO);
        for request in [
            Request::Write {
                step: Some(step.clone()),
                task: 0,
                channel: false,
                offset: 0,
                end: true,
                wait,
            },
            Request::Resize { step: Some(step.clone()), size: TerminalSize::new(24, 80) },
            Request::Read { step: step.clone(), offsets: [0, 0], wait },
            Request::Close { step },
        ] {
            let json = serde_json::to_string(&request).unwrap();
            assert!(json.contains(r#""exec":"later""#), "{json}");
        }
    }
}
