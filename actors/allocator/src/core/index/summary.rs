//! What is free on an agent, in one cache line. In a large shard, fetching the agents of a sample
//! from memory would cost more than all the rest of a placement.

use std::collections::BTreeMap;

use bus_schema::internal::{Capacity, ImageSupport};
use bus_schema::{Constraint, Kind, Resources};

use crate::core::policy::headroom;
use crate::core::policy::space::allows_model;
use crate::core::policy::view::RequestView;
use crate::core::state::State;
use crate::core::state::agent::{Agent, WHOLE};
use crate::core::state::amounts::{Amounts, MOST, Room, Size, capped};
use crate::core::state::fleet::MAX_MODELS;
use crate::core::state::framework::Filter;
use crate::core::state::keys::{AgentKey, ClassKey};

pub const MOST_GPUS: usize = 8;
const KINDS: [Kind<'static>; 4] = [Kind::Cpus, Kind::Mem, Kind::Disk, Kind::Ports];

#[derive(Debug, Clone, Copy, PartialEq)]
#[repr(align(64))]
pub struct AgentSummary {
    /// When the agent last gained something.
    pub stamp: u64,
    key: u32,
    class: u32,
    /// Of [`KINDS`].
    free: Amounts<4>,
    /// The first three of those, as far as they go with its idle GPUs.
    beside_idle: [u32; 3],
    gpu_free: [u16; MOST_GPUS],
    gpus: u8,
    model: u8,
    runs_images: bool,
    detail: Detail,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Detail {
    /// Nothing else about the agent matters to an ordinary request.
    Whole,
    Partial,
    Held,
}

impl AgentSummary {
    pub fn of(key: AgentKey, class: ClassKey, agent: &Agent) -> Self {
        let free = amounts(&agent.free);
        let [beside_idle @ .., _] = amounts(&agent.beside_idle_gpus).0;
        let model = agent.models.first().copied().unwrap_or(0);
        let is_whole = agent.models.len() <= MOST_GPUS
            && model < MAX_MODELS - 1
            && agent.models.iter().all(|&other| other == model)
            && agent.machine.gpus.iter().all(|gpu| gpu.slice.is_none())
            && !free.0.contains(&MOST)
            && !beside_idle.contains(&MOST)
            && agent.machine.reserved_for.is_none()
            && agent.turns.declined_by.is_empty()
            && !agent.turns.idle;
        Self {
            stamp: 0,
            key: key as u32,
            class: class as u32,
            free,
            beside_idle,
            gpu_free: std::array::from_fn(|at| agent.gpu_free.get(at).map_or(0, |&it| it as u16)),
            gpus: agent.models.len() as u8,
            model: model as u8,
            runs_images: agent.machine.images == ImageSupport::Ready,
            detail: match agent.hold {
                Some(_) => Detail::Held,
                None if is_whole => Detail::Whole,
                None => Detail::Partial,
            },
        }
    }

    pub fn key(&self) -> AgentKey {
        self.key as usize
    }

    pub fn class(&self) -> ClassKey {
        self.class as usize
    }

    pub fn has_gpus(&self) -> bool {
        self.gpus > 0
    }

    pub fn is_held(&self) -> bool {
        self.detail == Detail::Held
    }

    pub fn cpus(&self) -> u64 {
        self.free.0[0].into()
    }

    /// What is free of each GPU and its model, and how many places of those are in use.
    pub fn gpus(&self) -> ([u64; MOST_GPUS], [usize; MOST_GPUS], usize) {
        let count = usize::from(self.gpus).min(MOST_GPUS);
        (self.gpu_free.map(u64::from), [self.model.into(); MOST_GPUS], count)
    }

    fn gpus_for_one_task(&self) -> u32 {
        match usize::from(self.gpus) {
            0 => 0,
            1..=MOST_GPUS => {
                let mut whole = 0;
                let mut largest = 0;
                for free in self.gpu_free {
                    whole += if u64::from(free) == WHOLE { free } else { 0 };
                    largest = largest.max(free);
                }
                whole.max(largest).into()
            }
            _ => MOST,
        }
    }

    fn outside_headroom(&self, at: usize, cluster: &Capacity) -> u32 {
        let free = self.free.0[at];
        let pro_rata = self.beside_idle[at];
        if pro_rata == 0 || free == MOST {
            return free;
        }
        free.saturating_sub(capped(headroom::of_kind(KINDS[at], pro_rata.into(), cluster)))
    }

    pub fn size(&self) -> Size {
        Amounts([self.free.0[0], self.free.0[1], self.gpus_for_one_task()])
    }

    pub fn room(&self, cluster: &Capacity) -> Room {
        let ([cpus, mem, ..], outside) = (self.free.0, |at| self.outside_headroom(at, cluster));
        Amounts([cpus, mem, self.gpus_for_one_task(), outside(0), outside(1)])
    }
}

/// A request, made ready to be tried on many summaries.
pub struct SummaryFilter<'a> {
    least: Amounts<4>,
    gpus: u64,
    /// It asks for nothing that a summary does not show.
    is_ordinary: bool,
    /// If it names models, a bit for each of the fleet's that it allows.
    models: Option<u128>,
    needs_images: bool,
    /// If headroom is kept from it.
    headroom_of: Option<&'a Capacity>,
    filters: Option<&'a BTreeMap<AgentKey, Filter>>,
}

impl SummaryFilter<'_> {
    /// Whether the summary alone shows that the request has no room on the agent.
    pub fn rules_out(&self, summary: &AgentSummary) -> bool {
        if !self.least.fits_in(&summary.free)
            || (self.gpus > 0 && capped(self.gpus) > summary.gpus_for_one_task())
        {
            return true;
        }
        if let Some(cluster) = self.headroom_of.filter(|_| summary.has_gpus())
            && (0..3).any(|at| self.least.0[at] > summary.outside_headroom(at, cluster))
        {
            return true;
        }
        let lacks_images = self.needs_images && !summary.runs_images;
        let lacks_model = self.models.is_some_and(|models| models >> summary.model & 1 == 0);
        (lacks_images || lacks_model) && self.can_score(summary)
    }

    /// Whether the summary shows all that the request would have there, so that the agent can be scored
    /// without being read.
    pub fn can_score(&self, summary: &AgentSummary) -> bool {
        self.is_ordinary
            && summary.detail == Detail::Whole
            && (self.models.is_none() || summary.has_gpus())
            && self.filters.is_none_or(|filters| !filters.contains_key(&summary.key()))
    }
}

fn amounts(it: &Resources) -> Amounts<4> {
    Amounts([capped(it.cpus.0), capped(it.mem_mib), capped(it.disk_mib), capped(it.ports)])
}

pub fn filter_for<'a>(state: &'a State, view: &RequestView<'_>) -> SummaryFilter<'a> {
    let shape = view.shape;
    let resources = &view.shape.resources;
    let on = |key| shape.constraints.iter().filter(move |rule| rule.key() == key);
    let is_for_images = |rule: &&Constraint| rule.allows(Some("yes")) && !rule.allows(None);
    let on_images = on(Constraint::IMAGES).filter(is_for_images).count();
    let on_models = on(Constraint::GPU_MODEL).count();
    let models = || {
        let allowed = state.fleet.models.iter().map(|model| allows_model(shape, model));
        allowed.enumerate().fold(0, |models, (id, allowed)| models | u128::from(allowed) << id)
    };
    SummaryFilter {
        least: amounts(resources),
        gpus: resources.gpus.0,
        is_ordinary: !resources.is_empty()
            && resources.custom.is_empty()
            && view.keeps_apart().is_none()
            && shape.gang.is_none()
            && shape.gpu_mem_mib.is_none()
            && shape.mig.is_none()
            && (resources.gpus.0 < WHOLE || resources.gpus.is_whole())
            && on_images + on_models == shape.constraints.len(),
        models: (on_models > 0).then(models),
        needs_images: on_images > 0,
        headroom_of: headroom::yields_to_gpus(state, view).then_some(&state.accounts.cluster),
        filters: view.framework.map(|framework| &state.frameworks[framework].filters),
    }
}
