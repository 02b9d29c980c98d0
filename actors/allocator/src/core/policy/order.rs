//! The one order of waiting requests, by which each knows whom to wait for.
//!
//! It follows the ranks of [`super::fair_share`]. Comparing two requests only where their branches part
//! would not be transitive, for two reasons.
//!
//! - A role has a rank for each lane. Another role's request can lie between two of its requests that
//!   the role itself puts the other way round. Fair share wins then: see [`band`].
//! - Equal shares go by age, but a framework's own requests go by priority. A request is therefore no
//!   older than those that it must let go first: see [`seniority`].
//!
//! So each request has a key, its bands from the top down and then its seniority, and keys are compared.

use std::cmp::{Ordering, Reverse};

use bus_schema::internal::Time;

use crate::core::policy::view::RequestView;
use crate::core::state::State;
use crate::core::state::keys::{NodeKey, RequestKey};
use crate::core::state::shares::{Lane, Place, Rank, Seniorities, Seniority, ShareOwner, Shares};

/// It is total, so waits cannot form a ring, and it rests only on what all shards know, so they agree on it.
pub fn compare(state: &State, a: RequestKey, b: RequestKey) -> Ordering {
    let a = &state.requests[a];
    let b = &state.requests[b];
    let by_share = by_share(&state.accounts.shares, (a.node, a.lane), (b.node, b.lane));
    by_share.then_with(|| (a.since, &a.topic).cmp(&(b.since, &b.topic)))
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

/// Towards other frameworks and roles: the last of its own, and those of its framework's requests
/// that have a higher priority.
fn seniority(shares: &Shares, (request, lane): (NodeKey, Lane)) -> Seniority {
    let node = &shares.nodes[request];
    let since = node.lane(lane).and_then(|it| it.entry).map_or(Time(0), |(place, _)| place.1);
    let own = (shares.known_rank(request, lane).share, since);
    let framework = &shares.nodes[node.parent];
    let priority = Reverse(node.priority);
    let queues = || framework.lanes.iter().map(|it| &it.queue);
    if !queues().filter_map(|queue| queue.first()).any(|place| place.0.priority < priority) {
        return own;
    }
    let all = framework
        .seniorities
        .get_or_init(|| seniorities(queues().flat_map(|queue| queue.keys_after(None))));
    let higher = &all[..all.partition_point(|&(other, _)| other < priority)];
    higher.last().map_or(own, |&(_, last)| own.max(last))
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
        let framework = shares.nodes[request].parent;
        depths.clone().map(move |depth| band(shares, shares.ancestor(framework, depth), lane))
    };
    let name = |(request, _): (NodeKey, Lane)| &shares.nodes[shares.nodes[request].parent].owner;
    (bands(a).cmp(bands(b)))
        .then_with(|| seniority(shares, a).cmp(&seniority(shares, b)))
        .then_with(|| name(a).cmp(name(b)))
}

fn seniorities<'a>(places: impl Iterator<Item = &'a Place>) -> Seniorities {
    let mut all: Seniorities =
        places.map(|&(rank, since, _)| (rank.priority, (rank.share, since))).collect();
    all.sort_unstable();
    for at in 1..all.len() {
        all[at].1 = all[at].1.max(all[at - 1].1);
    }
    all
}
