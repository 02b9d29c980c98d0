//! The launcher's protocol: JSON frames, each after a four-byte big-endian length.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};
use tender_host::HostError;
use tender_host::cgroup::{self, Isolation};
use tender_host::error::{Action, During};

use super::{LaunchId, LaunchSpec, LaunchState};

/// Changes only when an optional field cannot express the change.
pub(super) const VERSION: u32 = 1;
/// Goes up when a launch gains something that an earlier launcher would pass over in silence. Such
/// a launcher is still asked about the tasks that it has, and is given no more.
pub(super) const REVISION: u32 = 7;
const MAX_FRAME_BYTES: usize = 8 << 20;
const HEADER_BYTES: usize = 4;
pub(super) const SOCKET_NAME: &str = "launcher.sock";

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Request {
    Launch(Box<LaunchSpec>),
    Kill {
        id: LaunchId,
        grace: Duration,
        #[serde(default)]
        is_preempted: bool,
    },
    /// Its time limit ends no sooner than after so long.
    Extend {
        id: LaunchId,
        left: Duration,
    },
    Release {
        id: LaunchId,
    },
    Shutdown,
}

/// Opens a connection. `launches` frames of [`Known`] follow, and then events.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Greeting {
    pub launcher_pid: u32,
    pub isolation: Isolation,
    pub launches: usize,
    #[serde(default)]
    pub revision: u32,
}

pub(super) type Known = (LaunchId, LaunchState);

/// How a new launcher answers its settings, on the socket that is its stdin.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Startup {
    Listening,
    AlreadyRunning,
    CannotIsolate { cause: Box<HostError>, remedy: String },
    Failed(HostError),
}

impl Startup {
    pub fn cannot_isolate(cause: HostError) -> Self {
        Self::CannotIsolate { cause: Box::new(cause), remedy: cgroup::remedy() }
    }
}

impl From<HostError> for Startup {
    fn from(error: HostError) -> Self {
        Self::Failed(error)
    }
}

#[derive(Serialize, Deserialize)]
struct Frame<T> {
    version: u32,
    body: T,
}

pub(super) fn encode(body: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut frame = vec![0; HEADER_BYTES];
    serde_json::to_writer(&mut frame, &Frame { version: VERSION, body })?;
    let length = checked_length(frame.len() - HEADER_BYTES)? as u32;
    frame[..HEADER_BYTES].copy_from_slice(&length.to_be_bytes());
    Ok(frame)
}

/// Removes one frame from the front of `buffer`, if a whole one is there.
pub(super) fn take<T: DeserializeOwned>(buffer: &mut Vec<u8>) -> io::Result<Option<T>> {
    let Some(header) = buffer.first_chunk() else { return Ok(None) };
    let end = HEADER_BYTES + checked_length(u32::from_be_bytes(*header) as usize)?;
    let Some(json) = buffer.get(HEADER_BYTES..end) else { return Ok(None) };
    let body = decode(json)?;
    buffer.drain(..end);
    Ok(Some(body))
}

/// Blocks for one frame. `None` means that the other side closed between frames.
pub(super) fn read<T: DeserializeOwned>(reader: &mut impl Read) -> io::Result<Option<T>> {
    let mut header = [0; HEADER_BYTES];
    match reader.read_exact(&mut header) {
        Err(error) if is_hangup(&error) => return Ok(None),
        other => other?,
    }
    let mut json = vec![0; checked_length(u32::from_be_bytes(header) as usize)?];
    reader.read_exact(&mut json)?;
    decode(&json).map(Some)
}

pub(super) fn is_hangup(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), UnexpectedEof | ConnectionReset | BrokenPipe)
}

fn decode<T: DeserializeOwned>(json: &[u8]) -> io::Result<T> {
    let parsed = serde_json::from_slice::<Frame<T>>(json);
    // A newer body must not be reported as a damaged one.
    let version = match &parsed {
        Ok(frame) => frame.version,
        Err(_) => serde_json::from_slice::<Frame<IgnoredAny>>(json)?.version,
    };
    if version != VERSION {
        return Err(io::Error::other(format!(
            "the other side speaks launcher protocol {version} and this one {VERSION}; \
             let the tasks finish and restart the launcher"
        )));
    }
    Ok(parsed?.body)
}

fn checked_length(length: usize) -> io::Result<usize> {
    if length > MAX_FRAME_BYTES {
        let message = format!("a frame of {length} bytes is over the limit of {MAX_FRAME_BYTES}");
        return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
    }
    Ok(length)
}

/// Calls `open` with a short alias of the socket's path, since an address holds only 108 bytes.
pub(super) fn with_socket_path<'a, T>(
    action: impl Into<Action<'a>> + Copy,
    dir: &Path,
    name: &str,
    open: impl FnOnce(PathBuf) -> io::Result<T>,
) -> Result<T, HostError> {
    let handle = File::open(dir).during_at(action, dir)?;
    let alias = format!("/proc/self/fd/{}/{name}", handle.as_raw_fd());
    open(alias.into()).during_at(action, dir.join(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn framed(json: &str) -> Vec<u8> {
        [&(json.len() as u32).to_be_bytes(), json.as_bytes()].concat()
    }

    #[test]
    fn the_revision_goes_up_with_each_new_process_option() {
        // JSON would leave out the options that are unset.
        let options = format!("{:?}", bus_schema::task::ProcessSpec::new(Vec::new()));
        let now = (options.matches(": ").count(), REVISION);
        assert_eq!(
            now,
            (15, 7),
            "an earlier launcher would pass over a new option: raise REVISION"
        );
    }

    #[test]
    fn a_frame_is_taken_only_when_whole() {
        let frame = encode(&Request::Shutdown).unwrap();
        assert_eq!(frame, framed(r#"{"version":1,"body":"shutdown"}"#));
        for cut in 0..frame.len() {
            assert!(take::<Request>(&mut frame[..cut].to_vec()).unwrap().is_none());
        }
        assert!(matches!(take(&mut frame.clone()), Ok(Some(Request::Shutdown))));
    }

    #[test]
    fn bad_frames_are_refused_with_the_reason() {
        let refusal = |mut bytes| take::<Request>(&mut bytes).unwrap_err().to_string();
        assert!(refusal(vec![0xff; 4]).contains("over the limit"));
        assert!(refusal(framed(r#"{"version":2,"body":"new"}"#)).contains("protocol 2"));
        let escape = r#"{"version":1,"body":{"release":{"id":"../x"}}}"#;
        assert!(refusal(framed(escape)).contains("launch id"));
    }
}
