//! Looks after the requests that still wait: tells their proxies how they stand, recalls offers and
//! takes back loans for them, and catches slow changes such as shares and headroom moving.

use std::collections::BTreeSet;

use bus_schema::Seconds;
use bus_schema::internal::timing::{BRIEF_WAIT, PROMPT_ANSWER, REVIEW_EVERY};
use bus_schema::internal::{Availability, Place, RoomOutlook, Rooms, Time};
use bus_schema::v1::RescindReason;

use crate::core::index::summary::AgentSummary;
use crate::core::index::{Index, candidates, wake};
use crate::core::outbox::Outbox;
use crate::core::policy::space::Space;
use crate::core::policy::{fit, holds, overdue, places, preemption, view, waiters};
use crate::core::scheduler::{
    ahead, evictions, holding, next_request, offers, quota_lines, requests,
};
use crate::core::state::framework::Topic;
use crate::core::state::keys::{AgentKey, RequestKey};
use crate::core::state::offers::Offer;
use crate::core::state::request::Request;
use crate::core::state::{State, TICK, clamp};

/// One review looks at so many unanswered offers, and the next goes on from there.
const OFFERS_A_REVIEW: usize = 256;
/// Forecasts change slowly, so a request's outlook is worked out only about so often.
const LOOKS_AS_A_WAIT_DOUBLES: u64 = 64;

pub fn review_at(state: &mut State, key: RequestKey, at: Time) {
    state.requests[key]
        .next_review
        .replace(at)
        .map(|old| state.waiting.reviews.remove(&(old, key)));
    state.waiting.reviews.insert((at, key));
}

/// Makes at most as many reviews as are `left`, and tells whether it made any.
pub fn review_due_requests(
    state: &mut State,
    index: &mut Index,
    out: &mut Outbox,
    left: &mut usize,
) -> bool {
    let before = *left;
    while *left > 0
        && let Some(&(at, key)) = state.waiting.reviews.first().filter(|&&(at, _)| at <= state.now)
    {
        *left -= 1;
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
        if !state.requests[key].barred {
            ahead::recall_for(state, out, key);
        }
        wake::wake_after_review(state, index, key);
    }
    *left < before
}

fn review_want(state: &mut State, index: &mut Index, out: &mut Outbox, key: RequestKey) {
    if state.requests[key].shape.is_sized_by_gpu {
        size_up(state, key);
    }
    quota_lines::note_quota_waiter(state, index, key);
    let request = &state.requests[key];
    let view = view::of(state, key);
    let orders = request.orders;
    let gang = request.shape.gang;
    let idle = view.idle;
    let paused = state.frameworks[request.framework].window.paused_until.is_some();
    let wanted = if request.left > 0 { request.left } else { gang.unwrap_or(0) };
    let shape = view.least_task;
    let least = shape.times(if gang.is_some() { wanted.into() } else { 1 });
    let blocked = paused || waiters::quota_bar(state, &view, &least).is_some();
    let all = shape.times(wanted.into());
    let allowed =
        if blocked { 0 } else { shape.times_in(&waiters::within_quota(state, &view, &all)) };

    if std::mem::replace(&mut state.requests[key].barred, blocked) != blocked {
        let request = &mut state.requests[key];
        request.ever.take_if(|_| request.shape.is_sized_by_gpu);
        requests::requeue(state, index, key);
    }
    let (mut prospect, mut places) = (Availability::default(), Vec::new());
    if blocked {
        if state.requests[key].kept.is_empty() {
            holding::release_holds(state, index, key);
        } else {
            holding::seek_holds(state, index, key);
        }
        let victims = if paused { Vec::new() } else { preemption::under_quota(state, key) };
        evictions::evict(state, out, victims);
    } else {
        state.requests[key].hold_sought = false;
        wake::note_hold_wish(state, key);
        holding::trim_holds(state, index, key, holds::most_held(state, key).max(orders.reclaim));
        let request = &state.requests[key];
        let seeks = gang.is_some() || !request.held.is_empty();
        let lacks = holds::held_slots(state, key, |_| true) < holds::most_held(state, key);
        if seeks && lacks {
            holding::seek_holds(state, index, key);
        }
        look_ahead(state, index, key);
        if !idle {
            recall_for(state, out, key, allowed);
        }
        if gang.is_some() {
            prospect.free = clamp(free_slots(state, index, key, allowed));
        }
        if gang.is_some() && orders.take == 0 {
            let view = view::of(state, key);
            let agents = candidates::for_slot(state, index, &view, 0, 0);
            places = places::survey(state, key, agents.map(AgentSummary::key));
        }
        if gang.is_some() && u64::from(prospect.free) == allowed {
            // Nobody need make way, which a plan would take much longer to find.
            (prospect.soon, prospect.gentle) = (prospect.free, prospect.free);
        } else {
            prospect = make_way(state, index, out, key, allowed, prospect);
        }
    }
    if !state.requests[key].kept.is_empty() {
        // So that it looks again before another is given a lost machine that has come back.
        state.requests[key].hold_sought = false;
        wake::note_hold_wish(state, key);
    }
    send_availability(state, out, key, prospect, places);
}

/// Works out how many slots preemption could give the want, and takes those that its proxy has ordered.
fn make_way(
    state: &mut State,
    index: &mut Index,
    out: &mut Outbox,
    key: RequestKey,
    allowed: u64,
    prospect: Availability,
) -> Availability {
    let (request, view) = (&state.requests[key], view::of(state, key));
    let free_agents = || candidates::for_slot(state, index, &view, 0, 0).map(AgentSummary::key);
    let mut plan = preemption::plan_evictions(state, key, allowed, free_agents);
    let (soon, gentle, least_harm) = (plan.slots(), clamp(plan.gentle_slots), plan.least_harm);
    let reclaim = u64::from(request.orders.reclaim.min(request.left));
    if reclaim > 0 && (request.shape.gang.is_none() || soon >= reclaim) {
        if reclaim < soon {
            plan = preemption::plan_evictions(state, key, reclaim, free_agents);
        }
        evictions::reclaim(state, index, out, key, plan.evictions);
    }
    Availability { soon: clamp(soon), gentle, least_harm, ..prospect }
}

/// Finds how little and how much of a GPU a task may come to.
fn size_up(state: &mut State, key: RequestKey) {
    let (request, edition) = (&state.requests[key], Some(state.fleet.edition));
    if request.least_task.1 != edition {
        let mut least = request.shape.resources.clone();
        least.gpus = fit::least_share(state, &request.shape).unwrap_or(least.gpus);
        state.requests[key].least_task = (least, edition);
        wake::on_request_changed(&mut state.accounts.shares, &state.requests[key]);
        quota_lines::note_reordering(state, key);
    }
    let most = fit::most_share(state, &view::of(state, key));
    if std::mem::replace(&mut state.requests[key].most_share, most) != most {
        state.requests[key].ever = None;
    }
}

/// Looks for better holds, and works out what its proxy needs to decide whether it may hold agents and
/// whether it is overdue.
fn look_ahead(state: &mut State, index: &mut Index, key: RequestKey) {
    let request = &state.requests[key];
    let is_asked = request.orders.spilled;
    // Others are let into its holds by its outlook, so that must follow each end of a task there.
    let has_news = |&agent: &AgentKey| {
        state.fleet[agent].hold.as_ref().is_some_and(|hold| hold.freed_at >= request.looked_at)
    };
    let pause = request.looked_at.since(request.since).as_millis() / LOOKS_AS_A_WAIT_DOUBLES;
    let is_due = state.now >= request.looked_at + Seconds::from_millis(pause);
    if is_asked && (is_due || request.held.iter().any(has_news)) {
        let seeks = request.shape.gang.is_some() || !request.held.is_empty();
        if seeks && holds::wants_hold(state, key) {
            holding::seek_holds(state, index, key);
        }
        let view = view::of(state, key);
        let mut agents = candidates::for_hold(state, index, &view, view.orders.hold as usize + 1);
        agents.extend(&state.requests[key].held);
        agents.sort_unstable();
        agents.dedup();
        state.requests[key].room = holds::outlook(state, key, agents);
        if state.requests[key].shape.within().is_some() {
            state.requests[key].prospects = places::prospects(state, key);
        }
        state.requests[key].looked_at = state.now;
    }
    state.requests[key].passed_over = overdue::passed_over(state, key);
}

/// What a proxy has been told stands until it is wrong by a fair part, so that it is seldom told again.
fn room_to_tell(state: &State, request: &Request) -> Rooms {
    let is_close = |told, room| match (told, room) {
        (RoomOutlook::By(told), RoomOutlook::By(by)) => {
            told.0.abs_diff(by.0) <= by.since(state.now).max(BRIEF_WAIT).as_millis() / 8
        }
        _ => told == room,
    };
    let room = request.room;
    let told = request.availability_sent.as_ref().map(|it| it.0.room).filter(|told| {
        told.slots == room.slots && is_close(told.last, room.last) && is_close(told.next, room.next)
    });
    told.unwrap_or(room)
}

fn free_slots(state: &State, index: &Index, key: RequestKey, enough: u64) -> u64 {
    let view = view::of(state, key);
    let spaces = candidates::for_slot(state, index, &view, 0, 0)
        .filter_map(|summary| fit::space_for(state, &view, summary.key()).ok());
    let slots = spaces.map(|space| space.slots(&view.shape.resources));
    slots.take(enough as usize).sum::<u64>().min(enough)
}

fn send_availability(
    state: &mut State,
    out: &mut Outbox,
    key: RequestKey,
    prospect: Availability,
    places: Vec<Place>,
) {
    let (ever, ever_with_headroom) = count_ever(state, key);
    let ready_by = holds::holds_ready_by(state, key);
    let guaranteed = preemption::guaranteed_slots(state, key).map(clamp);
    let room = room_to_tell(state, &state.requests[key]);
    let request = &mut state.requests[key];
    let Topic::Want(want) = &request.topic else { return };
    let unsent =
        state.frameworks[request.framework].unsent.iter().map(|&offer| &state.offers[offer]);
    let coming: u32 = unsent
        .filter(|offer| offer.gang && offer.topic == request.topic)
        .map(|offer| offer.slots)
        .sum();
    let availability = Availability {
        round: request.round,
        ready_by,
        room,
        passed_over: request.passed_over,
        guaranteed,
        soon: prospect.soon.saturating_add(coming),
        ever,
        ever_with_headroom,
        ..prospect
    };
    if request
        .availability_sent
        .as_ref()
        .is_none_or(|it| (&it.0, &it.1) != (&availability, &places))
    {
        request.availability_sent = Some((availability, places.clone()));
        out.news.entry(request.framework).or_default().availabilities.push((
            want.clone(),
            availability,
            places,
        ));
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
    let view = view::of(state, key);
    let agents = state.fleet.big_enough(&request.shape.resources);
    for agent in agents.filter(|&agent| places::includes(&view, &state.fleet[agent])) {
        let slots = fit::slots_ever(state, request, &state.fleet[agent]);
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
