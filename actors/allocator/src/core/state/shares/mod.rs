//! The fair queue: a tree that keeps usage, and the waiting requests sorted by rank.
//!
//! It runs from the root through roles, then a role's own parties as one child beside its sub-roles,
//! then each party, then its requests. Requests queue in lanes by their class and their dominant
//! resource. What a node's rank is, the tree is told: see [`Rules`].

mod node;
mod past;
mod queue;

use std::cell::OnceCell;
use std::cmp::Reverse;
use std::collections::BTreeMap;

use bus_schema::internal::{Party, RoleTable, Time, Usage};
use bus_schema::{Milli, Resources};
use slab::Slab;

pub use self::node::{
    Class, FULL_SHARE, InLane, Lane, Node, Place, Rank, Seniorities, ShareOwner, share_of,
};
pub use self::past::Past;
use crate::core::state::amounts::WakeCondition;
use crate::core::state::keys::{NodeKey, RequestKey};
use crate::core::state::usage::apply;

pub const ROOT: NodeKey = 0;

/// What the tree is sorted by, and what it keeps for searches. Other layers decide both.
#[derive(Clone, Copy)]
pub struct Rules {
    /// A node's rank among its siblings.
    pub rank: fn(&Shares, &Node, Lane) -> Rank,
    /// A node's own wake condition, from the least of its children's.
    pub summarize: fn(&Node, Lane, &WakeCondition) -> WakeCondition,
}

pub struct Shares {
    pub rules: Rules,
    pub nodes: Slab<Node>,
    pub keys: BTreeMap<ShareOwner, NodeKey>,
    pub roles: RoleTable,
    pub total: Resources,
    pub past: Past,
    /// Nodes whose usage or sub-roles have changed since they and their ancestors were ranked.
    pub changed: Vec<NodeKey>,
}

impl Shares {
    pub fn new(rules: Rules) -> Self {
        let mut shares = Self {
            rules,
            nodes: Slab::new(),
            keys: BTreeMap::new(),
            roles: RoleTable::default(),
            total: Resources::default(),
            past: Past::default(),
            changed: Vec::new(),
        };
        shares.nodes.insert(shares.blank(ShareOwner::Root, ROOT));
        shares
    }

    pub fn total(&self) -> &Resources {
        &self.total
    }

    fn blank(&self, owner: ShareOwner, parent: NodeKey) -> Node {
        let (weight, guarantee) = self.settings(&owner);
        Node {
            past: self.past.of(&owner),
            priority: if let ShareOwner::Party(_, outranks) = owner { outranks } else { 0 },
            score: 0,
            owner,
            parent,
            depth: self.nodes.get(parent).map_or(0, |parent| parent.depth + 1),
            children: 0,
            sub_roles: 0,
            weight,
            guarantee,
            usage: Usage::default(),
            lanes: Vec::new(),
            seniorities: OnceCell::new(),
            contending_weight: 0,
            contends: false,
        }
    }

    fn settings(&self, owner: &ShareOwner) -> (Milli, Resources) {
        let settings =
            if let ShareOwner::Role(role) = owner { self.roles.roles.get(role) } else { None };
        let weight = settings.and_then(|settings| settings.weight).unwrap_or(Milli::ONE);
        let guarantee = settings.map(|settings| settings.guarantee.over(Resources::default()));
        (weight, guarantee.unwrap_or_default())
    }

    fn attach(&mut self, owner: ShareOwner, parent: NodeKey) -> NodeKey {
        self.nodes[parent].children += 1;
        if matches!(owner, ShareOwner::Role(_)) {
            self.nodes[parent].sub_roles += 1;
            self.changed.push(parent);
        }
        self.nodes.insert(self.blank(owner, parent))
    }

    /// It goes when its last child does.
    pub fn node(&mut self, owner: ShareOwner) -> NodeKey {
        if let Some(&key) = self.keys.get(&owner) {
            return key;
        }
        let parent = match &owner {
            ShareOwner::Party(Party(role, ..), _) => self.node(ShareOwner::Members(role.clone())),
            ShareOwner::Members(role) => self.node(ShareOwner::Role(role.clone())),
            ShareOwner::Role(role) => {
                role.parent().map_or(ROOT, |parent| self.node(ShareOwner::Role(parent)))
            }
            ShareOwner::Root | ShareOwner::Request(_) => return ROOT,
        };
        let key = self.attach(owner.clone(), parent);
        self.keys.insert(owner, key);
        key
    }

    /// Removes a node that has no children, and its ancestors likewise.
    fn prune(&mut self, mut key: NodeKey) {
        while key != ROOT && self.nodes[key].children == 0 {
            if !matches!(self.nodes[key].owner, ShareOwner::Request(_)) {
                self.rerank_changed();
            }
            let node = self.nodes.remove(key);
            self.keys.remove(&node.owner);
            key = node.parent;
            self.nodes[key].children -= 1;
            if matches!(node.owner, ShareOwner::Role(_)) {
                self.nodes[key].sub_roles -= 1;
                self.changed.push(key);
            }
        }
    }

    /// From a node up to, and not including, the root.
    pub fn lineage(&self, key: NodeKey) -> impl Iterator<Item = NodeKey> {
        std::iter::successors(Some(key), |&key| Some(self.nodes[key].parent))
            .take_while(|&key| key != ROOT)
    }

    /// A party's node, which stays until [`Self::unpin`].
    pub fn pin(&mut self, party: &Party) -> NodeKey {
        let key = self.node(ShareOwner::Party(party.clone(), 0));
        self.nodes[key].children += 1;
        key
    }

    pub fn unpin(&mut self, key: NodeKey) {
        self.nodes[key].children -= 1;
        self.prune(key);
    }

    /// The queues follow at [`Self::rerank_changed`], so an offer that becomes a launch moves nothing.
    pub fn change_usage(&mut self, party: NodeKey, less: &Usage, more: &Usage) {
        let mut key = party;
        while key != ROOT {
            apply(&mut self.nodes[key].usage, less, more);
            key = self.nodes[key].parent;
        }
        if self.changed.last() != Some(&party) {
            self.changed.push(party);
        }
    }

    pub fn rerank_changed(&mut self) {
        while let Some(mut key) = self.changed.pop() {
            while key != ROOT {
                self.rerank(key);
                key = self.nodes[key].parent;
            }
        }
    }

    pub fn add_request(&mut self, party: NodeKey, request: RequestKey, priority: i32) -> NodeKey {
        let key = self.attach(ShareOwner::Request(request), party);
        self.nodes[key].priority = priority;
        key
    }

    pub fn remove_request(&mut self, key: NodeKey) {
        self.queue(key, 0, None);
        self.set_contending(key, false);
        self.prune(key);
    }

    /// Puts a request in line, or with `None` takes it out.
    pub fn queue(&mut self, key: NodeKey, score: u64, place: Option<(Lane, Time, WakeCondition)>) {
        self.nodes[key].score = score;
        place.map(|(lane, ..)| self.nodes[key].join(lane));
        for at in 0..self.nodes[key].lanes.len() {
            let own = place.filter(|&(lane, ..)| lane == self.nodes[key].lanes[at].lane);
            let entry = own.map(|(lane, since, needs)| ((self.rank(key, lane), since, key), needs));
            self.enter_upwards(key, at, entry);
        }
    }

    pub fn set_wake_condition(&mut self, request: NodeKey, needs: WakeCondition) {
        for at in 0..self.nodes[request].lanes.len() {
            let entry = self.nodes[request].lanes[at].entry.map(|(place, _)| (place, needs));
            self.enter_upwards(request, at, entry);
        }
    }

    /// As [`Self::enter`], and passes on to its ancestors what that changes. Their ranks stay.
    fn enter_upwards(
        &mut self,
        mut key: NodeKey,
        mut at: usize,
        mut entry: Option<(Place, WakeCondition)>,
    ) {
        while let Some(in_parent) = self.enter(key, at, entry)
            && self.nodes[key].parent != ROOT
        {
            key = self.nodes[key].parent;
            at = in_parent;
            let InLane { lane, entry: old, .. } = &self.nodes[key].lanes[at];
            let rank = || old.as_ref().map_or_else(|| self.rank(key, *lane), |(place, _)| place.0);
            entry = self.entry_of(key, at, rank);
        }
    }

    /// Brings a node's entries in its parent's queues up to date.
    fn rerank(&mut self, key: NodeKey) {
        for at in 0..self.nodes[key].lanes.len() {
            let entry = self.entry_of(key, at, || self.rank(key, self.nodes[key].lanes[at].lane));
            self.enter(key, at, entry);
        }
    }

    /// What stands for a node's queue in its parent's.
    fn entry_of(
        &self,
        key: NodeKey,
        at: usize,
        rank: impl FnOnce() -> Rank,
    ) -> Option<(Place, WakeCondition)> {
        let node = &self.nodes[key];
        let InLane { lane, queue, .. } = &node.lanes[at];
        let &(_, since, _) = queue.first()?;
        let least = queue.least()?;
        Some(((rank(), since, key), (self.rules.summarize)(node, *lane, least)))
    }

    /// If that is a change, it tells which of the parent's lanes has changed.
    fn enter(
        &mut self,
        key: NodeKey,
        at: usize,
        entry: Option<(Place, WakeCondition)>,
    ) -> Option<usize> {
        let node = &mut self.nodes[key];
        let parent = node.parent;
        let lane = node.lanes[at].lane;
        if node.lanes[at].entry == entry {
            return None;
        }
        let old = std::mem::replace(&mut node.lanes[at].entry, entry);
        if old.map(|(place, _)| place) != entry.map(|(place, _)| place) {
            self.nodes[parent].seniorities.take();
        }
        let at = self.nodes[parent].join(lane);
        let queue = &mut self.nodes[parent].lanes[at].queue;
        match (old, entry) {
            (Some((old, _)), Some((place, needs))) => queue.replace(&old, place, needs),
            (Some((old, _)), None) => queue.remove(&old),
            (None, Some((place, needs))) => queue.insert(place, needs, key),
            (None, None) => {}
        }
        Some(at)
    }

    /// As [`Self::rank`], from its entry if it has one that is up to date.
    pub fn known_rank(&self, key: NodeKey, lane: Lane) -> Rank {
        match self.nodes[key].lane(lane).and_then(|it| it.entry.as_ref()) {
            Some(((rank, ..), _)) if self.changed.is_empty() => {
                debug_assert_eq!(*rank, self.rank(key, lane));
                *rank
            }
            _ => self.rank(key, lane),
        }
    }

    fn rank(&self, key: NodeKey, lane: Lane) -> Rank {
        (self.rules.rank)(self, &self.nodes[key], lane)
    }

    pub fn set_past(&mut self, past: Past) {
        self.past = past;
        self.nodes[ROOT].past = self.past.of(&ShareOwner::Root);
        for &key in self.keys.values() {
            let node = &mut self.nodes[key];
            node.past = self.past.of(&node.owner);
            // Every role that has a place in line has a party beneath it that has one.
            if matches!(node.owner, ShareOwner::Party(..)) && !node.lanes.is_empty() {
                self.changed.push(key);
            }
        }
    }

    /// Ranks everything anew, after a change in the cluster's size or in the roles' settings.
    pub fn reconfigure(&mut self, total: &Resources, roles: Option<&RoleTable>) {
        self.total = total.clone();
        if let Some(roles) = roles {
            self.roles = roles.clone();
        }
        let mut keys: Vec<NodeKey> =
            self.nodes.iter().map(|(key, _)| key).filter(|&key| key != ROOT).collect();
        keys.sort_by_cached_key(|&key| Reverse(self.lineage(key).count()));
        for key in keys {
            let (weight, guarantee) = self.settings(&self.nodes[key].owner);
            let node = &mut self.nodes[key];
            let old = node.weight;
            let parent = node.parent;
            let contends = node.contends;
            node.weight = weight;
            node.guarantee = guarantee;
            if contends {
                self.nodes[parent].contending_weight =
                    self.nodes[parent].contending_weight - old.0 + weight.0;
            }
            if matches!(self.nodes[key].owner, ShareOwner::Request(_)) {
                for at in 0..self.nodes[key].lanes.len() {
                    let InLane { lane, entry, .. } = self.nodes[key].lanes[at];
                    let rank = self.rank(key, lane);
                    self.enter(
                        key,
                        at,
                        entry.map(|((_, since, _), needs)| ((rank, since, key), needs)),
                    );
                }
            } else {
                self.rerank(key);
            }
        }
    }

    pub fn set_contending(&mut self, mut key: NodeKey, mut contends: bool) {
        while key != ROOT && self.nodes[key].contends != contends {
            self.nodes[key].contends = contends;
            let weight = self.nodes[key].weight.0;
            key = self.nodes[key].parent;
            let sum = &mut self.nodes[key].contending_weight;
            *sum = if contends { *sum + weight } else { *sum - weight };
            contends = *sum > 0;
        }
    }

    /// The node itself, if it is no deeper than that.
    pub fn ancestor(&self, mut key: NodeKey, depth: u8) -> NodeKey {
        while self.nodes[key].depth > depth {
            key = self.nodes[key].parent;
        }
        key
    }

    /// Whether a sibling's request stands between two ranks of a node, or level with either.
    pub fn are_apart(&self, key: NodeKey, one: Rank, other: Rank) -> bool {
        let low = one.min(other);
        let high = one.max(other);
        let start = (low, Time(0), ROOT);
        low < high
            && self.nodes[self.nodes[key].parent].lanes.iter().any(|it| {
                let mut places = it.queue.keys_after(Some(&start));
                places.find(|place| place.2 != key).is_some_and(|place| place.0 <= high)
            })
    }

    /// Those that have a request queued, from the one whose first has the best rank.
    pub fn lanes(&self) -> Vec<Lane> {
        let lanes = self.nodes[ROOT].lanes.iter();
        let mut firsts: Vec<_> =
            lanes.filter_map(|it| Some((it.queue.first()?.0, it.lane))).collect();
        firsts.sort_unstable();
        firsts.into_iter().map(|(_, lane)| lane).collect()
    }

    /// `meets` is given the least needs of many requests together.
    pub fn any_queued(&self, meets: impl Fn(&WakeCondition) -> bool) -> bool {
        self.nodes[ROOT].lanes.iter().filter_map(|it| it.queue.least()).any(meets)
    }

    /// A queued request that `accept` takes, of those in any lane whose needs `meets` and whose rank is not behind this one's.
    pub fn find_ahead(
        &self,
        (request, lane): (NodeKey, Lane),
        meets: &impl Fn(&WakeCondition) -> bool,
        accept: &impl Fn(RequestKey) -> bool,
    ) -> Option<RequestKey> {
        debug_assert!(self.changed.is_empty());
        let among_siblings = |own: NodeKey| {
            let rank = self.known_rank(own, lane);
            self.nodes[self.nodes[own].parent].lanes.iter().find_map(
                |InLane { lane, queue, .. }| {
                    let mut look = |&(their_rank, _, key): &Place| match key {
                        _ if their_rank > rank => Some(None),
                        _ if key == own && !self.are_apart(own, their_rank, rank) => None,
                        _ => self.find_any(key, *lane, meets, &mut |key| accept(key)).map(Some),
                    };
                    queue.find_map(meets, &mut look)?
                },
            )
        };
        // From the top, since the further ahead a request is, the more it stands in front of.
        let lineage: Vec<NodeKey> = self.lineage(request).collect();
        lineage.into_iter().rev().find_map(among_siblings)
    }

    fn find_any(
        &self,
        key: NodeKey,
        lane: Lane,
        meets: &impl Fn(&WakeCondition) -> bool,
        accept: &mut impl FnMut(RequestKey) -> bool,
    ) -> Option<RequestKey> {
        if let ShareOwner::Request(request) = self.nodes[key].owner {
            return accept(request).then_some(request);
        }
        let queue = &self.nodes[key].lane(lane)?.queue;
        queue.find_map(meets, &mut |place| self.find_any(place.2, lane, meets, accept))
    }
}
