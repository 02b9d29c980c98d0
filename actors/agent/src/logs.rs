//! Answers requests for a task's captured output.

use std::fmt::Display;
use std::fs::OpenOptions;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use bus_schema::internal::{Backoff, LaunchId};
use bus_schema::v1::{
    Code, LogChunk, MAX_LOG_CHUNK_BYTES, MAX_LOG_WAIT_MS, Problem, ReadLog, Stream,
};
use bus_schema::{Seconds, UserName, codec, subject};
use nix::fcntl::OFlag;
use tender_launcher::TaskFiles;
use tender_launcher::relay::{self, Answer};
use tender_runtime::Request;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

const POLL_PAUSE: Backoff = Backoff::new(Seconds::from_millis(2), Seconds::from_millis(100));

pub(crate) struct LogRequest {
    pub(crate) caller: UserName,
    pub(crate) launch: LaunchId,
    pub(crate) warnings: Vec<Problem>,
    read: ReadLog,
}

impl LogRequest {
    pub(crate) fn parse(request: &Request) -> Result<Self, Problem> {
        let bad = |error: bus_schema::ParseError| Problem::new(Code::BadRequest, error.to_string());
        let (caller, _) = subject::parse_caller(&request.subject).map_err(bad)?;
        let body = codec::read_body::<ReadLog>(&request.payload)?;
        let warnings = body.unknown_fields.iter().map(|it| Problem::ignored_field(it)).collect();
        Ok(Self {
            caller,
            launch: body.value.launch.parse().map_err(bad)?,
            warnings,
            read: body.value,
        })
    }

    /// `life` changes when output is likely, is closed when the task ends, and is `None` if it has.
    pub(crate) async fn read(
        &self,
        files: TaskFiles,
        mut life: Option<watch::Receiver<()>>,
    ) -> Result<LogChunk, Problem> {
        let wait = Duration::from_millis(self.read.wait_ms.min(MAX_LOG_WAIT_MS));
        let (deadline, mut pauses) = (Instant::now() + wait, 0);
        let mut is_first = true;
        loop {
            let (files, mut read) = (files.clone(), self.read.clone());
            read.live &= life.is_some();
            let greets = std::mem::take(&mut is_first);
            let wait = deadline.saturating_duration_since(Instant::now());
            let fetched = tokio::task::spawn_blocking(move || fetch(&files, &read, greets, wait));
            let mut chunk = LogChunk::new();
            let Fetched { data, is_cut } = fetched.await.map_err(unreadable)??;
            chunk.data = data;
            // Only a read that began after the end can have seen everything.
            let Some(alive) = &mut life else {
                chunk.end = (chunk.data.len() as u64) < MAX_LOG_CHUNK_BYTES && !is_cut;
                return Ok(chunk);
            };
            if !chunk.data.is_empty() || Instant::now() >= deadline {
                return Ok(chunk);
            }
            let pause = Duration::from(POLL_PAUSE.pause(pauses));
            match timeout_at(deadline.min(Instant::now() + pause), alive.changed()).await {
                Ok(Ok(())) => pauses = 0,
                Ok(Err(_)) => life = None,
                Err(_) => pauses += 1,
            }
        }
    }
}

fn unreadable(cause: impl Display) -> Problem {
    Problem::new(Code::Unavailable, format!("the agent cannot read the log: {cause}"))
}

struct Fetched {
    data: Vec<u8>,
    /// The task wrote more after this than was kept, which the next read will be told.
    is_cut: bool,
}

/// From the file, and past its cut from the relay. That waits for a live reader that `greets` it.
fn fetch(
    files: &TaskFiles,
    read: &ReadLog,
    greets: bool,
    wait: Duration,
) -> Result<Fetched, Problem> {
    let (stream, offset) = (usize::from(read.stream == Stream::Stderr), read.offset);
    // First, since the file no longer grows once this says so.
    let written = files.recorded_gaps().map_err(unreadable)?.cut[stream];
    let stored = read_chunk([&files.stdout, &files.stderr][stream], offset).map_err(unreadable)?;
    let is_past_cut = written.is_some() && stored.is_empty();
    let fetched = |data: Vec<u8>| Fetched {
        is_cut: written > Some(offset.saturating_add(data.len() as u64)),
        data,
    };
    if read.live && (is_past_cut || greets) {
        let wait = if is_past_cut { wait } else { Duration::ZERO };
        let answer = relay::ask(files, &relay::Request::Pass { stream, offset, wait }, &[]);
        match answer.map_err(unreadable)? {
            (Answer::Output { .. }, held) if stored.is_empty() => return Ok(fetched(held)),
            // It has passed on its last byte, or the next read will tell that it has not.
            (Answer::Gone, _) => return Ok(fetched(stored)),
            _ => {}
        }
    }
    if is_past_cut && written > Some(offset) {
        let message = "its agent did not keep the rest, which was past its --log-cap or came while \
                       its disk was full; --output keeps all";
        return Err(Problem::new(Code::NotFound, message));
    }
    Ok(fetched(stored))
}

fn read_chunk(path: &Path, offset: u64) -> io::Result<Vec<u8>> {
    let flags = OFlag::O_NOFOLLOW | OFlag::O_NONBLOCK;
    let mut file = match OpenOptions::new().read(true).custom_flags(flags.bits()).open(path) {
        // The task has not got that far, or never did.
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        other => other?,
    };
    let metadata = file.metadata()?;
    if !metadata.is_file() || metadata.nlink() > 1 {
        return Err(io::Error::other("it is no longer a plain file with one name"));
    }
    let length = metadata.len().saturating_sub(offset).min(MAX_LOG_CHUNK_BYTES);
    let mut data = Vec::with_capacity(length as usize);
    if length > 0 {
        file.seek(SeekFrom::Start(offset))?;
        file.take(length).read_to_end(&mut data)?;
    }
    Ok(data)
}
