//! One cluster at work: tasks come and go at a rate that is in proportion to its size.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bus_schema::codec::Encoding;
use bus_schema::internal::timing::{AGENT_HEARTBEAT, HOLD_STALLS_AFTER};
use bus_schema::internal::{
    Allocation, LaunchId, Machine, OfferId, Post, Shape, ShardId, Time, ToAgent, ToProxy, ToShard,
};
use bus_schema::{AgentName, FrameworkId, Milli};
use tender_allocator::{Input, TICK};

use super::agents::Agents;
use super::case::{Case, large_shapes, machine_of, ordinary_shapes};
use super::frameworks::Framework;
use super::shards::{Shards, Spent, Work, offers};

const START: Time = Time(1_700_000_000_000);
/// On each agent a task ends this often: 3,333 a second among 50,000 agents.
const TASK_EVERY_MS: u64 = 15_000;
/// An agent is taken to be full once so many tasks have not fitted.
const MISFITS: u32 = 40;
const BELOW_QUOTAS_PERCENT: u64 = 88;

/// A round is cut short once placing has taken so long, so that a slow case is reported in good time.
const LONGEST_ROUND: Duration = Duration::from_millis(700);

/// What one round measured.
pub struct Round {
    pub spent: Spent,
    /// On the simulated clock.
    pub lasted: Duration,
    pub placements: u64,
    /// At its end: the part of the CPUs that tasks hold, and the wants that lack some.
    pub in_use: f64,
    pub waiting: usize,
}

impl Round {
    pub fn micros_with_periodic(&self) -> f64 {
        (self.spent.placing + self.spent.periodic).as_secs_f64() * 1e6 / self.placements as f64
    }

    pub fn micros_a_placement(&self) -> f64 {
        self.spent.placing.as_secs_f64() * 1e6 / self.placements as f64
    }
}

pub struct Cluster {
    case: Case,
    now: Time,
    rng: fastrand::Rng,
    shards: Shards,
    agents: Agents,
    frameworks: Vec<Framework>,
    numbers: HashMap<FrameworkId, usize>,
    /// A cluster that is not full keeps to the CPUs in use that it began with.
    usual_cpus: Milli,
    heartbeats: u64,
    placements: u64,
}

fn framework(case: Case, number: usize, shapes: &[Vec<Shape>; 2]) -> Result<Framework> {
    let ([ordinary, large], roles) = (shapes, case.roles_of(number)?);
    let pick = |from: &[Shape], at: usize| from[at % from.len()].clone();
    let mut own = if case.full {
        let some = (0..3).map(|want| pick(ordinary, 3 * number + want));
        some.chain([pick(large, number)]).collect()
    } else {
        ordinary.clone()
    };
    for (shape, role) in own.iter_mut().zip(roles.iter().cycle().skip(number % 3)) {
        shape.role = role.clone();
    }
    let id = format!("user-{}.framework-{number}", number / 10).parse()?;
    Framework::new(id, own, case.full, case.shards)
}

impl Cluster {
    /// Its agents register with their tasks running, as after a failover.
    pub fn start(case: Case) -> Result<Self> {
        let shapes = [ordinary_shapes()?, large_shapes()?];
        let frameworks = (0..case.frameworks()).map(|number| framework(case, number, &shapes));
        let frameworks: Vec<Framework> = frameworks.collect::<Result<_>>()?;
        let mut cluster = Self {
            case,
            now: START,
            rng: fastrand::Rng::with_seed(1),
            shards: Shards::new(case.shards, START),
            agents: Agents::default(),
            numbers: frameworks.iter().map(|it| it.id.clone()).zip(0..).collect(),
            frameworks,
            usual_cpus: Milli::ZERO,
            heartbeats: 0,
            placements: 0,
        };
        for number in 0..case.agents {
            let name: AgentName = format!("node-{number}").parse()?;
            let (machine, shard) = (machine_of(&name, number)?, ShardId::of(&name, case.shards));
            let allocations = cluster.first_tasks(&machine, shard)?;
            let post = cluster.agents.register(START, (name, shard), machine, allocations)?;
            cluster.send([post], Work::Periodic)?;
        }
        cluster.usual_cpus = cluster.agents.used.cpus;
        let roles = ToShard::Roles(case.role_table(&cluster.agents.used)?);
        cluster.send([Post::AllShards(roles)], Work::Periodic)?;
        // Unused guarantees allow less than is running. The wants are to fill it from below, or the
        // rounds would time a cluster that is draining, in which hardly anything is placed.
        while case.full
            && case.quotas
            && cluster.agents.used.cpus.0 > cluster.usual_cpus.0 / 100 * BELOW_QUOTAS_PERCENT
        {
            cluster.end_task()?;
        }
        cluster.tick()?;
        for number in (0..case.frameworks()).filter(|_| case.full) {
            for want in 0..cluster.frameworks[number].wants() {
                cluster.add_task(number, want)?;
            }
            // So that the shards learn of each other's usage.
            cluster.tick()?;
        }
        Ok(cluster)
    }

    fn any_want(&mut self) -> (usize, usize) {
        let framework = self.rng.usize(..self.frameworks.len());
        (framework, self.rng.usize(..self.frameworks[framework].wants()))
    }

    fn first_tasks(&mut self, machine: &Machine, shard: ShardId) -> Result<Vec<Allocation>> {
        let percent = if self.case.full { 100 } else { self.rng.u64(10..=100) };
        let mut free = machine.total.map(|_, amount| amount * percent / 100);
        let (mut gpus, mut ports) = (machine.gpus.iter(), machine.ports.iter());
        let (mut allocations, mut misfits) = (Vec::new(), 0);
        while misfits < MISFITS {
            let (framework, want) = self.any_want();
            let shape = self.frameworks[framework].shape(want);
            if !shape.resources.fits_in(&free) {
                misfits += 1;
                continue;
            }
            let mut needed = shape.resources.clone();
            needed.gpus = Milli::whole(needed.gpus.0.div_ceil(Milli::ONE.0));
            let model = machine.gpus.first().map(|gpu| gpu.model.as_str());
            // A machine's GPUs are given out first.
            let suits = shape.constraints.iter().all(|rule| rule.allows(model))
                && (needed.gpus > Milli::ZERO || free.gpus < Milli::ONE);
            if !suits || !needed.fits_in(&free) {
                misfits += 1;
                continue;
            }
            free -= &needed;
            let offer = OfferId { shard, started: Time(1), seq: self.agents.tasks() as u64 };
            let launch = LaunchId { offer, index: allocations.len() as u32 };
            let mut allocation = self.frameworks[framework].allocation(want, launch)?;
            let own = gpus.by_ref().take((needed.gpus.0 / Milli::ONE.0) as usize);
            allocation.gpus.extend(own.map(|gpu| gpu.uuid.clone()));
            allocation.ports.extend(ports.by_ref().take(needed.ports as usize));
            self.frameworks[framework].adopt_task(want);
            allocations.push(allocation);
        }
        Ok(allocations)
    }

    /// Runs until waiting requests have all the holds that they may have.
    pub fn warm_up(&mut self, tasks: u32) -> Result<()> {
        let until = self.now + HOLD_STALLS_AFTER;
        while self.now <= until {
            self.round(tasks)?;
        }
        self.round(tasks).map(drop)
    }

    /// Runs for as long as it takes so many tasks to come and go.
    pub fn round(&mut self, tasks: u32) -> Result<Round> {
        self.shards.spent = Spent::default();
        self.placements = 0;
        let (began, agents) = (self.now, self.case.agents as u64);
        let tasks_by = |now: Time| now.since(began).as_millis() * agents / TASK_EVERY_MS;
        while tasks_by(self.now) < tasks.into() && self.shards.spent.placing < LONGEST_ROUND {
            self.now = self.now + TICK;
            self.tick()?;
            // Heartbeats set the pace, so that they fall between placements as they do in life.
            let due = self.now.since(START).as_millis() * agents / AGENT_HEARTBEAT.as_millis();
            while self.heartbeats < due {
                self.beat()?;
            }
        }
        let (name, placements, tasks) = (self.case.name(), self.placements, tasks_by(self.now));
        ensure!(
            placements >= tasks.div_ceil(4),
            "{name}, {agents} agents: only {placements} placements for {tasks} tasks"
        );
        Ok(Round {
            spent: self.shards.spent,
            lasted: self.now.since(began).into(),
            placements,
            in_use: self.agents.used.cpus.0 as f64 / self.agents.total.cpus.0 as f64,
            waiting: self.frameworks.iter().map(Framework::waiting).sum(),
        })
    }

    fn tick(&mut self) -> Result<()> {
        for shard in ShardId::all(self.case.shards) {
            let tick = Input::Tick { connected: true };
            let posts = self.shards.step(self.now, shard, tick, Work::Periodic);
            self.send(posts, Work::Periodic)?;
        }
        Ok(())
    }

    /// The next agent's heartbeat, and whatever else is due by then.
    fn beat(&mut self) -> Result<()> {
        let agent = (self.heartbeats % self.case.agents as u64) as usize;
        let post = self.agents.heartbeat(self.now, agent);
        self.send([post], Work::Periodic)?;
        // Demand is repeated as often as heartbeats are.
        let between = self.case.agents / self.frameworks.len();
        if let Some(framework) = self.frameworks.get_mut(agent / between)
            && agent.is_multiple_of(between)
        {
            let posts = framework.repeat_demand();
            self.send(posts, Work::Periodic)?;
        }
        let tasks_by = |beats: u64| beats * AGENT_HEARTBEAT.as_millis() / TASK_EVERY_MS;
        self.heartbeats += 1;
        if tasks_by(self.heartbeats) == tasks_by(self.heartbeats - 1) {
            return Ok(());
        }
        if self.case.full {
            return self.end_task();
        }
        while self.agents.used.cpus > self.usual_cpus {
            self.end_task()?;
        }
        let (framework, want) = self.any_want();
        self.add_task(framework, want)
    }

    fn end_task(&mut self) -> Result<()> {
        let (release, task) = self.agents.end_any_task(self.now, &mut self.rng)?;
        self.send([release], Work::Placing)?;
        let number = *self.numbers.get(&task.framework).context("a task of no known framework")?;
        let posts = self.frameworks[number].end_task(task.want.as_ref())?;
        self.send(posts, Work::Placing)
    }

    fn add_task(&mut self, framework: usize, want: usize) -> Result<()> {
        let first = ShardId(self.rng.u16(..self.case.shards));
        let posts = self.frameworks[framework].add_task(self.now, want, first);
        self.send(posts, Work::Placing)
    }

    /// Delivers these, and all that follows from them.
    fn send(&mut self, posts: impl IntoIterator<Item = Post>, work: Work) -> Result<()> {
        /// Far more than any one event should cause.
        const MOST_MESSAGES: usize = 1_000_000;
        let mut mail: VecDeque<_> = posts.into_iter().map(|post| (post, work)).collect();
        for _ in 0..MOST_MESSAGES {
            let Some((post, work)) = mail.pop_front() else { return Ok(()) };
            let (posts, work) = self.deliver(post, work)?;
            mail.extend(posts.into_iter().map(|post| (post, work)));
        }
        bail!("the messages never end")
    }

    fn deliver(&mut self, post: Post, work: Work) -> Result<(Vec<Post>, Work)> {
        let (mut posts, work) = (Vec::new(), if offers(&post) { Work::Placing } else { work });
        match post {
            Post::Shard(shard, message) => {
                let message = (&message, Encoding::Bincode);
                return Ok((self.shards.deliver(self.now, shard, message, work)?, work));
            }
            Post::AllShards(message) => {
                for shard in ShardId::all(self.case.shards) {
                    let message = (&message, Encoding::Json);
                    posts.extend(self.shards.deliver(self.now, shard, message, work)?);
                }
            }
            Post::Proxy(id, ToProxy::Shard { from, news, .. }) => {
                let number = *self.numbers.get(&id).context("news for no known framework")?;
                return Ok((
                    self.frameworks[number].on_news(self.now, from.shard, news)?,
                    Work::Placing,
                ));
            }
            Post::Agent(name, ToAgent::Launch { launches, .. }) => {
                self.placements += launches.len() as u64;
                launches.iter().try_for_each(|it| self.agents.start(&name, &it.allocation))?;
            }
            Post::Agent(_, ToAgent::Welcome { .. }) | Post::AllAgents(ToAgent::RollCall { .. }) => {
            }
            other => bail!("the allocator is out of step, and sent {other:?}"),
        }
        Ok((posts, work))
    }
}
