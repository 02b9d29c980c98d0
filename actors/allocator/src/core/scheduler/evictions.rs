//! Carries out a plan to preempt.

use bus_schema::Seconds;
use bus_schema::internal::{KillOrder, LaunchRef, Post, Time, ToAgent};
use bus_schema::v1::Reason;

use crate::core::index::Index;
use crate::core::outbox::Outbox;
use crate::core::policy::preemption::Eviction;
use crate::core::scheduler::holding;
use crate::core::state::keys::{AgentKey, RequestKey};
use crate::core::state::{State, clamp};

/// The borrower does not get to choose how long the owner waits.
const LONGEST_GRACE: Seconds = Seconds::new(120);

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
    for Eviction { agent, slots, victims } in plan {
        holding::set_hold(state, index, key, agent, clamp(slots), true);
        for (launch, message) in victims {
            if let Some(tracked) = state.fleet.notes(agent).launches.get_mut(&launch) {
                tracked.evicted = Some(message);
            }
        }
        send_evictions(state, out, agent);
    }
}

fn send_evictions(state: &State, out: &mut Outbox, key: AgentKey) {
    let agent = &state.fleet[key];
    for (&launch, tracked) in agent.launches.iter() {
        let Some(message) = tracked.evicted.clone() else { continue };
        let launches =
            vec![LaunchRef { launch, until: tracked.unconfirmed_until.unwrap_or(Time(0)) }];
        let order = KillOrder {
            reason: Reason::Reclaimed,
            message,
            grace: Some(tracked.grace.min(LONGEST_GRACE)),
        };
        let framework = state.accounts[tracked.tenant].framework.clone();
        let kill = ToAgent::Kill { framework, launches, order, proxies: state.proxy_fence.epoch };
        out.posts.push(Post::Agent(agent.name.clone(), kill));
    }
}

pub fn repeat_evictions(state: &mut State, out: &mut Outbox) {
    for key in state.fleet.lenders.clone() {
        if state.fleet[key].launches.values().any(|tracked| tracked.preemptible) {
            send_evictions(state, out, key);
        } else {
            state.fleet.lenders.remove(&key);
        }
    }
}
