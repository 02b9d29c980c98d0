//! A shard's side of limits and guarantees. It sets resources aside for an offer in fair order, on
//! its own view of the cluster, and sends the offer once the ledger has agreed.

use std::collections::{BTreeMap, BTreeSet};

use bus_schema::RoleName;
use bus_schema::internal::timing::{DIGEST_EVERY, LEDGER_ANSWER_TIME};
use bus_schema::internal::{
    BudgetRequest, BudgetVerdict, Post, RoleTable, ShardId, ToShard, Usage,
};

use crate::core::index::Index;
use crate::core::outbox::Outbox;
use crate::core::policy::ledger::QuotaLedger;
use crate::core::policy::liveness;
use crate::core::scheduler::{offers, requests, review};
use crate::core::state::offers::Agreed;
use crate::core::state::usage::{apply, usage_of};
use crate::core::state::{State, TICK};

const OFFERS_AT_ONCE: usize = 500;

pub fn adopt_roles(
    state: &mut State,
    index: &mut Index,
    ledger: &mut QuotaLedger,
    table: RoleTable,
) {
    if table.revision <= state.accounts.table.revision {
        return;
    }
    *ledger = QuotaLedger::new(&table);
    state.accounts.adopt(table);
    state.budget.asked = None;
    state.budget.sent = None;
    state.budget.agreed = None;
    state.quota_lines.clear();
    state.requests.iter_mut().for_each(|(_, request)| request.is_owed_room = false);
    requests::wake_all_requests(state, index);
}

fn is_budget_due(state: &State, ticked: bool) -> bool {
    let budget = &state.budget;
    let accounts = &state.accounts;
    // A shard that has just taken over would report less than its agents run.
    if (accounts.quotas.is_empty() && budget.pending.is_empty()) || liveness::is_recovering(state) {
        return false;
    }
    match (budget.sent, &budget.asked) {
        (None, _) => true,
        (Some(at), Some(_)) => state.now >= at + LEDGER_ANSWER_TIME,
        (Some(at), None) => {
            let is_news = !accounts.changed_roles.is_empty() || state.now >= at + DIGEST_EVERY;
            !budget.pending.is_empty() || (ticked && is_news)
        }
    }
}

pub fn request_budget(state: &mut State, out: &mut Outbox, ticked: bool) {
    if !is_budget_due(state, ticked) {
        return;
    }
    let budget = &mut state.budget;
    let accounts = &mut state.accounts;
    let none = Usage::default();
    // The ledger may have been replaced, by one that lacks the books.
    budget.agreed.take_if(|agreed| {
        state.now >= *agreed.unanswered_since.get_or_insert(state.now) + LEDGER_ANSWER_TIME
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
        agreed.roles.extend(budget.pending.iter().map(|&key| state.offers[key].role.clone()));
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
        let offer = &state.offers[key];
        let amount = usage_of(&offer.assigned.resources, offer.preemptible);
        if let Ok(at) = usage.binary_search_by(|(role, _)| role.cmp(&offer.role)) {
            apply(&mut usage[at].1, &amount, &none);
        }
        if offers.len() < OFFERS_AT_ONCE {
            offers.push((key, offer.role.clone(), amount));
        }
    }
    budget.seq += 1;
    budget.sent = Some(state.now);
    budget.asked = (!offers.is_empty()).then(|| offers.iter().map(|&(key, ..)| key).collect());
    let total = state.fleet.capacity.total.clone();
    let request = BudgetRequest { from: state.run, seq: budget.seq, total, usage, offers };
    let message = match &budget.agreed {
        Some(agreed) => ToShard::BudgetChange { since: agreed.seq, request },
        None => ToShard::BudgetRequest(request),
    };
    out.posts.push(Post::Shard(ShardId::FIRST, message));
}

pub fn on_budget_request(
    state: &mut State,
    ledger: &mut QuotaLedger,
    out: &mut Outbox,
    request: BudgetRequest,
    since: Option<u64>,
) {
    let shard = request.from.shard;
    if let Some(verdict) = ledger.decide(request, since, state.shards) {
        out.posts.push(Post::Shard(shard, ToShard::BudgetVerdict(verdict)));
    }
}

pub fn on_budget_verdict(
    state: &mut State,
    index: &mut Index,
    out: &mut Outbox,
    verdict: BudgetVerdict,
) {
    // With nothing sent under the present roles, it answers a request whose changes were not kept.
    if verdict.to != state.run || verdict.seq != state.budget.seq || state.budget.sent.is_none() {
        return;
    }
    let agreed = Agreed { seq: verdict.seq, unanswered_since: None, roles: BTreeSet::new() };
    state.budget.agreed = Some(agreed);
    for key in state.budget.asked.take().unwrap_or_default() {
        if !state.budget.pending.remove(&key) {
            continue;
        }
        if verdict.granted.contains(&key) {
            offers::send_offer(state, out, key);
        } else if let Some(request) = offers::withdraw_offer(state, index, key) {
            // This shard's view was stale; the next digests will put it right.
            state.requests[request].denied_until = state.now + TICK;
            review::review_at(state, request, state.now + TICK);
        }
    }
}
