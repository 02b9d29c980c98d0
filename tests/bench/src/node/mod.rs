//! Submits through the Rust client for `tests/bench/peers`, which decides when and keeps the figures.

use std::io::{BufRead, Write, stdin, stdout};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use bus_schema::v1::{JobSpec, JobState, Stream};
use bus_schema::{Milli, Resources};
use serde_json::{Value, json};
use tender_client::{Client, Connection, Output};

/// As `tender run` asks.
const MEM_MIB: u64 = 2048;

#[derive(Debug, clap::Args)]
pub struct Options {}

/// Runs each line of stdin as a job, and prints as JSON when it was submitted and what it wrote.
pub fn run(_: &Options) -> Result<()> {
    let runtime = crate::runtime()?;
    let client = runtime.block_on(Client::connect(&Connection::from_env()?))?;
    for script in stdin().lock().lines() {
        writeln!(stdout(), "{}", runtime.block_on(run_script(&client, script?))?)?;
    }
    Ok(())
}

async fn run_script(client: &Client, script: String) -> Result<Value> {
    let submitted = SystemTime::now().duration_since(UNIX_EPOCH)?;
    let command = vec!["/bin/sh".into(), "-c".into(), script];
    let job = client.submit(JobSpec::new(command, Resources::new(Milli::ONE, MEM_MIB))).await?;
    let state = client.wait(job).await?.job.state;
    ensure!(state == JobState::Finished, "job {job} is {state}");
    let (mut output, mut written) = (client.output(job, false), Vec::new());
    while let Some(piece) = output.next().await? {
        if let Output::Data { stream: Stream::Stdout, bytes, .. } = piece {
            written.extend(bytes);
        }
    }
    let submitted_ns = u64::try_from(submitted.as_nanos())?;
    Ok(json!({"submitted_ns": submitted_ns, "stdout": String::from_utf8(written)?}))
}
