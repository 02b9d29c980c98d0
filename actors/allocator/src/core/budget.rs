//! A shard's side of limits and guarantees. It sets resources aside for an offer in fair order, on
//! its own view of the cluster, and sends the offer once the ledger has agreed.

use std::collections::{BTreeMap, BTreeSet};

use bus_schema::internal::{
    BudgetRequest, BudgetVerdict, Post, RoleTable, ShardId, Time, ToShard, Usage,
};
use bus_schema::{Kind, Resources, RoleName, Seconds};

use super::access::Seeker;
use super::framework::RequestKey;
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
    sent: Option<(Time, u64)>,
}

impl Allocator {
    pub(super) fn adopt_roles(&mut self, table: RoleTable) {
        if table.revision <= self.accounts.table.revision {
            return;
        }
        self.ledger = Ledger::new(&table);
        self.accounts.adopt(table, self.peers.values());
        (self.budget.asked, self.budget.sent) = (None, None);
        self.quota_waiters.clear();
        self.wake_all_requests();
    }

    pub(super) fn request_budget(&mut self, ticked: bool) {
        // A shard that has just taken over would report less than its agents run.
        if self.is_recovering()
            || (self.accounts.quotas.is_empty() && self.budget.pending.is_empty())
        {
            return;
        }
        let due = match (self.budget.sent, &self.budget.asked) {
            (None, _) => true,
            (Some((at, _)), Some(_)) => self.now >= at + ASK_AGAIN_AFTER,
            (Some((at, edition)), None) => {
                !self.budget.pending.is_empty()
                    || (ticked
                        && (edition != self.accounts.edition || self.now >= at + REPORT_EVERY))
            }
        };
        if !due {
            return;
        }
        let none = Usage::default();
        let mut usage: BTreeMap<RoleName, Usage> = BTreeMap::new();
        for ((role, _), own) in &self.accounts.own {
            apply(usage.entry(role.clone()).or_default(), &none, own);
        }
        let mut offers = Vec::new();
        for &key in &self.budget.pending {
            let offer = &self.offers[key];
            let amount = usage_of(&offer.lot.resources, offer.preemptible);
            apply(usage.entry(offer.role.clone()).or_default(), &amount, &none);
            if offers.len() < OFFERS_AT_ONCE {
                offers.push((key, offer.role.clone(), amount));
            }
        }
        self.budget.seq += 1;
        self.budget.sent = Some((self.now, self.accounts.edition));
        self.budget.asked =
            (!offers.is_empty()).then(|| offers.iter().map(|&(key, ..)| key).collect());
        let (total, usage) = (self.fleet.capacity.total.clone(), usage.into_iter().collect());
        let request = BudgetRequest { from: self.run, seq: self.budget.seq, total, usage, offers };
        self.posts.push(Post::Shard(ShardId::FIRST, ToShard::BudgetRequest(request)));
    }

    pub(super) fn on_budget_request(&mut self, request: BudgetRequest) {
        let (shard, wants_answer) = (request.from.shard, !request.offers.is_empty());
        if let Some(verdict) = self.ledger.decide(request, self.shards).filter(|_| wants_answer) {
            self.posts.push(Post::Shard(shard, ToShard::BudgetVerdict(verdict)));
        }
    }

    pub(super) fn on_budget_verdict(&mut self, verdict: BudgetVerdict) {
        if verdict.to != self.run || verdict.seq != self.budget.seq {
            return;
        }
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

    /// The request ahead of `seeker` that waits for room under `scope` and needs the most of `kind`.
    pub(super) fn quota_waiter_ahead(
        &self,
        seeker: &Seeker<'_>,
        scope: Option<&RoleName>,
        kind: Kind<'_>,
    ) -> Option<(RequestKey, u64)> {
        let waiters = self.quota_waiters.get(&scope.cloned())?.iter().copied();
        // Its evictions change the shares; giving way to that would have them be in vain, again and again.
        if seeker.request.is_some_and(|key| self.held_slots(key, |hold| hold.reclaiming) > 0) {
            return None;
        }
        let ahead = waiters.filter(|&waiter| self.goes_before(waiter, seeker));
        ahead
            .map(|waiter| (waiter, self.requests[waiter].at_once().get(kind)))
            .max_by_key(|&(_, amount)| amount)
    }

    /// As much of `wanted` as limits and guarantees allow. Room is left for bigger requests that are
    /// ahead, or a stream of small ones would keep the role full for ever.
    pub(super) fn within_quota(&self, seeker: &Seeker<'_>, wanted: &Resources) -> Resources {
        let (quotas, shape) = (&self.accounts.quotas, seeker.shape);
        let mut allowed = wanted.clone();
        for scope in quotas.scopes(&shape.role) {
            let own = scope.is_none() && quotas.guaranteed_slots(&shape.role, wanted).is_some();
            allowed = allowed.map(|kind, amount| {
                let Some(room) = quotas.room(scope, &shape.role, shape.preemptible, kind) else {
                    return amount;
                };
                let waiter = self.quota_waiter_ahead(seeker, scope, kind).filter(|_| !own);
                amount.min(room.saturating_sub(waiter.map_or(0, |(_, needed)| needed)))
            });
        }
        allowed
    }

    pub(super) fn quota_admits(&self, seeker: &Seeker<'_>, wanted: &Resources) -> bool {
        self.accounts.quotas.is_empty() || wanted.fits_in(&self.within_quota(seeker, wanted))
    }

    /// Keeps room for a request that only others' use of a quota stands in the way of.
    pub(super) fn note_quota_waiter(&mut self, key: RequestKey) {
        let request = &self.requests[key];
        let (shape, wanted) = (&request.shape, request.at_once());
        let Some(obstacle) = self.accounts.quotas.obstacle(&shape.role, shape.preemptible, &wanted)
        else {
            return;
        };
        let hopeless =
            self.accounts.unused_quotas.obstacle(&shape.role, shape.preemptible, &wanted).is_some();
        if request.orders.feasible && !hopeless && !self.is_idle(request) {
            self.quota_waiters.entry(obstacle.scope).or_default().insert(key);
        }
    }

    pub(super) fn forget_quota_waiter(&mut self, key: RequestKey) {
        for scope in self.accounts.quotas.scopes(&self.requests[key].shape.role) {
            self.stirred |= self
                .quota_waiters
                .get_mut(&scope.cloned())
                .is_some_and(|waiters| waiters.remove(&key));
        }
    }
}
