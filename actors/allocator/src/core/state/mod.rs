//! The data of one shard. It decides nothing, and imports no other layer.

pub mod agent;
pub mod amounts;
pub mod arrivals;
pub mod fleet;
pub mod framework;
pub mod keys;
pub mod maps;
pub mod offers;
pub mod peers;
pub mod quotas;
pub mod request;
pub mod roster;
pub mod shares;
pub mod usage;
pub mod window;

use std::collections::{BTreeMap, BTreeSet};

use bus_schema::internal::timing::RECOVERY;
use bus_schema::internal::{Epoch, ShardRun, Time};
use bus_schema::{FrameworkId, Seconds};
use slab::Slab;

use self::arrivals::Arrivals;
use self::fleet::Fleet;
use self::framework::Framework;
use self::keys::{AgentKey, FrameworkKey, Scope};
use self::maps::Lookup;
use self::offers::{Budget, Offers};
use self::peers::Peers;
use self::request::{QuotaLine, Request, Waiting};
use self::roster::Roster;
use self::shares::Rules;
use self::usage::Accounts;

/// How often a tick is due. It drives timeouts and digests; offers never wait for it.
pub const TICK: Seconds = Seconds::from_millis(100);

pub struct State {
    pub run: ShardRun,
    pub shards: u16,
    pub now: Time,
    pub rng: fastrand::Rng,
    /// An epoch, higher than this allocator's, that its agents have seen.
    pub superseded_by: Option<Epoch>,

    pub fleet: Fleet,
    pub roster: Roster,
    pub silence: Silence,
    pub proxy_fence: ProxyFence,

    pub frameworks: Slab<Framework>,
    pub framework_keys: Lookup<FrameworkId, FrameworkKey>,
    pub requests: Slab<Request>,
    pub waiting: Waiting,
    pub quota_lines: BTreeMap<Scope, QuotaLine>,
    pub arrivals: Arrivals,

    pub offers: Offers,
    pub budget: Budget,
    /// When any offer was last used, and when one was last left to expire.
    pub last_launch: Option<Time>,
    pub last_lapse: Option<Time>,
    pub timeouts: Timeouts,

    pub accounts: Accounts,
    pub peers: Peers,
}

/// What goes into judging the agents that are not heard.
#[derive(Default)]
pub struct Silence {
    /// How many agents the shard has, and how many of them are silent.
    pub agent_counts: (u32, u32),
    /// An agent's time to be given up counts from then at the earliest.
    pub most_were_silent_at: Time,
    /// The allocator was paused or cut off, and may have a successor that knows of more launches.
    pub doubted_until: Time,
    /// Until when the agents that it expects may still be reporting in.
    pub recovers_until: Time,
    /// No agent can have been silent for too long before this.
    pub next_check: Time,
}

/// Keeps a proxy that was replaced from launching anything.
#[derive(Default)]
pub struct ProxyFence {
    /// The highest epoch of the proxies' lease that the shard has heard of.
    pub epoch: Epoch,
    /// Every agent has said that it has seen this one.
    pub seen_by_all: Epoch,
}

#[derive(Default)]
pub struct Timeouts {
    pub filter_ends: BTreeSet<(Time, FrameworkKey, AgentKey)>,
    pub pause_ends: BTreeSet<(Time, FrameworkKey)>,
    /// When silent agents, silent frameworks and old offers are next looked for.
    pub next_sweep: Time,
}

impl State {
    pub fn new(run: ShardRun, shards: u16, rules: Rules, seed: u64) -> Self {
        Self {
            run,
            shards,
            now: run.started,
            rng: fastrand::Rng::with_seed(seed),
            superseded_by: None,
            fleet: Fleet::default(),
            roster: Roster::default(),
            silence: Silence { recovers_until: run.started + RECOVERY, ..Silence::default() },
            proxy_fence: ProxyFence::default(),
            frameworks: Slab::new(),
            framework_keys: Lookup::default(),
            requests: Slab::new(),
            waiting: Waiting::default(),
            quota_lines: BTreeMap::new(),
            arrivals: Arrivals::default(),
            offers: Offers::default(),
            budget: Budget::default(),
            last_launch: None,
            last_lapse: None,
            timeouts: Timeouts { next_sweep: run.started, ..Timeouts::default() },
            accounts: Accounts::new(rules),
            peers: Peers::default(),
        }
    }
}

/// A count of slots for the wire.
pub fn clamp(count: u64) -> u32 {
    u32::try_from(count).unwrap_or(u32::MAX)
}
