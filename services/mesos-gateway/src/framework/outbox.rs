//! The events that a scheduler has yet to read.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::Stream;
use serde_json::Value;
use tokio::sync::{Notify, watch};
use tokio::time::{Instant, timeout};

use crate::lock;
use crate::wire::event::{HEARTBEAT_SECS, heartbeat, record};

const CHUNK_BYTES: usize = 64 * 1024;
/// Above this, whatever can wait does.
const ROOMY_BYTES: usize = 1024 * 1024;
const MAX_BYTES: usize = 16 * 1024 * 1024;
/// A scheduler may well spend some time in a callback, and being dropped can cost it its tasks.
const READ_PATIENCE: Duration = Duration::from_secs(120);

#[derive(Debug, Clone, PartialEq)]
pub enum End {
    /// The scheduler has gone, and its `failover_timeout` begins.
    Disconnected(&'static str),
    /// The framework is no longer this stream's.
    Released,
}

pub struct Outbox {
    unread: Mutex<Unread>,
    filled: Notify,
    pub drained: Notify,
    end: watch::Sender<Option<End>>,
}

struct Unread {
    bytes: VecDeque<u8>,
    last_read: Instant,
}

/// Tells when the HTTP response is dropped.
struct Reader(Arc<Outbox>);

impl Drop for Reader {
    fn drop(&mut self) {
        self.0.end(End::Disconnected("it closed its connection"));
    }
}

impl Outbox {
    pub fn new() -> Arc<Self> {
        let unread = Mutex::new(Unread { bytes: VecDeque::new(), last_read: Instant::now() });
        let (filled, drained, end) = (Notify::new(), Notify::new(), watch::Sender::new(None));
        Arc::new(Self { unread, filled, drained, end })
    }

    pub fn push(&self, event: &Value) {
        if self.has_ended() {
            return;
        }
        let (record, mut unread) = (record(event), lock(&self.unread));
        if unread.bytes.len() + record.len() > MAX_BYTES {
            unread.bytes = VecDeque::new();
            return self.end(End::Disconnected("it left over 16 MiB of events unread"));
        }
        unread.bytes.extend(record.as_bytes());
        self.filled.notify_one();
    }

    pub fn has_room(&self) -> bool {
        lock(&self.unread).bytes.len() < ROOMY_BYTES
    }

    /// Even an idle stream is read, for its heartbeats.
    pub fn end_if_stalled(&self) {
        if lock(&self.unread).last_read.elapsed() > READ_PATIENCE {
            self.end(End::Disconnected("it has read nothing for 2 minutes"));
        }
    }

    /// The first cause stands, except that a release overrules a disconnection.
    pub fn end(&self, cause: End) {
        self.end.send_modify(|end| {
            if end.is_none() || cause == End::Released {
                *end = Some(cause);
            }
        });
        self.filled.notify_one();
    }

    pub fn has_ended(&self) -> bool {
        self.end.borrow().is_some()
    }

    pub async fn ended(&self) -> End {
        let mut end = self.end.subscribe();
        let cause = end.wait_for(Option::is_some).await.ok().and_then(|cause| cause.clone());
        cause.unwrap_or(End::Released)
    }

    pub async fn released(&self) {
        // It cannot fail, since `self` is the sender.
        drop(self.end.subscribe().wait_for(|end| *end == Some(End::Released)).await);
    }

    pub fn stream(self: Arc<Self>) -> impl Stream<Item = Result<Vec<u8>, Infallible>> {
        futures_util::stream::unfold(Reader(self), |reader| async move {
            let chunk = reader.0.next_chunk().await?;
            Some((Ok(chunk), reader))
        })
    }

    async fn next_chunk(&self) -> Option<Vec<u8>> {
        while lock(&self.unread).bytes.is_empty() {
            if self.has_ended() {
                return None;
            }
            if timeout(Duration::from_secs(HEARTBEAT_SECS), self.filled.notified()).await.is_err() {
                break;
            }
        }
        let mut unread = lock(&self.unread);
        let length = unread.bytes.len().min(CHUNK_BYTES);
        let mut chunk: Vec<u8> = unread.bytes.drain(..length).collect();
        // Some clients see an event only once the next record begins.
        if unread.bytes.is_empty() {
            chunk.extend(record(&heartbeat()).as_bytes());
            unread.bytes.shrink_to(CHUNK_BYTES);
        }
        unread.last_read = Instant::now();
        self.drained.notify_one();
        Some(chunk)
    }
}
