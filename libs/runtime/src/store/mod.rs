//! The records that cannot be rebuilt, in a JetStream key-value bucket.

mod fence;
mod listing;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::SystemTime;

use async_nats::jetstream::context::PublishErrorKind;
use async_nats::jetstream::kv::{self, CreateErrorKind};
use async_nats::jetstream::message::PublishMessage;
use async_nats::jetstream::{Context, stream};
use bus_schema::internal::Epoch;
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use tokio::runtime::Handle;

pub(crate) use self::fence::Keeps;
use self::fence::WriteFence;
pub(crate) use self::listing::Listing;
use crate::{Replicas, RuntimeError, streams, write_failures};

const BUCKET: &str = "tender";
/// Raised only by a change that an older release would misread; a new optional field is not one.
const FORMAT: u32 = 1;
const REQUESTS_AT_ONCE: usize = 256;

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
    jetstream: Context,
    /// Where it was opened. Fenced writes take their turns there, however busy their callers are.
    home: Handle,
    /// Set in a lease holder's store, whose `put` and `delete` fail once it has a successor.
    fence: Option<Arc<WriteFence>>,
}

impl Store {
    /// The stream beneath the bucket.
    pub const STREAM: &str = "KV_tender";

    pub async fn open(jetstream: &Context) -> Result<Self, RuntimeError> {
        Self::open_with(jetstream, Replicas::Auto).await
    }

    /// `replicas` matters only if the store has to be made.
    pub async fn open_with(jetstream: &Context, replicas: Replicas) -> Result<Self, RuntimeError> {
        let config = stream::Config {
            name: Self::STREAM.into(),
            subjects: vec![format!("$KV.{BUCKET}.>")],
            max_messages_per_subject: 1,
            discard: stream::DiscardPolicy::New,
            allow_rollup: true,
            // Direct reads may come from a replica that is behind.
            allow_direct: false,
            ..stream::Config::default()
        };
        let stream = streams::open(jetstream, config, replicas).await?;
        let bucket = jetstream.get_key_value(BUCKET).await;
        let bucket = bucket.map_err(|cause| RuntimeError::failed("open the store", cause))?;
        Ok(Self {
            bucket,
            stream,
            jetstream: jetstream.clone(),
            home: Handle::current(),
            fence: None,
        })
    }

    /// `early` is what was read of the holder's records before it had the lease.
    pub(crate) fn fenced(
        &self,
        lease: String,
        epoch: Epoch,
        keeps: Keeps,
        early: Option<Listing>,
    ) -> Self {
        Self { fence: Some(Arc::new(WriteFence::new(lease, epoch, keeps, early))), ..self.clone() }
    }

    pub async fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, RuntimeError> {
        let bytes = self.bucket.get(key).await.map_err(failed("read", key))?;
        bytes.iter().for_each(|bytes| self.note(key, bytes));
        bytes.map(|bytes| decode(key, &bytes)).transpose()
    }

    pub async fn put(&self, key: &str, record: &impl Serialize) -> Result<(), RuntimeError> {
        let value = encode(key, record)?;
        let written = match &self.fence {
            Some(fence) => fence.write(self, key, Some(value)).await.map(drop),
            None => self.bucket.put(key, value).await.map(drop).map_err(failed("write", key)),
        };
        write_failures::note(Self::STREAM, written)
    }

    /// If the last write failed, finds out whether writes work again.
    pub async fn retry_after_failure(&self) -> Result<(), RuntimeError> {
        if write_failures::has_failed(Self::STREAM) {
            self.put("probe", &true).await
        } else {
            Ok(())
        }
    }

    /// Writes only if the key is free, and tells whether it was. Of racing writers, one wins.
    pub async fn create(&self, key: &str, record: &impl Serialize) -> Result<bool, RuntimeError> {
        // While nats-servers of several releases run together, a replica may apply a create that its
        // leader has refused.
        if self.bucket.get(key).await.map_err(failed("read", key))?.is_some() {
            return Ok(false);
        }
        let value = encode(key, record)?;
        self.note(key, &value);
        let created = match self.bucket.create(key, value).await {
            Ok(_) => Ok(true),
            Err(error) if error.kind() == CreateErrorKind::AlreadyExists => Ok(false),
            Err(error) => Err(failed("create", key)(error)),
        };
        write_failures::note(Self::STREAM, created)
    }

    /// Writes the record under each of these keys that is free, much faster than `put` could, and
    /// returns the keys that were not, or that were deleted lately. It is for records that do no harm by being there: a holder
    /// that has a successor gets an error, but may have left some behind.
    pub async fn add_all(
        &self,
        keys: Vec<String>,
        record: &impl Serialize,
    ) -> Result<Vec<String>, RuntimeError> {
        let Some(first) = keys.first().cloned() else { return Ok(keys) };
        let value = encode(&first, record)?;
        let add = async |key: String| {
            // Unlike other comparisons of one key, that with nothing holds on three replicas.
            let message = PublishMessage::build().expected_last_subject_sequence(0);
            let sent =
                self.jetstream.send_publish(self.subject(&key), message.payload(value.clone()));
            match async { sent.await?.await }.await {
                Ok(_) => self.fence.iter().for_each(|fence| fence.keep(&key, Some(value.clone()))),
                Err(error) if error.kind() == PublishErrorKind::WrongLastSequence => {
                    return Ok(Some(key));
                }
                Err(error) => return Err(failed("create", &key)(error)),
            }
            Ok(None)
        };
        self.require_tenure(&first).await?;
        let added = futures_util::stream::iter(keys).map(add).buffer_unordered(REQUESTS_AT_ONCE);
        let taken = added.try_filter_map(async |key| Ok(key)).try_collect().await;
        let taken = write_failures::note(Self::STREAM, taken)?;
        // No claim by now means that a successor's listing will come after all these writes.
        self.require_tenure(&first).await?;
        Ok(taken)
    }

    async fn require_tenure(&self, key: &str) -> Result<(), RuntimeError> {
        match &self.fence {
            Some(fence) => fence.clear(self, key).await.map(drop),
            None => Ok(()),
        }
    }

    /// It leaves a marker, for [`Self::purge_markers`] to remove. From 2.10 on, nats-server does not
    /// record at once that a write has replaced the one before. If the marker were purged now and
    /// the server killed, an earlier record would come back.
    pub async fn delete(&self, key: &str) -> Result<(), RuntimeError> {
        match &self.fence {
            Some(fence) => fence.write(self, key, None).await.map(drop),
            None => self.bucket.delete(key).await.map_err(failed("delete", key)),
        }
    }

    /// Removes the markers of deletions from before this time. It reads every record.
    pub async fn purge_markers(&self, before: SystemTime) -> Result<(), RuntimeError> {
        for key in self.survey("").await?.1 {
            let entry = self.bucket.entry(&key).await.map_err(failed("read", &key))?;
            let is_due = |entry: &kv::Entry| {
                entry.operation != kv::Operation::Put && SystemTime::from(entry.created) < before
            };
            if let Some(marker) = entry.filter(is_due) {
                // Only up to the marker, since the key may be in use again by now.
                let purge = self.stream.purge().filter(self.subject(&key));
                purge.sequence(marker.revision + 1).await.map_err(failed("tidy", &key))?;
            }
        }
        Ok(())
    }

    /// The rest of each key that begins with `prefix` and a dot. Some may have been deleted.
    pub async fn keys(&self, prefix: &str) -> Result<Vec<String>, RuntimeError> {
        Ok(self.survey(&format!("{prefix}.")).await?.1)
    }

    /// The bucket's last sequence, and the epochs of a lease's claims as of then or later.
    pub(crate) async fn epochs(&self, lease: &str) -> Result<(u64, BTreeSet<Epoch>), RuntimeError> {
        let ((_, last), keys) = self.survey(&format!("lease.{lease}.")).await?;
        Ok((last, keys.iter().filter_map(|key| key.parse().ok().map(Epoch)).collect()))
    }

    /// Stores again what the lease holder has read or written of its own, and tells how much that is.
    pub(crate) async fn write_kept_records(&self) -> Result<usize, RuntimeError> {
        match &self.fence {
            Some(fence) => fence.write_copies(self).await,
            None => Ok(0),
        }
    }

    /// When the bucket was made, its last sequence, and the rest of each key.
    async fn survey(&self, prefix: &str) -> Result<((SystemTime, u64), Vec<String>), RuntimeError> {
        let start = self.subject(prefix);
        let subjects = self.stream.info_with_subjects(format!("{start}>")).await;
        let subjects = subjects.map_err(failed("list", prefix))?;
        let as_of = (subjects.info.created.into(), subjects.info.state.last_sequence);
        let rest = |(subject, _count): (String, usize)| {
            subject.strip_prefix(&start).unwrap_or(&subject).to_owned()
        };
        Ok((as_of, subjects.map_ok(rest).try_collect().await.map_err(failed("list", prefix))?))
    }

    fn note(&self, key: &str, value: &Bytes) {
        self.fence.iter().for_each(|fence| fence.note(key, value));
    }

    fn subject(&self, key: &str) -> String {
        format!("{}{key}", self.bucket.prefix)
    }
}

fn failed<E: std::fmt::Display>(verb: &str, key: &str) -> impl Fn(E) -> RuntimeError {
    move |cause| RuntimeError::failed(format!("{verb} {key} in the store"), cause)
}

fn encode(key: &str, record: &impl Serialize) -> Result<Bytes, RuntimeError> {
    let stored = Stored { format: FORMAT, record };
    serde_json::to_vec(&stored).map(Bytes::from).map_err(failed("encode", key))
}

pub(crate) fn decode<T: DeserializeOwned>(key: &str, bytes: &[u8]) -> Result<T, RuntimeError> {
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
