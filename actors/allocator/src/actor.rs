//! Connects an [`Allocator`] to the bus.

use actix::{Actor, Context, Handler};
use bus_schema::internal::{
    ALL_SHARDS, Epoch, RoleTable, ShardId, ShardRun, ToShard, shard_subjects,
};
use tender_runtime::{
    Bus, Clock, Inbound, Query, RuntimeError, ServerContext, Service, StepDown, Tick,
};

use crate::{Allocator, Input, TICK};

struct AllocatorActor {
    core: Allocator,
    bus: Bus,
    clock: Clock,
    step_down: StepDown,
}

/// Runs a shard's allocator for as long as the service lives.
pub async fn start(
    server: ServerContext,
    shard: ShardId,
    epoch: Epoch,
) -> Result<Service, RuntimeError> {
    let ServerContext { bus, store, clock, shards, .. } = server;
    let roles: RoleTable = store.get(RoleTable::KEY).await?.unwrap_or_default();
    let run = ShardRun { shard, epoch, started: clock.now() };
    let core = Allocator::new(run, shards, roles, run.started.0);

    let mut service = Service::new();
    let actor =
        AllocatorActor { core, bus: bus.clone(), clock, step_down: service.step_down() }.start();
    service.pump::<ToShard>(&bus, shard_subjects(shard), actor.clone().recipient()).await?;
    service.pump::<ToShard>(&bus, ALL_SHARDS, actor.clone().recipient()).await?;
    service.pump_queries(&bus, shard, actor.clone().recipient()).await?;
    service.tick(TICK.into(), actor.recipient());
    Ok(service)
}

impl AllocatorActor {
    fn step(&mut self, input: Input) {
        self.core.handle(self.clock.now(), input).into_iter().for_each(|post| self.bus.post(post));
        if let Some(epoch) = self.core.superseded_by() {
            self.step_down.outranked_by(epoch);
        }
    }
}

impl Actor for AllocatorActor {
    type Context = Context<Self>;
}

impl Handler<Inbound<ToShard>> for AllocatorActor {
    type Result = ();

    fn handle(&mut self, inbound: Inbound<ToShard>, _: &mut Context<Self>) {
        self.step(Input::Message(inbound.message));
    }
}

impl Handler<Tick> for AllocatorActor {
    type Result = ();

    fn handle(&mut self, _: Tick, _: &mut Context<Self>) {
        self.step(Input::Tick { connected: self.bus.is_connected() });
    }
}

impl Handler<Query> for AllocatorActor {
    type Result = ();

    fn handle(&mut self, Query { query, reply }: Query, _: &mut Context<Self>) {
        self.bus.answer(reply, &self.core.answer(query));
    }
}
