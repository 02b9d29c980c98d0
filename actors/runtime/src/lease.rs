//! One holder at a time for each shard, for the proxies and for batch.
//!
//! A holder beats on core NATS, and acts until it hears a higher epoch. A rival that hears nothing for
//! three seconds claims the key of the next epoch, which only one can create. The store is needed only
//! for that, so a JetStream election costs nobody a lease.

use std::time::Duration;

use async_nats::Subscriber;
use bus_schema::codec::Encoding;
use bus_schema::internal::Epoch;
use futures_util::StreamExt;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{Interval, MissedTickBehavior, timeout};
use tracing::{debug, error, info, warn};

use crate::service::Departure;
use crate::{Bus, RuntimeError, Service, Store};

const BEAT_PERIOD: Duration = Duration::from_millis(500);
/// Silence is counted in our own ticks, so that our being paused or cut off adds nothing to it.
const SILENT_BEATS: u32 = 6;
const RETRY_DELAY: Duration = Duration::from_secs(1);
const RELEASE_PATIENCE: Duration = Duration::from_secs(2);
/// Older keys are removed. A rival reads the newest just before it claims, so it never reuses one.
const EPOCHS_KEPT: u64 = 4;

/// A holder's word on its lease: stored when it claims and releases, and published as its beat.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Claim {
    epoch: Epoch,
    /// Random. It settles a tie between epochs, which only a lost store can cause.
    holder: u64,
    released: bool,
}

impl Claim {
    fn outranks(&self, other: &Claim) -> bool {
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

pub struct Lease {
    name: String,
    bus: Bus,
    store: Store,
    state: watch::Sender<LeaseState>,
    /// The highest that was heard or read.
    latest: Claim,
    held: bool,
}

impl Lease {
    pub fn new(bus: &Bus, store: &Store, name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            bus: bus.clone(),
            store: store.clone(),
            state: watch::Sender::new(LeaseState::Vacant),
            latest: Claim { released: true, ..Claim::default() },
            held: false,
        }
    }

    pub fn state(&self) -> watch::Receiver<LeaseState> {
        self.state.subscribe()
    }

    /// Runs the service that `start` makes whenever this process holds the lease. When `shutdown`
    /// completes it releases the lease, so that a successor need not wait.
    pub async fn run(
        mut self,
        start: impl AsyncFn(Epoch) -> Result<Service, RuntimeError>,
        shutdown: impl Future<Output = ()>,
    ) {
        let contend = async {
            loop {
                if let Err(error) = self.take_turn(&start).await {
                    error!(lease = self.name, "{error}");
                    self.state.send_replace(LeaseState::Failing(error));
                    self.release().await;
                    tokio::time::sleep(RETRY_DELAY).await;
                }
            }
        };
        tokio::select! { () = contend => {}, () = shutdown => {} }
        self.release().await;
    }

    async fn take_turn(
        &mut self,
        start: &impl AsyncFn(Epoch) -> Result<Service, RuntimeError>,
    ) -> Result<(), RuntimeError> {
        let mut beats = self.bus.subscribe(self.subject()).await?;
        self.acquire(&mut beats).await?;
        let ours = self.latest;
        info!(lease = self.name, epoch = ours.epoch.0, "took the lease");
        let serve = async {
            let mut service = start(ours.epoch).await?;
            self.state.send_replace(LeaseState::Serving(ours.epoch));
            self.prune(ours.epoch).await;
            Ok::<_, RuntimeError>(service.departure().await)
        };
        let successor = tokio::select! {
            rival = self.beat_until_outranked(&mut beats) => rival,
            departure = serve => match departure? {
                Some(Departure::Outranked(epoch)) => {
                    // Whoever holds that epoch gets the usual time to be heard.
                    Claim { epoch: epoch.max(ours.epoch), ..ours }
                }
                Some(Departure::Failed(cause)) => {
                    return Err(RuntimeError::failed(format!("go on as {}", self.name), cause));
                }
                None => ours,
            },
        };
        warn!(lease = self.name, epoch = successor.epoch.0, "gave way to a later holder");
        (self.latest, self.held) = (successor, false);
        self.state.send_replace(LeaseState::Vacant);
        Ok(())
    }

    async fn acquire(&mut self, beats: &mut Subscriber) -> Result<(), RuntimeError> {
        self.read_store().await?;
        loop {
            self.wait_for_vacancy(beats).await;
            if self.read_store().await? && !self.latest.released {
                continue;
            }
            let epoch = Epoch(self.latest.epoch.0.saturating_add(1));
            let claim = Claim { epoch, holder: fastrand::u64(1..), released: false };
            self.held = self.store.create(&self.key(epoch), &claim).await?;
            self.latest = if self.held { claim } else { Claim { holder: 0, ..claim } };
            if self.held {
                return Ok(());
            }
        }
    }

    /// Tells whether the store knew of a later claim than we did.
    async fn read_store(&mut self) -> Result<bool, RuntimeError> {
        let known = self.latest;
        for claim in self.store.list::<Claim>(&format!("lease.{}", self.name)).await?.values() {
            if claim.outranks(&self.latest) {
                self.latest = *claim;
            }
        }
        Ok(self.latest != known)
    }

    async fn wait_for_vacancy(&mut self, beats: &mut Subscriber) {
        let (mut ticks, mut silent) = (ticker(), 0);
        while !self.latest.released && silent <= SILENT_BEATS {
            tokio::select! {
                biased;
                Some(claim) = next_claim(beats) => {
                    if !self.latest.outranks(&claim) {
                        (self.latest, silent) = (claim, 0);
                        self.state.send_replace(LeaseState::Standby);
                    }
                }
                _ = ticks.tick() => silent = if self.bus.is_connected() { silent + 1 } else { 0 },
            }
        }
    }

    async fn beat_until_outranked(&self, beats: &mut Subscriber) -> Claim {
        let mut ticks = ticker();
        loop {
            tokio::select! {
                Some(claim) = next_claim(beats) => {
                    if claim.outranks(&self.latest) {
                        return claim;
                    }
                }
                _ = ticks.tick() => {
                    // Beats that queued up while we were cut off would tell of a life long past.
                    if self.bus.is_connected() {
                        self.bus.publish(self.subject(), &self.latest);
                    }
                }
            }
        }
    }

    async fn prune(&self, current: Epoch) {
        let prune = async {
            for claim in self.store.list::<Claim>(&format!("lease.{}", self.name)).await?.values() {
                if claim.epoch.0.saturating_add(EPOCHS_KEPT) <= current.0 {
                    self.store.delete(&self.key(claim.epoch)).await?;
                }
            }
            Ok::<_, RuntimeError>(())
        };
        if let Err(error) = prune.await {
            warn!(lease = self.name, %error, "old claims are left for the next holder to remove");
        }
    }

    async fn release(&mut self) {
        if !std::mem::take(&mut self.held) {
            return;
        }
        self.latest.released = true;
        let key = self.key(self.latest.epoch);
        let cause = match timeout(RELEASE_PATIENCE, self.store.put(&key, &self.latest)).await {
            Ok(stored) => stored.err().map(|error| error.to_string()),
            Err(elapsed) => Some(elapsed.to_string()),
        };
        if let Some(cause) = cause {
            warn!(lease = self.name, cause, "not released, so the next holder will wait 3 s");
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

fn ticker() -> Interval {
    let mut ticks = tokio::time::interval(BEAT_PERIOD);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}

async fn next_claim(beats: &mut Subscriber) -> Option<Claim> {
    loop {
        match Encoding::Json.decode(&beats.next().await?.payload) {
            Ok(claim) => return Some(claim),
            Err(error) => debug!(%error, "ignored a beat that cannot be read"),
        }
    }
}
