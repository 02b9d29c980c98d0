//! The one place that says yes to offers under a limit or beside a guarantee, for every shard.
//!
//! Each request replaces what the ledger had for that shard, or for the roles that it names, so
//! unused budget comes back by itself, and a silent shard's last word goes on counting as used.

use std::collections::BTreeMap;

use bus_schema::internal::{BudgetRequest, BudgetVerdict, RoleTable, ShardId, ShardRun, Usage};
use bus_schema::{Resources, RoleName};
use slab::Slab;

use crate::core::policy::quota;
use crate::core::state::keys::Nearest;
use crate::core::state::maps::Lookup;
use crate::core::state::quotas::Quotas;
use crate::core::state::usage::apply;

#[derive(Default)]
struct Books {
    total: Resources,
    rows: Slab<(Nearest, Usage)>,
    keys: Lookup<RoleName, usize>,
}

impl Books {
    /// Changes a role's usage to what `new` makes of it.
    fn change(&mut self, quotas: &mut Quotas, role: RoleName, new: impl FnOnce(&Usage) -> Usage) {
        let first = || self.rows.insert((quotas.nearest(&role), Usage::default()));
        let key = *self.keys.or_insert_with(role.clone(), first);
        let (account, usage) = &mut self.rows[key];
        let new = new(usage);
        quotas.change(*account, usage, &new);
        *usage = new;
        if *usage == Usage::default() {
            self.rows.remove(key);
            self.keys.remove(&role);
        }
    }

    fn add(&mut self, quotas: &mut Quotas, role: RoleName, more: &Usage) {
        self.change(quotas, role, |usage| {
            let mut sum = usage.clone();
            apply(&mut sum, &Usage::default(), more);
            sum
        });
    }
}

#[derive(Default)]
pub struct QuotaLedger {
    quotas: Quotas,
    /// Each with the last request that it took.
    shards: BTreeMap<ShardId, ((ShardRun, u64), Books)>,
}

impl QuotaLedger {
    /// It starts knowing no shard: what they reported under other settings may be out of date.
    pub fn new(table: &RoleTable) -> Self {
        Self { quotas: Quotas::new(table, Resources::default()), shards: BTreeMap::new() }
    }

    /// A request that names only the roles that have changed `since` an earlier one is taken only if
    /// the books are no older than that one. `None` for a request that is not taken, and until every
    /// shard has reported. The shard asks again.
    pub fn decide(
        &mut self,
        request: BudgetRequest,
        since: Option<u64>,
        shards: u16,
    ) -> Option<BudgetVerdict> {
        let version = (request.from, request.seq);
        let shard = request.from.shard;
        let known = self.shards.get(&shard).map(|&(version, _)| version);
        let has_gap = since.is_some_and(|since| known < Some((request.from, since)));
        if shard.0 >= shards || known >= Some(version) || has_gap {
            return None;
        }
        let others = self.shards.len() - usize::from(known.is_some());
        let complete = others + 1 == usize::from(shards);
        let quotas = &mut self.quotas;
        let none = Usage::default();
        let (taken, books) =
            self.shards.entry(shard).or_insert_with(|| (version, Books::default()));
        *taken = version;
        quotas.total -= &books.total;
        quotas.total += &request.total;
        if since.is_none() {
            for (_, (account, usage)) in std::mem::take(books).rows {
                quotas.change(account, &usage, &none);
            }
        }
        books.total = request.total;
        for (role, usage) in request.usage {
            books.change(quotas, role, |_| usage);
        }

        let mut granted = Vec::new();
        for (offer, role, usage) in request.offers.into_iter().filter(|_| complete) {
            if quota::obstacle(quotas, quotas.nearest(&role), usage.firm.is_empty(), &usage.all)
                .is_none()
            {
                books.add(quotas, role, &usage);
                granted.push(offer);
            }
        }
        let (to, seq) = version;
        complete.then_some(BudgetVerdict { to, seq, granted })
    }
}

#[cfg(test)]
mod tests {
    use bus_schema::Milli;
    use bus_schema::internal::{Epoch, Time};
    use bus_schema::v1::RoleSettings;

    use super::*;
    use crate::core::state::usage::usage_of;

    const RUN: ShardRun = ShardRun { shard: ShardId::FIRST, epoch: Epoch(1), started: Time(1) };

    fn ledger() -> QuotaLedger {
        let mut settings = RoleSettings::new();
        settings.limit = "cpus=10".parse().unwrap();
        QuotaLedger::new(&RoleTable {
            half_life: None,
            revision: 1,
            roles: [("a".parse().unwrap(), settings)].into(),
        })
    }

    /// It asks for `more` CPUs in the role `a/x`.
    fn request(seq: u64, usage: &[(&str, u64)], more: u64) -> BudgetRequest {
        let cpus = |count| usage_of(&Resources::new(Milli::whole(count), 0), false);
        BudgetRequest {
            from: RUN,
            seq,
            total: Resources::default(),
            usage: usage
                .iter()
                .map(|&(role, count)| (role.parse().unwrap(), cpus(count)))
                .collect(),
            offers: vec![(1, "a/x".parse().unwrap(), cpus(more))],
        }
    }

    #[test]
    fn a_change_leaves_other_roles_and_granted_offers_on_the_books() {
        let mut ledger = ledger();
        let mut grants =
            |request, since| !ledger.decide(request, since, 1).unwrap().granted.is_empty();
        assert!(grants(request(1, &[("a/y", 6)], 3), None));
        assert!(!grants(request(2, &[], 2), Some(1)));
        assert!(!grants(request(3, &[("a/x", 0)], 5), Some(1)));
        assert!(grants(request(4, &[("a/y", 5)], 5), Some(3)));
        assert!(grants(request(5, &[], 10), None));
    }

    #[test]
    fn a_change_to_books_that_the_ledger_lacks_is_not_taken() {
        let mut ledger = ledger();
        assert_eq!(ledger.decide(request(2, &[], 1), Some(1), 1), None);
        assert!(ledger.decide(request(3, &[], 1), None, 1).is_some());
        assert_eq!(ledger.decide(request(5, &[], 1), Some(4), 1), None);
        let successor = ShardRun { epoch: Epoch(2), ..RUN };
        let request = BudgetRequest { from: successor, ..request(4, &[], 1) };
        assert_eq!(ledger.decide(request, Some(1), 1), None);
    }
}
