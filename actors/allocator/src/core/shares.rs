//! Weighted hierarchical dominant resource fairness: whose turn it is.
//!
//! The tree runs from the root through roles, then a role's own frameworks as one child beside its
//! sub-roles, then each framework, then its requests. Requests queue in lanes by their dominant
//! resource, and a role with sub-roles is weighed by that resource alone. That is what keeps a child
//! that fills the CPUs from costing its sibling GPUs.

use std::cmp::{Ordering, Reverse};
use std::collections::{BTreeMap, BTreeSet};

use bus_schema::internal::{RoleTable, Shape, Time};
use bus_schema::{FrameworkId, Kind, Milli, ResourceSpec, Resources, RoleName};
use slab::Slab;

use super::framework::RequestKey;

pub type NodeKey = usize;

const ROOT: NodeKey = 0;
/// The share of a node of weight 1 that holds all of something.
pub const FULL_SHARE: u64 = 1 << 32;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lane {
    /// `None` stands for any custom resource.
    dominant: Option<Kind<'static>>,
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
            dominant: Kind::BUILT_IN.into_iter().find(|&kind| kind == dominant),
            gpus: shape.gpus > Milli::ZERO,
        }
    }

    fn weighs(self, kind: Kind<'_>) -> bool {
        kind != Kind::Ports && (self.gpus || kind != Kind::Gpus)
    }
}

fn share_of(amount: u64, total: u64, weight: Milli) -> u64 {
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

struct Node {
    holder: Holder,
    parent: NodeKey,
    children: u32,
    sub_roles: u32,
    /// Only a request has any but 0.
    priority: i32,
    weight: Milli,
    guarantee: ResourceSpec,
    usage: Resources,
    /// Its children that have a request queued, by lane.
    queues: BTreeMap<Lane, BTreeSet<(Rank, Time, NodeKey)>>,
    /// Its own entries in its parent's queues.
    entries: BTreeMap<Lane, (Rank, Time)>,
    /// The weights of its children that contend for resources, and whether it does itself.
    contending_weight: u64,
    contends: bool,
}

pub struct Shares {
    nodes: Slab<Node>,
    keys: BTreeMap<Holder, NodeKey>,
    roles: RoleTable,
    total: Resources,
}

impl Default for Shares {
    fn default() -> Self {
        let mut shares = Self {
            nodes: Slab::new(),
            keys: BTreeMap::new(),
            roles: RoleTable::default(),
            total: Resources::default(),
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
            children: 0,
            sub_roles: 0,
            priority: 0,
            weight,
            guarantee,
            usage: Resources::default(),
            queues: BTreeMap::new(),
            entries: BTreeMap::new(),
            contending_weight: 0,
            contends: false,
        }
    }

    fn settings(&self, holder: &Holder) -> (Milli, ResourceSpec) {
        let settings =
            if let Holder::Role(role) = holder { self.roles.roles.get(role) } else { None };
        let weight = settings.and_then(|settings| settings.weight).unwrap_or(Milli::ONE);
        (weight, settings.map(|settings| settings.guarantee.clone()).unwrap_or_default())
    }

    fn attach(&mut self, holder: Holder, parent: NodeKey) -> NodeKey {
        self.nodes[parent].children += 1;
        self.nodes[parent].sub_roles += u32::from(matches!(holder, Holder::Role(_)));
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

    /// Removes a node that holds nothing and has no children, and its ancestors likewise.
    fn prune(&mut self, mut key: NodeKey) {
        while key != ROOT && self.nodes[key].children == 0 && self.nodes[key].usage.is_empty() {
            let node = self.nodes.remove(key);
            self.keys.remove(&node.holder);
            key = node.parent;
            self.nodes[key].children -= 1;
            self.nodes[key].sub_roles -= u32::from(matches!(node.holder, Holder::Role(_)));
        }
    }

    /// From a node up to, and not including, the root.
    fn lineage(&self, key: NodeKey) -> impl Iterator<Item = NodeKey> {
        std::iter::successors(Some(key), |&key| Some(self.nodes[key].parent))
            .take_while(|&key| key != ROOT)
    }

    pub fn change_usage(
        &mut self,
        role: &RoleName,
        framework: &FrameworkId,
        less: &Resources,
        more: &Resources,
    ) {
        let leaf = self.node(Holder::Framework(role.clone(), framework.clone()));
        let mut key = leaf;
        while key != ROOT {
            self.nodes[key].usage += more;
            self.nodes[key].usage -= less;
            self.rerank(key);
            key = self.nodes[key].parent;
        }
        self.prune(leaf);
    }

    pub fn add_request(
        &mut self,
        shape: &Shape,
        framework: &FrameworkId,
        request: RequestKey,
    ) -> NodeKey {
        let parent = self.node(Holder::Framework(shape.role.clone(), framework.clone()));
        let key = self.attach(Holder::Request(request), parent);
        self.nodes[key].priority = shape.priority;
        key
    }

    pub fn remove_request(&mut self, key: NodeKey) {
        self.queue(key, Resources::default(), None);
        self.set_contending(key, false);
        self.prune(key);
    }

    /// Puts a request in line, or with `None` takes it out. `usage` ranks it within its framework only.
    pub fn queue(&mut self, key: NodeKey, usage: Resources, place: Option<(Lane, Time)>) {
        self.nodes[key].usage = usage;
        let entries =
            place.into_iter().map(|(lane, since)| (lane, (self.rank(key, lane), since))).collect();
        let mut changed = self.enter(key, entries);
        let mut key = self.nodes[key].parent;
        while changed && key != ROOT {
            changed = self.rerank(key);
            key = self.nodes[key].parent;
        }
    }

    /// Brings a node's entries in its parent's queues up to date, and tells whether they changed.
    fn rerank(&mut self, key: NodeKey) -> bool {
        let head = |(&lane, queue): (&Lane, &BTreeSet<(Rank, Time, NodeKey)>)| {
            queue.first().map(|&(_, since, _)| (lane, (self.rank(key, lane), since)))
        };
        self.enter(key, self.nodes[key].queues.iter().filter_map(head).collect())
    }

    fn enter(&mut self, key: NodeKey, entries: BTreeMap<Lane, (Rank, Time)>) -> bool {
        if self.nodes[key].entries == entries {
            return false;
        }
        let (parent, old) = (self.nodes[key].parent, std::mem::take(&mut self.nodes[key].entries));
        let queues = &mut self.nodes[parent].queues;
        for (lane, (rank, since)) in old {
            queues.entry(lane).or_default().remove(&(rank, since, key));
        }
        for (&lane, &(rank, since)) in &entries {
            queues.entry(lane).or_default().insert((rank, since, key));
        }
        self.nodes[key].entries = entries;
        true
    }

    fn rank(&self, key: NodeKey, lane: Lane) -> Rank {
        let node = &self.nodes[key];
        let weighs = |kind: Kind<'_>| match lane.dominant {
            Some(dominant) if node.sub_roles > 0 => kind == dominant,
            _ => lane.weighs(kind),
        };
        let parts = node.usage.iter().filter(|&(kind, _)| weighs(kind));
        let share =
            parts.map(|(kind, amount)| share_of(amount, self.total.get(kind), node.weight)).max();
        let mut promised = node
            .guarantee
            .iter()
            .filter(|&(kind, amount)| amount > 0 && lane.weighs(kind))
            .peekable();
        let within = promised.peek().is_some()
            && promised.all(|(kind, amount)| node.usage.get(kind) < amount);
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
                let entries = self.nodes[key].entries.iter();
                self.enter(
                    key,
                    entries
                        .map(|(&lane, &(_, since))| (lane, (self.rank(key, lane), since)))
                        .collect(),
                );
            } else {
                self.rerank(key);
            }
        }
    }

    pub fn lanes(&self) -> impl Iterator<Item = Lane> {
        self.nodes[ROOT].queues.iter().filter(|(_, queue)| !queue.is_empty()).map(|(&lane, _)| lane)
    }

    /// The first request of a lane, in fair order, that `accept` takes.
    pub fn find(
        &self,
        lane: Lane,
        accept: &mut impl FnMut(RequestKey) -> bool,
    ) -> Option<RequestKey> {
        self.find_under(ROOT, lane, accept)
    }

    fn find_under(
        &self,
        key: NodeKey,
        lane: Lane,
        accept: &mut impl FnMut(RequestKey) -> bool,
    ) -> Option<RequestKey> {
        if let Holder::Request(request) = self.nodes[key].holder {
            return accept(request).then_some(request);
        }
        self.nodes[key]
            .queues
            .get(&lane)?
            .iter()
            .find_map(|&(_, _, child)| self.find_under(child, lane, accept))
    }

    /// The two requests' ancestors that are siblings, each with its rank.
    pub fn rivals(&self, a: (NodeKey, Lane), b: (NodeKey, Lane)) -> Option<[(&Holder, Rank); 2]> {
        let sibling_of = |mine: NodeKey| {
            let theirs = self
                .lineage(b.0)
                .find(|&theirs| self.nodes[theirs].parent == self.nodes[mine].parent)?;
            Some([(mine, a.1), (theirs, b.1)])
        };
        let pair = self.lineage(a.0).find_map(sibling_of)?;
        Some(pair.map(|(key, lane)| (&self.nodes[key].holder, self.rank(key, lane))))
    }

    pub fn compare(&self, a: (NodeKey, Lane), b: (NodeKey, Lane)) -> Ordering {
        self.rivals(a, b).map_or(Ordering::Equal, |[(_, mine), (_, theirs)]| mine.cmp(&theirs))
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
        (part < 1.0).then_some((entitled, &self.nodes[framework].usage))
    }
}
