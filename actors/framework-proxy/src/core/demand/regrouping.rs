//! A gang that has lost a member keeps the machines of the others, and needs only a replacement.

use std::collections::BTreeMap;

use bus_schema::AgentName;
use bus_schema::internal::timing::GANG_KEEPS_FOR;
use bus_schema::internal::{ShardId, Time};

#[derive(Debug)]
pub struct Regrouping {
    /// For each shard, the members that it had on each agent. A lost machine that returns is the best replacement.
    pub had: Vec<BTreeMap<AgentName, u32>>,
    /// How many of each shard's are lost.
    lost: Vec<u32>,
    pub until: Time,
    /// Some of its tasks are not known to have ended, so it may hold agents and take none.
    pub has_tasks: bool,
}

impl Regrouping {
    /// Takes the agent of each member.
    pub fn new<'a>(now: Time, shards: usize, agents: impl Iterator<Item = &'a AgentName>) -> Self {
        let mut had = vec![BTreeMap::new(); shards];
        for agent in agents {
            let shard = ShardId::of(agent, shards as u16);
            *had[usize::from(shard.0)].entry(agent.clone()).or_default() += 1;
        }
        Self { had, lost: vec![0; shards], until: now + GANG_KEEPS_FOR, has_tasks: true }
    }

    /// Takes the agent of each lost member whose end is not yet acknowledged.
    pub fn note_losses(&mut self, agents: &[AgentName]) {
        let shards = self.lost.len() as u16;
        for (shard, lost) in ShardId::all(shards).zip(&mut self.lost) {
            let here = agents.iter().filter(|agent| ShardId::of(agent, shards) == shard);
            *lost = (*lost).max(here.count() as u32);
        }
    }

    pub fn had_on(&self, shard: usize) -> u32 {
        self.had[shard].values().sum()
    }

    pub fn kept_on(&self, shard: usize) -> u32 {
        self.had_on(shard).saturating_sub(self.lost[shard])
    }
}
