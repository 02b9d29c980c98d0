//! Looks after the requests that still wait: tells their proxies how they stand, recalls offers and
//! takes back loans for them, and catches slow changes such as shares and headroom moving.

use std::collections::BTreeSet;

use bus_schema::Seconds;
use bus_schema::internal::{Outlook, Time};
use bus_schema::v1::RescindReason;

use super::access::Space;

use super::framework::{RequestKey, Topic};
use super::offers::Offer;
use super::window::PROMPT;
use super::{Allocator, TICK, clamp};

const REVIEW_EVERY: Seconds = Seconds::from_millis(500);
/// Bounds the work that one event can cause; the rest are next in line.
const REVIEWS_AT_ONCE: usize = 256;

/// One review looks at so many unanswered offers, and the next goes on from there.
const OFFERS_A_REVIEW: usize = 256;

impl Allocator {
    pub(super) fn review_at(&mut self, key: RequestKey, at: Time) {
        self.requests[key].next_review.replace(at).map(|old| self.reviews.remove(&(old, key)));
        self.reviews.insert((at, key));
    }

    /// Tells whether any was due.
    pub(super) fn review_due_requests(&mut self) -> bool {
        for done in 0..REVIEWS_AT_ONCE {
            let Some(&(at, key)) = self.reviews.first().filter(|&&(at, _)| at <= self.now) else {
                return done > 0;
            };
            self.reviews.remove(&(at, key));
            self.requests[key].next_review = None;
            if !self.requests[key].is_waiting() {
                continue;
            }
            // A gang is only offered once its proxy has heard that every part fits.
            let interval =
                if self.requests[key].shape.gang.is_some() { TICK } else { REVIEW_EVERY };
            let denied_until =
                Some(self.requests[key].denied_until).filter(|&until| until > self.now);
            self.review_at(key, denied_until.unwrap_or(self.now + interval));
            if self.awaits_pace(key) {
                // An outlook would say that there is no room, and have tasks preempted for it.
                self.wake(key);
                continue;
            }
            if let Topic::Want(_) = self.requests[key].topic {
                self.review_want(key);
            }
            self.wake_after_review(key);
        }
        true
    }

    fn review_want(&mut self, key: RequestKey) {
        self.note_quota_waiter(key);
        let (request, seeker) = (&self.requests[key], self.seeker(key));
        let (orders, gang, idle) = (request.orders, request.shape.gang, seeker.idle);
        let paused = self.frameworks[request.framework].window.paused_until.is_some();
        let wanted = if request.left > 0 { request.left } else { gang.unwrap_or(0) };
        let shape = &request.shape.resources;
        let least = shape.times(if gang.is_some() { wanted.into() } else { 1 });
        let blocked = paused || self.quota_bar(&seeker, &least).is_some();
        let all = shape.times(wanted.into());
        let allowed = if blocked { 0 } else { shape.times_in(&self.within_quota(&seeker, &all)) };

        if std::mem::replace(&mut self.requests[key].barred, blocked) != blocked {
            self.requeue(key);
        }
        let (mut free, mut soon) = (0, 0);
        if blocked {
            self.release_holds(key);
        } else {
            self.requests[key].hold_sought = false;
            self.note_hold_wish(key);
            self.trim_holds(key, self.most_held(key).max(orders.reclaim));
            let holds_already = !self.requests[key].held.is_empty();
            if (gang.is_some() || holds_already) && self.wants_hold(key) {
                self.seek_holds(key);
            }
            if !idle {
                self.recall_for(key, allowed);
            }
            if gang.is_some() {
                free = self.free_slots(key, allowed);
            }
            let mut plan = self.plan_evictions(key, allowed);
            soon = plan.iter().map(|eviction| eviction.slots).sum();
            let reclaim = u64::from(orders.reclaim.min(self.requests[key].left));
            if reclaim > 0 && (gang.is_none() || soon >= reclaim) {
                if reclaim < soon {
                    plan = self.plan_evictions(key, reclaim);
                }
                self.reclaim(key, plan);
            }
        }
        self.send_outlook(key, free, soon);
    }

    fn free_slots(&self, key: RequestKey, enough: u64) -> u64 {
        let seeker = self.seeker(key);
        let spaces =
            self.places(&seeker, 0, 0).filter_map(|glance| self.access(&seeker, glance.key()).ok());
        let slots = spaces.map(|space| space.slots(&seeker.shape.resources));
        slots.take(enough as usize).sum::<u64>().min(enough)
    }

    fn send_outlook(&mut self, key: RequestKey, free: u64, soon: u64) {
        let (ever, ever_with_headroom) = self.count_ever(key);
        let ready_by = self.holds_ready_by(key);
        let request = &mut self.requests[key];
        let Topic::Want(want) = &request.topic else { return };
        let unsent =
            self.frameworks[request.framework].unsent.iter().map(|&offer| &self.offers[offer]);
        let coming: u32 = unsent
            .filter(|offer| offer.gang && offer.topic == request.topic)
            .map(|offer| offer.slots)
            .sum();
        let account = self.accounts[request.tenant].account;
        let guaranteed = self.accounts.quotas.guaranteed_slots(account, &request.shape.resources);
        let outlook = Outlook {
            round: request.round,
            ready_by,
            guaranteed: guaranteed.map(|(_, slots)| clamp(slots)),
            free: clamp(free),
            soon: clamp(soon).saturating_add(coming),
            ever,
            ever_with_headroom,
        };
        if request.outlook_sent.replace(outlook) != Some(outlook) {
            self.news.entry(request.framework).or_default().outlooks.push((want.clone(), outlook));
            self.news_has_outlooks = true;
        }
    }

    /// Counted only as far as matters, and again only when the cluster has changed.
    fn count_ever(&mut self, key: RequestKey) -> (u32, u32) {
        let cluster = (self.fleet.edition, self.accounts.cluster.total.clone());
        let request = &self.requests[key];
        if let Some((_, counts)) =
            request.ever.as_ref().filter(|(counted_in, _)| *counted_in == cluster)
        {
            return *counts;
        }
        let enough = u64::from(request.shape.gang.unwrap_or(1));
        let (mut plain, mut with_headroom) = (0, 0);
        for agent in self.fleet.big_enough(&request.shape.resources) {
            let slots = self.slots_ever(&request.shape, &self.fleet[agent]);
            (plain, with_headroom) =
                (plain + slots.0.min(enough), with_headroom + slots.1.min(enough));
            if plain >= enough {
                break;
            }
        }
        let counts = (clamp(plain.min(enough)), clamp(with_headroom.min(enough)));
        self.requests[key].ever = Some((cluster, counts));
        counts
    }

    /// Recalls offers that other frameworks sit on, where that would give this want up to `wanted` slots.
    /// The oldest go first, so those that are being recalled already are counted before any is added.
    fn recall_for(&mut self, key: RequestKey, mut wanted: u64) {
        let seeker = self.seeker(key);
        let is_stale = |offer: &Offer| {
            Some(offer.framework) != seeker.framework
                && offer.number.is_some()
                && self.now >= offer.made + PROMPT
        };
        let (mut recalled, mut seen, mut next) = (Vec::new(), BTreeSet::new(), 0);
        let unanswered = self.offers.unanswered(self.now, self.requests[key].recall_from);
        for (count, (offer_key, offer)) in unanswered.enumerate() {
            if wanted == 0 {
                break;
            }
            if count == OFFERS_A_REVIEW {
                next = offer_key;
                break;
            }
            let agent_key = offer.agent;
            if !is_stale(offer)
                || !seen.insert(agent_key)
                || self.admits(&seeker, agent_key).is_err()
            {
                continue;
            }
            let agent = &self.fleet[agent_key];
            let slots = |space: &Space| {
                self.narrow(&seeker, agent, space.clone())
                    .map_or(0, |space| space.slots(&seeker.shape.resources))
            };
            let mut space = Space::free(agent, seeker.shape);
            let (mut had, mut tried) = (slots(&space), Vec::new());
            for offer in agent.offers.keys().copied().filter(|&it| is_stale(&self.offers[it])) {
                if wanted == 0 {
                    break;
                }
                space.add(agent, seeker.shape, &self.offers[offer].lot);
                tried.push(offer);
                let has = slots(&space);
                if has > had {
                    recalled.append(&mut tried);
                    (wanted, had) = (wanted.saturating_sub(has - had), has);
                }
            }
        }
        self.requests[key].recall_from = next;
        if next > 0 && recalled.is_empty() {
            self.review_at(key, self.now + TICK);
        }
        for offer in recalled {
            self.recall(offer, RescindReason::WantedElsewhere);
        }
    }
}
