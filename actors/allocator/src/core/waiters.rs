//! Requests that wait for room under a limit or beside guarantees. Room is left for the bigger ones
//! that are ahead, or a stream of small ones would keep the role full for ever.

use std::collections::BTreeSet;

use bus_schema::{Kind, Resources};

use super::Allocator;
use super::access::Seeker;
use super::attention::Attention;
use super::framework::RequestKey;
use super::quota::Scope;
use super::room::Needs;

/// Up to so many, it is quicker to try each waiter than to go through the requests that are ahead.
const FEW_WAITERS: usize = 16;

/// Of one scope.
#[derive(Default)]
pub struct QuotaLine {
    /// Those for which room is left, and at least what any one of them needs.
    waiters: BTreeSet<RequestKey>,
    most: Resources,
    /// Those that are not tried until something changes under this limit.
    pub parked: BTreeSet<RequestKey>,
}

/// Why a request may not have an amount.
pub struct Bar<'a> {
    pub scope: Scope,
    pub kind: Kind<'a>,
    /// If there is room, but it is left for another: that one.
    pub waiter: Option<RequestKey>,
}

impl Allocator {
    fn line_before(&self, seeker: &Seeker<'_>, scope: Scope) -> Option<&QuotaLine> {
        // Its evictions change the shares; giving way to that would have them be in vain, again and again.
        let reclaims = |key| self.held_slots(key, |hold| hold.reclaiming) > 0;
        self.quota_lines.get(&scope).filter(|_| !seeker.request.is_some_and(reclaims))
    }

    /// The request ahead of `seeker` that waits for room under `scope` and needs the most of `kind`.
    pub(super) fn quota_waiter_ahead(
        &self,
        seeker: &Seeker<'_>,
        scope: Scope,
        kind: Kind<'_>,
    ) -> Option<(RequestKey, u64)> {
        let waiters = self.line_before(seeker, scope)?.waiters.iter().copied();
        let ahead = waiters.filter(|&waiter| self.goes_before(waiter, seeker));
        ahead
            .map(|waiter| (waiter, self.requests[waiter].at_once_of(kind)))
            .max_by_key(|&(_, amount)| amount)
    }

    /// A request that `seeker` has to leave more than `spare` for.
    fn waiter_needing_more(
        &self,
        seeker: &Seeker<'_>,
        scope: Scope,
        (kind, spare): (Kind<'_>, u64),
        wanted: &Resources,
    ) -> Option<(RequestKey, u64)> {
        let line = self.line_before(seeker, scope).filter(|line| line.most.get(kind) > spare)?;
        if scope.is_none()
            && self.accounts.quotas.guaranteed_slots(seeker.account, wanted).is_some()
        {
            return None;
        }
        let needed = |key: RequestKey| self.requests[key].at_once_of(kind);
        let bars = |key: RequestKey| needed(key) > spare && self.goes_before(key, seeker);
        let scan = || line.waiters.iter().copied().find(|&key| bars(key));
        let walk = |own: RequestKey| {
            let own = (self.requests[own].node, self.requests[own].lane);
            let may_bar = |needs: &Needs| needs.is_owed_more(kind, spare);
            self.accounts
                .shares
                .find_ahead(own, &may_bar, &|key| self.requests[key].is_owed_room && bars(key))
        };
        let own = seeker.request.filter(|&own| scope.is_none() && self.requests[own].is_waiting());
        debug_assert!(own.is_none_or(|own| walk(own).is_some() == scan().is_some()));
        let is_owed = |key| self.requests.get(key).is_some_and(|it| it.is_owed_room);
        let mut usual = self.barring_waiters.iter().map(|&(key, _)| key).filter(|_| own.is_some());
        let found = (usual.find(|&key| is_owed(key) && bars(key)))
            .or_else(|| own.filter(|_| line.waiters.len() > FEW_WAITERS).map_or_else(scan, walk));
        found.map(|key| (key, needed(key)))
    }

    /// As much of `wanted` as limits and guarantees allow.
    pub(super) fn within_quota(&self, seeker: &Seeker<'_>, wanted: &Resources) -> Resources {
        let (quotas, preemptible) = (&self.accounts.quotas, seeker.shape.preemptible);
        let mut allowed = wanted.clone();
        for scope in quotas.scopes(seeker.account) {
            allowed = allowed.map(|kind, amount| {
                let Some(room) = quotas.room(scope, seeker.account, preemptible, kind) else {
                    return amount;
                };
                let mut amount = amount.min(room);
                while amount > 0
                    && let Some((_, needed)) =
                        self.waiter_needing_more(seeker, scope, (kind, room - amount), wanted)
                {
                    amount = room.saturating_sub(needed);
                }
                amount
            });
        }
        allowed
    }

    /// What keeps [`Self::within_quota`] from allowing all of `wanted`.
    pub(super) fn quota_bar<'a>(
        &self,
        seeker: &Seeker<'_>,
        wanted: &'a Resources,
    ) -> Option<Bar<'a>> {
        let (quotas, preemptible) = (&self.accounts.quotas, seeker.shape.preemptible);
        if let Some(obstacle) = quotas.obstacle(seeker.account, preemptible, wanted) {
            return Some(Bar { scope: obstacle.scope, kind: obstacle.kind, waiter: None });
        }
        let has_waiters =
            |scope: &Scope| self.quota_lines.get(scope).is_some_and(|it| !it.waiters.is_empty());
        quotas.scopes(seeker.account).filter(has_waiters).find_map(|scope| {
            wanted.iter().find_map(|(kind, amount)| {
                let spare =
                    quotas.room(scope, seeker.account, preemptible, kind)?.saturating_sub(amount);
                let (waiter, _) = self.waiter_needing_more(seeker, scope, (kind, spare), wanted)?;
                Some(Bar { scope, kind, waiter: Some(waiter) })
            })
        })
    }

    /// Keeps room for a request that only others' use of a quota stands in the way of.
    pub(super) fn note_quota_waiter(&mut self, key: RequestKey) {
        let (request, accounts) = (&self.requests[key], &self.accounts);
        let (account, wanted) = (accounts[request.tenant].account, request.at_once());
        let preemptible = request.shape.preemptible;
        let hopeless = accounts.unused_quotas.obstacle(account, preemptible, &wanted).is_some();
        let stands_aside = self.is_idle(request) || self.waits_for_gpu_work(&self.seeker(key));
        if !request.orders.feasible || hopeless || stands_aside {
            // Agents may have gone since it began to wait.
            return self.forget_quota_waiter(key);
        }
        let Some(obstacle) = accounts.quotas.obstacle(account, preemptible, &wanted) else {
            return;
        };
        let line = self.quota_lines.entry(obstacle.scope).or_default();
        line.waiters.insert(key);
        line.most += &wanted.minus(&line.most);
        if obstacle.scope.is_none() {
            self.set_owed_room(key, true);
        }
    }

    fn set_owed_room(&mut self, key: RequestKey, is_owed: bool) {
        let request = &mut self.requests[key];
        if std::mem::replace(&mut request.is_owed_room, is_owed) != is_owed {
            self.accounts.shares.set_needs(request.node, request.needs());
        }
    }

    pub(super) fn forget_quota_waiter(&mut self, key: RequestKey) {
        self.set_owed_room(key, false);
        let account = self.accounts[self.requests[key].tenant].account;
        for scope in self.accounts.quotas.scopes(account) {
            if let Some(line) = self.quota_lines.get_mut(&scope)
                && line.waiters.remove(&key)
            {
                if line.waiters.is_empty() {
                    line.most = Resources::default();
                }
                self.accounts.changed_limits.extend(scope);
                self.stirred = true;
            }
        }
    }

    /// After a request may have changed places with those that are parked beside it.
    pub(super) fn note_reordering(&mut self, key: RequestKey) {
        let account = self.accounts[self.requests[key].tenant].account;
        self.accounts.changed_limits.extend(self.accounts.quotas.scopes(account).flatten());
    }

    /// Has the requests tried again that their limits no longer bar.
    pub(super) fn unpark(&mut self) {
        self.accounts.changed_limits.sort_unstable();
        self.accounts.changed_limits.dedup();
        while let Some(limit) = self.accounts.changed_limits.pop() {
            let Some(line) = self.quota_lines.get(&Some(limit)) else { continue };
            let is_free = |&key: &RequestKey| {
                let least = self.least_served(key);
                self.quota_bar(&self.seeker(key), &least).is_none_or(|bar| bar.scope != Some(limit))
            };
            for key in line.parked.iter().copied().filter(is_free).collect::<Vec<_>>() {
                self.set_attention(key, Attention::Woken);
                self.stirred = true;
            }
        }
    }
}
