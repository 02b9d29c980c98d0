//! Which encoding each peer can read.
//!
//! Every internal message names its encoding and its sender's schema. A peer gets bincode while its
//! last message was recent and had our schema, and JSON otherwise. The schema's fingerprint changes with
//! any edit, so this is what lets a cluster be upgraded one machine at a time where its messages are the same.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use async_nats::HeaderMap;
use bus_schema::AgentName;
use bus_schema::codec::{CodecError, Encoding, FINGERPRINT};
use bus_schema::internal::timing::SCHEMA_TRUSTED_FOR;
use bus_schema::internal::{Directory, ShardId, ToAgent, ToProxy, ToShard};
use bus_schema::v1::Empty;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Stamps JSON.
const SCHEMA_HEADER: &str = "Tender-Schema";
/// Bincode is followed by the fingerprint and this byte, in which JSON never ends, since a header costs
/// as much as a small message. Changing that needs a new fingerprint too.
const BINCODE_MARK: u8 = 0;
const OTHER_BUILD: &str = "it is from another build of Tender, which cannot work with this one: \
                           follow the upgrade steps in CHANGELOG.md";
const MAX_PEERS: usize = 256 * 1024;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum Peer {
    Shard(ShardId),
    Agent(AgentName),
    /// All proxies run under one lease, and so in one process.
    Proxies,
}

/// A message between actors.
pub trait Internal: DeserializeOwned + Send + 'static {
    /// Who sent it, if it says.
    fn sender(&self) -> Option<Peer>;

    /// Whether an agent of this name may send it.
    fn may_come_from(&self, agent: &str) -> bool {
        matches!(self.sender(), Some(Peer::Agent(sender)) if sender.as_str() == agent)
    }
}

impl Internal for Directory {
    fn sender(&self) -> Option<Peer> {
        None
    }
}

/// Its subject says it all.
impl Internal for Empty {
    fn sender(&self) -> Option<Peer> {
        None
    }

    fn may_come_from(&self, _: &str) -> bool {
        true
    }
}

impl Internal for ToShard {
    fn sender(&self) -> Option<Peer> {
        match self {
            Self::Agent(report) => Some(Peer::Agent(report.agent.clone())),
            Self::Framework(_) => Some(Peer::Proxies),
            Self::Digest(digest) | Self::DigestChange(digest) => {
                Some(Peer::Shard(digest.from.shard))
            }
            _ => None,
        }
    }
}

impl Internal for ToAgent {
    fn sender(&self) -> Option<Peer> {
        match self {
            Self::RollCall { from, .. }
            | Self::Welcome { from, .. }
            | Self::Launch { from, .. } => Some(Peer::Shard(from.shard)),
            Self::Query { .. } | Self::Ack { .. } => Some(Peer::Proxies),
            _ => None,
        }
    }
}

impl Internal for ToProxy {
    fn may_come_from(&self, sender: &str) -> bool {
        match self {
            Self::Statuses { agent, .. } | Self::NeverStarted { agent, .. } => {
                agent.as_str() == sender
            }
            _ => false,
        }
    }

    fn sender(&self) -> Option<Peer> {
        match self {
            Self::Shard { from, .. } => Some(Peer::Shard(from.shard)),
            Self::Resync(shard) => Some(Peer::Shard(*shard)),
            Self::Statuses { agent, .. } => Some(Peer::Agent(agent.clone())),
            _ => None,
        }
    }
}

/// What an internal message says of its encoding.
#[derive(Debug, Clone, Copy)]
pub(crate) struct WireFormat {
    encoding: Encoding,
    pub(crate) same_schema: bool,
}

impl WireFormat {
    pub(crate) fn encode(
        encoding: Encoding,
        message: &impl Serialize,
    ) -> Result<(Option<HeaderMap>, Vec<u8>), CodecError> {
        let mut payload = encoding.encode(message)?;
        if encoding == Encoding::Bincode {
            payload.extend(FINGERPRINT.bytes().chain([BINCODE_MARK]));
            return Ok((None, payload));
        }
        let mut headers = HeaderMap::new();
        headers.insert(SCHEMA_HEADER, format!("json/{FINGERPRINT}"));
        Ok((Some(headers), payload))
    }

    pub(crate) fn of(message: &async_nats::Message) -> Self {
        let header = message.headers.as_ref().and_then(|headers| headers.get(SCHEMA_HEADER));
        let (name, schema) = header.and_then(|text| text.as_str().split_once('/')).unzip();
        match (name, message.payload.split_last()) {
            (None, Some((&BINCODE_MARK, rest))) => {
                let same_schema = rest.ends_with(FINGERPRINT.as_bytes());
                Self { encoding: Encoding::Bincode, same_schema }
            }
            _ => Self { encoding: Encoding::Json, same_schema: schema == Some(FINGERPRINT) },
        }
    }

    /// `payload` is that of the message which has this stamp.
    pub(crate) fn decode<T: DeserializeOwned>(self, payload: &[u8]) -> Result<T, String> {
        let body = match self.encoding {
            Encoding::Bincode if !self.same_schema => return Err(OTHER_BUILD.into()),
            Encoding::Bincode => &payload[..payload.len().saturating_sub(FINGERPRINT.len() + 1)],
            _ => payload,
        };
        self.encoding.decode(body).map_err(|error| match self.same_schema {
            true => error.to_string(),
            false => format!("{OTHER_BUILD} ({error})"),
        })
    }
}

/// When each peer was last heard with our schema.
#[derive(Default)]
pub(crate) struct Peers(Mutex<HashMap<Peer, Instant>>);

impl Peers {
    fn lock(&self) -> MutexGuard<'_, HashMap<Peer, Instant>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn heard(&self, peer: Peer, format: WireFormat) {
        let mut peers = self.lock();
        if !format.same_schema {
            peers.remove(&peer);
            return;
        }
        if peers.len() >= MAX_PEERS {
            // Forgetting costs each peer a few messages in JSON, and no more.
            peers.clear();
        }
        peers.insert(peer, Instant::now());
    }

    pub(crate) fn encoding_for(&self, peer: &Peer) -> Encoding {
        match self.lock().get(peer) {
            Some(heard) if heard.elapsed() < SCHEMA_TRUSTED_FOR => Encoding::Bincode,
            _ => Encoding::Json,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_of_the_released_build_is_refused_with_the_upgrade_step() {
        let released = br#"{"Ack": {"launches": []}}"#;
        let refusal = |encoding, same_schema| {
            WireFormat { encoding, same_schema }.decode::<ToAgent>(released).unwrap_err()
        };
        assert!(refusal(Encoding::Json, false).starts_with(OTHER_BUILD));
        assert_eq!(refusal(Encoding::Bincode, false), OTHER_BUILD);
        assert!(refusal(Encoding::Json, true).contains("proxies"));
        assert!(!refusal(Encoding::Json, true).contains(OTHER_BUILD));
    }
}
