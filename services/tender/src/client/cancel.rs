//! `tender cancel`.

use anyhow::{Result, ensure};
use bus_schema::Indexes;
use bus_schema::v1::{JobId, JobState};

use super::terminal::say;
use super::{FAILED, connect};

#[derive(clap::Args)]
pub struct Args {
    #[arg(required = true, value_name = "JOB")]
    jobs: Vec<JobId>,
    /// Only these indexes of an array, such as 3,7-9
    #[arg(long, value_name = "INDEXES")]
    index: Option<Indexes>,
}

pub async fn run(Args { jobs, index }: Args) -> Result<u8> {
    // `cancel 4 --index 3 7` must not be taken for two jobs.
    ensure!(
        index.is_none() || jobs.len() == 1,
        "--index is for one job, and takes its indexes with no spaces, as in 3,7-9"
    );
    let (client, mut code) = (connect().await?, 0);
    for id in jobs {
        let cancelled = match &index {
            Some(indexes) => client.cancel_indexes(id, indexes.clone()).await,
            None => client.cancel(id).await,
        };
        match cancelled {
            Ok(job)
                if job.state == JobState::Finished
                    || (job.state == JobState::Failed && index.is_none()) =>
            {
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
