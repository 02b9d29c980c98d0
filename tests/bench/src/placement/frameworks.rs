//! Stands in for a framework and its proxy: it declares wants, and accepts what it is offered.

use anyhow::{Context, Result};
use bus_schema::internal::{
    Allocation, Ask, Availability, DemandUpdate, FrameworkNote, Grant, Launch, LaunchId, OfferId,
    Orders, Outcome, Post, Shape, ShardId, ShardNews, Time, ToShard,
};
use bus_schema::{FrameworkId, Milli, Seconds, WantId};

use super::shards::EPOCH;

/// The most tasks that a want lacks.
const BACKLOG: u32 = 4;

struct Want {
    id: WantId,
    shape: Shape,
    lacks: u32,
    running: u32,
    /// Another task joins it for each that is launched.
    endless: bool,
    since: Time,
    round: u64,
    /// The shard that is asked first. Once that has no room, all are.
    first: ShardId,
    spilled: bool,
    /// The shards that could run it. As many as it lacks tasks may each hold an agent for it.
    able: Vec<ShardId>,
}

impl Want {
    fn ask(&self, shard: ShardId) -> Option<Ask> {
        let orders = Orders {
            take: self.lacks,
            hold: u32::from(
                self.spilled && self.able.iter().take(self.lacks as usize).any(|&it| it == shard),
            ),
            spilled: self.spilled,
            feasible: !self.able.is_empty(),
            ..Orders::default()
        };
        (self.lacks > 0 && (self.spilled || shard == self.first)).then(|| Ask {
            forecast: None,
            is_overdue: false,
            want: self.id.clone(),
            shape: self.shape.clone(),
            since: self.since,
            running: self.running,
            round: self.round,
            orders,
            places: Vec::new(),
            kept: Default::default(),
            has_tasks: false,
        })
    }
}

/// What one shard has been told.
#[derive(Clone, Default)]
struct Link {
    seq: u64,
    seen: Option<OfferId>,
}

pub struct Framework {
    pub id: FrameworkId,
    wants: Vec<Want>,
    links: Vec<Link>,
    rounds: u64,
}

impl Framework {
    pub fn new(id: FrameworkId, shapes: Vec<Shape>, endless: bool, shards: u16) -> Result<Self> {
        let want = |(number, shape)| {
            Ok(Want {
                id: format!("want-{number}").parse()?,
                shape,
                lacks: 0,
                running: 0,
                endless,
                since: Time(0),
                round: 0,
                first: ShardId::FIRST,
                spilled: false,
                able: Vec::new(),
            })
        };
        let wants = shapes.into_iter().enumerate().map(want).collect::<Result<_>>()?;
        Ok(Self { id, wants, links: vec![Link::default(); shards.into()], rounds: 0 })
    }

    pub fn wants(&self) -> usize {
        self.wants.len()
    }

    pub fn shape(&self, want: usize) -> &Shape {
        &self.wants[want].shape
    }

    pub fn waiting(&self) -> usize {
        self.wants.iter().filter(|want| want.lacks > 0).count()
    }

    pub fn add_task(&mut self, now: Time, want: usize, first: ShardId) -> Vec<Post> {
        self.rounds += 1;
        let round = self.rounds;
        self.change(want, None, |want| {
            if want.lacks == 0 {
                want.since = now;
                want.round = round;
                want.first = first;
                want.spilled = false;
                want.able = Vec::new();
            }
            want.lacks = if want.endless { BACKLOG } else { BACKLOG.min(want.lacks + 1) };
        })
    }

    /// For a task that was running from the start.
    pub fn adopt_task(&mut self, want: usize) {
        self.wants[want].running += 1;
    }

    pub fn end_task(&mut self, want: Option<&WantId>) -> Result<Vec<Post>> {
        Ok(self.change(self.want(want)?, None, |want| want.running -= 1))
    }

    pub fn repeat_demand(&mut self) -> Vec<Post> {
        let shards = ShardId::all(self.links.len() as u16);
        let whole = |shard| {
            let asks = self.wants.iter().filter_map(|want| want.ask(shard)).collect();
            let demand = DemandUpdate { asks, whole: Some(Vec::new()), ..self.no_demand(shard) };
            self.note(shard, Vec::new(), Some(demand))
        };
        shards.map(whole).collect()
    }

    pub fn on_news(&mut self, now: Time, shard: ShardId, news: ShardNews) -> Result<Vec<Post>> {
        let mut posts = Vec::new();
        for grant in news.grants {
            posts.extend(self.on_grant(now, shard, grant)?);
        }
        for (id, Availability { round, ever, .. }, _) in news.availabilities {
            self.rounds += 1;
            let next_round = self.rounds;
            posts.extend(self.change(self.want(Some(&id))?, None, |want| {
                if round == want.round {
                    want.able.extend((ever > 0 && !want.able.contains(&shard)).then_some(shard));
                    if !std::mem::replace(&mut want.spilled, true) {
                        want.round = next_round;
                    }
                }
            }));
        }
        Ok(posts)
    }

    /// As from a real proxy, the new demand goes first and the accept follows.
    fn on_grant(&mut self, now: Time, shard: ShardId, grant: Grant) -> Result<Vec<Post>> {
        let (number, offer) = (self.want(grant.offer.want.as_ref())?, &grant.offer);
        self.links[usize::from(shard.0)].seen = Some(grant.id);
        let slots = offer.slots.unwrap_or(0).min(self.wants[number].lacks);
        let mut posts = self.change(number, Some(shard), |want| {
            want.lacks -= if want.endless { 0 } else { slots };
            want.running += slots;
            want.since = now;
        });
        let (shape, mut ports) = (&self.wants[number].shape, offer.port_ranges.iter());
        let asked = shape.resources.gpus;
        // Whole GPUs are left to the allocator.
        let is_fraction = asked > Milli::ZERO && asked < Milli::ONE;
        let mut fractions = (offer.gpu_devices.iter().filter(|_| is_fraction))
            .flat_map(|gpu| std::iter::repeat_n(&gpu.uuid, (gpu.free.0 / asked.0) as usize));
        let launch = |index| {
            let mut allocation = self.allocation(number, LaunchId { offer: grant.id, index })?;
            allocation.gpus.extend(fractions.next().cloned());
            allocation.ports.extend(ports.by_ref().take(shape.resources.ports as usize));
            Ok(Launch::new(
                allocation,
                grant.permit,
                bus_schema::task::ProcessSpec::new(vec!["true".into()]),
            ))
        };
        let launches = (0..slots).map(launch).collect::<Result<_>>()?;
        let outcome = match slots {
            0 => Outcome::Surplus,
            _ => Outcome::Launched { launches, hit_headroom: false },
        };
        posts.push(self.note(shard, vec![(grant.id, outcome)], None));
        Ok(posts)
    }

    /// It names no GPU and no port.
    pub fn allocation(&self, want: usize, launch: LaunchId) -> Result<Allocation> {
        let Want { id, shape, .. } = &self.wants[want];
        Ok(Allocation {
            heir_of: None,
            launch,
            framework: self.id.clone(),
            task: launch.to_string().parse()?,
            owner: self.id.user.clone(),
            owner_since: Default::default(),
            role: shape.role.clone(),
            want: Some(id.clone()),
            resources: shape.resources.clone(),
            gpus: Vec::new(),
            ports: Vec::new(),
            preemptible: shape.preemptible,
            urgent: false,
            gang: None,
            time_limit: shape.time_limit,
            grace: Seconds::new(10),
            labels: Default::default(),
            origin: Default::default(),
        })
    }

    fn want(&self, id: Option<&WantId>) -> Result<usize> {
        let found = self.wants.iter().position(|want| Some(&want.id) == id);
        found.context("news of a want that was never declared")
    }

    /// Changes a want, and tells the shards whose asks that changes, and one that has acted on it.
    fn change(
        &mut self,
        want: usize,
        acted: Option<ShardId>,
        change: impl FnOnce(&mut Want),
    ) -> Vec<Post> {
        let shards = ShardId::all(self.links.len() as u16);
        let before: Vec<_> = shards.map(|shard| (shard, self.wants[want].ask(shard))).collect();
        change(&mut self.wants[want]);
        let tell = |(shard, before): (ShardId, Option<Ask>)| {
            let (ask, mut demand) = (self.wants[want].ask(shard), self.no_demand(shard));
            match ask {
                _ if ask == before && acted != Some(shard) => return None,
                Some(ask) => demand.asks.push(ask),
                None => demand.withdrawn.push(self.wants[want].id.clone()),
            }
            Some(self.note(shard, Vec::new(), Some(demand)))
        };
        before.into_iter().filter_map(tell).collect()
    }

    fn no_demand(&self, shard: ShardId) -> DemandUpdate {
        DemandUpdate {
            classic: Vec::new(),
            preemptible: false,
            asks: Vec::new(),
            withdrawn: Vec::new(),
            whole: None,
            seen: self.links[usize::from(shard.0)].seen,
            changes: self.rounds,
            revivals: 0,
            revived: Default::default(),
            launches: 0,
        }
    }

    fn note(
        &mut self,
        shard: ShardId,
        outcomes: Vec<(OfferId, Outcome)>,
        demand: Option<DemandUpdate>,
    ) -> Post {
        let link = &mut self.links[usize::from(shard.0)];
        link.seq += 1;
        let note = FrameworkNote {
            framework: self.id.clone(),
            term: 1,
            epoch: EPOCH,
            seq: link.seq,
            outcomes,
            demand,
            census: false,
            page: None,
            missing: Vec::new(),
        };
        Post::Shard(shard, ToShard::Framework(note))
    }
}
