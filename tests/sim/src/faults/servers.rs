//! Server processes, the leases that start and stop them, and the store.

use std::collections::BTreeMap;

use bus_schema::internal::timing::LEASE_SILENCE;
use bus_schema::internal::{Epoch, Post, RoleTable, ShardId, ShardRun, Time};
use bus_schema::v1::JobId;
use bus_schema::{AgentName, FrameworkId, Seconds};
use tender_allocator::{Allocator, Input, RosterChange, RosterRecord, TICK};
use tender_batch::core::Entry;
use tender_framework_proxy::Record;

use super::cluster::{Cluster, Happening};
use super::jobs::Batch;
use super::millis;
use super::network::{Message, Party};
use super::proxies::ProxyServer;

/// How far a server's clock may be ahead of another's.
const SKEW_MS: u64 = 2000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Duty {
    Shard(ShardId),
    Proxies,
    Batch,
}

impl Duty {
    pub fn all(shards: u16) -> impl Iterator<Item = Duty> {
        ShardId::all(shards).map(Self::Shard).chain([Self::Proxies, Self::Batch])
    }
}

#[derive(Default)]
pub struct Store {
    pub roles: RoleTable,
    pub roster: BTreeMap<AgentName, RosterRecord>,
    pub frameworks: BTreeMap<FrameworkId, Record>,
    pub jobs: Vec<(JobId, Entry)>,
    /// Each lease's epoch, and its holder.
    pub leases: BTreeMap<Duty, (Epoch, usize)>,
    /// It is electing a leader until then.
    pub away_until: Time,
}

pub enum Actor {
    /// With the changes that are on their way to the store.
    Allocator(Box<Allocator>, Vec<RosterChange>),
    Proxies(ProxyServer),
    Batch(Box<Batch>),
    Gone,
}

pub struct Server {
    pub duty: Duty,
    pub actor: Actor,
    skew: Seconds,
    last_beat: Time,
}

impl Cluster {
    pub(super) fn start_server(&mut self, duty: Duty) {
        let (at, skew) = (self.servers.len(), millis(self.rng.u64(..SKEW_MS)));
        let lease = self.store.leases.entry(duty).or_default();
        *lease = (Epoch(lease.0.0 + 1), at);
        let (epoch, started) = (lease.0, self.now + skew);
        let actor = match duty {
            Duty::Shard(shard) => {
                let (run, roles) = (ShardRun { shard, epoch, started }, self.store.roles.clone());
                let mut core = Allocator::new(run, self.shards, roles, self.rng.u64(..));
                core.expect_agents(self.store.roster.clone().into_iter());
                Actor::Allocator(Box::new(core), Vec::new())
            }
            Duty::Proxies => {
                Actor::Proxies(ProxyServer::restore(&self.store, self.shards, started, epoch))
            }
            Duty::Batch => Actor::Batch(Box::new(Batch::replay(&self.store))),
        };
        self.trace(|| format!("Server({at}) takes {duty:?} at {epoch:?}"));
        self.servers.push(Server { duty, actor, skew, last_beat: self.now });
        self.later(millis(0), Party::Server(at), Happening::Tick);
    }

    pub(super) fn clock_of(&self, server: usize) -> Time {
        self.now + self.servers[server].skew
    }

    pub(super) fn holder(&self, duty: Duty) -> usize {
        self.store.leases[&duty].1
    }

    pub(super) fn holds_lease(&self, server: usize) -> bool {
        self.holder(self.servers[server].duty) == server
    }

    /// The live processes with such a duty, whether or not they still hold its lease.
    pub(super) fn servers_with(&self, duty: impl Fn(Duty) -> bool) -> Vec<Party> {
        let servers = self.servers.iter().enumerate();
        let live = servers.filter(|(_, it)| duty(it.duty) && !matches!(it.actor, Actor::Gone));
        live.map(|(at, _)| Party::Server(at)).collect()
    }

    pub(super) fn servers_for(&self, post: &Post) -> Vec<Party> {
        self.servers_with(|duty| match post {
            Post::Shard(shard, _) => duty == Duty::Shard(*shard),
            Post::AllShards(_) => matches!(duty, Duty::Shard(_)),
            _ => duty == Duty::Proxies,
        })
    }

    /// A holder acts until it hears a successor, and has one after three seconds of its own silence.
    pub(super) fn check_leases(&mut self) {
        for party in self.servers_with(|_| true) {
            let Party::Server(at) = party else { continue };
            if self.paused.contains_key(&party) {
                continue;
            }
            if self.network.can_speak(party, self.now) {
                self.servers[at].last_beat = self.now;
            }
            if !self.holds_lease(at) && self.network.can_hear(party, self.now) && self.rng.bool() {
                self.count("servers that acted past their lease");
                self.servers[at].actor = Actor::Gone;
            }
        }
        for duty in Duty::all(self.shards) {
            let silent = self.now
                >= self.servers[self.holder(duty)].last_beat + Seconds::from(LEASE_SILENCE);
            if silent && self.now >= self.store.away_until {
                self.count("failovers");
                self.start_server(duty);
            }
        }
    }

    pub(super) fn begin_write(&mut self, server: usize) {
        let took = millis(if self.rng.u8(..10) == 0 { self.rng.u64(..500) } else { 1 });
        let at = self.now.max(self.store.away_until) + took;
        self.agenda.add(at, (Party::Server(server), Happening::Written));
    }

    pub(super) fn step_server(&mut self, at: usize, happening: Happening) {
        if matches!(self.servers[at].actor, Actor::Gone) {
            return;
        }
        match happening {
            Happening::Tick => self.later(TICK, Party::Server(at), Happening::Tick),
            // The store takes nothing from a server that was replaced.
            Happening::Written if !self.holds_lease(at) => return,
            _ => {}
        }
        match self.servers[at].duty {
            Duty::Shard(_) => self.step_allocator(at, happening),
            Duty::Proxies => self.step_proxies(at, happening),
            Duty::Batch => self.step_batch(at, happening),
        }
    }

    pub(super) fn step_allocator(&mut self, at: usize, happening: Happening) {
        let (party, clock) = (Party::Server(at), self.clock_of(at));
        let queued = match happening {
            Happening::Arrival(_) => self.posts_queued_for(party),
            _ => Vec::new(),
        };
        let Actor::Allocator(core, writing) = &mut self.servers[at].actor else { return };
        let input = match happening {
            Happening::Arrival(message) => match *message {
                Message::Post(Post::Shard(_, it) | Post::AllShards(it)) => Input::Message(it),
                _ => return,
            },
            Happening::Written => {
                let names = writing.iter().map(|(name, _)| name.clone()).collect();
                for (name, record) in writing.drain(..) {
                    self.referee.on_roster(self.now, &name, record.as_ref());
                    match record {
                        Some(record) => self.store.roster.insert(name, record),
                        None => self.store.roster.remove(&name),
                    };
                }
                Input::Stored(names)
            }
            _ => Input::Tick { connected: self.network.is_connected(party, self.now) },
        };
        let queued = queued.into_iter().filter_map(|post| match post {
            Post::Shard(_, it) | Post::AllShards(it) => Some(Input::Message(it)),
            _ => None,
        });
        let posts = core.handle_all(clock, [input].into_iter().chain(queued));
        let was_idle = writing.is_empty();
        if was_idle {
            *writing = core.take_roster_changes();
        }
        let begins_write = was_idle && !writing.is_empty();
        if let Some(epoch) = core.superseded_by() {
            self.servers[at].actor = Actor::Gone;
            let lease = self.store.leases.entry(self.servers[at].duty).or_default();
            lease.0 = lease.0.max(epoch);
        }
        if begins_write {
            self.begin_write(at);
        }
        posts.into_iter().for_each(|post| self.post(party, post));
    }
}
