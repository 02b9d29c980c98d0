//! The life of an offer: drafted slot by slot, cleared with the ledger if need be, sent, and closed.

use bus_schema::internal::timing::{OFFER_LIFETIME, PROMPT_ANSWER};
use bus_schema::internal::{DeviceKind, Grant, ImageSupport, Launch, OfferId};
use bus_schema::v1::{OfferedGpu, RescindReason};
use bus_schema::{Milli, Resources, v1};

use crate::core::index::{Index, wake};
use crate::core::outbox::Outbox;
use crate::core::policy::{quota, view};
use crate::core::scheduler::{agents, capacity, requests};
use crate::core::state::State;
use crate::core::state::agent::AssignedResources;
use crate::core::state::framework::Topic;
use crate::core::state::keys::{AgentKey, OfferKey, RequestKey};
use crate::core::state::offers::Offer;

/// Adds resources to the offer that a request is getting on an agent. The caller charges for them.
pub fn draft(
    state: &mut State,
    index: &mut Index,
    key: RequestKey,
    agent: AgentKey,
    assigned: AssignedResources,
    backfills: bool,
    plain: Option<Resources>,
) {
    let request = &state.requests[key];
    let to_idle = view::is_idle(state, request);
    let offer_key = *state.offers.drafts.entry((key, agent)).or_insert_with(|| {
        state.offers.young[usize::from(to_idle)] += 1;
        state.offers.made += 1;
        state.offers.made
    });
    agents::occupy(&mut state.fleet, index, agent, |agent| {
        agent.offers.insert(offer_key, ());
        agent.add_offered(&assigned, request.is_classic());
    });
    let framework = &mut state.frameworks[request.framework];
    let shape = &request.shape;
    framework.unsent.insert(offer_key);
    let offer = state.offers.open.entry(offer_key).or_insert_with(|| {
        Box::new(Offer {
            framework: request.framework,
            topic: request.topic.clone(),
            round: request.round,
            agent,
            role: shape.role.clone(),
            tenant: state.accounts.keep(request.tenant),
            assigned: AssignedResources::default(),
            slots: 0,
            gpu_shares: Vec::new(),
            plain: Resources::default(),
            preemptible: shape.preemptible,
            backfills: false,
            forecast: request.forecast,
            gang: shape.gang.is_some(),
            to_idle,
            made: state.now,
            number: None,
            recalled: None,
        })
    });
    offer.assigned.add(&assigned);
    offer.slots += 1;
    offer.gpu_shares.extend(assigned.gpus().filter(|_| shape.is_sized_by_gpu));
    offer.plain += plain.as_ref().unwrap_or(&assigned.resources);
    offer.backfills |= backfills;
    if offer.to_idle {
        state.offers.held_by_idle += &assigned.resources;
    }
    capacity::refresh(state, index, false);
}

pub fn finish_drafts(state: &mut State, out: &mut Outbox) {
    if state.offers.drafts.is_empty() {
        return;
    }
    let mut drafts: Vec<OfferKey> =
        std::iter::from_fn(|| state.offers.drafts.pop_first()).map(|(_, key)| key).collect();
    drafts.sort_unstable();
    for key in drafts {
        let Offer { tenant, preemptible, .. } = state.offers[key];
        if quota::governs(&state.accounts.quotas, state.accounts[tenant].account, preemptible) {
            state.budget.pending.insert(key);
        } else {
            send_offer(state, out, key);
        }
    }
}

fn offer_id(state: &State, number: u64) -> OfferId {
    OfferId { shard: state.run.shard, started: state.run.started, seq: number }
}

/// The number of an offer, if this allocator made it.
pub fn own_number(state: &State, id: OfferId) -> Option<u64> {
    (id == offer_id(state, id.seq)).then_some(id.seq)
}

pub fn send_offer(state: &mut State, out: &mut Outbox, key: OfferKey) {
    state.offers.sent += 1;
    let id = offer_id(state, state.offers.sent);
    let Some(offer) = state.offers.open.get_mut(&key) else { return };
    offer.number = Some(id.seq);
    let framework = &mut state.frameworks[offer.framework];
    framework.unsent.remove(&key);
    framework.sent.insert(id.seq, key);

    let agent = &state.fleet[offer.agent];
    let machine = &agent.machine;
    let assigned = &offer.assigned;
    let mut public = v1::Offer::new(
        id.to_string(),
        agent.name.clone(),
        offer.role.clone(),
        assigned.resources.clone(),
    );
    public.hostname = machine.hostname.clone();
    public.address = machine.address.clone();
    public.attributes = machine.attributes.clone();
    public.runs_images = machine.images == ImageSupport::Ready;
    let device = |(gpu, share): (usize, u64)| {
        let gpu = &machine.gpus[gpu];
        let mut offered = OfferedGpu::new(gpu.uuid.clone(), gpu.model.clone(), Milli(share));
        (offered.mem_mib, offered.mig) = (gpu.mem_mib, gpu.profile());
        offered
    };
    public.gpu_devices = assigned.gpus().map(device).collect();
    public.port_ranges = (&assigned.devices[DeviceKind::Port]).into();
    if let Topic::Want(want) = &offer.topic {
        public.want = Some(want.clone());
        public.slots = Some(offer.slots);
    }
    public.preemptible = offer.preemptible;
    public.without_gpus =
        (offer.plain != assigned.resources).then(|| offer.plain.clone().with_gpus(Milli::ZERO));
    public.expires_in_ms = OFFER_LIFETIME.as_millis();
    let named = |&(gpu, share): &(usize, u64)| (machine.gpus[gpu].uuid.clone(), Milli(share));
    let (permit, gpu_shares) =
        (agent.permit(state.now), offer.gpu_shares.iter().map(named).collect());
    let grant = Grant { id, permit, round: offer.round, offer: public, gpu_shares };
    out.news.entry(offer.framework).or_default().grants.push(grant);
}

/// Takes an offer off all lists but its agent's. Its tenant is still charged for it.
fn unlist_offer(state: &mut State, key: OfferKey) -> Option<Box<Offer>> {
    let offer = state.offers.open.remove(&key)?;
    state.offers.young[usize::from(offer.to_idle)] -= usize::from(key >= state.offers.young_from);
    state.budget.pending.remove(&key);
    let framework = &mut state.frameworks[offer.framework];
    framework.unsent.remove(&key);
    offer.number.map(|number| framework.sent.remove(&number));
    Some(offer)
}

/// Whether these launches take just what the offer holds, so that its end frees nothing for anyone.
pub fn is_taken_whole(state: &State, key: OfferKey, launches: &[Launch]) -> bool {
    let offer = &state.offers[key];
    let turns = &state.fleet[offer.agent].turns;
    let tenant = &state.accounts[offer.tenant];
    let mut taken = Resources::default();
    let mut placed = launches.iter().filter(|it| !it.is_ahead).map(|launch| &launch.allocation);
    let are_as_offered = placed.all(|allocation| {
        taken += &allocation.resources;
        (allocation.preemptible, &allocation.role, &allocation.framework, &allocation.owner)
            == (offer.preemptible, &offer.role, &tenant.framework, &tenant.user)
    });
    let has_had_turns = turns.idle || !turns.declined_by.is_empty();
    let is_plain = matches!(offer.topic, Topic::Want(_)) && !offer.to_idle && !has_had_turns;
    are_as_offered && is_plain && taken == offer.assigned.resources
}

/// Closes an offer that is taken whole. Its launches take over its charge, and the caller its tenant.
pub fn spend_offer(state: &mut State, index: &mut Index, key: OfferKey) -> Option<Box<Offer>> {
    let offer = unlist_offer(state, key)?;
    agents::occupy(&mut state.fleet, index, offer.agent, |agent| {
        agent.remove_offer(key, &offer.assigned, false)
    });
    Some(offer)
}

/// Frees what an offer held.
pub fn close_offer(state: &mut State, index: &mut Index, key: OfferKey) -> Option<Box<Offer>> {
    let offer = unlist_offer(state, key)?;
    let classic = matches!(offer.topic, Topic::Classic(_));
    agents::vacate(state, index, offer.agent, |agent| {
        agent.remove_offer(key, &offer.assigned, classic)
    });
    state.accounts.refund(offer.tenant, &offer.assigned.resources, offer.preemptible);
    state.accounts.let_go(offer.tenant);
    if offer.to_idle {
        state.offers.held_by_idle -= &offer.assigned.resources;
        index.needs_rescan = true;
    }
    Some(offer)
}

/// Closes an offer that its proxy never got, and returns the request that now lacks those slots again.
pub fn withdraw_offer(state: &mut State, index: &mut Index, key: OfferKey) -> Option<RequestKey> {
    let offer = close_offer(state, index, key)?;
    requests::requeue_framework(
        state,
        index,
        offer.framework,
        state.frameworks[offer.framework].window,
    );
    let key = *state.frameworks[offer.framework].requests.get(&offer.topic)?;
    let request = &mut state.requests[key];
    if !request.is_classic() {
        request.left = request.left.saturating_add(offer.slots).min(request.orders.take);
        request.running = request.running.saturating_sub(offer.slots);
    }
    requests::requeue(state, index, key);
    wake::wake(state, index, key);
    Some(key)
}

/// Asks the proxy for an offer back. It stays open until then, so that no accept is overtaken.
pub fn recall(state: &mut State, out: &mut Outbox, key: OfferKey, reason: RescindReason) {
    let Some(offer) = state.offers.open.get_mut(&key) else { return };
    let Some(number) =
        offer.number.filter(|_| offer.recalled.is_none_or(|at| state.now >= at + PROMPT_ANSWER))
    else {
        return;
    };
    offer.recalled = Some(state.now);
    let framework = offer.framework;
    let id = offer_id(state, number);
    out.news.entry(framework).or_default().recalls.push((id, reason));
}

/// Ends an offer without waiting for its proxy, which asks again for what it still lacks.
pub fn revoke(
    state: &mut State,
    index: &mut Index,
    out: &mut Outbox,
    key: OfferKey,
    reason: RescindReason,
) {
    let Offer { framework, number, .. } = state.offers[key];
    let Some(number) = number else {
        withdraw_offer(state, index, key);
        return;
    };
    let id = offer_id(state, number);
    out.news.entry(framework).or_default().recalls.push((id, reason));
    close_offer(state, index, key);
    requests::requeue_framework(state, index, framework, state.frameworks[framework].window);
}
