//! Holding a lease: beating, running its service, and noticing when it is over.

use std::time::{Duration, Instant};

use async_nats::Subscriber;
use bus_schema::internal::Epoch;
use bus_schema::internal::timing::LEASE_BEAT;
use tokio::sync::{mpsc, watch};
use tracing::{debug, info, warn};

use super::pulse::Pulse;
use super::{Lease, LeaseClaim, LeaseState, ServerId, Tenure, next_claim, ticker};
use crate::service::Departure;
use crate::{RuntimeError, Service, Store};

const AUDIT_PERIOD: Duration = Duration::from_secs(2);
/// Older keys are removed. A rival reads the newest just before it claims, so it never reuses one.
const EPOCHS_KEPT: u64 = 4;

enum End {
    Outranked(LeaseClaim),
    HandOver(ServerId),
    Failed(RuntimeError),
}

impl Lease {
    pub(super) async fn hold(
        &mut self,
        beats: &mut Subscriber,
        claimed: Instant,
        start: &impl AsyncFn(Tenure) -> Result<Service, RuntimeError>,
    ) -> Result<(), RuntimeError> {
        let epoch = self.latest.epoch;
        info!(lease = self.name, epoch = epoch.0, "took the lease");
        let pulse = Pulse::new(claimed);
        let (sure_until, gate) = watch::channel(pulse.sure_until());
        let store =
            self.store.fenced(self.name.clone(), epoch, self.keeps.clone(), self.early.take());
        let tenure = Tenure { epoch, bus: self.bus.gated(gate), store: store.clone() };
        let mut heirs = self.heirs.take();
        let end = tokio::select! {
            rival = self.beat_until_outranked(beats, pulse, &sure_until) => End::Outranked(rival),
            rival = self.audit_until_outranked(&store) => End::Outranked(rival),
            heir = self.next_heir(&mut heirs) => End::HandOver(heir),
            end = self.serve(start(tenure)) => end,
        };
        self.heirs = heirs;
        match end {
            End::Outranked(successor) => {
                sure_until.send_replace(claimed);
                warn!(lease = self.name, epoch = successor.epoch.0, "gave way to a later holder");
                self.latest = successor;
                self.held = false;
                self.state.send_replace(LeaseState::Vacant);
            }
            End::HandOver(heir) => {
                info!(lease = self.name, "handed the lease to a server that has fewer");
                self.state.send_replace(LeaseState::Vacant);
                self.release(Some(heir)).await;
            }
            End::Failed(error) => return Err(error),
        }
        Ok(())
    }

    async fn serve(&self, started: impl Future<Output = Result<Service, RuntimeError>>) -> End {
        let mut service = match started.await {
            Ok(service) => service,
            Err(error) => return End::Failed(error),
        };
        let ours = self.latest;
        self.state.send_replace(LeaseState::Serving(ours.epoch));
        if let Err(error) = self.prune().await {
            warn!(lease = self.name, %error, "old claims are left for the next holder to remove");
        }
        match service.departure().await {
            // Whoever holds that epoch gets the usual time to be heard.
            Some(Departure::Outranked(epoch)) => {
                End::Outranked(LeaseClaim { epoch: epoch.max(ours.epoch), ..ours })
            }
            Some(Departure::Failed(cause)) => {
                End::Failed(RuntimeError::failed(format!("go on as {}", self.name), cause))
            }
            None => End::Outranked(ours),
        }
    }

    async fn beat_until_outranked(
        &self,
        beats: &mut Subscriber,
        mut pulse: Pulse,
        sure_until: &watch::Sender<Instant>,
    ) -> LeaseClaim {
        let mut ticks = ticker(LEASE_BEAT);
        loop {
            tokio::select! {
                Some(claim) = next_claim(beats) => {
                    if claim.outranks(&self.latest) {
                        return claim;
                    }
                    if claim == self.latest {
                        pulse.echo(Instant::now());
                        sure_until.send_replace(pulse.sure_until());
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

    /// Finds a successor that died before we heard it, and mends a store that has lost its data.
    async fn audit_until_outranked(&self, fenced: &Store) -> LeaseClaim {
        loop {
            tokio::time::sleep(AUDIT_PERIOD).await;
            match self.audit(fenced).await {
                Ok(Some(epoch)) => return LeaseClaim { epoch, ..LeaseClaim::default() },
                Ok(None) => {}
                Err(error) => debug!(lease = self.name, %error, "the claim will be checked later"),
            }
        }
    }

    async fn audit(&self, fenced: &Store) -> Result<Option<Epoch>, RuntimeError> {
        let ours = self.latest.epoch;
        let newest = self.store.epochs(&self.name).await?.1.pop_last();
        if newest < Some(ours) {
            // The claim goes last, so that a failure before it is noticed again.
            let records = fenced.write_kept_records().await?;
            self.store.create(&self.key(ours), &self.latest).await?;
            warn!(
                lease = self.name,
                records, "JetStream had lost the claim, so it is stored again"
            );
        }
        Ok(newest.filter(|&newest| newest > ours))
    }

    async fn next_heir(&self, heirs: &mut Option<mpsc::Receiver<ServerId>>) -> ServerId {
        if let Some(heirs) = heirs {
            // These were meant for an earlier tenure.
            while heirs.try_recv().is_ok() {}
            while let Some(heir) = heirs.recv().await {
                // Without the store the heir could not claim, and nobody would serve.
                match self.store.epochs(&self.name).await {
                    Ok(_) => return heir,
                    Err(error) => debug!(lease = self.name, %error, "it is not handed over yet"),
                }
            }
        }
        std::future::pending().await
    }

    async fn prune(&self) -> Result<(), RuntimeError> {
        let claims = self.store.list::<LeaseClaim>(&format!("lease.{}", self.name)).await?;
        for LeaseClaim { epoch, .. } in claims.into_values() {
            if epoch.0.saturating_add(EPOCHS_KEPT) <= self.latest.epoch.0 {
                self.store.delete(&self.key(epoch)).await?;
            }
        }
        Ok(())
    }
}
