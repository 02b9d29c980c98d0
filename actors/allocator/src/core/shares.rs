//! Weighted hierarchical dominant resource fairness: whose turn it is.
//!
//! The tree runs from the root through roles, then a role's own frameworks as one child beside its
//! sub-roles, then each framework, then its requests. Requests queue in lanes by their dominant
//! resource, and a role with sub-roles is weighed by that resource alone. That is what keeps a child
//! that fills the CPUs from costing its sibling GPUs.

use std::cmp::{Ordering, Reverse};
use std::collections::BTreeMap;

use bus_schema::internal::{RoleTable, Time, Usage};
use bus_schema::{FrameworkId, Kind, Milli, ResourceSpec, Resources, RoleName};
use slab::Slab;

use super::framework::RequestKey;
use super::queue::Queue;
use super::room::{MOST, Needs, SIZED, Size, Supply};
use super::usage::apply;

pub type NodeKey = usize;

const ROOT: NodeKey = 0;
/// The share of a node of weight 1 that holds all of something.
pub const FULL_SHARE: u64 = 1 << 32;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lane {
    /// Its place in [`Kind::BUILT_IN`]. `None` stands for any custom resource.
    dominant: Option<u8>,
    /// GPUs that a role holds weigh only on its requests for GPUs.
    gpus: bool,
}

impl Lane {
    pub fn of(shape: &Resources, total: &Resources) -> Self {
        let part =
            |&(kind, amount): &(Kind<'_>, u64)| share_of(amount, total.get(kind), Milli::ONE);
        let dominant = shape.iter().filter(|(kind, _)| *kind != Kind::Ports).max_by_key(part);
        let dominant = dominant.map_or(Kind::Cpus, |(kind, _)| kind);
        Self {
            dominant: (0..).zip(Kind::BUILT_IN).find(|&(_, kind)| kind == dominant).map(|it| it.0),
            gpus: shape.gpus > Milli::ZERO,
        }
    }

    fn weighs(self, kind: Kind<'_>) -> bool {
        kind != Kind::Ports && (self.gpus || kind != Kind::Gpus)
    }
}

fn share_of(amount: u64, total: u64, weight: Milli) -> u64 {
    if weight == Milli::ONE && amount < FULL_SHARE {
        return (amount * FULL_SHARE).checked_div(total).unwrap_or(0);
    }
    let scaled = u128::from(amount) * u128::from(FULL_SHARE) * u128::from(Milli::ONE.0);
    let share = scaled.checked_div(u128::from(total) * u128::from(weight.0)).unwrap_or(0);
    u64::try_from(share).unwrap_or(u64::MAX)
}

/// Lower goes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub priority: Reverse<i32>,
    past_guarantee: bool,
    pub share: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Holder {
    Root,
    Role(RoleName),
    /// The frameworks directly in a role.
    Members(RoleName),
    Framework(RoleName, FrameworkId),
    Request(RequestKey),
}

/// A request, and all that it leaves for those that are behind it.
#[derive(Clone, Copy)]
pub struct Fence {
    pub request: (NodeKey, Lane),
    pub supply: Supply,
}

/// For each kind of a [`Size`], one for a request that waits for it beside guarantees, and then one
/// for a holder.
pub type Fences = [Option<Fence>; 4];

/// Where a node stands among its siblings.
type Place = (Rank, Time, NodeKey);

/// A node's part in one lane.
struct InLane {
    lane: Lane,
    /// Its children that have a request queued.
    queue: Queue<Place>,
    /// Its own entry in its parent's queue.
    entry: Option<(Place, Needs)>,
}

struct Node {
    holder: Holder,
    parent: NodeKey,
    depth: u8,
    children: u32,
    sub_roles: u32,
    /// Only a request has any but 0.
    priority: i32,
    weight: Milli,
    guarantee: Option<Box<ResourceSpec>>,
    usage: Usage,
    /// In order.
    lanes: Vec<InLane>,
    /// The weights of its children that contend for resources, and whether it does itself.
    contending_weight: u64,
    contends: bool,
}

impl Node {
    fn lane(&self, lane: Lane) -> Option<&InLane> {
        self.lanes.iter().find(|it| it.lane == lane)
    }

    fn join(&mut self, lane: Lane) -> usize {
        self.lanes.binary_search_by_key(&lane, |it| it.lane).unwrap_or_else(|at| {
            self.lanes.reserve_exact(1);
            self.lanes.insert(at, InLane { lane, queue: Queue::default(), entry: None });
            at
        })
    }

    fn promised(&self) -> impl Iterator<Item = (Kind<'_>, u64)> {
        self.guarantee.iter().flat_map(|it| it.iter()).filter(|&(_, amount)| amount > 0)
    }

    /// For each kind of a [`Size`], whether its guarantee might give requests beneath it more than is
    /// unclaimed. Those that it covers whole also give way to no waiter, whatever the kind.
    fn exempts(&self, lane: Lane) -> [bool; 3] {
        let (mut unused, mut any_unused, mut covers) = ([false; 3], false, true);
        for (kind, amount) in self.promised().filter(|&(kind, _)| lane.gpus || kind != Kind::Gpus) {
            let is_unused = self.usage.firm.get(kind) < amount;
            SIZED
                .iter()
                .position(|&it| it == kind)
                .into_iter()
                .for_each(|at| unused[at] = is_unused);
            any_unused |= is_unused;
            // Every task has these.
            covers &= is_unused || !matches!(kind, Kind::Cpus | Kind::Mem);
        }
        if any_unused && covers { [true; 3] } else { unused }
    }
}

fn set_where(size: &mut Size, kinds: [bool; 3], amount: u32) {
    size.0.iter_mut().zip(kinds).filter(|(_, chosen)| *chosen).for_each(|(it, _)| *it = amount);
}

pub struct Shares {
    nodes: Slab<Node>,
    keys: BTreeMap<Holder, NodeKey>,
    roles: RoleTable,
    total: Resources,
    /// Nodes whose usage or sub-roles have changed since they and their ancestors were ranked.
    changed: Vec<NodeKey>,
}

impl Default for Shares {
    fn default() -> Self {
        let mut shares = Self {
            nodes: Slab::new(),
            keys: BTreeMap::new(),
            roles: RoleTable::default(),
            total: Resources::default(),
            changed: Vec::new(),
        };
        shares.nodes.insert(shares.blank(Holder::Root, ROOT));
        shares
    }
}

impl Shares {
    pub fn total(&self) -> &Resources {
        &self.total
    }

    fn blank(&self, holder: Holder, parent: NodeKey) -> Node {
        let (weight, guarantee) = self.settings(&holder);
        Node {
            holder,
            parent,
            depth: self.nodes.get(parent).map_or(0, |parent| parent.depth + 1),
            children: 0,
            sub_roles: 0,
            priority: 0,
            weight,
            guarantee,
            usage: Usage::default(),
            lanes: Vec::new(),
            contending_weight: 0,
            contends: false,
        }
    }

    fn settings(&self, holder: &Holder) -> (Milli, Option<Box<ResourceSpec>>) {
        let settings =
            if let Holder::Role(role) = holder { self.roles.roles.get(role) } else { None };
        let weight = settings.and_then(|settings| settings.weight).unwrap_or(Milli::ONE);
        let guarantee = settings.map(|settings| &settings.guarantee).filter(|it| !it.is_empty());
        (weight, guarantee.cloned().map(Box::new))
    }

    fn attach(&mut self, holder: Holder, parent: NodeKey) -> NodeKey {
        self.nodes[parent].children += 1;
        if matches!(holder, Holder::Role(_)) {
            self.nodes[parent].sub_roles += 1;
            self.changed.push(parent);
        }
        self.nodes.insert(self.blank(holder, parent))
    }

    fn node(&mut self, holder: Holder) -> NodeKey {
        if let Some(&key) = self.keys.get(&holder) {
            return key;
        }
        let parent = match &holder {
            Holder::Framework(role, _) => self.node(Holder::Members(role.clone())),
            Holder::Members(role) => self.node(Holder::Role(role.clone())),
            Holder::Role(role) => {
                role.parent().map_or(ROOT, |parent| self.node(Holder::Role(parent)))
            }
            Holder::Root | Holder::Request(_) => return ROOT,
        };
        let key = self.attach(holder.clone(), parent);
        self.keys.insert(holder, key);
        key
    }

    /// Removes a node that has no children, and its ancestors likewise.
    fn prune(&mut self, mut key: NodeKey) {
        while key != ROOT && self.nodes[key].children == 0 {
            if !matches!(self.nodes[key].holder, Holder::Request(_)) {
                self.rerank_changed();
            }
            let node = self.nodes.remove(key);
            self.keys.remove(&node.holder);
            key = node.parent;
            self.nodes[key].children -= 1;
            if matches!(node.holder, Holder::Role(_)) {
                self.nodes[key].sub_roles -= 1;
                self.changed.push(key);
            }
        }
    }

    /// From a node up to, and not including, the root.
    fn lineage(&self, key: NodeKey) -> impl Iterator<Item = NodeKey> {
        std::iter::successors(Some(key), |&key| Some(self.nodes[key].parent))
            .take_while(|&key| key != ROOT)
    }

    /// A framework's node in a role, which stays until [`Self::unpin`].
    pub fn pin(&mut self, role: &RoleName, framework: &FrameworkId) -> NodeKey {
        let key = self.node(Holder::Framework(role.clone(), framework.clone()));
        self.nodes[key].children += 1;
        key
    }

    pub fn unpin(&mut self, key: NodeKey) {
        self.nodes[key].children -= 1;
        self.prune(key);
    }

    /// The queues follow at [`Self::rerank_changed`], so an offer that becomes a launch moves nothing.
    pub fn change_usage(&mut self, framework: NodeKey, less: &Usage, more: &Usage) {
        let mut key = framework;
        while key != ROOT {
            apply(&mut self.nodes[key].usage, less, more);
            key = self.nodes[key].parent;
        }
        if self.changed.last() != Some(&framework) {
            self.changed.push(framework);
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

    pub fn add_request(
        &mut self,
        framework: NodeKey,
        request: RequestKey,
        priority: i32,
    ) -> NodeKey {
        let key = self.attach(Holder::Request(request), framework);
        self.nodes[key].priority = priority;
        key
    }

    pub fn remove_request(&mut self, key: NodeKey) {
        self.queue(key, Resources::default(), None);
        self.set_contending(key, false);
        self.prune(key);
    }

    /// Puts a request in line, or with `None` takes it out. `usage` ranks it within its framework only.
    pub fn queue(&mut self, key: NodeKey, usage: Resources, place: Option<(Lane, Time, Needs)>) {
        self.nodes[key].usage.all = usage;
        place.map(|(lane, ..)| self.nodes[key].join(lane));
        let mut changed = false;
        for at in 0..self.nodes[key].lanes.len() {
            let own = place.filter(|&(lane, ..)| lane == self.nodes[key].lanes[at].lane);
            let entry = own.map(|(lane, since, needs)| ((self.rank(key, lane), since, key), needs));
            changed |= self.enter(key, at, entry);
        }
        self.pass_up(key, changed);
    }

    pub fn set_needs(&mut self, request: NodeKey, needs: Needs) {
        for at in 0..self.nodes[request].lanes.len() {
            let entry = self.nodes[request].lanes[at].entry.map(|(place, _)| (place, needs));
            let changed = self.enter(request, at, entry);
            self.pass_up(request, changed);
        }
    }

    fn pass_up(&mut self, mut key: NodeKey, mut changed: bool) {
        while changed && self.nodes[key].parent != ROOT {
            key = self.nodes[key].parent;
            changed = self.rerank(key);
        }
    }

    /// Brings a node's entries in its parent's queues up to date, and tells whether they changed.
    fn rerank(&mut self, key: NodeKey) -> bool {
        let mut changed = false;
        for at in 0..self.nodes[key].lanes.len() {
            let node = &self.nodes[key];
            let InLane { lane, queue, .. } = &node.lanes[at];
            let entry = queue.first().zip(queue.least()).map(|(&(_, since, _), &needs)| {
                let mut needs = needs;
                if needs.unclaimed != Size::UNMEETABLE {
                    set_where(&mut needs.unclaimed, node.exempts(*lane), 0);
                }
                ((self.rank(key, *lane), since, key), needs)
            });
            changed |= self.enter(key, at, entry);
        }
        changed
    }

    fn enter(&mut self, key: NodeKey, at: usize, entry: Option<(Place, Needs)>) -> bool {
        let node = &mut self.nodes[key];
        let (parent, lane) = (node.parent, node.lanes[at].lane);
        if node.lanes[at].entry == entry {
            return false;
        }
        let old = std::mem::replace(&mut node.lanes[at].entry, entry);
        let at = self.nodes[parent].join(lane);
        let queue = &mut self.nodes[parent].lanes[at].queue;
        match (old, entry) {
            (Some((old, _)), Some((place, needs))) => queue.replace(&old, place, needs),
            (Some((old, _)), None) => queue.remove(&old),
            (None, Some((place, needs))) => queue.insert(place, needs, key),
            (None, None) => {}
        }
        true
    }

    /// As [`Self::rank`], from its entry if it has one that is up to date.
    fn known_rank(&self, key: NodeKey, lane: Lane) -> Rank {
        match self.nodes[key].lane(lane).and_then(|it| it.entry.as_ref()) {
            Some(((rank, ..), _)) if self.changed.is_empty() => {
                debug_assert_eq!(*rank, self.rank(key, lane));
                *rank
            }
            _ => self.rank(key, lane),
        }
    }

    fn rank(&self, key: NodeKey, lane: Lane) -> Rank {
        let node = &self.nodes[key];
        let weighs = |kind: Kind<'_>| match lane.dominant {
            Some(dominant) if node.sub_roles > 0 => kind == Kind::BUILT_IN[usize::from(dominant)],
            _ => lane.weighs(kind),
        };
        let parts = node.usage.all.iter().filter(|&(kind, _)| weighs(kind));
        let share =
            parts.map(|(kind, amount)| share_of(amount, self.total.get(kind), node.weight)).max();
        let mut promised = node.promised().filter(|&(kind, _)| lane.weighs(kind)).peekable();
        let within = promised.peek().is_some()
            && promised.all(|(kind, amount)| node.usage.all.get(kind) < amount);
        Rank {
            priority: Reverse(node.priority),
            past_guarantee: !within,
            share: share.unwrap_or(0),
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
            let (weight, guarantee) = self.settings(&self.nodes[key].holder);
            let node = &mut self.nodes[key];
            let (old, parent, contends) = (node.weight, node.parent, node.contends);
            (node.weight, node.guarantee) = (weight, guarantee);
            if contends {
                self.nodes[parent].contending_weight =
                    self.nodes[parent].contending_weight - old.0 + weight.0;
            }
            if matches!(self.nodes[key].holder, Holder::Request(_)) {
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

    pub fn lanes(&self) -> impl Iterator<Item = Lane> {
        self.nodes[ROOT].lanes.iter().filter(|it| it.queue.least().is_some()).map(|it| it.lane)
    }

    /// The first request of a lane, in fair order, that `accept` takes. It is not asked about those
    /// whose needs the supply does not meet, nor the supply of a fence that they are behind.
    pub fn find(
        &self,
        lane: Lane,
        supply: &Supply,
        fences: &mut Fences,
        accept: &mut impl FnMut(RequestKey, &mut Fences) -> bool,
    ) -> Option<RequestKey> {
        debug_assert!(self.changed.is_empty());
        self.find_under((ROOT, [false; 3]), lane, supply, fences, accept)
    }

    /// Beneath an unused guarantee, the supply is more than what is unclaimed.
    fn find_under(
        &self,
        (key, mut exempt): (NodeKey, [bool; 3]),
        lane: Lane,
        supply: &Supply,
        fences: &mut Fences,
        accept: &mut impl FnMut(RequestKey, &mut Fences) -> bool,
    ) -> Option<RequestKey> {
        let node = &self.nodes[key];
        if let Holder::Request(request) = node.holder {
            return accept(request, fences).then_some(request);
        }
        let queue = &node.lane(lane)?.queue;
        if node.guarantee.is_some() && queue.least()?.unclaimed != Size::UNMEETABLE {
            exempt.iter_mut().zip(node.exempts(lane)).for_each(|(exempt, here)| *exempt |= here);
        }
        let mut behind = [None; 4];
        let mut after = None;
        loop {
            let mut supply_here = *supply;
            for (fence, behind) in fences.iter().zip(&mut behind) {
                let Some(Fence { request, supply }) = fence else { continue };
                if *behind == Some(request.0) || self.is_rest_behind(*request, (key, lane), after) {
                    (supply_here, *behind) = (supply_here.least(supply), Some(request.0));
                }
            }
            set_where(&mut supply_here.unclaimed, exempt, MOST);
            let place = queue.next(after, &|needs| supply_here.meets(needs))?;
            let found = self.find_under((place.2, exempt), lane, supply, fences, accept);
            if found.is_some() {
                return found;
            }
            if node.children == 1 {
                return None;
            }
            after = Some(place);
        }
    }

    /// Whether a request is ahead, by rank alone, of all in a node's queue that come after a place.
    fn is_rest_behind(
        &self,
        request: (NodeKey, Lane),
        queue: (NodeKey, Lane),
        after: Option<&Place>,
    ) -> bool {
        let Some(own) = self.lineage(request.0).find(|&key| self.nodes[key].parent == queue.0)
        else {
            return self.compare(request, queue).is_lt();
        };
        let entry = self.nodes[own].lane(queue.1).and_then(|it| it.entry.as_ref());
        after.is_some_and(|after| {
            entry.is_none_or(|(place, _)| place <= after)
                && self.known_rank(own, request.1) < after.0
        })
    }

    /// A queued request that `accept` takes, of those in any lane whose needs `meets` and whose rank is not behind this one's.
    pub fn find_ahead(
        &self,
        (request, lane): (NodeKey, Lane),
        meets: &impl Fn(&Needs) -> bool,
        accept: &impl Fn(RequestKey) -> bool,
    ) -> Option<RequestKey> {
        debug_assert!(self.changed.is_empty());
        let among_siblings = |own: NodeKey| {
            let rank = self.known_rank(own, lane);
            self.nodes[self.nodes[own].parent].lanes.iter().find_map(
                |InLane { lane, queue, .. }| {
                    let mut look = |&(their_rank, _, key): &Place| match key {
                        _ if their_rank > rank => Some(None),
                        _ if key == own => None,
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

    /// As [`Self::find`], of the requests whose needs `meets`.
    pub fn find_meeting(
        &self,
        lane: Lane,
        meets: &impl Fn(&Needs) -> bool,
        accept: &mut impl FnMut(RequestKey) -> bool,
    ) -> Option<RequestKey> {
        self.find_any(ROOT, lane, meets, accept)
    }

    fn find_any(
        &self,
        key: NodeKey,
        lane: Lane,
        meets: &impl Fn(&Needs) -> bool,
        accept: &mut impl FnMut(RequestKey) -> bool,
    ) -> Option<RequestKey> {
        if let Holder::Request(request) = self.nodes[key].holder {
            return accept(request).then_some(request);
        }
        let queue = &self.nodes[key].lane(lane)?.queue;
        queue.find_map(meets, &mut |place| self.find_any(place.2, lane, meets, accept))
    }

    /// The two requests' ancestors that are siblings, each with its rank.
    pub fn rivals(&self, a: (NodeKey, Lane), b: (NodeKey, Lane)) -> [(&Holder, Rank); 2] {
        let (mut mine, mut theirs) = (a.0, b.0);
        while self.nodes[mine].parent != self.nodes[theirs].parent {
            let is_deeper = self.nodes[mine].depth > self.nodes[theirs].depth;
            let deeper = if is_deeper { &mut mine } else { &mut theirs };
            *deeper = self.nodes[*deeper].parent;
        }
        let rival = |key: NodeKey, lane| (&self.nodes[key].holder, self.known_rank(key, lane));
        [rival(mine, a.1), rival(theirs, b.1)]
    }

    pub fn compare(&self, a: (NodeKey, Lane), b: (NodeKey, Lane)) -> Ordering {
        let [(_, mine), (_, theirs)] = self.rivals(a, b);
        mine.cmp(&theirs)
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

    /// A request's fair part of the cluster among those that contend, and what its framework holds in
    /// that role. `None` while nobody else contends.
    pub fn entitlement(&self, request: NodeKey) -> Option<(Resources, &Resources)> {
        let framework = self.nodes[request].parent;
        let part_of_parent = |key: NodeKey| {
            let node = &self.nodes[key];
            let contending = self.nodes[node.parent].contending_weight
                + if node.contends { 0 } else { node.weight.0 };
            node.weight.0 as f64 / contending as f64
        };
        let part: f64 = self.lineage(framework).map(part_of_parent).product();
        let entitled = self.total.map(|_, total| (total as f64 * part).round() as u64);
        (part < 1.0).then_some((entitled, &self.nodes[framework].usage.all))
    }
}
