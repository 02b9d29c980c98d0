//! Waiting for a lease to fall vacant, and claiming it.

use std::convert::Infallible;
use std::future::pending;
use std::time::{Duration, Instant};

use async_nats::Subscriber;
use bus_schema::internal::Epoch;
use bus_schema::internal::timing::LEASE_SILENCE;
use futures_util::StreamExt;
use tokio::sync::watch;
use tracing::debug;

use super::{Lease, LeaseClaim, LeaseState, next_claim, ticker};
use crate::store::{Keeps, Listing};
use crate::{RuntimeError, Store};

const PROBE_PERIOD: Duration = Duration::from_millis(250);
/// Silence is counted in messages to ourselves that came back, so that our being paused or cut off
/// adds nothing to it.
const SILENT_PROBES: u32 = (LEASE_SILENCE.as_millis() / PROBE_PERIOD.as_millis()) as u32;
/// By then a beat is missing.
const SUSPICIOUS_PROBES: u32 = 4;
const HEAD_START_PROBES: u32 = 4;

impl Lease {
    /// Returns a time from just before the claim.
    pub(super) async fn acquire(
        &mut self,
        beats: &mut Subscriber,
    ) -> Result<Instant, RuntimeError> {
        self.latest = self.newest_stored().await?;
        loop {
            self.wait_for_vacancy(beats).await?;
            // During an election the store answers late, and by then the holder may be back.
            let newest = tokio::select! {
                biased;
                Some(claim) = self.next_word(beats) => {
                    self.latest = claim;
                    continue;
                }
                stored = self.newest_stored() => stored?,
            };
            if std::mem::replace(&mut self.latest, newest) != newest && self.patience() > 0 {
                continue;
            }
            let epoch = Epoch(self.latest.epoch.0.saturating_add(1));
            let claim = LeaseClaim { epoch, holder: fastrand::u64(1..), ..LeaseClaim::default() };
            let claimed = Instant::now();
            self.held = self.store.create(&self.key(epoch), &claim).await?;
            self.latest = if self.held { claim } else { LeaseClaim { holder: 0, ..claim } };
            if self.held {
                return Ok(claimed);
            }
        }
    }

    /// The highest claim that the store or we know of.
    async fn newest_stored(&self) -> Result<LeaseClaim, RuntimeError> {
        let stored = self.store.list::<LeaseClaim>(&format!("lease.{}", self.name)).await?;
        let higher =
            |best: LeaseClaim, claim: LeaseClaim| if claim.outranks(&best) { claim } else { best };
        Ok(stored.into_values().fold(self.latest, higher))
    }

    /// How many probes must come back with no word from a holder.
    fn patience(&self) -> u32 {
        match self.latest {
            LeaseClaim { released: false, .. } => SILENT_PROBES,
            LeaseClaim { heir: Some(heir), .. } if heir != self.server => HEAD_START_PROBES,
            LeaseClaim { .. } => 0,
        }
    }

    async fn next_word(&self, beats: &mut Subscriber) -> Option<LeaseClaim> {
        loop {
            let claim = next_claim(beats).await?;
            if !self.latest.outranks(&claim) {
                return Some(claim);
            }
        }
    }

    async fn wait_for_vacancy(&mut self, beats: &mut Subscriber) -> Result<(), RuntimeError> {
        let (store, keeps, prefix) = (self.store.clone(), self.keeps.clone(), self.early_prefix);
        let ((suspicion, is_suspect), mut early) = (watch::channel(false), None);
        let waited = tokio::select! {
            waited = self.wait_out_silence(beats, &suspicion) => waited,
            never = read_early(&store, (prefix, keeps), is_suspect, &mut early) => match never {},
        };
        self.early = early;
        waited
    }

    async fn wait_out_silence(
        &mut self,
        beats: &mut Subscriber,
        suspicion: &watch::Sender<bool>,
    ) -> Result<(), RuntimeError> {
        let inbox = self.bus.client().new_inbox();
        let mut echoes = self.bus.subscribe(inbox.clone()).await?;
        let (mut ticks, mut silent, mut probed) = (ticker(PROBE_PERIOD), 0, false);
        while self.patience() > 0 && silent <= self.patience() {
            suspicion.send_replace(silent >= SUSPICIOUS_PROBES);
            tokio::select! {
                biased;
                Some(claim) = self.next_word(beats) => {
                    self.latest = claim;
                    silent = 0;
                    self.state.send_replace(LeaseState::Standby);
                }
                // Probes that were held up come back together, and count once.
                Some(_) = echoes.next() => silent += u32::from(std::mem::take(&mut probed)),
                _ = ticks.tick() => {
                    probed = self.bus.is_connected();
                    if probed {
                        self.bus.publish(inbox.clone(), &());
                    } else {
                        silent = 0;
                    }
                }
            }
        }
        Ok(())
    }
}

/// Fills `early` in each silence, and empties it when that ends.
async fn read_early(
    store: &Store,
    (prefix, keeps): (Option<&str>, Keeps),
    mut is_suspect: watch::Receiver<bool>,
    early: &mut Option<Listing>,
) -> Infallible {
    while let Some(prefix) = prefix
        && is_suspect.wait_for(|it| *it).await.is_ok()
    {
        let reading = async {
            let listing = store.begin_listing(&format!("{prefix}."), &*keeps).await?;
            store.read_rest(early.insert(listing)).await
        };
        let reading = async {
            if let Err(error) = reading.await {
                debug!(%error, "what is not read early is read once the lease is taken");
            }
            pending::<()>().await
        };
        tokio::select! { () = reading => {}, _ = is_suspect.wait_for(|it| !it) => {} }
        *early = None;
    }
    pending().await
}
