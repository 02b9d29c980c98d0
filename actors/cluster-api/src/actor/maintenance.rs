//! `drain`, `undrain` and `forget`, which the agent's shard carries out.

use bus_schema::UserName;
use bus_schema::internal::{Maintenance, ShardAnswer, ShardId, ShardQuery};
use bus_schema::limits::MAX_DRAIN_REASON_BYTES;
use bus_schema::v1::{Code, Maintain, Maintained, Operation, Problem};

use super::{Sources, unavailable};

impl Sources {
    pub(super) async fn maintain(
        self,
        caller: UserName,
        operation: Operation,
        Maintain { agent, reason, .. }: Maintain,
    ) -> Result<Maintained, Problem> {
        if reason.len() > MAX_DRAIN_REASON_BYTES || reason.contains(char::is_control) {
            let message =
                format!("the reason must be one line of up to {MAX_DRAIN_REASON_BYTES} bytes");
            return Err(Problem::new(Code::BadRequest, message));
        }
        let action = match operation {
            Operation::Drain if reason.is_empty() => {
                Maintenance::Drain(format!("drained by {caller}"))
            }
            Operation::Drain => Maintenance::Drain(format!("drained by {caller}: {reason}")),
            Operation::Undrain => Maintenance::Undrain,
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
