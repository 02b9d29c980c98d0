//! Finds the first request in fair order that can be served now.

use crate::core::index::search::{Claim, Cutoff, Left};
use crate::core::index::{Index, candidates, search, supply, wake};
use crate::core::policy::{classic, holds, order, view, waiters};
use crate::core::state::State;
use crate::core::state::amounts::{SIZED, Size, WakeCondition, unclaimed_for};
use crate::core::state::keys::RequestKey;
use crate::core::state::request::{Request, WaitReason};
use crate::core::state::shares::Lane;

/// Where the order does not say which request is overtaken first, so many are considered for a hold.
const OVERTAKEN: usize = 8;
/// While offers are paced, a framework may still have so many open, or others could use up the pace.
const ALWAYS_OPEN: usize = 4;
/// Of the waiters that bar others, so many are allowed for in one search, and remembered for the next.
const MAX_CUTOFFS: usize = 24;
const RECENT_BLOCKERS_KEPT: usize = 3;

enum Prospect {
    /// It fits on an agent with a stamp after this.
    Servable(u64),
    /// It fits on none of the open agents.
    NoRoom,
    /// Something other than room stops it: how it is to wait and, if room beside guarantees is left
    /// for another, for whom and of which kind of a [`Size`].
    Barred(WaitReason, Option<(RequestKey, usize)>),
}

/// Whether all that it waits for is that other offers be answered.
pub fn awaits_pace(state: &mut State, index: &Index, key: RequestKey) -> bool {
    state.offers.are_paced(state.now, view::is_idle(state, &state.requests[key]))
        && matches!(prospect(state, index, key), Prospect::Servable(_))
}

/// For tests: a request that could be served, although the search has skipped it.
pub fn overlooked(state: &State, index: &mut Index) -> Option<RequestKey> {
    const MOST_CHECKED: usize = 64;
    let was_mapped = index.max_free.get().is_some();
    let is_skippable = |it: &Request| {
        it.is_queued() && !matches!(it.wait_reason, WaitReason::Denied | WaitReason::Parked(_))
    };
    let skippable = state.requests.iter().filter(|(_, it)| is_skippable(it)).take(MOST_CHECKED);
    // A gang also counts agents that have gained nothing, and what changes there is left to its review.
    let fits_a_gain = |key| {
        candidates::has_slots(
            state,
            index,
            &view::of(state, key),
            wake::tried_until(index, &state.requests[key]),
            1,
        )
    };
    let found = skippable.map(|(key, _)| key).find(|&key| {
        matches!(prospect(state, index, key), Prospect::Servable(_)) && fits_a_gain(key)
    });
    // Or a seed would run differently with the check.
    if !was_mapped {
        index.max_free.take();
    }
    found
}

/// The first request that can be served in the rotation, and in each lane unless it is behind
/// another of these, and the first few in the rotation that lack room and want a hold.
pub fn find_heads(
    state: &mut State,
    index: &mut Index,
    lanes: &[Lane],
    paced: bool,
) -> (Vec<RequestKey>, Vec<RequestKey>) {
    let mut heads = Vec::new();
    let mut overtaken = Vec::new();
    let mut tried = Vec::new();
    if !lanes.is_empty() {
        let (supply, mut cutoffs) = supply::gather(state, index);
        let mut consider = |key: RequestKey, cutoffs: &mut Vec<Cutoff>| {
            if paced && state.frameworks[state.requests[key].framework].open_offers() >= ALWAYS_OPEN
            {
                return false;
            }
            let prospect = prospect(state, index, key);
            match prospect {
                Prospect::Barred(_, Some(waiter)) if cutoffs.len() < MAX_CUTOFFS => {
                    cutoffs.extend(supply::waiter_cutoff(state, waiter, &supply));
                }
                Prospect::Servable(_) if lanes.len() > 1 => {
                    cutoffs.push(supply::cutoff(state, key, Claim::All))
                }
                _ => {}
            }
            let is_head = matches!(prospect, Prospect::Servable(_));
            tried.push((key, prospect));
            is_head
        };
        let meets = |needs: &WakeCondition, left: &Left| supply.meets(needs, left);
        for &lane in lanes {
            heads.extend(search::find(
                &state.accounts.shares,
                lane,
                (supply.whole(), &meets),
                &mut cutoffs,
                &mut consider,
            ));
        }
        index.withholding.note(&supply);
    }
    if classic::idle_may_have_offer(state)
        && !state.offers.are_paced(state.now, true)
        && index.free_agents.keys_from(0).any(|key| !state.fleet[key].turns.idle)
    {
        for &(_, key) in &state.waiting.rotation {
            match prospect(state, index, key) {
                Prospect::Barred(..) => {}
                Prospect::NoRoom => {
                    let is_noted = overtaken.len() < OVERTAKEN && holds::wants_hold(state, key);
                    overtaken.extend(is_noted.then_some(key));
                    tried.push((key, Prospect::NoRoom));
                }
                servable => {
                    heads.push(key);
                    tried.push((key, servable));
                    break;
                }
            }
        }
    }
    tried.into_iter().for_each(|(key, prospect)| note_prospect(state, index, key, prospect));
    (heads, overtaken)
}

fn note_prospect(state: &mut State, index: &Index, key: RequestKey, prospect: Prospect) {
    let request = &mut state.requests[key];
    let (wait_reason, searched) = match prospect {
        // What it waited for is likely to be short again once it has been served.
        Prospect::Servable(since) => (request.wait_reason, since),
        Prospect::NoRoom => (WaitReason::NoRoom, index.free_agents.newest()),
        Prospect::Barred(wait_reason, waiter) => {
            if let Some(waiter) = waiter.filter(|it| !state.waiting.recent_blockers.contains(it)) {
                state.waiting.recent_blockers.truncate(RECENT_BLOCKERS_KEPT - 1);
                state.waiting.recent_blockers.push_front(waiter);
            }
            (wait_reason, 0)
        }
    };
    request.searched = request.searched.max(searched);
    wake::set_wait_reason(state, index, key, wait_reason);
}

/// Of those in the lanes and these idle ones, the first that wants a hold and is ahead of `next`.
pub fn first_overtaken(
    state: &State,
    lanes: &[Lane],
    idle: &[RequestKey],
    next: RequestKey,
) -> Option<RequestKey> {
    let all = find_overtaken(state, lanes, next).into_iter().chain(idle.iter().copied());
    let ahead = all
        .filter(|&key| holds::wants_hold(state, key) && order::compare(state, key, next).is_lt());
    ahead.min_by(|&a, &b| order::compare(state, a, b))
}

/// The first request of each lane that wants a hold, unless it is behind `next` or too far behind
/// to be given one.
fn find_overtaken(state: &State, lanes: &[Lane], next: RequestKey) -> Vec<RequestKey> {
    let (shares, seeks_hold) = (&state.accounts.shares, |needs: &WakeCondition| needs.seeks_hold);
    if !shares.any_queued(seeks_hold) {
        return Vec::new();
    }
    let mut cutoffs = vec![supply::cutoff(state, next, Claim::All)];
    cutoffs.extend(
        holds::holder_to_displace(state, None)
            .map(|it| supply::holder_cutoff(state, it, Claim::All)),
    );
    let first = |&lane: &Lane| {
        let meets = |needs: &WakeCondition, _: &Left| seeks_hold(needs);
        // Among equal ranks, an older one may stand behind a younger.
        let mut ties = 0;
        search::find(shares, lane, (Left::ALL, &meets), &mut cutoffs, &mut |key, _| {
            ties += 1;
            holds::wants_hold(state, key)
                && (order::compare(state, key, next).is_lt() || ties >= OVERTAKEN)
        })
    };
    lanes.iter().filter_map(first).collect()
}

fn prospect(state: &State, index: &Index, key: RequestKey) -> Prospect {
    let request = &state.requests[key];
    let serving = view::slots_at_once(state, key);
    let mut since = wake::tried_until(index, request);
    if since >= index.free_agents.newest() || serving == 0 {
        return Prospect::NoRoom;
    }
    let (view, least) = (view::of(state, key), view::least_offer(state, key));
    if state.now < request.denied_until {
        return Prospect::Barred(WaitReason::Denied, None);
    }
    if !classic::idle_may_take(state, &view, &least) {
        return Prospect::Barred(WaitReason::Barred(Size::ZERO), None);
    }
    if let Some(bar) = waiters::quota_bar(state, &view, &least) {
        if let Some(limit) = bar.scope {
            return Prospect::Barred(WaitReason::Parked(limit), None);
        }
        let kind = SIZED.iter().position(|&kind| kind == bar.kind);
        // One that reclaims gives way to no waiter.
        let size = if request.held.is_empty() { unclaimed_for(&least) } else { Size::ZERO };
        return Prospect::Barred(WaitReason::Barred(size), bar.waiter.zip(kind));
    }
    if request.shape.gang.is_some() {
        since = 0;
    }
    if since < index.scanned_up_to && wake::is_known_not_to_fit(state, index, key) {
        since = index.scanned_up_to;
    }
    if candidates::has_slots(state, index, &view, since, serving) {
        return Prospect::Servable(since);
    }
    if since < index.scanned_up_to {
        wake::measure_max_free(state, index);
    }
    Prospect::NoRoom
}
