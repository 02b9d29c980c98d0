//! Spreads one want over the shards.
//!
//! A want goes to one shard, and to the next when that has no room, so that an idle cluster makes no
//! surplus offers. Once all have said no, they all keep it, and some may hold or reclaim for it. A
//! gang asks every shard how it would fare, and takes its parts only when together they suffice.

use std::collections::VecDeque;

use bus_schema::Seconds;
use bus_schema::internal::timing::{
    BRIEF_WAIT, OFFER_LIFETIME, OFFER_SHOWS_ELSEWHERE_AFTER, PACED_SHARD_ANSWER_TIME,
    RECLAIM_PAUSE, SHARD_ANSWER_TIME,
};
use bus_schema::internal::{
    Availability, Forecast, Grouping, OfferId, Orders, Place, RoomOutlook, Rooms, Shape, Time,
};

use super::patience::Patience;
use super::places;
use super::regrouping::Regrouping;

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
    /// When it was last served, or began to wait. `None` while it lacks nothing.
    pub since: Option<Time>,
    /// When its next job was queued, if batch says.
    pub queued_at: Option<Time>,
    pub forecast: Option<Forecast>,
    pub is_overdue: bool,
    /// An older gang of the same shape waits, and holds what there is to hold.
    pub is_behind_twin: bool,
    patience: Patience,
    holding_shard: Option<usize>,
    /// When the shards, or the last of them, were asked what they have yet to answer.
    asked_at: Time,
    /// Until then some shard's silence is not taken for a no.
    awaited_until: Time,
    first_shard: usize,
    shards_asked: usize,
    is_choosy: bool,
    spilled: bool,
    taking: bool,
    /// What it is taking is not all free.
    is_preempting: bool,
    shards: Vec<ShardView>,
    /// What each shard has of a gang's places, and those that it takes or waits for.
    told_places: Vec<Vec<Place>>,
    pub places: Vec<String>,
    /// It has waited since the shards were asked, so some of their answers may be a review behind.
    has_old_answers: bool,
    pub regrouping: Option<Regrouping>,
    /// Slots offered so lately that other shards' answers may not allow for them, and when.
    unsettled: VecDeque<(Time, u32)>,
    reclaim_pause: ReclaimPause,
    /// Its tasks are preemptible although it is not, so it would end each to start the next.
    launches_preemptible: bool,
}

/// Each shard's orders, and when to plan again if no answer comes.
pub struct NextOrders {
    pub orders: Vec<Option<Orders>>,
    pub alarm: Option<Time>,
}

/// A hold moves to another shard only if room is expected there so many times as soon.
const CLEARLY_BETTER: u64 = 2;

/// In milliseconds.
fn wait_for(room: RoomOutlook, now: Time) -> Option<u64> {
    match room {
        RoomOutlook::NotAsked => None,
        RoomOutlook::Unknown => Some(u64::MAX),
        RoomOutlook::By(by) => Some(by.since(now).as_millis()),
    }
}

/// Raises each shard's part towards `most` of it, until the parts add up to `total`.
fn fill(
    shards: impl Iterator<Item = usize>,
    parts: &mut [u32],
    total: u32,
    most: impl Fn(usize) -> u32,
) -> bool {
    let mut left = total.saturating_sub(parts.iter().sum());
    for shard in shards {
        let more = most(shard).saturating_sub(parts[shard]).min(left);
        parts[shard] += more;
        left -= more;
    }
    left == 0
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
            queued_at: None,
            forecast: None,
            is_overdue: false,
            is_behind_twin: false,
            patience: Patience::default(),
            holding_shard: None,
            asked_at: Time(0),
            awaited_until: Time(0),
            first_shard: 0,
            shards_asked: 0,
            is_choosy: false,
            spilled: false,
            taking: false,
            is_preempting: false,
            shards: vec![ShardView::default(); shards],
            told_places: vec![Vec::new(); shards],
            places: Vec::new(),
            has_old_answers: false,
            regrouping: None,
            unsettled: VecDeque::new(),
            reclaim_pause: ReclaimPause::default(),
            launches_preemptible: false,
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

    pub fn waiting_since(&self) -> Option<Time> {
        self.since.map(|since| self.queued_at.unwrap_or(since))
    }

    /// Its next task has to earn holds and its place anew.
    pub fn on_served(&mut self, now: Time) {
        self.since = self.since.map(|_| now);
        self.is_overdue = false;
        self.is_preempting = false;
        self.patience = Patience::default();
        for availability in self.shards.iter_mut().flat_map(|view| &mut view.availability) {
            availability.room = Rooms::default();
            availability.passed_over = None;
        }
    }

    /// Among its user's own requests it rises with its age. So it goes before those only if it can start
    /// within a brief wait that way, or if rising has not helped.
    pub fn price_of_going_first(&self, now: Time) -> Option<Seconds> {
        let is_out = self.patience.orders(Orders::default()).is_out_of_patience;
        let brief_until = self.waiting_since()? + BRIEF_WAIT;
        let is_brief = || matches!(self.room(), RoomOutlook::By(by) if by.max(now) <= brief_until);
        let passed = self.shards.iter().filter_map(|view| view.availability?.passed_over);
        passed.filter(|it| it.by_others || is_out || is_brief()).map(|it| it.price).max()
    }

    /// Chooses the shard on which a want that is no gang holds an agent.
    fn place_hold(&mut self, now: Time, common: Orders) {
        let wait = |shard: usize| {
            let wait =
                wait_for(self.rooms(shard).last, now).filter(|_| self.ever(shard, common) > 0)?;
            Some(if self.holding_shard == Some(shard) { wait / CLEARLY_BETTER } else { wait })
        };
        let best = self.in_order().filter_map(|shard| Some((wait(shard)?, shard)));
        self.holding_shard = best.min_by_key(|&(wait, _)| wait).map(|(_, shard)| shard);
    }

    fn rooms(&self, shard: usize) -> Rooms {
        let is_current =
            |it: &Rooms| self.shape.gang.is_none() || it.slots == self.shards[shard].planned;
        self.answer(shard).map(|it| it.room).filter(is_current).unwrap_or_default()
    }

    /// Moves one of a gang's holds from the shard where it takes longest, if another has a clearly better.
    fn move_a_hold(&mut self, now: Time) {
        let wait = |room| wait_for(room, now);
        let shards = || 0..self.shards.len();
        let movable = shards().filter(|&at| self.shards[at].planned > self.kept(at));
        let worst = movable.filter_map(|at| Some((wait(self.rooms(at).last)?, at))).max();
        let Some((longest, from)) = worst else { return };
        let common = self.common_orders();
        let others =
            shards().filter(|&at| at != from && self.shards[at].planned < self.ever(at, common));
        let best = others.filter_map(|at| Some((wait(self.rooms(at).next)?, at))).min();
        if let Some((_, to)) = best.filter(|&(wait, _)| wait < longest / CLEARLY_BETTER) {
            self.shards[from].planned -= 1;
            self.shards[to].planned += 1;
        }
    }

    /// A gang needs room on every shard that it is planned for, and another want on any.
    fn room(&self) -> RoomOutlook {
        let is_gang = self.shape.gang.is_some();
        let shards = (0..self.shards.len()).filter(|&at| !is_gang || self.shards[at].planned > 0);
        let mut room = RoomOutlook::NotAsked;
        for shard in shards {
            room = match (room, self.rooms(shard).last) {
                (_, RoomOutlook::NotAsked) if is_gang => return RoomOutlook::NotAsked,
                (room, RoomOutlook::NotAsked) | (RoomOutlook::NotAsked, room) => room,
                (RoomOutlook::By(a), RoomOutlook::By(b)) => {
                    RoomOutlook::By(if is_gang { a.max(b) } else { a.min(b) })
                }
                _ => RoomOutlook::Unknown,
            };
        }
        room
    }

    /// Tells whether its orders change.
    pub fn review_patience(&mut self, now: Time) -> bool {
        let Some(since) = self.waiting_since() else { return false };
        let room = match self.shape.preempts_after {
            // Or it would lose what is being freed for it, if that takes longer than it may take parts.
            _ if self.is_preempting || self.regrouping.is_some() => RoomOutlook::Unknown,
            _ if self.is_behind_twin => RoomOutlook::NotAsked,
            None if self.forecast.is_some() => self.room(),
            _ => RoomOutlook::Unknown,
        };
        self.patience.review(now, since, room)
    }

    pub fn on_availability(
        &mut self,
        shard: usize,
        availability: Availability,
        places: Vec<Place>,
    ) {
        if availability.round == self.round {
            self.told_places[shard] = places;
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

    pub fn on_launch(&mut self, is_preemptible: bool) {
        self.launches_preemptible = is_preemptible && !self.shape.preemptible;
        self.reclaim_pause = ReclaimPause::default();
        self.regrouping = None;
    }

    fn may_preempt(&self) -> bool {
        self.reclaim_pause.until.is_none() && !self.launches_preemptible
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
        if self.shape.within().is_none() {
            self.places.clear();
        }
        self.shards.iter_mut().for_each(|view| view.provided = 0);
        self.next_round(now, rounds);
    }

    /// After no shard had room for it on the present terms.
    fn ask_for_less(&mut self, now: Time, rounds: &mut u64) {
        if std::mem::take(&mut self.is_choosy) {
            self.shards_asked = 1;
        } else {
            self.spilled = true;
        }
        self.next_round(now, rounds);
    }

    fn next_round(&mut self, now: Time, rounds: &mut u64) {
        *rounds += 1;
        self.has_old_answers = false;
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

    fn fill(&self, parts: &mut [u32], total: u32, most: impl Fn(usize) -> u32) -> bool {
        fill(self.in_order(), parts, total, most)
    }

    /// As [`Self::fill`] with what can be taken back, from the shards where that does the least harm.
    fn fill_by_preempting(&self, parts: &mut [u32], total: u32) -> bool {
        let answer = |shard: usize| self.answer(shard).unwrap_or_default();
        let mut shards: Vec<_> = self.in_order().collect();
        shards.sort_by_key(|&shard| answer(shard).least_harm);
        fill(shards.iter().copied(), parts, total, |shard| answer(shard).gentle)
            || fill(shards.into_iter(), parts, total, |shard| answer(shard).soon)
    }

    /// The orders that are the same for every shard.
    fn common_orders(&self) -> Orders {
        let availabilities = || self.shards.iter().filter_map(|view| view.availability);
        let needed = u64::from(self.shape.gang.unwrap_or(1));
        let feasible = availabilities()
            .map(|availability| u64::from(availability.ever_with_headroom))
            .sum::<u64>()
            >= needed
            && !self.lacks_place();
        let kept_out = availabilities().count() == self.shards.len()
            && availabilities().map(|availability| u64::from(availability.ever)).sum::<u64>()
                < needed;
        self.patience.orders(Orders {
            is_choosy: self.is_choosy,
            spilled: self.spilled,
            feasible,
            needs_headroom: feasible && kept_out,
            ..Orders::default()
        })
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
            self.on_served(now);
            self.spilled = false;
            self.taking = false;
            // A gang that loses a member begins by waiting for the place that it has.
            if self.shape.within().is_none() {
                self.places.clear();
            }
            self.shards.fill(ShardView::default());
            return NextOrders { orders: vec![None; self.shards.len()], alarm: None };
        }
        if self.since.is_none() {
            self.next_round(now, rounds);
            self.since = Some(now);
            self.first_shard = shard_seed % self.shards.len();
            self.shards_asked = 1;
            self.is_choosy = self.shape.is_sized_by_memory();
        }
        self.review_patience(now);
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
        let ends =
            self.reclaim_pause.until.into_iter().chain(self.regrouping.as_ref().map(|it| it.until));
        NextOrders { orders, alarm: alarm.into_iter().chain(ends).min() }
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
                self.ask_for_less(now, rounds);
            }
        }
        let common = Orders { take: unmet, ..self.common_orders() };
        let mut hold = vec![0; shards];
        if self.spilled {
            self.place_hold(now, common);
            let is_long = matches!(self.room(), RoomOutlook::By(by) if by > now + BRIEF_WAIT);
            // A hold that costs much is kept to the one best agent, however many tasks wait.
            let wanted = if is_long { 1 } else { unmet + u32::from(common.holds_spare) };
            self.holding_shard.into_iter().for_each(|shard| hold[shard] = 1);
            self.fill(&mut hold, wanted, |shard| self.ever(shard, common).min(1));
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
            self.fill_by_preempting(&mut parts, total);
        }
        self.shards.iter_mut().zip(parts).for_each(|(view, part)| view.planned = part);
    }

    fn plan_gang(&mut self, now: Time, size: u32, rounds: &mut u64) -> Vec<Option<Orders>> {
        if !self.taking && self.regrouping.as_ref().is_none_or(|it| !it.has_tasks) {
            self.weigh_availabilities(now, size, rounds);
        }
        for shard in (0..self.shards.len()).filter(|_| !self.taking) {
            self.shards[shard].planned = self.shards[shard].planned.max(self.kept(shard));
        }
        let mut holding = (0..self.shards.len()).filter(|&shard| self.shards[shard].planned > 0);
        let ready_by = holding
            .try_fold(Time(0), |latest, shard| Some(latest.max(self.answer(shard)?.ready_by?)));
        let expected_by = if let RoomOutlook::By(by) = self.room() { by } else { Time(0) };
        let ready_by = ready_by.unwrap_or_default();
        let common = Orders { ready_by, expected_by, ..self.common_orders() };
        let holding = (0..self.shards.len()).filter(|&shard| self.shards[shard].planned > 0);
        let has_spare =
            holding.min_by_key(|&shard| wait_for(self.rooms(shard).next, now).unwrap_or(u64::MAX));
        // A shard with no part left to give is still asked, so that it keeps quota for the other parts.
        let orders = |(shard, view): (usize, &ShardView)| match view.planned - view.provided {
            lacking if self.taking => Some(Orders {
                take: lacking,
                hold: lacking,
                reclaim: lacking,
                may_hold: true,
                ..common
            }),
            planned => {
                let holds_spare = common.holds_spare && has_spare == Some(shard);
                let had = self.regrouping.as_ref().map_or(0, |it| it.had_on(shard));
                Some(Orders { hold: planned.max(had), holds_spare, ..common })
            }
        };
        self.shards.iter().enumerate().map(orders).collect()
    }

    /// The slots that it keeps on a shard, having lost a member.
    fn kept(&self, shard: usize) -> u32 {
        self.regrouping.as_ref().map_or(0, |it| it.kept_on(shard))
    }

    /// What shards say of it is then about all places together, and of no use.
    fn lacks_place(&self) -> bool {
        self.shape.within().is_some() && self.places.is_empty()
    }

    fn told_places(&self) -> impl Iterator<Item = (usize, &Place)> {
        let answered = self.in_order().filter(|&shard| self.answer(shard).is_some());
        answered.flat_map(|shard| self.told_places[shard].iter().map(move |place| (shard, place)))
    }

    fn weigh_availabilities(&mut self, now: Time, size: u32, rounds: &mut u64) {
        let settled = self.all_answered(now);
        if !settled && now < self.asked_at + SHARD_ANSWER_TIME {
            // The last shard to answer may have the best machines.
            return;
        }
        let grouping = self.shape.grouping.as_ref();
        if let Some((places, rooms)) = places::with_room(grouping, size, self.told_places()) {
            if self.has_old_answers && matches!(grouping, Some(Grouping::Near(_))) {
                // What has made room, such as another gang's end, may have made better room on other shards.
                return self.next_round(now, rounds);
            }
            self.places = places;
            self.shards.iter_mut().for_each(|view| view.planned = 0);
            rooms.into_iter().for_each(|(slots, shard)| self.shards[shard].planned += slots);
            (self.is_preempting, self.taking) = (false, true);
            return self.next_round(now, rounds);
        }
        self.has_old_answers = true;
        if settled && self.spilled && self.shape.within().is_some() {
            let best = Vec::from_iter(places::to_wait_for(size, &self.places, self.told_places()));
            // Its own place may be too small only until the lost machine is back.
            if best != self.places && (!best.is_empty() || self.regrouping.is_none()) {
                self.regrouping = None;
                self.places = best;
                self.shards.iter_mut().for_each(|view| view.planned = 0);
                return self.next_round(now, rounds);
            }
        }
        let has_place = !self.lacks_place();
        let answer = |shard: usize| self.answer(shard).unwrap_or_default();
        let mut parts = vec![0; self.shards.len()];
        let fits = has_place
            && (self.fill(&mut parts, size, |shard| answer(shard).free)
                || (settled
                    && self.spilled
                    && self.may_preempt()
                    && self.fill_by_preempting(&mut parts, size)));
        let common = self.common_orders();
        let ever =
            |shard: usize| if self.answer(shard).is_some() { self.ever(shard, common) } else { 0 };
        let holds_suffice = self.shards.iter().map(|view| view.planned).sum::<u32>() == size
            && self.shards.iter().enumerate().all(|(shard, view)| view.planned <= ever(shard));
        if fits {
            self.is_preempting =
                parts.iter().enumerate().any(|(shard, &part)| part > answer(shard).free);
            self.taking = true;
            self.next_round(now, rounds);
        } else if settled && !self.spilled {
            return self.ask_for_less(now, rounds);
        } else if !settled || !has_place {
            return;
        } else if holds_suffice {
            // The others stay where they are, or what they have gathered would be lost.
            return self.move_a_hold(now);
        } else {
            if self.regrouping.is_some() {
                parts = (0..parts.len()).map(|shard| self.kept(shard)).collect();
            }
            if !self.fill(&mut parts, size, ever) {
                parts.fill(0);
            }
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
            plan.on_availability(
                1,
                Availability { round: plan.round, ..Availability::default() },
                Vec::new(),
            );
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
