//! Keeps each shard's picture of this framework up to date: changes at once, and everything now and then.

use std::collections::{BTreeMap, BTreeSet};

use bus_schema::internal::timing::DEMAND_REFRESH;
use bus_schema::internal::{
    AgentPageQuery, Ask, DemandUpdate, FrameworkNote, Grant, OfferId, Orders, Outcome, Post,
    ShardId, ShardRun, Time, ToShard,
};
use bus_schema::{AgentName, RoleName, Seconds, WantId};

use super::slots;
use crate::core::context::{Context, Outbox};

/// With nothing to ask or hold, it says so this many times and then lets the shard forget it.
const IDLE_REFRESHES: u32 = 2;
/// Notes with nothing to settle are merged beyond this rate, so that no flood of calls reaches a shard.
const NOTES_IN_A_BURST: u32 = 10;
const BURST: Seconds = Seconds::from_millis(10);
/// A shard that is asked for so many slots of a want does the same if they are a few more or fewer,
/// so it hears of that with the next note, or after a while.
const PLENTY: u32 = 64;
const SMALL_CHANGES_WAIT: Seconds = Seconds::from_millis(250);
const MISSING_AT_ONCE: usize = 4096;

/// As in [`DemandUpdate`].
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Counters {
    pub changes: u64,
    pub revivals: u64,
    pub launches: u64,
}

/// What notes say that other parts of the proxy know.
pub struct Framework<Offers, PageQuery> {
    pub term: u64,
    pub preemptible: bool,
    /// The roles in which it takes classic offers.
    pub classic: Vec<RoleName>,
    /// Gives the offers that it holds from a shard.
    pub offers_from: Offers,
    pub page_query_for: PageQuery,
}

/// What one shard has been told, and is yet to be.
#[derive(Default)]
struct Link {
    run: Option<ShardRun>,
    /// The latest offer from that run.
    seen: Option<OfferId>,
    outcomes: Vec<(OfferId, Outcome)>,
    last_offer: Option<Time>,
    wants_census: bool,
    /// It has no agent that could ever run the want that it last spoke of, so new wants begin elsewhere.
    is_unsuitable: bool,
    missing: BTreeSet<AgentName>,
    burst_began: Time,
    notes_in_burst: u32,
    /// Wants to send again even if their asks are the same, since the shard has acted on them.
    changed: BTreeSet<WantId>,
    /// By how many slots the shard's picture of those may be wrong, and since when.
    drift: Option<(u32, Time)>,
    seq: u64,
    asks: BTreeMap<WantId, Ask>,
    told_classic: Vec<RoleName>,
    told_counters: Counters,
    refreshed: Option<Time>,
    idle_refreshes: u32,
}

impl Link {
    fn refresh_now(&mut self) {
        self.refreshed = None;
        self.idle_refreshes = 0;
    }

    /// When a note must go that has neither outcomes nor the whole demand.
    fn next_note(&self, now: Time, is_untold: bool) -> Option<Time> {
        let is_urgent = is_untold || self.wants_census || !self.missing.is_empty();
        let due = if is_urgent { now } else { self.changes_due()? };
        Some(if self.notes_in_burst >= NOTES_IN_A_BURST { due.max(now + BURST) } else { due })
    }

    /// The asks to send and the wants to withdraw, which then count as told.
    fn take_changes(&mut self, whole: bool) -> (Vec<Ask>, Vec<WantId>) {
        let changed = std::mem::take(&mut self.changed);
        let asks = match whole {
            true => self.asks.values().cloned().collect(),
            false => changed.iter().filter_map(|want| self.asks.get(want).cloned()).collect(),
        };
        (asks, changed.into_iter().filter(|want| !self.asks.contains_key(want)).collect())
    }

    /// Its shard has offered so many slots for this want.
    fn note_offer(&mut self, now: Time, want: &WantId, slots: u32) {
        let is_small = self.asks.get(want).is_some_and(asks_plenty);
        self.note_change(now, want, if is_small { slots } else { PLENTY });
    }

    fn set_ask(&mut self, now: Time, want: &WantId, ask: Option<Ask>) {
        let drift = match (self.asks.get(want), &ask) {
            (old, new) if old == new.as_ref() => return,
            (Some(old), Some(new))
                if asks_plenty(old) && asks_plenty(new) && differ_in_count(old, new) =>
            {
                old.orders.take.abs_diff(new.orders.take).max(old.running.abs_diff(new.running))
            }
            _ => PLENTY,
        };
        self.note_change(now, want, drift);
        match ask {
            Some(ask) => self.asks.insert(want.clone(), ask),
            None => self.asks.remove(want),
        };
    }

    fn note_change(&mut self, now: Time, want: &WantId, slots: u32) {
        self.changed.insert(want.clone());
        let (drift, _) = self.drift.get_or_insert((0, now));
        *drift = drift.saturating_add(slots);
    }

    /// When the shard must hear of the wants that have changed.
    fn changes_due(&self) -> Option<Time> {
        self.drift.map(
            |(slots, since)| if slots < PLENTY / 2 { since + SMALL_CHANGES_WAIT } else { since },
        )
    }
}

fn asks_plenty(ask: &Ask) -> bool {
    ask.orders.take >= PLENTY && ask.orders.reclaim == 0 && ask.shape.gang.is_none()
}

fn differ_in_count(old: &Ask, new: &Ask) -> bool {
    (old.round, &old.shape) == (new.round, &new.shape)
        && Orders { take: new.orders.take, ..old.orders } == new.orders
}

pub struct Links {
    by_shard: Vec<Link>,
    /// When notes that were held back are to be sent.
    due: Option<Time>,
}

impl Links {
    pub(super) fn new(shards: usize) -> Self {
        Self { by_shard: (0..shards).map(|_| Link::default()).collect(), due: None }
    }

    pub(super) fn len(&self) -> usize {
        self.by_shard.len()
    }

    pub(super) fn next_due(&self) -> Option<Time> {
        self.due
    }

    fn of(&mut self, shard: ShardId) -> Option<&mut Link> {
        self.by_shard.get_mut(usize::from(shard.0))
    }

    pub fn resync(&mut self, shard: ShardId) {
        self.of(shard).into_iter().for_each(Link::refresh_now);
    }

    /// `None` if this allocator has been replaced. Otherwise, whether it has just replaced another.
    pub fn hear_from(&mut self, from: ShardRun) -> Option<bool> {
        let link = self.of(from.shard).filter(|link| link.run <= Some(from))?;
        let is_successor = link.run.replace(from).is_some_and(|old| old != from);
        if is_successor {
            link.seen = None;
            link.refresh_now();
        }
        Some(is_successor)
    }

    /// Tells whether the offer is new.
    pub fn note_grant(&mut self, now: Time, grant: &Grant) -> bool {
        let Some(link) = self.of(grant.id.shard).filter(|link| link.seen < Some(grant.id)) else {
            return false;
        };
        link.seen = Some(grant.id);
        link.last_offer = Some(now);
        link.is_unsuitable = false;
        if let Some(want) = &grant.offer.want {
            link.note_offer(now, want, slots(grant));
        }
        true
    }

    pub fn report(&mut self, offer: OfferId, outcome: Outcome) {
        if let Some(link) = self.of(offer.shard) {
            link.outcomes.push((offer, outcome));
        }
    }

    /// Tells its shard that an agent does not answer.
    pub fn report_missing(&mut self, agent: &AgentName) {
        if let Some(link) = self.of(ShardId::of(agent, self.len() as u16)) {
            link.missing.insert(agent.clone());
        }
    }

    pub fn ask_for_census(&mut self, shard: ShardId) {
        if let Some(link) = self.of(shard) {
            link.wants_census = true;
        }
    }

    pub(super) fn set_unsuitable(&mut self, shard: ShardId, is_unsuitable: bool) {
        if let Some(link) = self.of(shard) {
            link.is_unsuitable = is_unsuitable;
        }
    }

    /// The shard at which a new want begins, counting round from `start`.
    pub(super) fn first_suitable(&self, start: usize) -> usize {
        let mut in_turn = (start..).map(|at| at % self.len()).take(self.len());
        in_turn.find(|&shard| !self.by_shard[shard].is_unsuitable).unwrap_or(start)
    }

    pub(super) fn last_offer(&self, shard: usize) -> Option<Time> {
        self.by_shard[shard].last_offer
    }

    /// Takes one for each shard, in their order.
    pub(super) fn set_asks(
        &mut self,
        now: Time,
        want: &WantId,
        asks: impl Iterator<Item = Option<Ask>>,
    ) {
        for (link, ask) in self.by_shard.iter_mut().zip(asks) {
            link.set_ask(now, want, ask);
        }
    }

    pub(super) fn send_notes<O: Iterator<Item = OfferId>>(
        &mut self,
        ctx: &Context,
        framework: &Framework<impl Fn(ShardId) -> O, impl Fn(ShardId) -> Option<AgentPageQuery>>,
        counters: Counters,
        revived: &BTreeMap<RoleName, u64>,
        out: &mut Outbox,
    ) {
        let Framework { term, preemptible, classic, offers_from, page_query_for } = framework;
        let now = ctx.now;
        self.due = None;
        for (shard, link) in ShardId::all(u16::MAX).zip(&mut self.by_shard) {
            let is_asking = !link.asks.is_empty() || !classic.is_empty();
            if is_asking || offers_from(shard).next().is_some() || !link.outcomes.is_empty() {
                link.idle_refreshes = 0;
            }
            let is_refresh_due = link.refreshed.is_none_or(|at| now >= at + DEMAND_REFRESH);
            let whole = is_refresh_due && link.idle_refreshes < IDLE_REFRESHES;
            // Counters mean nothing to a shard that is asked for nothing, so they wait until it is.
            let is_untold =
                link.told_classic != *classic || (is_asking && link.told_counters != counters);
            if now >= link.burst_began + BURST {
                link.burst_began = now;
                link.notes_in_burst = 0;
            }
            if !whole && link.outcomes.is_empty() {
                let Some(due) = link.next_note(now, is_untold) else { continue };
                if due > now {
                    self.due = Some(self.due.map_or(due, |other| other.min(due)));
                    continue;
                }
                link.notes_in_burst += 1;
            }

            link.drift = None;
            let mut demand = None;
            if whole || is_untold || !link.changed.is_empty() {
                let (asks, withdrawn) = link.take_changes(whole);
                link.told_classic.clone_from(classic);
                link.told_counters = counters;
                demand = Some(DemandUpdate {
                    classic: classic.clone(),
                    preemptible: *preemptible,
                    asks,
                    withdrawn,
                    whole: whole.then(|| offers_from(shard).collect()),
                    seen: link.seen,
                    changes: counters.changes,
                    revivals: counters.revivals,
                    launches: counters.launches,
                    revived: revived.clone(),
                });
            }
            if whole {
                link.refreshed = Some(now);
                link.idle_refreshes += 1;
            }
            link.seq += 1;
            let census = std::mem::take(&mut link.wants_census);
            let note = FrameworkNote {
                framework: ctx.id.clone(),
                term: *term,
                epoch: ctx.epoch,
                seq: link.seq,
                outcomes: std::mem::take(&mut link.outcomes),
                demand,
                census,
                page: page_query_for(shard).filter(|_| census),
                missing: std::iter::from_fn(|| link.missing.pop_first())
                    .take(MISSING_AT_ONCE)
                    .collect(),
            };
            out.post(Post::Shard(shard, ToShard::Framework(note)));
        }
    }
}

#[cfg(test)]
mod tests {
    use bus_schema::internal::Shape;

    use super::*;

    fn ask(take: u32) -> Ask {
        let shape = Shape::classic("ada".parse().unwrap(), false);
        let orders = Orders { take, ..Orders::default() };
        let (want, since) = ("w".parse().unwrap(), Time(0));
        Ask {
            want,
            shape,
            since,
            forecast: None,
            is_overdue: false,
            running: 0,
            round: 1,
            orders,
            places: Vec::new(),
            kept: BTreeMap::new(),
            has_tasks: false,
        }
    }

    /// How long a shard that knows the first ask goes without hearing of the others.
    fn delay(
        first: Ask,
        later: impl IntoIterator<Item = Option<Ask>>,
        offered: u32,
    ) -> Option<u64> {
        let (mut link, want) = (Link::default(), first.want.clone());
        link.asks.insert(want.clone(), first);
        later.into_iter().for_each(|ask| link.set_ask(Time(0), &want, ask));
        (0..offered).for_each(|_| link.note_offer(Time(0), &want, 1));
        link.changes_due().map(|due| due.0)
    }

    #[test]
    fn only_small_changes_to_a_want_that_lacks_plenty_may_wait() {
        assert_eq!(delay(ask(500), [Some(ask(500))], 0), None);
        assert_eq!(delay(ask(500), [Some(ask(499)), Some(ask(501))], 3), Some(250));
        assert_eq!(delay(ask(500), (460..500).rev().map(|it| Some(ask(it))), 0), Some(0));
        assert_eq!(delay(ask(500), [], 40), Some(0));
        assert_eq!(delay(ask(10), [], 1), Some(0));
        assert_eq!(delay(ask(10), [Some(ask(11))], 0), Some(0));
        assert_eq!(delay(ask(500), [None], 0), Some(0));
        assert_eq!(delay(ask(500), [Some(Ask { round: 2, ..ask(500) })], 0), Some(0));
    }
}
