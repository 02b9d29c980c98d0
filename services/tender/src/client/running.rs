//! Finding where a job's tasks run.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, bail};
use bus_schema::AgentName;
use bus_schema::v1::{Follow, JobId, JobRow, JobState};
use tender_client::{Client, Error};
use tokio::time::Instant;

use super::describe;
use super::terminal::say;

/// Of requests to agents.
pub const ASKED_AT_ONCE: usize = 32;
/// For a job that was submitted a moment ago.
const START_PATIENCE: Duration = Duration::from_secs(2);
const POLL_MS: u64 = 500;

#[derive(Clone)]
pub struct Task {
    pub index: u32,
    pub agent: AgentName,
    pub launch: String,
}

/// By rising index, with the job's state. While none runs, it waits for one for so long.
pub async fn tasks(
    client: &Client,
    job: JobId,
    index: Option<u32>,
    patience: Duration,
) -> Result<(Vec<Task>, JobState), Error> {
    let (mut follow, mut running, since) = (Follow::new(job), BTreeMap::new(), Instant::now());
    loop {
        let progress = client.follow(&follow).await?;
        for attempt in
            progress.attempts.into_iter().filter(|it| index.is_none_or(|n| n == it.index))
        {
            let index = attempt.index;
            match attempt.agent.zip(attempt.launch).filter(|_| attempt.verdict.is_none()) {
                Some((agent, launch)) => running.insert(index, Task { index, agent, launch }),
                None => running.remove(&index),
            };
        }
        follow.cursor = Some(progress.cursor);
        if progress.more {
            continue;
        }
        if !running.is_empty() || progress.job.state.is_final() || since.elapsed() >= patience {
            return Ok((running.into_values().collect(), progress.job.state));
        }
        follow.wait_ms = POLL_MS;
    }
}

/// Returns once the job runs or has ended, and says meanwhile what it waits for.
pub async fn await_start(client: &Client, job: &JobRow) -> Result<()> {
    if job.tasks.running == 0 && tasks(client, job.id, None, START_PATIENCE).await?.0.is_empty() {
        let why = client.why(job.id).await?;
        if !why.job.state.is_final() {
            say(describe::explanation(&why)).await;
            tasks(client, job.id, None, Duration::MAX).await?;
        }
    }
    Ok(())
}

pub async fn at_least_one(client: &Client, job: JobId, index: Option<u32>) -> Result<Vec<Task>> {
    let (tasks, state) = tasks(client, job, index, START_PATIENCE).await?;
    match index.filter(|_| state == JobState::Running) {
        _ if !tasks.is_empty() => Ok(tasks),
        Some(index) => bail!("index {index} of job {job} is not running; see `tender tasks`"),
        None => bail!("job {job} is not running, but {state}; see `tender why {job}`"),
    }
}

pub async fn lowest(client: &Client, job: JobId, index: Option<u32>) -> Result<Task> {
    Ok(at_least_one(client, job, index).await?.swap_remove(0))
}
