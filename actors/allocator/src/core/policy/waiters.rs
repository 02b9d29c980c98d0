//! Requests that wait for room under a limit or beside guarantees. Room is left for the bigger ones
//! that are ahead, or a stream of small ones would keep the role full for ever.

use bus_schema::{Kind, Resources};

use crate::core::policy::view::RequestView;
use crate::core::policy::{holds, order, quota};
use crate::core::state::State;
use crate::core::state::amounts::WakeCondition;
use crate::core::state::keys::{RequestKey, Scope};
use crate::core::state::request::QuotaLine;

/// Up to so many, it is quicker to try each waiter than to go through the requests that are ahead.
const FEW_WAITERS: usize = 16;

/// Why a request may not have an amount.
pub struct QuotaBlock<'a> {
    pub scope: Scope,
    pub kind: Kind<'a>,
    /// If there is room, but it is left for another: that one.
    pub waiter: Option<RequestKey>,
}

fn line_before<'a>(
    state: &'a State,
    view: &RequestView<'_>,
    scope: Scope,
) -> Option<&'a QuotaLine> {
    // Its evictions change the shares; giving way to that would have them be in vain, again and again.
    let reclaims = |key| holds::held_slots(state, key, |hold| hold.reclaiming) > 0;
    state.quota_lines.get(&scope).filter(|_| !view.request.is_some_and(reclaims))
}

/// The request ahead of `view` that waits for room under `scope` and needs the most of `kind`.
pub fn quota_waiter_ahead(
    state: &State,
    view: &RequestView<'_>,
    scope: Scope,
    kind: Kind<'_>,
) -> Option<(RequestKey, u64)> {
    let waiters = line_before(state, view, scope)?.waiters.iter().copied();
    let ahead = waiters.filter(|&waiter| order::goes_before(state, waiter, view));
    ahead
        .map(|waiter| (waiter, state.requests[waiter].at_once_of(kind)))
        .max_by_key(|&(_, amount)| amount)
}

/// A request that `view` has to leave more than `spare` for.
fn waiter_needing_more(
    state: &State,
    view: &RequestView<'_>,
    scope: Scope,
    (kind, spare): (Kind<'_>, u64),
    wanted: &Resources,
) -> Option<(RequestKey, u64)> {
    let line = line_before(state, view, scope).filter(|line| line.most.get(kind) > spare)?;
    if scope.is_none()
        && quota::guaranteed_slots(&state.accounts.quotas, view.account, wanted).is_some()
    {
        return None;
    }
    let needed = |key: RequestKey| state.requests[key].at_once_of(kind);
    let bars = |key: RequestKey| needed(key) > spare && order::goes_before(state, key, view);
    let scan = || line.waiters.iter().copied().find(|&key| bars(key));
    let walk = |own: RequestKey| {
        let own = (state.requests[own].node, state.requests[own].lane);
        let may_bar = |needs: &WakeCondition| needs.is_owed_more(kind, spare);
        state
            .accounts
            .shares
            .find_ahead(own, &may_bar, &|key| state.requests[key].is_owed_room && bars(key))
    };
    let own = view.request.filter(|&own| scope.is_none() && state.requests[own].is_waiting());
    debug_assert!(own.is_none_or(|own| walk(own).is_some() == scan().is_some()));
    let is_owed = |key| state.requests.get(key).is_some_and(|it| it.is_owed_room);
    let mut usual =
        state.waiting.recent_blockers.iter().map(|&(key, _)| key).filter(|_| own.is_some());
    let found = (usual.find(|&key| is_owed(key) && bars(key)))
        .or_else(|| own.filter(|_| line.waiters.len() > FEW_WAITERS).map_or_else(scan, walk));
    found.map(|key| (key, needed(key)))
}

/// As much of `wanted` as limits and guarantees allow.
pub fn within_quota(state: &State, view: &RequestView<'_>, wanted: &Resources) -> Resources {
    let quotas = &state.accounts.quotas;
    let preemptible = view.shape.preemptible;
    let mut allowed = wanted.clone();
    for scope in quotas.scopes(view.account) {
        allowed = allowed.map(|kind, amount| {
            let Some(room) = quota::room(quotas, scope, view.account, preemptible, kind) else {
                return amount;
            };
            let mut amount = amount.min(room);
            while amount > 0
                && let Some((_, needed)) =
                    waiter_needing_more(state, view, scope, (kind, room - amount), wanted)
            {
                amount = room.saturating_sub(needed);
            }
            amount
        });
    }
    allowed
}

/// What keeps [`within_quota`] from allowing all of `wanted`.
pub fn quota_bar<'a>(
    state: &State,
    view: &RequestView<'_>,
    wanted: &'a Resources,
) -> Option<QuotaBlock<'a>> {
    let quotas = &state.accounts.quotas;
    let preemptible = view.shape.preemptible;
    if let Some(obstacle) = quota::obstacle(quotas, view.account, preemptible, wanted) {
        return Some(QuotaBlock { scope: obstacle.scope, kind: obstacle.kind, waiter: None });
    }
    let has_waiters =
        |scope: &Scope| state.quota_lines.get(scope).is_some_and(|it| !it.waiters.is_empty());
    quotas.scopes(view.account).filter(has_waiters).find_map(|scope| {
        wanted.iter().find_map(|(kind, amount)| {
            let spare =
                quota::room(quotas, scope, view.account, preemptible, kind)?.saturating_sub(amount);
            let (waiter, _) = waiter_needing_more(state, view, scope, (kind, spare), wanted)?;
            Some(QuotaBlock { scope, kind, waiter: Some(waiter) })
        })
    })
}
