//! Reading a task's captured output from its agent.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The most that one [`LogChunk`] holds.
pub const MAX_LOG_CHUNK_BYTES: u64 = 256 * 1024;
/// The longest that an agent waits for more output before it answers.
pub const MAX_LOG_WAIT_MS: u64 = 5000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Stream {
    Stdout,
    Stderr,
}

message! {
    /// The reader keeps the offset, so a slow one loses nothing.
    pub struct ReadLog {
        /// From the task's update.
        launch: String,
        stream: Stream,
        ;
        offset: u64,
        /// If there is nothing past `offset` and the task lives, wait so long for more.
        wait_ms: u64,
        /// From the one reader of a task with `live_output`: also take what is not stored.
        live: bool,
    }
}

message! {
    #[derive(Default)]
    pub struct LogChunk {
        ;
        /// Base64 in JSON, since output need not be text.
        #[serde(serialize_with = "to_base64", deserialize_with = "from_base64")]
        data: Vec<u8>,
        /// The task has ended and nothing follows `data`.
        end: bool,
        /// Where `data` begins, if that is not where it was asked for.
        offset: Option<u64>,
    }
}

pub(super) fn to_base64<S: Serializer>(data: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&STANDARD.encode(data))
}

pub(super) fn from_base64<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
    STANDARD.decode(String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
}
