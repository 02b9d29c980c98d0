//! Looks after the requests that still wait: tells their proxies how they stand, recalls offers and
//! takes back loans for them, and catches slow changes such as shares and headroom moving.

use std::collections::BTreeSet;

use bus_schema::internal::timing::{PROMPT_ANSWER, REVIEW_EVERY};
use bus_schema::internal::{Availability, Time};
use bus_schema::v1::RescindReason;

use crate::core::index::summary::AgentSummary;
use crate::core::index::{Index, candidates, wake};
use crate::core::outbox::Outbox;
use crate::core::policy::space::Space;
use crate::core::policy::{fit, holds, preemption, quota, view, waiters};
use crate::core::scheduler::{evictions, holding, next_request, offers, quota_lines, requests};
use crate::core::state::framework::Topic;
use crate::core::state::keys::RequestKey;
use crate::core::state::offers::Offer;
use crate::core::state::{State, TICK, clamp};

/// Bounds the work that one event can cause; the rest are next in line.
const REVIEWS_AT_ONCE: usize = 256;
/// One review looks at so many unanswered offers, and the next goes on from there.
const OFFERS_A_REVIEW: usize = 256;

pub fn review_at(state: &mut State, key: RequestKey, at: Time) {
    state.requests[key]
        .next_review
        .replace(at)
        .map(|old| state.waiting.reviews.remove(&(old, key)));
    state.waiting.reviews.insert((at, key));
}

/// Tells whether any was due.
pub fn review_due_requests(state: &mut State, index: &mut Index, out: &mut Outbox) -> bool {
    for done in 0..REVIEWS_AT_ONCE {
        let Some(&(at, key)) = state.waiting.reviews.first().filter(|&&(at, _)| at <= state.now)
        else {
            return done > 0;
        };
        state.waiting.reviews.remove(&(at, key));
        state.requests[key].next_review = None;
        if !state.requests[key].is_waiting() {
            continue;
        }
        // A gang is only offered once its proxy has heard that every part fits.
        let interval = if state.requests[key].shape.gang.is_some() { TICK } else { REVIEW_EVERY };
        let denied_until =
            Some(state.requests[key].denied_until).filter(|&until| until > state.now);
        review_at(state, key, denied_until.unwrap_or(state.now + interval));
        if next_request::awaits_pace(state, index, key) {
            // An availability would say that there is no room, and have tasks preempted for it.
            wake::wake(state, index, key);
            continue;
        }
        if let Topic::Want(_) = state.requests[key].topic {
            review_want(state, index, out, key);
        }
        wake::wake_after_review(state, index, key);
    }
    true
}

fn review_want(state: &mut State, index: &mut Index, out: &mut Outbox, key: RequestKey) {
    quota_lines::note_quota_waiter(state, index, key);
    let request = &state.requests[key];
    let view = view::of(state, key);
    let orders = request.orders;
    let gang = request.shape.gang;
    let idle = view.idle;
    let paused = state.frameworks[request.framework].window.paused_until.is_some();
    let wanted = if request.left > 0 { request.left } else { gang.unwrap_or(0) };
    let shape = &request.shape.resources;
    let least = shape.times(if gang.is_some() { wanted.into() } else { 1 });
    let blocked = paused || waiters::quota_bar(state, &view, &least).is_some();
    let all = shape.times(wanted.into());
    let allowed =
        if blocked { 0 } else { shape.times_in(&waiters::within_quota(state, &view, &all)) };

    if std::mem::replace(&mut state.requests[key].barred, blocked) != blocked {
        requests::requeue(state, index, key);
    }
    let mut free = 0;
    let mut soon = 0;
    if blocked {
        holding::release_holds(state, index, key);
    } else {
        state.requests[key].hold_sought = false;
        wake::note_hold_wish(state, key);
        holding::trim_holds(state, index, key, holds::most_held(state, key).max(orders.reclaim));
        let holds_already = !state.requests[key].held.is_empty();
        if (gang.is_some() || holds_already) && holds::wants_hold(state, key) {
            holding::seek_holds(state, index, key);
        }
        if !idle {
            recall_for(state, out, key, allowed);
        }
        if gang.is_some() {
            free = free_slots(state, index, key, allowed);
        }
        let free_agents = || {
            candidates::for_slot(state, index, &view::of(state, key), 0, 0)
                .map(AgentSummary::key)
                .collect()
        };
        let mut plan = preemption::plan_evictions(state, key, allowed, free_agents);
        soon = plan.iter().map(|eviction| eviction.slots).sum();
        let reclaim = u64::from(orders.reclaim.min(state.requests[key].left));
        if reclaim > 0 && (gang.is_none() || soon >= reclaim) {
            if reclaim < soon {
                plan = preemption::plan_evictions(state, key, reclaim, free_agents);
            }
            evictions::reclaim(state, index, out, key, plan);
        }
    }
    send_availability(state, out, key, free, soon);
}

fn free_slots(state: &State, index: &Index, key: RequestKey, enough: u64) -> u64 {
    let view = view::of(state, key);
    let spaces = candidates::for_slot(state, index, &view, 0, 0)
        .filter_map(|summary| fit::space_for(state, &view, summary.key()).ok());
    let slots = spaces.map(|space| space.slots(&view.shape.resources));
    slots.take(enough as usize).sum::<u64>().min(enough)
}

fn send_availability(state: &mut State, out: &mut Outbox, key: RequestKey, free: u64, soon: u64) {
    let (ever, ever_with_headroom) = count_ever(state, key);
    let ready_by = holds::holds_ready_by(state, key);
    let request = &mut state.requests[key];
    let Topic::Want(want) = &request.topic else { return };
    let unsent =
        state.frameworks[request.framework].unsent.iter().map(|&offer| &state.offers[offer]);
    let coming: u32 = unsent
        .filter(|offer| offer.gang && offer.topic == request.topic)
        .map(|offer| offer.slots)
        .sum();
    let account = state.accounts[request.tenant].account;
    let guaranteed =
        quota::guaranteed_slots(&state.accounts.quotas, account, &request.shape.resources);
    let availability = Availability {
        round: request.round,
        ready_by,
        guaranteed: guaranteed.map(|(_, slots)| clamp(slots)),
        free: clamp(free),
        soon: clamp(soon).saturating_add(coming),
        ever,
        ever_with_headroom,
    };
    if request.availability_sent.replace(availability) != Some(availability) {
        out.news
            .entry(request.framework)
            .or_default()
            .availabilities
            .push((want.clone(), availability));
        out.news_has_availabilities = true;
    }
}

/// Counted only as far as matters, and again only when the cluster has changed.
fn count_ever(state: &mut State, key: RequestKey) -> (u32, u32) {
    let cluster = (state.fleet.edition, state.accounts.cluster.total.clone());
    let request = &state.requests[key];
    if let Some((_, counts)) =
        request.ever.as_ref().filter(|(counted_in, _)| *counted_in == cluster)
    {
        return *counts;
    }
    let enough = u64::from(request.shape.gang.unwrap_or(1));
    let mut plain = 0;
    let mut with_headroom = 0;
    for agent in state.fleet.big_enough(&request.shape.resources) {
        let slots = fit::slots_ever(state, &request.shape, &state.fleet[agent]);
        plain += slots.0.min(enough);
        with_headroom += slots.1.min(enough);
        if plain >= enough {
            break;
        }
    }
    let counts = (clamp(plain.min(enough)), clamp(with_headroom.min(enough)));
    state.requests[key].ever = Some((cluster, counts));
    counts
}

/// Recalls offers that other frameworks sit on, where that would give this want up to `wanted` slots.
/// The oldest go first, so those that are being recalled already are counted before any is added.
fn recall_for(state: &mut State, out: &mut Outbox, key: RequestKey, mut wanted: u64) {
    let view = view::of(state, key);
    let is_stale = |offer: &Offer| {
        Some(offer.framework) != view.framework
            && offer.number.is_some()
            && state.now >= offer.made + PROMPT_ANSWER
    };
    let mut recalled = Vec::new();
    let mut seen = BTreeSet::new();
    let mut next = 0;
    let unanswered = state.offers.unanswered(state.now, state.requests[key].recall_from);
    for (count, (offer_key, offer)) in unanswered.enumerate() {
        if wanted == 0 {
            break;
        }
        if count == OFFERS_A_REVIEW {
            next = offer_key;
            break;
        }
        let agent_key = offer.agent;
        if !is_stale(offer)
            || !seen.insert(agent_key)
            || fit::admits(state, &view, agent_key).is_err()
        {
            continue;
        }
        let agent = &state.fleet[agent_key];
        let slots = |space: &Space| {
            fit::narrow(state, &view, agent, space.clone())
                .map_or(0, |space| space.slots(&view.shape.resources))
        };
        let mut space = Space::free(agent, view.shape);
        let mut had = slots(&space);
        let mut tried = Vec::new();
        for offer in agent.offers.keys().copied().filter(|&it| is_stale(&state.offers[it])) {
            if wanted == 0 {
                break;
            }
            space.add(agent, view.shape, &state.offers[offer].assigned);
            tried.push(offer);
            let has = slots(&space);
            if has > had {
                recalled.append(&mut tried);
                wanted = wanted.saturating_sub(has - had);
                had = has;
            }
        }
    }
    state.requests[key].recall_from = next;
    if next > 0 && recalled.is_empty() {
        review_at(state, key, state.now + TICK);
    }
    for offer in recalled {
        offers::recall(state, out, offer, RescindReason::WantedElsewhere);
    }
}
