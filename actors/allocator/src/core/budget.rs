//! A shard's side of limits and guarantees. It sets resources aside for an offer in fair order, on
//! its own view of the cluster, and sends the offer once the ledger has agreed.

use std::collections::{BTreeMap, BTreeSet};

use bus_schema::internal::{
    BudgetRequest, BudgetVerdict, Post, RoleTable, ShardId, Time, ToShard, Usage,
};
use bus_schema::{RoleName, Seconds};

use super::ledger::Ledger;
use super::offers::OfferKey;
use super::usage::{apply, usage_of};
use super::{Allocator, TICK};

const ASK_AGAIN_AFTER: Seconds = Seconds::from_millis(250);
const REPORT_EVERY: Seconds = Seconds::new(1);
const OFFERS_AT_ONCE: usize = 500;

#[derive(Default)]
pub struct Budget {
    /// Offers that wait for the ledger.
    pub pending: BTreeSet<OfferKey>,
    /// Those of them in the request that is not yet answered.
    asked: Option<Vec<OfferKey>>,
    seq: u64,
    sent: Option<Time>,
    /// While the ledger answers and reads changes, only those are sent.
    agreed: Option<Agreed>,
}

struct Agreed {
    /// The last request that was answered.
    seq: u64,
    /// When the first since then was sent, and the roles that those have named.
    unanswered_since: Option<Time>,
    roles: BTreeSet<RoleName>,
}

impl Allocator {
    pub(super) fn adopt_roles(&mut self, table: RoleTable) {
        if table.revision <= self.accounts.table.revision {
            return;
        }
        self.ledger = Ledger::new(&table);
        self.accounts.adopt(table);
        (self.budget.asked, self.budget.sent, self.budget.agreed) = (None, None, None);
        self.quota_lines.clear();
        self.requests.iter_mut().for_each(|(_, request)| request.is_owed_room = false);
        self.wake_all_requests();
    }

    fn is_budget_due(&self, ticked: bool) -> bool {
        let (budget, accounts) = (&self.budget, &self.accounts);
        // A shard that has just taken over would report less than its agents run.
        if (accounts.quotas.is_empty() && budget.pending.is_empty()) || self.is_recovering() {
            return false;
        }
        match (budget.sent, &budget.asked) {
            (None, _) => true,
            (Some(at), Some(_)) => self.now >= at + ASK_AGAIN_AFTER,
            (Some(at), None) => {
                let is_news = !accounts.changed_roles.is_empty() || self.now >= at + REPORT_EVERY;
                !budget.pending.is_empty() || (ticked && is_news)
            }
        }
    }

    pub(super) fn request_budget(&mut self, ticked: bool) {
        if !self.is_budget_due(ticked) {
            return;
        }
        let (budget, accounts, none) = (&mut self.budget, &mut self.accounts, Usage::default());
        // The ledger may have been replaced, by one that lacks the books or cannot read changes.
        budget.agreed.take_if(|agreed| {
            self.now >= *agreed.unanswered_since.get_or_insert(self.now) + ASK_AGAIN_AFTER
                || accounts.quotas.is_empty()
        });
        let changed = std::mem::take(&mut accounts.changed_roles);
        // Sorted by role, for the search below. Every pending offer's role is in it.
        let mut usage: Vec<(RoleName, Usage)> = if let Some(agreed) = &mut budget.agreed {
            if agreed.roles.is_empty() {
                agreed.roles = changed;
            } else {
                agreed.roles.extend(changed);
            }
            agreed.roles.extend(budget.pending.iter().map(|&key| self.offers[key].role.clone()));
            agreed.roles.iter().map(|role| (role.clone(), accounts.own_in_role(role))).collect()
        } else {
            let mut usage: BTreeMap<RoleName, Usage> = BTreeMap::new();
            for tenant in accounts.own() {
                apply(usage.entry(tenant.role.clone()).or_default(), &none, &tenant.own);
            }
            usage.into_iter().collect()
        };
        let mut offers = Vec::with_capacity(budget.pending.len().min(OFFERS_AT_ONCE));
        for &key in &budget.pending {
            let offer = &self.offers[key];
            let amount = usage_of(&offer.lot.resources, offer.preemptible);
            if let Ok(at) = usage.binary_search_by(|(role, _)| role.cmp(&offer.role)) {
                apply(&mut usage[at].1, &amount, &none);
            }
            if offers.len() < OFFERS_AT_ONCE {
                offers.push((key, offer.role.clone(), amount));
            }
        }
        budget.seq += 1;
        budget.sent = Some(self.now);
        budget.asked = (!offers.is_empty()).then(|| offers.iter().map(|&(key, ..)| key).collect());
        let total = self.fleet.capacity.total.clone();
        let request = BudgetRequest { from: self.run, seq: budget.seq, total, usage, offers };
        let message = match &budget.agreed {
            Some(agreed) => ToShard::BudgetChange { since: agreed.seq, request },
            None => ToShard::BudgetRequest(request),
        };
        self.posts.push(Post::Shard(ShardId::FIRST, message));
    }

    pub(super) fn on_budget_request(&mut self, request: BudgetRequest, since: Option<u64>) {
        let shard = request.from.shard;
        if let Some(verdict) = self.ledger.decide(request, since, self.shards) {
            self.posts.push(Post::Shard(shard, ToShard::BudgetVerdict(verdict)));
        }
    }

    pub(super) fn on_budget_verdict(&mut self, verdict: BudgetVerdict) {
        // With nothing sent under the present roles, it answers a request whose changes were not kept.
        if verdict.to != self.run || verdict.seq != self.budget.seq || self.budget.sent.is_none() {
            return;
        }
        let agreed = Agreed { seq: verdict.seq, unanswered_since: None, roles: BTreeSet::new() };
        self.budget.agreed = verdict.reads_changes.then_some(agreed);
        for key in self.budget.asked.take().unwrap_or_default() {
            if !self.budget.pending.remove(&key) {
                continue;
            }
            if verdict.granted.contains(&key) {
                self.send_offer(key);
            } else if let Some(request) = self.withdraw_offer(key) {
                // This shard's view was stale; the next digests will put it right.
                self.requests[request].denied_until = self.now + TICK;
                self.review_at(request, self.now + TICK);
            }
        }
    }
}
