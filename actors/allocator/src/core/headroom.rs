//! What idle GPUs keep from tasks without GPUs.

use bus_schema::internal::Capacity;
use bus_schema::{Kind, Milli, Resources};

use super::agent::Agent;

/// At most one part in this many of the cluster is kept.
const MOST_KEPT: u64 = 10;

/// What is kept of a pro-rata amount, when all idle GPUs together would keep `claimed`.
fn kept(kind: Kind<'_>, pro_rata: u64, claimed: &Resources, total: &Resources) -> u64 {
    let (allowed, claimed) = (total.get(kind) / MOST_KEPT, claimed.get(kind));
    if claimed <= allowed {
        return pro_rata;
    }
    match (u128::from(pro_rata) * u128::from(allowed) / u128::from(claimed)) as u64 {
        // Keeping 1.2 CPUs would cost tasks of whole CPUs two.
        scaled if kind == Kind::Cpus && scaled > Milli::ONE.0 => scaled - scaled % Milli::ONE.0,
        scaled => scaled,
    }
}

pub fn of_kind(kind: Kind<'_>, pro_rata: u64, cluster: &Capacity) -> u64 {
    kept(kind, pro_rata, &cluster.beside_idle_gpus, &cluster.total)
}

/// What so many idle GPUs keep on this agent.
pub fn now(agent: &Agent, idle_gpus: u64, cluster: &Capacity) -> Resources {
    agent.beside_gpus(idle_gpus).map(|kind, pro_rata| of_kind(kind, pro_rata, cluster))
}

pub fn in_empty_cluster(agent: &Agent, cluster: &Capacity) -> Resources {
    let beside = agent.beside_gpus(agent.healthy_gpu_count());
    beside.map(|kind, pro_rata| kept(kind, pro_rata, &cluster.beside_gpus, &cluster.total))
}
