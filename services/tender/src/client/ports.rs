//! Where to reach the tasks of a job that asked for ports.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use bus_schema::v1::{Attempt, JobRow, TaskState};
use bus_schema::{AgentName, FrameworkId};
use tender_client::Client;

const TASKS_SHOWN: usize = 20;

pub struct Addresses<'a> {
    client: &'a Client,
    known: BTreeMap<AgentName, String>,
}

impl<'a> Addresses<'a> {
    pub fn new(client: &'a Client) -> Self {
        Self { client, known: BTreeMap::new() }
    }

    /// A line about an attempt that has just started.
    pub async fn of_attempt(&mut self, job: &JobRow, attempt: &Attempt) -> Result<Option<String>> {
        match &attempt.agent {
            Some(agent) if job.resources.ports > 0 && !job.state.is_final() => {
                self.line(job, &attempt.index.to_string(), agent, &attempt.ports).await.map(Some)
            }
            _ => Ok(None),
        }
    }

    /// A line about each of the first few running tasks.
    pub async fn of_job(&mut self, job: &JobRow) -> Result<Vec<String>> {
        let mut lines = Vec::new();
        if job.resources.ports == 0 || job.tasks.running == 0 {
            return Ok(lines);
        }
        let (tasks, prefix) = (self.client.tasks(false).await?, format!("{}.", job.id));
        let batch = FrameworkId::batch();
        let running = tasks.iter().filter(|it| {
            it.state == TaskState::Running && it.framework == batch.name && it.user == job.user
        });
        let own = running.filter_map(|it| {
            Some((it, it.task.as_str().strip_prefix(&prefix)?.split_once('.')?.0))
        });
        for (task, index) in own.take(TASKS_SHOWN) {
            lines.push(self.line(job, index, &task.agent, &task.ports).await?);
        }
        Ok(lines)
    }

    async fn line(
        &mut self,
        job: &JobRow,
        index: &str,
        agent: &AgentName,
        ports: &[u16],
    ) -> Result<String> {
        if !self.known.contains_key(agent) {
            let agents = self.client.agents().await?;
            self.known = agents.into_iter().map(|it| (it.name, it.address)).collect();
        }
        let host = self.known.get(agent).with_context(|| format!("agent {agent} is not listed"))?;
        let host = if host.contains(':') { format!("[{host}]") } else { host.clone() };
        // A gang's members have one more, for meeting each other.
        let asked = ports.iter().take(job.resources.ports as usize);
        let addresses: Vec<_> = asked.map(|port| format!("{host}:{port}")).collect();
        let part = if job.tasks.total > 1 { format!("index {index} of ") } else { String::new() };
        Ok(format!("reach {part}job {} at {}", job.id, addresses.join(", ")))
    }
}
