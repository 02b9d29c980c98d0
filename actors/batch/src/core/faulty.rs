//! Agents that fail to set tasks up. Such an agent is always free, so it would get every next try.

use std::collections::BTreeMap;

use bus_schema::internal::Time;
use bus_schema::v1::{Attempt, TaskState};
use bus_schema::{AgentName, Seconds};

use super::task::agent_failed;

pub const SHUNNED_FOR: Seconds = Seconds::new(30);

/// It is not stored: after a restart, one more failed launch tells the same.
#[derive(Debug, Default)]
pub struct FaultyAgents {
    until: BTreeMap<AgentName, Time>,
    /// The last two different agents that started a task.
    working: [Option<AgentName>; 2],
}

impl FaultyAgents {
    pub fn note(&mut self, now: Time, attempt: &Attempt) {
        let Some(agent) = &attempt.agent else { return };
        if agent_failed(attempt) {
            self.until.retain(|_, until| *until > now);
            self.until.insert(agent.clone(), now + SHUNNED_FOR);
        } else if matches!(attempt.state, TaskState::Running | TaskState::Finished)
            && self.working[0].as_ref() != Some(agent)
        {
            self.working = [Some(agent.clone()), self.working[0].take()];
        }
    }

    /// With no other agent known to work, a failure is better reported than waited out.
    pub fn is_shunned(&self, now: Time, agent: &AgentName) -> bool {
        self.until.get(agent).is_some_and(|&until| until > now)
            && self.working.iter().flatten().any(|other| other != agent)
    }
}
