//! Why the jobs in a listing wait.

use std::collections::BTreeMap;

use bus_schema::v1::{Cause, JobId, JobRow};
use futures_util::{StreamExt, stream};
use tender_client::Client;

/// Each explanation has every shard look at every agent.
const JOBS_EXPLAINED: usize = 24;
const ASKED_AT_ONCE: usize = 8;

/// What the first few jobs that wait for the cluster chiefly wait for. A table does without the rest.
pub async fn causes(client: &Client, rows: &[JobRow]) -> BTreeMap<JobId, Cause> {
    let waits =
        |job: &&JobRow| job.tasks.running == 0 && job.tasks.queued > 0 && job.waits_for.is_none();
    let (own, others): (Vec<_>, Vec<_>) =
        rows.iter().filter(waits).partition(|job| job.user == *client.user());
    let ask = async |job: &JobRow| {
        let why = client.why(job.id).await;
        let why = why.inspect_err(|error| tracing::debug!(%error, "no cause is shown")).ok()?;
        Some((job.id, why.chief?.code))
    };
    let asked = stream::iter(own.into_iter().chain(others).take(JOBS_EXPLAINED)).map(ask);
    asked.buffered(ASKED_AT_ONCE).filter_map(async |it| it).collect().await
}
