//! The accounting stream: a JetStream stream with a subject for each user, so that one user's records
//! never push out another's.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Duration;

use async_nats::jetstream::consumer::DeliverPolicy;
use async_nats::jetstream::consumer::push::OrderedConfig;
use async_nats::jetstream::{Context, stream};
use bus_schema::UserName;
use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use tender_runtime::{Replicas, RuntimeError, streams, write_failures};
use tokio::time::timeout;
use tracing::{debug, warn};

use crate::Record;

pub const STREAM: &str = "tender_accounts";
const PREFIX: &str = "tender.internal.accounts";
const FORMAT: u32 = 1;
const KEPT_FOR: Duration = Duration::from_secs(400 * 86_400);
/// These two bound the space that one user can take.
const MESSAGES_PER_USER: i64 = 100_000;
const MESSAGE_BYTES: usize = 16 << 10;
const PATIENCE: Duration = Duration::from_secs(10);
const WRITTEN_AT_ONCE: usize = 256;

#[derive(Serialize, Deserialize)]
struct Stored<Records> {
    format: u32,
    records: Records,
}

fn failed<E: Display>(action: &str) -> impl Fn(E) -> RuntimeError {
    move |cause| RuntimeError::failed(format!("{action} the accounts"), cause)
}

/// Makes the stream if there is none.
pub async fn make(jetstream: &Context, replicas: Replicas) -> Result<(), RuntimeError> {
    let config = stream::Config {
        name: STREAM.into(),
        subjects: vec![format!("{PREFIX}.*")],
        max_age: KEPT_FOR,
        max_messages_per_subject: MESSAGES_PER_USER,
        ..stream::Config::default()
    };
    streams::open(jetstream, config, replicas).await.map(drop)
}

/// The records of one message, with their size.
type Unsent = (usize, Vec<Box<RawValue>>);

fn encode(records: &[Record]) -> serde_json::Result<Vec<(String, Bytes)>> {
    let mut by_user: BTreeMap<&UserName, Vec<Unsent>> = BTreeMap::new();
    for record in records {
        let (json, messages) = (to_raw_value(record)?, by_user.entry(&record.owner).or_default());
        let size = json.get().len();
        match messages.last_mut().filter(|(bytes, _)| bytes + size <= MESSAGE_BYTES) {
            Some((bytes, records)) => {
                *bytes += size;
                records.push(json);
            }
            None => messages.push((size, vec![json])),
        }
    }
    let mut encoded = Vec::new();
    for (user, messages) in by_user {
        for (_, records) in messages {
            let payload = serde_json::to_vec(&Stored { format: FORMAT, records })?;
            encoded.push((format!("{PREFIX}.{user}"), payload.into()));
        }
    }
    Ok(encoded)
}

fn decode(sequence: u64, payload: &[u8]) -> Result<Vec<Record>, RuntimeError> {
    let stored: Stored<&RawValue> = serde_json::from_slice(payload).map_err(failed("decode"))?;
    if stored.format > FORMAT {
        let key = format!("record {sequence} of the accounts");
        return Err(RuntimeError::NewerFormat { key, found: stored.format, known: FORMAT });
    }
    serde_json::from_str(stored.records.get()).map_err(failed("decode"))
}

/// Returns the sequence of the last, if there was any. After an error, some may have been written.
pub async fn append(jetstream: &Context, records: &[Record]) -> Result<Option<u64>, RuntimeError> {
    let mut last = None;
    for some in encode(records).map_err(failed("encode"))?.chunks(WRITTEN_AT_ONCE) {
        let writes = some.iter().cloned().map(|(subject, payload)| async move {
            jetstream.publish(subject, payload).await?.await
        });
        let acks = write_failures::note(STREAM, try_join_all(writes).await);
        last = last.max(acks.map_err(failed("write"))?.iter().map(|ack| ack.sequence).max());
    }
    Ok(last)
}

/// Gives `take` each message after this sequence, and returns the last sequence.
pub async fn read_after(
    jetstream: &Context,
    after: u64,
    mut take: impl FnMut(u64, Vec<Record>),
) -> Result<u64, RuntimeError> {
    let stream = jetstream.get_stream(STREAM).await.map_err(failed("open"))?;
    let state = &stream.cached_info().state;
    let last = state.last_sequence;
    if last <= after || state.messages == 0 {
        return Ok(last);
    }
    let config = OrderedConfig {
        deliver_subject: jetstream.client().new_inbox(),
        deliver_policy: DeliverPolicy::ByStartSequence { start_sequence: after + 1 },
        ..OrderedConfig::default()
    };
    let consumer = stream.create_consumer(config).await.map_err(failed("read"))?;
    let name = consumer.cached_info().name.clone();
    let mut pending =
        consumer.cached_info().num_pending + consumer.cached_info().delivered.consumer_sequence;
    let mut messages = consumer.messages().await.map_err(failed("read"))?;
    // The last may have been removed, so its sequence need never come.
    while pending > 0 {
        let next = timeout(PATIENCE, messages.next()).await.map_err(failed("read"))?;
        let message = next.ok_or("it ended early").map_err(failed("read"))?;
        let message = message.map_err(failed("read"))?;
        let info = message.info().map_err(failed("read"))?;
        let sequence = info.stream_sequence;
        pending = if sequence < last { info.pending } else { 0 };
        match decode(sequence, &message.payload) {
            Ok(records) => take(sequence, records),
            Err(error @ RuntimeError::NewerFormat { .. }) => return Err(error),
            Err(error) => warn!(%error, sequence, "a message of the accounts is passed over"),
        }
    }
    if let Err(error) = stream.delete_consumer(&name).await {
        debug!(%error, "the reader of the accounts is left to expire");
    }
    Ok(last)
}
