//! What is free on an agent, in one cache line. In a large shard, fetching the agents of a sample
//! from memory would cost more than all the rest of a placement.

use std::collections::BTreeMap;

use bus_schema::internal::{Capacity, ImageSupport};
use bus_schema::{Constraint, Kind, Resources};

use super::access::{Seeker, allows_model};
use super::agent::Agent;
use super::fleet::{AgentKey, ClassKey, MAX_MODELS};
use super::framework::Filter;
use super::gpus::WHOLE;
use super::room::{Amounts, MOST, Room, Size, capped};
use super::{Allocator, headroom};

pub const MOST_GPUS: usize = 8;
const KINDS: [Kind<'static>; 4] = [Kind::Cpus, Kind::Mem, Kind::Disk, Kind::Ports];

#[derive(Debug, Clone, Copy, PartialEq)]
#[repr(align(64))]
pub struct Glance {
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

fn amounts(it: &Resources) -> Amounts<4> {
    Amounts([capped(it.cpus.0), capped(it.mem_mib), capped(it.disk_mib), capped(it.ports)])
}

impl Glance {
    pub fn of(key: AgentKey, class: ClassKey, agent: &Agent) -> Self {
        let free = amounts(&agent.free);
        let [beside_idle @ .., _] = amounts(&agent.beside_idle_gpus).0;
        let model = agent.models.first().copied().unwrap_or(0);
        let is_whole = agent.models.len() <= MOST_GPUS
            && model < MAX_MODELS - 1
            && agent.models.iter().all(|&other| other == model)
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
                let (mut whole, mut largest) = (0, 0);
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
        let (free, pro_rata) = (self.free.0[at], self.beside_idle[at]);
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

/// A request, made ready to be tried on many glances.
pub struct Probe<'a> {
    least: Amounts<4>,
    gpus: u64,
    /// It asks for nothing that a glance does not show.
    is_ordinary: bool,
    /// If it names models, a bit for each of the fleet's that it allows.
    models: Option<u128>,
    needs_images: bool,
    /// If headroom is kept from it.
    headroom_of: Option<&'a Capacity>,
    filters: Option<&'a BTreeMap<AgentKey, Filter>>,
}

impl Probe<'_> {
    /// Whether the request has room on the agent; `None` if that takes more than a glance.
    pub fn fits(&self, glance: &Glance) -> Option<bool> {
        if !self.least.fits_in(&glance.free)
            || (self.gpus > 0 && capped(self.gpus) > glance.gpus_for_one_task())
        {
            return Some(false);
        }
        if let Some(cluster) = self.headroom_of.filter(|_| glance.has_gpus())
            && (0..3).any(|at| self.least.0[at] > glance.outside_headroom(at, cluster))
        {
            return Some(false);
        }
        let is_clear = self.is_ordinary
            && glance.detail == Detail::Whole
            && (self.models.is_none() || glance.has_gpus())
            && self.filters.is_none_or(|filters| !filters.contains_key(&glance.key()));
        is_clear.then(|| {
            (glance.runs_images || !self.needs_images)
                && self.models.is_none_or(|models| models >> glance.model & 1 == 1)
        })
    }
}

impl Allocator {
    pub(super) fn probe(&self, seeker: &Seeker<'_>) -> Probe<'_> {
        let (shape, resources) = (seeker.shape, &seeker.shape.resources);
        let on = |key| shape.constraints.iter().filter(move |rule| rule.key() == key);
        let is_for_images = |rule: &&Constraint| rule.allows(Some("yes")) && !rule.allows(None);
        let on_images = on(Constraint::IMAGES).filter(is_for_images).count();
        let on_models = on(Constraint::GPU_MODEL).count();
        let models = || {
            let allowed = self.fleet.models.iter().map(|model| allows_model(shape, model));
            allowed.enumerate().fold(0, |models, (id, allowed)| models | u128::from(allowed) << id)
        };
        Probe {
            least: amounts(resources),
            gpus: resources.gpus.0,
            is_ordinary: !resources.is_empty()
                && resources.custom.is_empty()
                && seeker.keeps_apart().is_none()
                && (resources.gpus.0 < WHOLE || resources.gpus.is_whole())
                && on_images + on_models == shape.constraints.len(),
            models: (on_models > 0).then(models),
            needs_images: on_images > 0,
            headroom_of: self.yields_to_gpus(seeker).then_some(&self.accounts.cluster),
            filters: seeker.framework.map(|framework| &self.frameworks[framework].filters),
        }
    }
}
