//! Offers between their arrival from a shard and their end: shown, declined, expired or given back.

use bus_schema::internal::timing::OFFER_LIFETIME;
use bus_schema::internal::{Grant, OfferId, Outcome, ShardNews, ShardRun, Time};
use bus_schema::v1::{
    Code, DEFAULT_REFUSE, Decline, Envelope, Event, Offer, Rescind, RescindReason,
};
use bus_schema::{Seconds, WantId, quote};

use super::pursuit::Pursuit;
use super::{Effect, Proxy};

/// As many as a shard puts in one message.
const OFFERS_MERGED: usize = 100;
/// A message less the fields around its offers.
const OFFERS_BYTES: usize = bus_schema::limits::MAX_MESSAGE_BYTES - 1024;

pub struct Held {
    pub grant: Grant,
    /// `None` for a part of a gang that is not complete, which the framework has not been shown.
    pub shown: Option<Time>,
    /// All the offers of its gang, once that is shown.
    pub gang: Vec<OfferId>,
}

fn slots(grant: &Grant) -> u32 {
    grant.offer.slots.unwrap_or(0)
}

/// Only a gang has more offers than came in one message, and so may need several events.
fn in_events(offers: Vec<Offer>) -> Vec<Vec<Offer>> {
    if offers.len() <= OFFERS_MERGED {
        return vec![offers];
    }
    let (mut events, mut event, mut room) = (Vec::new(), Vec::<Offer>::new(), OFFERS_BYTES);
    for offer in offers {
        let bytes = serde_json::to_vec(&offer).map_or(0, |json| json.len() + 1);
        if let Some(last) = event.last_mut().filter(|_| bytes > room) {
            last.more = true;
            events.push(std::mem::take(&mut event));
            room = OFFERS_BYTES;
        }
        room = room.saturating_sub(bytes);
        event.push(offer);
    }
    events.push(event);
    events
}

impl Proxy {
    /// The want that an offer was cut for, if that still has the same shape.
    pub(super) fn pursuit_of(&self, grant: &Grant) -> Option<&Pursuit> {
        self.wants
            .get(grant.offer.want.as_ref()?)
            .filter(|pursuit| grant.round >= pursuit.first_round)
    }

    pub(super) fn on_shard_news(&mut self, from: ShardRun, term: u64, news: ShardNews) {
        let shard = usize::from(from.shard.0);
        if term > self.term {
            self.suspect_successor();
        }
        let Some(link) =
            self.links.get_mut(shard).filter(|link| term == self.term && link.run <= Some(from))
        else {
            return;
        };
        if link.run.replace(from).is_some_and(|old| old != from) {
            link.seen = None;
            link.refresh_now();
            let orphans =
                self.offers.keys().copied().filter(|offer| offer.shard == from.shard).collect();
            self.give_back(orphans, RescindReason::Failover, false);
        }
        let mut shown = Vec::new();
        news.grants.into_iter().for_each(|grant| self.on_grant(shard, grant, &mut shown));
        self.show(shown);
        let mut patience = self.patience.as_millis();
        for (offer, reason) in news.recalls {
            let wanted = reason == RescindReason::WantedElsewhere;
            let Some(held) = self.offers.get(&offer) else { continue };
            // The framework is not sitting on parts that it has not seen.
            let had_time = held.shown.is_some_and(|shown| self.now >= shown + self.patience);
            if had_time || !wanted {
                self.give_back(vec![offer], reason, wanted);
                patience = self.patience.as_millis() / if wanted { 2 } else { 1 };
            }
        }
        self.patience = Seconds::from_millis(patience);
        for (want, availability) in news.availabilities {
            self.links[shard].is_barren = availability.ever_with_headroom == 0;
            if let Some(pursuit) = self.wants.get_mut(&want) {
                pursuit.on_availability(shard, availability);
                self.stale_wants.insert(want);
            }
        }
    }

    fn show(&mut self, offers: Vec<Offer>) {
        if let Some(Effect::Event(Envelope { event: Event::Offers(earlier), .. })) =
            self.effects.last_mut()
            && earlier.len() + offers.len() <= OFFERS_MERGED
        {
            earlier.extend(offers);
        } else if !offers.is_empty() {
            in_events(offers).into_iter().for_each(|offers| self.emit(Event::Offers(offers)));
        }
    }

    fn on_grant(&mut self, shard: usize, mut grant: Grant, shown: &mut Vec<Offer>) {
        let (id, link) = (grant.id, &mut self.links[shard]);
        if link.seen >= Some(id) {
            return;
        }
        (link.seen, link.last_offer, link.is_barren) = (Some(id), Some(self.now), false);
        grant.offer.want.iter().for_each(|want| link.note_offer(self.now, want, slots(&grant)));
        self.tasks.note_own_offer(id);

        let room = match (&grant.offer.want, self.pursuit_of(&grant)) {
            _ if !self.seeks_offers(&grant.offer.role) => 0,
            (None, _) => {
                u32::from(self.record.as_ref().is_some_and(|record| record.wants.is_none()))
            }
            (Some(_), Some(pursuit))
                if pursuit.shape.gang.is_some()
                    && !pursuit.needs_part(shard, grant.round, slots(&grant)) =>
            {
                0
            }
            (Some(want), Some(pursuit)) => self.unmet(want, pursuit),
            (Some(_), None) => 0,
        };
        if room == 0 {
            return self.links[shard].outcomes.push((id, Outcome::Surplus));
        }
        let mut ready = vec![id];
        let mut gang = Vec::new();
        if let Some((want, pursuit)) = grant
            .offer
            .want
            .clone()
            .and_then(|want| Some((want.clone(), self.wants.get_mut(&want)?)))
        {
            pursuit.on_offer(self.now, shard, slots(&grant));
            if room < slots(&grant) {
                // Another shard met part of the want first. The rest returns with the answer.
                (grant.offer.slots, grant.offer.resources) =
                    (Some(room), pursuit.shape.resources.times(room.into()));
            }
            if let Some(size) = pursuit.shape.gang {
                pursuit.parts.push(id);
                ready = if pursuit.has_every_part() {
                    std::mem::take(&mut pursuit.parts)
                } else {
                    Vec::new()
                };
                pursuit.offered = if ready.is_empty() { 0 } else { size };
                gang = ready.clone();
            } else {
                pursuit.offered += slots(&grant);
                pursuit.since = pursuit.since.map(|_| self.now);
            }
            self.stale_wants.insert(want);
        }
        self.offers.insert(id, Held { grant, shown: None, gang: Vec::new() });
        for id in ready {
            let Some(held) = self.offers.get_mut(&id) else { continue };
            (held.shown, held.gang) = (Some(self.now), gang.clone());
            self.expiries.insert((self.now + OFFER_LIFETIME, id));
            shown.push(held.grant.offer.clone());
        }
    }

    /// An offer that the framework has been shown and may still answer.
    pub(super) fn open_offer(&self, id: &str) -> Option<OfferId> {
        let id = id.parse().ok()?;
        self.offers.get(&id).filter(|held| held.shown.is_some()).map(|_| id)
    }

    /// Ends an offer and tells its shard. `fate` is what a later attempt to use it is told.
    pub(super) fn settle(
        &mut self,
        id: OfferId,
        outcome: Outcome,
        fate: &'static str,
    ) -> Option<Held> {
        let (held, lapsed) = (self.offers.remove(&id)?, outcome == Outcome::Lapsed);
        let launched = matches!(outcome, Outcome::Launched { .. });
        let refused =
            held.shown.is_some() && (lapsed || matches!(outcome, Outcome::Declined { .. }));
        held.shown.into_iter().for_each(|shown| self.count_outcome(&outcome, shown));
        self.links[usize::from(id.shard.0)].outcomes.push((id, outcome));
        if let Some(shown) = held.shown {
            self.expiries.remove(&(shown + OFFER_LIFETIME, id));
            self.spent.note(id, fate, lapsed.then_some(shown));
        }
        if let Some(want) =
            held.grant.offer.want.clone().filter(|_| self.pursuit_of(&held.grant).is_some())
        {
            let shown_slots = held.shown.map_or(0, |_| slots(&held.grant));
            self.wants.entry(want.clone()).and_modify(|pursuit| {
                pursuit.offered = pursuit.offered.saturating_sub(shown_slots);
                if launched {
                    pursuit.on_launch();
                } else if refused {
                    pursuit.on_refusal(self.now);
                }
            });
            self.stale_wants.insert(want);
        }
        Some(held)
    }

    fn count_outcome(&mut self, outcome: &Outcome, shown: Time) {
        let counts = &mut self.offer_counts;
        match outcome {
            Outcome::Launched { .. } => counts.accepted += 1,
            Outcome::Declined { .. } => counts.declined += 1,
            Outcome::Lapsed => counts.lapsed += 1,
            Outcome::Surplus => return,
        }
        let held = counts.held_secs.as_millis() + self.now.since(shown).as_millis();
        counts.held_secs = Seconds::from_millis(held);
    }

    /// Returns offers that the framework has not answered, each with the rest of its gang.
    pub(super) fn give_back(&mut self, mut ids: Vec<OfferId>, reason: RescindReason, sat_on: bool) {
        let fate = if reason == RescindReason::Expired { "has expired" } else { "was rescinded" };
        let mut rescinded = Vec::new();
        while let Some(id) = ids.pop() {
            let Some(held) =
                self.settle(id, if sat_on { Outcome::Lapsed } else { Outcome::Surplus }, fate)
            else {
                continue;
            };
            if held.shown.is_some() {
                ids.extend(held.gang.iter().filter(|other| self.offers.contains_key(other)));
                rescinded.push(id.to_string());
            } else if let Some(want) =
                held.grant.offer.want.as_ref().filter(|_| self.pursuit_of(&held.grant).is_some())
            {
                self.give_up_parts(want);
            }
        }
        if !rescinded.is_empty() {
            rescinded.reverse();
            self.emit(Event::Rescind(Rescind::new(rescinded, reason)));
        }
    }

    pub(super) fn give_up_parts(&mut self, want: &WantId) {
        let Some(pursuit) = self.wants.get_mut(want).filter(|pursuit| pursuit.shape.gang.is_some())
        else {
            return;
        };
        pursuit.stop_taking(self.now, &mut self.rounds);
        for part in std::mem::take(&mut pursuit.parts) {
            self.offers.remove(&part);
            self.links[usize::from(part.shard.0)].outcomes.push((part, Outcome::Surplus));
        }
    }

    /// A framework that accepts an offer after its recall is slow and not idle, and gets longer next time.
    pub(super) fn allow_for_lateness(&mut self, offers: &[String]) {
        if let Some(shown) = offers.iter().filter_map(|name| self.spent.lapsed_since(name)).min() {
            let took = self.now.since(shown).as_millis();
            self.patience = Seconds::from_millis(took + took / 2).min(OFFER_LIFETIME);
            self.revivals += u64::from(took < OFFER_LIFETIME.as_millis());
        }
    }

    pub(super) fn expire_offers(&mut self) {
        let due = self.expiries.iter().take_while(|&&(at, _)| at <= self.now);
        self.give_back(due.map(|&(_, id)| id).collect(), RescindReason::Expired, true);
    }

    pub(super) fn decline(&mut self, request: Decline) {
        let refuse = request.refuse_secs.unwrap_or(DEFAULT_REFUSE);
        let mut rest_of_gangs = Vec::new();
        for name in &request.offers {
            let outcome = Outcome::Declined { refuse, hit_headroom: false };
            match self.open_offer(name).and_then(|id| self.settle(id, outcome, "was declined")) {
                Some(held) => rest_of_gangs.extend(held.gang),
                None => self.warn(
                    Code::StaleOffer,
                    format!("offer {} {}", quote(name), self.spent.fate(name)),
                ),
            }
        }
        self.give_back(rest_of_gangs, RescindReason::GangBroken, false);
    }
}
