//! The records that cannot be rebuilt, in a JetStream key-value bucket.

use std::collections::BTreeMap;
use std::time::Duration;

use async_nats::jetstream::consumer::DeliverPolicy;
use async_nats::jetstream::consumer::push::OrderedConfig;
use async_nats::jetstream::kv::{self, CreateErrorKind};
use async_nats::jetstream::{Context, stream};
use bytes::Bytes;
use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tracing::debug;

use crate::RuntimeError;

const BUCKET: &str = "tender";
/// Raised only by a change that an older release would misread; a new optional field is not one.
const FORMAT: u32 = 1;
const LIST_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    format: u32,
    record: T,
}

/// JSON records under keys made of names and dots, such as `framework.ada.spark`.
#[derive(Clone)]
pub struct Store {
    bucket: kv::Store,
    stream: stream::Stream,
    client: async_nats::Client,
}

impl Store {
    pub async fn open(jetstream: &Context) -> Result<Self, RuntimeError> {
        const ACTION: &str = "open the store (does nats-server run with JetStream?)";
        // The client's own way to make a bucket fails against nats-server 2.9.
        let config = stream::Config {
            name: format!("KV_{BUCKET}"),
            subjects: vec![format!("$KV.{BUCKET}.>")],
            max_messages_per_subject: 1,
            discard: stream::DiscardPolicy::New,
            allow_rollup: true,
            // Direct reads may come from a replica that is behind.
            allow_direct: false,
            ..stream::Config::default()
        };
        let stream = jetstream.get_or_create_stream(config).await;
        let stream = stream.map_err(|cause| RuntimeError::failed(ACTION, cause))?;
        let bucket = jetstream.get_key_value(BUCKET).await;
        let bucket = bucket.map_err(|cause| RuntimeError::failed(ACTION, cause))?;
        Ok(Self { bucket, stream, client: jetstream.client() })
    }

    pub async fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, RuntimeError> {
        let bytes = self.bucket.get(key).await.map_err(failed("read", key))?;
        bytes.map(|bytes| decode(key, &bytes)).transpose()
    }

    pub async fn put(&self, key: &str, record: &impl Serialize) -> Result<(), RuntimeError> {
        self.bucket.put(key, encode(key, record)?).await.map(drop).map_err(failed("write", key))
    }

    /// Writes only if the key is free, and tells whether it was. Of racing writers, one wins.
    pub async fn create(&self, key: &str, record: &impl Serialize) -> Result<bool, RuntimeError> {
        match self.bucket.create(key, encode(key, record)?).await {
            Ok(_) => Ok(true),
            Err(error) if error.kind() == CreateErrorKind::AlreadyExists => Ok(false),
            Err(error) => Err(failed("create", key)(error)),
        }
    }

    pub async fn delete(&self, key: &str) -> Result<(), RuntimeError> {
        // The bucket's own delete would leave a marker for ever.
        let purge = self.stream.purge().filter(format!("{}{key}", self.bucket.prefix));
        purge.await.map(drop).map_err(failed("delete", key))
    }

    /// The records whose keys begin with `prefix` and a dot, by the rest of their keys.
    pub async fn list<T: DeserializeOwned>(
        &self,
        prefix: &str,
    ) -> Result<BTreeMap<String, T>, RuntimeError> {
        let start = format!("{}{}.", self.bucket.prefix, prefix.trim_end_matches('.'));
        let config = OrderedConfig {
            deliver_subject: self.client.new_inbox(),
            filter_subject: format!("{start}>"),
            deliver_policy: DeliverPolicy::All,
            ..OrderedConfig::default()
        };
        let consumer = self.stream.create_consumer(config).await.map_err(failed("list", prefix))?;
        let (name, mut pending) = {
            let info = consumer.cached_info();
            (info.name.clone(), info.num_pending + info.delivered.consumer_sequence)
        };
        let mut messages = consumer.messages().await.map_err(failed("list", prefix))?;
        let mut records = BTreeMap::new();
        while pending > 0 {
            let next = tokio::time::timeout(LIST_PATIENCE, messages.next()).await;
            let next = next.map_err(failed("list", prefix))?;
            let next = next.ok_or_else(|| failed("list", prefix)("the listing ended early"))?;
            let message = next.map_err(failed("list", prefix))?;
            pending = message.info().map_err(failed("list", prefix))?.pending;
            let rest = message.subject.strip_prefix(&start).unwrap_or(&message.subject);
            // An empty record is the marker that other NATS tools leave when they delete a key.
            if !message.payload.is_empty() {
                records.insert(rest.to_owned(), decode(&message.subject, &message.payload)?);
            }
        }
        if let Err(error) = self.stream.delete_consumer(&name).await {
            debug!(%error, "a listing's consumer is left to expire");
        }
        Ok(records)
    }
}

fn failed<E: std::fmt::Display>(verb: &str, key: &str) -> impl FnOnce(E) -> RuntimeError {
    move |cause| RuntimeError::failed(format!("{verb} {key} in the store"), cause)
}

fn encode(key: &str, record: &impl Serialize) -> Result<Bytes, RuntimeError> {
    let stored = Stored { format: FORMAT, record };
    serde_json::to_vec(&stored).map(Bytes::from).map_err(failed("encode", key))
}

fn decode<T: DeserializeOwned>(key: &str, bytes: &[u8]) -> Result<T, RuntimeError> {
    let stored: Stored<&RawValue> = serde_json::from_slice(bytes).map_err(failed("decode", key))?;
    if stored.format > FORMAT {
        return Err(RuntimeError::NewerFormat {
            key: key.to_owned(),
            found: stored.format,
            known: FORMAT,
        });
    }
    serde_json::from_str(stored.record.get()).map_err(failed("decode", key))
}
