//! Offers to frameworks that declare no demand, and the small part of the cluster that idle
//! frameworks share between them.

use std::collections::BTreeMap;

use bus_schema::{Kind, Milli, Resources};

use super::access::{Seeker, Space};
use super::agent::{Agent, Lot};
use super::framework::RequestKey;
use super::gpus::{self, WHOLE};
use super::window::{LATELY, PROMPT};
use super::{Allocator, headroom};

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

/// Up to `amount` of the GPUs in `space`: whole ones first, then what is left of shared ones.
fn pick_gpus(agent: &Agent, space: &Space, amount: u64) -> BTreeMap<usize, u64> {
    let whole = (amount / WHOLE).min(gpus::slots(&space.gpus, WHOLE));
    let set = (whole > 0)
        .then(|| gpus::best_connected(&agent.machine.gpus, &space.gpus, whole as usize))
        .flatten();
    let mut picked: BTreeMap<usize, u64> =
        set.into_iter().flatten().map(|gpu| (gpu, WHOLE)).collect();
    let mut others: Vec<usize> =
        (0..space.gpus.len()).filter(|gpu| !picked.contains_key(gpu)).collect();
    others.sort_by_key(|&gpu| space.gpus[gpu]);
    let mut left = amount - picked.len() as u64 * WHOLE;
    for gpu in others {
        let share = space.gpus[gpu].min(left);
        if share > 0 {
            picked.insert(gpu, share);
            left -= share;
        }
    }
    picked
}

impl Allocator {
    pub(super) fn launched_lately(&self) -> bool {
        self.busy_classic_requests > 0 || self.last_launch.is_some_and(|at| self.now < at + LATELY)
    }

    pub(super) fn is_anyone_launching(&self) -> bool {
        self.launched_lately() || self.peers.values().any(|digest| digest.launching)
    }

    /// Those who waited out a lapse may be launching in a moment, so little is given away meanwhile.
    fn just_after_lapse(&self) -> bool {
        self.last_lapse.is_some_and(|at| self.now < at + PROMPT)
    }

    /// What idle frameworks may hold of this shard; `None` while nobody is launching.
    pub(super) fn idle_allowance(&self) -> Option<Resources> {
        (self.is_anyone_launching() || self.just_after_lapse())
            .then(|| self.fleet.capacity.total.map(|_, amount| amount / IDLE_PART))
    }

    /// What is left of the allowance, once the one offer that they may always have is out.
    fn idle_room(&self) -> Option<Resources> {
        let held = &self.offers.held_by_idle;
        self.idle_allowance().filter(|_| !held.is_empty()).map(|allowance| allowance.minus(held))
    }

    pub(super) fn idle_may_have_offer(&self) -> bool {
        !self.rotation.is_empty()
            && self.idle_room().is_none_or(|room| room.cpus >= Milli::ONE && room.mem_mib > 0)
    }

    pub(super) fn idle_may_take(&self, seeker: &Seeker<'_>, amount: &Resources) -> bool {
        !seeker.idle || self.idle_room().is_none_or(|room| amount.fits_in(&room))
    }

    /// Whether its classic offers include headroom, marked as for GPU tasks only. One that has so far
    /// launched tasks without GPUs, and takes what it gets, is spared offers that it would misread.
    pub(super) fn gets_classic_headroom(&self, seeker: &Seeker<'_>) -> bool {
        let Some(framework) = seeker.framework.filter(|_| seeker.shape.resources.is_empty()) else {
            return false;
        };
        let habits = &self.frameworks[framework].habits;
        let may_want_gpus = habits.last_task.as_ref().is_none_or(|task| task.gpus > Milli::ZERO);
        !habits.ignores_headroom && (may_want_gpus || habits.declined_since_launch)
    }

    /// The most that this offer should hold, for the sake of others; `None` if there is no such bound.
    fn classic_cap(&self, key: RequestKey, agent: &Agent) -> Option<Resources> {
        let request = &self.requests[key];
        let framework = &self.frameworks[request.framework];
        if self.is_idle(request) {
            if let Some(room) = self.idle_room() {
                return Some(room);
            }
            let may_sit = framework.window.slow
                || (self.just_after_lapse() && !framework.habits.declined_since_launch);
            if let Some(allowance) = self.idle_allowance().filter(|_| may_sit) {
                return Some(at_least(&allowance, &smallest_useful(agent)));
            }
        }
        // After a decline it gets everything, since its tasks may be bigger than its share.
        let (entitled, held) = self.accounts.shares.entitlement(request.node)?;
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

    /// Returns what it offered, which may be nothing.
    pub(super) fn serve_classic(&mut self, key: RequestKey) -> Resources {
        let (seeker, request) = (self.seeker(key), &self.requests[key]);
        let framework = &self.frameworks[request.framework];
        // It goes on with an offer that is still being cut, and otherwise moves round to the next agent.
        let start =
            request.cursor + usize::from(!self.offers.drafts.contains_key(&(key, request.cursor)));
        let found = self
            .fleet
            .openings
            .keys_from(start)
            .find_map(|agent| Some((agent, self.turn_space(&seeker, agent)?)));
        let Some((agent_key, space)) = found else { return Resources::default() };
        let agent = &self.fleet[agent_key];

        let mut resources = space.resources.clone();
        let mut plain = None;
        if agent.has_gpus() && !request.shape.preemptible && self.gets_classic_headroom(&seeker) {
            let kept = headroom::now(agent, agent.idle_gpu_count(), &self.accounts.cluster);
            let rest = resources.minus(&kept);
            let untried =
                framework.habits.last_task.is_none() && !framework.habits.declined_since_launch;
            if untried && rest.cpus >= Milli::ONE && rest.mem_mib > 0 {
                resources = rest;
            } else {
                plain = Some(rest);
            }
        }
        if let Some(cap) = self.classic_cap(key, agent) {
            resources = at_most(&resources, &cap);
        }
        resources = self.within_quota(&seeker, &resources);
        if resources.cpus == Milli::ZERO || resources.mem_mib == 0 {
            return Resources::default();
        }
        let gpus = pick_gpus(agent, &space, resources.gpus.0);
        let plain = plain.map(|plain| at_most(&resources, &plain));
        self.draft(
            key,
            agent_key,
            Lot { resources: resources.clone(), gpus, ..Lot::default() },
            space.backfills,
            plain,
        );
        (self.requests[key].cursor, self.requests[key].since) = (agent_key, self.now);
        resources
    }
}
