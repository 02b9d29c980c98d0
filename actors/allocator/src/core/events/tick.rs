//! What happens only because time has passed.

use bus_schema::Seconds;
use bus_schema::internal::timing::OFFER_BACKSTOP;
use bus_schema::v1::RescindReason;

use crate::core::events::{framework, silence};
use crate::core::index::Index;
use crate::core::outbox::Outbox;
use crate::core::policy::{classic, liveness};
use crate::core::scheduler::{agents, evictions, offers, requests};
use crate::core::state::State;

fn check_fence(state: &mut State) {
    if !liveness::is_fenced(state)
        && state.fleet.iter().all(|(_, agent)| agent.proxies >= state.proxy_fence.epoch)
    {
        state.proxy_fence.seen_by_all = state.proxy_fence.epoch;
    }
}

fn time_out_offers(state: &mut State, index: &mut Index, out: &mut Outbox) {
    let overdue = state
        .offers
        .oldest_first()
        .take_while(|(_, offer)| state.now >= offer.made + OFFER_BACKSTOP);
    for key in overdue.map(|(key, _)| key).collect::<Vec<_>>() {
        offers::revoke(state, index, out, key, RescindReason::Expired);
    }
}

/// Idle frameworks may have taken more than their allowance before anyone was launching, and one
/// that sits on the whole of it keeps the others from their turns.
fn recall_idle_excess(state: &mut State, out: &mut Outbox) {
    let queue = !state.waiting.rotation.is_empty() && !classic::idle_may_have_offer(state);
    let Some(allowance) =
        classic::idle_allowance(state).filter(|_| classic::is_anyone_launching(state))
    else {
        return;
    };
    if state.waiting.busy_classic_requests == 0 && !queue {
        return;
    }
    let mut held = state.offers.held_by_idle.clone();
    let unanswered = state.offers.unanswered(state.now, 0).filter(|(_, offer)| offer.to_idle);
    let excess = unanswered.take_while(|(_, offer)| {
        let over = queue || (!held.fits_in(&allowance) && held != offer.assigned.resources);
        held -= &offer.assigned.resources;
        over
    });
    for key in excess.map(|(key, _)| key).collect::<Vec<_>>() {
        offers::recall(state, out, key, RescindReason::WantedElsewhere);
    }
}

fn end_filters_and_pauses(state: &mut State, index: &mut Index) {
    while let Some(&(until, framework, agent)) =
        state.timeouts.filter_ends.first().filter(|end| end.0 <= state.now)
    {
        state.timeouts.filter_ends.remove(&(until, framework, agent));
        state.frameworks[framework].filters.remove(&agent);
        agents::vacate(state, index, agent, |_| ());
    }
    while let Some(&(until, key)) =
        state.timeouts.pause_ends.first().filter(|end| end.0 <= state.now)
    {
        state.timeouts.pause_ends.remove(&(until, key));
        let window = state.frameworks[key].window;
        state.frameworks[key].window.paused_until = None;
        requests::requeue_framework(state, index, key, window);
    }
}

pub fn on_tick(state: &mut State, index: &mut Index, out: &mut Outbox) {
    index.on_tick();
    check_fence(state);
    end_filters_and_pauses(state, index);
    recall_idle_excess(state, out);
    super::roster::begin_planned_drains(state, index, out);
    if state.now >= state.timeouts.next_sweep {
        state.timeouts.next_sweep = state.now + Seconds::new(1);
        silence::time_out_agents(state, index, out);
        framework::time_out_frameworks(state, index, out);
        time_out_offers(state, index, out);
        evictions::repeat_evictions(state, out);
        requests::age_requests(state, index);
    }
}
