//! What every Tender actor needs: the bus, mailbox pumps, the store, leases and trace context.
//!
//! A server-side actor crate has an async `start` that takes a [`ServerContext`] and its lease's epoch,
//! starts its actor, feeds it through a [`Service`] and returns that once it is subscribed.

mod bus;
mod clock;
#[cfg(test)]
mod damage;
mod error;
mod inbound;
mod lease;
mod line;
pub mod metrics;
mod outbox;
mod peers;
mod service;
pub mod shares;
mod store;
pub mod streams;
pub mod throttle;
pub mod trace;
mod turns;
pub mod write_failures;

use bus_schema::internal::{ShardAnswer, ShardId, ShardQuery};

pub use bus::Bus;
pub use clock::Clock;
pub use error::RuntimeError;
pub use inbound::{Inbound, InboundBatch, Query, QueryReply, ReplyTo, Request, Tick};
pub use lease::{Lease, LeaseState, ServerId, Tenure};
pub use line::Line;
pub use peers::Internal;
pub use service::{Service, StepDown};
pub use store::Store;
pub use streams::Replicas;

/// What a server gives to each of its actors.
#[derive(Clone)]
pub struct ServerContext {
    pub bus: Bus,
    pub store: Store,
    pub clock: Clock,
    pub shards: u16,
    pub jetstream: async_nats::jetstream::Context,
}

impl ServerContext {
    /// Each shard's answer, in the order of the shards, or why there is none.
    pub async fn ask_every_shard(&self, query: &ShardQuery) -> Vec<Result<ShardAnswer, String>> {
        let asks = ShardId::all(self.shards).map(|shard| self.bus.query(shard, query));
        let answers = futures_util::future::join_all(asks).await;
        answers.into_iter().map(|answer| answer.map_err(|error| error.to_string())).collect()
    }

    /// Opens the cluster's store, making it if the cluster is new.
    pub async fn open(bus: Bus, shards: u16) -> Result<Self, RuntimeError> {
        let jetstream = bus.jetstream();
        let store = Store::open(&jetstream).await?;
        Ok(Self { bus, store, clock: Clock::start(), shards, jetstream })
    }

    /// The same for a lease's holder, which a successor's claim fences off.
    #[must_use]
    pub fn during(&self, tenure: Tenure) -> Self {
        Self { bus: tenure.bus, store: tenure.store, ..self.clone() }
    }
}
