//! What the other shards have said of themselves, and what they were last told.

use std::collections::BTreeMap;

use bus_schema::internal::{Capacity, Digest, ShardId, Time};

/// What this shard has told the others.
#[derive(Default)]
pub struct SentDigests {
    /// Without its usage.
    pub last: Option<Digest>,
    pub next_whole: Time,
}

#[derive(Default)]
pub struct Peers {
    /// Without their usage, which is in the accounts.
    pub digests: BTreeMap<ShardId, Digest>,
    /// Of them all together.
    pub capacity: Capacity,
    pub sent: SentDigests,
}
