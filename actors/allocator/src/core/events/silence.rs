//! What agents' silence means, and what proxies are told of who is heard.

use std::collections::BTreeMap;

use bus_schema::internal::timing::{
    AGENT_LOST_AFTER, AGENT_UNREACHABLE_AFTER, ARRIVALS_END_AFTER, LARGE_SHARD_ARRIVALS_END_AFTER,
    LONGEST_RECOVERY, RECOVERY,
};
use bus_schema::internal::{
    AgentPage, AgentPageQuery, KillOrder, LaunchRef, Post, Time, ToAgent, ToProxy,
};
use bus_schema::v1::Reason;
use bus_schema::{AgentName, FrameworkId, Seconds};

use crate::core::events::roster;
use crate::core::index::Index;
use crate::core::outbox::Outbox;
use crate::core::policy::liveness;
use crate::core::scheduler::withdrawal;
use crate::core::state::State;
use crate::core::state::keys::AgentKey;

const AGENTS_PER_PAGE: usize = 4096;
/// The agents of a larger shard take longer to repeat a registration that was lost.
const LARGE_SHARD: usize = 5000;

/// At the start, and at an agent's first registration. Tens of thousands take longer than a few to report in.
pub fn prolong_recovery(state: &mut State) {
    if liveness::is_recovering(state) {
        let is_large = state.fleet.len() + state.roster.absent.len() > LARGE_SHARD;
        let wait = if is_large { LARGE_SHARD_ARRIVALS_END_AFTER } else { ARRIVALS_END_AFTER };
        let until = (state.now + wait).min(state.run.started + LONGEST_RECOVERY);
        state.silence.recovers_until = state.silence.recovers_until.max(until);
    }
}

pub fn excuse_silence(state: &mut State, span: Seconds) {
    for key in state.fleet.iter().map(|(key, _)| key).collect::<Vec<_>>() {
        let agent = state.fleet.notes(key);
        agent.heard = agent.heard + span;
        agent.clock = agent.clock + span;
    }
    state.roster.absent.values_mut().for_each(|since| *since = *since + span);
    state.silence.most_were_silent_at = state.silence.most_were_silent_at + span;
    state.silence.doubted_until = state.now + RECOVERY;
    state.frameworks.iter_mut().for_each(|(_, framework)| framework.heard = framework.heard + span);
}

pub fn time_out_agents(state: &mut State, index: &mut Index, out: &mut Outbox) {
    let (mut silent, mut earliest) = (Vec::<(AgentName, Time)>::new(), state.now);
    if state.now >= state.silence.next_check {
        let registered = state.fleet.iter().map(|(_, agent)| (&agent.name, &agent.heard));
        for (name, &heard) in registered.chain(&state.roster.absent) {
            earliest = earliest.min(heard);
            if state.now >= heard + AGENT_UNREACHABLE_AFTER {
                silent.push((name.clone(), heard));
            }
        }
        state.silence.next_check = earliest + AGENT_UNREACHABLE_AFTER;
    }
    // When most are silent, the fault is likelier ours or the network's than theirs.
    state.silence.agent_counts =
        ((state.fleet.len() + state.roster.absent.len()) as u32, silent.len() as u32);
    let counts = || {
        state.peers.digests.values().map(|digest| digest.agents).chain([state.silence.agent_counts])
    };
    let may_give_up = counts().map(|(_, silent)| 2 * u64::from(silent)).sum::<u64>()
        <= counts().map(|(all, _)| u64::from(all)).sum();
    if !may_give_up {
        state.silence.most_were_silent_at = state.now;
    }
    for (name, heard) in silent {
        if state.now >= heard.max(state.silence.most_were_silent_at) + AGENT_LOST_AFTER {
            roster::give_up(state, index, out, &name, false);
        } else if let Some(key) = state.fleet.key(&name) {
            if state.fleet[key].reachable {
                withdrawal::stop_offering(state, index, out, key);
            }
            for framework in state.fleet[key].frameworks.clone() {
                tell_if_silent(state, out, &framework, &name);
            }
        }
    }
}

pub fn on_missing(
    state: &mut State,
    out: &mut Outbox,
    framework: &FrameworkId,
    agents: Vec<AgentName>,
) {
    for name in agents.iter().filter(|name| liveness::owns(state, name)).collect::<Vec<_>>() {
        if state.fleet.key(name).is_none() {
            roster::expect_unlisted(state, name);
        }
        tell_if_silent(state, out, framework, name);
    }
}

fn tell_if_silent(state: &State, out: &mut Outbox, framework: &FrameworkId, name: &AgentName) {
    let registered = state.fleet.key(name).map(|key| state.fleet[key].heard);
    let heard = registered.or_else(|| state.roster.absent.get(name).copied());
    let silence = heard.map(|at| state.now.since(at)).filter(|&it| it >= AGENT_UNREACHABLE_AFTER);
    let short_of_lost = Seconds::from_millis(AGENT_LOST_AFTER.as_millis() - 1000);
    let news = state.roster.news_of_loss(name).or_else(|| {
        let silence = silence?.min(short_of_lost);
        Some(ToProxy::AgentSilent { agent: name.clone(), silence, forgotten: false })
    });
    out.posts.extend(news.map(|news| Post::Proxy(framework.clone(), news)));
}

/// What an agent that was given up still runs must not run beside whatever has replaced it.
pub fn kill_lost_tasks(state: &State, out: &mut Outbox, key: AgentKey) {
    let agent = &state.fleet[key];
    let mut doomed: BTreeMap<&FrameworkId, Vec<LaunchRef>> = BTreeMap::new();
    for (framework, launch) in liveness::lost_tasks(state, key) {
        doomed.entry(framework).or_default().push(LaunchRef { launch, until: Time(0) });
    }
    let message = format!("killed because agent {} was given up while it was away", agent.name);
    let order = KillOrder { reason: Reason::AgentLost, message, grace: None };
    let kill = |(framework, launches): (&FrameworkId, _)| {
        let framework = framework.clone();
        let order = order.clone();
        let proxies = state.proxy_fence.epoch;
        let kill = ToAgent::Kill { framework, launches, are_slots: true, order, proxies };
        Post::Agent(agent.name.clone(), kill)
    };
    let kills: Vec<_> = doomed.into_iter().map(kill).collect();
    out.posts.extend(kills);
}

pub fn answer_census(
    state: &State,
    out: &mut Outbox,
    framework: &FrameworkId,
    query: Option<AgentPageQuery>,
) {
    let whole = !liveness::is_recovering(state)
        && state.now >= state.silence.doubted_until
        && state.roster.absent.is_empty()
        && !state.roster.is_storing_a_loss();
    let page = query.map(|query| {
        let agents =
            state.fleet.agents_with_launches_of(framework, query.after.as_ref(), AGENTS_PER_PAGE);
        let more = agents.len() == AGENTS_PER_PAGE;
        let fenced = liveness::is_fenced(state);
        let started = state.run.started;
        AgentPage { query, agents, more, whole, fenced, started }
    });
    let all_heard = whole && state.fleet.unheard == 0 && liveness::is_fenced(state);
    let census = ToProxy::Census { shard: state.run.shard, all_heard, page };
    out.posts.push(Post::Proxy(framework.clone(), census));
}
