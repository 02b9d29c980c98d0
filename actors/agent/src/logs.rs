//! Answers requests for a task's captured output.

use std::fs::OpenOptions;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use bus_schema::internal::LaunchId;
use bus_schema::v1::{
    Code, LogChunk, MAX_LOG_CHUNK_BYTES, MAX_LOG_WAIT_MS, Problem, ReadLog, Stream,
};
use bus_schema::{UserName, codec, subject};
use nix::fcntl::OFlag;
use tender_host::launcher::TaskFiles;
use tender_runtime::Request;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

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

    pub(crate) fn path(&self, files: TaskFiles) -> PathBuf {
        if self.read.stream == Stream::Stderr { files.stderr } else { files.stdout }
    }

    /// `life` changes when output is likely, is closed when the task ends, and is `None` if it has.
    pub(crate) async fn read(
        &self,
        path: PathBuf,
        mut life: Option<watch::Receiver<()>>,
    ) -> Result<LogChunk, Problem> {
        let wait = Duration::from_millis(self.read.wait_ms.min(MAX_LOG_WAIT_MS));
        let (deadline, mut pause) = (Instant::now() + wait, FIRST_PAUSE);
        loop {
            let (path, offset) = (path.clone(), self.read.offset);
            let read = tokio::task::spawn_blocking(move || read_chunk(&path, offset)).await;
            let mut chunk = LogChunk::new();
            chunk.data = read.unwrap_or_else(|error| Err(error.into())).map_err(|error| {
                Problem::new(Code::Unavailable, format!("the agent cannot read the log: {error}"))
            })?;
            // Only a read that began after the end can have seen everything.
            let Some(alive) = &mut life else {
                chunk.end = (chunk.data.len() as u64) < MAX_LOG_CHUNK_BYTES;
                return Ok(chunk);
            };
            if !chunk.data.is_empty() || Instant::now() >= deadline {
                return Ok(chunk);
            }
            match timeout_at(deadline.min(Instant::now() + pause), alive.changed()).await {
                Ok(Ok(())) => pause = FIRST_PAUSE,
                Ok(Err(_)) => life = None,
                Err(_) => pause = (pause * 2).min(LONGEST_PAUSE),
            }
        }
    }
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
