//! What idle GPUs keep from tasks without GPUs.

use bus_schema::internal::Capacity;
use bus_schema::{Kind, Milli, Resources};

use crate::core::policy::view::RequestView;
use crate::core::state::State;
use crate::core::state::agent::Agent;

/// At most one part in this many of the cluster is kept.
const MOST_KEPT: u64 = 10;

/// Whether its classic offers include headroom, marked as for GPU tasks only. One that has so far
/// launched tasks without GPUs, and takes what it gets, is spared offers that it would misread.
pub fn gets_classic_headroom(state: &State, view: &RequestView<'_>) -> bool {
    let Some(framework) = view.framework.filter(|_| view.shape.resources.is_empty()) else {
        return false;
    };
    let habits = &state.frameworks[framework].habits;
    let may_want_gpus = habits.last_task.as_ref().is_none_or(|task| task.gpus > Milli::ZERO);
    !habits.ignores_headroom && (may_want_gpus || habits.declined_since_launch)
}

/// What is kept of a pro-rata amount, when all idle GPUs together would keep `claimed`.
fn kept(kind: Kind<'_>, pro_rata: u64, claimed: &Resources, total: &Resources) -> u64 {
    let allowed = total.get(kind) / MOST_KEPT;
    let claimed = claimed.get(kind);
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

fn gpu_work_waits(state: &State) -> bool {
    state.waiting.waiting_gpu_requests > 0
        || state.peers.digests.values().any(|digest| digest.gpu_work_waits)
}

/// Whether headroom is kept from this request.
pub fn yields_to_gpus(state: &State, view: &RequestView<'_>) -> bool {
    let shape = view.shape;
    let exempt = shape.preemptible || (view.orders.needs_headroom && !gpu_work_waits(state));
    shape.resources.gpus == Milli::ZERO && !exempt && !gets_classic_headroom(state, view)
}

/// Then nothing may be kept for it, or that work could be waiting for it in turn.
pub fn waits_for_gpu_work(state: &State, view: &RequestView<'_>) -> bool {
    view.orders.needs_headroom && yields_to_gpus(state, view)
}
