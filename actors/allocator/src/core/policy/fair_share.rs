//! Weighted hierarchical dominant resource fairness, over past use and what is held now: the rank of a
//! role or a party among its siblings.

use std::cmp::Reverse;

use bus_schema::{Kind, Milli, Resources};

use crate::core::state::keys::NodeKey;
use crate::core::state::shares::{Class, Lane, Node, Rank, ShareOwner, Shares, share_of};

/// A holder binds those that are ahead of it by less than this part of what it holds.
const LEEWAY_PART: u64 = 8;

/// The part of the cluster that is due to a request's party, among those that contend.
pub fn part(shares: &Shares, request: NodeKey) -> f64 {
    part_of_node(shares, shares.nodes[request].parent)
}

pub fn part_of_node(shares: &Shares, node: NodeKey) -> f64 {
    let part_of_parent = |key: NodeKey| {
        let node = &shares.nodes[key];
        let contending = shares.nodes[node.parent].contending_weight
            + if node.contends { 0 } else { node.weight.0 };
        node.weight.0 as f64 / contending as f64
    };
    shares.lineage(node).map(part_of_parent).product()
}

/// That part, and what the party holds. `None` while nobody else contends.
pub fn entitlement(shares: &Shares, request: NodeKey) -> Option<(Resources, &Resources)> {
    let part = part(shares, request);
    let entitled = shares.total.map(|_, total| (total as f64 * part).round() as u64);
    (part < 1.0).then_some((entitled, &shares.nodes[shares.nodes[request].parent].usage.all))
}

/// The largest part of any resource of the cluster that these are, out of `FULL_SHARE`.
pub fn size(shares: &Shares, resources: &Resources) -> u64 {
    let shared = resources.iter().filter(|&(kind, _)| kind != Kind::Ports);
    let parts = shared.map(|(kind, amount)| share_of(amount, shares.total.get(kind), Milli::ONE));
    parts.max().unwrap_or(0)
}

/// A node's share is the largest part that it has of any resource, over its weight. It has what it holds,
/// and as much again as would make up its past use in one typical run time.
///
/// A role with sub-roles is weighed by the lane's resource alone, so that a child that fills the CPUs does
/// not cost its sibling GPUs.
pub fn rank(shares: &Shares, node: &Node, lane: Lane) -> Rank {
    let used = &node.usage.all;
    let horizon = (shares.past.horizon.as_millis() / 1000).max(1);
    let part = |kind| {
        let part_of = |amount| match amount {
            0 => 0,
            amount => share_of(amount, shares.total.get(kind), node.weight),
        };
        let held = part_of(used.get(kind));
        (held.saturating_add(part_of(node.past.get(kind)) / horizon), held / LEEWAY_PART)
    };
    let (share, leeway) = match lane.dominant {
        // They go by age alone, so that none is put off again.
        _ if lane.class == Class::Overdue => (0, 0),
        _ if matches!(node.owner, ShareOwner::Request(_)) => (node.score, 0),
        Some(dominant) if node.sub_roles > 0 => part(Kind::BUILT_IN[usize::from(dominant)]),
        _ => {
            let gpus = if lane.gpus { part(Kind::Gpus) } else { (0, 0) };
            let built_in = gpus.max(part(Kind::Cpus)).max(part(Kind::Mem)).max(part(Kind::Disk));
            used.custom.keys().map(|name| part(Kind::Custom(name))).fold(built_in, Ord::max)
        }
    };
    let within = !node.guarantee.is_empty() && {
        let mut promised = node.promised(lane).filter(|it| it.0 != Kind::Ports).peekable();
        promised.peek().is_some() && promised.all(|(kind, amount)| used.get(kind) < amount)
    };
    let class = match lane.class {
        Class::Overdue | Class::Ordinary if within => Class::Guaranteed,
        Class::Preemptible if within => Class::GuaranteedPreemptible,
        class => class,
    };
    Rank { class, priority: Reverse(node.priority), share, leeway }
}
