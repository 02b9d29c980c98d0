//! Runs the operator's health script.

use std::time::Duration;

use bus_schema::AgentName;
use tracing::{info, warn};

use crate::script::{Script, Stuck};

#[derive(Debug, Clone)]
pub struct HealthScript {
    pub script: Script,
    /// From the end of one run to the start of the next.
    pub interval: Duration,
}

pub(crate) struct HealthCheck {
    health: HealthScript,
    agent: AgentName,
    stuck: Stuck,
    last: Option<String>,
}

impl HealthCheck {
    pub(crate) fn new(health: HealthScript, agent: AgentName) -> Self {
        Self { health, agent, stuck: Stuck::default(), last: None }
    }

    pub(crate) fn interval(&self) -> Duration {
        self.health.interval
    }

    /// Why the agent should be drained, if it should.
    pub(crate) async fn check(&mut self) -> Option<String> {
        let env = [("TENDER_AGENT", self.agent.to_string())];
        let failure = self.health.script.run(&env, &mut self.stuck).await;
        let reason = failure.map(|failure| format!("its health script {failure}"));
        match &reason {
            _ if reason == self.last => {}
            Some(reason) => warn!("agent {} is draining: {reason}", self.agent),
            None => info!("agent {} is healthy again", self.agent),
        }
        self.last.clone_from(&reason);
        reason
    }
}
