//! Resources of one agent as one shape could use them, and how many of its tasks they hold.

use bus_schema::internal::{Gpu, Shape};
use bus_schema::{Constraint, Kind, Milli, Resources};

use crate::core::policy::gpus;
use crate::core::state::agent::{Agent, AssignedResources, WHOLE};

/// Resources on one agent that a request could have.
#[derive(Debug, Clone)]
pub struct Space {
    pub resources: Resources,
    pub gpus: Vec<u64>,
    /// How much a task would hold of each, if that depends on the GPU.
    pub shares: Option<Vec<u64>>,
    /// Some of it is held for another.
    pub backfills: bool,
    /// The request takes at most one slot of an agent.
    pub is_spread: bool,
}

impl Space {
    fn on(
        agent: &Agent,
        shape: &Shape,
        resources: Resources,
        gpus: impl Iterator<Item = u64>,
    ) -> Self {
        // Matching a model's name is slow, and an agent's GPUs are nearly always of one.
        let mut last = None;
        let usable = |(at, free): (usize, u64)| {
            let gpu = &agent.machine.gpus[at];
            if free == 0 || !agent.is_healthy(at) || shape.share_of(gpu).is_none() {
                return 0;
            }
            let model = gpu.model.as_str();
            let known = last.filter(|&(other, _)| other == model).map(|(_, allowed)| allowed);
            let allowed =
                shape.constraints.is_empty() || known.unwrap_or_else(|| allows_model(shape, model));
            last = Some((model, allowed));
            if allowed { free } else { 0 }
        };
        let gpus = gpus.enumerate().map(usable).collect();
        let shares =
            agent.machine.gpus.iter().map(|gpu| shape.share_of(gpu).map_or(WHOLE, |it| it.0));
        let shares = shape.is_sized_by_gpu.then(|| shares.collect());
        let mut space = Self { resources, gpus, shares, backfills: false, is_spread: shape.spread };
        space.recount();
        space
    }

    pub fn free(agent: &Agent, shape: &Shape) -> Self {
        Self::on(agent, shape, agent.free.clone(), agent.gpu_free.iter().copied())
    }

    /// All of the agent, as if it ran nothing.
    pub fn whole(agent: &Agent, shape: &Shape) -> Self {
        let gpus = agent.machine.gpus.iter().map(|gpu| gpu.capacity().0);
        Self::on(agent, shape, agent.machine.total.clone(), gpus)
    }

    /// As if the GPUs that are out of service were back, and free.
    pub fn mended(mut self, agent: &Agent, shape: &Shape) -> Self {
        for (free, gpu) in self.gpus.iter_mut().zip(&agent.machine.gpus) {
            if gpu.fault.is_some() && allows_gpu(shape, gpu) {
                *free = gpu.capacity().0;
            }
        }
        self.recount();
        self
    }

    /// As if these were free too.
    pub fn add(&mut self, agent: &Agent, shape: &Shape, assigned: &AssignedResources) {
        self.resources += &assigned.resources;
        for (gpu, share) in assigned.gpus().filter(|&(gpu, _)| may_use_gpu(agent, shape, gpu)) {
            self.gpus[gpu] = (self.gpus[gpu] + share).min(agent.capacity_of(gpu));
        }
        self.recount();
    }

    /// All but its GPUs, which are particular ones.
    pub fn keep_back(&mut self, kept: &Resources) {
        self.resources -= kept;
        self.recount();
    }

    /// Leaves out the GPUs of which a task would hold more than `most`.
    pub fn limit_share(&mut self, most: Milli) {
        for (free, &share) in self.gpus.iter_mut().zip(self.shares.iter().flatten()) {
            *free = if share > most.0 { 0 } else { *free };
        }
        self.recount();
    }

    /// Leaves out the devices that are untouched and have over twice so much memory.
    pub fn keep_snug(&mut self, agent: &Agent, mem_mib: u64) {
        for (free, gpu) in self.gpus.iter_mut().zip(&agent.machine.gpus) {
            if *free == gpu.capacity().0 && gpu.mem_mib > Some(mem_mib.saturating_mul(2)) {
                *free = 0;
            }
        }
        self.recount();
    }

    /// For a shape that is sized by the GPU: the one with the least memory that is enough, what a task
    /// holds of it, and that memory. So slices and shared GPUs are used up before a whole one is begun.
    pub fn tightest_gpu(&self, agent: &Agent) -> Option<(usize, Milli, u64)> {
        let all = self.gpus.iter().zip(self.shares.as_ref()?).enumerate();
        let roomy = all.filter(|(_, (free, share))| free >= share).map(|(at, (free, &share))| {
            let size = agent.machine.gpus[at].mem_mib.unwrap_or(0);
            (at, Milli(share), size.saturating_mul(*free) / agent.capacity_of(at).max(1))
        });
        roomy.min_by_key(|&(_, share, free_mib)| (free_mib, share))
    }

    pub fn recount(&mut self) {
        self.resources.gpus = Milli(self.gpus.iter().sum());
    }

    /// How many tasks of this shape have room. The empty shape of a classic request has room once, if
    /// any task could.
    pub fn slots(&self, shape: &Resources) -> u64 {
        if shape.is_empty() {
            return u64::from(self.resources.cpus.0 > 0 && self.resources.mem_mib > 0);
        }
        let on_gpus = match &self.shares {
            Some(shares) => self.gpus.iter().zip(shares).map(|(free, &it)| free / it.max(1)).sum(),
            None => gpus::slots(&self.gpus, shape.gpus.0),
        };
        let slots = shape.times_in(&self.resources).min(on_gpus);
        if self.is_spread { slots.min(1) } else { slots }
    }

    /// A kind that is too short for one task, and how much of it one task could have.
    pub fn shortage<'a>(&self, shape: &'a Resources) -> (Kind<'a>, u64) {
        let kind = match shape.shortage_in(&self.resources) {
            Some(kind) => kind,
            None if !shape.is_empty() => Kind::Gpus,
            None if self.resources.cpus.0 == 0 => Kind::Cpus,
            None => Kind::Mem,
        };
        let usable = match kind {
            Kind::Gpus if shape.gpus.0 < WHOLE => self.gpus.iter().copied().max().unwrap_or(0),
            Kind::Gpus => gpus::slots(&self.gpus, WHOLE) * WHOLE,
            _ => self.resources.get(kind),
        };
        (kind, usable)
    }
}

fn may_use_gpu(agent: &Agent, shape: &Shape, gpu: usize) -> bool {
    agent.is_healthy(gpu) && allows_gpu(shape, &agent.machine.gpus[gpu])
}

pub fn allows_gpu(shape: &Shape, gpu: &Gpu) -> bool {
    shape.share_of(gpu).is_some() && allows_model(shape, &gpu.model)
}

pub fn allows_model(shape: &Shape, model: &str) -> bool {
    let mut on_model = shape.constraints.iter().filter(|rule| rule.key() == Constraint::GPU_MODEL);
    on_model.all(|rule| rule.allows(Some(model)))
}
