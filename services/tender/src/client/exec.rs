//! `tender exec`.

use std::collections::BTreeMap;
use std::future::pending;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bus_schema::AgentName;
use bus_schema::v1::{CloseExec, Exec, Follow, JobId, JobState, ReadExec, Stream, TerminalSize};
use tender_client::{Client, Error};
use tokio::time::{Instant, sleep, timeout};

use super::attach::{Input, RETRY_PAUSE, Target, forward, keyboard};
use super::connect;
use super::interrupts::Interrupts;
use super::run::{CANCELLED, PIPE_CLOSED};
use super::terminal::{PipeClosed, say, write};

/// For a job that was submitted a moment ago.
const START_PATIENCE: Duration = Duration::from_secs(2);
/// By then the command has been ended for our silence.
const AGENT_PATIENCE: Duration = Duration::from_secs(15);
const CLOSE_PATIENCE: Duration = Duration::from_secs(1);
const POLL_MS: u64 = 2000;

#[derive(clap::Args)]
pub struct Args {
    job: JobId,
    /// Which task of an array or a gang [default: the lowest that is running]
    #[arg(long, value_name = "N")]
    index: Option<u32>,
    /// Give the command a terminal
    #[arg(long)]
    pty: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<String>,
}

pub async fn run(args: Args) -> Result<u8> {
    let (client, input) = (connect().await?, Input::open()?);
    let (agent, launch) = find_task(&client, args.job, args.index).await?;
    let name = nuid::next().to_string();
    let mut exec = Exec::new(launch.clone(), name.clone(), args.command);
    if args.pty {
        exec.pty = Some(keyboard::size().unwrap_or(TerminalSize::new(24, 80)));
        exec.term = std::env::var("TERM").ok();
    }
    let close = CloseExec::new(launch.clone(), name.clone());
    let target = Target { agent, launch, exec: Some(name), has_terminal: args.pty };

    let mut interrupts = Interrupts::catch()?;
    let outcome = tokio::select! {
        outcome = converse(&client, &target, &exec, input) => outcome,
        () = interrupts.next() => Ok(CANCELLED),
    };
    if !matches!(
        timeout(CLOSE_PATIENCE, client.close_exec(&target.agent, &close)).await,
        Ok(Ok(()))
    ) {
        tracing::debug!("if the command still runs, our silence will end it");
    }
    match outcome {
        Err(error) if error.is::<PipeClosed>() => Ok(PIPE_CLOSED),
        outcome => outcome.with_context(|| format!("cannot run the command in job {}", args.job)),
    }
}

/// The agent and the launch of the task, if it is running.
async fn find_task(client: &Client, job: JobId, index: Option<u32>) -> Result<(AgentName, String)> {
    let (mut follow, mut running, since) = (Follow::new(job), BTreeMap::new(), Instant::now());
    let state = loop {
        let progress = client.follow(&follow).await?;
        for attempt in
            progress.attempts.into_iter().filter(|it| index.is_none_or(|n| n == it.index))
        {
            match attempt.agent.zip(attempt.launch).filter(|_| attempt.verdict.is_none()) {
                Some(place) => running.insert(attempt.index, place),
                None => running.remove(&attempt.index),
            };
        }
        follow.cursor = Some(progress.cursor);
        if progress.more {
            continue;
        }
        if let Some((_, place)) = running.pop_first() {
            return Ok(place);
        }
        if progress.job.state.is_final() || since.elapsed() >= START_PATIENCE {
            break progress.job.state;
        }
        follow.wait_ms = POLL_MS / 4;
    };
    match index.filter(|_| state == JobState::Running) {
        Some(index) => bail!("index {index} of job {job} is not running; see `tender tasks`"),
        None => bail!("job {job} is not running, but {state}; see `tender why {job}`"),
    }
}

async fn converse(client: &Client, target: &Target, exec: &Exec, mut input: Input) -> Result<u8> {
    patiently(|| client.exec(&target.agent, exec)).await?;
    let feed = async {
        forward(client, target, &mut input).await?;
        pending().await
    };
    tokio::select! {
        // Raw mode comes before the first output.
        biased;
        failure = feed => failure,
        code = copy_output(client, target, exec) => code,
    }
}

async fn copy_output(client: &Client, target: &Target, exec: &Exec) -> Result<u8> {
    let mut read = ReadExec::new(exec.launch.clone(), exec.exec.clone());
    read.wait_ms = POLL_MS;
    loop {
        let output = patiently(|| client.read_exec(&target.agent, &read)).await?;
        write(Stream::Stdout, &output.stdout).await?;
        write(Stream::Stderr, &output.stderr).await?;
        read.stdout_offset += output.stdout.len() as u64;
        read.stderr_offset += output.stderr.len() as u64;
        if !output.message.is_empty() {
            say(output.message).await;
        }
        if let Some(code) = output.exit_code {
            return Ok(code);
        }
    }
}

async fn patiently<T, F: Future<Output = Result<T, Error>>>(
    ask: impl Fn() -> F,
) -> Result<T, Error> {
    let since = Instant::now();
    loop {
        match ask().await {
            Err(error) if error.is_transient() && since.elapsed() < AGENT_PATIENCE => {
                sleep(RETRY_PAUSE).await;
            }
            outcome => return outcome,
        }
    }
}
