//! What proxies say: the outcomes of offers, and changes in demand.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};

use bus_schema::internal::timing::DEMAND_REFRESH;
use bus_schema::internal::{
    Ask, DemandUpdate, FrameworkNote, Launch, OfferId, Orders, Outcome, Post, Shape, ToAgent,
    ToProxy,
};
use bus_schema::v1::{DEFAULT_GRACE, RescindReason};
use bus_schema::{Milli, Seconds};

use super::Allocator;
use super::framework::{Filter, Framework, FrameworkKey, Habits, Topic};
use super::gpus::{self, WHOLE};
use super::offers::{Offer, OfferKey};
use super::usage::TenantKey;

const PROXY_SILENCE: Seconds = Seconds::from_millis(5 * DEMAND_REFRESH.as_millis());
/// An offer that its proxy has still not seen after this long was lost on the way.
const OFFER_TRANSIT: Seconds = Seconds::new(5);
const LONGEST_FILTER: Seconds = Seconds::new(365 * 86_400);
/// A gang's offers tie up much, so one that lets them lapse waits this many times as long as it sat.
const GANG_LAPSE_PENALTY: u64 = 3;

impl Allocator {
    pub(super) fn on_framework_note(&mut self, note: FrameworkNote) {
        let FrameworkNote {
            framework: id,
            term,
            epoch,
            seq,
            outcomes,
            demand,
            census,
            holders,
            missing,
        } = note;
        if epoch < self.proxies {
            return self.posts.push(Post::Proxy(id, ToProxy::Outranked(self.proxies)));
        }
        self.proxies = epoch;
        let rank = |known: &Framework| (epoch, term).cmp(&(known.epoch, known.term));
        let key = match self.framework_keys.get(&id).map(|&key| (key, rank(&self.frameworks[key])))
        {
            Some((_, Ordering::Less)) => return,
            Some((key, Ordering::Equal)) => key,
            earlier => {
                earlier.into_iter().for_each(|(key, _)| self.remove_framework(key));
                let key = self.frameworks.insert(Framework::new(id.clone(), term, self.now));
                self.frameworks[key].epoch = epoch;
                self.framework_keys.insert(id.clone(), key);
                // Even empty news tells its proxy that an earlier allocator's offers are void.
                self.news.entry(key).or_default();
                key
            }
        };
        let framework = &mut self.frameworks[key];
        let (window, last_seq) = (framework.window, framework.seq);
        (framework.heard, framework.seq) = (self.now, seq.max(last_seq));

        for (offer, outcome) in outcomes {
            let open = self
                .own_number(offer)
                .and_then(|number| self.frameworks[key].sent.get(&number).copied());
            // Launches from an offer that is gone are dropped; their proxy learns that from the agent.
            if let Some(offer) = open {
                self.on_outcome(offer, outcome);
            }
        }
        // Only now, since the new term has ended the offers from which an earlier proxy could launch.
        if census {
            self.answer_census(&id, holders);
        }
        self.on_missing(&id, missing);
        if seq > last_seq + 1 && demand.as_ref().is_none_or(|demand| demand.whole.is_none()) {
            self.posts.push(Post::Proxy(id, ToProxy::Resync(self.run.shard)));
        }
        if let Some(demand) = demand.filter(|_| seq > last_seq) {
            self.on_demand(key, demand);
        }
        self.few_offers_due |= self.frameworks[key].open_offers() == 0;
        self.requeue_framework(key, window);
    }

    fn on_outcome(&mut self, key: OfferKey, outcome: Outcome) {
        let is_whole = matches!(&outcome, Outcome::Launched { launches, .. } if self.is_taken_whole(key, launches));
        let Some(offer) = (if is_whole { self.spend_offer(key) } else { self.close_offer(key) })
        else {
            return;
        };
        let held = self.now.since(offer.made);
        let framework = &mut self.frameworks[offer.framework];
        let refuse = match outcome {
            Outcome::Surplus => return,
            Outcome::Launched { launches, hit_headroom } => {
                framework.window.on_launch(self.now);
                let last_task = launches.last().map(|launch| launch.holding.resources.clone());
                let uses_gpus =
                    launches.iter().any(|launch| launch.holding.resources.gpus > Milli::ZERO);
                let ignores_headroom =
                    (hit_headroom || framework.habits.ignores_headroom) && !uses_gpus;
                framework.habits =
                    Habits { last_task, declined_since_launch: false, ignores_headroom };
                self.last_launch = Some(self.now);
                return self.launch(&offer, launches, is_whole.then_some(offer.tenant));
            }
            Outcome::Declined { refuse, hit_headroom } => {
                framework.window.on_decline(self.now, held, self.shards);
                framework.habits.declined_since_launch = true;
                framework.habits.ignores_headroom |= hit_headroom;
                refuse.min(LONGEST_FILTER)
            }
            Outcome::Lapsed => {
                framework.window.on_lapse(self.now, self.shards);
                self.last_lapse = Some(self.now);
                if offer.gang {
                    framework.window.pause(
                        self.now + Seconds::from_millis(held.as_millis() * GANG_LAPSE_PENALTY),
                    );
                }
                Seconds::new(0)
            }
        };
        if refuse > Seconds::new(0) {
            let filter = Filter {
                until: self.now + refuse,
                free: self.fleet[offer.agent].free.clone(),
                revivals: framework.counters.1,
            };
            let end = (filter.until, offer.framework, offer.agent);
            if let Some(old) = framework.filters.insert(offer.agent, filter) {
                self.filter_ends.remove(&(old.until, offer.framework, offer.agent));
            }
            self.filter_ends.insert(end);
        }
        self.fleet.mark(offer.agent, |agent| {
            agent.turns.declined_by.insert(offer.framework);
            agent.turns.idle |= offer.to_idle;
        });
        self.passed_on.insert(offer.agent);
    }

    /// `charged` is the tenant, if it has been charged for these already.
    fn launch(&mut self, offer: &Offer, mut launches: Vec<Launch>, charged: Option<TenantKey>) {
        let devices = &self.fleet[offer.agent].machine.gpus;
        let mut free: Vec<u64> =
            (0..devices.len()).map(|gpu| offer.lot.gpus.get(&gpu).copied().unwrap_or(0)).collect();
        for uuid in launches.iter().flat_map(|launch| &launch.holding.gpus) {
            offer
                .lot
                .gpus
                .keys()
                .filter(|&&gpu| devices[gpu].uuid == *uuid)
                .for_each(|&gpu| free[gpu] = 0);
        }
        // The tasks with the most GPUs have the most to gain from good links.
        launches.sort_by_key(|launch| std::cmp::Reverse(launch.holding.resources.gpus));
        for Launch { holding, permit, .. } in &mut launches {
            let count = (holding.resources.gpus.0 / WHOLE) as usize;
            if count > 0 {
                let devices = &self.fleet[offer.agent].machine.gpus;
                // The proxy has checked the count, and the agent refuses a launch that lacks its GPUs.
                for gpu in gpus::best_connected(devices, &free, count).unwrap_or_default() {
                    free[gpu] = 0;
                    holding.gpus.push(devices[gpu].uuid.clone());
                }
            }
            // Its time limit let it into a hold, and a long grace would undo that.
            if offer.backfills && !holding.preemptible {
                holding.grace = holding.grace.min(DEFAULT_GRACE);
            }
            let tenant = match charged {
                Some(tenant) => self.accounts.keep(tenant),
                None => self.accounts.charge_for(holding),
            };
            self.place(
                offer.agent,
                (tenant, holding),
                self.now,
                Some(permit.until),
                offer.backfills,
            );
        }
        bus_schema::internal::list_neighbours_gpus(&mut launches);
        charged.into_iter().for_each(|tenant| self.accounts.let_go(tenant));
        let agent = &self.fleet[offer.agent];
        self.posts
            .push(Post::Agent(agent.name.clone(), ToAgent::Launch { from: self.run, launches }));
        if agent.turns.idle || !agent.turns.declined_by.is_empty() {
            self.fleet.mark(offer.agent, |agent| agent.turns = Default::default());
        }
    }

    fn on_demand(&mut self, key: FrameworkKey, demand: DemandUpdate) {
        self.frameworks[key].revived = demand.revived;
        self.on_counters(key, (demand.changes, demand.revivals, demand.launches));
        let seen = demand.seen.and_then(|offer| self.own_number(offer)).unwrap_or(0);
        if let Some(held) = &demand.whole {
            self.close_lost_offers(key, seen, held);
        }

        let framework = &self.frameworks[key];
        let mut unwanted = BTreeSet::new();
        unwanted.extend(demand.withdrawn.into_iter().map(Topic::Want));
        let replaced = framework
            .requests
            .keys()
            .rev()
            .take_while(|topic| demand.whole.is_some() || matches!(topic, Topic::Classic(_)));
        unwanted.extend(replaced.cloned());
        let mut unseen: BTreeMap<Topic, u32> = BTreeMap::new();
        for &offer in
            framework.sent.range(seen + 1..).map(|(_, offer)| offer).chain(&framework.unsent)
        {
            *unseen.entry(self.offers[offer].topic.clone()).or_default() +=
                self.offers[offer].slots;
        }

        for role in demand.classic {
            let topic = Topic::Classic(role.clone());
            unwanted.remove(&topic);
            if !self.frameworks[key].requests.contains_key(&topic) {
                let request =
                    self.add_request(key, topic, Shape::classic(role, demand.preemptible));
                self.review_at(request, self.now);
            }
        }
        for ask in demand.asks {
            let topic = Topic::Want(ask.want.clone());
            unwanted.remove(&topic);
            let unseen = unseen.get(&topic).copied().unwrap_or(0);
            self.on_ask(key, topic, ask, unseen, demand.whole.is_some());
        }
        for topic in unwanted {
            if let Some(&request) = self.frameworks[key].requests.get(&topic) {
                self.remove_request(request);
            }
        }
    }

    fn on_counters(&mut self, key: FrameworkKey, new: (u64, u64, u64)) {
        let framework = &mut self.frameworks[key];
        let old = std::mem::replace(&mut framework.counters, new);
        let (changed, revived, launched) = (new.0 > old.0, new.1 > old.1, new.2 > old.2);
        if launched {
            framework.window.on_launch(self.now);
        }
        if revived {
            framework.window.on_revive();
            framework.habits.ignores_headroom = false;
        }
        if !changed && !revived {
            return;
        }
        let filtered: Vec<_> = framework.filters.keys().copied().collect();
        if changed {
            for (agent, filter) in std::mem::take(&mut framework.filters) {
                self.filter_ends.remove(&(filter.until, key, agent));
            }
        }
        filtered.into_iter().for_each(|agent| self.vacate(agent, |_| ()));
    }

    /// Closes the offers that the proxy, by its own full account, does not hold.
    fn close_lost_offers(&mut self, key: FrameworkKey, seen: u64, held: &[OfferId]) {
        let held: BTreeSet<u64> = held.iter().filter_map(|&offer| self.own_number(offer)).collect();
        let lost = |(&number, &offer): (&u64, &OfferKey)| {
            let had_time = number <= seen || self.now >= self.offers[offer].made + OFFER_TRANSIT;
            (had_time && !held.contains(&number)).then_some(offer)
        };
        for offer in self.frameworks[key].sent.iter().filter_map(lost).collect::<Vec<_>>() {
            self.revoke(offer, RescindReason::Expired);
        }
    }

    /// `unseen` counts the slots that are offered already and that the ask could not allow for.
    fn on_ask(
        &mut self,
        framework: FrameworkKey,
        topic: Topic,
        ask: Ask,
        unseen: u32,
        repeat_outlook: bool,
    ) {
        if ask.shape.resources.is_empty() {
            return;
        }
        let key = match self.frameworks[framework].requests.get(&topic).copied() {
            Some(key) if self.requests[key].shape == ask.shape => key,
            reshaped => {
                reshaped.into_iter().for_each(|key| self.remove_request(key));
                self.add_request(framework, topic, ask.shape)
            }
        };
        let request = &mut self.requests[key];
        let left = ask.orders.take.saturating_sub(unseen);
        let orders = Orders { reclaim: ask.orders.reclaim.saturating_sub(unseen), ..ask.orders };
        // A want that found no room still finds none when only its count has changed.
        let count_only = request.round == ask.round
            && Orders { take: orders.take, ..request.orders } == orders
            && request.shape.gang.is_none()
            && request.left > 0;
        (request.orders, request.round, request.left) = (orders, ask.round, left);
        (request.since, request.running) = (ask.since, ask.running.saturating_add(unseen));
        if repeat_outlook {
            request.outlook_sent = None;
        }
        let unreviewed = request.next_review.is_none();
        self.note_hold_wish(key);
        self.requeue(key);
        self.note_reordering(key);
        if !count_only || unreviewed {
            self.wake(key);
            self.review_at(key, self.now);
        }
    }

    fn remove_framework(&mut self, key: FrameworkKey) {
        let framework = &self.frameworks[key];
        let offers: Vec<OfferKey> =
            framework.sent.values().chain(&framework.unsent).copied().collect();
        let requests: Vec<_> = framework.requests.values().copied().collect();
        offers.into_iter().for_each(|offer| drop(self.close_offer(offer)));
        requests.into_iter().for_each(|request| self.remove_request(request));
        let framework = self.frameworks.remove(key);
        for (agent, filter) in framework.filters {
            self.filter_ends.remove(&(filter.until, key, agent));
        }
        framework.window.paused_until.map(|until| self.pause_ends.remove(&(until, key)));
        self.framework_keys.remove(&framework.id);
        self.news.remove(&key);
    }

    pub(super) fn time_out_frameworks(&mut self) {
        let silent = self
            .frameworks
            .iter()
            .filter(|(_, framework)| self.now >= framework.heard + PROXY_SILENCE);
        for key in silent.map(|(key, _)| key).collect::<Vec<_>>() {
            self.remove_framework(key);
        }
    }

    pub(super) fn end_filters_and_pauses(&mut self) {
        while let Some(&(until, framework, agent)) =
            self.filter_ends.first().filter(|end| end.0 <= self.now)
        {
            self.filter_ends.remove(&(until, framework, agent));
            self.frameworks[framework].filters.remove(&agent);
            self.vacate(agent, |_| ());
        }
        while let Some(&(until, key)) = self.pause_ends.first().filter(|end| end.0 <= self.now) {
            self.pause_ends.remove(&(until, key));
            let window = self.frameworks[key].window;
            self.frameworks[key].window.paused_until = None;
            self.requeue_framework(key, window);
        }
    }
}
