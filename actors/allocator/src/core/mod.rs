//! The allocator's logic: `handle(now, input) -> posts`, with no clock, I/O or unseeded randomness.
//!
//! The `on_*` modules take in events, [`schedule`] then hands out what has become possible, and
//! [`review`] does what can be done for the requests that still wait.

mod access;
mod agent;
mod budget;
mod classic;
mod fleet;
mod framework;
mod gpus;
mod headroom;
mod holds;
mod ledger;
mod offers;
mod on_agent;
mod on_framework;
mod on_peer;
mod on_query;
mod packing;
mod quota;
mod reclaim;
mod review;
mod roster;
mod schedule;
mod shares;
mod silence;
mod survey;
mod usage;
mod window;

use std::collections::{BTreeMap, BTreeSet};

use bus_schema::internal::timing::AGENT_HEARTBEAT;
use bus_schema::internal::{
    Digest, Epoch, Post, RoleTable, ShardId, ShardNews, ShardRun, Time, ToAgent, ToProxy, ToShard,
};
use bus_schema::{AgentName, FrameworkId, RoleName, Seconds};
use slab::Slab;

use self::budget::Budget;
use self::fleet::{AgentKey, Fleet};
use self::framework::{Framework, FrameworkKey, Request, RequestKey, Turn};
use self::ledger::Ledger;
use self::offers::Offers;
use self::packing::Mix;
use self::roster::Roster;
pub use self::roster::{RosterChange, RosterRecord};
use self::usage::Accounts;

/// How often [`Input::Tick`] is due. It drives timeouts and digests; offers never wait for it.
pub const TICK: Seconds = Seconds::from_millis(100);

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "nearly every input is a message")]
pub enum Input {
    Message(ToShard),
    /// The store has these agents' records, as [`Allocator::take_roster_changes`] last gave them.
    Stored(Vec<AgentName>),
    Tick {
        /// Whether it can hear the bus.
        connected: bool,
    },
}

/// One shard of the cluster: its agents, the demand on them, and its open offers.
pub struct Allocator {
    run: ShardRun,
    shards: u16,
    now: Time,
    rng: fastrand::Rng,

    fleet: Fleet,
    roster: Roster,
    /// As [`Digest::agents`].
    census: (u32, u32),
    /// The last time at which most agents were silent. Their time to be lost counts from then.
    blackout: Time,
    /// It was paused or cut off, and may have a successor that knows of more launches.
    doubted_until: Time,
    mix: Mix,
    accounts: Accounts,
    offers: Offers,

    frameworks: Slab<Framework>,
    framework_keys: BTreeMap<FrameworkId, FrameworkKey>,
    requests: Slab<Request>,
    /// Requests of frameworks that are not launching, by whose turn it is. They stay out of the fair
    /// queue, where their empty shares would put them all ahead of every busy framework.
    rotation: BTreeSet<(Turn, RequestKey)>,
    turns_given: i64,
    /// Requests with something left to ask, by when they are next looked at.
    reviews: BTreeSet<(Time, RequestKey)>,
    /// Requests for which agents are held.
    holders: BTreeSet<RequestKey>,
    /// Requests that wait for room under a role's limit, or (`None`) beside others' guarantees.
    quota_waiters: BTreeMap<Option<RoleName>, BTreeSet<RequestKey>>,
    filter_ends: BTreeSet<(Time, FrameworkKey, AgentKey)>,
    pause_ends: BTreeSet<(Time, FrameworkKey)>,
    /// Agents that came back declined and have not been through the scheduler since.
    passed_on: BTreeSet<AgentKey>,
    /// Something other than freed resources may have made an offer possible.
    stirred: bool,
    /// Every waiting request has been tried on what was freed up to this [`Fleet::newest`].
    settled: u64,

    last_launch: Option<Time>,
    last_lapse: Option<Time>,
    busy_classic_requests: usize,
    waiting_gpu_requests: usize,

    peers: BTreeMap<ShardId, Digest>,
    digest_sent: Option<(Time, Digest)>,
    budget: Budget,
    /// Kept by the first shard only.
    ledger: Ledger,
    next_timeouts: Time,
    epoch_to_pass: Option<Epoch>,

    news: BTreeMap<FrameworkKey, ShardNews>,
    posts: Vec<Post>,
}

impl Allocator {
    pub fn new(run: ShardRun, shards: u16, roles: RoleTable, seed: u64) -> Self {
        let mut allocator = Self {
            run,
            shards,
            now: run.started,
            rng: fastrand::Rng::with_seed(seed),
            fleet: Fleet::default(),
            roster: Roster::default(),
            census: (0, 0),
            blackout: Time(0),
            doubted_until: Time(0),
            mix: Mix::default(),
            accounts: Accounts::default(),
            offers: Offers::default(),
            frameworks: Slab::new(),
            framework_keys: BTreeMap::new(),
            requests: Slab::new(),
            rotation: BTreeSet::new(),
            turns_given: 0,
            reviews: BTreeSet::new(),
            holders: BTreeSet::new(),
            quota_waiters: BTreeMap::new(),
            filter_ends: BTreeSet::new(),
            pause_ends: BTreeSet::new(),
            passed_on: BTreeSet::new(),
            stirred: false,
            settled: 0,
            last_launch: None,
            last_lapse: None,
            busy_classic_requests: 0,
            waiting_gpu_requests: 0,
            peers: BTreeMap::new(),
            digest_sent: None,
            budget: Budget::default(),
            ledger: Ledger::default(),
            next_timeouts: run.started,
            epoch_to_pass: None,
            news: BTreeMap::new(),
            posts: vec![Post::AllAgents(ToAgent::RollCall { from: run, shards })],
        };
        allocator.adopt_roles(roles);
        allocator
    }

    pub fn handle(&mut self, now: Time, input: Input) -> Vec<Post> {
        let elapsed = now.since(self.now);
        self.now = self.now.max(now);
        // Nobody can be heard by an allocator that is itself paused or cut off.
        if elapsed > AGENT_HEARTBEAT || matches!(input, Input::Tick { connected: false }) {
            self.excuse_silence(elapsed);
        }
        let ticked = matches!(input, Input::Tick { .. });
        match input {
            Input::Message(ToShard::Agent(report)) => self.on_agent_report(report),
            Input::Message(ToShard::Framework(note)) => self.on_framework_note(note),
            Input::Message(ToShard::Digest(digest)) => self.on_digest(digest),
            Input::Message(ToShard::BudgetRequest(request)) => self.on_budget_request(request),
            Input::Message(ToShard::BudgetVerdict(verdict)) => self.on_budget_verdict(verdict),
            Input::Message(ToShard::Roles(table)) => self.adopt_roles(table),
            Input::Stored(names) => self.on_stored(names),
            Input::Tick { .. } => self.on_tick(),
        }
        self.refresh_capacity(ticked);
        self.schedule();
        self.review_due_requests();
        self.schedule();
        self.request_budget(ticked);
        if ticked {
            self.send_digest();
        }
        self.take_posts()
    }

    /// An epoch, higher than this allocator's, that its agents have seen. They refuse its launches.
    pub fn superseded_by(&self) -> Option<Epoch> {
        self.epoch_to_pass
    }

    fn on_tick(&mut self) {
        self.end_filters_and_pauses();
        self.recall_idle_excess();
        if self.now >= self.next_timeouts {
            self.next_timeouts = self.now + Seconds::new(1);
            self.time_out_agents();
            self.time_out_frameworks();
            self.time_out_offers();
            self.repeat_evictions();
        }
    }

    fn take_posts(&mut self) -> Vec<Post> {
        /// Offers list an agent's GPUs and attributes, and a batch of them must fit one message.
        const GRANTS_AT_ONCE: usize = 100;
        for (key, mut news) in std::mem::take(&mut self.news) {
            let Framework { id, term, .. } = &self.frameworks[key];
            let post = |news| {
                Post::Proxy(id.clone(), ToProxy::Shard { from: self.run, term: *term, news })
            };
            while news.grants.len() > GRANTS_AT_ONCE {
                let grants = news.grants.drain(..GRANTS_AT_ONCE).collect();
                self.posts.push(post(ShardNews { grants, ..ShardNews::default() }));
            }
            self.posts.push(post(news));
        }
        std::mem::take(&mut self.posts)
    }
}

/// A count of slots for the wire.
fn clamp(count: u64) -> u32 {
    u32::try_from(count).unwrap_or(u32::MAX)
}
