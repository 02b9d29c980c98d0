//! What the framework wants, how each want is spread over the shards, and what they have been told.

mod links;
mod overdue;
mod patience;
mod places;
mod plan;
mod reading;
mod regrouping;

use std::collections::{BTreeMap, BTreeSet};

use bus_schema::internal::timing::ANNOUNCE_LAUNCHES_EVERY;
use bus_schema::internal::{
    AgentPageQuery, Ask, Availability, Forecast, Grant, OfferId, Outcome, Place, Shape, ShardId,
    Time,
};
use bus_schema::limits::MAX_TASKS_PER_ACCEPT;
use bus_schema::v1::Trouble;
use bus_schema::{AgentName, Milli, RoleName, WantId};
use tender_accounting::{Kin, RunTimes};

pub use links::{Framework, Links};
pub use plan::WantPlan;
pub use reading::{RawDemand, check_urgency, check_want, over_max_time};

use self::links::Counters;
use self::regrouping::Regrouping;
use super::context::{Context, Outbox};
use super::session::Record;

/// Of one want's slots. One accept can take no more, and a shard places each slot by itself.
const MOST_ON_OFFER: u32 = MAX_TASKS_PER_ACCEPT as u32;

pub struct Demand {
    plans: BTreeMap<WantId, WantPlan>,
    /// Wants whose asks may be out of date, and those that wait for a shard until some time.
    stale: BTreeSet<WantId>,
    alarms: BTreeSet<(Time, WantId)>,
    /// The last round of any want.
    rounds: u64,
    counters: Counters,
    /// As in [`bus_schema::internal::DemandUpdate`].
    revived: BTreeMap<RoleName, u64>,
    launch_announced: Option<Time>,
    /// From its last `demand` call.
    troubles: Vec<Trouble>,
    overdue: overdue::Overdue,
    pub run_times: RunTimes,
    pub links: Links,
}

pub fn slots(grant: &Grant) -> u32 {
    grant.offer.slots.unwrap_or(0)
}

fn forecast(run_times: &RunTimes, shape: &Shape) -> Option<Forecast> {
    let forecast =
        run_times.forecast(&Kin::of(shape.owner.as_ref()?, &shape.resources, shape.gang))?;
    Some(shape.time_limit.map_or(forecast, |limit| forecast.within(limit)))
}

impl Demand {
    pub fn new(shards: usize) -> Self {
        Self {
            plans: BTreeMap::new(),
            stale: BTreeSet::new(),
            alarms: BTreeSet::new(),
            rounds: 0,
            counters: Counters::default(),
            revived: BTreeMap::new(),
            launch_announced: None,
            troubles: Vec::new(),
            overdue: overdue::Overdue::default(),
            run_times: RunTimes::default(),
            links: Links::new(shards),
        }
    }

    /// For a new term, of which the shards know nothing.
    pub fn clear(&mut self) {
        self.plans.clear();
        self.alarms.clear();
        self.counters = Counters::default();
        self.revived.clear();
        self.links = Links::new(self.links.len());
    }

    pub fn troubles(&self) -> &[Trouble] {
        &self.troubles
    }

    pub fn plans(&self) -> impl Iterator<Item = (&WantId, &WantPlan)> + Clone {
        self.plans.iter()
    }

    pub fn plan(&self, want: &WantId) -> Option<&WantPlan> {
        self.plans.get(want)
    }

    /// Of the want that an offer was cut for, if that still has the same shape.
    pub fn plan_for(&self, grant: &Grant) -> Option<&WantPlan> {
        self.plan(grant.offer.want.as_ref()?).filter(|plan| grant.round >= plan.first_round)
    }

    /// A want that has kept its shape keeps its plan, and so its age and its holds.
    pub fn replace_wants(&mut self, ctx: &Context, record: &Record) {
        let default_role = record.roles.first().cloned().unwrap_or_else(|| (&ctx.id.user).into());
        let mut old = std::mem::take(&mut self.plans);
        for want in record.wants.iter().flatten().filter(|want| want.count != Some(0)) {
            let shape = Shape::of(want, &default_role, record.preemptible, &ctx.roles)
                .owned_by(want.user.as_ref().unwrap_or(&ctx.id.user));
            let kept = old.remove(&want.id).filter(|plan| plan.shape == shape);
            let mut plan = kept.unwrap_or_else(|| {
                self.rounds += 1;
                let mut plan = WantPlan::new(shape, self.rounds, self.links.len());
                plan.forecast = forecast(&self.run_times, &plan.shape);
                plan
            });
            plan.image.clone_from(&want.image);
            let count = want.count.unwrap_or(1);
            let queued_at = want.waiting_since_ms.map(Time);
            if (plan.count, plan.queued_at) != (count, queued_at) {
                plan.count = count;
                plan.queued_at = queued_at;
                self.reconsider(want.id.clone());
            }
            self.plans.insert(want.id.clone(), plan);
        }
        self.stale.extend(old.into_keys());
        self.find_twins();
    }

    fn find_twins(&mut self) {
        let mut gangs: Vec<_> =
            self.plans.values_mut().filter(|it| it.shape.gang.is_some()).collect();
        gangs.sort_by_key(|plan| (plan.since.is_none(), plan.waiting_since()));
        let mut firsts: BTreeMap<_, &Shape> = BTreeMap::new();
        for WantPlan { shape, since, is_behind_twin, .. } in gangs {
            let key = (shape.owner.as_ref(), shape.gang, &shape.resources);
            *is_behind_twin = firsts.get(&key) == Some(&&*shape);
            if since.is_some() {
                firsts.entry(key).or_insert(shape);
            }
        }
    }

    pub fn reconsider(&mut self, want: WantId) {
        self.stale.insert(want);
    }

    pub fn reconsider_all(&mut self) {
        self.stale.extend(self.plans.keys().cloned());
    }

    pub fn next_stale(&mut self) -> Option<WantId> {
        self.stale.pop_first()
    }

    pub fn next_due(&self) -> Option<Time> {
        self.alarms.first().map(|&(at, _)| at).into_iter().chain(self.links.next_due()).min()
    }

    pub fn on_tick(&mut self, now: Time) {
        while self.alarms.first().is_some_and(|&(at, _)| at <= now) {
            self.stale.extend(self.alarms.pop_first().map(|(_, want)| want));
        }
    }

    /// Sees to what changes slowly: forecasts, and which wants may hold agents or are overdue.
    pub fn review(&mut self, now: Time) {
        self.find_twins();
        let has_news = self.run_times.refresh();
        for (want, plan) in &mut self.plans {
            let known =
                if has_news { forecast(&self.run_times, &plan.shape) } else { plan.forecast };
            let is_news = std::mem::replace(&mut plan.forecast, known) != known;
            if plan.review_patience(now) || (is_news && plan.since.is_some()) {
                self.stale.insert(want.clone());
            }
        }
        self.stale.extend(self.overdue.review(now, &mut self.plans));
    }

    /// Has the shards forget what the framework has declined.
    pub fn clear_filters(&mut self) {
        self.counters.changes += 1;
    }

    /// Has the shards stop treating the framework as idle.
    pub fn reopen_window(&mut self) {
        self.counters.revivals += 1;
    }

    /// No roles means all.
    pub fn revive(&mut self, roles: &[RoleName], subscribed: &[RoleName]) {
        self.reopen_window();
        if roles.is_empty() {
            self.clear_filters();
        }
        self.revived.extend(roles.iter().map(|role| (role.clone(), self.counters.revivals)));
        // Only roles that it can be offered in are kept, which bounds them.
        let of_wants = self.plans.values().map(|plan| &plan.shape.role);
        let in_use: BTreeSet<_> = subscribed.iter().chain(of_wants).collect();
        self.revived.retain(|role, _| in_use.contains(role));
    }

    pub fn announce_launch(&mut self, now: Time) {
        if self.launch_announced.is_none_or(|at| now >= at + ANNOUNCE_LAUNCHES_EVERY) {
            self.launch_announced = Some(now);
            self.counters.launches += 1;
        }
    }

    pub fn on_availabilities(
        &mut self,
        shard: ShardId,
        answers: Vec<(WantId, Availability, Vec<Place>)>,
    ) {
        for (want, availability, places) in answers {
            self.links.set_unsuitable(shard, availability.ever_with_headroom == 0);
            if let Some(plan) = self.plans.get_mut(&want) {
                plan.on_availability(shard.0.into(), availability, places);
                self.reconsider(want);
            }
        }
    }

    /// How many of an offer's slots its want, which has so many tasks, can use.
    pub fn room_for(&self, grant: &Grant, tasks: u32) -> u32 {
        let Some(plan) = self.plan_for(grant) else { return 0 };
        let is_needless_part = plan.shape.gang.is_some()
            && !plan.needs_part(grant.id.shard.0.into(), grant.round, slots(grant));
        if is_needless_part { 0 } else { plan.unmet(tasks) }
    }

    /// Counts an offer for its want, and cuts it down to `room` slots. For a part of a gang, returns all
    /// the gang's offers, or none while some are missing.
    pub fn on_offer(&mut self, now: Time, grant: &mut Grant, room: u32) -> Option<Vec<OfferId>> {
        let want = grant.offer.want.clone()?;
        let plan = self.plans.get_mut(&want)?;
        self.stale.insert(want);
        plan.on_offer(now, grant.id.shard.0.into(), slots(grant));
        if room < slots(grant) {
            // Another shard met part of the want first. The rest returns with the answer.
            grant.offer.slots = Some(room);
            grant.offer.resources = plan.shape.resources.times(room.into());
            grant.gpu_shares.truncate(room as usize);
            if plan.shape.is_sized_by_gpu {
                grant.offer.resources.gpus = Milli(grant.gpu_shares.iter().map(|it| it.1.0).sum());
            }
        }
        let Some(size) = plan.shape.gang else {
            plan.offered += slots(grant);
            plan.on_served(now);
            return None;
        };
        plan.parts.push(grant.id);
        if !plan.has_every_part() {
            plan.offered = 0;
            return Some(Vec::new());
        }
        plan.offered = size;
        Some(std::mem::take(&mut plan.parts))
    }

    /// Tells the offer's shard what has become of it.
    pub fn on_offer_ended(&mut self, now: Time, grant: &Grant, was_shown: bool, outcome: Outcome) {
        if self.plan_for(grant).is_some()
            && let Some(want) = &grant.offer.want
            && let Some(plan) = self.plans.get_mut(want)
        {
            if was_shown {
                plan.offered = plan.offered.saturating_sub(slots(grant));
            }
            match &outcome {
                Outcome::Launched { launches, .. } => {
                    plan.on_launch(launches.iter().any(|it| it.allocation.preemptible))
                }
                Outcome::Declined { .. } | Outcome::Lapsed if was_shown => plan.on_refusal(now),
                _ => {}
            }
            self.reconsider(want.clone());
        }
        self.links.report(grant.id, outcome);
    }

    /// Gives the parts of a gang that is not complete back to their shards, and returns them.
    pub fn give_up_parts(&mut self, now: Time, want: &WantId) -> Vec<OfferId> {
        let Some(plan) = self.plans.get_mut(want).filter(|plan| plan.shape.gang.is_some()) else {
            return Vec::new();
        };
        plan.stop_taking(now, &mut self.rounds);
        for &part in &plan.parts {
            self.links.report(part, Outcome::Surplus);
        }
        std::mem::take(&mut plan.parts)
    }

    /// Takes the agents of the members that a gang has lost, if any, and of its others.
    pub fn keep_machines(
        &mut self,
        now: Time,
        want: &WantId,
        missed: Vec<AgentName>,
        others: Vec<AgentName>,
    ) {
        let Some(plan) = self.plans.get_mut(want).filter(|it| it.shape.gang.is_some()) else {
            return;
        };
        let (shards, earlier) = (self.links.len(), plan.regrouping.take());
        if !missed.is_empty() {
            let all = missed.iter().chain(&others);
            let regrouping = earlier.unwrap_or_else(|| Regrouping::new(now, shards, all));
            plan.regrouping.insert(regrouping).note_losses(&missed);
        }
        self.stale.insert(want.clone());
    }

    /// Works out what to ask of each shard for a want that has so many tasks.
    pub fn plan_again(&mut self, now: Time, term: u64, want: &WantId, tasks: u32, is_sought: bool) {
        let Some(plan) = self.plans.get_mut(want) else {
            return self.links.set_asks(now, want, std::iter::repeat(None));
        };
        let room = MOST_ON_OFFER.saturating_sub(plan.offered);
        plan.regrouping.take_if(|it| now >= it.until);
        plan.regrouping.iter_mut().for_each(|it| it.has_tasks = tasks > 0);
        let counted = if plan.regrouping.is_some() { 0 } else { tasks };
        let unmet = if is_sought { plan.unmet(counted).min(room) } else { 0 };
        // Rounds rise in steps that may share a factor with the number of shards, so they are mixed.
        let seed = (self.rounds ^ term).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 33;
        let first_shard = self.links.first_suitable(seed as usize);
        plan.await_busy_shards(|shard| self.links.last_offer(shard));
        let next = plan.next_orders(now, unmet, &mut self.rounds, first_shard);
        self.alarms.extend(next.alarm.map(|alarm| (alarm, want.clone())));
        let ask = |shard: usize, orders| Ask {
            want: want.clone(),
            shape: plan.shape.clone(),
            since: plan.waiting_since().unwrap_or(now),
            forecast: plan.forecast,
            is_overdue: plan.is_overdue || plan.regrouping.is_some(),
            running: if plan.queued_at.is_some() { 0 } else { tasks.saturating_add(plan.offered) },
            round: plan.round,
            orders,
            places: plan.places.clone(),
            kept: plan.regrouping.as_ref().map(|it| it.had[shard].clone()).unwrap_or_default(),
            has_tasks: plan.regrouping.as_ref().is_some_and(|it| it.has_tasks),
        };
        let asks = next.orders.into_iter().enumerate().map(|(shard, it)| Some(ask(shard, it?)));
        self.links.set_asks(now, want, asks);
    }

    pub fn send_notes<O: Iterator<Item = OfferId>>(
        &mut self,
        ctx: &Context,
        framework: Framework<impl Fn(ShardId) -> O, impl Fn(ShardId) -> Option<AgentPageQuery>>,
        out: &mut Outbox,
    ) {
        self.links.send_notes(ctx, &framework, self.counters, &self.revived, out);
    }
}
