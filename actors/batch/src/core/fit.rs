//! The short way to learn that a job could fit: one shard's word is enough.
//!
//! Only the proxies' `fit` can refuse a job, since it joins all shards' views and names the causes.

use bus_schema::internal::timing::VOUCH_TIMEOUT;
use bus_schema::internal::{RoleTable, Shape, ShardAnswer, ShardId, ShardQuery};
use bus_schema::v1::Want;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tender_runtime::Bus;
use tokio::time::timeout;
use tracing::debug;

pub async fn some_shard_vouches(bus: &Bus, shards: u16, want: &Want) -> bool {
    // A time limit is judged by the role's settings, of which a shard may have an old copy.
    let (Some(role), None) = (&want.role, want.time_limit_secs) else { return false };
    let shape = Shape::of(want, role, false, &RoleTable::default());
    let query = ShardQuery::CouldFit(Box::new(shape));
    let answers: FuturesUnordered<_> =
        ShardId::all(shards).map(|shard| bus.query(shard, &query)).collect();
    let vouched = answers.any(async |answer| {
        let answer = answer.inspect_err(|error| debug!(%error, "`fit` may have to decide"));
        matches!(answer, Ok(ShardAnswer::CouldFit(true)))
    });
    timeout(VOUCH_TIMEOUT.into(), vouched).await == Ok(true)
}
