//! Changes to the stored roster: listings, losses and an operator's maintenance.

use bus_schema::AgentName;
use bus_schema::internal::timing::ABSENT_BEFORE_FORGETTING;
use bus_schema::internal::{Maintenance, Post, ToAgent};
use bus_schema::v1::{Code, Maintained, Problem};

use crate::core::events::silence;
use crate::core::index::Index;
use crate::core::outbox::Outbox;
use crate::core::policy::liveness;
use crate::core::scheduler::{agents, withdrawal};
use crate::core::state::State;
use crate::core::state::agent::Hindrance;
use crate::core::state::roster::{Loss, RosterChange, RosterRecord};

/// Of one shard. Past this, the one that was given up first is no longer remembered.
const MAX_LOST: usize = 100_000;
/// The agents of one batch are all offered in one go, which should be short.
const CHANGES_AT_ONCE: usize = 1024;

/// Takes the stored records, of every shard's agents.
pub fn expect_agents(state: &mut State, records: impl Iterator<Item = (AgentName, RosterRecord)>) {
    for (name, record) in records {
        if liveness::owns(state, &name) {
            if record.lost.is_none() {
                state.roster.absent.insert(name.clone(), state.now);
            }
            state.roster.replace(&name, Some(record));
        }
    }
    state.roster.began_empty = state.roster.absent.is_empty();
    silence::prolong_recovery(state);
}

/// Store these, and say so with [`super::Input::Stored`] before taking more.
pub fn take_roster_changes(state: &mut State) -> Vec<RosterChange> {
    let names = std::iter::from_fn(|| state.roster.unsent.pop_first()).take(CHANGES_AT_ONCE);
    names.map(|name| (name.clone(), state.roster.records.get(&name).cloned())).collect()
}

pub fn is_stored(state: &State, name: &AgentName) -> bool {
    !state.roster.unstored.contains(name)
}

pub fn on_stored(state: &mut State, index: &mut Index, out: &mut Outbox, names: Vec<AgentName>) {
    for name in names {
        if state.roster.unsent.contains(&name) {
            continue;
        }
        state.roster.unstored.remove(&name);
        for framework in state.roster.bereaved.remove(&name).unwrap_or_default() {
            let news = state.roster.news_of_loss(&name);
            out.posts.extend(news.map(|news| Post::Proxy(framework, news)));
        }
        update_standing(state, index, out, &name);
    }
}

/// Brings a registered agent's record, and whether it is offered, in line with each other.
pub fn update_standing(state: &mut State, index: &mut Index, out: &mut Outbox, name: &AgentName) {
    let Some(key) = state.fleet.key(name) else { return };
    let has_lost_tasks = liveness::lost_tasks(state, key).next().is_some();
    let agent = &state.fleet[key];
    let roster = &mut state.roster;
    roster.absent.remove(name);
    let drained = roster.drain_reason(name).cloned();
    if agent.machine.draining.is_some() && agent.holds_nothing() && drained.is_none() {
        // Nobody need wait for an agent that was stopped with nothing to report.
        roster.set(name, None);
    } else if roster.loss(name).is_none_or(|loss| !has_lost_tasks && loss.is_past(agent, state.now))
    {
        roster.change(name, |record| record.lost = None);
    }
    let planned = roster.drained_from(name).filter(|&from| from > state.now);
    let closing = planned.zip(drained.clone()).map(Box::new);
    let hindrance = match drained.filter(|_| closing.is_none()) {
        _ if roster.is_lost(name) => Some(Hindrance::Returned),
        Some(reason) => Some(Hindrance::Drained(reason)),
        None => roster.unstored.contains(name).then_some(Hindrance::Unlisted),
    };
    if hindrance != agent.hindrance || closing != agent.closing {
        if hindrance.is_some() || closing.is_some() {
            withdrawal::take_back_offers(state, index, out, key);
        }
        agents::vacate(state, index, key, |it| (it.hindrance, it.closing) = (hindrance, closing));
        state.fleet.edition += 1;
    }
}

pub fn begin_planned_drains(state: &mut State, index: &mut Index, out: &mut Outbox) {
    while state.roster.plans.first().is_some_and(|(from, _)| *from <= state.now)
        && let Some((_, name)) = state.roster.plans.pop_first()
    {
        update_standing(state, index, out, &name);
    }
}

/// Starts to time an agent that a proxy misses and of which nothing is stored.
pub fn expect_unlisted(state: &mut State, name: &AgentName) {
    if !state.roster.records.contains_key(name) {
        state.roster.set(name, Some(RosterRecord::default()));
        state.roster.absent.insert(name.clone(), state.now);
    }
}

/// Its tasks are lost from here on.
pub fn give_up(
    state: &mut State,
    index: &mut Index,
    out: &mut Outbox,
    name: &AgentName,
    forgotten: bool,
) {
    let known = state.fleet.key(name).map(|key| &state.fleet[key]);
    let frameworks = known.map(|agent| agent.frameworks.clone()).unwrap_or_default();
    let is_empty = known.is_some_and(|agent| agent.holds_nothing());
    state
        .fleet
        .key(name)
        .into_iter()
        .for_each(|key| withdrawal::remove_agent(state, index, out, key));
    let roster = &mut state.roster;
    let at_ms = state.now;
    roster.absent.remove(name);
    let drained = roster.drain_reason(name).filter(|_| !forgotten).cloned();
    if is_empty && drained.is_none() {
        return roster.set(name, None);
    }
    let lost = roster.loss(name).filter(|_| !forgotten).or(Some(Loss { at_ms, forgotten }));
    let drained_from = roster.drained_from(name).filter(|_| !forgotten);
    roster.set(name, Some(RosterRecord { lost, drained, drained_from }));
    if roster.unstored.contains(name) {
        roster.bereaved.entry(name.clone()).or_default().extend(frameworks);
    }
    if roster.losses.len() > MAX_LOST
        && let Some((_, first)) = roster.losses.first().cloned()
    {
        roster.set(&first, None);
    }
}

pub fn maintain(
    state: &mut State,
    index: &mut Index,
    out: &mut Outbox,
    name: &AgentName,
    action: Maintenance,
) -> Result<Maintained, Problem> {
    let agent = state.fleet.key(name).map(|key| &state.fleet[key]);
    if agent.is_none() && !state.roster.records.contains_key(name) {
        let message = format!("there is no agent named {name}: `tender agents` lists them");
        return Err(Problem::new(Code::NotFound, message));
    }
    let mut reply = Maintained::new();
    reply.tasks = agent.map_or(0, |agent| agent.launches.len() as u64);
    let is_drained = state.roster.drain_reason(name).is_some()
        && state.roster.drained_from(name).is_none_or(|from| from <= state.now);
    let mut drain = |reason, from| {
        state.roster.change(name, |it| (it.drained, it.drained_from) = (reason, from))
    };
    match action {
        Maintenance::Drain(reason) => drain(Some(reason), None),
        Maintenance::Plan(_, from) if is_drained && from > state.now => {
            let message = format!(
                "agent {name} is drained now, and a later drain would give it tasks again: if you \
                 mean that, first run `tender undrain {name}`"
            );
            return Err(Problem::new(Code::BadRequest, message));
        }
        Maintenance::Plan(reason, from) => drain(Some(reason), Some(from)),
        Maintenance::Undrain => {
            drain(None, None);
            out.posts.push(Post::Agent(name.clone(), ToAgent::Resume));
        }
        Maintenance::Forget => {
            let absent = state.roster.absent.get(name);
            if absent.is_some_and(|&since| state.now < since + ABSENT_BEFORE_FORGETTING) {
                let message = format!("agent {name} may be about to report: try again");
                return Err(Problem::new(Code::Unavailable, message));
            }
            if let Some(agent) = agent.filter(|agent| agent.reachable) {
                let message = format!(
                    "agent {name} was heard {} ago, and only an unreachable agent can be \
                         forgotten: drain it, stop it, and wait until `tender agents` says so",
                    state.now.since(agent.heard)
                );
                return Err(Problem::new(Code::BadRequest, message));
            }
            give_up(state, index, out, name, true);
        }
    }
    update_standing(state, index, out, name);
    Ok(reply)
}
