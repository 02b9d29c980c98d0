//! The tasks that feed an actor.

use std::future::ready;
use std::time::Duration;

use actix::Recipient;
use bus_schema::codec::Encoding;
use bus_schema::internal::{Epoch, ShardId, sending_agent, shard_query_subject};
use futures_util::{Stream, StreamExt};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio::time::MissedTickBehavior;
use tracing::{debug, warn};

use crate::peers::{Peers, WireFormat};
use crate::turns::{MostOpen, Turns};
use crate::{Bus, Inbound, InboundBatch, Internal, Query, QueryReply, Request, RuntimeError, Tick};

/// Tokio makes a task yield after about as many anyway.
const MAX_HEAP: usize = 128;

/// Pumps and tickers. Each waits until its last message is handled, so none can flood the mailbox and
/// starve the others. Dropping the service ends them, and an actor stops once nothing holds its address.
pub struct Service {
    tasks: Vec<JoinHandle<()>>,
    step_down: StepDown,
    departures: mpsc::Receiver<Departure>,
}

/// Lets an actor end its own service. The lease is then claimed afresh and the actor started again.
#[derive(Debug, Clone)]
pub struct StepDown(mpsc::Sender<Departure>);

#[derive(Debug)]
pub(crate) enum Departure {
    Outranked(Epoch),
    Failed(String),
}

impl StepDown {
    /// An agent has seen this higher epoch, which the store may have lost. The next claim is above it.
    pub fn outranked_by(&self, epoch: Epoch) {
        self.send(Departure::Outranked(epoch));
    }

    /// The actor cannot go on with the state that it has.
    pub fn because(&self, cause: impl ToString) {
        self.send(Departure::Failed(cause.to_string()));
    }

    fn send(&self, departure: Departure) {
        if let Err(error) = self.0.try_send(departure) {
            debug!(%error, "the service is already ending");
        }
    }
}

impl Default for Service {
    fn default() -> Self {
        Self::new()
    }
}

impl Service {
    pub fn new() -> Self {
        let (step_down, departures) = mpsc::channel(1);
        Self { tasks: Vec::new(), step_down: StepDown(step_down), departures }
    }

    pub fn step_down(&self) -> StepDown {
        self.step_down.clone()
    }

    /// Runs a task on this thread for as long as the service lives.
    pub fn spawn(&mut self, task: impl Future<Output = ()> + 'static) {
        self.tasks.push(actix::spawn(task));
    }

    /// Delivers the internal messages on a subject.
    pub async fn pump<T: Internal>(
        &mut self,
        bus: &Bus,
        subject: impl Into<String>,
        to: Recipient<Inbound<T>>,
    ) -> Result<(), RuntimeError> {
        let peers = bus.peers.clone();
        self.forward(bus, subject.into(), to, move |raw| read_internal(&peers, raw)).await
    }

    /// As [`Self::pump`], for an actor that saves work by taking together all that has queued up.
    /// Nothing waits for a heap to fill.
    pub async fn pump_batches<T: Internal>(
        &mut self,
        bus: &Bus,
        subject: impl Into<String>,
        to: Recipient<InboundBatch<T>>,
    ) -> Result<(), RuntimeError> {
        let (subject, peers) = (subject.into(), bus.peers.clone());
        let heaps = bus.subscribe(subject.clone()).await?.ready_chunks(MAX_HEAP).map(move |raws| {
            let read = |raw| readable(raw, |raw| read_internal(&peers, raw));
            InboundBatch(raws.into_iter().filter_map(read).collect())
        });
        self.deliver(heaps, subject, to);
        Ok(())
    }

    /// Delivers the messages on a public subject, undecoded.
    pub async fn pump_requests(
        &mut self,
        bus: &Bus,
        subject: impl Into<String>,
        to: Recipient<Request>,
    ) -> Result<(), RuntimeError> {
        self.forward(bus, subject.into(), to, |raw| Ok(raw.into())).await
    }

    /// As [`Self::pump_requests`], for those of users, who take turns.
    pub async fn pump_in_turns(
        &mut self,
        bus: &Bus,
        subject: impl Into<String>,
        most_open: MostOpen,
        to: Recipient<Request>,
    ) -> Result<(), RuntimeError> {
        let (requests, step_down) = (bus.subscribe(subject.into()).await?, self.step_down());
        let turns = Turns::new(bus.clone(), most_open);
        self.spawn(async move { step_down.because(turns.serve(requests, to).await) });
        Ok(())
    }

    /// Delivers the questions that [`Bus::query`] puts to a shard.
    pub async fn pump_queries(
        &mut self,
        bus: &Bus,
        shard: ShardId,
        to: Recipient<Query>,
    ) -> Result<(), RuntimeError> {
        let read = |raw: async_nats::Message| {
            let format = WireFormat::of(&raw);
            let encoding = if format.same_schema { Encoding::Bincode } else { Encoding::Json };
            let subject = raw.reply.ok_or("it has no reply subject")?;
            Ok(Query {
                query: format.decode(&raw.payload)?,
                reply: QueryReply { subject, encoding },
            })
        };
        self.forward(bus, shard_query_subject(shard), to, read).await
    }

    /// Delivers a tick now and after each period. A stall brings one tick, not all that were missed.
    pub fn tick(&mut self, period: Duration, to: Recipient<Tick>) {
        self.spawn(async move {
            let mut ticks = tokio::time::interval(period);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            loop {
                ticks.tick().await;
                if to.send(Tick).await.is_err() {
                    break;
                }
            }
        });
    }

    async fn forward<M: actix::Message<Result = ()> + Send + 'static>(
        &mut self,
        bus: &Bus,
        subject: String,
        to: Recipient<M>,
        read: impl Fn(async_nats::Message) -> Result<M, String> + 'static,
    ) -> Result<(), RuntimeError> {
        let subscription = bus.subscribe(subject.clone()).await?;
        self.deliver(subscription.filter_map(move |raw| ready(readable(raw, &read))), subject, to);
        Ok(())
    }

    fn deliver<M: actix::Message<Result = ()> + Send + 'static>(
        &mut self,
        mut messages: impl Stream<Item = M> + Unpin + 'static,
        subject: String,
        to: Recipient<M>,
    ) {
        let step_down = self.step_down();
        self.spawn(async move {
            while let Some(message) = messages.next().await {
                if to.send(message).await.is_err() {
                    return step_down.because("its actor has stopped");
                }
            }
            step_down.because(format!("its subscription to {subject} has ended"));
        });
    }

    pub(crate) async fn departure(&mut self) -> Option<Departure> {
        self.departures.recv().await
    }
}

fn readable<M>(
    raw: async_nats::Message,
    read: impl FnOnce(async_nats::Message) -> Result<M, String>,
) -> Option<M> {
    let subject = raw.subject.clone();
    read(raw).map_err(|error| warn!(%subject, error, "ignored a message that cannot be read")).ok()
}

fn read_internal<T: Internal>(
    peers: &Peers,
    raw: async_nats::Message,
) -> Result<Inbound<T>, String> {
    let format = WireFormat::of(&raw);
    let message: T = format.decode(&raw.payload)?;
    if sending_agent(&raw.subject).is_some_and(|agent| !message.may_come_from(agent)) {
        return Err("the agent in its subject speaks for someone else".into());
    }
    if let Some(sender) = message.sender() {
        peers.heard(sender, format);
    }
    Ok(Inbound { subject: raw.subject, message })
}

impl Drop for Service {
    fn drop(&mut self) {
        self.tasks.iter().for_each(JoinHandle::abort);
    }
}
