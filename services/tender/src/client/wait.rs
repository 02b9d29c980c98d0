//! `tender wait`.

use anyhow::Result;
use bus_schema::v1::JobId;

use super::describe::{Stderr, ending};
use super::terminal::say;
use super::{connect, exit_code, progress};

pub async fn run(job: JobId) -> Result<u8> {
    let client = connect().await?;
    let status = tokio::select! {
        status = client.wait(job) => status?,
        never = progress::show(&client, job) => match never {},
    };
    if status.job.exit_code != Some(0) {
        say(ending(&status.job, &status.failures, Stderr::Quote)).await;
    }
    exit_code(&status.job)
}
