//! The short way to answer a [`Call::Fit`](super::Call::Fit): one shard's word is enough.
//!
//! Only the cluster API's `fit` can refuse a job, since it joins all shards' views and names the causes.
//! It is asked if there is no question for the shards, or if none vouches in time.

use bus_schema::internal::{RoleTable, Shape, ShardAnswer, ShardQuery};
use bus_schema::v1::Want;

pub fn question_for_shards(want: &Want) -> Option<ShardQuery> {
    // These two are judged by the role's settings, of which a shard may have an old copy.
    let (Some(role), None, false) = (&want.role, want.time_limit_secs, want.urgent) else {
        return None;
    };
    Some(ShardQuery::CouldFit(Box::new(Shape::of(want, role, false, &RoleTable::default()))))
}

pub fn vouches(answer: &ShardAnswer) -> bool {
    *answer == ShardAnswer::CouldFit(true)
}
