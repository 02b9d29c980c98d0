//! The agents that may be running tasks. Their names are stored, so that after a failover a task on
//! one that has not reported yet is not taken for lost and run again.

use bus_schema::AgentName;
use bus_schema::internal::timing::AGENT_LOST_AFTER;

use super::Allocator;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum RosterChange {
    Add(AgentName),
    Remove(AgentName),
}

impl Allocator {
    /// Takes the stored names, of every shard's agents.
    pub fn expect_agents(&mut self, names: impl Iterator<Item = AgentName>) {
        let own: Vec<_> =
            names.filter(|name| self.owns(name)).map(|name| (name, self.now)).collect();
        self.roster.extend(own);
    }

    /// At most one for each agent.
    pub fn take_roster_changes(&mut self) -> Vec<RosterChange> {
        std::mem::take(&mut self.roster_changes)
            .into_iter()
            .map(
                |(name, listed)| {
                    if listed { RosterChange::Add(name) } else { RosterChange::Remove(name) }
                },
            )
            .collect()
    }

    pub(super) fn note_busy(&mut self, name: AgentName) {
        if self.roster.insert(name.clone(), self.now).is_none() {
            self.roster_changes.insert(name, true);
        }
    }

    pub(super) fn hears_every_agent(&self) -> bool {
        let heard = |name| self.fleet.key(name).is_some_and(|key| self.fleet[key].is_heard());
        !self.is_recovering() && self.roster.keys().all(heard)
    }

    /// An idle agent stays on it for a while, since it may still hold final statuses.
    pub(super) fn prune_roster(&mut self) {
        self.roster.retain(|name, last_busy| {
            if self.fleet.key(name).is_some_and(|key| !self.fleet[key].launches.is_empty()) {
                *last_busy = self.now;
            }
            let stays = self.now < *last_busy + AGENT_LOST_AFTER;
            if !stays {
                self.roster_changes.insert(name.clone(), false);
            }
            stays
        });
    }
}
