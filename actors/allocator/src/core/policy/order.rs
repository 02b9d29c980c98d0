//! The one order of waiting requests, by which each knows whom to wait for.
//!
//! Requests go by their class, then by the shares of their roles and their users, level by level, and
//! among one party's by priority and then [`score`]. Ties go by age. docs/allocation.md has examples.
//!
//! Comparing the ranks of two requests only where their branches part would not be transitive.
//!
//! - A role has a rank for each lane. Another role's request can lie between two of its requests that
//!   the role itself puts the other way round. Fair share wins then: see [`band`].
//! - Equal shares go by age, but a party's own requests do not. A request is therefore no
//!   older than those that it must let go first: see [`seniority`].
//!
//! So each request has a key, its bands from the top down and then its seniority, and keys are compared.

use std::cmp::Ordering;

use bus_schema::internal::Time;

use crate::core::policy::view::RequestView;
use crate::core::policy::{fair_share, forecasts};
use crate::core::state::State;
use crate::core::state::keys::{NodeKey, RequestKey};
use crate::core::state::request::Request;
use crate::core::state::shares::{Lane, Place, Rank, Seniorities, ShareOwner, Shares};

/// It is total, so waits cannot form a ring, and it rests only on what all shards know, so they agree on it.
pub fn compare(state: &State, a: RequestKey, b: RequestKey) -> Ordering {
    let a = &state.requests[a];
    let b = &state.requests[b];
    let by_share = by_share(&state.accounts.shares, (a.node, a.lane), (b.node, b.lane));
    by_share.then_with(|| (a.since, &a.topic).cmp(&(b.since, &b.topic)))
}

/// Among one party's requests, the lowest goes first: what it is expected to use, with what it runs
/// already, over the square of its wait. So small and short work goes first, but ever less so.
///
/// It is a logarithm. The wait goes in coarse steps, so that few requests move at a time.
pub fn score(state: &State, request: &Request) -> u64 {
    const STEPS_OF_WAIT: f64 = 4.0;
    const SCALE: f64 = 1024.0;
    const ZERO_POINT: f64 = 128.0;
    let size = fair_share::size(&state.accounts.shares, &request.size()).max(1) as f64;
    let run = forecasts::mean_run(request).as_millis() as f64;
    let area = size * run * (f64::from(request.running) + 1.0);
    let waited = state.waiting.scored_at.since(request.since).as_millis() / 1000 + 1;
    let waited = ((waited as f64).log2() * STEPS_OF_WAIT).floor() / STEPS_OF_WAIT;
    ((ZERO_POINT + area.log2() - 2.0 * waited) * SCALE) as u64
}

/// One that is only being asked about would join the back of the line.
pub fn goes_before(state: &State, key: RequestKey, view: &RequestView<'_>) -> bool {
    view.request.is_none_or(|other| compare(state, key, other).is_lt())
}

/// A node's rank in a lane, lowered to that of another of its lanes if no sibling stands in between.
/// That changes nothing between siblings, and leaves the order of those lanes to the nodes beneath.
fn band(shares: &Shares, key: NodeKey, lane: Lane) -> Rank {
    let rank = shares.known_rank(key, lane);
    let others = shares.nodes[key].lanes.iter().filter_map(|it| Some(it.entry?.0.0));
    others.filter(|&it| it < rank && !shares.are_apart(key, it, rank)).min().unwrap_or(rank)
}

/// The two requests' ancestors where their ways part, each with its rank. They are siblings, or one
/// node whose ranks for the two are apart.
pub fn rivals(shares: &Shares, a: (NodeKey, Lane), b: (NodeKey, Lane)) -> [(&ShareOwner, Rank); 2] {
    let ranked = |depth| {
        let keys = [a, b].map(|(request, lane)| (shares.ancestor(request, depth), lane));
        keys.map(|(key, lane)| (key, shares.known_rank(key, lane)))
    };
    let is_parting = |&depth: &u8| {
        let key = shares.ancestor(a.0, depth);
        key != shares.ancestor(b.0, depth)
            || (a.1 != b.1
                && shares.are_apart(key, shares.known_rank(key, a.1), shares.known_rank(key, b.1)))
    };
    let deepest = shares.nodes[a.0].depth;
    let parting = (1..deepest).find(is_parting).unwrap_or(deepest);
    ranked(parting).map(|(key, rank)| (&shares.nodes[key].owner, rank))
}

/// Towards other parties: the latest that it began to wait, or any of its party's that goes before it.
fn seniority(shares: &Shares, (request, lane): (NodeKey, Lane)) -> Time {
    let node = &shares.nodes[request];
    let own = node.lane(lane).and_then(|it| it.entry).map_or(Time(0), |(place, _)| place.1);
    let (party, rank) = (&shares.nodes[node.parent], shares.known_rank(request, lane));
    let queues = || party.lanes.iter().map(|it| &it.queue);
    if !queues().filter_map(|queue| queue.first()).any(|place| place.0 < rank) {
        return own;
    }
    let all = party
        .seniorities
        .get_or_init(|| seniorities(queues().flat_map(|queue| queue.keys_after(None))));
    let ahead = &all[..all.partition_point(|&(other, _)| other < rank)];
    ahead.last().map_or(own, |&(_, last)| own.max(last))
}

/// It is transitive among the requests that are queued.
pub fn by_share(shares: &Shares, a: (NodeKey, Lane), b: (NodeKey, Lane)) -> Ordering {
    // Where these ranks differ, the keys differ in the same way, so they are seldom needed.
    let [(_, mine), (_, theirs)] = rivals(shares, a, b);
    if mine != theirs || shares.nodes[a.0].parent == shares.nodes[b.0].parent {
        return mine.cmp(&theirs);
    }
    // The shorter of two branches is compared by its last node from there on.
    let depths = 1..shares.nodes[a.0].depth.max(shares.nodes[b.0].depth);
    let bands = |(request, lane): (NodeKey, Lane)| {
        let party = shares.nodes[request].parent;
        depths.clone().map(move |depth| band(shares, shares.ancestor(party, depth), lane))
    };
    let name = |(request, _): (NodeKey, Lane)| &shares.nodes[shares.nodes[request].parent].owner;
    (bands(a).cmp(bands(b)))
        .then_with(|| seniority(shares, a).cmp(&seniority(shares, b)))
        .then_with(|| name(a).cmp(name(b)))
}

fn seniorities<'a>(places: impl Iterator<Item = &'a Place>) -> Seniorities {
    let mut all: Seniorities = places.map(|&(rank, since, _)| (rank, since)).collect();
    all.sort_unstable();
    for at in 1..all.len() {
        all[at].1 = all[at].1.max(all[at - 1].1);
    }
    all
}
