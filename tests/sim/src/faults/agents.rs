//! A machine: its agent, its journal, and a launcher whose tasks outlive the agent.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use bus_schema::internal::{LaunchId, Machine, Post, Time};
use bus_schema::v1::Reason;
use bus_schema::{AgentName, Seconds};
use tender_agent::core::{
    Agent, Effect, Ending, Input, Outcome, Progress, Record, Saved, Settings, TICK,
};

use super::cluster::{Cluster, Happening};
use super::millis;
use super::network::{Message, Party};
use crate::Node;

pub struct Host {
    pub name: AgentName,
    pub node: Node,
    /// While the agent is not running: when it starts again.
    pub down_until: Option<Time>,
    settings: Settings,
    /// Its clock has nothing to do with the servers'.
    skew: Seconds,
    journal: Saved,
    /// What the agent's worker has yet to do. A crash loses it.
    work: Vec<Effect>,
    /// The ends that the launcher keeps until it is told to forget them.
    ended: BTreeMap<LaunchId, Outcome>,
    timed_out: BTreeSet<LaunchId>,
    /// When the launcher started each task that has a time limit, and when that ends.
    deadlines: BTreeMap<LaunchId, (Time, Time)>,
    was_connected: bool,
}

impl Host {
    fn end_of(&self, launch: LaunchId) -> Option<Progress> {
        let (outcome, timed_out) = (self.ended.get(&launch)?, self.timed_out.contains(&launch));
        Some(Progress::Ended(Ending { timed_out, ..outcome.clone().into() }))
    }
}

impl Cluster {
    pub(super) fn add_machine(&mut self, machine: Machine) -> Result<()> {
        let (at, name) = (self.machines.len(), machine.hostname.parse::<AgentName>()?);
        self.trace(|| format!("MACHINE {name} has {}", machine.total));
        self.referee.add_machine(&name, &machine);
        let settings =
            Settings { name: name.clone(), identity: self.rng.u64(..), machine: machine.clone() };
        let skew = Seconds::new(self.rng.u64(..3600));
        let (core, effects) = Agent::start(self.now + skew, settings.clone(), Saved::default());
        self.machines.push(Host {
            name,
            node: Node { machine, running: BTreeMap::new(), core },
            down_until: None,
            settings,
            skew,
            journal: Saved::default(),
            work: Vec::new(),
            ended: BTreeMap::new(),
            timed_out: BTreeSet::new(),
            deadlines: BTreeMap::new(),
            was_connected: true,
        });
        self.carry_out_for_agent(at, effects);
        let phase = millis(self.rng.u64(..TICK.as_millis()));
        self.later(phase, Party::Agent(at), Happening::Tick);
        Ok(())
    }

    pub(super) fn machine_named(&self, name: &AgentName) -> Option<usize> {
        self.machines.iter().position(|host| host.name == *name)
    }

    pub(super) fn crash_agent(&mut self, at: usize, span: Seconds) {
        let host = &mut self.machines[at];
        host.down_until = host.down_until.max(Some(self.now + span));
        host.work.clear();
    }

    pub(super) fn reboot(&mut self, at: usize, span: Seconds) {
        self.crash_agent(at, span);
        let host = &mut self.machines[at];
        for launch in std::mem::take(&mut host.node.running).into_keys() {
            let outcome = Outcome::Unknown("the machine restarted".into());
            self.referee.on_end(self.now, launch, &outcome);
            host.ended.insert(launch, outcome);
        }
    }

    pub(super) fn restart_agents(&mut self) {
        for at in 0..self.machines.len() {
            let host = &mut self.machines[at];
            if host.down_until.take_if(|until| *until <= self.now).is_some() {
                let (core, effects) =
                    Agent::start(self.now + host.skew, host.settings.clone(), host.journal.clone());
                host.node.core = core;
                self.referee.on_restart(&host.name);
                self.carry_out_for_agent(at, effects);
            }
        }
    }

    pub(super) fn end_task(&mut self, at: usize, launch: LaunchId) {
        let host = &mut self.machines[at];
        let end = host.node.running.get(&launch).and_then(|it| it.end.clone());
        if let Some((_, outcome)) = end.filter(|&(time, _)| time <= self.now) {
            host.node.running.remove(&launch);
            self.referee.on_end(self.now, launch, &outcome);
            host.ended.insert(launch, outcome);
        }
    }

    pub(super) fn time_out(&mut self, at: usize, launch: LaunchId) {
        let host = &mut self.machines[at];
        if let Some(&(_, later)) = host.deadlines.get(&launch).filter(|(_, end)| *end > self.now) {
            self.agenda.add(later, (Party::Agent(at), Happening::TimeLimit(launch)));
        } else if let Some(time) = host.node.signal(self.now, launch, Seconds::new(1)) {
            host.timed_out.insert(launch);
            self.referee.on_time_limit(launch);
            self.agenda.add(time, (Party::Agent(at), Happening::TaskEnd(launch)));
        }
    }

    /// Each task there that would end by itself runs until about then instead.
    pub(super) fn prolong_tasks(&mut self, at: usize, until: Time) {
        for (&launch, running) in &mut self.machines[at].node.running {
            if let Some((time, Outcome::Exited(_))) = &mut running.end {
                *time = Time(until.0 - 30_000) + millis(self.rng.u64(..60_000));
                self.agenda.add(*time, (Party::Agent(at), Happening::TaskEnd(launch)));
            }
        }
    }

    pub(super) fn step_machine(&mut self, at: usize, happening: Happening) {
        match happening {
            Happening::Arrival(message) => {
                if let Message::Post(Post::Agent(_, message) | Post::AllAgents(message)) = *message
                    && self.machines[at].down_until.is_none()
                {
                    self.referee.on_command(self.now, &self.machines[at].name, &message);
                    self.feed_agent(at, Input::Message(message));
                }
            }
            Happening::Tick => {
                self.later(TICK, Party::Agent(at), Happening::Tick);
                let connected = self.network.is_connected(Party::Agent(at), self.now);
                if !std::mem::replace(&mut self.machines[at].was_connected, connected) && connected
                {
                    self.feed_agent(at, Input::Reconnected);
                }
                self.feed_agent(at, Input::Tick);
            }
            Happening::Written => self.work_off(at),
            Happening::TaskEnd(launch) => {
                if let Some(end) = self.machines[at].end_of(launch) {
                    self.feed_agent(at, Input::Launcher(vec![(launch, end)]));
                }
            }
            Happening::TimeLimit(_) => {}
        }
    }

    fn feed_agent(&mut self, at: usize, input: Input) {
        let host = &mut self.machines[at];
        if host.down_until.is_none() {
            let effects = host.node.core.handle(self.now + host.skew, input);
            self.carry_out_for_agent(at, effects);
        }
    }

    fn carry_out_for_agent(&mut self, at: usize, effects: Vec<Effect>) {
        for effect in effects {
            let Effect::Post(post) = effect else {
                self.referee.on_decision(self.now, &self.machines[at].name, &effect);
                if self.machines[at].work.is_empty() {
                    let slow = self.rng.u8(..10) == 0;
                    let took = millis(if slow { self.rng.u64(..500) } else { 1 });
                    self.later(took, Party::Agent(at), Happening::Written);
                }
                self.machines[at].work.push(effect);
                continue;
            };
            self.post(Party::Agent(at), post);
        }
    }

    fn work_off(&mut self, at: usize) {
        let (host, mut news) = (&mut self.machines[at], Vec::new());
        let mut work = std::mem::take(&mut host.work);
        // Now and then the agent dies between two steps.
        let dies = self.network.weather.loss > 0 && !work.is_empty() && self.rng.u8(..100) == 0;
        work.truncate(if dies { self.rng.usize(..work.len()) } else { work.len() });
        for effect in work {
            let mut end = None;
            match effect {
                Effect::Record(record) => {
                    if let Record::Kill { launch, order } = &record {
                        self.referee.on_kill(*launch, order);
                    }
                    if let Record::Extended { launch, limit } = record {
                        host.deadlines.entry(launch).and_modify(|it| it.1 = it.0 + limit);
                        self.tally
                            .entry("time limits extended")
                            .and_modify(|it| *it += 1)
                            .or_insert(1);
                    }
                    if let Record::Ended { status } = &record
                        && status.result.reason == Some(Reason::NotReached)
                    {
                        *self.tally.entry("tasks handed back").or_default() += 1;
                    }
                    host.journal.apply(record);
                }
                Effect::Start(launch) => {
                    let id = launch.allocation.launch;
                    self.referee.on_start(&host.name, &launch);
                    *self.tally.entry("tasks started").or_default() += 1;
                    *self.tally.entry("tasks started ahead").or_default() +=
                        u64::from(launch.is_ahead);
                    news.push((id, Progress::Started));
                    if let Some(limit) = launch.allocation.time_limit {
                        let timer = (Party::Agent(at), Happening::TimeLimit(id));
                        self.agenda.add(self.now + limit, timer);
                        host.deadlines.insert(id, (self.now, self.now + limit));
                    }
                    end = host.node.start(self.now, *launch).zip(Some(id));
                }
                Effect::Inquire(id) if host.node.running.contains_key(&id) => {
                    news.push((id, Progress::Started))
                }
                Effect::Inquire(id) => {
                    let never = || Progress::Ended(Outcome::NeverStarted.into());
                    news.push((id, host.end_of(id).unwrap_or_else(never)));
                }
                Effect::Kill { launch, grace, .. } => {
                    end = host.node.signal(self.now, launch, grace).zip(Some(launch))
                }
                Effect::Forget(launch) => drop(host.ended.remove(&launch)),
                _ => {}
            }
            if let Some((time, launch)) = end {
                self.agenda.add(time, (Party::Agent(at), Happening::TaskEnd(launch)));
            }
        }
        if dies {
            self.count("agents crashed in mid-write");
            self.crash_agent(at, millis(500));
        } else if !news.is_empty() {
            self.feed_agent(at, Input::Launcher(news));
        }
    }
}
