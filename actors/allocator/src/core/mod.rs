//! The allocator's logic: `handle(now, input) -> posts`, with no clock, I/O or unseeded randomness.
//!
//! The `on_*` modules take in events, [`schedule`] then hands out what has become possible, and
//! [`review`] does what can be done for the requests that still wait.

mod access;
mod agent;
mod attention;
mod budget;
mod classic;
mod fleet;
mod framework;
mod glance;
mod gpus;
mod headroom;
mod holds;
mod ledger;
mod maps;
mod offers;
mod on_agent;
mod on_framework;
mod on_peer;
mod on_query;
mod openings;
mod packing;
mod places;
mod queue;
mod quota;
mod reclaim;
mod review;
mod room;
mod roster;
mod schedule;
mod shares;
mod silence;
mod supply;
mod survey;
mod usage;
mod waiters;
mod window;

use std::cell::OnceCell;
use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bus_schema::internal::timing::{AGENT_HEARTBEAT, RECOVERY};
use bus_schema::internal::{
    Capacity, Digest, Epoch, Post, RoleTable, ShardId, ShardNews, ShardRun, Time, ToAgent, ToProxy,
    ToShard,
};
use bus_schema::{AgentName, FrameworkId, Seconds};
use slab::Slab;

use self::budget::Budget;
use self::fleet::{AgentKey, Fleet};
use self::framework::{Framework, FrameworkKey, Request, RequestKey, Turn};
use self::holds::HOLD_SCANS_A_TICK;
use self::ledger::Ledger;
use self::maps::Lookup;
use self::offers::Offers;
use self::on_peer::Digested;
use self::packing::Mix;
use self::quota::Scope;
use self::room::{Frontier, Room};
use self::roster::Roster;
pub use self::roster::{RosterChange, RosterRecord};
use self::supply::Withholding;
use self::usage::Accounts;
use self::waiters::QuotaLine;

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
    /// Until when the agents that it expects may still be reporting in.
    recovers_until: Time,
    /// No agent can have been silent for too long before this.
    next_silence: Time,
    mix: Mix,
    accounts: Accounts,
    offers: Offers,

    frameworks: Slab<Framework>,
    framework_keys: Lookup<FrameworkId, FrameworkKey>,
    requests: Slab<Request>,
    /// Requests of frameworks that are not launching, by whose turn it is. They are not served from the
    /// fair queue, where their empty shares would put them all ahead of every busy framework.
    rotation: BTreeSet<(Turn, RequestKey)>,
    turns_given: i64,
    /// Requests with something left to ask, by when they are next looked at.
    reviews: BTreeSet<(Time, RequestKey)>,
    /// Requests for which agents are held.
    holders: BTreeSet<RequestKey>,
    hold_scans_left: u64,
    quota_lines: BTreeMap<Scope, QuotaLine>,
    /// The last few waiters beside guarantees that were found to bar others, each with the kind.
    barring_waiters: VecDeque<(RequestKey, usize)>,
    filter_ends: BTreeSet<(Time, FrameworkKey, AgentKey)>,
    pause_ends: BTreeSet<(Time, FrameworkKey)>,
    /// Agents that came back declined and have not been through the scheduler since.
    passed_on: BTreeSet<AgentKey>,
    /// Something other than freed resources may have made an offer possible.
    stirred: bool,
    /// Even if offers are paced, it is time to serve the frameworks that have few. Finding those
    /// costs too much to do at every input.
    few_offers_due: bool,
    /// Every waiting request has been tried on what was freed up to this stamp.
    settled: u64,
    /// The room on those agents. Headroom moves, so it is kept only until the next tick.
    frontier: OnceCell<Frontier>,
    /// While many agents have gained something at once: the most room on any, up to a stamp.
    windfall: Option<(u64, Room)>,
    withholding: Withholding,

    last_launch: Option<Time>,
    last_lapse: Option<Time>,
    busy_classic_requests: usize,
    waiting_gpu_requests: usize,

    /// Their usage is in `accounts`.
    peers: BTreeMap<ShardId, Digest>,
    peers_capacity: Capacity,
    digest_sent: Digested,
    budget: Budget,
    /// Kept by the first shard only.
    ledger: Ledger,
    next_timeouts: Time,
    epoch_to_pass: Option<Epoch>,
    /// The highest epoch of the proxies' lease that it has heard of.
    proxies: Epoch,
    /// Every agent has said that it has seen this one.
    proxies_seen_by_all: Epoch,

    news: BTreeMap<FrameworkKey, ShardNews>,
    news_has_outlooks: bool,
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
            recovers_until: run.started + RECOVERY,
            next_silence: Time(0),
            mix: Mix::default(),
            accounts: Accounts::default(),
            offers: Offers::default(),
            frameworks: Slab::new(),
            framework_keys: Lookup::default(),
            requests: Slab::new(),
            rotation: BTreeSet::new(),
            turns_given: 0,
            reviews: BTreeSet::new(),
            holders: BTreeSet::new(),
            hold_scans_left: HOLD_SCANS_A_TICK,
            quota_lines: BTreeMap::new(),
            barring_waiters: VecDeque::new(),
            filter_ends: BTreeSet::new(),
            pause_ends: BTreeSet::new(),
            passed_on: BTreeSet::new(),
            stirred: false,
            few_offers_due: false,
            settled: 0,
            frontier: OnceCell::new(),
            windfall: None,
            withholding: Withholding::default(),
            last_launch: None,
            last_lapse: None,
            busy_classic_requests: 0,
            waiting_gpu_requests: 0,
            peers: BTreeMap::new(),
            peers_capacity: Capacity::default(),
            digest_sent: Digested::default(),
            budget: Budget::default(),
            ledger: Ledger::default(),
            next_timeouts: run.started,
            epoch_to_pass: None,
            proxies: Epoch(0),
            proxies_seen_by_all: Epoch(0),
            news: BTreeMap::new(),
            news_has_outlooks: false,
            posts: vec![Post::AllAgents(ToAgent::RollCall { from: run, shards })],
        };
        allocator.adopt_roles(roles);
        allocator
    }

    pub fn handle(&mut self, now: Time, input: Input) -> Vec<Post> {
        self.handle_all(now, [input])
    }

    /// As [`Self::handle`] for each in turn, but what is for one proxy or the ledger goes together.
    pub fn handle_all(&mut self, now: Time, inputs: impl IntoIterator<Item = Input>) -> Vec<Post> {
        let mut ticked = false;
        for input in inputs {
            // A proxy reads a message's outlooks last, and would take them to allow for later offers.
            if self.news_has_outlooks {
                self.post_news();
            }
            ticked |= matches!(input, Input::Tick { .. });
            self.take_in(now, input);
        }
        self.request_budget(ticked);
        if ticked {
            self.send_digest();
        }
        self.post_news();
        std::mem::take(&mut self.posts)
    }

    fn take_in(&mut self, now: Time, input: Input) {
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
            Input::Message(ToShard::Digest(digest)) => self.on_digest(digest, true),
            Input::Message(ToShard::DigestChange(digest)) => self.on_digest(digest, false),
            Input::Message(ToShard::BudgetRequest(request)) => {
                self.on_budget_request(request, None)
            }
            Input::Message(ToShard::BudgetChange { since, request }) => {
                self.on_budget_request(request, Some(since))
            }
            Input::Message(ToShard::BudgetVerdict(verdict)) => self.on_budget_verdict(verdict),
            Input::Message(ToShard::Roles(table)) => self.adopt_roles(table),
            Input::Stored(names) => self.on_stored(names),
            Input::Tick { .. } => self.on_tick(),
        }
        self.refresh_capacity(ticked);
        self.schedule();
        if self.review_due_requests() {
            self.schedule();
        }
    }

    /// An epoch, higher than this allocator's, that its agents have seen. They refuse its launches.
    pub fn superseded_by(&self) -> Option<Epoch> {
        self.epoch_to_pass
    }

    fn on_tick(&mut self) {
        self.frontier.take();
        (self.few_offers_due, self.hold_scans_left) = (true, HOLD_SCANS_A_TICK);
        self.check_fence();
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

    fn post_news(&mut self) {
        /// Offers list an agent's GPUs and attributes, and a batch of them must fit one message.
        const GRANTS_AT_ONCE: usize = 100;
        self.news_has_outlooks = false;
        while let Some((key, mut news)) = self.news.pop_first() {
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
    }
}

/// A count of slots for the wire.
fn clamp(count: u64) -> u32 {
    u32::try_from(count).unwrap_or(u32::MAX)
}
