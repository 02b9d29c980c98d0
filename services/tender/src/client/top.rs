//! `tender top`: what running tasks use just now.

use std::time::Duration;

use anyhow::Result;
use bus_schema::v1::{GetJob, GetUse, JobId, JobRow, JobState, ListJobs, UseSample};
use bus_schema::{AgentName, Milli, Resources, UserName, format_mib};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use tender_client::{Client, Error};
use tokio::time::sleep;

use super::connect;
use super::list::{Column, Format, optional};
use super::running::{self, ASKED_AT_ONCE};

/// Over which CPU use is measured.
const INTERVAL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Args {
    /// [default: all of yours that run, and for an administrator everybody's]
    job: Option<JobId>,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
pub struct LiveUse {
    job: JobId,
    name: String,
    user: UserName,
    pub index: u32,
    pub agent: AgentName,
    /// What it asked for.
    resources: Resources,
    cpus_used: Option<Milli>,
    mem_used_mib: Option<u64>,
    gpu_utilisation: Option<u8>,
    gpu_mem_used_mib: Option<u64>,
    /// Why it could not be measured.
    problem: Option<String>,
}

impl LiveUse {
    pub fn in_words(&self) -> String {
        let Resources { cpus, mem_mib, .. } = self.resources;
        let parts = [
            self.cpus_used.map(|used| format!("{used} of {cpus} CPUs")),
            self.mem_used_mib
                .map(|used| format!("{} of {}", format_mib(used), format_mib(mem_mib))),
            self.gpu_utilisation.map(|percent| format!("GPUs {percent}% busy")),
            self.gpu_mem_used_mib.map(|used| format!("{} of GPU memory", format_mib(used))),
            self.problem.clone(),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }
}

pub async fn run(Args { job, format }: Args) -> Result<()> {
    let client = &connect().await?;
    let jobs = match job {
        Some(job) => vec![client.status(&GetJob::new(job)).await?.job],
        None => {
            let mut list = ListJobs::new();
            list.states = vec![JobState::Running];
            list.user = (!client.whoami().await?.admin).then(|| client.user().clone());
            client.find_jobs(list).await?
        }
    };
    let rows = measure(client, &jobs, usize::MAX).await?;
    let of = |used: String, asked: String| {
        if used.is_empty() { used } else { format!("{used}/{asked}") }
    };
    let columns: &[Column<LiveUse>] = &[
        ("JOB", &|it| it.job.to_string()),
        ("INDEX", &|it| it.index.to_string()),
        ("NAME", &|it| it.name.clone()),
        ("USER", &|it| it.user.to_string()),
        ("AGENT", &|it| it.agent.to_string()),
        ("CPUS", &|it| of(optional(it.cpus_used), it.resources.cpus.to_string())),
        ("MEMORY", &|it| {
            of(optional(it.mem_used_mib.map(format_mib)), format_mib(it.resources.mem_mib))
        }),
        ("GPU USE", &|it| optional(it.gpu_utilisation.map(|percent| format!("{percent}%")))),
        ("GPU MEMORY", &|it| optional(it.gpu_mem_used_mib.map(format_mib))),
        ("PROBLEM", &|it| optional(it.problem.as_ref())),
    ];
    format.show(&rows, columns, &["USER", "AGENT", "NAME"]).await
}

/// Of each job, the running tasks of the lowest indexes.
pub async fn measure(client: &Client, jobs: &[JobRow], most: usize) -> Result<Vec<LiveUse>, Error> {
    let live = stream::iter(jobs.iter().filter(|job| job.tasks.running > 0));
    let found = live.map(|job| async move {
        let (tasks, _) = running::tasks(client, job.id, None, Duration::ZERO).await?;
        Ok::<_, Error>(tasks.into_iter().take(most).map(|task| (job, task)).collect::<Vec<_>>())
    });
    let tasks: Vec<_> = found.buffered(ASKED_AT_ONCE).try_concat().await?;
    let sample_all = async || {
        let sample = async |(_, task): &(_, running::Task)| {
            let used = client.task_use(&task.agent, &GetUse::new(task.launch.clone())).await?;
            Ok::<_, Error>(used.samples.last().copied())
        };
        stream::iter(&tasks).map(sample).buffered(ASKED_AT_ONCE).collect::<Vec<_>>().await
    };
    let before = sample_all().await;
    if !tasks.is_empty() {
        sleep(INTERVAL).await;
    }
    let samples = before.into_iter().zip(sample_all().await);
    let row = |((job, task), (before, now)): (&(&JobRow, running::Task), (_, Result<_, Error>))| {
        let latest: Option<UseSample> = now.clone().ok().flatten();
        let before: Option<UseSample> = Result::ok(before).flatten();
        LiveUse {
            job: job.id,
            name: job.name.clone(),
            user: job.user.clone(),
            index: task.index,
            agent: task.agent.clone(),
            resources: job.resources.clone(),
            cpus_used: before.zip(latest).and_then(|(before, now)| cpus_between(&before, &now)),
            mem_used_mib: latest.map(|it| it.mem_mib),
            gpu_utilisation: latest.and_then(|it| it.gpu_utilisation),
            gpu_mem_used_mib: latest.and_then(|it| it.gpu_mem_mib),
            problem: now.err().map(|error| error.to_string()),
        }
    };
    Ok(tasks.iter().zip(samples).map(row).collect())
}

/// To a hundredth.
fn cpus_between(before: &UseSample, now: &UseSample) -> Option<Milli> {
    let worked = now.cpu_secs.as_millis().saturating_sub(before.cpu_secs.as_millis());
    Some(Milli(
        worked.saturating_mul(100).checked_div(now.at_ms.saturating_sub(before.at_ms))? * 10,
    ))
}
