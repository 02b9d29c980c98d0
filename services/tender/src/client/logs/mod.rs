//! `tender logs`, and the streaming that `run` shares with it.

mod shown;

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use bus_schema::AgentName;
use bus_schema::v1::{Attempt, GetJob, JobId, JobRow, Reason, Stream, Verdict};
use tender_client::{Client, JobOutput, Output};

pub use self::shown::Shown;
use super::describe::cause;
use super::ports::Addresses;
use super::terminal::say;
use super::{FAILED, connect};

#[derive(clap::Args)]
pub struct Args {
    /// Go on until the job ends
    #[arg(short, long)]
    follow: bool,
    job: JobId,
    /// Only this task of an array or a gang
    #[arg(long, value_name = "N")]
    index: Option<u32>,
    /// Only the last N lines so far of each task's stdout and stderr
    #[arg(long, value_name = "N")]
    tail: Option<usize>,
    /// Begin each line with its task's index
    #[arg(long)]
    prefix: bool,
}

pub async fn run(Args { follow, job, index, tail, prefix }: Args) -> Result<u8> {
    let client = connect().await?;
    if let Some(index) = index {
        check_index(&client, job, index).await?;
    }
    let mut output = client.output(job, follow).of_index(index);
    if tail.is_some() {
        output = output.marking_the_past();
    }
    let shown = Shown::new(prefix, tail);
    Ok(if stream(&client, output, shown).await?.is_whole { 0 } else { FAILED })
}

async fn check_index(client: &Client, job: JobId, index: u32) -> Result<()> {
    let mut get = GetJob::new(job);
    get.with_spec = true;
    // Another user is refused when the output is asked for.
    let Some(spec) = client.status(&get).await?.spec else { return Ok(()) };
    let all = spec.array.map_or_else(
        || bus_schema::Indexes::range(0, spec.gang.unwrap_or(1).saturating_sub(1)),
        |array| array.indexes().clone(),
    );
    ensure!(all.contains(index), "job {job} has no index {index}, only {:.200}", all.to_string());
    Ok(())
}

pub struct Streamed {
    pub job: JobRow,
    /// Nothing that the job wrote is missing.
    pub is_whole: bool,
}

/// Copies the job's stdout and stderr to ours.
pub async fn stream(client: &Client, mut output: JobOutput, mut shown: Shown) -> Result<Streamed> {
    let mut addresses = Addresses::new(client);
    let (mut is_whole, mut told) = (true, Told::default());
    while let Some(piece) = output.next().await? {
        match piece {
            Output::Data { index, stream, bytes } => {
                let tasks = output.job().map_or(1, |job| job.tasks.total);
                shown.take(index, stream, &bytes, tasks).await?;
                if shown.is_complete() {
                    output.skip_data();
                }
            }
            Output::CaughtUp => shown.release().await?,
            Output::Started(attempt) => {
                let job = output.job().context("the job was never seen")?;
                match addresses.of_attempt(job, &attempt).await {
                    Ok(Some(line)) => say(line).await,
                    Ok(None) => {}
                    Err(error) => say(format!("cannot tell the job's address: {error:#}")).await,
                }
            }
            Output::Ended(attempt) => {
                if let Some(notice) = output.job().and_then(|job| told.another_try(job, &attempt)) {
                    say(notice).await;
                }
            }
            Output::Missing { index, stream, error } => {
                let stream = if stream == Stream::Stdout { "stdout" } else { "stderr" };
                say(format!("some {stream} of index {index} is missing: {error}")).await;
                is_whole = false;
            }
            Output::Outage(error) => {
                say(format!("{error}; the job goes on, and so does this wait")).await
            }
            _ => {}
        }
    }
    shown.release().await?;
    Ok(Streamed { job: output.job().context("the job was never seen")?.clone(), is_whole })
}

/// What would otherwise be said again for each of a job's tasks.
#[derive(Default)]
struct Told {
    failing_agents: BTreeSet<AgentName>,
    /// The attempt and the reason that were last told of a gang.
    gang_end: Option<(u32, Option<Reason>)>,
}

impl Told {
    fn another_try(&mut self, job: &JobRow, ended: &Attempt) -> Option<String> {
        let (id, index) = (job.id, ended.index);
        let failed_to_start = ended.reason.as_ref().is_some_and(Reason::is_failure_to_start);
        let fate = match (ended.verdict.as_ref()?, job.gang) {
            _ if matches!(ended.reason, Some(Reason::NeverStarted | Reason::UnknownTask)) => {
                return None;
            }
            (Verdict::Requeue, _) if failed_to_start => {
                let is_new = self.failing_agents.insert(ended.agent.clone()?);
                is_new.then_some("failed to start and is tried on another agent")?
            }
            (Verdict::Resume, _) => "ran out of time and is resumed",
            (Verdict::Retry, true) => "failed, so the gang is tried again",
            (Verdict::Retry, false) => "failed and is tried again",
            (Verdict::Requeue, true) => "was interrupted, so the gang is queued again at no cost",
            (Verdict::Requeue, false) => "was interrupted and is queued again",
            _ => return None,
        };
        let end = (ended.number, ended.reason.clone());
        let part = match job.tasks.total {
            1 => String::new(),
            _ if !job.gang => format!("index {index} of "),
            _ if self.gang_end.replace(end.clone()) == Some(end) => return None,
            _ => format!("member {index} of "),
        };
        Some(format!("{part}job {id} {fate}: {}", cause(ended)))
    }
}
