//! Changes to an agent and its allocations, which the index has to hear of.

use bus_schema::internal::{Allocation, LaunchId, Time};

use crate::core::index::Index;
use crate::core::index::summary::AgentSummary;
use crate::core::state::State;
use crate::core::state::agent::{Agent, AssignedResources, TrackedAllocation};
use crate::core::state::fleet::Fleet;
use crate::core::state::keys::{AgentKey, TenantKey};
use crate::core::state::offers::Offer;

/// The tenant has been charged for it.
pub fn place(
    state: &mut State,
    index: &mut Index,
    key: AgentKey,
    (tenant, allocation): (TenantKey, &Allocation),
    started: Time,
    until: Option<Time>,
    offer: Option<&Offer>,
) {
    release(state, index, key, allocation.launch);
    state.fleet.note_framework(key, &allocation.framework);
    let assigned = AssignedResources {
        resources: allocation.resources.clone(),
        devices: state.fleet[key].machine.devices_of(allocation),
        sharer: (!allocation.resources.gpus.is_whole()).then(|| allocation.owner.clone()),
    };
    let tracked = TrackedAllocation {
        tenant,
        assigned,
        preemptible: allocation.preemptible,
        urgent: allocation.urgent,
        gang: allocation.gang,
        forecast: offer.and_then(|offer| offer.forecast),
        backfilled: offer.is_some_and(|offer| offer.backfills),
        started,
        ends_by: allocation.time_limit.map(|limit| started + limit),
        grace: allocation.grace,
        unconfirmed_until: until,
        evicted: None,
        was_idle: false,
    };
    state.fleet.note_ending(key, allocation.launch, tracked.ends_by);
    occupy(&mut state.fleet, index, key, |agent| agent.add_launch(allocation.launch, tracked));
    if allocation.preemptible {
        state.fleet.lenders.insert(key);
    }
}

pub fn release(state: &mut State, index: &mut Index, key: AgentKey, launch: LaunchId) {
    if state.fleet[key].launches.get(&launch).is_some()
        && let Some(tracked) = vacate(state, index, key, |agent| agent.remove_launch(launch))
    {
        if tracked.evicted.is_some() {
            let (role, leaving) = (&state.accounts[tracked.tenant].role, &mut state.fleet.leaving);
            leaving.get_mut(role).into_iter().for_each(|sum| *sum -= &tracked.assigned.resources);
            leaving.retain(|_, sum| !sum.is_empty());
        }
        state.accounts.refund(tracked.tenant, &tracked.assigned.resources, tracked.preemptible);
        state.accounts.let_go(tracked.tenant);
        let now = state.now;
        state.fleet.notes(key).hold.iter_mut().for_each(|hold| hold.freed_at = now);
        state.fleet.forget_ending(key, launch, tracked.ends_by);
    }
}

/// Changes an agent so that something there may now be offered.
pub fn vacate<T>(
    state: &mut State,
    index: &mut Index,
    key: AgentKey,
    change: impl FnOnce(&mut Agent) -> T,
) -> T {
    let result = gain(&mut state.fleet, index, key, change);
    if !state.fleet[key].turns.declined_by.is_empty() {
        state.fleet.declined.insert(key);
    }
    // Room under a quota can be used on any agent.
    index.needs_rescan |= !state.accounts.quotas.is_empty();
    result
}

/// Changes an agent in a way that frees nothing.
pub fn occupy<T>(
    fleet: &mut Fleet,
    index: &mut Index,
    key: AgentKey,
    change: impl FnOnce(&mut Agent) -> T,
) -> T {
    let result = fleet.change(key, change);
    index.free_agents.on_agent_changed(fleet, key, false);
    result
}

/// Changes an agent in a way that waiting requests should notice.
pub fn gain<T>(
    fleet: &mut Fleet,
    index: &mut Index,
    key: AgentKey,
    change: impl FnOnce(&mut Agent) -> T,
) -> T {
    let result = fleet.change(key, change);
    index.free_agents.on_agent_changed(fleet, key, true);
    result
}

/// Changes an agent's hold or its turns, which leaves as much free.
pub fn mark(fleet: &mut Fleet, index: &mut Index, key: AgentKey, change: impl FnOnce(&mut Agent)) {
    change(fleet.notes(key));
    if let Some(class) = fleet.class_of(key) {
        index.free_agents.refresh(AgentSummary::of(key, class, &fleet[key]));
    }
}
