//! A proxy's note on its framework, and the framework's end.

use std::cmp::Ordering;

use bus_schema::internal::timing::PROXY_GONE_AFTER;
use bus_schema::internal::{FrameworkNote, Post, ToProxy};

use crate::core::events::{demand, outcome, silence};
use crate::core::index::Index;
use crate::core::outbox::Outbox;
use crate::core::scheduler::{offers, requests};
use crate::core::state::State;
use crate::core::state::framework::Framework;
use crate::core::state::keys::{FrameworkKey, OfferKey};

pub fn on_framework_note(
    state: &mut State,
    index: &mut Index,
    out: &mut Outbox,
    note: FrameworkNote,
) {
    let FrameworkNote { framework: id, term, epoch, seq, outcomes, demand, census, page, missing } =
        note;
    if epoch < state.proxy_fence.epoch {
        return out.posts.push(Post::Proxy(id, ToProxy::Outranked(state.proxy_fence.epoch)));
    }
    state.proxy_fence.epoch = epoch;
    let rank = |known: &Framework| (epoch, term).cmp(&(known.epoch, known.term));
    let key = match state.framework_keys.get(&id).map(|&key| (key, rank(&state.frameworks[key]))) {
        Some((_, Ordering::Less)) => return,
        Some((key, Ordering::Equal)) => key,
        earlier => {
            earlier.into_iter().for_each(|(key, _)| remove_framework(state, index, out, key));
            let key = state.frameworks.insert(Framework::new(id.clone(), term, state.now));
            state.frameworks[key].epoch = epoch;
            state.framework_keys.insert(id.clone(), key);
            // Even empty news tells its proxy that an earlier allocator's offers are void.
            out.news.entry(key).or_default();
            key
        }
    };
    let framework = &mut state.frameworks[key];
    let window = framework.window;
    let last_seq = framework.seq;
    framework.heard = state.now;
    framework.seq = seq.max(last_seq);

    for (offer, outcome) in outcomes {
        let open = offers::own_number(state, offer)
            .and_then(|number| state.frameworks[key].sent.get(&number).copied());
        // Launches from an offer that is gone are dropped; their proxy learns that from the agent.
        if let Some(offer) = open {
            outcome::on_outcome(state, index, out, offer, outcome);
        }
    }
    // Only now, since the new term has ended the offers from which an earlier proxy could launch.
    if census {
        silence::answer_census(state, out, &id, page);
    }
    silence::on_missing(state, out, &id, missing);
    if seq > last_seq + 1 && demand.as_ref().is_none_or(|demand| demand.whole.is_none()) {
        out.posts.push(Post::Proxy(id, ToProxy::Resync(state.run.shard)));
    }
    if let Some(demand) = demand.filter(|_| seq > last_seq) {
        demand::on_demand(state, index, out, key, demand);
    }
    index.few_offers_due |= state.frameworks[key].open_offers() == 0;
    requests::requeue_framework(state, index, key, window);
}

fn remove_framework(state: &mut State, index: &mut Index, out: &mut Outbox, key: FrameworkKey) {
    let framework = &state.frameworks[key];
    let offers: Vec<OfferKey> = framework.sent.values().chain(&framework.unsent).copied().collect();
    let requests: Vec<_> = framework.requests.values().copied().collect();
    offers.into_iter().for_each(|offer| drop(offers::close_offer(state, index, offer)));
    requests.into_iter().for_each(|request| requests::remove_request(state, index, request));
    let framework = state.frameworks.remove(key);
    for (agent, filter) in framework.filters {
        state.timeouts.filter_ends.remove(&(filter.until, key, agent));
    }
    framework.window.paused_until.map(|until| state.timeouts.pause_ends.remove(&(until, key)));
    state.framework_keys.remove(&framework.id);
    out.news.remove(&key);
}

pub fn time_out_frameworks(state: &mut State, index: &mut Index, out: &mut Outbox) {
    let silent = state
        .frameworks
        .iter()
        .filter(|(_, framework)| state.now >= framework.heard + PROXY_GONE_AFTER);
    for key in silent.map(|(key, _)| key).collect::<Vec<_>>() {
        remove_framework(state, index, out, key);
    }
}
