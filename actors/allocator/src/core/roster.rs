//! What is stored of each agent: that it may be running tasks, was given up, or is drained.
//!
//! Each record is stored before anything relies on it. An agent is offered only once it is listed, so
//! a successor knows whom to wait for, and its tasks are called lost only once that is stored, so
//! they are killed whenever it returns.

use std::collections::{BTreeMap, BTreeSet};

use bus_schema::internal::timing::{AGENT_LOST_AFTER, LAUNCH_WINDOW};
use bus_schema::internal::{LaunchId, Maintenance, Post, Time, ToProxy};
use bus_schema::v1::{Code, Maintained, Problem};
use bus_schema::{AgentName, FrameworkId, Seconds};
use serde::{Deserialize, Serialize};

use super::Allocator;
use super::agent::{Agent, Hindrance};
use super::fleet::AgentKey;

/// Of one shard. Past this, the one that was given up first is no longer remembered.
const MAX_LOST: usize = 100_000;
/// Long enough for a live agent to have answered a new allocator.
const ABSENT_BEFORE_FORGETTING: Seconds = Seconds::new(3);

/// The agents of one batch are all offered in one step, which should be short.
const CHANGES_AT_ONCE: usize = 1024;

/// Later releases must go on reading this.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct RosterRecord {
    #[serde(skip_serializing_if = "Option::is_none")]
    lost: Option<Loss>,
    #[serde(skip_serializing_if = "Option::is_none")]
    drained: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
struct Loss {
    at_ms: Time,
    forgotten: bool,
}

impl Loss {
    /// Whether the agent can no longer start anything that was on its way.
    fn is_past(self, agent: &Agent, now: Time) -> bool {
        let since = now.since(self.at_ms);
        let has_restarted = agent.clock.since(agent.incarnation) < since;
        agent.is_heard() && (has_restarted || since >= LAUNCH_WINDOW)
    }
}

/// What to store for an agent; `None` removes its record.
pub type RosterChange = (AgentName, Option<RosterRecord>);

#[derive(Default)]
pub struct Roster {
    records: BTreeMap<AgentName, RosterRecord>,
    losses: BTreeSet<(Time, AgentName)>,
    /// Agents whose records the store may not have yet, and those of them that it is not being given.
    unstored: BTreeSet<AgentName>,
    unsent: BTreeSet<AgentName>,
    /// Listed agents that have not registered with this allocator, and when their silence began.
    pub absent: BTreeMap<AgentName, Time>,
    /// Whom to tell once an agent's loss is stored.
    bereaved: BTreeMap<AgentName, BTreeSet<FrameworkId>>,
    /// It began with no agent to expect, which may only mean that the store has lost them.
    pub began_empty: bool,
}

impl Roster {
    fn set(&mut self, name: &AgentName, record: Option<RosterRecord>) {
        if self.records.get(name) != record.as_ref() {
            self.replace(name, record);
            self.unstored.insert(name.clone());
            self.unsent.insert(name.clone());
        }
    }

    fn replace(&mut self, name: &AgentName, record: Option<RosterRecord>) {
        if let Some(loss) = self.records.remove(name).and_then(|old| old.lost) {
            self.losses.remove(&(loss.at_ms, name.clone()));
        }
        if let Some(record) = record {
            self.losses.extend(record.lost.map(|loss| (loss.at_ms, name.clone())));
            self.records.insert(name.clone(), record);
        }
    }

    fn change(&mut self, name: &AgentName, change: impl FnOnce(&mut RosterRecord)) {
        let mut record = self.records.get(name).cloned().unwrap_or_default();
        change(&mut record);
        self.set(name, Some(record));
    }

    fn loss(&self, name: &AgentName) -> Option<Loss> {
        self.records.get(name)?.lost
    }

    pub fn is_lost(&self, name: &AgentName) -> bool {
        self.loss(name).is_some()
    }

    pub fn drain_reason(&self, name: &AgentName) -> Option<&String> {
        self.records.get(name)?.drained.as_ref()
    }

    /// Whether some agent's loss has yet to be stored.
    pub fn is_storing_a_loss(&self) -> bool {
        !self.bereaved.is_empty()
    }

    /// What to tell a proxy of an agent whose loss is stored.
    pub fn news_of_loss(&self, name: &AgentName) -> Option<ToProxy> {
        let loss = self.loss(name).filter(|_| !self.bereaved.contains_key(name))?;
        let (agent, forgotten) = (name.clone(), loss.forgotten);
        Some(ToProxy::AgentSilent { agent, silence: AGENT_LOST_AFTER, forgotten })
    }
}

impl Allocator {
    /// Takes the stored records, of every shard's agents.
    pub fn expect_agents(&mut self, records: impl Iterator<Item = (AgentName, RosterRecord)>) {
        for (name, record) in records {
            if self.owns(&name) {
                if record.lost.is_none() {
                    self.roster.absent.insert(name.clone(), self.now);
                }
                self.roster.replace(&name, Some(record));
            }
        }
        self.roster.began_empty = self.roster.absent.is_empty();
        self.prolong_recovery();
    }

    /// Store these, and say so with [`super::Input::Stored`] before taking more.
    pub fn take_roster_changes(&mut self) -> Vec<RosterChange> {
        let names = std::iter::from_fn(|| self.roster.unsent.pop_first()).take(CHANGES_AT_ONCE);
        names.map(|name| (name.clone(), self.roster.records.get(&name).cloned())).collect()
    }

    pub fn is_stored(&self, name: &AgentName) -> bool {
        !self.roster.unstored.contains(name)
    }

    pub(super) fn on_stored(&mut self, names: Vec<AgentName>) {
        for name in names {
            if self.roster.unsent.contains(&name) {
                continue;
            }
            self.roster.unstored.remove(&name);
            for framework in self.roster.bereaved.remove(&name).unwrap_or_default() {
                let news = self.roster.news_of_loss(&name);
                self.posts.extend(news.map(|news| Post::Proxy(framework, news)));
            }
            self.update_standing(&name);
        }
    }

    /// Brings a registered agent's record, and whether it is offered, in line with each other.
    pub(super) fn update_standing(&mut self, name: &AgentName) {
        let Some(key) = self.fleet.key(name) else { return };
        let has_lost_tasks = self.lost_tasks(key).next().is_some();
        let (agent, roster) = (&self.fleet[key], &mut self.roster);
        roster.absent.remove(name);
        let drained = roster.drain_reason(name).cloned();
        if agent.machine.draining.is_some() && agent.holds_nothing() && drained.is_none() {
            // Nobody need wait for an agent that was stopped with nothing to report.
            roster.set(name, None);
        } else if roster
            .loss(name)
            .is_none_or(|loss| !has_lost_tasks && loss.is_past(agent, self.now))
        {
            roster.change(name, |record| record.lost = None);
        }
        let hindrance = match drained {
            _ if roster.is_lost(name) => Some(Hindrance::Returned),
            Some(reason) => Some(Hindrance::Drained(reason)),
            None => roster.unstored.contains(name).then_some(Hindrance::Unlisted),
        };
        if hindrance != agent.hindrance {
            if hindrance.is_some() {
                self.take_back_offers(key);
            }
            self.vacate(key, |agent| agent.hindrance = hindrance);
            self.fleet.edition += 1;
        }
    }

    /// What an agent still runs of the tasks that were lost with it. Batch decides for its own, unless
    /// the agent was forgotten.
    pub(super) fn lost_tasks(
        &self,
        key: AgentKey,
    ) -> impl Iterator<Item = (&FrameworkId, LaunchId)> {
        let agent = &self.fleet[key];
        self.roster.loss(&agent.name).into_iter().flat_map(move |loss| {
            let launches = agent.launches.iter();
            let all = launches.map(|(&launch, it)| (&self.accounts[it.tenant].framework, launch));
            all.filter(move |(framework, _)| loss.forgotten || !framework.is_batch())
        })
    }

    /// Starts to time an agent that a proxy misses and of which nothing is stored.
    pub(super) fn expect_unlisted(&mut self, name: &AgentName) {
        if !self.roster.records.contains_key(name) {
            self.roster.set(name, Some(RosterRecord::default()));
            self.roster.absent.insert(name.clone(), self.now);
        }
    }

    /// Its tasks are lost from here on.
    pub(super) fn give_up(&mut self, name: &AgentName, forgotten: bool) {
        let known = self.fleet.key(name).map(|key| &self.fleet[key]);
        let frameworks = known.map(|agent| agent.frameworks.clone()).unwrap_or_default();
        let is_empty = known.is_some_and(|agent| agent.holds_nothing());
        self.fleet.key(name).into_iter().for_each(|key| self.remove_agent(key));
        let (roster, at_ms) = (&mut self.roster, self.now);
        roster.absent.remove(name);
        let drained = roster.drain_reason(name).filter(|_| !forgotten).cloned();
        if is_empty && drained.is_none() {
            return roster.set(name, None);
        }
        let lost = roster.loss(name).filter(|_| !forgotten).or(Some(Loss { at_ms, forgotten }));
        roster.set(name, Some(RosterRecord { lost, drained }));
        if roster.unstored.contains(name) {
            roster.bereaved.entry(name.clone()).or_default().extend(frameworks);
        }
        if roster.losses.len() > MAX_LOST
            && let Some((_, first)) = roster.losses.first().cloned()
        {
            roster.set(&first, None);
        }
    }

    pub(super) fn maintain(
        &mut self,
        name: &AgentName,
        action: Maintenance,
    ) -> Result<Maintained, Problem> {
        let agent = self.fleet.key(name).map(|key| &self.fleet[key]);
        if agent.is_none() && !self.roster.records.contains_key(name) {
            let message = format!("there is no agent named {name}: `tender agents` lists them");
            return Err(Problem::new(Code::NotFound, message));
        }
        let mut reply = Maintained::new();
        reply.tasks = agent.map_or(0, |agent| agent.launches.len() as u64);
        match action {
            Maintenance::Drain(reason) => self.roster.change(name, |it| it.drained = Some(reason)),
            Maintenance::Undrain => self.roster.change(name, |it| it.drained = None),
            Maintenance::Forget => {
                let absent = self.roster.absent.get(name);
                if absent.is_some_and(|&since| self.now < since + ABSENT_BEFORE_FORGETTING) {
                    let message = format!("agent {name} may be about to report: try again");
                    return Err(Problem::new(Code::Unavailable, message));
                }
                if let Some(agent) = agent.filter(|agent| agent.reachable) {
                    let message = format!(
                        "agent {name} was heard {} ago, and only an unreachable agent can be \
                         forgotten: drain it, stop it, and wait until `tender agents` says so",
                        self.now.since(agent.heard)
                    );
                    return Err(Problem::new(Code::BadRequest, message));
                }
                self.give_up(name, true);
            }
        }
        self.update_standing(name);
        Ok(reply)
    }
}
