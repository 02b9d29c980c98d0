//! Taking an agent, or a part of it, out of the offers.

use bus_schema::internal::Machine;
use bus_schema::v1::RescindReason;

use crate::core::index::Index;
use crate::core::outbox::Outbox;
use crate::core::scheduler::{agents, holding, offers};
use crate::core::state::State;
use crate::core::state::keys::AgentKey;

/// GPUs leave service and return whenever a gang's members end one by one. Offers of other parts
/// stay open then, since a launch that crosses the end of its offer is lost.
pub fn take_back_outdated_offers(
    state: &mut State,
    index: &mut Index,
    out: &mut Outbox,
    key: AgentKey,
    machine: &Machine,
) {
    let agent = &state.fleet[key];
    let gpus = machine.gpus.clone();
    let notices = machine.notices.clone();
    if *machine != (Machine { gpus, notices, ..agent.machine.clone() }) {
        return take_back_offers(state, index, out, key);
    }
    let is_faulty = |(gpu, _): (usize, u64)| machine.gpus[gpu].fault.is_some();
    let offers = agent.offers.keys().copied();
    let outdated = offers.filter(|&offer| state.offers[offer].assigned.gpus().any(is_faulty));
    for offer in outdated.collect::<Vec<_>>() {
        offers::revoke(state, index, out, offer, RescindReason::AgentUnavailable);
    }
    holding::clear_hold(state, index, key);
}

pub fn take_back_offers(state: &mut State, index: &mut Index, out: &mut Outbox, key: AgentKey) {
    for offer in state.fleet[key].offers.keys().copied().collect::<Vec<_>>() {
        offers::revoke(state, index, out, offer, RescindReason::AgentUnavailable);
    }
    holding::clear_hold(state, index, key);
}

pub fn stop_offering(state: &mut State, index: &mut Index, out: &mut Outbox, key: AgentKey) {
    take_back_offers(state, index, out, key);
    agents::occupy(&mut state.fleet, index, key, |agent| agent.reachable = false);
    state.fleet.edition += 1;
}

pub fn remove_agent(state: &mut State, index: &mut Index, out: &mut Outbox, key: AgentKey) {
    stop_offering(state, index, out, key);
    for launch in state.fleet[key].launches.keys().copied().collect::<Vec<_>>() {
        agents::release(state, index, key, launch);
    }
    // Its key will be used again.
    for (_, framework, _) in
        state.timeouts.filter_ends.extract_if(.., |&(_, _, agent)| agent == key)
    {
        state.frameworks[framework].filters.remove(&key);
    }
    state.fleet.declined.remove(&key);
    index.withholding.forget(key);
    index.free_agents.on_agent_removed(key);
    state.fleet.remove(key);
}
