//! Resources of one agent as one shape could use them, and how many of its tasks they hold.

use bus_schema::internal::Shape;
use bus_schema::{Constraint, Kind, Milli, Resources};

use crate::core::policy::gpus;
use crate::core::state::agent::{Agent, AssignedResources, WHOLE};

/// Resources on one agent that a request could have.
#[derive(Debug, Clone)]
pub struct Space {
    pub resources: Resources,
    pub gpus: Vec<u64>,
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
        let usable = |(gpu, free): (usize, u64)| {
            if free == 0 || !agent.is_healthy(gpu) || shape.constraints.is_empty() {
                return if agent.is_healthy(gpu) { free } else { 0 };
            }
            let model = agent.machine.gpus[gpu].model.as_str();
            let known = last.filter(|&(other, _)| other == model).map(|(_, allowed)| allowed);
            let allowed =
                last.insert((model, known.unwrap_or_else(|| allows_model(shape, model)))).1;
            if allowed { free } else { 0 }
        };
        let gpus = gpus.enumerate().map(usable);
        let mut space =
            Self { resources, gpus: gpus.collect(), backfills: false, is_spread: shape.spread };
        space.recount();
        space
    }

    pub fn free(agent: &Agent, shape: &Shape) -> Self {
        Self::on(agent, shape, agent.free.clone(), agent.gpu_free.iter().copied())
    }

    /// All of the agent, as if it ran nothing.
    pub fn whole(agent: &Agent, shape: &Shape) -> Self {
        Self::on(
            agent,
            shape,
            agent.machine.total.clone(),
            std::iter::repeat_n(WHOLE, agent.models.len()),
        )
    }

    /// As if the GPUs that are out of service were back, and free.
    pub fn mended(mut self, agent: &Agent, shape: &Shape) -> Self {
        for (free, gpu) in self.gpus.iter_mut().zip(&agent.machine.gpus) {
            if gpu.fault.is_some() && allows_model(shape, &gpu.model) {
                *free = WHOLE;
            }
        }
        self.recount();
        self
    }

    /// As if these were free too.
    pub fn add(&mut self, agent: &Agent, shape: &Shape, assigned: &AssignedResources) {
        self.resources += &assigned.resources;
        for (gpu, share) in assigned.gpus().filter(|&(gpu, _)| may_use_gpu(agent, shape, gpu)) {
            self.gpus[gpu] = (self.gpus[gpu] + share).min(WHOLE);
        }
        self.recount();
    }

    pub fn keep_back(&mut self, kept: &Resources) {
        self.resources -= kept;
        gpus::set_aside(&mut self.gpus, kept.gpus.0.div_ceil(WHOLE));
        self.recount();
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
        let slots = shape.times_in(&self.resources).min(gpus::slots(&self.gpus, shape.gpus.0));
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
    agent.is_healthy(gpu) && allows_model(shape, &agent.machine.gpus[gpu].model)
}

pub fn allows_model(shape: &Shape, model: &str) -> bool {
    let mut on_model = shape.constraints.iter().filter(|rule| rule.key() == Constraint::GPU_MODEL);
    on_model.all(|rule| rule.allows(Some(model)))
}
