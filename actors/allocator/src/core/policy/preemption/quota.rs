//! Preemption that makes room under a limit or beside guarantees, and not on any one agent.

use std::cmp::Reverse;

use bus_schema::Seconds;
use bus_schema::internal::{LaunchId, ShardId, Usage};

use super::victims::{Leaving, Loan, Victim, by_least_harm, lenders, loan, note_leaving, told};
use crate::core::policy::quota::{self, Obstacle};
use crate::core::policy::view;
use crate::core::state::State;
use crate::core::state::keys::{AgentKey, RequestKey};
use crate::core::state::usage::Tenant;

/// A shard cannot tell whether the ordinary jobs of the others may be ended. After this it stops counting
/// on them.
const RELIES_ON_OTHERS_FOR: Seconds = Seconds::new(60);

/// This shard's part of the tasks that must end for a quota to allow the request. It is what the shards
/// before it cannot free, so together they free enough without a word.
pub fn under_quota(state: &State, key: RequestKey) -> Vec<(AgentKey, LaunchId, String)> {
    let (request, view) = (&state.requests[key], view::of(state, key));
    let (accounts, wanted) = (&state.accounts, request.at_once());
    let is_waiter = |it: &Obstacle<'_>| {
        state.quota_lines.get(&it.scope).is_some_and(|line| line.waiters.contains(&key))
    };
    let obstacle = quota::obstacle(&accounts.quotas, view.account, false, &wanted);
    let Some(Obstacle { scope, kind, room }) = obstacle.filter(is_waiter) else {
        return Vec::new();
    };
    // Beside guarantees, only work that cannot be preempted counts.
    let (takes_preemptible, takes_ordinary) =
        (scope.is_some(), view.shape.preempts_after.is_some());
    if view.shape.preemptible || !(takes_preemptible || takes_ordinary) {
        return Vec::new();
    }
    let in_scope = |tenant: &Tenant| accounts.quotas.scopes(tenant.account).any(|it| it == scope);
    let amount = |victim: &Victim<'_>| victim.1.assigned.resources.get(kind);

    let has_lent = |tenant: &Tenant| tenant.own.all != tenant.own.firm && in_scope(tenant);
    let asks_loans_back = takes_ordinary || accounts.own().any(has_lent);
    let launches = lenders(state, &view, asks_loans_back).flat_map(|agent| {
        state.fleet[agent].launches.iter().map(move |(&id, tracked)| (agent, id, &**tracked))
    });
    let mut tasks: Vec<_> = (launches.filter(|(.., it)| takes_preemptible || !it.preemptible))
        .filter(|(.., it)| in_scope(&accounts[it.tenant]) && it.assigned.resources.get(kind) > 0)
        .collect();
    tasks.sort_by_key(|&(_, id, tracked)| by_least_harm(&(id, tracked)));
    let mut leaving = Leaving::new();
    let mut victims: Vec<(AgentKey, Victim<'_>)> = Vec::new();
    for (agent, id, tracked) in tasks {
        if let Some(loan) = loan(state, &view, &state.fleet[agent], tracked, &[&leaving]) {
            note_leaving(state, &mut leaving, tracked);
            victims.push((agent, (id, tracked, loan)));
        }
    }
    // What follows reads every tenant, at each review of each want that a quota blocks.
    if victims.is_empty() {
        return Vec::new();
    }

    // What other shards could free: of preemptible work, and of ordinary jobs.
    let elsewhere = |counts: &dyn Fn(ShardId) -> bool, may_be_idle: bool| {
        let rows =
            accounts.elsewhere().filter(|(shard, tenant, _)| counts(*shard) && in_scope(tenant));
        rows.fold((0, 0), |(preemptible, ordinary), (_, tenant, Usage { all, firm })| {
            let more = all.get(kind).saturating_sub(firm.get(kind)) * u64::from(takes_preemptible);
            let is_job = may_be_idle || (takes_ordinary && tenant.framework.is_batch());
            (preemptible + more, ordinary + firm.get(kind) * u64::from(is_job))
        })
    };
    // Earlier shards may have idle holders too, and get the first turn.
    let before = elsewhere(&|shard| shard < state.run.shard, !takes_ordinary);
    let all = elsewhere(&|_| true, false);
    let over = |limit| {
        Some(accounts.quotas.used(limit, kind).saturating_sub(accounts.quotas.limit(limit, kind)?))
    };
    let short = wanted.get(kind) - room + scope.and_then(over).unwrap_or(0);
    let (preemptible, ordinary): (Vec<_>, Vec<_>) =
        victims.into_iter().partition(|it| it.1.1.preemptible);
    let sum =
        |victims: &[(AgentKey, Victim<'_>)]| victims.iter().map(|it| amount(&it.1)).sum::<u64>();
    if all.0 + all.1 + sum(&preemptible) + sum(&ordinary) < short {
        return Vec::new();
    }
    let relies_until =
        request.since + view.shape.preempts_after.unwrap_or_default() + RELIES_ON_OTHERS_FOR;
    let ordinary_before = if state.now < relies_until { before.1 } else { 0 };
    let owed = [
        short.saturating_sub(before.0),
        short.saturating_sub(all.0 + sum(&preemptible) + ordinary_before),
    ];

    let mut chosen = Vec::new();
    for (mut victims, mut owed) in [preemptible, ordinary].into_iter().zip(owed) {
        // The largest first, but none for being larger than is needed.
        victims.sort_by_key(|(_, it)| {
            (!matches!(it.2, Loan::Returning), it.1.gang, Reverse(amount(it).min(owed)), amount(it))
        });
        for (agent, victim) in victims {
            if owed > 0 {
                owed = owed.saturating_sub(amount(&victim));
                chosen.extend(told(state, &view, victim).map(|(id, message)| (agent, id, message)));
            }
        }
    }
    chosen
}
