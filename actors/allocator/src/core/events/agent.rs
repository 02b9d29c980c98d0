//! What agents report.

use bus_schema::internal::timing::{AGENT_HEARTBEAT, SLOWEST_HEARTBEAT};
use bus_schema::internal::{
    AgentNews, AgentReport, Allocation, LaunchId, Machine, Post, Time, ToAgent,
};
use bus_schema::limits::MAX_GPUS_PER_AGENT;
use bus_schema::{AgentName, Milli, Seconds};

use crate::core::events::{roster, silence};
use crate::core::index::Index;
use crate::core::outbox::Outbox;
use crate::core::policy::liveness;
use crate::core::policy::preemption;
use crate::core::scheduler::{agents, withdrawal};
use crate::core::state::State;
use crate::core::state::agent::Agent;
use crate::core::state::keys::AgentKey;

/// An agent that has missed this many heartbeats no longer defends its name.
const NAME_KEPT_FOR_BEATS: u64 = 3;
/// A shard with more agents than this rate allows for has them beat more slowly.
const HEARTBEATS_A_SECOND: u64 = 2500;

pub fn on_agent_report(
    state: &mut State,
    index: &mut Index,
    out: &mut Outbox,
    report: AgentReport,
) {
    let AgentReport {
        agent: name,
        identity,
        incarnation,
        seq,
        clock,
        news,
        gpu_use,
        frameworks,
        proxies,
    } = report;
    state.proxy_fence.epoch = state.proxy_fence.epoch.max(proxies);
    let lists_launches = matches!(news, AgentNews::Register { .. } | AgentNews::Heartbeat(_));
    let roll_call = ToAgent::RollCall { from: state.run, shards: state.shards };
    let pause = Seconds::new((state.fleet.len() as u64).div_ceil(HEARTBEATS_A_SECOND));
    let pause = pause.clamp(AGENT_HEARTBEAT, SLOWEST_HEARTBEAT);
    let name_kept_for = Seconds::from_millis(NAME_KEPT_FOR_BEATS * pause.as_millis());
    let welcome =
        ToAgent::Welcome { from: state.run, incarnation, pause, proxies: state.proxy_fence.epoch };
    let registers = matches!(news, AgentNews::Register { .. });
    let mut reply = None;
    let known = state.fleet.key(&name).map(|key| (key, &state.fleet[key]));
    if let Some((_, rival)) = known
        .filter(|(_, agent)| agent.identity != identity && state.now < agent.heard + name_kept_for)
    {
        let message = format!(
            "a live agent named {name} already runs on {}: stop that one, or choose another --name",
            rival.machine.hostname
        );
        return out.posts.push(Post::Agent(name, ToAgent::Refused { identity, message }));
    }
    let own = known.filter(|(_, agent)| agent.identity == identity);
    let stale = own.is_some_and(|(_, agent)| (incarnation, seq) <= (agent.incarnation, agent.seq));
    let current = own
        .filter(|(_, agent)| agent.incarnation == incarnation && agent.reachable)
        .map(|(key, _)| key);

    // The report that did not come may have been a registration with news of the machine, and
    // the agent takes the welcome for an earlier report as its answer. So it is asked again.
    if let Some(key) = current.filter(|_| !stale) {
        let agent = state.fleet.notes(key);
        agent.missed_a_report |= seq - agent.seq > 1;
    }

    let key = match (news, current) {
        // However late it comes, a release is still true.
        (AgentNews::Released(launches), Some(key)) => {
            launches.into_iter().for_each(|launch| agents::release(state, index, key, launch));
            key
        }
        _ if stale => return,
        (AgentNews::Register { highest_epoch, .. }, _)
            if highest_epoch > state.run.epoch && liveness::owns(state, &name) =>
        {
            state.superseded_by = state.superseded_by.max(Some(highest_epoch));
            return;
        }
        // An agent that has seen our epoch starts nothing more for our predecessor.
        (AgentNews::Register { machine, launches, count, highest_epoch }, _)
            if highest_epoch == state.run.epoch && liveness::owns(state, &name) =>
        {
            let key =
                register(state, index, out, name.clone(), *machine, (identity, incarnation), count);
            state.fleet.notes(key).missed_a_report = false;
            adopt_launches(state, index, key, launches);
            reply = Some(welcome);
            key
        }
        (AgentNews::MoreLaunches(launches), Some(key)) => {
            adopt_launches(state, index, key, launches);
            key
        }
        (AgentNews::Heartbeat(launches), Some(key)) => {
            state.fleet.notes(key).gpu_readings = gpu_use;
            if preemption::has_idle_holder(state, key) {
                state.fleet.note_yielding(key);
            }
            let in_step = compare_launches(state, index, key, launches, clock)
                && !state.fleet[key].missed_a_report;
            reply = Some(if in_step { welcome } else { roll_call });
            key
        }
        _ => return out.posts.push(Post::Agent(name, roll_call)),
    };
    if !stale {
        let agent = state.fleet.notes(key);
        agent.seq = seq;
        agent.clock = clock;
        agent.heard = state.now;
    }
    if lists_launches {
        state.fleet.notes(key).proxies = proxies;
        state.proxy_fence.seen_by_all = state.proxy_fence.seen_by_all.min(proxies);
        state.fleet.notes(key).lists_frameworks = frameworks.is_some();
        let accounts = &state.accounts;
        state.fleet.note_frameworks(key, frameworks, |tracked| &accounts[tracked.tenant].framework);
    }
    // Whatever the roster has to say of an agent, it has made a hindrance of.
    let agent = &state.fleet[key];
    if !registers && agent.hindrance.is_none() && agent.machine.draining.is_none() {
        return out.posts.extend(reply.map(|reply| Post::Agent(name, reply)));
    }
    out.posts.extend(reply.map(|reply| Post::Agent(name.clone(), reply)));
    let is_lost = state.roster.is_lost(&name);
    if lists_launches && is_lost {
        silence::kill_lost_tasks(state, out, key);
    }
    if lists_launches || is_lost {
        roster::update_standing(state, index, out, &name);
    }
}

fn register(
    state: &mut State,
    index: &mut Index,
    out: &mut Outbox,
    name: AgentName,
    mut machine: Machine,
    life: (u64, Time),
    launches: u32,
) -> AgentKey {
    machine.gpus.truncate(MAX_GPUS_PER_AGENT);
    machine.total.gpus =
        Milli(machine.gpus.iter().map(|gpu| gpu.capacity().min(Milli::ONE).0).sum());
    machine.total.ports = machine.ports.len();
    let same = |agent: &Agent| {
        (agent.identity, agent.incarnation) == life && agent.has_the_parts_of(&machine)
    };
    let key = match state.fleet.key(&name) {
        Some(key) if same(&state.fleet[key]) => {
            if state.fleet[key].machine != machine {
                withdrawal::take_back_outdated_offers(state, index, out, key, &machine);
                state.fleet.change_condition(key, machine);
                index.free_agents.on_agent_changed(&state.fleet, key, false);
            }
            // Launches still on their way are kept, and the others are about to be listed again.
            let confirmed = state.fleet[key]
                .launches
                .iter()
                .filter(|(_, tracked)| tracked.unconfirmed_until.is_none());
            for launch in confirmed.map(|(&launch, _)| launch).collect::<Vec<_>>() {
                agents::release(state, index, key, launch);
            }
            key
        }
        known => {
            match known {
                Some(key) => withdrawal::remove_agent(state, index, out, key),
                None => silence::prolong_recovery(state),
            }

            let models = machine.gpus.iter().map(|gpu| state.fleet.model_id(&gpu.model)).collect();
            let key = state.fleet.insert(Agent::new(name, machine, models));
            index.free_agents.on_agent_changed(&state.fleet, key, true);
            key
        }
    };
    agents::vacate(state, index, key, |agent| {
        (agent.identity, agent.incarnation) = life;
        agent.reachable = true;
        agent.unreported = launches;
    });
    state.fleet.edition += 1;
    key
}

fn adopt_launches(
    state: &mut State,
    index: &mut Index,
    key: AgentKey,
    launches: Vec<(Allocation, Seconds)>,
) {
    let count = launches.len() as u32;
    for (allocation, ran) in launches {
        let tenant = state.accounts.charge_for(&allocation);
        agents::place(
            state,
            index,
            key,
            (tenant, &allocation),
            Time(state.now.0.saturating_sub(ran.as_millis())),
            None,
            None,
        );
    }
    agents::vacate(state, index, key, |agent| {
        agent.unreported = agent.unreported.saturating_sub(count)
    });
}

/// Releases what the agent no longer runs, and tells whether it runs nothing that is unknown here.
fn compare_launches(
    state: &mut State,
    index: &mut Index,
    key: AgentKey,
    mut live: Vec<LaunchId>,
    clock: Time,
) -> bool {
    live.sort_unstable();
    let agent = state.fleet.notes(key);
    if !agent.awaits_launches && agent.launches.keys().eq(&live) {
        return agent.unreported == 0;
    }
    let mut gone = Vec::new();
    agent.awaits_launches = false;
    for (launch, tracked) in agent.launches.iter_mut() {
        if live.binary_search(launch).is_ok() {
            tracked.unconfirmed_until = None;
        } else if tracked.unconfirmed_until.is_none_or(|until| clock > until) {
            gone.push(*launch);
        } else {
            agent.awaits_launches = true;
        }
    }
    gone.into_iter().for_each(|launch| agents::release(state, index, key, launch));
    let agent = &state.fleet[key];
    agent.unreported == 0 && live.iter().all(|launch| agent.launches.get(launch).is_some())
}
