//! How a new proxy comes to know every launch of its predecessors, and when an unknown task is lost.
//!
//! Until the count of launches is complete, no task that could be anywhere is called lost and no removal ends. A method
//! that returns `true` has just completed it.

mod count;
mod unknown;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use bus_schema::internal::timing::{ARRIVALS_END_AFTER, CENSUS_EVERY, LONGEST_RECOVERY, RECOVERY};
use bus_schema::internal::{
    AgentPage, AgentPageQuery, CountPart, LaunchId, Post, ShardId, Status, Time, ToAgent,
};
use bus_schema::limits::MAX_TASKS_PER_FRAMEWORK;
use bus_schema::v1::{AwaitedTask, Code, Problem};
use bus_schema::{AgentName, Seconds, TaskId};

pub use unknown::UnknownFate;

use self::count::{Count, FIRST_PAUSE};
use self::unknown::UnknownTasks;
use super::context::{Context, Outbox};
use super::demand::Links;

/// Between two rounds of questions. It grows with the time that the count has taken.
const LONGEST_PAUSE: Seconds = Seconds::new(2);

pub struct TaskRecovery {
    count: Count,
    /// Until then agents may still be reporting tasks, so no want's tasks can be counted.
    offers_resume_at: Option<Time>,
    /// Final statuses that came meanwhile.
    withheld: BTreeMap<LaunchId, (AgentName, Status)>,
    unknown: UnknownTasks,
    /// When the shards were last asked whether they hear all their agents, and their answers.
    census_asked: Option<Time>,
    census: BTreeMap<ShardId, bool>,
}

impl TaskRecovery {
    pub fn new(shards: usize, now: Time) -> Self {
        Self {
            count: Count::new(shards, now.0, now),
            offers_resume_at: None,
            withheld: BTreeMap::new(),
            unknown: UnknownTasks::default(),
            census_asked: None,
            census: BTreeMap::new(),
        }
    }

    /// For a proxy that replaces another.
    pub fn take_over(&mut self, term: u64, now: Time) {
        self.count = Count::new(self.shards(), term, now);
        self.offers_resume_at = Some(now + RECOVERY);
    }

    /// Makes a large count wait for [`Self::go`].
    pub fn line_up(&mut self) {
        self.count.may_go = false;
    }

    pub fn needs_a_go(&self, now: Time) -> bool {
        self.offers_resume_at.is_some() && self.count.needs_a_go(now)
    }

    pub fn go(&mut self, ctx: &Context, links: &mut Links, out: &mut Outbox) {
        self.count.may_go = true;
        self.ask_uncounted(ctx, links, out);
    }

    fn shards(&self) -> usize {
        self.count.listings.len()
    }

    /// With `skips_absent` it does not wait for agents that have yet to register with the only allocators
    /// that we have known.
    pub fn count_again(&mut self, now: Time, skips_absent: bool) {
        self.count.start_again(now, skips_absent);
    }

    pub fn skips_absent(&self) -> bool {
        self.count.skips_absent
    }

    pub fn is_complete(&self) -> bool {
        self.count.is_complete()
    }

    /// Whether an agent has answered this count with a launch.
    pub fn found_any(&self) -> bool {
        self.count.found_any
    }

    pub fn next_due(&self) -> Option<Time> {
        self.count.next_turn()
    }

    pub fn page_query_for(&self, shard: ShardId) -> Option<AgentPageQuery> {
        self.count.query_for(shard)
    }

    pub fn offers_resume_at(&self) -> Option<Time> {
        self.offers_resume_at
    }

    pub fn withhold(&mut self, agent: &AgentName, status: Status) {
        self.withheld.insert(status.allocation.launch, (agent.clone(), status));
    }

    /// `None` if offers had not stopped. Otherwise the statuses that were withheld, the latest launch first.
    pub fn resume_offers(&mut self) -> Option<Vec<(AgentName, Status)>> {
        self.offers_resume_at.take()?;
        self.count.may_go = true;
        let mut withheld: Vec<_> = std::mem::take(&mut self.withheld).into_values().collect();
        withheld.sort_by_key(|(_, status)| Reverse(status.allocation.origin));
        Some(withheld)
    }

    /// While a large cluster is still answering, offers would run past the wants' counts.
    fn put_off_offers(&mut self, now: Time, span: Seconds) {
        let later = (now + span).min(self.count.began + LONGEST_RECOVERY);
        self.offers_resume_at = self.offers_resume_at.map(|at| at.max(later));
    }

    /// Repeats what has had no answer, if that is due.
    pub fn go_on(&mut self, ctx: &Context, links: &mut Links, out: &mut Outbox) {
        if self.next_due().is_none_or(|at| ctx.now < at) {
            return;
        }
        let pause = Seconds::from_millis(ctx.now.since(self.count.began).as_millis() / 4);
        self.count.next_turn = ctx.now + pause.clamp(FIRST_PAUSE, LONGEST_PAUSE);
        for (shard, listing) in ShardId::all(u16::MAX).zip(&self.count.listings) {
            if !listing.done {
                links.ask_for_census(shard);
            }
        }
        self.ask_uncounted(ctx, links, out);
    }

    fn ask_uncounted(&mut self, ctx: &Context, links: &mut Links, out: &mut Outbox) {
        for agent in self.count.take_overdue(ctx.now) {
            links.report_missing(&agent);
        }
        for agent in self.count.next_to_ask(ctx.now) {
            ask_to_count(ctx, agent, out);
        }
        // Silent agents may take up every turn for a while, which says nothing of the rest.
        if self.count.uncounted.values().any(|answer| answer.asked.is_none()) {
            self.put_off_offers(ctx.now, RECOVERY);
        }
    }

    /// `knew_another` tells whether we have had offers from another allocator of that shard.
    pub fn on_page(
        &mut self,
        ctx: &Context,
        shard: ShardId,
        page: AgentPage,
        knew_another: bool,
        links: &mut Links,
        out: &mut Outbox,
    ) -> bool {
        let AgentPage { query, agents, more, whole, fenced, started: _ } = page;
        if self.count.query_for(shard) != Some(query) {
            return false;
        }
        // An absent agent has had nothing from this allocator, but may keep what an earlier one gave it.
        let skips_absent = self.count.skips_absent && !knew_another;
        self.count.was_early |= !fenced;
        let listing = &mut self.count.listings[usize::from(shard.0)];
        listing.partial |= !whole && !skips_absent;
        listing.after = agents.last().filter(|_| more).cloned();
        listing.done = !more && !std::mem::take(&mut listing.partial);
        if more {
            links.ask_for_census(shard);
        }
        for agent in agents.into_iter().filter(|agent| !self.count.counted.contains(agent)) {
            self.count.uncounted.entry(agent).or_default();
        }
        self.ask_uncounted(ctx, links, out);
        self.conclude()
    }

    /// `found` if this part of the agent's answer held a launch.
    pub fn on_count_part(
        &mut self,
        ctx: &Context,
        agent: &AgentName,
        part: CountPart,
        found: bool,
        links: &mut Links,
        out: &mut Outbox,
    ) -> bool {
        self.unknown.hear_witness(agent, part);
        let is_current = part.round >= self.count.began;
        let Some(answer) = self.count.uncounted.get_mut(agent).filter(|_| is_current) else {
            return false;
        };
        self.count.found_any |= found;
        answer.parts.add(part) && self.stop_waiting_for(ctx, agent, links, out)
    }

    /// `forgotten` if an administrator has given it up.
    pub fn on_agent_given_up(
        &mut self,
        ctx: &Context,
        agent: &AgentName,
        forgotten: bool,
        links: &mut Links,
        out: &mut Outbox,
    ) -> bool {
        if forgotten {
            self.unknown.excuse_witness(agent, ctx.now);
        }
        self.stop_waiting_for(ctx, agent, links, out)
    }

    fn stop_waiting_for(
        &mut self,
        ctx: &Context,
        agent: &AgentName,
        links: &mut Links,
        out: &mut Outbox,
    ) -> bool {
        let Some(answer) = self.count.uncounted.remove(agent) else { return false };
        self.count.counted.insert(agent.clone());
        self.count.awaited -= usize::from(answer.is_awaited);
        self.count.last_answer = ctx.now;
        self.put_off_offers(ctx.now, ARRIVALS_END_AFTER);
        let awaited = self.count.awaited;
        if awaited < self.count.uncounted.len() && awaited <= self.count.most_awaited() / 2 {
            self.ask_uncounted(ctx, links, out);
        }
        self.conclude()
    }

    fn conclude(&mut self) -> bool {
        if self.is_complete() {
            self.count.counted.clear();
        }
        self.is_complete()
    }

    pub fn check_room_for(&self, unknown_tasks: usize) -> Result<(), Problem> {
        if self.unknown.len() + unknown_tasks > MAX_TASKS_PER_FRAMEWORK {
            let message = format!(
                "{MAX_TASKS_PER_FRAMEWORK} unknown tasks already wait for an answer: try again once \
                 they have it"
            );
            return Err(Problem::new(Code::TooFast, message));
        }
        Ok(())
    }

    /// The framework has asked about these tasks, which are not in the table.
    pub fn look_for(
        &mut self,
        ctx: &Context,
        tasks: Vec<AwaitedTask>,
        links: &mut Links,
        out: &mut Outbox,
    ) {
        if tasks.is_empty() {
            return;
        }
        let mut witnesses = BTreeSet::new();
        for AwaitedTask { task, agent, .. } in tasks {
            witnesses.extend(self.unknown.add(ctx.now, task, agent));
        }
        for agent in witnesses {
            links.report_missing(&agent);
            ask_to_count(ctx, agent, out);
        }
        self.take_census(ctx.now, links);
    }

    /// It is in the table now.
    pub fn on_found(&mut self, task: &TaskId) {
        self.unknown.remove(task);
    }

    pub fn ask_about_unknown(&mut self, now: Time, links: &mut Links) {
        if !self.unknown.is_empty() {
            self.take_census(now, links);
        }
    }

    fn take_census(&mut self, now: Time, links: &mut Links) {
        self.census_asked = Some(now);
        self.census.clear();
        ShardId::all(self.shards() as u16).for_each(|shard| links.ask_for_census(shard));
    }

    /// An unknown task is lost once the agent that it was sent to has denied it, or else once the count is
    /// complete and every shard hears all its agents.
    pub fn on_census(
        &mut self,
        now: Time,
        shard: ShardId,
        all_heard: bool,
    ) -> Vec<(TaskId, UnknownFate)> {
        self.census.insert(shard, all_heard);
        if self.census.len() < self.shards() {
            return Vec::new();
        }
        let is_whole = self.is_complete() && self.census.values().all(|&all_heard| all_heard);
        if is_whole && self.count.was_early && !self.unknown.is_empty() {
            self.count_again(now, false);
            return Vec::new();
        }
        self.unknown.judge(now, is_whole, self.withheld.is_empty())
    }

    /// Asks again if the last census has left tasks unknown.
    pub fn review_unknown(&mut self, now: Time, links: &mut Links) -> Vec<(TaskId, UnknownFate)> {
        if self.unknown.is_empty() || self.census_asked.is_some_and(|at| now < at + CENSUS_EVERY) {
            return Vec::new();
        }
        self.take_census(now, links);
        self.unknown.judge(now, false, self.withheld.is_empty())
    }
}

fn ask_to_count(ctx: &Context, agent: AgentName, out: &mut Outbox) {
    let count = ToAgent::Count { framework: ctx.id.clone(), round: ctx.now, proxies: ctx.epoch };
    out.post(Post::Agent(agent, count));
}
