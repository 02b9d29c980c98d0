//! The records that cannot be rebuilt, in a JetStream key-value bucket.

use std::collections::BTreeMap;

use async_nats::jetstream::kv::{self, CreateErrorKind};
use async_nats::jetstream::{Context, stream};
use bytes::Bytes;
use futures_util::TryStreamExt;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::RuntimeError;

const BUCKET: &str = "tender";
/// Raised only by a change that an older release would misread; a new optional field is not one.
const FORMAT: u32 = 1;
const READS_AT_ONCE: usize = 64;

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
        Ok(Self { bucket, stream })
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
        let prefix = prefix.trim_end_matches('.');
        // Not through a consumer, which waits in vain for a record that is deleted meanwhile.
        let start = format!("{}{prefix}.", self.bucket.prefix);
        let subjects = self.stream.info_with_subjects(format!("{start}>")).await;
        let subjects = subjects.map_err(failed("list", prefix))?.map_err(failed("list", prefix));
        let read = async |(subject, _count): (String, usize)| {
            let rest = subject.strip_prefix(&start).unwrap_or(&subject);
            let record = self.get(&format!("{prefix}.{rest}")).await?;
            Ok(record.map(|record| (rest.to_owned(), record)))
        };
        let records = subjects.map_ok(read).try_buffer_unordered(READS_AT_ONCE);
        records.try_filter_map(async |record| Ok(record)).try_collect().await
    }
}

fn failed<E: std::fmt::Display>(verb: &str, key: &str) -> impl Fn(E) -> RuntimeError {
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
