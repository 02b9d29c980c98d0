//! What idle GPUs keep from tasks without GPUs.

use bus_schema::internal::Capacity;
use bus_schema::{Kind, Milli, Resources};

use super::agent::Agent;

/// At most one part in this many of the cluster is kept.
const MOST_KEPT: u128 = 10;

/// What so many idle GPUs keep on this agent, when all idle GPUs together would keep `claimed`.
fn kept(agent: &Agent, idle_gpus: u64, claimed: &Resources, total: &Resources) -> Resources {
    agent.beside_gpus(idle_gpus).map(|kind, pro_rata| {
        let allowed = u128::from(total.get(kind)) / MOST_KEPT;
        let scaled = (u128::from(pro_rata) * allowed).checked_div(claimed.get(kind).into());
        match scaled.filter(|&scaled| scaled < pro_rata.into()).map(|scaled| scaled as u64) {
            // Keeping 1.2 CPUs would cost tasks of whole CPUs two.
            Some(scaled) if kind == Kind::Cpus && scaled > Milli::ONE.0 => {
                scaled - scaled % Milli::ONE.0
            }
            scaled => scaled.unwrap_or(pro_rata),
        }
    })
}

pub fn now(agent: &Agent, idle_gpus: u64, cluster: &Capacity) -> Resources {
    kept(agent, idle_gpus, &cluster.beside_idle_gpus, &cluster.total)
}

pub fn in_empty_cluster(agent: &Agent, cluster: &Capacity) -> Resources {
    kept(agent, agent.healthy_gpu_count(), &cluster.beside_gpus, &cluster.total)
}
