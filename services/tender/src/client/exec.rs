//! `tender exec`.

use std::future::pending;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bus_schema::v1::{CloseExec, Exec, JobId, ReadExec, Stream, TerminalSize};
use tender_client::{Client, Error};
use tokio::time::{Instant, sleep, timeout};

use super::attach::{Input, RETRY_PAUSE, Target, forward, keyboard};
use super::interrupts::Interrupts;
use super::run::{CANCELLED, PIPE_CLOSED};
use super::terminal::{PipeClosed, say, write};
use super::{connect, running};

/// By then the command has been ended for our silence.
const AGENT_PATIENCE: Duration = Duration::from_secs(15);
const CLOSE_PATIENCE: Duration = Duration::from_secs(1);
const POLL_MS: u64 = 2000;

#[derive(clap::Args)]
pub struct Args {
    pub job: JobId,
    /// Which task of an array or a gang [default: the lowest that is running]
    #[arg(long, value_name = "N")]
    pub index: Option<u32>,
    /// Give the command a terminal
    #[arg(long)]
    pub pty: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    pub command: Vec<String>,
}

pub async fn run(args: Args) -> Result<u8> {
    let (client, input) = (connect().await?, Input::open()?);
    let running::Task { agent, launch, .. } =
        running::lowest(&client, args.job, args.index).await?;
    let name = nuid::next().to_string();
    let mut exec = Exec::new(launch.clone(), name.clone(), args.command);
    if args.pty {
        exec.pty = Some(keyboard::size().unwrap_or(TerminalSize::new(24, 80)));
        exec.term = std::env::var("TERM").ok();
    }
    let close = CloseExec::new(launch.clone(), name.clone());
    let target =
        Target { agent, launch, exec: Some(name), has_terminal: args.pty, may_detach: false };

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

/// The stdout of a brief command that reads nothing.
pub async fn output_of(
    client: &Client,
    job: JobId,
    index: Option<u32>,
    command: &[&str],
) -> Result<String> {
    const MAX_BYTES: u64 = 64 * 1024;
    let running::Task { agent, launch, .. } = running::lowest(client, job, index).await?;
    let (name, words) =
        (nuid::next().to_string(), command.iter().map(ToString::to_string).collect());
    let exec = Exec::new(launch.clone(), name.clone(), words);
    patiently(|| client.exec(&agent, &exec)).await?;
    let (mut read, mut stdout) = (ReadExec::new(launch.clone(), name.clone()), Vec::new());
    read.wait_ms = POLL_MS;
    loop {
        let output = patiently(|| client.read_exec(&agent, &read)).await?;
        read.stdout_offset += output.stdout.len() as u64;
        read.stderr_offset += output.stderr.len() as u64;
        stdout.extend(output.stdout);
        let is_well =
            output.exit_code.is_none_or(|code| code == 0) && read.stdout_offset <= MAX_BYTES;
        ensure!(is_well, "`{}` failed in job {job}. {}", command.join(" "), output.message);
        if output.exit_code.is_some() {
            client.close_exec(&agent, &CloseExec::new(launch, name)).await?;
            return Ok(String::from_utf8(stdout)?);
        }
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

pub async fn patiently<T, F: Future<Output = Result<T, Error>>>(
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
