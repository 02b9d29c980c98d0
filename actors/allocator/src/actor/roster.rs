//! A shard's part of the roster, in the store.

use std::time::Duration;

use bus_schema::AgentName;
use bus_schema::internal::ShardId;
use tender_runtime::{RuntimeError, Store};
use tracing::warn;

use crate::{RosterChange, RosterRecord};

const PREFIX: &str = "roster";
const RETRY_AFTER: Duration = Duration::from_secs(1);
/// For fewer, the checks around a bulk write cost more than it saves.
const WORTH_A_BULK_WRITE: usize = 8;

pub async fn load(
    store: &Store,
    shard: ShardId,
    shards: u16,
) -> Result<impl Iterator<Item = (AgentName, RosterRecord)> + use<>, RuntimeError> {
    let is_ours = |name: &str| name.parse().is_ok_and(|name| ShardId::of(&name, shards) == shard);
    let records = store.list_some(PREFIX, is_ours).await?;
    Ok(records.into_iter().filter_map(|(name, record)| Some((name.parse().ok()?, record))))
}

/// Tries for as long as the allocator lives, and returns the names once all are stored.
pub async fn store(store: Store, changes: Vec<RosterChange>) -> Vec<AgentName> {
    let names = changes.iter().map(|(name, _)| name.clone()).collect();
    let plain = Some(RosterRecord::default());
    let changes = changes.into_iter().map(|(name, record)| (format!("{PREFIX}.{name}"), record));
    let (listed, others): (Vec<_>, Vec<_>) = changes.partition(|(_, record)| *record == plain);
    let mut listed: Vec<String> = listed.into_iter().map(|(key, _)| key).collect();
    if listed.len() >= WORTH_A_BULK_WRITE {
        // At worst, a plain record that a replaced allocator left makes a later one wait for its agent.
        listed =
            patiently(async || store.add_all(listed.clone(), &RosterRecord::default()).await).await;
    }
    for (key, record) in
        others.into_iter().chain(listed.into_iter().map(|key| (key, plain.clone())))
    {
        match &record {
            Some(record) => patiently(async || store.put(&key, record).await).await,
            None => patiently(async || store.delete(&key).await).await,
        }
    }
    names
}

async fn patiently<T>(write: impl AsyncFn() -> Result<T, RuntimeError>) -> T {
    loop {
        match write().await {
            Ok(outcome) => return outcome,
            Err(error) => warn!(%error, "the roster is not stored, and will be tried again"),
        }
        actix::clock::sleep(RETRY_AFTER).await;
    }
}
