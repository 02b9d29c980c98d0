//! The one place that says yes to offers under a limit or beside a guarantee, for every shard.
//!
//! Each request replaces what the ledger had for that shard, so unused budget comes back by itself,
//! and a silent shard's last word goes on counting as used.

use std::collections::BTreeMap;

use bus_schema::internal::{BudgetRequest, BudgetVerdict, RoleTable, ShardId, ShardRun, Usage};
use bus_schema::{Resources, RoleName};

use super::quota::Quotas;

struct Books {
    version: (ShardRun, u64),
    total: Resources,
    usage: Vec<(RoleName, Usage)>,
}

#[derive(Default)]
pub struct Ledger {
    quotas: Quotas,
    shards: BTreeMap<ShardId, Books>,
}

impl Ledger {
    /// It starts knowing no shard: what they reported under other settings may be out of date.
    pub fn new(table: &RoleTable) -> Self {
        Self { quotas: Quotas::new(table, Resources::default()), shards: BTreeMap::new() }
    }

    /// `None` for a request that is stale, and until every shard has reported. The shard asks again.
    pub fn decide(&mut self, request: BudgetRequest, shards: u16) -> Option<BudgetVerdict> {
        let (version, none) = ((request.from, request.seq), Usage::default());
        let shard = request.from.shard;
        if shard.0 >= shards
            || self.shards.get(&shard).is_some_and(|books| books.version >= version)
        {
            return None;
        }
        if let Some(old) = self.shards.remove(&shard) {
            old.usage.iter().for_each(|(role, usage)| self.quotas.change(role, usage, &none));
            self.quotas.total -= &old.total;
        }
        let mut books = Books { version, total: request.total, usage: request.usage };
        books.usage.iter().for_each(|(role, usage)| self.quotas.change(role, &none, usage));
        self.quotas.total += &books.total;

        let complete = self.shards.len() + 1 == usize::from(shards);
        let mut granted = Vec::new();
        for (offer, role, usage) in request.offers.into_iter().filter(|_| complete) {
            if self.quotas.obstacle(&role, usage.firm.is_empty(), &usage.all).is_none() {
                self.quotas.change(&role, &none, &usage);
                books.usage.push((role, usage));
                granted.push(offer);
            }
        }
        self.shards.insert(shard, books);
        complete.then_some(BudgetVerdict { to: request.from, seq: request.seq, granted })
    }
}
