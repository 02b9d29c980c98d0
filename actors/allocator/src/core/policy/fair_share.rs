//! Weighted hierarchical dominant resource fairness: the rank of a role or a framework among its siblings.

use std::cmp::Reverse;

use bus_schema::{Kind, Resources};

use crate::core::state::keys::NodeKey;
use crate::core::state::shares::{Lane, Node, Rank, Shares, share_of};

/// A request's fair part of the cluster among those that contend, and what its framework holds in
/// that role. `None` while nobody else contends.
pub fn entitlement(shares: &Shares, request: NodeKey) -> Option<(Resources, &Resources)> {
    let framework = shares.nodes[request].parent;
    let part_of_parent = |key: NodeKey| {
        let node = &shares.nodes[key];
        let contending = shares.nodes[node.parent].contending_weight
            + if node.contends { 0 } else { node.weight.0 };
        node.weight.0 as f64 / contending as f64
    };
    let part: f64 = shares.lineage(framework).map(part_of_parent).product();
    let entitled = shares.total.map(|_, total| (total as f64 * part).round() as u64);
    (part < 1.0).then_some((entitled, &shares.nodes[framework].usage.all))
}

/// A node's share is the largest part that it holds of any resource, over its weight. A role with sub-roles
/// is weighed by the lane's resource alone, so that a child that fills the CPUs does not cost its sibling GPUs.
pub fn rank(node: &Node, lane: Lane, total: &Resources) -> Rank {
    let used = &node.usage.all;
    let part = |kind| match used.get(kind) {
        0 => 0,
        amount => share_of(amount, total.get(kind), node.weight),
    };
    let share = match lane.dominant {
        Some(dominant) if node.sub_roles > 0 => part(Kind::BUILT_IN[usize::from(dominant)]),
        _ => {
            let gpus = if lane.gpus { part(Kind::Gpus) } else { 0 };
            let built_in = gpus.max(part(Kind::Cpus)).max(part(Kind::Mem)).max(part(Kind::Disk));
            used.custom.keys().map(|name| part(Kind::Custom(name))).fold(built_in, u64::max)
        }
    };
    let within = !node.guarantee.is_empty() && {
        let mut promised = node.promised(lane).filter(|it| it.0 != Kind::Ports).peekable();
        promised.peek().is_some() && promised.all(|(kind, amount)| used.get(kind) < amount)
    };
    Rank { priority: Reverse(node.priority), past_guarantee: !within, share }
}
