//! One holder at a time for each shard, for the proxies and for batch.
//!
//! A holder beats on core NATS, and acts until it hears a higher epoch. A rival that hears nothing for
//! three seconds claims the key of the next epoch, which only one can create. The store is needed only
//! for that, so a JetStream election costs nobody a lease.

mod holder;
mod pulse;
mod rival;

use std::sync::Arc;
use std::time::Duration;

use async_nats::Subscriber;
use bus_schema::codec::Encoding;
use bus_schema::internal::Epoch;
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, watch};
use tokio::time::{Interval, MissedTickBehavior, timeout};
use tracing::{debug, error, warn};

use crate::store::{Keeps, Listing};
use crate::{Bus, RuntimeError, Service, Store};

const RETRY_DELAY: Duration = Duration::from_secs(1);
const RELEASE_PATIENCE: Duration = Duration::from_secs(2);

/// Names one life of a server.
pub type ServerId = u64;

/// A holder's word on its lease: stored when it claims and releases, and published as its beat.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct LeaseClaim {
    epoch: Epoch,
    /// Random. It settles a tie between epochs, which only a lost store can cause.
    holder: u64,
    released: bool,
    /// The server that it was released for, which the others give a head start.
    #[serde(default)]
    heir: Option<ServerId>,
}

impl LeaseClaim {
    fn outranks(&self, other: &LeaseClaim) -> bool {
        (self.epoch, self.holder, self.released) > (other.epoch, other.holder, other.released)
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum LeaseState {
    /// Nobody is known to hold it.
    Vacant,
    /// Another server is heard to hold it.
    Standby,
    /// Its service runs here.
    Serving(Epoch),
    /// It could not be claimed or its service could not start, and will be tried again.
    Failing(RuntimeError),
}

/// What a service works with while it holds a lease. Neither has any effect after a successor's claim.
pub struct Tenure {
    pub epoch: Epoch,
    /// It holds messages back while the lease is in doubt, and drops them if it was lost.
    pub bus: Bus,
    pub store: Store,
}

pub struct Lease {
    name: String,
    server: ServerId,
    bus: Bus,
    store: Store,
    keeps: Keeps,
    early_prefix: Option<&'static str>,
    early: Option<Listing>,
    heirs: Option<mpsc::Receiver<ServerId>>,
    state: watch::Sender<LeaseState>,
    /// The highest that was heard or read.
    latest: LeaseClaim,
    held: bool,
}

impl Lease {
    pub fn new(bus: &Bus, store: &Store, name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            server: fastrand::u64(..),
            bus: bus.clone(),
            store: store.clone(),
            keeps: Arc::new(|_| false),
            early_prefix: None,
            early: None,
            heirs: None,
            state: watch::Sender::new(LeaseState::Vacant),
            latest: LeaseClaim { released: true, ..LeaseClaim::default() },
            held: false,
        }
    }

    /// Stands as this server, and hands the lease over to each that `heirs` names while it is held.
    #[must_use]
    pub fn shared(self, server: ServerId, heirs: mpsc::Receiver<ServerId>) -> Self {
        Self { server, heirs: Some(heirs), ..self }
    }

    /// Says which keys only the holder writes. It writes them again if JetStream loses its data.
    #[must_use]
    pub fn keeping(self, keys: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        Self { keeps: Arc::new(keys), ..self }
    }

    /// Reads the kept records beneath this prefix while the holder is silent, so that its successor's
    /// first listing of them is quick. That must want no others.
    #[must_use]
    pub fn reading_early(self, prefix: Option<&'static str>) -> Self {
        Self { early_prefix: prefix, ..self }
    }

    pub fn state(&self) -> watch::Receiver<LeaseState> {
        self.state.subscribe()
    }

    /// Runs the service that `start` makes whenever this process holds the lease. When `shutdown`
    /// completes it releases the lease, so that a successor need not wait.
    pub async fn run(
        mut self,
        start: impl AsyncFn(Tenure) -> Result<Service, RuntimeError>,
        shutdown: impl Future<Output = ()>,
    ) {
        let contend = async {
            loop {
                if let Err(error) = self.take_turn(&start).await {
                    error!(lease = self.name, "{error}");
                    self.state.send_replace(LeaseState::Failing(error));
                    self.release(None).await;
                    tokio::time::sleep(RETRY_DELAY).await;
                }
            }
        };
        tokio::select! { () = contend => {}, () = shutdown => {} }
        self.release(None).await;
    }

    async fn take_turn(
        &mut self,
        start: &impl AsyncFn(Tenure) -> Result<Service, RuntimeError>,
    ) -> Result<(), RuntimeError> {
        let mut beats = self.bus.subscribe(self.subject()).await?;
        let claimed = self.acquire(&mut beats).await?;
        self.hold(&mut beats, claimed, start).await
    }

    async fn release(&mut self, heir: Option<ServerId>) {
        if !std::mem::take(&mut self.held) {
            return;
        }
        self.latest.released = true;
        self.latest.heir = heir;
        let key = self.key(self.latest.epoch);
        let cause = match timeout(RELEASE_PATIENCE, self.store.put(&key, &self.latest)).await {
            Ok(stored) => stored.err().map(|error| error.to_string()),
            Err(elapsed) => Some(elapsed.to_string()),
        };
        if let Some(cause) = cause {
            warn!(lease = self.name, cause, "not released, so the next holder may wait 3 s");
        }
        self.bus.publish(self.subject(), &self.latest);
    }

    fn subject(&self) -> String {
        format!("tender.internal.lease.{}", self.name)
    }

    fn key(&self, epoch: Epoch) -> String {
        format!("lease.{}.{}", self.name, epoch.0)
    }
}

fn ticker(period: Duration) -> Interval {
    let mut ticks = tokio::time::interval(period);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}

async fn next_claim(beats: &mut Subscriber) -> Option<LeaseClaim> {
    loop {
        match Encoding::Json.decode(&beats.next().await?.payload) {
            Ok(claim) => return Some(claim),
            Err(error) => debug!(%error, "ignored a beat that cannot be read"),
        }
    }
}
