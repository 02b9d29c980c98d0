//! Changes in what a framework asks for.

use std::collections::{BTreeMap, BTreeSet};

use bus_schema::internal::timing::OFFER_TRANSIT;
use bus_schema::internal::{Ask, DemandUpdate, OfferId, Orders, Shape, Time};
use bus_schema::v1::RescindReason;

use crate::core::index::{Index, wake};
use crate::core::outbox::Outbox;
use crate::core::scheduler::{agents, holding, offers, quota_lines, requests, review};
use crate::core::state::State;
use crate::core::state::framework::Topic;
use crate::core::state::keys::{FrameworkKey, OfferKey};

pub fn on_demand(
    state: &mut State,
    index: &mut Index,
    out: &mut Outbox,
    key: FrameworkKey,
    demand: DemandUpdate,
) {
    state.frameworks[key].revived = demand.revived;
    on_counters(state, index, key, (demand.changes, demand.revivals, demand.launches));
    let seen = demand.seen.and_then(|offer| offers::own_number(state, offer)).unwrap_or(0);
    if let Some(held) = &demand.whole {
        close_lost_offers(state, index, out, key, seen, held);
    }

    let framework = &state.frameworks[key];
    let mut unwanted = BTreeSet::new();
    unwanted.extend(demand.withdrawn.into_iter().map(Topic::Want));
    let replaced = framework
        .requests
        .keys()
        .rev()
        .take_while(|topic| demand.whole.is_some() || matches!(topic, Topic::Classic(_)));
    unwanted.extend(replaced.cloned());
    let mut unseen: BTreeMap<Topic, u32> = BTreeMap::new();
    for &offer in framework.sent.range(seen + 1..).map(|(_, offer)| offer).chain(&framework.unsent)
    {
        *unseen.entry(state.offers[offer].topic.clone()).or_default() += state.offers[offer].slots;
    }

    for role in demand.classic {
        let topic = Topic::Classic(role.clone());
        unwanted.remove(&topic);
        if !state.frameworks[key].requests.contains_key(&topic) {
            let request =
                requests::add_request(state, key, topic, Shape::classic(role, demand.preemptible));
            review::review_at(state, request, state.now);
        }
    }
    for ask in demand.asks {
        let topic = Topic::Want(ask.want.clone());
        unwanted.remove(&topic);
        let unseen = unseen.get(&topic).copied().unwrap_or(0);
        on_ask(state, index, key, topic, ask, unseen, demand.whole.is_some());
    }
    for topic in unwanted {
        if let Some(&request) = state.frameworks[key].requests.get(&topic) {
            requests::remove_request(state, index, request);
        }
    }
}

fn on_counters(state: &mut State, index: &mut Index, key: FrameworkKey, new: (u64, u64, u64)) {
    let framework = &mut state.frameworks[key];
    let old = std::mem::replace(&mut framework.counters, new);
    let changed = new.0 > old.0;
    let revived = new.1 > old.1;
    let launched = new.2 > old.2;
    if launched {
        framework.window.on_launch(state.now);
    }
    if revived {
        framework.window.on_revive();
        framework.habits.ignores_headroom = false;
    }
    if !changed && !revived {
        return;
    }
    let filtered: Vec<_> = framework.filters.keys().copied().collect();
    if changed {
        for (agent, filter) in std::mem::take(&mut framework.filters) {
            state.timeouts.filter_ends.remove(&(filter.until, key, agent));
        }
    }
    filtered.into_iter().for_each(|agent| agents::vacate(state, index, agent, |_| ()));
}

/// Closes the offers that the proxy, by its own full account, does not hold.
fn close_lost_offers(
    state: &mut State,
    index: &mut Index,
    out: &mut Outbox,
    key: FrameworkKey,
    seen: u64,
    held: &[OfferId],
) {
    let held: BTreeSet<u64> =
        held.iter().filter_map(|&offer| offers::own_number(state, offer)).collect();
    let lost = |(&number, &offer): (&u64, &OfferKey)| {
        let had_time = number <= seen || state.now >= state.offers[offer].made + OFFER_TRANSIT;
        (had_time && !held.contains(&number)).then_some(offer)
    };
    for offer in state.frameworks[key].sent.iter().filter_map(lost).collect::<Vec<_>>() {
        offers::revoke(state, index, out, offer, RescindReason::Expired);
    }
}

/// `unseen` counts the slots that are offered already and that the ask could not allow for.
fn on_ask(
    state: &mut State,
    index: &mut Index,
    framework: FrameworkKey,
    topic: Topic,
    ask: Ask,
    unseen: u32,
    repeat_availability: bool,
) {
    if ask.shape.resources.is_empty() {
        return;
    }
    let key = match state.frameworks[framework].requests.get(&topic).copied() {
        Some(key) if state.requests[key].shape == ask.shape => key,
        reshaped => {
            reshaped.into_iter().for_each(|key| requests::remove_request(state, index, key));
            requests::add_request(state, framework, topic, ask.shape)
        }
    };
    if state.requests[key].places != ask.places {
        state.requests[key].places = ask.places;
        if state.requests[key].shape.within().is_some() {
            state.requests[key].ever = None;
            holding::release_holds(state, index, key);
        }
    }
    let request = &mut state.requests[key];
    let left = ask.orders.take.saturating_sub(unseen);
    let orders = Orders { reclaim: ask.orders.reclaim.saturating_sub(unseen), ..ask.orders };
    // A want that found no room still finds none when only its count has changed.
    let count_only = request.round == ask.round
        && Orders { take: orders.take, ..request.orders } == orders
        && request.shape.gang.is_none()
        && request.is_overdue == ask.is_overdue
        && request.left > 0;
    if (request.since, request.round, request.orders.hold) != (ask.since, ask.round, orders.hold) {
        request.passed_over.take_if(|_| request.since != ask.since);
        request.looked_at = Time(0);
        request.availability_sent = None;
    }
    request.forecast = ask.forecast;
    (request.kept, request.has_tasks) = (ask.kept, ask.has_tasks);
    request.is_overdue = ask.is_overdue;
    request.orders = orders;
    request.round = ask.round;
    request.left = left;
    request.since = ask.since;
    request.running = ask.running.saturating_add(unseen);
    if repeat_availability {
        request.availability_sent = None;
    }
    let unreviewed = request.next_review.is_none();
    wake::note_hold_wish(state, key);
    requests::requeue(state, index, key);
    quota_lines::note_reordering(state, key);
    if !count_only || unreviewed {
        wake::wake(state, index, key);
        review::review_at(state, key, state.now);
    }
}
