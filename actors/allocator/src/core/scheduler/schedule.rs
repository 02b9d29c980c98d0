//! Hands out free resources, one slot at a time, to whoever is next by fair share and can use them.

use bus_schema::{Milli, Resources};

use crate::core::index::{Index, wake};
use crate::core::outbox::Outbox;
use crate::core::policy::{fair_share, order, view};
use crate::core::scheduler::{
    agents, holding, next_request, offers, placement, quota_lines, requests,
};
use crate::core::state::State;
use crate::core::state::keys::RequestKey;

const SERVED_KEPT: usize = 8;

pub fn run(state: &mut State, index: &mut Index, out: &mut Outbox) {
    let serves_the_few = std::mem::take(&mut index.few_offers_due);
    loop {
        if may_serve(state, index) {
            let paced = state.offers.are_paced(state.now, false);
            if (!paced || serves_the_few) && serve_next(state, index, paced) {
                continue;
            }
            if paced {
                break;
            }
        }
        wake::finish_scan(state, index);
        if !restart_turns(state, index) {
            break;
        }
    }
    offers::finish_drafts(state, out);
}

fn may_serve(state: &mut State, index: &mut Index) -> bool {
    state.accounts.shares.rerank_changed();
    quota_lines::unpark(state, index);
    let is_due =
        index.free_agents.newest() > if index.needs_rescan { 0 } else { index.scanned_up_to };
    while is_due && let Some(agent) = index.withholding.agents.pop() {
        agents::gain(&mut state.fleet, index, agent, |_| ());
    }
    is_due
}

/// What every other candidate has now passed over may go back to those that declined it.
fn restart_turns(state: &mut State, index: &mut Index) -> bool {
    let mut restarted = false;
    while let Some(key) = state.fleet.declined.pop_first() {
        if state.fleet[key].free.cpus > Milli::ZERO && state.fleet[key].free.mem_mib > 0 {
            agents::gain(&mut state.fleet, index, key, |agent| agent.turns = Default::default());
            restarted = true;
        }
    }
    restarted
}

/// Serves one request, or holds an agent for one that is about to be overtaken. False if neither.
fn serve_next(state: &mut State, index: &mut Index, paced: bool) -> bool {
    let lanes = state.accounts.shares.lanes();
    let (heads, overtaken) = next_request::find_heads(state, index, &lanes, paced);
    let by_order = |a: &RequestKey, b: &RequestKey| order::compare(state, *a, *b);
    let Some(next) = heads.iter().copied().min_by(by_order) else {
        debug_assert_eq!(if paced { None } else { next_request::overlooked(state, index) }, None);
        return false;
    };

    // A search in vain changes no head, and among equal shares there can be hundreds.
    while let Some(first) =
        next_request::first_overtaken(state, if paced { &[] } else { &lanes }, &overtaken, next)
    {
        if holding::seek_holds(state, index, first) {
            return true;
        }
    }
    if !serve(state, index, next) {
        state.requests[next].searched = index.free_agents.newest();
    }
    true
}

fn serve(state: &mut State, index: &mut Index, key: RequestKey) -> bool {
    let window = state.frameworks[state.requests[key].framework].window;
    let needs_rescan = index.needs_rescan;
    let served = if state.requests[key].is_classic() {
        placement::serve_classic(state, index, key)
    } else {
        let (mut served, mut last) = (Resources::default(), None);
        for _ in 0..view::slots_at_once(state, key) {
            let Some((agent, slot)) = placement::serve_slot(state, index, key, last) else { break };
            served += &slot;
            last = Some(agent);
        }
        served
    };
    // Only now, or a gang's first members would put it behind a rival, whose hold then bars the rest.
    let request = &state.requests[key];
    state.accounts.charge(request.tenant, &served, request.shape.preemptible);
    note_served(state, key, &served);
    state.waiting.turns_given += 1;
    state.requests[key].turn = state.waiting.turns_given;
    requests::requeue_framework(state, index, state.requests[key].framework, window);
    // Taking an offer makes nothing possible that was not.
    index.needs_rescan = needs_rescan;
    requests::requeue(state, index, key);
    !served.is_empty()
}

/// Keeps the last of each of a few users, for [`crate::core::policy::overdue`].
fn note_served(state: &mut State, key: RequestKey, served: &Resources) {
    let request = &state.requests[key];
    if served.is_empty() || request.shape.preemptible {
        return;
    }
    let shape = if request.is_classic() { served } else { &request.size() };
    let size = fair_share::size(&state.accounts.shares, shape);
    let user = &state.accounts[request.tenant].user;
    let latest = &mut state.waiting.last_served[usize::from(request.lane.gpus)];
    latest.retain(|(_, other, _)| other != user);
    latest.truncate(SERVED_KEPT - 1);
    latest.push_front((state.now, user.clone(), size));
}
