//! How a new proxy comes to know every launch of its predecessors.
//!
//! Each shard lists the agents that may have any, and each of those sends all that it has. Until that
//! is complete, no unknown task is called lost and no removal ends.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use bus_schema::internal::timing::RECOVERY;
use bus_schema::internal::{
    AgentPage, AgentPageQuery, CountPart, LaunchId, Post, ShardId, Status, Time, ToAgent,
};
use bus_schema::{AgentName, Seconds};

use super::{Effect, Proxy};

/// Offers wait for the first answers, so it asks often at first.
const FIRST_PAUSE: Seconds = Seconds::from_millis(100);
const LONGEST_PAUSE: Seconds = Seconds::new(2);
/// Agents are asked again once none has answered for so long. Asking sooner would add to a backlog.
const ANSWER_TIME: Seconds = Seconds::new(1);
const LONGEST_RECOVERY: Seconds = Seconds::new(60);
/// After a failover all proxies ask at once, and whole lists of questions would overflow every queue.
/// So each awaits an eighth of its agents at a time, or this many if that is more.
const AWAITED_AT_LEAST: usize = 32;
const TURNS: usize = 8;

/// The way through one shard's list.
#[derive(Clone, Default)]
struct Walk {
    after: Option<AgentName>,
    /// Some page came while an agent had yet to register, so the list is to be read again.
    partial: bool,
    done: bool,
}

#[derive(Default)]
struct Answer {
    asked: Option<Time>,
    /// It was asked, and is not yet overdue.
    is_awaited: bool,
    parts: Parts,
}

/// What has come of an agent's latest answer to [`ToAgent::Count`].
#[derive(Default)]
pub struct Parts {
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

pub struct Recount {
    round: u64,
    began: Time,
    next_step: Time,
    walks: Vec<Walk>,
    uncounted: BTreeMap<AgentName, Answer>,
    counted: BTreeSet<AgentName>,
    awaited: usize,
    found_any: bool,
    /// It read some list while a replaced proxy could still add to it. That does for making offers.
    pub was_early: bool,
    last_answer: Time,
    /// It does not wait for agents that have yet to register with the only allocators that we have known.
    pub skips_absent: bool,
    /// When all agents were asked at once, for the sake of those that no shard can list.
    broadcast: Option<Time>,
    withheld: BTreeMap<LaunchId, (AgentName, Status)>,
}

impl Recount {
    pub fn new(shards: usize, round: u64, now: Time) -> Self {
        Self {
            round,
            began: now,
            next_step: now,
            walks: vec![Walk::default(); shards],
            uncounted: BTreeMap::new(),
            counted: BTreeSet::new(),
            awaited: 0,
            found_any: false,
            was_early: false,
            last_answer: Time(0),
            skips_absent: false,
            broadcast: None,
            withheld: BTreeMap::new(),
        }
    }

    pub fn start_again(&mut self, now: Time, skips_absent: bool) {
        *self = Self {
            // Any acks that it is to confirm leave first.
            next_step: now + FIRST_PAUSE,
            withheld: std::mem::take(&mut self.withheld),
            skips_absent,
            ..Self::new(self.walks.len(), now.0.max(self.round + 1), now)
        };
    }

    pub fn is_complete(&self) -> bool {
        self.uncounted.is_empty() && self.walks.iter().all(|walk| walk.done)
    }

    pub fn found_any(&self) -> bool {
        self.found_any
    }

    pub fn next_step(&self) -> Option<Time> {
        (!self.is_complete()).then_some(self.next_step)
    }

    pub fn query_for(&self, shard: ShardId) -> Option<AgentPageQuery> {
        let walk = self.walks.get(usize::from(shard.0)).filter(|walk| !walk.done)?;
        Some(AgentPageQuery { round: self.round, after: walk.after.clone() })
    }

    fn most_awaited(&self) -> usize {
        AWAITED_AT_LEAST.max((self.uncounted.len() + self.counted.len()) / TURNS)
    }

    /// Stops waiting for those that are overdue, and names them.
    fn take_overdue(&mut self, now: Time) -> Vec<AgentName> {
        let mut overdue = Vec::new();
        for (agent, answer) in self.uncounted.iter_mut().filter(|(_, it)| it.is_awaited) {
            if answer.asked.is_some_and(|at| now >= at.max(self.last_answer) + ANSWER_TIME) {
                answer.is_awaited = false;
                overdue.push(agent.clone());
            }
        }
        self.awaited -= overdue.len();
        overdue
    }

    /// As many as there is room to await, the longest unasked first.
    fn next_to_ask(&mut self, now: Time) -> Vec<AgentName> {
        let room = self.most_awaited().saturating_sub(self.awaited);
        let mut due: Vec<_> = self.uncounted.iter_mut().filter(|(_, it)| !it.is_awaited).collect();
        due.sort_by_key(|(_, answer)| answer.asked);
        due.truncate(room);
        self.awaited += due.len();
        let ask = |(agent, answer): (&AgentName, &mut Answer)| {
            (answer.asked, answer.is_awaited) = (Some(now), true);
            agent.clone()
        };
        due.into_iter().map(ask).collect()
    }

    pub fn withhold(&mut self, agent: &AgentName, status: Status) {
        self.withheld.insert(status.allocation.launch, (agent.clone(), status));
    }
}

impl Proxy {
    /// A successor may have spent offers and launched tasks, and then no shard will answer us again.
    pub(super) fn suspect_successor(&mut self) {
        self.spent.has_gaps = true;
        self.recount.start_again(self.now, false);
    }

    pub(super) fn advance_recount(&mut self) {
        if self.is_vacant() || self.recount.next_step().is_none_or(|at| self.now < at) {
            return;
        }
        let pause = Seconds::from_millis(self.now.since(self.recount.began).as_millis() / 4);
        self.recount.next_step = self.now + pause.clamp(FIRST_PAUSE, LONGEST_PAUSE);
        for (link, walk) in self.links.iter_mut().zip(&self.recount.walks) {
            link.census |= !walk.done;
        }
        self.ask_uncounted();
    }

    fn ask_uncounted(&mut self) {
        self.recount.take_overdue(self.now).iter().for_each(|agent| self.report_missing(agent));
        for agent in self.recount.next_to_ask(self.now) {
            self.ask_to_count(agent);
        }
        // Silent agents may take up every turn for a while, which says nothing of the rest.
        if self.recount.uncounted.values().any(|answer| answer.asked.is_none()) {
            self.prolong_recovery(RECOVERY);
        }
    }

    pub(super) fn ask_to_count(&mut self, agent: AgentName) {
        let count =
            ToAgent::Count { framework: self.id.clone(), round: self.now, proxies: self.epoch };
        self.effects.push(Effect::Post(Post::Agent(agent, count)));
    }

    /// While a large cluster is still answering, offers would run past the wants' counts.
    fn prolong_recovery(&mut self, span: Seconds) {
        let longer = (self.now + span).min(self.recount.began + LONGEST_RECOVERY);
        self.recovering_until = self.recovering_until.map(|until| until.max(longer));
    }

    pub(super) fn on_holders(&mut self, shard: ShardId, all_heard: bool, page: Option<AgentPage>) {
        let Some(asked) = self.recount.query_for(shard) else { return };
        if page.as_ref().is_some_and(|page| page.query != asked) {
            return;
        }
        let is_exact = page.as_ref().is_some_and(|page| !page.inexact);
        let has_waited = is_exact || (self.has_broadcast_for(RECOVERY) && all_heard);
        // An absent agent has had nothing from this allocator, but may keep what an earlier one gave it.
        let started = page.as_ref().and_then(|page| page.started);
        let skips_absent = self.recount.skips_absent
            && !started.is_some_and(|started| self.tasks.had_offers_of_another_run(shard, started));
        let (at, recount) = (usize::from(shard.0), &mut self.recount);
        recount.was_early |= page.as_ref().is_some_and(|page| !page.fenced);
        let walk = &mut recount.walks[at];
        walk.partial |=
            !has_waited || page.as_ref().is_some_and(|page| !page.whole && !skips_absent);
        let (agents, more) = page.map(|page| (page.agents, page.more)).unwrap_or_default();
        walk.after = agents.last().filter(|_| more).cloned();
        walk.done = !more && !std::mem::take(&mut walk.partial);
        self.links[at].census |= more;
        for agent in agents.into_iter().filter(|agent| !recount.counted.contains(agent)) {
            recount.uncounted.entry(agent).or_default();
        }
        self.ask_uncounted();
        self.conclude_recount();
    }

    /// Agents with too many frameworks to list can only be asked all at once, and waited for.
    fn has_broadcast_for(&mut self, span: Seconds) -> bool {
        let at = *self.recount.broadcast.get_or_insert_with(|| {
            let recount = ToAgent::Recount { framework: self.id.clone() };
            self.effects.push(Effect::Post(Post::AllAgents(recount)));
            self.now
        });
        self.now >= at + span
    }

    pub(super) fn on_count_part(&mut self, agent: &AgentName, part: CountPart, found: bool) {
        self.doubts.hear_witness(agent, part);
        let asked = part.round >= self.recount.began;
        let Some(answer) = self.recount.uncounted.get_mut(agent).filter(|_| asked) else { return };
        self.recount.found_any |= found;
        if answer.parts.add(part) {
            self.strike_from_recount(agent);
        }
    }

    pub(super) fn strike_from_recount(&mut self, agent: &AgentName) {
        let Some(answer) = self.recount.uncounted.remove(agent) else { return };
        self.recount.counted.insert(agent.clone());
        self.recount.awaited -= usize::from(answer.is_awaited);
        self.recount.last_answer = self.now;
        self.prolong_recovery(ANSWER_TIME);
        let Recount { awaited, ref uncounted, .. } = self.recount;
        if awaited < uncounted.len() && awaited <= self.recount.most_awaited() / 2 {
            self.ask_uncounted();
        }
        self.conclude_recount();
    }

    fn conclude_recount(&mut self) {
        if !self.recount.is_complete() {
            return;
        }
        self.recount.counted.clear();
        self.end_recovery();
        if !self.doubts.is_empty() {
            self.take_census();
        }
        self.forget_if_removed();
    }

    pub(super) fn end_recovery(&mut self) {
        if self.recovering_until.take().is_none() {
            return;
        }
        let mut withheld: Vec<_> =
            std::mem::take(&mut self.recount.withheld).into_values().collect();
        withheld.sort_by_key(|(_, status)| Reverse(status.allocation.origin));
        withheld.into_iter().for_each(|(agent, status)| self.on_status(&agent, status));
        self.reconsider_all_wants();
    }
}
