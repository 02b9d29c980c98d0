//! The processes of one cluster, and the loop that runs them.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use bus_schema::Seconds;
use bus_schema::internal::{LaunchId, Post, Time};
use fastrand::Rng;

use super::agents::Host;
use super::framework::Framework;
use super::jobs::Submitter;
use super::network::{Message, Network, Party};
use super::referee::Referee;
use super::servers::{Duty, Server, Store};
use super::{Tally, millis, workload};
use crate::agenda::{Agenda, START};

/// How often leases are looked at.
const LEASE_CHECK: Seconds = Seconds::from_millis(250);

#[derive(Debug)]
pub enum Happening {
    Arrival(Box<Message>),
    Tick,
    /// A write to the store or to the journal is done.
    Written,
    TaskEnd(LaunchId),
    /// The launcher's own clock has reached the task's time limit.
    TimeLimit(LaunchId),
}

pub struct Cluster {
    pub now: Time,
    pub rng: Rng,
    pub agenda: Agenda<(Party, Happening)>,
    pub network: Network,
    pub store: Store,
    pub shards: u16,
    /// Every server process there has been, each with one duty.
    pub servers: Vec<Server>,
    pub machines: Vec<Host>,
    /// The machine that is drained for good once the storm is over.
    pub drained: Option<usize>,
    /// When servers crash during a long outage, which outlasts the storm.
    pub late_crash: Option<Time>,
    pub frameworks: Vec<Framework>,
    pub submitter: Submitter,
    /// Frozen processes: until when, and what has piled up for them.
    pub paused: BTreeMap<Party, (Time, Vec<Happening>)>,
    pub referee: Referee,
    pub tally: Tally,
    next_lease_check: Time,
    traces: bool,
}

impl Cluster {
    pub fn random(seed: u64, traces: bool) -> Result<Self> {
        let mut rng = Rng::with_seed(seed);
        let mut cluster = Self {
            now: START,
            shards: rng.u16(1..=3),
            rng,
            agenda: Agenda::default(),
            network: Network::default(),
            store: Store::default(),
            servers: Vec::new(),
            machines: Vec::new(),
            drained: None,
            late_crash: None,
            frameworks: Vec::new(),
            submitter: Submitter::default(),
            paused: BTreeMap::new(),
            referee: Referee::default(),
            tally: Tally::new(),
            next_lease_check: START,
            traces,
        };
        let machines = workload::machines(&mut cluster.rng);
        cluster.drained = (cluster.rng.u8(..4) == 0).then_some(machines.len() - 1);
        let staying = &machines[..cluster.drained.unwrap_or(machines.len())];
        cluster.store.roles = workload::roles(&mut cluster.rng, staying)?;
        cluster.trace(|| format!("ROLES {:?}", cluster.store.roles));
        Duty::all(cluster.shards).for_each(|duty| cluster.start_server(duty));
        machines.into_iter().try_for_each(|machine| cluster.add_machine(machine))?;
        (0..cluster.rng.usize(1..=3)).try_for_each(|_| cluster.add_framework())?;
        Ok(cluster)
    }

    pub fn count(&mut self, what: &'static str) {
        *self.tally.entry(what).or_default() += 1;
    }

    pub fn trace(&self, line: impl FnOnce() -> String) {
        if self.traces {
            eprintln!("{:>8} {}", self.now.since(START).as_millis(), line());
        }
    }

    pub fn later(&mut self, span: Seconds, party: Party, happening: Happening) {
        self.agenda.add(self.now + span, (party, happening));
    }

    pub fn run_for(&mut self, span: Seconds) -> Result<()> {
        let end = self.now + span;
        while self.now < end {
            if self.now >= self.next_lease_check {
                self.next_lease_check = self.now + LEASE_CHECK;
                self.thaw();
                self.check_leases();
                self.restart_agents();
                self.network.blocks.retain(|block| self.now < block.until);
            }
            let until = end.min(self.next_lease_check);
            let due = self.agenda.next_time().filter(|&at| at <= until);
            self.now = self.now.max(due.unwrap_or(until));
            if let Some((_, (party, happening))) = due.and_then(|_| self.agenda.pop()) {
                self.happen(party, happening);
            }
            if let Some(violation) = self.referee.first_violation() {
                bail!("after {} ms, {violation}", self.now.since(START).as_millis());
            }
        }
        Ok(())
    }

    /// Half of the time, the other posts that have reached a server, which takes them in with the first.
    pub fn posts_queued_for(&mut self, party: Party) -> Vec<Post> {
        if self.rng.bool() {
            return Vec::new();
        }
        let queued = self.agenda.take_due(self.now, |(to, happening)| {
            *to == party
                && matches!(happening, Happening::Arrival(it) if matches!(**it, Message::Post(_)))
        });
        let mut posts = Vec::new();
        for (_, happening) in queued {
            self.trace(|| format!("-> {party:?} {happening:?}, with the last"));
            self.count("messages taken in together");
            if let Happening::Arrival(message) = happening
                && let Message::Post(post) = *message
            {
                posts.push(post);
            }
        }
        posts
    }

    fn thaw(&mut self) {
        let now = self.now;
        let thawed: Vec<_> = self.paused.extract_if(.., |_, (until, _)| *until <= now).collect();
        for (party, (_, backlog)) in thawed {
            backlog.into_iter().for_each(|happening| self.later(millis(0), party, happening));
        }
    }

    fn happen(&mut self, party: Party, happening: Happening) {
        // Tasks are not frozen with their agent.
        match (party, &happening) {
            (Party::Agent(at), Happening::TaskEnd(launch)) => self.end_task(at, *launch),
            (Party::Agent(at), Happening::TimeLimit(launch)) => return self.time_out(at, *launch),
            _ => {}
        }
        if let Some((_, backlog)) = self.paused.get_mut(&party) {
            return backlog.push(happening);
        }
        if !matches!(happening, Happening::Tick) {
            self.trace(|| format!("-> {party:?} {happening:?}"));
        }
        match party {
            Party::Server(at) => self.step_server(at, happening),
            Party::Agent(at) => self.step_machine(at, happening),
            Party::Framework(at) => self.step_framework(at, happening),
        }
    }
}
