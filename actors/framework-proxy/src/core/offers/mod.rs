//! The offers that the framework holds, and those that it held lately.

mod accept;
mod check_task;
mod closed;
mod cutting;
mod handler;
mod remainder;

use std::collections::{BTreeMap, BTreeSet};

use bus_schema::Seconds;
use bus_schema::internal::{Grant, OfferId, ShardId, Time};
use bus_schema::v1::{Offer, OfferCounts, RejectedTask};

pub use accept::RawAccept;
pub use handler::OfferHandler;

use self::closed::ClosedOffers;

struct Held {
    grant: Grant,
    /// `None` for a part of a gang that is not complete, which the framework has not been shown.
    shown: Option<Time>,
    /// All the offers of its gang, once that is shown.
    gang: Vec<OfferId>,
}

#[derive(Default)]
pub struct Offers {
    held: BTreeMap<OfferId, Held>,
    expiries: BTreeSet<(Time, OfferId)>,
    closed: ClosedOffers,
    /// The first task that the last accept could not launch.
    last_refusal: Option<RejectedTask>,
    /// How long its offers are safe from recall. It grows when the framework accepts one too late.
    time_to_answer: Seconds,
    counts: OfferCounts,
}

impl Offers {
    pub fn next_expiry(&self) -> Option<Time> {
        self.expiries.first().map(|&(at, _)| at)
    }

    pub fn held_from(&self, shard: ShardId) -> impl Iterator<Item = OfferId> + '_ {
        let first = OfferId { shard, started: Time(0), seq: 0 };
        self.held.range(first..).map(|(&id, _)| id).take_while(move |id| id.shard == shard)
    }

    /// Those that the framework has been shown and may still answer.
    pub fn open(&self) -> impl Iterator<Item = &Offer> {
        self.held.values().filter(|held| held.shown.is_some()).map(|held| &held.grant.offer)
    }

    /// The id of one of those.
    fn open_id(&self, name: &str) -> Option<OfferId> {
        let id = name.parse().ok()?;
        self.held.get(&id).filter(|held| held.shown.is_some()).map(|_| id)
    }

    pub fn last_refusal(&self) -> Option<&RejectedTask> {
        self.last_refusal.as_ref()
    }

    pub fn counts(&self) -> &OfferCounts {
        &self.counts
    }

    /// From now on, an offer that is not remembered may have been accepted by another proxy.
    pub fn doubt_unknown(&mut self) {
        self.closed.has_gaps = true;
    }

    /// For a new term, which ends them on their shards too.
    pub fn close_all(&mut self) {
        for id in std::mem::take(&mut self.held).into_keys() {
            self.closed.note(id, "was made to an earlier session", None);
        }
        self.expiries.clear();
    }
}
