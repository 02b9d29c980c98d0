//! A lease holder's writes, none of which takes effect once a successor has claimed the lease.
//!
//! On three replicas, only the sequence of the whole stream is a safe thing to compare. So a write
//! names the bucket's last sequence as of a moment when no later claim was in it.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use async_nats::jetstream::context::PublishErrorKind;
use async_nats::jetstream::message::PublishMessage;
use bus_schema::internal::Epoch;
use bytes::Bytes;
use tokio::time::{sleep, timeout};

use super::{Listing, Store, failed};
use crate::RuntimeError;

/// For a write's turn and all its tries, each of which another writer can spoil.
const WRITE_PATIENCE: Duration = Duration::from_secs(5);
const MAX_PAUSE_MS: u64 = 50;

/// Tells whether the record under a key is the lease holder's to keep.
pub type Keeps = Arc<dyn Fn(&str) -> bool + Send + Sync>;

pub(super) struct WriteFence {
    lease: String,
    epoch: Epoch,
    keeps: Keeps,
    /// The sequence of our last write, unless anything may have followed it.
    cleared: tokio::sync::Mutex<Option<u64>>,
    /// The holder's records, from which a store that has lost them is filled again.
    copies: Mutex<BTreeMap<String, Bytes>>,
    early: Mutex<Option<Listing>>,
}

impl WriteFence {
    pub fn new(lease: String, epoch: Epoch, keeps: Keeps, early: Option<Listing>) -> Self {
        let (cleared, copies) = Default::default();
        Self { lease, epoch, keeps, cleared, copies, early: early.into() }
    }

    pub fn take_early(&self, prefix: &str) -> Option<Listing> {
        self.early.lock().unwrap_or_else(PoisonError::into_inner).take_if(|it| it.is_of(prefix))
    }

    fn copies(&self) -> MutexGuard<'_, BTreeMap<String, Bytes>> {
        self.copies.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn note(&self, key: &str, value: &Bytes) {
        if (self.keeps)(key) && !self.copies().contains_key(key) {
            // What was read shares a buffer that is far larger.
            self.copies().insert(key.to_owned(), Bytes::copy_from_slice(value));
        }
    }

    /// Returns the write's sequence. `None` marks the key as deleted.
    pub async fn write(
        self: &Arc<Self>,
        store: &Store,
        key: &str,
        value: Option<Bytes>,
    ) -> Result<u64, RuntimeError> {
        let (fence, own_store, own_key) = (self.clone(), store.clone(), key.to_owned());
        let write = async move { fence.write_in_turn(&own_store, own_key, value).await };
        let written = store.home.spawn(async { timeout(WRITE_PATIENCE, write).await }).await;
        written.map_err(failed("write", key))?.map_err(|_| timed_out(key))?
    }

    async fn write_in_turn(
        &self,
        store: &Store,
        key: String,
        value: Option<Bytes>,
    ) -> Result<u64, RuntimeError> {
        let mut cleared = self.cleared.lock().await;
        let sequence = self.append(store, &mut cleared, &key, value.clone()).await?;
        self.keep(&key, value);
        Ok(sequence)
    }

    pub fn keep(&self, key: &str, written: Option<Bytes>) {
        match written.filter(|_| (self.keeps)(key)) {
            Some(value) => self.copies().insert(key.to_owned(), value),
            None => self.copies().remove(key),
        };
    }

    pub async fn write_copies(&self, store: &Store) -> Result<usize, RuntimeError> {
        let keys: Vec<String> = self.copies().keys().cloned().collect();
        for key in &keys {
            let mut cleared = self.cleared.lock().await;
            let Some(value) = self.copies().get(key).cloned() else { continue };
            let write = self.append(store, &mut cleared, key, Some(value));
            timeout(WRITE_PATIENCE, write).await.map_err(|_| timed_out(key))??;
        }
        Ok(keys.len())
    }

    async fn append(
        &self,
        store: &Store,
        cleared: &mut Option<u64>,
        key: &str,
        value: Option<Bytes>,
    ) -> Result<u64, RuntimeError> {
        let mut conflicts = 0;
        loop {
            let last = match cleared.take() {
                Some(last) => last,
                None => self.clear(store, key).await?,
            };
            let message = match &value {
                Some(value) => PublishMessage::build().payload(value.clone()),
                None => PublishMessage::build().header("KV-Operation", "DEL"),
            };
            let message = message.expected_last_sequence(last);
            let sent = store.jetstream.send_publish(store.subject(key), message);
            match async { sent.await?.await }.await {
                Ok(ack) => return Ok(*cleared.insert(ack.sequence)),
                Err(error) if error.kind() == PublishErrorKind::WrongLastSequence => {}
                Err(error) => return Err(failed("write", key)(error)),
            }
            if conflicts > 0 {
                sleep(Duration::from_millis(fastrand::u64(..=conflicts.min(MAX_PAUSE_MS)))).await;
            }
            conflicts += 1;
        }
    }

    /// The bucket's last sequence, unless there is a successor.
    pub async fn clear(&self, store: &Store, key: &str) -> Result<u64, RuntimeError> {
        let (last, epochs) = store.epochs(&self.lease).await?;
        match epochs.last() {
            Some(&later) if later > self.epoch => {
                let cause =
                    format!("another server has taken over {} at epoch {}", self.lease, later.0);
                Err(failed("write", key)(cause))
            }
            _ => Ok(last),
        }
    }
}

fn timed_out(key: &str) -> RuntimeError {
    failed("write", key)(format!("JetStream did not take it within {WRITE_PATIENCE:?}"))
}
