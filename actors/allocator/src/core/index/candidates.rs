//! Which agents are worth asking the policies about, for a slot or for a hold.

use bus_schema::Milli;

use crate::core::index::free_agents::Machines;
use crate::core::index::summary::{AgentSummary, SummaryFilter};
use crate::core::index::{Index, summary};
use crate::core::policy::holds::SOON;
use crate::core::policy::view::RequestView;
use crate::core::policy::{fit, packing};
use crate::core::state::State;
use crate::core::state::amounts::size_of;
use crate::core::state::keys::AgentKey;

/// Scoring this many agents that fit packs as well as scoring them all.
pub const SAMPLE: usize = 32;
/// A shard with up to so many agents compares them all for a hold.
const ALL_COMPARED: usize = 64;
const SUMMARIES_READ: usize = 32;
/// Searches beyond the shortlists may go on to so many agents in a tick. A request whose search was
/// in vain rests, so that those behind it get their turns.
pub const HOLD_SCANS_A_TICK: u64 = 100_000;

/// The agents worth trying for a request that fitted nowhere at the stamp `since`, with
/// machines without GPUs first.
pub fn for_slot<'a>(
    state: &'a State,
    index: &'a Index,
    view: &RequestView<'_>,
    since: u64,
    seed: u64,
) -> impl Iterator<Item = &'a AgentSummary> {
    let shape = &view.shape.resources;
    let free_agents = &index.free_agents;
    let plain = shape.gpus == Milli::ZERO;
    let gpu = !packing::avoids_gpu_machines(state, view);
    let mut recent: Vec<&AgentSummary> = Vec::new();
    let mut search = since == 0 && free_agents.len() > SAMPLE;
    if !search {
        recent.extend(free_agents.gained_since(since).take(SAMPLE + 1));
        search = recent.len() > SAMPLE;
    }
    recent.retain(|summary| !search && if summary.has_gpus() { gpu } else { plain });
    recent.sort_by_key(|summary| (summary.has_gpus(), summary.stamp));
    let kinds = [(Machines::WithoutGpus, plain), (Machines::WithGpus, gpu)].into_iter();
    let searched = kinds.filter(move |&(_, wanted)| search && wanted);
    recent.into_iter().chain(
        searched.flat_map(move |(machines, _)| free_agents.candidates(shape, machines, seed)),
    )
}

/// As [`SummaryFilter::rules_out`]. Debug builds check each answer against the policy.
pub fn is_ruled_out(
    state: &State,
    view: &RequestView<'_>,
    filter: &SummaryFilter<'_>,
    summary: &AgentSummary,
) -> bool {
    let is_ruled_out = filter.rules_out(summary);
    debug_assert!(!is_ruled_out || fit::space_in_turn(state, view, summary.key()).is_none());
    is_ruled_out
}

/// Whether the request has so many slots on the agents that have gained something since that stamp.
pub fn has_slots(
    state: &State,
    index: &Index,
    view: &RequestView<'_>,
    since: u64,
    wanted: u32,
) -> bool {
    let filter = summary::filter_for(state, view);
    let mut slots = 0;
    for_slot(state, index, view, since, 0).any(|summary| {
        if !is_ruled_out(state, view, &filter, summary)
            && let Some(space) = fit::space_in_turn(state, view, summary.key())
        {
            slots += space.slots(&view.shape.resources);
        }
        slots >= wanted.into()
    })
}

/// All the agents of a small shard. Of a large one, those that seem closest to having room: some
/// that lack least, and some where time limits end first.
pub fn for_hold(
    state: &State,
    index: &Index,
    view: &RequestView<'_>,
    wanted: usize,
) -> Vec<AgentKey> {
    if state.fleet.len() <= ALL_COMPARED {
        return state.fleet.iter().map(|(key, _)| key).collect();
    }
    let shape = &view.shape.resources;
    let free_agents = &index.free_agents;
    let looked_at = SUMMARIES_READ + 4 * wanted;
    let compared = wanted + 1;
    let fresh = free_agents.gained_since(index.scanned_up_to).take(SUMMARIES_READ);
    let summaries = fresh.chain(free_agents.closest_to(shape).take(looked_at));
    let needed = size_of(shape).0;
    let lacks = |summary: &AgentSummary| {
        let pairs = needed.into_iter().zip(summary.size().0);
        let parts = pairs.map(|(needed, free)| {
            u64::from(needed.saturating_sub(free)) * 1000 / u64::from(needed.max(1))
        });
        (summary.has_gpus() && shape.gpus == Milli::ZERO, parts.max(), summary.key())
    };
    let mut closest: Vec<_> = (summaries
        .filter(|summary| shape.fits_in(state.fleet.total_of(summary.class()))))
    .map(lacks)
    .collect();
    if closest.len() > compared {
        closest.select_nth_unstable(compared);
        closest.truncate(compared);
    }
    let ending = state.fleet.ending_by(state.now + SOON).take(looked_at);
    let ending = ending.filter(|&agent| shape.fits_in(&state.fleet[agent].machine.total));
    closest.into_iter().map(|(.., agent)| agent).chain(ending.take(compared)).collect()
}
