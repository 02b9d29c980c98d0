//! Connects an [`Allocator`] to the bus.

use std::time::Duration;

use actix::{Actor, ActorFutureExt, AsyncContext, Context, Handler, WrapFuture};
use bus_schema::internal::{
    ALL_SHARDS, Epoch, RoleTable, ShardId, ShardRun, ToShard, shard_subjects,
};
use bus_schema::v1::Empty;
use tender_runtime::{
    Bus, Clock, Inbound, Query, RuntimeError, ServerContext, Service, StepDown, Store, Tick,
};
use tracing::warn;

use crate::{Allocator, Input, RosterChange, TICK};

const ROSTER_PREFIX: &str = "roster";
const RETRY_AFTER: Duration = Duration::from_secs(1);

struct AllocatorActor {
    core: Allocator,
    bus: Bus,
    store: Store,
    /// Roster changes that the store refused, to be tried again.
    unsaved: Vec<RosterChange>,
    saving: bool,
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
    let mut core = Allocator::new(run, shards, roles, run.started.0);
    let roster = store.list::<Empty>(ROSTER_PREFIX).await?;
    core.expect_agents(roster.into_keys().filter_map(|name| name.parse().ok()));

    let mut service = Service::new();
    let actor = AllocatorActor {
        core,
        bus: bus.clone(),
        store,
        unsaved: Vec::new(),
        saving: false,
        clock,
        step_down: service.step_down(),
    }
    .start();
    service.pump::<ToShard>(&bus, shard_subjects(shard), actor.clone().recipient()).await?;
    service.pump::<ToShard>(&bus, ALL_SHARDS, actor.clone().recipient()).await?;
    service.pump_queries(&bus, shard, actor.clone().recipient()).await?;
    service.tick(TICK.into(), actor.recipient());
    Ok(service)
}

impl AllocatorActor {
    fn step(&mut self, input: Input, ctx: &mut Context<Self>) {
        self.core.handle(self.clock.now(), input).into_iter().for_each(|post| self.bus.post(post));
        if let Some(epoch) = self.core.superseded_by() {
            self.step_down.outranked_by(epoch);
        }
        if !self.saving {
            self.save_roster(ctx);
        }
    }

    fn save_roster(&mut self, ctx: &mut Context<Self>) {
        let mut changes = std::mem::take(&mut self.unsaved);
        if changes.is_empty() {
            changes = self.core.take_roster_changes();
        }
        if changes.is_empty() {
            return;
        }
        self.saving = true;
        let store = self.store.clone();
        let writing = async move {
            while let Some(change) = changes.last() {
                let written = match change {
                    RosterChange::Add(name) => {
                        store.put(&format!("{ROSTER_PREFIX}.{name}"), &Empty::new()).await
                    }
                    RosterChange::Remove(name) => {
                        store.delete(&format!("{ROSTER_PREFIX}.{name}")).await
                    }
                };
                if let Err(error) = written {
                    warn!(%error, "the roster is not stored, and will be tried again");
                    actix::clock::sleep(RETRY_AFTER).await;
                    break;
                }
                changes.pop();
            }
            changes
        };
        ctx.spawn(
            writing
                .into_actor(self)
                .map(|left, actor, _| (actor.unsaved, actor.saving) = (left, false)),
        );
    }
}

impl Actor for AllocatorActor {
    type Context = Context<Self>;
}

impl Handler<Inbound<ToShard>> for AllocatorActor {
    type Result = ();

    fn handle(&mut self, inbound: Inbound<ToShard>, ctx: &mut Context<Self>) {
        self.step(Input::Message(inbound.message), ctx);
    }
}

impl Handler<Tick> for AllocatorActor {
    type Result = ();

    fn handle(&mut self, _: Tick, ctx: &mut Context<Self>) {
        self.step(Input::Tick { connected: self.bus.is_connected() }, ctx);
    }
}

impl Handler<Query> for AllocatorActor {
    type Result = ();

    fn handle(&mut self, Query { query, reply }: Query, _: &mut Context<Self>) {
        self.bus.answer(reply, &self.core.answer(query));
    }
}
