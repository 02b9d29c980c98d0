//! Keeps the lists of the requests that wait for room under a quota.

use bus_schema::Resources;

use crate::core::index::{Index, wake};
use crate::core::policy::{headroom, quota, view, waiters};
use crate::core::state::State;
use crate::core::state::keys::RequestKey;
use crate::core::state::request::WaitReason;

/// Keeps room for a request that only others' use of a quota stands in the way of.
pub fn note_quota_waiter(state: &mut State, index: &mut Index, key: RequestKey) {
    let request = &state.requests[key];
    let accounts = &state.accounts;
    let account = accounts[request.tenant].account;
    let wanted = request.at_once();
    let preemptible = request.shape.preemptible;
    let hopeless =
        quota::obstacle(&accounts.unused_quotas, account, preemptible, &wanted).is_some();
    let stands_aside =
        view::is_idle(state, request) || headroom::waits_for_gpu_work(state, &view::of(state, key));
    if !request.orders.feasible || request.has_tasks || hopeless || stands_aside {
        // Agents may have gone since it began to wait.
        return forget_quota_waiter(state, index, key);
    }
    let Some(obstacle) = quota::obstacle(&accounts.quotas, account, preemptible, &wanted) else {
        return;
    };
    let line = state.quota_lines.entry(obstacle.scope).or_default();
    line.waiters.insert(key);
    line.most += &wanted.minus(&line.most);
    if obstacle.scope.is_none() {
        set_owed_room(state, key, true);
    }
}

fn set_owed_room(state: &mut State, key: RequestKey, is_owed: bool) {
    let request = &mut state.requests[key];
    if std::mem::replace(&mut request.is_owed_room, is_owed) != is_owed {
        wake::on_request_changed(&mut state.accounts.shares, request);
    }
}

pub fn forget_quota_waiter(state: &mut State, index: &mut Index, key: RequestKey) {
    set_owed_room(state, key, false);
    let account = state.accounts[state.requests[key].tenant].account;
    for scope in state.accounts.quotas.scopes(account) {
        if let Some(line) = state.quota_lines.get_mut(&scope)
            && line.waiters.remove(&key)
        {
            if line.waiters.is_empty() {
                line.most = Resources::default();
            }
            state.accounts.changed_limits.extend(scope);
            index.needs_rescan = true;
        }
    }
}

/// After a request may have changed places with those that are parked beside it.
pub fn note_reordering(state: &mut State, key: RequestKey) {
    let account = state.accounts[state.requests[key].tenant].account;
    state.accounts.changed_limits.extend(state.accounts.quotas.scopes(account).flatten());
}

/// Has the requests tried again that their limits no longer bar.
pub fn unpark(state: &mut State, index: &mut Index) {
    state.accounts.changed_limits.sort_unstable();
    state.accounts.changed_limits.dedup();
    while let Some(limit) = state.accounts.changed_limits.pop() {
        let Some(line) = state.quota_lines.get(&Some(limit)) else { continue };
        let is_free = |&key: &RequestKey| {
            let least = view::least_offer(state, key);
            waiters::quota_bar(state, &view::of(state, key), &least)
                .is_none_or(|bar| bar.scope != Some(limit))
        };
        for key in line.parked.iter().copied().filter(is_free).collect::<Vec<_>>() {
            wake::set_wait_reason(state, index, key, WaitReason::Woken);
            index.needs_rescan = true;
        }
    }
}
