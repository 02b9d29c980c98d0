//! `tender cancel`.

use anyhow::Result;
use bus_schema::v1::{JobId, JobState};

use super::terminal::say;
use super::{FAILED, connect};

pub async fn run(jobs: Vec<JobId>) -> Result<u8> {
    let (client, mut code) = (connect().await?, 0);
    for id in jobs {
        match client.cancel(id).await {
            Ok(job) if matches!(job.state, JobState::Finished | JobState::Failed) => {
                say(format!("job {id} had already {}", job.state)).await;
            }
            Ok(_) => {}
            Err(error) if error.is_transient() => return Err(error.into()),
            Err(error) => {
                say(error.to_string()).await;
                code = FAILED;
            }
        }
    }
    Ok(code)
}
