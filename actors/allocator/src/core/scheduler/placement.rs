//! Gives a request its next slot, on the best of a sample of the agents that fit.

use std::cmp::Reverse;

use bus_schema::{Milli, Resources};

use crate::core::index::candidates::SAMPLE;
use crate::core::index::summary::AgentSummary;
use crate::core::index::{Index, candidates, summary, wake};
use crate::core::policy::packing::{Cost, Stock};
use crate::core::policy::space::Space;
use crate::core::policy::view::RequestView;
use crate::core::policy::{classic, devices, fit, packing, view};
use crate::core::scheduler::{holding, offers};
use crate::core::state::State;
use crate::core::state::agent::AssignedResources;
use crate::core::state::keys::{AgentKey, RequestKey};

/// An agent and, for a fraction, the GPU to put it on.
type Choice = (AgentKey, Option<usize>);

#[derive(Clone, Copy)]
struct Sampling {
    seed: u64,
    /// It looks at no more agents than this.
    most: usize,
    /// Whether agents may be scored by their summaries, and so without asking whether the request fits.
    trusts_summaries: bool,
}

/// Returns the agent and what it gave, if there was room. `last` is the agent of a gang's member before.
pub fn serve_slot(
    state: &mut State,
    index: &mut Index,
    key: RequestKey,
    last: Option<AgentKey>,
) -> Option<(AgentKey, Resources)> {
    let seed = state.rng.u64(..);
    let beside = last.and_then(|agent| slot_on(state, key, agent));
    let ((agent, shared_gpu), space) = beside.or_else(|| find_slot(state, index, key, seed))?;
    let shape = &state.requests[key].shape;
    let devices = devices::for_task(&state.fleet[agent], &space, &shape.resources, shared_gpu)?;
    let (resources, sharer) = (shape.resources.clone(), shape.sharer().cloned());
    let mut assigned = AssignedResources { resources, devices, sharer };
    assigned.resources.gpus = Milli(assigned.gpus().map(|(_, share)| share).sum());
    let served = assigned.resources.clone();
    offers::draft(state, index, key, agent, assigned, space.backfills, None);
    let request = &mut state.requests[key];
    request.left -= 1;
    // It has paid to go first once.
    request.is_overdue &= request.shape.gang.is_some();
    request.orders.reclaim = request.orders.reclaim.saturating_sub(1);
    request.running = request.running.saturating_add(1);
    state.arrivals.record(&request.shape, served.gpus, &state.fleet);
    holding::use_hold(state, index, key, agent);
    Some((agent, served))
}

fn slot_on(state: &State, key: RequestKey, agent: AgentKey) -> Option<(Choice, Space)> {
    let view = view::of(state, key);
    let space = fit::space_in_turn(state, &view, agent)?;
    Some(((agent, score_space(state, &view, agent, &space).1), space))
}

fn find_slot(state: &State, index: &Index, key: RequestKey, seed: u64) -> Option<(Choice, Space)> {
    let view = view::of(state, key);
    let sampling = Sampling { seed, most: usize::MAX, trusts_summaries: true };
    let mut choice = None;
    let preferred = RequestView { places: &state.requests[key].places, ..view };
    if view.orders.spilled && view.shape.sharer().is_some() {
        // A fraction that had to wait may share with anyone, but a GPU of its own may be free by now.
        let mut apart = preferred;
        apart.orders.spilled = false;
        choice = choose_agent(state, index, key, &apart, Sampling { most: 4 * SAMPLE, ..sampling });
    }
    if preferred.places != view.places {
        choice = choice.or_else(|| choose_agent(state, index, key, &preferred, sampling));
    }
    let choice = choice.or_else(|| choose_agent(state, index, key, &view, sampling))?;
    if let Some(space) = fit::space_in_turn(state, &view, choice.0) {
        return Some((choice, space));
    }
    // The policy has refused it for something that no summary shows.
    let sampling = Sampling { trusts_summaries: false, ..sampling };
    let choice = choose_agent(state, index, key, &view, sampling)?;
    Some((choice, fit::space_in_turn(state, &view, choice.0)?))
}

fn choose_agent(
    state: &State,
    index: &Index,
    key: RequestKey,
    view: &RequestView<'_>,
    sampling: Sampling,
) -> Option<Choice> {
    let request = &state.requests[key];
    let since = if request.shape.gang.is_some() { 0 } else { wake::tried_until(index, request) };
    let filter = summary::filter_for(state, view);
    let mut agents =
        candidates::for_slot(state, index, view, since, sampling.seed).take(sampling.most);
    let mut first: Vec<&AgentSummary> = Vec::with_capacity(SAMPLE);
    first.extend(agents.by_ref().take(SAMPLE));
    // Read in one go, so that they are fetched from memory together.
    std::hint::black_box(first.iter().fold(0, |any, summary| any | summary.stamp));

    let with_space = |summary| {
        if candidates::is_ruled_out(state, view, &filter, summary) {
            None
        } else if sampling.trusts_summaries && filter.can_score(summary) {
            Some((summary, None))
        } else {
            let space = fit::space_in_turn(state, view, summary.key())?;
            Some((summary, Some(Box::new(space))))
        }
    };
    let mut fitting = first.into_iter().chain(agents).filter_map(with_space).peekable();
    let on_gpus = fitting.peek()?.0.has_gpus();
    let mut sample = Vec::with_capacity(SAMPLE);
    sample.extend(fitting.take(SAMPLE).take_while(|(summary, _)| summary.has_gpus() == on_gpus));
    if let [(only, _)] = sample[..]
        && view.shape.resources.gpus.is_whole()
    {
        return Some((only.key(), None));
    }

    let scored = sample.into_iter().map(|(summary, space)| {
        let agent = summary.key();
        let (cost, shared_gpu) = score(state, view, summary, space.as_deref());
        // Even one that may pass another's hold does so only if nothing else fits.
        let is_own = request.held.contains(&agent);
        let backfills = space.as_ref().is_some_and(|space| space.backfills);
        // A gang goes to as few machines as it can.
        let members = space.filter(|_| view.shape.gang.is_some());
        let members = members.map(|it| it.slots(&view.shape.resources).min(request.left.into()));
        (
            (
                !is_own,
                summary.is_held() && !is_own && !backfills,
                backfills,
                Reverse(members),
                cost,
            ),
            (agent, shared_gpu),
        )
    });
    scored.min_by_key(|&(rank, _)| rank).map(|(_, choice)| choice)
}

fn score_space(
    state: &State,
    view: &RequestView<'_>,
    agent: AgentKey,
    space: &Space,
) -> (Cost, Option<usize>) {
    let agent = &state.fleet[agent];
    match space.tightest_gpu(agent) {
        Some((.., free_mib)) => (Cost::of_gpu_with(free_mib), None),
        None => packing::cost(&state.arrivals, &Stock::of(agent), &space.gpus, view.shape),
    }
}

/// As [`packing::cost`]. Without a space, only the summary is read.
fn score(
    state: &State,
    view: &RequestView<'_>,
    summary: &AgentSummary,
    space: Option<&Space>,
) -> (Cost, Option<usize>) {
    let cost = |stock: Stock<'_>, usable: &[u64]| {
        packing::cost(&state.arrivals, &stock, usable, view.shape)
    };
    let agent = || &state.fleet[summary.key()];
    if let Some(space) = space {
        return score_space(state, view, summary.key(), space);
    }
    if !summary.has_gpus() {
        return cost(Stock { cpus: summary.cpus(), gpus: &[], models: &[] }, &[]);
    }
    let (free, models, count) = summary.gpus();
    let gpus = &free[..count];
    let found = cost(Stock { cpus: summary.cpus(), gpus, models: &models[..count] }, gpus);
    debug_assert_eq!(found, cost(Stock::of(agent()), &agent().gpu_free));
    found
}

/// Returns what it offered, which may be nothing.
pub fn serve_classic(state: &mut State, index: &mut Index, key: RequestKey) -> Resources {
    let view = view::of(state, key);
    // It goes on with an offer that is still being cut, and otherwise moves round to the next agent.
    let cursor = state.requests[key].cursor;
    let start = cursor + usize::from(!state.offers.drafts.contains_key(&(key, cursor)));
    let with_space = |agent| Some((agent, fit::space_in_turn(state, &view, agent)?));
    let Some((agent, space)) = index.free_agents.keys_from(start).find_map(with_space) else {
        return Resources::default();
    };
    let Some((assigned, plain)) = classic::offer(state, key, &state.fleet[agent], &space) else {
        return Resources::default();
    };
    let offered = assigned.resources.clone();
    offers::draft(state, index, key, agent, assigned, space.backfills, plain);
    state.requests[key].cursor = agent;
    state.requests[key].since = state.now;
    offered
}
