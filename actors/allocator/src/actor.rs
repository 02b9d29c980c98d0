//! Connects an [`Allocator`] to the bus.

mod roster;

use actix::{Actor, ActorFutureExt, AsyncContext, Context, Handler, WrapFuture};
use bus_schema::AgentName;
use bus_schema::internal::{
    ALL_SHARDS, Epoch, RoleTable, ShardAnswer, ShardId, ShardQuery, ShardRun, ToShard,
    shard_subjects,
};
use tender_runtime::{
    Bus, Clock, InboundBatch, Query, QueryReply, RuntimeError, ServerContext, Service, StepDown,
    Store, Tick, trace,
};

use crate::{Allocator, Input, TICK, spans};

/// Their askers have long given up on the oldest.
const MAX_UNANSWERED: usize = 1024;

struct AllocatorActor {
    core: Allocator,
    bus: Bus,
    store: Store,
    /// Answers that wait until their agent's record is stored.
    unanswered: Vec<(AgentName, QueryReply, ShardAnswer)>,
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
    let roster = roster::load(&store, shard, shards).await?;
    // Only now, since agents have their time to report from here.
    let run = ShardRun { shard, epoch, started: clock.now() };
    let mut core = Allocator::new(run, shards, roles, run.started.0);
    core.expect_agents(roster);

    let mut service = Service::new();
    let actor = AllocatorActor {
        core,
        bus: bus.clone(),
        store,
        unanswered: Vec::new(),
        saving: false,
        clock,
        step_down: service.step_down(),
    }
    .start();
    service.pump_batches::<ToShard>(&bus, shard_subjects(shard), actor.clone().recipient()).await?;
    service.pump_batches::<ToShard>(&bus, ALL_SHARDS, actor.clone().recipient()).await?;
    service.pump_queries(&bus, shard, actor.clone().recipient()).await?;
    service.tick(TICK.into(), actor.recipient());
    Ok(service)
}

impl AllocatorActor {
    fn take_in(&mut self, inputs: impl IntoIterator<Item = Input>, ctx: &mut Context<Self>) {
        let traced_since = trace::now();
        for mut post in self.core.handle_all(self.clock.now(), inputs) {
            if let Some(since) = traced_since {
                spans::trace_launches(&mut post, since);
            }
            self.bus.post(post);
        }
        if let Some(epoch) = self.core.superseded_by() {
            self.step_down.outranked_by(epoch);
        }
        let (core, bus) = (&self.core, &self.bus);
        for (_, reply, answer) in self.unanswered.extract_if(.., |(name, ..)| core.is_stored(name))
        {
            bus.answer(reply, &answer);
        }
        if !self.saving {
            self.save_roster(ctx);
        }
    }

    fn save_roster(&mut self, ctx: &mut Context<Self>) {
        let changes = self.core.take_roster_changes();
        if changes.is_empty() {
            return;
        }
        self.saving = true;
        let writing = roster::store(self.store.clone(), changes);
        ctx.spawn(writing.into_actor(self).map(|names, actor, ctx| {
            actor.saving = false;
            actor.take_in([Input::Stored(names)], ctx);
        }));
    }
}

impl Actor for AllocatorActor {
    type Context = Context<Self>;
}

impl Handler<InboundBatch<ToShard>> for AllocatorActor {
    type Result = ();

    fn handle(&mut self, InboundBatch(heap): InboundBatch<ToShard>, ctx: &mut Context<Self>) {
        self.take_in(heap.into_iter().map(|it| Input::Message(it.message)), ctx);
    }
}

impl Handler<Tick> for AllocatorActor {
    type Result = ();

    fn handle(&mut self, _: Tick, ctx: &mut Context<Self>) {
        self.take_in([Input::Tick { connected: self.bus.is_connected() }], ctx);
    }
}

impl Handler<Query> for AllocatorActor {
    type Result = ();

    fn handle(&mut self, Query { query, reply }: Query, ctx: &mut Context<Self>) {
        let ShardQuery::Maintain(name, _) = &query else {
            return self.bus.answer(reply, &self.core.answer(query));
        };
        if self.unanswered.len() >= MAX_UNANSWERED {
            self.unanswered.remove(0);
        }
        self.unanswered.push((name.clone(), reply, self.core.answer(query)));
        self.take_in([Input::Tick { connected: self.bus.is_connected() }], ctx);
    }
}
