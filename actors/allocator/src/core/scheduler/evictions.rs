//! Carries out a plan to preempt.

use bus_schema::Seconds;
use bus_schema::internal::{KillOrder, LaunchId, LaunchRef, Post, Time, ToAgent, ToProxy};
use bus_schema::v1::Reason;

use crate::core::index::Index;
use crate::core::outbox::Outbox;
use crate::core::policy::preemption::{Eviction, has_idle_holder, overstay};
use crate::core::scheduler::holding;
use crate::core::state::keys::{AgentKey, RequestKey};
use crate::core::state::{State, clamp};

/// The borrower does not get to choose how long the owner waits.
const LONGEST_GRACE: Seconds = Seconds::new(120);
/// The same for an ordinary job, which had no reason to keep its grace short.
const LONGEST_ORDINARY_GRACE: Seconds = Seconds::new(900);

pub fn reclaim(
    state: &mut State,
    index: &mut Index,
    out: &mut Outbox,
    key: RequestKey,
    plan: Vec<Eviction>,
) {
    if plan.iter().all(|eviction| eviction.victims.is_empty()) {
        return;
    }
    holding::release_holds(state, index, key);
    for Eviction { agent, slots, victims, .. } in plan {
        holding::set_hold(state, index, key, agent, clamp(slots), true);
        evict(state, out, victims.into_iter().map(|(launch, message)| (agent, launch, message)));
    }
}

/// Each comes with what it is told.
pub fn evict(
    state: &mut State,
    out: &mut Outbox,
    victims: impl IntoIterator<Item = (AgentKey, LaunchId, String)>,
) {
    for (agent, launch, message) in victims {
        let host = &state.fleet[agent];
        let was_idle =
            host.launches.get(&launch).is_some_and(|it| overstay(state, host, it).is_some());
        if let Some(tracked) = state.fleet.notes(agent).launches.get_mut(&launch) {
            tracked.was_idle = was_idle;
            if tracked.evicted.replace(message).is_none() {
                let (role, held) = (
                    state.accounts[tracked.tenant].role.clone(),
                    tracked.assigned.resources.clone(),
                );
                *state.fleet.leaving.entry(role).or_default() += &held;
            }
            state.fleet.note_yielding(agent);
            send_eviction(state, out, agent, launch);
        }
    }
}

fn send_eviction(state: &State, out: &mut Outbox, key: AgentKey, launch: LaunchId) {
    let agent = &state.fleet[key];
    let Some(tracked) = agent.launches.get(&launch) else { return };
    let Some(message) = tracked.evicted.clone() else { return };
    let launches = vec![LaunchRef { launch, until: tracked.unconfirmed_until.unwrap_or(Time(0)) }];
    let longest = if tracked.preemptible { LONGEST_GRACE } else { LONGEST_ORDINARY_GRACE };
    let reason = if tracked.was_idle { Reason::GpuIdle } else { Reason::Reclaimed };
    let order = KillOrder { reason, message, grace: Some(tracked.grace.min(longest)) };
    let framework = state.accounts[tracked.tenant].framework.clone();
    if tracked.gang.is_some() {
        out.posts.push(Post::Proxy(framework.clone(), ToProxy::Preempting(launch, order.clone())));
    }
    let proxies = state.proxy_fence.epoch;
    let kill = ToAgent::Kill { framework, launches, are_slots: true, order, proxies };
    out.posts.push(Post::Agent(agent.name.clone(), kill));
}

pub fn repeat_evictions(state: &mut State, out: &mut Outbox) {
    for key in state.fleet.lenders.clone() {
        let launches = &state.fleet[key].launches;
        let lends = launches.values().any(|tracked| tracked.preemptible);
        if launches.values().any(|tracked| tracked.evicted.is_some()) {
            launches.keys().for_each(|&launch| send_eviction(state, out, key, launch));
        } else if !has_idle_holder(state, key) {
            state.fleet.yielding.remove(&key);
            if !lends {
                state.fleet.lenders.remove(&key);
            }
        }
    }
}
