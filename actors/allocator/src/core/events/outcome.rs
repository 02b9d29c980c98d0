//! What became of an offer: its launches, or its decline.

use std::cmp::Reverse;

use bus_schema::internal::{DeviceKind, Launch, Machine, Outcome, Post, ToAgent};
use bus_schema::v1::DEFAULT_GRACE;
use bus_schema::{Milli, Seconds};

use crate::core::index::Index;
use crate::core::outbox::Outbox;
use crate::core::scheduler::{agents, ahead, offers};
use crate::core::state::State;
use crate::core::state::agent::WHOLE;
use crate::core::state::framework::{Filter, Habits};
use crate::core::state::keys::{OfferKey, TenantKey};
use crate::core::state::offers::Offer;

const LONGEST_FILTER: Seconds = Seconds::new(365 * 86_400);
/// A gang's offers tie up much, so one that lets them lapse waits this many times as long as it sat.
const GANG_LAPSE_PENALTY: u64 = 3;

pub fn on_outcome(
    state: &mut State,
    index: &mut Index,
    out: &mut Outbox,
    key: OfferKey,
    outcome: Outcome,
) {
    let is_whole = matches!(&outcome, Outcome::Launched { launches, .. } if offers::is_taken_whole(state, key, launches));
    let Some(offer) = (if is_whole {
        offers::spend_offer(state, index, key)
    } else {
        offers::close_offer(state, index, key)
    }) else {
        return;
    };
    let held = state.now.since(offer.made);
    let framework = &mut state.frameworks[offer.framework];
    let refuse = match outcome {
        Outcome::Surplus => return,
        Outcome::Launched { launches, hit_headroom } => {
            framework.window.on_launch(state.now);
            let last_task = launches.last().map(|launch| launch.allocation.resources.clone());
            let uses_gpus =
                launches.iter().any(|launch| launch.allocation.resources.gpus > Milli::ZERO);
            let ignores_headroom =
                (hit_headroom || framework.habits.ignores_headroom) && !uses_gpus;
            framework.habits = Habits { last_task, declined_since_launch: false, ignores_headroom };
            state.last_launch = Some(state.now);
            return launch(state, index, out, &offer, launches, is_whole.then_some(offer.tenant));
        }
        Outcome::Declined { refuse, hit_headroom } => {
            framework.window.on_decline(state.now, held, state.shards);
            framework.habits.declined_since_launch = true;
            framework.habits.ignores_headroom |= hit_headroom;
            refuse.min(LONGEST_FILTER)
        }
        Outcome::Lapsed => {
            framework.window.on_lapse(state.now, state.shards);
            state.last_lapse = Some(state.now);
            if offer.gang {
                framework
                    .window
                    .pause(state.now + Seconds::from_millis(held.as_millis() * GANG_LAPSE_PENALTY));
            }
            Seconds::new(0)
        }
    };
    if refuse > Seconds::new(0) {
        let filter = Filter {
            until: state.now + refuse,
            free: state.fleet[offer.agent].free.clone(),
            revivals: framework.counters.1,
        };
        let end = (filter.until, offer.framework, offer.agent);
        if let Some(old) = framework.filters.insert(offer.agent, filter) {
            state.timeouts.filter_ends.remove(&(old.until, offer.framework, offer.agent));
        }
        state.timeouts.filter_ends.insert(end);
    }
    agents::mark(&mut state.fleet, index, offer.agent, |agent| {
        agent.turns.declined_by.insert(offer.framework);
        agent.turns.idle |= offer.to_idle;
    });
    state.fleet.declined.insert(offer.agent);
}

/// `charged` is the tenant, if it has been charged for these already.
fn launch(
    state: &mut State,
    index: &mut Index,
    out: &mut Outbox,
    offer: &Offer,
    mut launches: Vec<Launch>,
    charged: Option<TenantKey>,
) {
    choose_whole_gpus(&state.fleet[offer.agent].machine, offer, &mut launches);
    for Launch { allocation, permit, is_ahead, .. } in &mut launches {
        // Its time limit let it into a hold, and a long grace would undo that.
        if offer.backfills && !allocation.preemptible {
            allocation.grace = allocation.grace.min(DEFAULT_GRACE);
        }
        if *is_ahead {
            continue;
        }
        let tenant = match charged {
            Some(tenant) => state.accounts.keep(tenant),
            None => state.accounts.charge_for(allocation),
        };
        agents::place(
            state,
            index,
            offer.agent,
            (tenant, allocation),
            state.now,
            Some(permit.until),
            Some(offer),
        );
    }
    bus_schema::internal::list_neighbours_gpus(&mut launches, &state.fleet[offer.agent].machine);
    ahead::note(state, offer, &launches);
    charged.into_iter().for_each(|tenant| state.accounts.let_go(tenant));
    let agent = &state.fleet[offer.agent];
    out.posts.push(Post::Agent(agent.name.clone(), ToAgent::Launch { from: state.run, launches }));
    if agent.turns.idle || !agent.turns.declined_by.is_empty() {
        agents::mark(&mut state.fleet, index, offer.agent, |agent| {
            agent.turns = Default::default()
        });
    }
}

/// A proxy names only the GPU of a fraction, since it does not know how the GPUs are connected.
fn choose_whole_gpus(machine: &Machine, offer: &Offer, launches: &mut [Launch]) {
    let mut free = offer.assigned.devices[DeviceKind::Gpu].clone();
    for launch in launches.iter().filter(|launch| !launch.allocation.gpus.is_empty()) {
        free.subtract(&machine.devices_of(&launch.allocation)[DeviceKind::Gpu]);
    }
    // The tasks with the most GPUs have the most to gain from good links.
    launches.sort_by_key(|launch| Reverse(launch.allocation.resources.gpus));
    for Launch { allocation, .. } in launches.iter_mut().filter(|it| it.allocation.gpus.is_empty())
    {
        let whole = Milli::whole(allocation.resources.gpus.0 / WHOLE);
        // The proxy has checked the count, and the agent refuses a launch that lacks its GPUs.
        let chosen = machine.choose(DeviceKind::Gpu, &free, whole).unwrap_or_default();
        free.subtract(&chosen);
        let uuid = |number: u16| machine.gpus[usize::from(number)].uuid.clone();
        allocation.gpus.extend(chosen.numbers().map(uuid));
    }
}
