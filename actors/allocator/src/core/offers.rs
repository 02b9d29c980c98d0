//! The life of an offer: drafted slot by slot, cleared with the ledger if need be, sent, and closed.

use std::collections::BTreeMap;
use std::ops::Index;

use bus_schema::internal::timing::{OFFER_BACKSTOP, OFFER_LIFETIME};
use bus_schema::internal::{Grant, ImageSupport, Launch, OfferId, Time};
use bus_schema::v1::{self, OfferedGpu, RescindReason};
use bus_schema::{Milli, Resources, RoleName};

use super::Allocator;
use super::agent::Lot;
use super::fleet::AgentKey;
use super::framework::{FrameworkKey, RequestKey, Topic};
use super::usage::TenantKey;
use super::window::PROMPT;

/// Rises with age, and is never used twice.
pub type OfferKey = u64;

/// A shard makes no more offers while so many that are younger than [`PROMPT`] are open. More would
/// only queue at their proxies until they seemed to be ignored.
const MOST_YOUNG: usize = 1024;

pub struct Offer {
    pub framework: FrameworkKey,
    pub topic: Topic,
    pub round: u64,
    pub agent: AgentKey,
    pub role: RoleName,
    pub tenant: TenantKey,
    pub lot: Lot,
    pub slots: u32,
    /// The part that tasks without GPUs may use.
    plain: Resources,
    pub preemptible: bool,
    pub backfills: bool,
    pub gang: bool,
    pub to_idle: bool,
    pub made: Time,
    /// Offers are numbered as they are sent, so that "all up to this one" means something to a proxy.
    pub number: Option<u64>,
    recalled: Option<Time>,
}

#[derive(Default)]
pub struct Offers {
    open: BTreeMap<OfferKey, Box<Offer>>,
    /// Offers that this run of the scheduler may still add to.
    pub drafts: BTreeMap<(RequestKey, AgentKey), OfferKey>,
    pub held_by_idle: Resources,
    /// How many offers from `young_from` on are open: to busy frameworks, and to idle ones. They are
    /// counted apart so that idle frameworks delay only each other.
    young: [usize; 2],
    young_from: OfferKey,
    made: u64,
    sent: u64,
}

impl Index<OfferKey> for Offers {
    type Output = Offer;

    fn index(&self, key: OfferKey) -> &Offer {
        &self.open[&key]
    }
}

impl Offers {
    pub fn oldest_first(&self) -> impl Iterator<Item = (OfferKey, &Offer)> {
        self.open.iter().map(|(&key, offer)| (key, &**offer))
    }

    /// Whether further offers to idle frameworks, or to the others, must wait for answers.
    pub fn are_paced(&mut self, now: Time, to_idle: bool) -> bool {
        while self.young[usize::from(to_idle)] >= MOST_YOUNG
            && let Some((key, oldest)) = self.open.range(self.young_from..).next()
        {
            if now < oldest.made + PROMPT {
                return true;
            }
            self.young[usize::from(oldest.to_idle)] -= 1;
            self.young_from = key + 1;
        }
        false
    }

    /// How many young offers the pace waits for, as of the last [`Self::are_paced`], if it does.
    pub fn awaited(&self, to_idle: bool) -> Option<usize> {
        Some(self.young[usize::from(to_idle)]).filter(|&young| young >= MOST_YOUNG)
    }

    /// Those from `first` on that their frameworks have had long enough to answer.
    pub fn unanswered(
        &self,
        now: Time,
        first: OfferKey,
    ) -> impl Iterator<Item = (OfferKey, &Offer)> {
        let offers = self.open.range(first..).map(|(&key, offer)| (key, &**offer));
        let old = offers.take_while(move |(_, offer)| now >= offer.made + PROMPT);
        old.filter(|(_, offer)| offer.number.is_some())
    }
}

impl Allocator {
    /// Adds a lot to the offer that a request is getting on an agent. The caller charges for it.
    pub(super) fn draft(
        &mut self,
        key: RequestKey,
        agent: AgentKey,
        mut lot: Lot,
        backfills: bool,
        plain: Option<Resources>,
    ) {
        let request = &self.requests[key];
        let to_idle = self.is_idle(request);
        let offer_key = *self.offers.drafts.entry((key, agent)).or_insert_with(|| {
            self.offers.young[usize::from(to_idle)] += 1;
            self.offers.made += 1;
            self.offers.made
        });
        self.fleet.occupy(agent, |agent| {
            agent.offers.insert(offer_key, ());
            agent.add_offered(&mut lot, request.is_classic());
        });
        let (framework, shape) = (&mut self.frameworks[request.framework], &request.shape);
        framework.unsent.insert(offer_key);
        let offer = self.offers.open.entry(offer_key).or_insert_with(|| {
            Box::new(Offer {
                framework: request.framework,
                topic: request.topic.clone(),
                round: request.round,
                agent,
                role: shape.role.clone(),
                tenant: self.accounts.keep(request.tenant),
                lot: Lot::default(),
                slots: 0,
                plain: Resources::default(),
                preemptible: shape.preemptible,
                backfills: false,
                gang: shape.gang.is_some(),
                to_idle,
                made: self.now,
                number: None,
                recalled: None,
            })
        });
        offer.lot.add(&lot);
        offer.slots += 1;
        offer.plain += plain.as_ref().unwrap_or(&lot.resources);
        offer.backfills |= backfills;
        if offer.to_idle {
            self.offers.held_by_idle += &lot.resources;
        }
        self.refresh_capacity(false);
    }

    pub(super) fn finish_drafts(&mut self) {
        if self.offers.drafts.is_empty() {
            return;
        }
        let mut drafts: Vec<OfferKey> =
            std::iter::from_fn(|| self.offers.drafts.pop_first()).map(|(_, key)| key).collect();
        drafts.sort_unstable();
        for key in drafts {
            let Offer { tenant, preemptible, .. } = self.offers[key];
            if self.accounts.quotas.governs(self.accounts[tenant].account, preemptible) {
                self.budget.pending.insert(key);
            } else {
                self.send_offer(key);
            }
        }
    }

    fn offer_id(&self, number: u64) -> OfferId {
        OfferId { shard: self.run.shard, started: self.run.started, seq: number }
    }

    /// The number of an offer, if this allocator made it.
    pub(super) fn own_number(&self, id: OfferId) -> Option<u64> {
        (id == self.offer_id(id.seq)).then_some(id.seq)
    }

    pub(super) fn send_offer(&mut self, key: OfferKey) {
        self.offers.sent += 1;
        let id = self.offer_id(self.offers.sent);
        let Some(offer) = self.offers.open.get_mut(&key) else { return };
        offer.number = Some(id.seq);
        let framework = &mut self.frameworks[offer.framework];
        framework.unsent.remove(&key);
        framework.sent.insert(id.seq, key);

        let agent = &self.fleet[offer.agent];
        let (machine, lot) = (&agent.machine, &offer.lot);
        let mut public = v1::Offer::new(
            id.to_string(),
            agent.name.clone(),
            offer.role.clone(),
            lot.resources.clone(),
        );
        public.hostname = machine.hostname.clone();
        public.address = machine.address.clone();
        public.attributes = machine.attributes.clone();
        public.runs_images = machine.images == ImageSupport::Ready;
        let device = |(&gpu, &share): (&usize, &u64)| {
            OfferedGpu::new(
                machine.gpus[gpu].uuid.clone(),
                machine.gpus[gpu].model.clone(),
                Milli(share),
            )
        };
        public.gpu_devices = lot.gpus.iter().map(device).collect();
        public.port_ranges = lot.ports.clone();
        if let Topic::Want(want) = &offer.topic {
            (public.want, public.slots) = (Some(want.clone()), Some(offer.slots));
        }
        public.preemptible = offer.preemptible;
        public.without_gpus =
            (offer.plain != lot.resources).then(|| offer.plain.clone().with_gpus(Milli::ZERO));
        public.expires_in_ms = OFFER_LIFETIME.as_millis();
        let grant = Grant { id, permit: agent.permit(self.now), round: offer.round, offer: public };
        self.news.entry(offer.framework).or_default().grants.push(grant);
    }

    /// Takes an offer off all lists but its agent's. Its tenant is still charged for it.
    fn unlist_offer(&mut self, key: OfferKey) -> Option<Box<Offer>> {
        let offer = self.offers.open.remove(&key)?;
        self.offers.young[usize::from(offer.to_idle)] -= usize::from(key >= self.offers.young_from);
        self.budget.pending.remove(&key);
        let framework = &mut self.frameworks[offer.framework];
        framework.unsent.remove(&key);
        offer.number.map(|number| framework.sent.remove(&number));
        Some(offer)
    }

    /// Whether these launches take just what the offer holds, so that its end frees nothing for anyone.
    pub(super) fn is_taken_whole(&self, key: OfferKey, launches: &[Launch]) -> bool {
        let offer = &self.offers[key];
        let (turns, id) = (&self.fleet[offer.agent].turns, &self.frameworks[offer.framework].id);
        let mut taken = Resources::default();
        let are_as_offered = launches.iter().map(|launch| &launch.holding).all(|holding| {
            taken += &holding.resources;
            (holding.preemptible, &holding.role, &holding.framework)
                == (offer.preemptible, &offer.role, id)
        });
        let has_had_turns = turns.idle || !turns.declined_by.is_empty();
        let is_plain = matches!(offer.topic, Topic::Want(_)) && !offer.to_idle && !has_had_turns;
        are_as_offered && is_plain && taken == offer.lot.resources
    }

    /// Closes an offer that is taken whole. Its launches take over its charge, and the caller its tenant.
    pub(super) fn spend_offer(&mut self, key: OfferKey) -> Option<Box<Offer>> {
        let offer = self.unlist_offer(key)?;
        self.fleet.occupy(offer.agent, |agent| agent.remove_offer(key, &offer.lot, false));
        Some(offer)
    }

    /// Frees what an offer held.
    pub(super) fn close_offer(&mut self, key: OfferKey) -> Option<Box<Offer>> {
        let offer = self.unlist_offer(key)?;
        let classic = matches!(offer.topic, Topic::Classic(_));
        self.vacate(offer.agent, |agent| agent.remove_offer(key, &offer.lot, classic));
        self.accounts.refund(offer.tenant, &offer.lot.resources, offer.preemptible);
        self.accounts.let_go(offer.tenant);
        if offer.to_idle {
            self.offers.held_by_idle -= &offer.lot.resources;
            self.stirred = true;
        }
        Some(offer)
    }

    /// Closes an offer that its proxy never got, and returns the request that now lacks those slots again.
    pub(super) fn withdraw_offer(&mut self, key: OfferKey) -> Option<RequestKey> {
        let offer = self.close_offer(key)?;
        self.requeue_framework(offer.framework, self.frameworks[offer.framework].window);
        let key = *self.frameworks[offer.framework].requests.get(&offer.topic)?;
        let request = &mut self.requests[key];
        if !request.is_classic() {
            request.left = request.left.saturating_add(offer.slots).min(request.orders.take);
            request.running = request.running.saturating_sub(offer.slots);
        }
        self.requeue(key);
        self.wake(key);
        Some(key)
    }

    /// Asks the proxy for an offer back. It stays open until then, so that no accept is overtaken.
    pub(super) fn recall(&mut self, key: OfferKey, reason: RescindReason) {
        let Some(offer) = self.offers.open.get_mut(&key) else { return };
        let Some(number) =
            offer.number.filter(|_| offer.recalled.is_none_or(|at| self.now >= at + PROMPT))
        else {
            return;
        };
        offer.recalled = Some(self.now);
        let (framework, id) = (offer.framework, self.offer_id(number));
        self.news.entry(framework).or_default().recalls.push((id, reason));
    }

    /// Ends an offer without waiting for its proxy, which asks again for what it still lacks.
    pub(super) fn revoke(&mut self, key: OfferKey, reason: RescindReason) {
        let Offer { framework, number, .. } = self.offers[key];
        let Some(number) = number else {
            self.withdraw_offer(key);
            return;
        };
        let id = self.offer_id(number);
        self.news.entry(framework).or_default().recalls.push((id, reason));
        self.close_offer(key);
        self.requeue_framework(framework, self.frameworks[framework].window);
    }

    pub(super) fn time_out_offers(&mut self) {
        let overdue = self
            .offers
            .oldest_first()
            .take_while(|(_, offer)| self.now >= offer.made + OFFER_BACKSTOP);
        for key in overdue.map(|(key, _)| key).collect::<Vec<_>>() {
            self.revoke(key, RescindReason::Expired);
        }
    }

    /// Idle frameworks may have taken more than their allowance before anyone was launching, and one
    /// that sits on the whole of it keeps the others from their turns.
    pub(super) fn recall_idle_excess(&mut self) {
        let queue = !self.rotation.is_empty() && !self.idle_may_have_offer();
        let Some(allowance) = self.idle_allowance().filter(|_| self.is_anyone_launching()) else {
            return;
        };
        if self.busy_classic_requests == 0 && !queue {
            return;
        }
        let mut held = self.offers.held_by_idle.clone();
        let unanswered = self.offers.unanswered(self.now, 0).filter(|(_, offer)| offer.to_idle);
        let excess = unanswered.take_while(|(_, offer)| {
            let over = queue || (!held.fits_in(&allowance) && held != offer.lot.resources);
            held -= &offer.lot.resources;
            over
        });
        for key in excess.map(|(key, _)| key).collect::<Vec<_>>() {
            self.recall(key, RescindReason::WantedElsewhere);
        }
    }
}
