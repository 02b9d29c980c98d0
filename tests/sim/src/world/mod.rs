//! A simulated cluster in which nothing crashes and no message is late, for studying allocation.

mod jobs;
mod skipping;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail};
use bus_schema::internal::timing::ACCOUNT_EVERY;
use bus_schema::internal::{
    Epoch, LaunchId, Machine, Post, RoleTable, ShardAnswer, ShardId, ShardQuery, ShardRun, Time,
    ToShard,
};
use bus_schema::v1::{AgentRow, Event, Explanation, Problem, SetRole, Verb};
use bus_schema::{AgentName, FrameworkId, Seconds};
use serde_json::{Value, json};
use tender_accounting::Books;
use tender_agent::core::{self as agent, Agent, Outcome, Progress, Saved, Settings};
use tender_allocator::{self as allocator, Allocator};
use tender_framework_proxy::{self as proxy, Answer, Call, Proxy};

pub use self::jobs::Jobs;
use crate::agenda::{Agenda, START};
use crate::client::Calls;
use crate::{Checker, Client, Manner, Node, Running, Work};

const LATENCY: Seconds = Seconds::from_millis(1);
const CLIENT_HEARTBEAT: Seconds = Seconds::new(10);

enum Happening {
    Delivery(Box<Post>),
    Call(FrameworkId, Verb, Value),
    Event(FrameworkId, Event),
    AllocatorTick(ShardId),
    AgentTick(AgentName),
    ProxyTick(FrameworkId),
    ClientHeartbeat(FrameworkId),
    TaskEnd(AgentName, LaunchId),
    AccountsTick,
    BatchTick,
    ToBatch(Box<tender_batch::core::Input<()>>),
}

struct Seat {
    proxy: Proxy,
    tick: Option<Time>,
    client: Client,
}

pub struct World {
    pub now: Time,
    pub checker: Checker,
    /// How many have passed between actors.
    pub messages: u64,
    pub nodes: BTreeMap<AgentName, Node>,
    /// Agents to and from which nothing gets through.
    pub cut_off: BTreeSet<AgentName>,
    pub jobs: Jobs,
    /// A longer one saves heartbeats, and makes time limits late.
    pub agent_tick: Seconds,
    last_task_end: Time,
    books: Books,
    rng: fastrand::Rng,
    agenda: Agenda<Happening>,
    allocators: Vec<Allocator>,
    seats: BTreeMap<FrameworkId, Seat>,
    roles: RoleTable,
    /// Whether `TENDER_SIM_TRACE` asks for every message between actors, on stderr.
    traces: bool,
}

impl World {
    pub fn new(shards: u16, seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let start = |shard| {
            Allocator::new(
                ShardRun { shard, epoch: Epoch(1), started: START },
                shards,
                RoleTable::default(),
                rng.u64(..),
            )
        };
        let allocators = ShardId::all(shards).map(start).collect();
        let mut world = Self {
            now: START,
            checker: Checker::default(),
            messages: 0,
            nodes: BTreeMap::new(),
            cut_off: BTreeSet::new(),
            jobs: Jobs::default(),
            agent_tick: agent::TICK,
            last_task_end: START,
            books: Books::new(START, RoleTable::default().half_life()),
            rng,
            agenda: Agenda::default(),
            allocators,
            seats: BTreeMap::new(),
            roles: RoleTable::default(),
            traces: std::env::var_os("TENDER_SIM_TRACE").is_some(),
        };
        for shard in ShardId::all(shards) {
            let phase = Seconds::from_millis(world.rng.u64(..allocator::TICK.as_millis()));
            world.schedule(START + phase, Happening::AllocatorTick(shard));
        }
        world.schedule(START + ACCOUNT_EVERY, Happening::AccountsTick);
        world
    }

    fn schedule(&mut self, at: Time, happening: Happening) {
        self.agenda.add(at, happening);
    }

    fn post(&mut self, post: Post) {
        self.messages += 1;
        if self.traces {
            eprintln!("{:>8} {post:?}", self.now.since(START).as_millis());
        }
        self.schedule(self.now + LATENCY, Happening::Delivery(Box::new(post)));
    }

    /// The agent is named after its host.
    pub fn add_agent(&mut self, machine: Machine) -> Result<()> {
        let name: AgentName = machine.hostname.parse()?;
        self.checker.add_machine(&name, &machine);
        let settings =
            Settings { name: name.clone(), identity: self.rng.u64(..), machine: machine.clone() };
        let (core, effects) = Agent::start(self.now, settings, Saved::default());
        self.nodes.insert(name.clone(), Node { machine, running: BTreeMap::new(), core });
        self.carry_out_for_agent(&name, effects);
        let phase = Seconds::from_millis(self.rng.u64(1..=agent::TICK.as_millis()));
        self.schedule(self.now + phase, Happening::AgentTick(name));
        Ok(())
    }

    /// `subscribe` is the body of its first call.
    pub fn add_framework(
        &mut self,
        name: &str,
        mut subscribe: Value,
        manner: Manner,
        work: Vec<Work>,
    ) -> Result<FrameworkId> {
        let id = FrameworkId::new("sim".parse()?, name.parse()?);
        self.seat(&id, Client::new(manner, work));
        // So that it gets no classic offer before its demand arrives.
        subscribe["suppressed"] = json!(manner == Manner::Declared);
        self.call(&id, Verb::Subscribe, &subscribe)?;
        if manner == Manner::Declared {
            self.change_work(&id, |_| ());
            self.send_calls(&id, vec![(Verb::Revive, json!({}))]);
        }
        if manner != Manner::Hung {
            self.schedule(self.now + CLIENT_HEARTBEAT, Happening::ClientHeartbeat(id.clone()));
        }
        Ok(id)
    }

    fn seat(&mut self, id: &FrameworkId, client: Client) {
        let proxy = Proxy::new(id.clone(), self.allocators.len() as u16, self.now);
        self.seats.insert(id.clone(), Seat { proxy, tick: None, client });
        self.step_proxy(id, proxy::Input::Roles(self.roles.clone().into()));
        self.step_proxy(id, proxy::Input::RunTimes(self.books.run_times().clone()));
    }

    pub fn set_half_life(&mut self, half_life: Seconds) {
        self.books.set_half_life(half_life);
    }

    pub fn client(&self, id: &FrameworkId) -> &Client {
        &self.seats[id].client
    }

    pub fn change_work(&mut self, id: &FrameworkId, change: impl FnOnce(&mut Client)) {
        let Some(seat) = self.seats.get_mut(id) else { return };
        change(&mut seat.client);
        let calls = seat.client.redeclare();
        self.send_calls(id, calls);
    }

    pub fn set_role(&mut self, change: SetRole) -> Result<()> {
        (self.roles, _) = tender_cluster_api::set_role(&self.roles, change)?;
        self.checker.set_roles(&self.roles);
        let query = ShardQuery::AdoptRoles(self.roles.clone());
        self.ask_every_shard(&query);
        for id in self.seats.keys().cloned().collect::<Vec<_>>() {
            self.step_proxy(&id, proxy::Input::Roles(self.roles.clone().into()));
        }
        Ok(())
    }

    pub fn ask_every_shard(&mut self, query: &ShardQuery) -> Vec<ShardAnswer> {
        self.allocators.iter_mut().map(|allocator| allocator.answer(query.clone())).collect()
    }

    pub fn explain(&mut self, id: &FrameworkId) -> Result<Explanation> {
        self.explain_wants(id, &json!({}))
    }

    fn explain_wants(&mut self, id: &FrameworkId, body: &Value) -> Result<Explanation> {
        let Answer::Explain(query) = self.call(id, Verb::Explain, body)? else {
            bail!("`explain` asked no shard")
        };
        let answers = self.ask_every_shard(&query.query());
        Ok(query.conclude(answers.into_iter().map(Ok).collect()))
    }

    /// The agents as the allocators see them.
    pub fn agent_rows(&mut self) -> Vec<AgentRow> {
        let answers =
            self.ask_every_shard(&ShardQuery::Agents { after: None, limit: u32::MAX }).into_iter();
        answers
            .flat_map(
                |answer| if let ShardAnswer::Agents(rows) = answer { rows } else { Vec::new() },
            )
            .collect()
    }

    pub fn running(&self) -> impl Iterator<Item = &Running> {
        self.nodes.values().flat_map(|node| node.running.values())
    }

    /// Makes a task exit now, with this code.
    pub fn end_task(&mut self, launch: LaunchId, code: i32) -> Result<()> {
        let found = self
            .nodes
            .iter_mut()
            .find_map(|(name, node)| Some((name.clone(), node.running.get_mut(&launch)?)));
        let (name, running) = found.context("no such task is running")?;
        running.end = Some((self.now, Outcome::Exited(code)));
        self.schedule(self.now, Happening::TaskEnd(name, launch));
        Ok(())
    }

    /// A call that reaches its proxy at once.
    pub fn call(&mut self, id: &FrameworkId, verb: Verb, body: &Value) -> Result<Answer, Problem> {
        if matches!(verb, Verb::Accept | Verb::Decline) {
            let offers = body["offers"].as_array().into_iter().flatten();
            offers.filter_map(Value::as_str).for_each(|offer| self.checker.close_offer(offer));
        }
        self.call_with_text(id, verb, &body.to_string())
    }

    fn call_with_text(
        &mut self,
        id: &FrameworkId,
        verb: Verb,
        body: &str,
    ) -> Result<Answer, Problem> {
        let seat = self.seats.get_mut(id).ok_or_else(|| Proxy::not_subscribed(id))?;
        let (reply, effects) = seat
            .proxy
            .call(self.now, Call { verb, body: body.as_bytes(), session: None, traceparent: None });
        if let Ok(Answer::Accepted(accepted)) = reply.as_ref().map(|reply| &reply.body) {
            seat.client.on_accepted(accepted);
        }
        self.carry_out_for_proxy(id, effects);
        reply.map(|reply| reply.body)
    }

    fn send_calls(&mut self, id: &FrameworkId, calls: Calls) {
        for (verb, body) in calls {
            let thinking = self
                .seats
                .get(id)
                .filter(|_| verb == Verb::Accept)
                .map(|seat| seat.client.thinks_for);
            self.schedule(
                self.now + LATENCY + thinking.unwrap_or_default(),
                Happening::Call(id.clone(), verb, body),
            );
        }
    }

    pub fn run_for(&mut self, millis: u64) {
        self.run_until(millis, |_| false);
    }

    /// Runs until `done`, which is asked once in each millisecond in which something happens, or for
    /// at most so many. Tells whether it was done.
    pub fn run_until(&mut self, millis: u64, mut done: impl FnMut(&World) -> bool) -> bool {
        let end = self.now + Seconds::from_millis(millis);
        while let Some(next) = self.agenda.next_time().filter(|&at| at <= end) {
            if next > self.now && done(self) {
                return true;
            }
            self.now = self.now.max(next);
            if let Some((_, happening)) = self.agenda.pop() {
                self.happen(happening);
            }
        }
        self.now = end;
        done(self)
    }

    fn happen(&mut self, happening: Happening) {
        match happening {
            Happening::Delivery(post) => self.deliver(*post),
            Happening::Call(id, verb, body) => {
                if let Err(problem) = self.call(&id, verb.clone(), &body) {
                    self.checker
                        .violations
                        .push(format!("`{verb}` of {id} was refused: {problem}"));
                }
            }
            Happening::Event(id, event) => {
                let calls = self
                    .seats
                    .get_mut(&id)
                    .map(|seat| seat.client.on_event(self.now, event, &mut self.rng));
                self.send_calls(&id, calls.unwrap_or_default());
            }
            Happening::AllocatorTick(shard) => {
                self.step_allocator(shard, allocator::Input::Tick { connected: true });
                self.schedule(self.now + allocator::TICK, Happening::AllocatorTick(shard));
            }
            Happening::AgentTick(name) => {
                self.step_agent(&name, agent::Input::Tick);
                self.schedule(self.now + self.agent_tick, Happening::AgentTick(name));
            }
            Happening::ProxyTick(id) => {
                if self
                    .seats
                    .get_mut(&id)
                    .is_some_and(|seat| seat.tick.take_if(|at| *at <= self.now).is_some())
                {
                    self.step_proxy(&id, proxy::Input::Tick { connected: true });
                }
            }
            Happening::ClientHeartbeat(id) => {
                self.send_calls(&id, vec![(Verb::Heartbeat, json!({}))]);
                self.schedule(self.now + CLIENT_HEARTBEAT, Happening::ClientHeartbeat(id));
            }
            Happening::AccountsTick => {
                self.books.advance(self.now);
                let past = self.books.past_use(Epoch(0));
                self.deliver(Post::AllShards(ToShard::PastUse(past)));
                self.schedule(self.now + ACCOUNT_EVERY, Happening::AccountsTick);
            }
            Happening::BatchTick => self.tick_batch(),
            Happening::ToBatch(input) => self.step_batch(*input),
            Happening::TaskEnd(name, launch) => {
                let ended = self.nodes.get_mut(&name).and_then(|node| node.running.remove(&launch));
                if let Some((_, outcome)) = ended.and_then(|running| running.end) {
                    self.last_task_end = self.now;
                    self.checker.on_end(launch);
                    self.step_agent(
                        &name,
                        agent::Input::Launcher(vec![(launch, Progress::Ended(outcome.into()))]),
                    );
                }
            }
        }
    }

    fn deliver(&mut self, post: Post) {
        match post {
            Post::Shard(shard, message) => {
                self.step_allocator(shard, allocator::Input::Message(message))
            }
            Post::AllShards(message) => {
                for shard in ShardId::all(self.allocators.len() as u16) {
                    self.step_allocator(shard, allocator::Input::Message(message.clone()));
                }
            }
            Post::Agent(name, _) if self.cut_off.contains(&name) => {}
            Post::Agent(name, message) => self.step_agent(&name, agent::Input::Message(message)),
            Post::AllAgents(message) => {
                for name in self.nodes.keys().cloned().collect::<Vec<_>>() {
                    self.deliver(Post::Agent(name, message.clone()));
                }
            }
            Post::Proxy(id, message) => self.step_proxy(&id, proxy::Input::Message(message)),
        }
    }

    fn step_allocator(&mut self, shard: ShardId, input: allocator::Input) {
        let Some(allocator) = self.allocators.get_mut(usize::from(shard.0)) else { return };
        let posts = allocator.handle(self.now, input);
        let stored: Vec<_> = allocator.take_roster_changes().into_iter().map(|it| it.0).collect();
        posts.into_iter().for_each(|post| self.post(post));
        if !stored.is_empty() {
            self.step_allocator(shard, allocator::Input::Stored(stored));
        }
    }

    fn step_proxy(&mut self, id: &FrameworkId, input: proxy::Input) {
        let effects = self.seats.get_mut(id).map(|seat| seat.proxy.handle(self.now, input));
        self.carry_out_for_proxy(id, effects.unwrap_or_default());
    }

    fn carry_out_for_proxy(&mut self, id: &FrameworkId, effects: Vec<proxy::Effect>) {
        for effect in effects {
            match effect {
                proxy::Effect::Post(post) => self.post(post),
                proxy::Effect::Account(records, then) => {
                    records.iter().for_each(|record| _ = self.books.enter(record));
                    then.into_iter().for_each(|post| self.post(post));
                }
                proxy::Effect::Event(envelope) if id.is_batch() => self.tell_batch(envelope),
                proxy::Effect::Event(envelope) => {
                    self.checker.on_event(
                        id,
                        &envelope.event,
                        self.seats[id].client.work.iter().map(|work| &work.want),
                    );
                    self.schedule(self.now + LATENCY, Happening::Event(id.clone(), envelope.event));
                }
                proxy::Effect::Store(_) | proxy::Effect::StepDown(_) => {}
            }
        }
        let Some(seat) = self.seats.get_mut(id) else { return };
        let due = seat.proxy.next_tick().max(self.now);
        if seat.tick.is_none_or(|at| due < at) {
            seat.tick = Some(due);
            self.schedule(due, Happening::ProxyTick(id.clone()));
        }
    }

    fn step_agent(&mut self, name: &AgentName, input: agent::Input) {
        let effects = self.nodes.get_mut(name).map(|node| node.core.handle(self.now, input));
        self.carry_out_for_agent(name, effects.unwrap_or_default());
    }

    fn carry_out_for_agent(&mut self, name: &AgentName, effects: Vec<agent::Effect>) {
        let mut started = Vec::new();
        for effect in effects {
            let Some(node) = self.nodes.get_mut(name) else { return };
            let end = match effect {
                agent::Effect::Post(_) if self.cut_off.contains(name) => continue,
                agent::Effect::Post(post) => {
                    self.post(post);
                    continue;
                }
                agent::Effect::Start(launch) => {
                    let id = launch.allocation.launch;
                    self.checker.on_start(name, &launch.allocation);
                    started.push((id, Progress::Started));
                    node.start(self.now, *launch).map(|at| (at, id))
                }
                agent::Effect::Kill { launch, grace, .. } => {
                    node.signal(self.now, launch, grace).map(|at| (at, launch))
                }
                agent::Effect::Exit(why) => {
                    self.checker.violations.push(format!("agent {name} stopped: {why}"));
                    continue;
                }
                _ => continue,
            };
            end.into_iter().for_each(|(at, launch)| {
                self.schedule(at, Happening::TaskEnd(name.clone(), launch))
            });
        }
        if !started.is_empty() {
            self.step_agent(name, agent::Input::Launcher(started));
        }
    }
}
