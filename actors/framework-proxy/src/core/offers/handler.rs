//! An offer between its arrival from a shard and its end: shown, declined, expired or given back.

use std::collections::BTreeMap;

use bus_schema::internal::timing::OFFER_LIFETIME;
use bus_schema::internal::{Grant, OfferId, Outcome, ShardRun, Time};
use bus_schema::limits::MAX_MESSAGE_BYTES;
use bus_schema::v1::{
    Code, DEFAULT_REFUSE, Decline, Envelope, Event, Offer, Rescind, RescindReason,
};
use bus_schema::{Seconds, WantId, quote};

use super::{Held, Offers};
use crate::Effect;
use crate::core::context::{Context, Outbox};
use crate::core::demand::{Demand, slots};

/// As many as a shard puts in one message.
const OFFERS_MERGED: usize = 100;
/// A message less the fields around its offers.
const OFFERS_BYTES: usize = MAX_MESSAGE_BYTES - 1024;

/// The offers, with the parts of the proxy that the end of one bears on.
pub struct OfferHandler<'a> {
    pub ctx: &'a Context,
    pub demand: &'a mut Demand,
    pub offers: &'a mut Offers,
    pub out: &'a mut Outbox,
}

impl OfferHandler<'_> {
    /// Tells whether this allocator is its shard's latest. The offers of one that it has replaced are void.
    pub fn hear_from(&mut self, from: ShardRun) -> bool {
        let Some(is_successor) = self.demand.links.hear_from(from) else { return false };
        if is_successor {
            self.give_back(self.offers.held_from(from.shard).collect(), RescindReason::Failover);
        }
        true
    }

    /// Keeps `room` slots of a new offer, and returns the offers that the framework may now be shown.
    pub fn take(&mut self, mut grant: Grant, room: u32) -> Vec<Offer> {
        let (id, now) = (grant.id, self.ctx.now);
        if room == 0 {
            self.demand.links.report(id, Outcome::Surplus);
            return Vec::new();
        }
        let gang = self.demand.on_offer(now, &mut grant, room);
        self.offers.held.insert(id, Held { grant, shown: None, gang: Vec::new() });
        let mut ready = Vec::new();
        for id in gang.as_deref().unwrap_or(&[id]) {
            let Some(held) = self.offers.held.get_mut(id) else { continue };
            held.shown = Some(now);
            held.gang = gang.clone().unwrap_or_default();
            self.offers.expiries.insert((now + OFFER_LIFETIME, *id));
            ready.push(held.grant.offer.clone());
        }
        ready
    }

    pub fn show(&mut self, offers: Vec<Offer>) {
        if let Some(Effect::Event(Envelope { event: Event::Offers(earlier), .. })) =
            self.out.effects.last_mut()
            && earlier.len() + offers.len() <= OFFERS_MERGED
        {
            earlier.extend(offers);
        } else if !offers.is_empty() {
            for offers in in_events(offers) {
                self.out.emit(self.ctx.now, Event::Offers(offers));
            }
        }
    }

    pub fn on_recalls(&mut self, recalls: Vec<(OfferId, RescindReason)>) {
        let allowed = self.offers.time_to_answer;
        for (offer, reason) in recalls {
            let Some(held) = self.offers.held.get(&offer) else { continue };
            if reason != RescindReason::WantedElsewhere {
                self.give_back(vec![offer], reason);
                self.offers.time_to_answer = allowed;
            } else if held.shown.is_some_and(|shown| self.ctx.now >= shown + allowed) {
                self.give_back(vec![offer], reason);
                self.offers.time_to_answer = Seconds::from_millis(allowed.as_millis() / 2);
            }
        }
    }

    /// A framework that accepts an offer after its recall is slow and not idle, and gets longer next time.
    pub(super) fn allow_for_lateness(&mut self, names: &[String]) {
        let lapsed = names.iter().filter_map(|name| self.offers.closed.lapsed_since(name));
        let Some(shown) = lapsed.min() else { return };
        let took = self.ctx.now.since(shown).as_millis();
        self.offers.time_to_answer = Seconds::from_millis(took + took / 2).min(OFFER_LIFETIME);
        if took < OFFER_LIFETIME.as_millis() {
            self.demand.reopen_window();
        }
    }

    pub fn expire(&mut self) {
        let due = self.offers.expiries.iter().take_while(|&&(at, _)| at <= self.ctx.now);
        self.give_back(due.map(|&(_, id)| id).collect(), RescindReason::Expired);
    }

    pub fn decline(&mut self, request: Decline) {
        let refuse = request.refuse_secs.unwrap_or(DEFAULT_REFUSE);
        let mut rest_of_gangs = Vec::new();
        for name in &request.offers {
            let outcome = Outcome::Declined { refuse, hit_headroom: false };
            match self.offers.open_id(name).and_then(|id| self.close(id, outcome, "was declined")) {
                Some(held) => rest_of_gangs.extend(held.gang),
                None => {
                    let message =
                        format!("offer {} {}", quote(name), self.offers.closed.fate(name));
                    self.out.warn(Code::StaleOffer, message);
                }
            }
        }
        self.give_back(rest_of_gangs, RescindReason::GangBroken);
    }

    /// After the demand has changed.
    pub fn give_back_unwanted(&mut self) {
        // Tasks are left out of this sum: the count is lowered before those that ended are acknowledged.
        let mut offered: BTreeMap<&WantId, u32> = BTreeMap::new();
        let mut unwanted = Vec::new();
        for (&id, Held { grant, .. }) in &self.offers.held {
            let is_wanted = match (&grant.offer.want, self.demand.plan_for(grant)) {
                (Some(want), Some(plan)) => {
                    let so_far = offered.entry(want).or_default();
                    *so_far += slots(grant);
                    *so_far <= plan.count
                }
                _ => false,
            };
            if !is_wanted {
                unwanted.push(id);
            }
        }
        self.give_back(unwanted, RescindReason::DemandChanged);
    }

    /// Those in roles that the framework's user may no longer use.
    pub fn give_back_forbidden(&mut self) {
        let Context { id, users, .. } = self.ctx;
        let held = self.offers.held.iter();
        let forbidden = held.filter(|(_, held)| !users.may_use(&id.user, &held.grant.offer.role));
        self.give_back(forbidden.map(|(&id, _)| id).collect(), RescindReason::DemandChanged);
    }

    /// Returns offers that the framework has not answered, each with the rest of its gang.
    pub(super) fn give_back(&mut self, mut ids: Vec<OfferId>, reason: RescindReason) {
        let (outcome, fate) = match reason {
            RescindReason::Expired => (Outcome::Lapsed, "has expired"),
            RescindReason::WantedElsewhere => (Outcome::Lapsed, "was rescinded"),
            _ => (Outcome::Surplus, "was rescinded"),
        };
        let mut rescinded = Vec::new();
        while let Some(id) = ids.pop() {
            let Some(held) = self.close(id, outcome.clone(), fate) else { continue };
            if held.shown.is_some() {
                ids.extend(held.gang.iter().filter(|other| self.offers.held.contains_key(other)));
                rescinded.push(id.to_string());
            } else if let Some(want) = &held.grant.offer.want
                && self.demand.plan_for(&held.grant).is_some()
            {
                self.give_up_parts(want);
            }
        }
        if !rescinded.is_empty() {
            rescinded.reverse();
            self.out.emit(self.ctx.now, Event::Rescind(Rescind::new(rescinded, reason)));
        }
    }

    pub fn give_up_parts(&mut self, want: &WantId) {
        for part in self.demand.give_up_parts(self.ctx.now, want) {
            self.offers.held.remove(&part);
        }
    }

    /// Ends an offer and tells its shard. `fate` is what a later attempt to use it is told.
    pub(super) fn close(
        &mut self,
        id: OfferId,
        outcome: Outcome,
        fate: &'static str,
    ) -> Option<Held> {
        let held = self.offers.held.remove(&id)?;
        if let Some(shown) = held.shown {
            self.count(&outcome, shown);
            self.offers.expiries.remove(&(shown + OFFER_LIFETIME, id));
            self.offers.closed.note(id, fate, (outcome == Outcome::Lapsed).then_some(shown));
        }
        self.demand.on_offer_ended(self.ctx.now, &held.grant, held.shown.is_some(), outcome);
        Some(held)
    }

    fn count(&mut self, outcome: &Outcome, shown: Time) {
        let counts = &mut self.offers.counts;
        match outcome {
            Outcome::Launched { .. } => counts.accepted += 1,
            Outcome::Declined { .. } => counts.declined += 1,
            Outcome::Lapsed => counts.lapsed += 1,
            Outcome::Surplus => return,
        }
        let held = counts.held_secs.as_millis() + self.ctx.now.since(shown).as_millis();
        counts.held_secs = Seconds::from_millis(held);
    }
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
