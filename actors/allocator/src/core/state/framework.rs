//! A framework, as a shard knows it.

use std::collections::{BTreeMap, BTreeSet};

use bus_schema::internal::{Epoch, Time};
use bus_schema::{FrameworkId, Resources, RoleName, WantId};

use crate::core::state::keys::{AgentKey, OfferKey, RequestKey};
use crate::core::state::window::Window;

/// Hides an agent from a framework until it ends or more than `free` is free there.
pub struct Filter {
    pub until: Time,
    pub free: Resources,
    /// The framework's count of revivals when it declined.
    pub revivals: u64,
}

/// What a classic framework has shown of its needs, since it declares none.
#[derive(Default)]
pub struct Habits {
    pub last_task: Option<Resources>,
    pub declined_since_launch: bool,
    /// It tried to put tasks without GPUs into headroom.
    pub ignores_headroom: bool,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Topic {
    Want(WantId),
    Classic(RoleName),
}

pub struct Framework {
    pub id: FrameworkId,
    pub term: u64,
    pub epoch: Epoch,
    pub seq: u64,
    pub heard: Time,
    /// The proxy's counts of changes, revivals and launches.
    pub counters: (u64, u64, u64),
    pub window: Window,
    pub habits: Habits,
    pub filters: BTreeMap<AgentKey, Filter>,
    /// The roles that it has revived by name, each with its count of revivals as of then.
    pub revived: BTreeMap<RoleName, u64>,
    pub requests: BTreeMap<Topic, RequestKey>,
    /// Its open offers: by their number on the wire, and those that have none yet.
    pub sent: BTreeMap<u64, OfferKey>,
    pub unsent: BTreeSet<OfferKey>,
}

impl Framework {
    pub fn new(id: FrameworkId, term: u64, now: Time) -> Self {
        Self {
            id,
            term,
            epoch: Epoch(0),
            seq: 0,
            heard: now,
            counters: (0, 0, 0),
            window: Window::default(),
            habits: Habits::default(),
            filters: BTreeMap::new(),
            revived: BTreeMap::new(),
            requests: BTreeMap::new(),
            sent: BTreeMap::new(),
            unsent: BTreeSet::new(),
        }
    }

    /// Its filter on an agent, unless the role was revived since.
    pub fn filter(&self, agent: AgentKey, role: &RoleName) -> Option<&Filter> {
        let filter = self.filters.get(&agent)?;
        self.revived.get(role).is_none_or(|&at| at <= filter.revivals).then_some(filter)
    }

    pub fn open_offers(&self) -> usize {
        self.sent.len() + self.unsent.len()
    }
}
