//! `tender cancel`.

use anyhow::{Result, ensure};
use bus_schema::Indexes;
use bus_schema::v1::{CancelJob, JobId, JobState};
use tender_client::Client;

use super::job_filter::JobFilter;
use super::terminal::say;
use super::{FAILED, connect};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("which").required(true).multiple(true)
    .args(["jobs", "me", "user", "state", "name", "role", "since"]))]
pub struct Args {
    #[command(flatten)]
    filter: JobFilter,
    /// Only these indexes of an array, such as 3,7-9
    #[arg(long, value_name = "INDEXES")]
    index: Option<Indexes>,
    /// Why, for the job's owner and its history; every user can see it
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

pub async fn run(Args { filter, index, reason }: Args) -> Result<u8> {
    let is_filtered = filter.has_conditions();
    // `cancel 4 --index 3 7` must not be taken for two jobs.
    ensure!(
        index.is_none() || (filter.jobs.len() == 1 && !is_filtered),
        "--index is for one job, and takes its indexes with no spaces, as in 3,7-9"
    );
    let (client, mut code, mut count) = (connect().await?, 0, 0);
    let jobs = if is_filtered { matching(&client, filter).await? } else { filter.jobs };
    for id in jobs {
        let mut cancel = CancelJob::new(id);
        cancel.indexes.clone_from(&index);
        cancel.reason.clone_from(&reason);
        match client.cancel_in_full(&cancel).await {
            Ok(job)
                if job.state == JobState::Finished
                    || (job.state == JobState::Failed && index.is_none()) =>
            {
                say(format!("job {id} had already {}", job.state)).await;
            }
            Ok(_) => count += 1,
            Err(error) if error.is_transient() => return Err(error.into()),
            Err(error) => {
                say(error.to_string()).await;
                code = FAILED;
            }
        }
    }
    if is_filtered {
        say(format!("cancelled {count} job{}", if count == 1 { "" } else { "s" })).await;
    }
    Ok(code)
}

/// The newest come first, so that none starts in the place of one that was cancelled.
async fn matching(client: &Client, filter: JobFilter) -> Result<Vec<JobId>> {
    let mut list = filter.into_request(client);
    // An administrator's `--state queued` must not reach everybody's jobs unasked.
    if list.ids.is_empty() && list.role.is_none() {
        list.user.get_or_insert_with(|| client.user().clone());
    }
    list.recent = true;
    let rows = client.find_jobs(list).await?.into_iter().rev();
    // The command for a job's end is meant to run however the job ends.
    Ok(rows.filter(|it| !it.state.is_final() && it.on_end_of.is_none()).map(|it| it.id).collect())
}
