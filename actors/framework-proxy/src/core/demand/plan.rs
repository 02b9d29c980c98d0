//! Spreads one want over the shards.
//!
//! A want goes to one shard, and to the next when that has no room, so that an idle cluster makes no
//! surplus offers. Once all have said no, they all keep it, and some may hold or reclaim for it. A
//! gang asks every shard how it would fare, and takes its parts only when together they suffice.

use std::collections::VecDeque;

use bus_schema::internal::timing::{
    HOLD_STALLS_AFTER, OFFER_LIFETIME, OFFER_SHOWS_ELSEWHERE_AFTER, PACED_SHARD_ANSWER_TIME,
    RECLAIM_PAUSE, SHARD_ANSWER_TIME,
};
use bus_schema::internal::{Availability, OfferId, Orders, Shape, Time};

/// A want that leaves unused what it has preempted for pauses, each time for longer, until it launches.
#[derive(Debug, Clone, Copy, Default)]
struct ReclaimPause {
    /// It has given orders to reclaim since its last pause began.
    has_reclaimed: bool,
    count: u32,
    until: Option<Time>,
}

#[derive(Debug, Clone, Copy, Default)]
struct ShardView {
    availability: Option<Availability>,
    /// The slots that this shard is to take back or, for a gang, to hold for or provide.
    planned: u32,
    /// The members of a gang that it has provided.
    provided: u32,
}

#[derive(Debug)]
pub struct WantPlan {
    pub shape: Shape,
    pub count: u32,
    /// For its tasks that name none.
    pub image: Option<String>,
    /// Slots in offers that the framework holds.
    pub offered: u32,
    /// Offers for a gang that is not yet complete.
    pub parts: Vec<OfferId>,
    /// Offers of an earlier round were cut for another shape.
    pub first_round: u64,
    pub round: u64,
    /// `None` while it lacks nothing.
    pub since: Option<Time>,
    /// When the shards, or the last of them, were asked what they have yet to answer.
    asked_at: Time,
    /// Until then some shard's silence is not taken for a no.
    awaited_until: Time,
    first_shard: usize,
    shards_asked: usize,
    spilled: bool,
    taking: bool,
    shards: Vec<ShardView>,
    /// Slots offered so lately that other shards' answers may not allow for them, and when.
    unsettled: VecDeque<(Time, u32)>,
    reclaim_pause: ReclaimPause,
}

/// Each shard's orders, and when to plan again if no answer comes.
pub struct NextOrders {
    pub orders: Vec<Option<Orders>>,
    pub alarm: Option<Time>,
}

impl WantPlan {
    pub fn new(shape: Shape, round: u64, shards: usize) -> Self {
        Self {
            image: None,
            shape,
            count: 0,
            offered: 0,
            parts: Vec::new(),
            first_round: round,
            round,
            since: None,
            asked_at: Time(0),
            awaited_until: Time(0),
            first_shard: 0,
            shards_asked: 0,
            spilled: false,
            taking: false,
            shards: vec![ShardView::default(); shards],
            unsettled: VecDeque::new(),
            reclaim_pause: ReclaimPause::default(),
        }
    }

    /// How many more slots it should be offered, if it has so many tasks.
    pub fn unmet(&self, tasks: u32) -> u32 {
        let taken = tasks.saturating_add(self.offered);
        match self.shape.gang {
            Some(_) if taken > 0 => 0,
            _ => self.count.saturating_sub(taken),
        }
    }

    pub fn on_availability(&mut self, shard: usize, availability: Availability) {
        if availability.round == self.round {
            self.shards[shard].availability = Some(availability);
        }
    }

    pub fn on_offer(&mut self, now: Time, shard: usize, slots: u32) {
        let view = &mut self.shards[shard];
        if self.shape.gang.is_some() {
            view.provided += slots;
        } else {
            view.planned = view.planned.saturating_sub(slots);
            self.unsettled.push_back((now, slots));
        }
        view.availability
            .iter_mut()
            .for_each(|availability| availability.soon = availability.soon.saturating_sub(slots));
    }

    /// The framework has declined an offer, or let it lapse.
    pub fn on_refusal(&mut self, now: Time) {
        let ReclaimPause { has_reclaimed, count, until } = self.reclaim_pause;
        if has_reclaimed && until.is_none() {
            let until = Some(now + RECLAIM_PAUSE.pause(count));
            self.reclaim_pause =
                ReclaimPause { has_reclaimed: false, count: count.saturating_add(1), until };
        }
    }

    pub fn on_launch(&mut self) {
        self.reclaim_pause = ReclaimPause::default();
    }

    fn may_preempt(&self) -> bool {
        self.reclaim_pause.until.is_none()
    }

    /// Whether an offer of this round is a part that the gang still lacks.
    pub fn needs_part(&self, shard: usize, round: u64, slots: u32) -> bool {
        let view = self.shards[shard];
        self.taking && round == self.round && view.provided + slots <= view.planned
    }

    pub fn has_every_part(&self) -> bool {
        self.taking && self.shards.iter().all(|view| view.provided == view.planned)
    }

    /// Whether the parts gathered so far should be given back, since the rest is not coming.
    pub fn should_give_up_parts(&self, now: Time) -> bool {
        let falls_short = |shard: usize| {
            let view = self.shards[shard];
            self.answer(shard)
                .is_some_and(|availability| availability.soon < view.planned - view.provided)
        };
        self.taking
            && (now >= self.asked_at + OFFER_LIFETIME || (0..self.shards.len()).any(falls_short))
    }

    /// Goes back to asking how it would fare. It keeps its age and its holds.
    pub fn stop_taking(&mut self, now: Time, rounds: &mut u64) {
        self.taking = false;
        self.shards.iter_mut().for_each(|view| view.provided = 0);
        self.next_round(now, rounds);
    }

    fn next_round(&mut self, now: Time, rounds: &mut u64) {
        *rounds += 1;
        self.round = *rounds;
        self.asked_at = now;
    }

    fn answer(&self, shard: usize) -> Option<Availability> {
        self.shards[shard].availability.filter(|availability| availability.round == self.round)
    }

    fn in_order(&self) -> impl Iterator<Item = usize> + use<> {
        let (first, shards) = (self.first_shard, self.shards.len());
        (0..shards).map(move |step| (first + step) % shards)
    }

    /// Takes the time of each shard's last offer to the framework.
    pub fn await_busy_shards(&mut self, last_offer: impl Fn(usize) -> Option<Time>) {
        let asked = if self.shape.gang.is_some() { self.shards.len() } else { self.shards_asked };
        let silent = self.in_order().take(asked).filter(|&shard| self.answer(shard).is_none());
        self.awaited_until =
            silent.filter_map(last_offer).max().map_or(Time(0), |at| at + PACED_SHARD_ANSWER_TIME);
    }

    fn all_answered(&self, now: Time) -> bool {
        now >= self.awaited_until.max(self.asked_at + SHARD_ANSWER_TIME)
            || (0..self.shards.len()).all(|shard| self.answer(shard).is_some())
    }

    /// Raises each shard's part towards `most` of it, until the parts add up to `total`.
    fn fill(&self, parts: &mut [u32], total: u32, most: impl Fn(usize) -> u32) -> bool {
        let mut left = total.saturating_sub(parts.iter().sum());
        for shard in self.in_order() {
            let more = most(shard).saturating_sub(parts[shard]).min(left);
            parts[shard] += more;
            left -= more;
        }
        left == 0
    }

    /// The orders that are the same for every shard.
    fn common_orders(&self) -> Orders {
        let availabilities = || self.shards.iter().filter_map(|view| view.availability);
        let needed = u64::from(self.shape.gang.unwrap_or(1));
        let feasible = availabilities()
            .map(|availability| u64::from(availability.ever_with_headroom))
            .sum::<u64>()
            >= needed;
        let kept_out = availabilities().count() == self.shards.len()
            && availabilities().map(|availability| u64::from(availability.ever)).sum::<u64>()
                < needed;
        Orders {
            spilled: self.spilled,
            feasible,
            needs_headroom: feasible && kept_out,
            ..Orders::default()
        }
    }

    fn ever(&self, shard: usize, orders: Orders) -> u32 {
        let availability = self.shards[shard].availability.unwrap_or_default();
        if orders.needs_headroom { availability.ever_with_headroom } else { availability.ever }
    }

    pub fn next_orders(
        &mut self,
        now: Time,
        unmet: u32,
        rounds: &mut u64,
        shard_seed: usize,
    ) -> NextOrders {
        while self
            .unsettled
            .pop_front_if(|(at, _)| now >= *at + OFFER_SHOWS_ELSEWHERE_AFTER)
            .is_some()
        {}
        self.reclaim_pause.until.take_if(|until| now >= *until);
        if unmet == 0 {
            self.since = None;
            self.spilled = false;
            self.taking = false;
            self.shards.fill(ShardView::default());
            return NextOrders { orders: vec![None; self.shards.len()], alarm: None };
        }
        if self.since.is_none() {
            self.next_round(now, rounds);
            self.since = Some(now);
            self.first_shard = shard_seed % self.shards.len();
            self.shards_asked = 1;
        }
        let orders = if self.shape.gang.is_some() {
            self.plan_gang(now, unmet, rounds)
        } else {
            self.plan_tasks(now, unmet, rounds)
        };
        self.reclaim_pause.has_reclaimed |=
            orders.iter().flatten().any(|orders| orders.reclaim > 0);
        let alarm = if self.taking {
            self.asked_at + OFFER_LIFETIME
        } else {
            self.asked_at + SHARD_ANSWER_TIME
        };
        let lends = self
            .shards
            .iter()
            .any(|view| view.availability.is_some_and(|availability| availability.soon > 0));
        let settled = self
            .unsettled
            .back()
            .filter(|_| lends)
            .map(|&(at, _)| at + OFFER_SHOWS_ELSEWHERE_AFTER);
        let alarm = [alarm, self.awaited_until].into_iter().find(|&at| at > now).or(settled);
        NextOrders { orders, alarm: alarm.into_iter().chain(self.reclaim_pause.until).min() }
    }

    fn plan_tasks(&mut self, now: Time, unmet: u32, rounds: &mut u64) -> Vec<Option<Orders>> {
        let shards = self.shards.len();
        let newest = (self.first_shard + self.shards_asked - 1) % shards;
        if !self.spilled
            && (self.answer(newest).is_some() || now >= self.asked_at + SHARD_ANSWER_TIME)
        {
            if self.shards_asked < shards {
                self.shards_asked += 1;
                self.asked_at = now;
            } else if now >= self.awaited_until {
                self.spilled = true;
                self.next_round(now, rounds);
            }
        }
        let common = Orders { take: unmet, ..self.common_orders() };
        let mut hold = vec![0; shards];
        if self.spilled {
            let stalled = self.since.is_some_and(|since| now >= since + HOLD_STALLS_AFTER);
            self.fill(&mut hold, unmet + u32::from(stalled), |shard| {
                self.ever(shard, common).min(1)
            });
        }
        if self.spilled && self.all_answered(now) {
            self.plan_reclaims(unmet);
        }
        let mut orders = vec![None; shards];
        for shard in self.in_order().take(self.shards_asked) {
            orders[shard] =
                Some(Orders { hold: hold[shard], reclaim: self.shards[shard].planned, ..common });
        }
        orders
    }

    /// What a shard is taking back stays with that shard, so that no task is preempted in vain.
    fn plan_reclaims(&mut self, unmet: u32) {
        let soon = |shard: usize| self.answer(shard).map_or(0, |availability| availability.soon);
        let mut parts = vec![0; self.shards.len()];
        self.fill(&mut parts, unmet, |shard| self.shards[shard].planned.min(soon(shard)));
        let guaranteed = self.in_order().filter_map(|shard| self.answer(shard)?.guaranteed).min();
        let unsettled: u32 = self.unsettled.iter().map(|&(_, slots)| slots).sum();
        if self.may_preempt() {
            let total =
                guaranteed.map_or(unmet, |slots| slots.saturating_sub(unsettled).min(unmet));
            self.fill(&mut parts, total, soon);
        }
        self.shards.iter_mut().zip(parts).for_each(|(view, part)| view.planned = part);
    }

    fn plan_gang(&mut self, now: Time, size: u32, rounds: &mut u64) -> Vec<Option<Orders>> {
        if !self.taking {
            self.weigh_availabilities(now, size, rounds);
        }
        let mut holding = (0..self.shards.len()).filter(|&shard| self.shards[shard].planned > 0);
        let ready_by = holding
            .try_fold(Time(0), |latest, shard| Some(latest.max(self.answer(shard)?.ready_by?)));
        let common = Orders { ready_by: ready_by.unwrap_or_default(), ..self.common_orders() };
        // A shard with no part left to give is still asked, so that it keeps quota for the other parts.
        let orders = |view: &ShardView| match view.planned - view.provided {
            lacking if self.taking => {
                Some(Orders { take: lacking, hold: lacking, reclaim: lacking, ..common })
            }
            planned => Some(Orders { hold: planned, ..common }),
        };
        self.shards.iter().map(orders).collect()
    }

    fn weigh_availabilities(&mut self, now: Time, size: u32, rounds: &mut u64) {
        let answer = |shard: usize| self.answer(shard).unwrap_or_default();
        let mut parts = vec![0; self.shards.len()];
        let settled = self.all_answered(now);
        let fits = self.fill(&mut parts, size, |shard| answer(shard).free)
            || (settled
                && self.spilled
                && self.may_preempt()
                && self.fill(&mut parts, size, |shard| answer(shard).soon));
        let common = self.common_orders();
        let ever =
            |shard: usize| if self.answer(shard).is_some() { self.ever(shard, common) } else { 0 };
        let holds_suffice = self.shards.iter().map(|view| view.planned).sum::<u32>() == size
            && self.shards.iter().enumerate().all(|(shard, view)| view.planned <= ever(shard));
        if fits {
            self.taking = true;
            self.next_round(now, rounds);
        } else if settled && !self.spilled {
            self.spilled = true;
            return self.next_round(now, rounds);
        } else if !settled || holds_suffice {
            // Holds stay where they are, or what they have gathered would be lost.
            return;
        } else if !self.fill(&mut parts, size, ever) {
            parts.fill(0);
        }
        self.shards.iter_mut().zip(parts).for_each(|(view, part)| view.planned = part);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// When a want spills if its second shard says no, and its first says nothing.
    fn spills_at(last_offer: Option<Time>) -> Time {
        let mut plan = WantPlan::new(Shape::classic("ada".parse().unwrap(), false), 0, 2);
        let (mut now, mut rounds) = (Time(10_000), 0);
        loop {
            plan.on_availability(1, Availability { round: plan.round, ..Availability::default() });
            plan.await_busy_shards(|shard| last_offer.filter(|_| shard == 0));
            let next = plan.next_orders(now, 5, &mut rounds, 0);
            if plan.spilled {
                return now;
            }
            now = next.alarm.unwrap();
        }
    }

    #[test]
    fn a_shard_that_may_be_pacing_its_offers_is_not_taken_to_be_full() {
        assert_eq!(spills_at(None), Time(10_500));
        assert_eq!(spills_at(Some(Time(9900))), Time(11_150));
    }
}
