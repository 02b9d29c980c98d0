//! Follows the size of the whole cluster.

use bus_schema::Kind;
use bus_schema::internal::Capacity;

use crate::core::index::Index;
use crate::core::scheduler::requests;
use crate::core::state::State;

/// Between ticks, shares are ranked anew only if the cluster has changed by one part in this many.
const NOTICEABLE: u64 = 100;

pub fn add(sum: &mut Capacity, part: &Capacity) {
    sum.total += &part.total;
    sum.beside_gpus += &part.beside_gpus;
    sum.beside_idle_gpus += &part.beside_idle_gpus;
    sum.agents_without_gpus = sum.agents_without_gpus.saturating_add(part.agents_without_gpus);
}

/// Sums the shards' capacities, on which shares, guarantees and headroom depend.
pub fn refresh(state: &mut State, index: &mut Index, exact: bool) {
    if !std::mem::take(&mut state.fleet.resized) && !exact {
        return;
    }
    let mut cluster = state.fleet.capacity.clone();
    add(&mut cluster, &state.peers.capacity);
    let accounts = &mut state.accounts;
    if cluster.total != accounts.cluster.total {
        accounts.quotas.total = cluster.total.clone();
        accounts.unused_quotas.total = cluster.total.clone();
    }
    accounts.cluster = cluster;

    let total = &accounts.cluster.total;
    let ranked = accounts.shares.total();
    let far =
        |kind: Kind<'_>| total.get(kind).abs_diff(ranked.get(kind)) > ranked.get(kind) / NOTICEABLE;
    if total != ranked && (exact || Kind::BUILT_IN.into_iter().any(far)) {
        accounts.shares.reconfigure(total, None);
        requests::wake_all_requests(state, index);
    }
}
