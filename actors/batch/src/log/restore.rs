//! What a log needs once it has been filled from a backup.

use async_nats::jetstream::Context;
use bus_schema::internal::{Epoch, Time};
use bus_schema::v1::JobId;
use tender_runtime::RuntimeError;

use super::{FIRST_ID, JobLog, failed};
use crate::core::Core;

/// New ids begin at a multiple of this.
const ROUND: u64 = 1_000_000;

/// Puts the unfinished jobs on hold, and returns them. No id that was given since the backup is given again.
pub async fn mark(
    jetstream: &Context,
    backed_up_ms: u64,
    now_ms: u64,
) -> Result<Vec<JobId>, RuntimeError> {
    let mut core = Core::<()>::default();
    let mut log = JobLog::open(jetstream, Epoch(0), &mut core).await?;
    let (next, entries) = core.after_restore(Time(backed_up_ms), Time(now_ms));
    for (job, entry) in &entries {
        log.append(*job, std::slice::from_ref(entry)).await?;
    }
    // No log keeps giving out an id each millisecond.
    let first = (next.0.saturating_add(now_ms.saturating_sub(backed_up_ms)) / ROUND + 2) * ROUND;
    let mut config = log.stream.cached_info().config.clone();
    config.description = Some(format!("{FIRST_ID}{first}"));
    jetstream.update_stream(config).await.map_err(failed("restore"))?;
    Ok(entries.into_iter().map(|(job, _)| job).collect())
}
