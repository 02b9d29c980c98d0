//! Taking, moving, shrinking and giving up holds.
//!
//! A request gives its holds up when it gets a slot ([`use_hold`]), stops waiting (`requests::requeue`), is
//! barred by a quota or told to hold less (`review`), or is displaced by one ahead of it ([`seek_holds`]).
//! An agent's hold also ends when the agent does (`withdrawal`).

use std::collections::BTreeMap;

use bus_schema::Seconds;
use bus_schema::internal::Time;

use crate::core::index::{Index, candidates, wake};
use crate::core::policy::{holds, view, waiters};
use crate::core::scheduler::agents;
use crate::core::state::State;
use crate::core::state::agent::Hold;
use crate::core::state::keys::{AgentKey, RequestKey};
use crate::core::state::request::Request;

const REST_MS_AN_AGENT: u64 = 2;

/// Moves the request's holds to the agents that are closest to having room. Tells whether that took any.
pub fn seek_holds(state: &mut State, index: &mut Index, key: RequestKey) -> bool {
    state.requests[key].hold_sought = true;
    wake::note_hold_wish(state, key);
    let view = view::of(state, key);
    // The quota of a gang that keeps its machines is taken up by its own members, until they end.
    let Request { kept, .. } = &state.requests[key];
    if holds::held_slots(state, key, |hold| hold.reclaiming) > 0
        || (kept.is_empty()
            && waiters::quota_bar(state, &view, &state.requests[key].at_once()).is_some())
    {
        return false;
    }
    let displaced = holds::holder_to_displace(state, Some(key));
    if displaced.is_some_and(|last| holds::is_ahead_or_level(state, last, key)) {
        return false;
    }

    let wanted = holds::most_held(state, key);
    let mut options = Vec::new();
    let mut tried = candidates::for_hold(state, index, &view, wanted as usize);
    tried.extend(&state.requests[key].held);
    tried.extend(kept.keys().filter_map(|name| state.fleet.key(name)));
    tried.sort_unstable();
    tried.dedup();
    tried.iter().for_each(|&agent| holds::add_options(state, &view, agent, &mut options));
    if index.hold_scans_left > 0 && state.now >= state.requests[key].next_hold_scan {
        // So that the only agent that could be held is not missed.
        let (mut scanned, known) = (0, options.len());
        for agent in state.fleet.big_enough(&view.shape.resources) {
            if options.len() >= wanted as usize {
                break;
            }
            if tried.binary_search(&agent).is_err() {
                holds::add_options(state, &view, agent, &mut options);
                scanned += 1;
            }
        }
        index.hold_scans_left = index.hold_scans_left.saturating_sub(scanned);
        if options.len() == known {
            state.requests[key].next_hold_scan =
                state.now + Seconds::from_millis(scanned * REST_MS_AN_AGENT);
        }
    }
    options.sort_unstable();
    options.truncate(wanted as usize);
    if let Some(last) = displaced.filter(|_| !options.is_empty()) {
        release_holds(state, index, last);
    }
    // An agent's options come in the order of their slots.
    let chosen: BTreeMap<AgentKey, u32> = options.into_iter().map(|it| (it.1, it.2)).collect();
    let held = state.requests[key].held.clone();
    for &agent in held.iter().filter(|agent| !chosen.contains_key(agent)) {
        clear_hold(state, index, agent);
    }
    let mut has_taken = false;
    for (agent, slots) in chosen {
        let hold = state.fleet[agent].hold.as_ref();
        if hold.is_none_or(|hold| (hold.request, hold.slots) != (key, slots)) {
            set_hold(state, index, key, agent, slots, false);
            has_taken = true;
        }
    }
    has_taken
}

pub fn set_hold(
    state: &mut State,
    index: &mut Index,
    key: RequestKey,
    agent: AgentKey,
    slots: u32,
    reclaiming: bool,
) {
    let own = state.fleet[agent].hold.as_ref().filter(|hold| hold.request == key);
    let (old_slots, was_reclaiming) = own.map_or((0, false), |hold| (hold.slots, hold.reclaiming));
    if old_slots == 0 || slots < old_slots {
        clear_hold(state, index, agent);
    }
    if slots > 0 {
        let ready_by =
            holds::ready_by(state.now, &state.fleet[agent], &state.requests[key].shape, slots);
        let reclaiming = reclaiming || was_reclaiming;
        let hold = Hold { request: key, slots, ready_by, freed_at: state.now, reclaiming };
        agents::mark(&mut state.fleet, index, agent, |agent| agent.hold = Some(hold));
        let request = &mut state.requests[key];
        request.held.insert(agent);
        if reclaiming {
            wake::on_request_changed(&mut state.accounts.shares, request);
        }
        state.waiting.holders.insert(key);
        wake::note_hold_wish(state, key);
    }
}

pub fn clear_hold(state: &mut State, index: &mut Index, agent: AgentKey) {
    if state.fleet[agent].hold.is_none() {
        return;
    }
    let Some(hold) = agents::vacate(state, index, agent, |agent| agent.hold.take()) else { return };
    let request = &mut state.requests[hold.request];
    request.held.remove(&agent);
    request.next_hold_scan = Time(0);
    if request.held.is_empty() {
        state.waiting.holders.remove(&hold.request);
    }
    wake::note_hold_wish(state, hold.request);
}

pub fn release_holds(state: &mut State, index: &mut Index, key: RequestKey) {
    if state.requests[key].held.is_empty() {
        return;
    }
    for agent in state.requests[key].held.clone() {
        clear_hold(state, index, agent);
    }
}

/// Shrinks a request's holds to so many slots. What is being reclaimed goes last.
pub fn trim_holds(state: &mut State, index: &mut Index, key: RequestKey, most: u32) {
    let hold_on = |&agent: &AgentKey| {
        state.fleet[agent].hold.as_ref().map(|hold| (!hold.reclaiming, agent, hold.slots))
    };
    let mut holds: Vec<_> = state.requests[key].held.iter().filter_map(hold_on).collect();
    holds.sort_unstable();
    let mut left = most;
    for (_, agent, slots) in holds {
        if left < slots {
            set_hold(state, index, key, agent, left, false);
        }
        left = left.saturating_sub(slots);
    }
}

/// After the request got a slot on this agent.
pub fn use_hold(state: &mut State, index: &mut Index, key: RequestKey, agent: AgentKey) {
    if let Some(hold) = state.fleet[agent].hold.as_ref().filter(|hold| hold.request == key) {
        set_hold(state, index, key, agent, hold.slots - 1, false);
    }
    let still_reclaiming = holds::held_slots(state, key, |hold| hold.reclaiming);
    trim_holds(state, index, key, still_reclaiming.min(state.requests[key].left));
    state.requests[key].hold_sought = false;
    wake::note_hold_wish(state, key);
}
