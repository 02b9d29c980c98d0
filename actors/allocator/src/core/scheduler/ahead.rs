//! Takes slots back from tasks that were given ahead, once another request is owed them.

use bus_schema::internal::timing::AHEAD_WAIT;
use bus_schema::internal::{Launch, Post, ToAgent};

use crate::core::outbox::Outbox;
use crate::core::policy::{fit, order, view};
use crate::core::state::State;
use crate::core::state::keys::RequestKey;
use crate::core::state::offers::{GivenAhead, Offer};

/// Each review looks at all that are kept. Older ones are the nearest to their end anyway.
const MOST_KEPT: usize = 32;

pub fn note(state: &mut State, offer: &Offer, launches: &[Launch]) {
    let Some(Launch { allocation, .. }) = launches.iter().find(|it| it.is_ahead) else { return };
    state.offers.ahead.truncate(MOST_KEPT - 1);
    state.offers.ahead.push_front(GivenAhead {
        offer: allocation.launch.offer,
        agent: state.fleet[offer.agent].name.clone(),
        request: (allocation.framework.clone(), offer.topic.clone()),
        resources: offer.assigned.resources.clone(),
        until: state.now + AHEAD_WAIT,
    });
}

pub fn recall_for(state: &mut State, out: &mut Outbox, key: RequestKey) {
    state.offers.ahead.retain(|given| state.now < given.until);
    let owed = state.offers.ahead.iter().filter(|given| is_owed(state, key, given));
    let owed: Vec<_> = owed.map(|given| (given.agent.clone(), given.offer)).collect();
    for (agent, offer) in owed {
        state.offers.ahead.retain(|given| given.offer != offer);
        out.posts.push(Post::Agent(agent, ToAgent::Recall(offer)));
    }
}

/// Whether the request would get these slots, or hold them, if they and their like there came free.
fn is_owed(state: &State, key: RequestKey, given: &GivenAhead) -> bool {
    let Some(agent) = state.fleet.key(&given.agent) else { return false };
    let view = view::of(state, key);
    let mut room = state.fleet[agent].free.clone();
    let beside = state.offers.ahead.iter().filter(|it| it.agent == given.agent);
    beside.for_each(|it| room += &it.resources);
    let could_start = view.least_task.fits_in(&room) && fit::admits(state, &view, agent).is_ok();
    let (framework, topic) = &given.request;
    let framework = state.framework_keys.get(framework).map(|&it| &state.frameworks[it]);
    let giver = framework.and_then(|it| it.requests.get(topic));
    (could_start || state.requests[key].held.contains(&agent))
        && giver.is_none_or(|&giver| order::compare(state, key, giver).is_lt())
}
