//! Does it fit? This is the one place that says what a request may use on an agent, and if nothing, why.
//!
//! Offers, holds, preemption and explanations all ask here. A rule about the agent itself belongs in
//! [`suits`], one about its present condition in [`admits`], and one about what is free in [`narrow`].

use bus_schema::internal::{ImageSupport, Shape};
use bus_schema::{Constraint, Milli, Resources};

use crate::core::policy::space::{Space, allows_gpu};
use crate::core::policy::view::RequestView;
use crate::core::policy::{gpus, headroom, holds, places, waiters};
use crate::core::state::State;
use crate::core::state::agent::{Agent, AssignedResources, WHOLE};
use crate::core::state::keys::AgentKey;
use crate::core::state::request::Request;

#[derive(Debug, Clone, PartialEq)]
pub enum Barrier<'a> {
    Unavailable,
    Closing,
    Reserved,
    Constraint(&'a Constraint),
    /// It lacks the attribute within which the gang must keep.
    Unplaced(&'a str),
    /// It is in none of the places that the gang is to have.
    Elsewhere,
    /// A task would hold more of its GPUs than the quotas leave.
    Quota,
    Filtered,
    Busy,
    Headroom(Resources),
    Held,
}

/// As [`space_for`], unless others are to have their turn at this agent first.
pub fn space_in_turn(state: &State, view: &RequestView<'_>, key: AgentKey) -> Option<Space> {
    let turns = &state.fleet[key].turns;
    let had_turn = view.framework.is_some_and(|framework| turns.declined_by.contains(&framework));
    if had_turn || (view.idle && turns.idle) { None } else { space_for(state, view, key).ok() }
}

fn meets(agent: &Agent, rule: &Constraint) -> bool {
    let machine = &agent.machine;
    match rule.key() {
        Constraint::HOSTNAME | Constraint::AGENT => {
            rule.allows_agent(&agent.name, &machine.hostname)
        }
        Constraint::GPU_MODEL if agent.has_gpus() => {
            let mut models = machine.gpus.chunk_by(|a, b| a.model == b.model);
            models.any(|alike| rule.allows(Some(&alike[0].model)))
        }
        Constraint::CPUS => rule.allows(Some(&machine.total.cpus.to_string())),
        Constraint::IMAGES => rule.allows((machine.images == ImageSupport::Ready).then_some("yes")),
        key => rule.allows(machine.attributes.get(key).map(String::as_str)),
    }
}

/// Whether work of this shape belongs on this agent at all.
pub fn suits<'a>(agent: &Agent, shape: &'a Shape) -> Result<(), Barrier<'a>> {
    if agent.machine.reserved_for.as_ref().is_some_and(|role| !shape.role.is_within(role)) {
        return Err(Barrier::Reserved);
    }
    if let Some(attribute) = shape.within().filter(|_| places::of(agent, shape).is_empty()) {
        return Err(Barrier::Unplaced(attribute));
    }
    shape
        .constraints
        .iter()
        .find(|rule| !meets(agent, rule))
        .map_or(Ok(()), |rule| Err(Barrier::Constraint(rule)))
}

/// Whether the request may go to this agent, leaving aside what is free there.
pub fn admits<'a>(state: &State, view: &RequestView<'a>, key: AgentKey) -> Result<(), Barrier<'a>> {
    let agent = &state.fleet[key];
    suits(agent, view.shape)?;
    if !places::includes(view, agent) {
        return Err(Barrier::Elsewhere);
    }
    if !agent.is_available() {
        return Err(Barrier::Unavailable);
    }
    if agent.closes_within(state.now, view.shape.time_limit) {
        return Err(Barrier::Closing);
    }
    let filter = view
        .framework
        .and_then(|framework| state.frameworks[framework].filter(key, &view.shape.role));
    match filter {
        Some(filter) if state.now < filter.until && agent.free.fits_in(&filter.free) => {
            Err(Barrier::Filtered)
        }
        _ => Ok(()),
    }
}

/// What is left of `space` for the request once headroom and the agent's hold are kept back.
pub fn narrow(
    state: &State,
    view: &RequestView<'_>,
    agent: &Agent,
    mut space: Space,
) -> Result<Space, Barrier<'static>> {
    let shape = &view.shape.resources;
    if space.slots(shape) == 0 {
        return Err(Barrier::Busy);
    }
    if view.shape.is_sized_by_gpu {
        space.limit_share(most_share(state, view));
        if space.slots(shape) == 0 {
            return Err(Barrier::Quota);
        }
    }
    let mut kept = Resources::default();
    if agent.has_gpus() && headroom::yields_to_gpus(state, view) {
        // `space` may count GPUs as free that would only become idle with it.
        let idle = agent.idle_gpu_count().max(gpus::slots(&space.gpus, WHOLE));
        kept = headroom::now(agent, idle, &state.accounts.cluster);
        space.keep_back(&kept);
        if space.slots(shape) == 0 {
            return Err(Barrier::Headroom(kept));
        }
    }
    let Some(hold) = holds::binding_hold(state, agent, view) else {
        return Ok(space);
    };
    // The holder may need headroom restored as well as its own part, and borrowers would undo that.
    if hold.reclaiming && view.shape.preemptible {
        return Err(Barrier::Held);
    }
    let holder = &state.requests[hold.request].shape;
    let held = holder.resources.times(hold.slots.into());
    let mut beside = space.clone();
    gpus::set_aside(&mut beside.gpus, agent, holder, hold.slots.into());
    // Headroom is already kept for whoever needs the GPUs.
    beside.keep_back(&if held.gpus > Milli::ZERO { held.minus(&kept) } else { held });
    let may_backfill = holds::may_backfill(state, hold, view);
    match beside.slots(shape) {
        0 if may_backfill => Ok(Space { backfills: true, ..space }),
        0 => Err(Barrier::Held),
        _ => Ok(beside),
    }
}

pub fn space_for<'a>(
    state: &State,
    view: &RequestView<'a>,
    key: AgentKey,
) -> Result<Space, Barrier<'a>> {
    admits(state, view, key)?;
    let agent = &state.fleet[key];
    let has_member = || {
        let mut offers = agent.offers.keys().map(|&offer| &state.offers[offer]);
        let request = view.request.map(|key| &state.requests[key]);
        request.is_some_and(|own| {
            offers.any(|it| it.framework == own.framework && it.topic == own.topic)
        })
    };
    if !view.shape.resources.fits_in(&agent.free) || (view.shape.spread && has_member()) {
        return Err(Barrier::Busy);
    }
    let mut space = Space::free(agent, view.shape);
    if let Some(mem_mib) = view.shape.gpu_mem_mib.filter(|_| view.orders.is_choosy) {
        space.keep_snug(agent, mem_mib);
    }
    if let Some(user) = view.keeps_apart() {
        let offered = agent.offers.keys().map(|&offer| &state.offers[offer].assigned);
        let assignments =
            agent.launches.iter().map(|(_, tracked)| &tracked.assigned).chain(offered);
        let of_others =
            assignments.filter(|assigned| assigned.sharer.as_ref().is_some_and(|it| it != user));
        for (gpu, _) in of_others.flat_map(AssignedResources::gpus) {
            space.gpus[gpu] = 0;
        }
        space.recount();
    }
    narrow(state, view, agent, space)
}

/// The slots that the request would have on this agent in an empty cluster: without headroom, and with.
pub fn slots_ever(state: &State, request: &Request, agent: &Agent) -> (u64, u64) {
    let shape = &request.shape;
    if suits(agent, shape).is_err() {
        return (0, 0);
    }
    let mut space = Space::whole(agent, shape);
    // One that its quotas bar altogether holds nothing, and waits in their line.
    if shape.is_sized_by_gpu && !request.barred {
        space.limit_share(request.most_share);
    }
    let with_headroom = space.slots(&shape.resources);
    if agent.has_gpus() && shape.resources.gpus == Milli::ZERO && !shape.preemptible {
        space.keep_back(&headroom::in_empty_cluster(agent, &state.accounts.cluster));
    }
    (space.slots(&shape.resources), with_headroom)
}

/// As [`slots_ever`] with the headroom of today: holding an agent that it still could not use would strand it.
pub fn slots_when_drained(state: &State, view: &RequestView<'_>, agent: &Agent) -> u64 {
    if headroom::waits_for_gpu_work(state, view) {
        return 0;
    }
    let mut space = Space::whole(agent, view.shape);
    if view.shape.is_sized_by_gpu {
        space.limit_share(most_share(state, view));
    }
    if headroom::yields_to_gpus(state, view) {
        space.keep_back(&headroom::now(agent, agent.healthy_gpu_count(), &state.accounts.cluster));
    }
    space.slots(&view.shape.resources)
}

/// In an empty agent with every GPU in service: work waits for a GPU to come back, and is not refused.
pub fn slots_mended(shape: &Shape, agent: &Agent) -> u64 {
    let slots = |()| Space::whole(agent, shape).mended(agent, shape).slots(&shape.resources);
    suits(agent, shape).map_or(0, slots)
}

/// For a shape that is sized by the GPU: the least that a task would hold of any here.
pub fn least_share(state: &State, shape: &Shape) -> Option<Milli> {
    let agents = state.fleet.big_enough(&shape.resources).map(|key| &state.fleet[key]);
    let gpus = agents.filter(|agent| suits(agent, shape).is_ok()).flat_map(|it| &it.machine.gpus);
    gpus.filter(|gpu| allows_gpu(shape, gpu)).filter_map(|gpu| shape.share_of(gpu)).min()
}

/// For such a shape: the most that the quotas leave to a task, where a gang's members have equal parts.
pub fn most_share(state: &State, view: &RequestView<'_>) -> Milli {
    let members = view.shape.gang.map(u64::from);
    match view.request.map(|key| &state.requests[key]) {
        Some(request) if request.has_tasks => Milli::ONE,
        // Its parts on other shards may or may not have been counted yet.
        Some(request) if members.is_some() && view.orders.take > 0 => request.most_share,
        _ => {
            let members = members.unwrap_or(1).max(1);
            let all = view.shape.resources.clone().with_gpus(Milli::whole(members));
            Milli(waiters::within_quota(state, view, &all).gpus.0 / members)
        }
    }
}
