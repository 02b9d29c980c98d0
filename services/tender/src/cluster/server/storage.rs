//! A server's care of JetStream: the streams, their replicas and the shard count.

use std::time::{Duration, Instant, SystemTime};

use actix::Arbiter;
use anyhow::{Context, Result};
use async_nats::jetstream;
use bus_schema::v1::JobId;
use serde::{Deserialize, Serialize};
use tender_client::Connection;
use tender_runtime::{Bus, Clock, Replicas, RuntimeError, Store, streams};
use tokio::sync::oneshot;
use tracing::{debug, info, warn};

use crate::cluster::{connect, first_users};

pub const STREAMS: [&str; 4] = [
    Store::STREAM,
    tender_batch::JOB_STREAM,
    tender_batch::ARCHIVE_STREAM,
    tender_accounting::STREAM,
];
/// An empty stream, which is there until a restore is complete.
pub const RESTORING: &str = "tender_restoring";
const DEFAULT_SHARDS: u16 = 2;
const SHARED_KEY: &str = "cluster";
const EMPTY: &str = "this server has served the cluster before, and JetStream has none of its data. \
    Give NATS its data back, or run `tender restore`. If there is no backup, start the server once with --start-empty, and then set \
    roles, drains and users again";
const CHECK_PERIOD: Duration = Duration::from_secs(2);
const COMPLAINT_PERIOD: Duration = Duration::from_secs(300);
/// Far longer than the two minutes in which nats-server writes its index to the disk.
const MARKER_LIFETIME: Duration = Duration::from_secs(3600);
/// A NATS cluster takes connections before it has elected its leaders.
const OPEN_PATIENCE: Duration = Duration::from_secs(60);
const RETRY_DELAY: Duration = Duration::from_millis(250);

/// What all servers of a cluster must agree on.
#[derive(Serialize, Deserialize)]
struct Shared {
    shards: u16,
}

#[derive(Clone, Copy)]
pub struct Settings {
    pub shards: Option<u16>,
    pub replicas: Replicas,
    pub if_empty: IfEmpty,
}

/// What a server makes of a JetStream that has no store.
#[derive(Clone, Copy, PartialEq)]
pub enum IfEmpty {
    NewCluster,
    /// The data is lost, and the cluster goes on without it.
    BeginAgain,
    Refuse,
}

pub struct Storage {
    jetstream: jetstream::Context,
    store: Store,
    connection: Connection,
    replicas: Replicas,
}

/// Makes whichever of the streams is missing.
pub async fn open_streams(
    jetstream: &jetstream::Context,
    replicas: Replicas,
    if_empty: IfEmpty,
) -> Result<Store, RuntimeError> {
    if streams::find(jetstream, RESTORING).await?.is_some() {
        let cause = "`tender restore` has not finished: wait for it, or run it again";
        return Err(RuntimeError::failed("open the store", cause));
    }
    let has_store = streams::find(jetstream, Store::STREAM).await?.is_some();
    if !has_store && if_empty == IfEmpty::Refuse {
        return Err(RuntimeError::failed("open the store", EMPTY));
    }
    let is_new = !has_store && if_empty == IfEmpty::NewCluster;
    // No earlier log can have given out an id each millisecond.
    let first_id = JobId(if is_new { 1 } else { Clock::start().now().0 });
    make_streams(jetstream, replicas, first_id).await
}

/// The job log goes first, so that a store without one means a loss.
pub async fn make_streams(
    jetstream: &jetstream::Context,
    replicas: Replicas,
    first_id: JobId,
) -> Result<Store, RuntimeError> {
    tender_batch::make_log(jetstream, replicas, first_id).await?;
    tender_batch::make_archive(jetstream, replicas).await?;
    tender_accounting::make_stream(jetstream, replicas).await?;
    Store::open_with(jetstream, replicas).await
}

impl Storage {
    /// Also returns the cluster's shard count, which `shards` replaces.
    pub async fn open(
        bus: &Bus,
        connection: &Connection,
        Settings { shards, replicas, if_empty }: Settings,
    ) -> Result<(Self, u16)> {
        let jetstream = bus.jetstream();
        let store = open_streams(&jetstream, replicas, if_empty).await?;
        first_users::begin(&store, bus.client(), connection).await?;
        let storage = Self { jetstream, store, connection: connection.clone(), replicas };
        let stored = storage.shards_or(shards.unwrap_or(DEFAULT_SHARDS)).await?;
        if let Some(shards) = shards.filter(|&shards| shards != stored) {
            storage.store.put(SHARED_KEY, &Shared { shards }).await?;
        }
        Ok((storage, shards.unwrap_or(stored)))
    }

    /// Keeps the streams in being, replicated and tidy, and returns the shard count once it is another.
    pub async fn tend_until_changed(&self, shards: u16) -> u16 {
        tokio::select! {
            shards = self.tend_streams_until_changed(shards) => shards,
            never = self.keep_tidy() => match never {},
        }
    }

    async fn keep_tidy(&self) -> std::convert::Infallible {
        loop {
            let began = SystemTime::now();
            tokio::time::sleep(MARKER_LIFETIME).await;
            if let Err(error) = self.store.purge_markers(began).await {
                warn!("{error:#}; it will be tried again");
            }
        }
    }

    async fn tend_streams_until_changed(&self, shards: u16) -> u16 {
        let mut complained: Option<Instant> = None;
        loop {
            for name in STREAMS {
                if let Err(error) = self.tend(name).await
                    && complained.is_none_or(|at| at.elapsed() > COMPLAINT_PERIOD)
                {
                    warn!("{error:#}; it will be tried again");
                    complained = Some(Instant::now());
                }
            }
            tokio::time::sleep(CHECK_PERIOD).await;
            if let Err(error) = self.store.retry_after_failure().await {
                debug!(%error, "the store still takes no writes");
            }
            match self.shards_or(shards).await {
                Ok(stored) if stored != shards => return stored,
                Ok(_) => {}
                Err(error) => debug!(%error, "the shard count will be checked later"),
            }
        }
    }

    async fn tend(&self, name: &str) -> Result<()> {
        match streams::find(&self.jetstream, name).await? {
            Some(stream) => {
                let raised = streams::raise(&self.jetstream, &stream, self.replicas).await?;
                raised.inspect(|replicas| info!(stream = name, replicas, "raised its replicas"));
            }
            None => {
                open_streams(&self.jetstream, self.replicas, IfEmpty::BeginAgain).await?;
                warn!(stream = name, "JetStream has lost its data, and the stream is made anew");
                first_users::begin(&self.store, &self.jetstream.client(), &self.connection).await?;
            }
        }
        Ok(())
    }

    /// The stored shard count, after storing this one if there is none.
    async fn shards_or(&self, shards: u16) -> Result<u16, RuntimeError> {
        if let Some(Shared { shards }) = self.store.get(SHARED_KEY).await? {
            return Ok(shards);
        }
        self.store.create(SHARED_KEY, &Shared { shards }).await?;
        Ok(self.store.get(SHARED_KEY).await?.map_or(shards, |stored: Shared| stored.shards))
    }
}

/// A thread that ends when this is dropped.
pub struct Aside(Arbiter);

impl Drop for Aside {
    fn drop(&mut self) {
        self.0.stop();
    }
}

/// The store, on a thread and a connection of its own. A holder's writes go one at a time, so each
/// would otherwise wait for a whole round of that holder's other messages.
pub async fn open_aside(connection: Connection) -> Result<(Store, Aside)> {
    let (aside, (done, opened)) = (Aside(Arbiter::new()), oneshot::channel());
    aside.0.spawn_fn(move || {
        actix::spawn(async move {
            let open = async {
                let bus = connect::bus(&connection, "store").await?;
                patiently(&bus, async || Ok(Store::open(&bus.jetstream()).await?)).await
            };
            if done.send(open.await).is_err() {
                debug!("the store was opened for a duty that has withdrawn");
            }
        });
    });
    Ok((opened.await.context("the store's thread has ended")??, aside))
}

/// Repeats `open` for as long as JetStream may just be starting.
pub async fn patiently<T>(bus: &Bus, open: impl AsyncFn() -> Result<T>) -> Result<T> {
    let (deadline, mut warned) = (Instant::now() + OPEN_PATIENCE, false);
    loop {
        let (opened, nats) = (open().await, bus.client().server_info());
        match opened {
            Err(error) if !nats.jetstream && nats.cluster.is_none() => {
                return Err(error).context("nats-server seems to run without --jetstream");
            }
            Err(error)
                if matches!(error.downcast_ref(), Some(RuntimeError::Failed { .. }))
                    && Instant::now() < deadline =>
            {
                if !std::mem::replace(&mut warned, true) {
                    warn!("{error}; trying for {} s", OPEN_PATIENCE.as_secs());
                }
                tokio::time::sleep(RETRY_DELAY).await;
            }
            other => return other,
        }
    }
}
