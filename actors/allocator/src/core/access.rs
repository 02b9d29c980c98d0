//! What a request may use on one agent, and if nothing, why. Offers and explanations both come from here.

use bus_schema::internal::{ImageSupport, Orders, Shape};
use bus_schema::{Constraint, Kind, Milli, Resources, UserName};

use super::agent::{Agent, Lot};
use super::fleet::AgentKey;
use super::framework::{FrameworkKey, RequestKey};
use super::gpus::{self, WHOLE};
use super::quota::Nearest;
use super::{Allocator, headroom};

/// A request, or one that is only being asked about.
pub struct Seeker<'a> {
    pub request: Option<RequestKey>,
    pub framework: Option<FrameworkKey>,
    pub shape: &'a Shape,
    pub account: Nearest,
    pub orders: Orders,
    pub idle: bool,
}

impl Seeker<'_> {
    /// Its user, while it takes only GPUs that no other user is on. Sharers can break each other's work.
    pub fn keeps_apart(&self) -> Option<&UserName> {
        self.shape.sharer.as_ref().filter(|_| !self.orders.spilled)
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Barrier<'a> {
    Unavailable,
    Reserved,
    Constraint(&'a Constraint),
    Filtered,
    Busy,
    Headroom(Resources),
    Held,
}

/// Resources on one agent that a request could have.
#[derive(Debug, Clone)]
pub struct Space {
    pub resources: Resources,
    pub gpus: Vec<u64>,
    /// Some of it is held for another.
    pub backfills: bool,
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
        let mut space = Self { resources, gpus: gpus.collect(), backfills: false };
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

    /// As if the lot were free too.
    pub fn add(&mut self, agent: &Agent, shape: &Shape, lot: &Lot) {
        self.resources += &lot.resources;
        for (&gpu, share) in lot.gpus.iter().filter(|(gpu, _)| may_use_gpu(agent, shape, **gpu)) {
            self.gpus[gpu] = (self.gpus[gpu] + share).min(WHOLE);
        }
        self.recount();
    }

    pub fn keep_back(&mut self, kept: &Resources) {
        self.resources -= kept;
        gpus::set_aside(&mut self.gpus, kept.gpus.0.div_ceil(WHOLE));
        self.recount();
    }

    fn recount(&mut self) {
        self.resources.gpus = Milli(self.gpus.iter().sum());
    }

    /// How many tasks of this shape have room. The empty shape of a classic request has room once, if
    /// any task could.
    pub fn slots(&self, shape: &Resources) -> u64 {
        if shape.is_empty() {
            return u64::from(self.resources.cpus.0 > 0 && self.resources.mem_mib > 0);
        }
        shape.times_in(&self.resources).min(gpus::slots(&self.gpus, shape.gpus.0))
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
        Constraint::IMAGES => rule.allows((machine.images == ImageSupport::Ready).then_some("yes")),
        key => rule.allows(machine.attributes.get(key).map(String::as_str)),
    }
}

/// Whether work of this shape belongs on this agent at all.
pub fn suits<'a>(agent: &Agent, shape: &'a Shape) -> Result<(), Barrier<'a>> {
    if agent.machine.reserved_for.as_ref().is_some_and(|role| !shape.role.is_within(role)) {
        return Err(Barrier::Reserved);
    }
    shape
        .constraints
        .iter()
        .find(|rule| !meets(agent, rule))
        .map_or(Ok(()), |rule| Err(Barrier::Constraint(rule)))
}

impl Allocator {
    pub(super) fn seeker(&self, key: RequestKey) -> Seeker<'_> {
        let request = &self.requests[key];
        Seeker {
            request: Some(key),
            framework: Some(request.framework),
            shape: &request.shape,
            account: self.accounts[request.tenant].account,
            orders: request.orders,
            idle: self.is_idle(request),
        }
    }

    /// One that is only being asked about would join the back of the line.
    pub(super) fn goes_before(&self, key: RequestKey, seeker: &Seeker<'_>) -> bool {
        seeker.request.is_none_or(|other| self.order(key, other).is_lt())
    }

    pub(super) fn gpu_work_waits(&self) -> bool {
        self.waiting_gpu_requests > 0 || self.peers.values().any(|digest| digest.gpu_work_waits)
    }

    /// Whether headroom is kept from this request.
    pub(super) fn yields_to_gpus(&self, seeker: &Seeker<'_>) -> bool {
        let shape = seeker.shape;
        let exempt = shape.preemptible || (seeker.orders.needs_headroom && !self.gpu_work_waits());
        shape.resources.gpus == Milli::ZERO && !exempt && !self.gets_classic_headroom(seeker)
    }

    /// Then nothing may be kept for it, or that work could be waiting for it in turn.
    pub(super) fn waits_for_gpu_work(&self, seeker: &Seeker<'_>) -> bool {
        seeker.orders.needs_headroom && self.yields_to_gpus(seeker)
    }

    /// Whether the request may go to this agent, leaving aside what is free there.
    pub(super) fn admits<'a>(&self, seeker: &Seeker<'a>, key: AgentKey) -> Result<(), Barrier<'a>> {
        let agent = &self.fleet[key];
        suits(agent, seeker.shape)?;
        if !agent.is_available() {
            return Err(Barrier::Unavailable);
        }
        let filter = seeker
            .framework
            .and_then(|framework| self.frameworks[framework].filter(key, &seeker.shape.role));
        match filter {
            Some(filter) if self.now < filter.until && agent.free.fits_in(&filter.free) => {
                Err(Barrier::Filtered)
            }
            _ => Ok(()),
        }
    }

    /// What is left of `space` for the request once headroom and the agent's hold are kept back.
    pub(super) fn narrow(
        &self,
        seeker: &Seeker<'_>,
        agent: &Agent,
        mut space: Space,
    ) -> Result<Space, Barrier<'static>> {
        let shape = &seeker.shape.resources;
        if space.slots(shape) == 0 {
            return Err(Barrier::Busy);
        }
        let mut kept = Resources::default();
        if agent.has_gpus() && self.yields_to_gpus(seeker) {
            // `space` may count GPUs as free that would only become idle with it.
            let idle = agent.idle_gpu_count().max(gpus::slots(&space.gpus, WHOLE));
            kept = headroom::now(agent, idle, &self.accounts.cluster);
            space.keep_back(&kept);
            if space.slots(shape) == 0 {
                return Err(Barrier::Headroom(kept));
            }
        }
        let Some(hold) = self.binding_hold(agent, seeker) else {
            return Ok(space);
        };
        // The holder may need headroom restored as well as its own part, and borrowers would undo that.
        if hold.reclaiming && seeker.shape.preemptible {
            return Err(Barrier::Held);
        }
        let held = self.requests[hold.request].shape.resources.times(hold.slots.into());
        let mut beside = space.clone();
        // Headroom is already kept for whoever needs the GPUs.
        beside.keep_back(&if held.gpus > Milli::ZERO { held.minus(&kept) } else { held });
        let may_backfill = self.may_backfill(hold, seeker.shape);
        match beside.slots(shape) {
            0 if may_backfill => Ok(Space { backfills: true, ..space }),
            0 => Err(Barrier::Held),
            _ => Ok(beside),
        }
    }

    pub(super) fn access<'a>(
        &self,
        seeker: &Seeker<'a>,
        key: AgentKey,
    ) -> Result<Space, Barrier<'a>> {
        self.admits(seeker, key)?;
        let agent = &self.fleet[key];
        if !seeker.shape.resources.fits_in(&agent.free) {
            return Err(Barrier::Busy);
        }
        let mut space = Space::free(agent, seeker.shape);
        if let Some(user) = seeker.keeps_apart() {
            let offered = agent.offers.keys().map(|&offer| &self.offers[offer].lot);
            let lots = agent.launches.iter().map(|(_, placed)| &placed.lot).chain(offered);
            let of_others = lots.filter(|lot| lot.sharer.as_ref().is_some_and(|it| it != user));
            of_others.flat_map(|lot| lot.gpus.keys()).for_each(|&gpu| space.gpus[gpu] = 0);
            space.recount();
        }
        self.narrow(seeker, agent, space)
    }

    /// The slots that the request would have on this agent in an empty cluster: without headroom, and with.
    pub(super) fn slots_ever(&self, shape: &Shape, agent: &Agent) -> (u64, u64) {
        if suits(agent, shape).is_err() {
            return (0, 0);
        }
        let mut space = Space::whole(agent, shape);
        let with_headroom = space.slots(&shape.resources);
        if agent.has_gpus() && shape.resources.gpus == Milli::ZERO && !shape.preemptible {
            space.keep_back(&headroom::in_empty_cluster(agent, &self.accounts.cluster));
        }
        (space.slots(&shape.resources), with_headroom)
    }
}
