//! A gang that has lost a member keeps the machines of the others, and needs only a replacement.

use std::collections::BTreeMap;

use bus_schema::AgentName;
use bus_schema::internal::timing::GANG_KEEPS_FOR;
use bus_schema::internal::{ShardId, Time};

#[derive(Debug)]
pub struct Regrouping {
    /// For each shard, the members on each agent.
    kept: Vec<BTreeMap<AgentName, u32>>,
    pub until: Time,
    /// Some of its tasks are not known to have ended, so it may hold agents and take none.
    pub has_tasks: bool,
}

impl Regrouping {
    /// Takes the agent of each member that is not lost.
    pub fn new(now: Time, shards: usize, agents: Vec<AgentName>) -> Self {
        let mut kept = vec![BTreeMap::new(); shards];
        for agent in agents {
            let shard = ShardId::of(&agent, shards as u16);
            *kept[usize::from(shard.0)].entry(agent).or_default() += 1;
        }
        Self { kept, until: now + GANG_KEEPS_FOR, has_tasks: true }
    }

    pub fn on(&self, shard: usize) -> &BTreeMap<AgentName, u32> {
        &self.kept[shard]
    }
}
