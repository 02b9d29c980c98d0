//! The way to the cluster from inside a job, through the agent. See [`bus_schema::internal::in_job`].

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use bus_schema::internal::in_job::{SocketAnswer, SocketCall};
use bus_schema::limits::MAX_MESSAGE_BYTES;
use futures_util::StreamExt;
use serde_json::value::RawValue;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::sync::{mpsc, oneshot};
use tokio_util::codec::{FramedRead, LinesCodec};

const MAX_QUEUED: usize = 1024;

type Answered = oneshot::Sender<Result<Box<RawValue>, String>>;

/// Clones share the connection, which is made when a call needs one.
#[derive(Debug, Clone)]
pub(crate) struct JobSocket {
    task: String,
    calls: mpsc::Sender<(SocketCall, Option<Answered>)>,
}

impl JobSocket {
    pub fn open(path: PathBuf, task: String) -> Self {
        let (calls, queued) = mpsc::channel(MAX_QUEUED);
        tokio::spawn(Link { path, queued, open: BTreeMap::new(), closing: Vec::new() }.run());
        Self { task, calls }
    }

    /// An error says why there is no answer.
    pub async fn call(&self, operation: &str, body: &[u8]) -> Result<Box<RawValue>, String> {
        let (answered, answer) = oneshot::channel();
        self.send(operation, body, Some(answered)).await?;
        answer.await.map_err(|error| error.to_string())?
    }

    /// Has the agent make this call if our process ends before it has done so itself.
    pub async fn call_at_close(&self, operation: &str, body: &[u8]) -> Result<(), String> {
        self.send(operation, body, None).await
    }

    async fn send(&self, operation: &str, body: &[u8], to: Option<Answered>) -> Result<(), String> {
        let body = serde_json::from_slice(body).map_err(|error| error.to_string())?;
        let (task, operation) = (self.task.clone(), operation.to_owned());
        let call = SocketCall { id: 0, task, operation, body, at_close: to.is_none() };
        self.calls.send((call, to)).await.map_err(|error| error.to_string())
    }
}

struct Link {
    path: PathBuf,
    queued: mpsc::Receiver<(SocketCall, Option<Answered>)>,
    open: BTreeMap<u64, Answered>,
    /// A restarted agent is told these again.
    closing: Vec<SocketCall>,
}

impl Link {
    async fn run(mut self) {
        let mut lines = Vec::new();
        while let Some((call, answered)) = self.queued.recv().await {
            lines.clear();
            let again = self.closing.iter().try_for_each(|call| add_line(&mut lines, call));
            let ended = match again.and_then(|()| self.take(call, answered, &mut lines)) {
                Ok(()) => self.converse(&mut lines).await,
                failed => failed,
            };
            let Err(error) = ended else { return };
            for (_, answered) in std::mem::take(&mut self.open) {
                // It fails only if the caller has given up.
                drop(answered.send(Err(format!("its agent's socket: {error}"))));
            }
        }
    }

    fn take(
        &mut self,
        mut call: SocketCall,
        to: Option<Answered>,
        lines: &mut Vec<u8>,
    ) -> io::Result<()> {
        call.id = self.open.last_key_value().map_or(0, |(id, _)| id + 1);
        self.closing
            .retain(|it| it.operation != call.operation || it.body.get() != call.body.get());
        add_line(lines, &call)?;
        match to {
            Some(answered) => drop(self.open.insert(call.id, answered)),
            None => self.closing.push(call),
        }
        Ok(())
    }

    /// It reads while it writes, or both sides could wait for room. It returns once no client is left.
    async fn converse(&mut self, unsent: &mut Vec<u8>) -> io::Result<()> {
        let (reader, mut writer) = connect(&self.path).await?.into_split();
        let codec = LinesCodec::new_with_max_length(2 * MAX_MESSAGE_BYTES);
        let mut answers = FramedRead::new(reader, codec);
        loop {
            tokio::select! {
                biased;
                line = answers.next() => {
                    let line = line.ok_or_else(|| io::Error::other("it was closed"))?;
                    let answer: SocketAnswer = serde_json::from_str(&line.map_err(io::Error::other)?)?;
                    drop(self.open.remove(&answer.id).map(|answered| answered.send(Ok(answer.body))));
                }
                count = writer.write(unsent), if !unsent.is_empty() => drop(unsent.drain(..count?)),
                next = self.queued.recv(), if unsent.is_empty() => match next {
                    Some((call, answered)) => self.take(call, answered, unsent)?,
                    None => return Ok(()),
                },
            }
        }
    }
}

fn add_line(lines: &mut Vec<u8>, call: &SocketCall) -> io::Result<()> {
    serde_json::to_writer(&mut *lines, call)?;
    lines.push(b'\n');
    Ok(())
}

/// By a short alias, since an address holds only 108 bytes.
async fn connect(path: &Path) -> io::Result<UnixStream> {
    let folder = File::open(path.parent().unwrap_or(path))?;
    let alias = PathBuf::from(format!("/proc/self/fd/{}", folder.as_raw_fd()));
    UnixStream::connect(alias.join(path.file_name().unwrap_or_default())).await
}
