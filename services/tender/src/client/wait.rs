//! `tender wait`.

use anyhow::Result;
use bus_schema::v1::{JobId, JobState};

use super::describe::{Stderr, ending};
use super::terminal::say;
use super::{connect, exit_code};

pub async fn run(job: JobId) -> Result<u8> {
    let status = connect().await?.wait(job).await?;
    if status.job.state != JobState::Finished {
        say(ending(&status.job, &status.failures, Stderr::Quote)).await;
    }
    exit_code(&status.job)
}
