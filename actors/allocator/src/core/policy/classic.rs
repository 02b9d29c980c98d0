//! Offers to frameworks that declare no demand, and the small part of the cluster that idle
//! frameworks share between them.

use bus_schema::internal::timing::{LAUNCH_COUNTS_FOR, PROMPT_ANSWER};
use bus_schema::{Kind, Milli, Resources};

use crate::core::policy::space::Space;
use crate::core::policy::view::RequestView;
use crate::core::policy::{devices, fair_share, view};
use crate::core::policy::{headroom, waiters};
use crate::core::state::State;
use crate::core::state::agent::AssignedResources;
use crate::core::state::agent::{Agent, WHOLE};
use crate::core::state::keys::RequestKey;

/// While any framework is launching, idle ones hold at most one part in this many.
const IDLE_PART: u64 = 200;

/// One CPU and what goes with it on this agent: the smallest offer worth making.
fn smallest_useful(agent: &Agent) -> Resources {
    let cpus = agent.machine.total.cpus.0.div_ceil(WHOLE).max(1);
    round_up(&agent.machine.total.map(|_, amount| amount.div_ceil(cpus)))
}

fn round_up(resources: &Resources) -> Resources {
    resources.map(|kind, amount| match kind {
        Kind::Mem | Kind::Disk | Kind::Ports => amount,
        _ => amount.div_ceil(WHOLE).saturating_mul(WHOLE),
    })
}

fn at_least(resources: &Resources, floor: &Resources) -> Resources {
    resources.plus(&floor.minus(resources))
}

fn at_most(resources: &Resources, cap: &Resources) -> Resources {
    resources.map(|kind, amount| amount.min(cap.get(kind)))
}

pub fn launched_lately(state: &State) -> bool {
    state.waiting.busy_classic_requests > 0
        || state.last_launch.is_some_and(|at| state.now < at + LAUNCH_COUNTS_FOR)
}

pub fn is_anyone_launching(state: &State) -> bool {
    launched_lately(state) || state.peers.digests.values().any(|digest| digest.launching)
}

/// Those who waited out a lapse may be launching in a moment, so little is given away meanwhile.
fn just_after_lapse(state: &State) -> bool {
    state.last_lapse.is_some_and(|at| state.now < at + PROMPT_ANSWER)
}

/// What idle frameworks may hold of this shard; `None` while nobody is launching.
pub fn idle_allowance(state: &State) -> Option<Resources> {
    (is_anyone_launching(state) || just_after_lapse(state))
        .then(|| state.fleet.capacity.total.map(|_, amount| amount / IDLE_PART))
}

/// What is left of the allowance, once the one offer that they may always have is out.
fn idle_room(state: &State) -> Option<Resources> {
    let held = &state.offers.held_by_idle;
    idle_allowance(state).filter(|_| !held.is_empty()).map(|allowance| allowance.minus(held))
}

pub fn idle_may_have_offer(state: &State) -> bool {
    !state.waiting.rotation.is_empty()
        && idle_room(state).is_none_or(|room| room.cpus >= Milli::ONE && room.mem_mib > 0)
}

pub fn idle_may_take(state: &State, view: &RequestView<'_>, amount: &Resources) -> bool {
    !view.idle || idle_room(state).is_none_or(|room| amount.fits_in(&room))
}

/// The most that this offer should hold, for the sake of others; `None` if there is no such bound.
fn classic_cap(state: &State, key: RequestKey, agent: &Agent) -> Option<Resources> {
    let request = &state.requests[key];
    let framework = &state.frameworks[request.framework];
    if view::is_idle(state, request) {
        if let Some(room) = idle_room(state) {
            return Some(room);
        }
        let may_sit = framework.window.slow
            || (just_after_lapse(state) && !framework.habits.declined_since_launch);
        if let Some(allowance) = idle_allowance(state).filter(|_| may_sit) {
            return Some(at_least(&allowance, &smallest_useful(agent)));
        }
    }
    // After a decline it gets everything, since its tasks may be bigger than its share.
    let (entitled, held) = fair_share::entitlement(&state.accounts.shares, request.node)?;
    let floor = match &framework.habits.last_task {
        _ if framework.habits.declined_since_launch => return None,
        Some(task) => task.clone(),
        None => smallest_useful(agent),
    };
    let mut cap = at_least(&round_up(&entitled.minus(held)), &floor);
    // Ports are no part of a share, but each of several offers on an agent needs some.
    let part = cap.cpus.0.saturating_mul(agent.free.ports).checked_div(agent.free.cpus.0);
    cap.ports = part.unwrap_or(0).max(floor.ports);
    Some(cap)
}

/// What to offer a classic request of this space and, if that includes headroom, the part that tasks without
/// GPUs may use. `None` if it would be of no use.
pub fn offer(
    state: &State,
    key: RequestKey,
    agent: &Agent,
    space: &Space,
) -> Option<(AssignedResources, Option<Resources>)> {
    let view = view::of(state, key);
    let habits = &state.frameworks[state.requests[key].framework].habits;
    let mut resources = space.resources.clone();
    let mut plain = None;
    if agent.has_gpus() && !view.shape.preemptible && headroom::gets_classic_headroom(state, &view)
    {
        let kept = headroom::now(agent, agent.idle_gpu_count(), &state.accounts.cluster);
        let rest = resources.minus(&kept);
        let untried = habits.last_task.is_none() && !habits.declined_since_launch;
        if untried && rest.cpus >= Milli::ONE && rest.mem_mib > 0 {
            resources = rest;
        } else {
            plain = Some(rest);
        }
    }
    if let Some(cap) = classic_cap(state, key, agent) {
        resources = at_most(&resources, &cap);
    }
    let resources = waiters::within_quota(state, &view, &resources);
    if resources.cpus == Milli::ZERO || resources.mem_mib == 0 {
        return None;
    }
    let devices = devices::for_offer(agent, space, &resources);
    let plain = plain.map(|plain| at_most(&resources, &plain));
    Some((AssignedResources { resources, devices, sharer: None }, plain))
}
