//! One count of a framework's launches: each shard lists the agents that may have any, a page at a
//! time, and each of those sends all that it has.

use std::collections::{BTreeMap, BTreeSet};

use bus_schema::internal::timing::ARRIVALS_END_AFTER;
use bus_schema::internal::{AgentPageQuery, CountPart, ShardId, Time};
use bus_schema::{AgentName, Seconds};

/// Offers wait for the first answers, so it asks often at first.
pub(super) const FIRST_PAUSE: Seconds = Seconds::from_millis(100);
/// After a failover all proxies ask at once, and whole lists of questions would overflow every queue.
/// So each awaits an eighth of its agents at a time, or this many if that is more.
const AWAITED_AT_LEAST: usize = 32;
const TURNS: usize = 8;
/// Counts that run side by side all end late, so one of more agents than that waits for its go. Until its
/// lists are whole, or for the first of these times, it leaves the servers to the agents that register.
const LINES_UP_BY: Seconds = Seconds::new(2);
const GOES_BY: Seconds = Seconds::new(5);

/// The way through one shard's list.
#[derive(Clone, Default)]
pub(super) struct Listing {
    pub after: Option<AgentName>,
    /// Some page came while an agent had yet to register, so the list is to be read again.
    pub partial: bool,
    pub done: bool,
}

#[derive(Default)]
pub(super) struct Answer {
    pub asked: Option<Time>,
    /// It was asked, and is not yet overdue.
    pub is_awaited: bool,
    pub parts: Parts,
}

/// What has come of an agent's latest answer to [`bus_schema::internal::ToAgent::Count`].
#[derive(Default)]
pub(super) struct Parts {
    round: Time,
    indexes: BTreeSet<u32>,
}

impl Parts {
    /// Tells whether this part makes its answer whole.
    pub fn add(&mut self, part: CountPart) -> bool {
        if part.round > self.round {
            *self = Self { round: part.round, indexes: BTreeSet::new() };
        }
        self.indexes.extend((part.round == self.round).then_some(part.index));
        part.round == self.round && self.indexes.len() >= part.parts as usize
    }
}

pub(super) struct Count {
    round: u64,
    pub began: Time,
    pub next_turn: Time,
    pub listings: Vec<Listing>,
    pub uncounted: BTreeMap<AgentName, Answer>,
    pub counted: BTreeSet<AgentName>,
    pub awaited: usize,
    pub found_any: bool,
    /// It read some list while a replaced proxy could still add to it. That does for making offers.
    pub was_early: bool,
    pub last_answer: Time,
    /// It does not wait for agents that have yet to register with the only allocators that we have known.
    pub skips_absent: bool,
    pub may_go: bool,
}

impl Count {
    pub fn new(shards: usize, round: u64, now: Time) -> Self {
        Self {
            round,
            began: now,
            next_turn: now,
            listings: vec![Listing::default(); shards],
            uncounted: BTreeMap::new(),
            counted: BTreeSet::new(),
            awaited: 0,
            found_any: false,
            was_early: false,
            last_answer: Time(0),
            skips_absent: false,
            may_go: true,
        }
    }

    pub fn start_again(&mut self, now: Time, skips_absent: bool) {
        *self = Self {
            // Any acks that it is to confirm leave first.
            next_turn: now + FIRST_PAUSE,
            skips_absent,
            ..Self::new(self.listings.len(), now.0.max(self.round + 1), now)
        };
    }

    pub fn is_complete(&self) -> bool {
        self.uncounted.is_empty() && self.listings.iter().all(|listing| listing.done)
    }

    pub fn next_turn(&self) -> Option<Time> {
        (!self.is_complete()).then_some(self.next_turn)
    }

    pub fn query_for(&self, shard: ShardId) -> Option<AgentPageQuery> {
        let listing = self.listings.get(usize::from(shard.0)).filter(|listing| !listing.done)?;
        Some(AgentPageQuery { round: self.round, after: listing.after.clone() })
    }

    pub fn most_awaited(&self) -> usize {
        AWAITED_AT_LEAST.max((self.uncounted.len() + self.counted.len()) / TURNS)
    }

    fn is_large(&self) -> bool {
        self.uncounted.len() + self.counted.len() > AWAITED_AT_LEAST
    }

    /// Whether it has many agents to ask, and is ready to.
    pub fn needs_a_go(&self, now: Time) -> bool {
        let is_ready = self.listings.iter().all(|it| it.done) || now >= self.began + LINES_UP_BY;
        self.is_large() && self.awaited < self.uncounted.len() && is_ready
    }

    /// Stops waiting for those that are overdue, and names them. None is while others still answer, since
    /// asking again would add to a backlog.
    pub fn take_overdue(&mut self, now: Time) -> Vec<AgentName> {
        let mut overdue = Vec::new();
        for (agent, answer) in self.uncounted.iter_mut().filter(|(_, it)| it.is_awaited) {
            if answer.asked.is_some_and(|at| now >= at.max(self.last_answer) + ARRIVALS_END_AFTER) {
                answer.is_awaited = false;
                overdue.push(agent.clone());
            }
        }
        self.awaited -= overdue.len();
        overdue
    }

    /// As many as there is room to await, the longest unasked first.
    pub fn next_to_ask(&mut self, now: Time) -> Vec<AgentName> {
        if self.is_large() && !self.may_go && now < self.began + GOES_BY {
            return Vec::new();
        }
        let room = self.most_awaited().saturating_sub(self.awaited);
        let mut due: Vec<_> = self.uncounted.iter_mut().filter(|(_, it)| !it.is_awaited).collect();
        due.sort_by_key(|(_, answer)| answer.asked);
        due.truncate(room);
        self.awaited += due.len();
        let ask = |(agent, answer): (&AgentName, &mut Answer)| {
            answer.asked = Some(now);
            answer.is_awaited = true;
            agent.clone()
        };
        due.into_iter().map(ask).collect()
    }
}
