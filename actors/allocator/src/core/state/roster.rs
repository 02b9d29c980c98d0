//! What is stored of each agent: that it may be running tasks, was given up, or is drained.
//!
//! Each record is stored before anything relies on it. An agent is offered only once it is listed, so
//! a successor knows whom to wait for, and its tasks are called lost only once that is stored, so
//! they are killed whenever it returns.

use std::collections::{BTreeMap, BTreeSet};

use bus_schema::internal::timing::{AGENT_LOST_AFTER, LAUNCH_WINDOW};
use bus_schema::internal::{Time, ToProxy};
use bus_schema::{AgentName, FrameworkId};
use serde::{Deserialize, Serialize};

use crate::core::state::agent::Agent;

/// Later releases must go on reading this.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct RosterRecord {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lost: Option<Loss>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub drained: Option<String>,
    /// Set if the drain was planned for a time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub drained_from: Option<Time>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Loss {
    pub at_ms: Time,
    pub forgotten: bool,
}

impl Loss {
    /// Whether the agent can no longer start anything that was on its way.
    pub fn is_past(self, agent: &Agent, now: Time) -> bool {
        let since = now.since(self.at_ms);
        let has_restarted = agent.clock.since(agent.incarnation) < since;
        agent.is_heard() && (has_restarted || since >= LAUNCH_WINDOW)
    }
}

/// What to store for an agent; `None` removes its record.
pub type RosterChange = (AgentName, Option<RosterRecord>);

#[derive(Default)]
pub struct Roster {
    pub records: BTreeMap<AgentName, RosterRecord>,
    pub losses: BTreeSet<(Time, AgentName)>,
    /// When planned drains begin.
    pub plans: BTreeSet<(Time, AgentName)>,
    /// Agents whose records the store may not have yet, and those of them that it is not being given.
    pub unstored: BTreeSet<AgentName>,
    pub unsent: BTreeSet<AgentName>,
    /// Listed agents that have not registered with this allocator, and when their silence began.
    pub absent: BTreeMap<AgentName, Time>,
    /// Whom to tell once an agent's loss is stored.
    pub bereaved: BTreeMap<AgentName, BTreeSet<FrameworkId>>,
    /// It began with no agent to expect, which may only mean that the store has lost them.
    pub began_empty: bool,
}

impl Roster {
    pub fn set(&mut self, name: &AgentName, record: Option<RosterRecord>) {
        if self.records.get(name) != record.as_ref() {
            self.replace(name, record);
            self.unstored.insert(name.clone());
            self.unsent.insert(name.clone());
        }
    }

    pub fn replace(&mut self, name: &AgentName, record: Option<RosterRecord>) {
        let old = self.records.remove(name).unwrap_or_default();
        if let Some(loss) = old.lost {
            self.losses.remove(&(loss.at_ms, name.clone()));
        }
        if let Some(from) = old.drained_from {
            self.plans.remove(&(from, name.clone()));
        }
        if let Some(record) = record {
            self.plans.extend(record.drained_from.map(|from| (from, name.clone())));
            self.losses.extend(record.lost.map(|loss| (loss.at_ms, name.clone())));
            self.records.insert(name.clone(), record);
        }
    }

    pub fn change(&mut self, name: &AgentName, change: impl FnOnce(&mut RosterRecord)) {
        let mut record = self.records.get(name).cloned().unwrap_or_default();
        change(&mut record);
        self.set(name, Some(record));
    }

    pub fn loss(&self, name: &AgentName) -> Option<Loss> {
        self.records.get(name)?.lost
    }

    pub fn is_lost(&self, name: &AgentName) -> bool {
        self.loss(name).is_some()
    }

    pub fn drain_reason(&self, name: &AgentName) -> Option<&String> {
        self.records.get(name)?.drained.as_ref()
    }

    pub fn drained_from(&self, name: &AgentName) -> Option<Time> {
        self.records.get(name)?.drained_from
    }

    /// Whether some agent's loss has yet to be stored.
    pub fn is_storing_a_loss(&self) -> bool {
        !self.bereaved.is_empty()
    }

    /// What to tell a proxy of an agent whose loss is stored.
    pub fn news_of_loss(&self, name: &AgentName) -> Option<ToProxy> {
        let loss = self.loss(name).filter(|_| !self.bereaved.contains_key(name))?;
        let agent = name.clone();
        let forgotten = loss.forgotten;
        Some(ToProxy::AgentSilent { agent, silence: AGENT_LOST_AFTER, forgotten })
    }
}
