//! `drain`, `undrain` and `forget`, which the agent's shard carries out.

use bus_schema::UserName;
use bus_schema::internal::{Maintenance, ShardAnswer, ShardId, ShardQuery, Time};
use bus_schema::limits::MAX_DRAIN_REASON_BYTES;
use bus_schema::v1::{Code, Maintain, Maintained, Operation, Problem};

use super::{Sources, unavailable};

impl Sources {
    pub(super) async fn maintain(
        self,
        caller: UserName,
        operation: Operation,
        Maintain { agent, reason, at_ms, .. }: Maintain,
    ) -> Result<Maintained, Problem> {
        if reason.len() > MAX_DRAIN_REASON_BYTES || reason.contains(char::is_control) {
            let message =
                format!("the reason must be one line of up to {MAX_DRAIN_REASON_BYTES} bytes");
            return Err(Problem::new(Code::BadRequest, message));
        }
        let why = if reason.is_empty() { reason } else { format!(": {reason}") };
        let action = match (operation, at_ms.map(Time)) {
            (Operation::Drain, None) => Maintenance::Drain(format!("drained by {caller}{why}")),
            (Operation::Drain, Some(at)) => {
                Maintenance::Plan(format!("{caller} planned a drain from {at}{why}"), at)
            }
            (Operation::Undrain, _) => Maintenance::Undrain,
            _ => Maintenance::Forget,
        };
        let shard = ShardId::of(&agent, self.server.shards);
        match self.server.bus.query(shard, &ShardQuery::Maintain(agent, action)).await {
            Ok(ShardAnswer::Maintained(outcome)) => outcome,
            Ok(_) => Err(unavailable(format!("shard {shard} answered another question"))),
            Err(error) => Err(unavailable(error)),
        }
    }
}
