//! Times and identifiers.

use std::fmt;
use std::ops::Add;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{AgentName, ParseError, Seconds, quote};

/// Milliseconds since 1970 on one process's clock, which never steps while the process lives.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Time(pub u64);

impl Time {
    /// Zero if `earlier` is later.
    pub fn since(self, earlier: Time) -> Seconds {
        Seconds::from_millis(self.0.saturating_sub(earlier.0))
    }
}

impl std::fmt::Display for Time {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        /// RFC 3339 ends with the year 9999.
        const LATEST: u64 = 253_402_300_799_000;
        let since_1970 = std::time::Duration::from_millis(self.0.min(LATEST));
        humantime::format_rfc3339_seconds(std::time::UNIX_EPOCH + since_1970).fmt(f)
    }
}

impl Add<Seconds> for Time {
    type Output = Time;

    fn add(self, span: Seconds) -> Time {
        Time(self.0.saturating_add(span.as_millis()))
    }
}

/// Rises each time that a lease changes hands.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Epoch(pub u64);

#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct ShardId(pub u16);

impl ShardId {
    /// This shard also keeps the ledger of limits and guarantees, and redirects agents that are new.
    pub const FIRST: ShardId = ShardId(0);

    pub fn all(shards: u16) -> impl Iterator<Item = ShardId> {
        (0..shards).map(ShardId)
    }

    /// The shard that owns an agent. The hash is a rendezvous one, so a change in the count moves few
    /// agents, and it is written out here because every release must compute the same.
    pub fn of(agent: &AgentName, shards: u16) -> ShardId {
        let fnv = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3);
        let name = agent.as_str().bytes().fold(0xcbf2_9ce4_8422_2325, fnv);
        let weight = |shard: &ShardId| {
            let mixed = name.wrapping_add(u64::from(shard.0).wrapping_mul(0x9e37_79b9_7f4a_7c15));
            let mixed = (mixed ^ (mixed >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
            mixed ^ (mixed >> 31)
        };
        Self::all(shards).max_by_key(weight).unwrap_or(Self::FIRST)
    }
}

impl fmt::Display for ShardId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// One life of a shard's allocator. The start time keeps ids unique even if the store loses its epochs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ShardRun {
    pub shard: ShardId,
    pub epoch: Epoch,
    pub started: Time,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct OfferId {
    pub shard: ShardId,
    /// When its allocator started.
    pub started: Time,
    pub seq: u64,
}

impl fmt::Display for OfferId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}-{}-{}", self.started.0, self.shard, self.seq)
    }
}

impl FromStr for OfferId {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let read = || {
            let (started, rest) = text.split_once('-')?;
            let (shard, seq) = rest.split_once('-')?;
            let started = Time(u64::from_str_radix(started, 16).ok()?);
            Some(Self { shard: ShardId(shard.parse().ok()?), started, seq: seq.parse().ok()? })
        };
        read().ok_or_else(|| ParseError(format!("{} is not an offer id", quote(text))))
    }
}

/// One run of a task. Commands name this and not the task, whose id can be used again.
/// Its text is safe as a file name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LaunchId {
    pub offer: OfferId,
    pub index: u32,
}

impl fmt::Display for LaunchId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.offer, self.index)
    }
}

impl FromStr for LaunchId {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let read = || {
            let (offer, index) = text.rsplit_once('-')?;
            Some(Self { offer: offer.parse().ok()?, index: index.parse().ok()? })
        };
        read().ok_or_else(|| ParseError(format!("{} is not a launch id", quote(text))))
    }
}
