//! `tender logs`, and the streaming that `run` shares with it.

use anyhow::{Context, Result};
use bus_schema::v1::{Attempt, JobId, JobRow, Reason, Stream, Verdict};
use tender_client::{Client, Output};

use super::describe::cause;
use super::ports::Addresses;
use super::terminal::{say, write};
use super::{FAILED, connect};

#[derive(clap::Args)]
pub struct Args {
    /// Go on until the job ends
    #[arg(short, long)]
    follow: bool,
    job: JobId,
}

pub async fn run(args: Args) -> Result<u8> {
    let streamed = stream(&connect().await?, args.job, args.follow).await?;
    Ok(if streamed.is_whole { 0 } else { FAILED })
}

pub struct Streamed {
    pub job: JobRow,
    /// Nothing that the job wrote is missing.
    pub is_whole: bool,
}

/// Copies the job's stdout and stderr to ours.
pub async fn stream(client: &Client, job: JobId, follow: bool) -> Result<Streamed> {
    let (mut output, mut addresses) = (client.output(job, follow), Addresses::new(client));
    let mut is_whole = true;
    while let Some(piece) = output.next().await? {
        match piece {
            Output::Data { stream, bytes, .. } => write(stream, &bytes).await?,
            Output::Started(attempt) => {
                let job = output.job().context("the job was never seen")?;
                match addresses.of_attempt(job, &attempt).await {
                    Ok(Some(line)) => say(line).await,
                    Ok(None) => {}
                    Err(error) => say(format!("cannot tell the job's address: {error:#}")).await,
                }
            }
            Output::Ended(attempt) => {
                if let Some(notice) = output.job().and_then(|job| another_try(job, &attempt)) {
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
    Ok(Streamed { job: output.job().context("the job was never seen")?.clone(), is_whole })
}

fn another_try(job: &JobRow, ended: &Attempt) -> Option<String> {
    let fate = match ended.verdict.as_ref()? {
        _ if matches!(ended.reason, Some(Reason::NeverStarted | Reason::UnknownTask)) => {
            return None;
        }
        Verdict::Retry => "failed and is tried again",
        Verdict::Requeue => "was interrupted and is queued again",
        _ => return None,
    };
    let part =
        if job.tasks.total > 1 { format!("index {} of ", ended.index) } else { String::new() };
    Some(format!("{part}job {} {fate}: {}", job.id, cause(ended)))
}
