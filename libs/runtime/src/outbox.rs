//! The queue between actors, which cannot wait, and the NATS client, which may have to.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::Instant;

use async_nats::{Client, HeaderMap, Subject};
use bytes::Bytes;
use tokio::sync::{mpsc, oneshot, watch};
use tracing::{debug, error, warn};

use crate::turns::Turn;

const MAX_QUEUED_MESSAGES: usize = 128 * 1024;
const MAX_QUEUED_BYTES: usize = 256 * 1024 * 1024;
/// The NATS client's own queue counts messages, and with answers of this size it would take long to empty.
const LARGE_ANSWER_BYTES: usize = 32 * 1024;

/// Until when messages may leave. After that they wait for a later time, or are dropped if none can come.
pub(crate) type Gate = watch::Receiver<Instant>;

enum Item {
    Message {
        subject: Subject,
        headers: Option<HeaderMap>,
        payload: Bytes,
        turn: Option<Arc<Turn>>,
    },
    Flush(oneshot::Sender<()>),
}

/// Delivers in order and at most once: what does not fit the queue is dropped, as NATS itself would.
pub(crate) struct Outbox {
    queue: mpsc::Sender<Item>,
    queued_bytes: Arc<AtomicUsize>,
    dropped: AtomicU64,
}

impl Outbox {
    pub(crate) fn start(client: Client, gate: Option<Gate>) -> Self {
        let (queue, items) = mpsc::channel(MAX_QUEUED_MESSAGES);
        let queued_bytes = Arc::new(AtomicUsize::new(0));
        tokio::spawn(drain(client, items, queued_bytes.clone(), gate));
        Self { queue, queued_bytes, dropped: AtomicU64::new(0) }
    }

    pub(crate) fn push(
        &self,
        subject: Subject,
        headers: Option<HeaderMap>,
        payload: Bytes,
        turn: Option<Arc<Turn>>,
    ) {
        let size = payload.len();
        let fits = self.queued_bytes.fetch_add(size, Ordering::Relaxed) + size <= MAX_QUEUED_BYTES;
        if fits && self.queue.try_send(Item::Message { subject, headers, payload, turn }).is_ok() {
            return;
        }
        self.queued_bytes.fetch_sub(size, Ordering::Relaxed);
        let dropped = self.dropped.fetch_add(1, Ordering::Relaxed) + 1;
        if dropped.is_power_of_two() {
            warn!(dropped, "NATS is not taking messages, so some are being dropped");
        }
    }

    pub(crate) async fn flush(&self) -> bool {
        let (done, flushed) = oneshot::channel();
        self.queue.send(Item::Flush(done)).await.is_ok() && flushed.await.is_ok()
    }
}

async fn drain(
    client: Client,
    mut items: mpsc::Receiver<Item>,
    queued_bytes: Arc<AtomicUsize>,
    mut gate: Option<Gate>,
) {
    while let Some(item) = items.recv().await {
        if let Some(gate) = &mut gate
            && gate.wait_for(|&until| Instant::now() < until).await.is_err()
        {
            debug!("dropped a message, since its sender's lease is over");
            continue;
        }
        match item {
            Item::Message { subject, headers, payload, turn } => {
                let bytes = payload.len();
                let sent = match headers {
                    None => client.publish(subject.clone(), payload).await,
                    Some(it) => client.publish_with_headers(subject.clone(), it, payload).await,
                };
                queued_bytes.fetch_sub(bytes, Ordering::Relaxed);
                if let Err(error) = sent {
                    error!(%subject, bytes, %error, "cannot publish a message");
                } else if turn.is_some()
                    && bytes >= LARGE_ANSWER_BYTES
                    && let Err(error) = client.flush().await
                {
                    warn!(%error, "cannot flush the connection to NATS");
                }
            }
            Item::Flush(done) => match client.flush().await {
                Ok(()) => done.send(()).unwrap_or_else(|()| debug!("nobody waits for the flush")),
                Err(error) => warn!(%error, "cannot flush the connection to NATS"),
            },
        }
    }
}
