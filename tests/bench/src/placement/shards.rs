//! The allocators under test, and the stopwatch.

use std::time::{Duration, Instant};

use anyhow::Result;
use bus_schema::codec::Encoding;
use bus_schema::internal::{Epoch, Post, RoleTable, ShardId, ShardRun, Time, ToProxy, ToShard};
use tender_allocator::{Allocator, Input};

pub const EPOCH: Epoch = Epoch(1);

#[derive(Debug, Clone, Copy)]
pub enum Work {
    /// Demand, offers, the ledger's approval, accepts, launches and releases.
    Placing,
    /// Heartbeats, ticks, digests and repeated demands.
    Periodic,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Spent {
    pub placing: Duration,
    pub periodic: Duration,
    pub longest: Duration,
    /// The bytes of the largest message to a shard.
    pub largest_message: usize,
}

pub struct Shards {
    cores: Vec<Allocator>,
    pub spent: Spent,
}

impl Shards {
    pub fn new(count: u16, started: Time) -> Self {
        let start = |shard| {
            let run = ShardRun { shard, epoch: EPOCH, started };
            Allocator::new(run, count, RoleTable::default(), shard.0.into())
        };
        Self { cores: ShardId::all(count).map(start).collect(), spent: Spent::default() }
    }

    /// The core gets a decoded copy, which like a real message shares no memory with what it keeps.
    pub fn deliver(
        &mut self,
        now: Time,
        shard: ShardId,
        (message, encoding): (&ToShard, Encoding),
        work: Work,
    ) -> Result<Vec<Post>> {
        let bytes = encoding.encode(message)?;
        self.spent.largest_message = self.spent.largest_message.max(bytes.len());
        Ok(self.step(now, shard, Input::Message(encoding.decode(&bytes)?), work))
    }

    pub fn step(&mut self, now: Time, shard: ShardId, input: Input, work: Work) -> Vec<Post> {
        let core = &mut self.cores[usize::from(shard.0)];
        let began = Instant::now();
        let mut posts = core.handle(now, input);
        let took = began.elapsed();
        // A tick or a digest that leads to an offer has done a placement's work.
        match work {
            Work::Periodic if !posts.iter().any(offers) => self.spent.periodic += took,
            _ => self.spent.placing += took,
        }
        self.spent.longest = self.spent.longest.max(took);
        let stored: Vec<_> = core.take_roster_changes().into_iter().map(|it| it.0).collect();
        if !stored.is_empty() {
            posts.extend(self.step(now, shard, Input::Stored(stored), work));
        }
        posts
    }
}

/// Whether it carries an offer, to a proxy or for the ledger's approval.
pub fn offers(post: &Post) -> bool {
    match post {
        Post::Proxy(_, ToProxy::Shard { news, .. }) => !news.grants.is_empty(),
        Post::Shard(_, ToShard::BudgetRequest(request) | ToShard::BudgetChange { request, .. }) => {
            !request.offers.is_empty()
        }
        _ => false,
    }
}
