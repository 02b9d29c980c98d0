//! One lease and its actor, with a thread and a NATS connection to themselves, so that a busy one
//! delays no other.

use std::ffi::CString;
use std::time::{Duration, Instant};

use actix::Arbiter;
use anyhow::{Result, anyhow, bail, ensure};
use bus_schema::internal::{Epoch, Post, ShardId, ToProxy};
use tender_client::Connection;
use tender_runtime::{Lease, LeaseState, RuntimeError, ServerContext, ServerId, Service, Tenure};
use tokio::sync::{mpsc, oneshot, watch};
use tracing::{debug, error};

use super::storage;
use crate::cluster::connect;

const START_PATIENCE: Duration = Duration::from_secs(120);
/// A server on which a service could not start is handed no lease for this long.
const SHUNNED_FOR: Duration = Duration::from_secs(300);

#[derive(Debug, Clone, Copy)]
pub enum Duty {
    Shard(ShardId),
    Frameworks,
    Batch,
}

impl Duty {
    /// In the order in which they are handed over: moving a shard interrupts no call.
    pub fn all(shards: u16) -> impl Iterator<Item = Duty> {
        ShardId::all(shards).map(Self::Shard).chain([Self::Batch, Self::Frameworks])
    }

    fn lease(self) -> String {
        match self {
            Self::Shard(shard) => format!("shard-{shard}"),
            Self::Frameworks => "frameworks".into(),
            Self::Batch => "batch".into(),
        }
    }

    /// Whether the record under this key is written by the holder of this duty.
    fn keeps(self, key: &str, shards: u16) -> bool {
        let agent = key.strip_prefix("roster.");
        match self {
            Self::Shard(shard) => agent
                .and_then(|name| name.parse().ok())
                .is_some_and(|agent| ShardId::of(&agent, shards) == shard),
            Self::Frameworks => agent.is_none(),
            Self::Batch => false,
        }
    }

    async fn start(self, context: ServerContext, epoch: Epoch) -> Result<Service, RuntimeError> {
        match self {
            Self::Shard(shard) => {
                let frameworks = context.store.keys("framework").await?;
                let service = tender_allocator::start(context.clone(), shard, epoch).await?;
                // Otherwise it would learn of their demand only when they next repeat it.
                for framework in frameworks.iter().filter_map(|key| key.parse().ok()) {
                    context.bus.post(Post::Proxy(framework, ToProxy::Resync(shard)));
                }
                Ok(service)
            }
            Self::Frameworks => tender_cluster_api::start(context, epoch).await,
            Self::Batch => tender_batch::start(context, epoch).await,
        }
    }
}

/// Standing for one duty. Dropping it withdraws without waiting.
pub struct Candidacy {
    duty: Duty,
    /// Closed once the thread has finished with the lease.
    state: watch::Receiver<LeaseState>,
    failed_start: watch::Receiver<Option<Instant>>,
    heirs: mpsc::Sender<ServerId>,
    withdrawal: oneshot::Sender<()>,
}

/// The thread's end of a [`Candidacy`].
struct Candidate {
    duty: Duty,
    server: ServerId,
    state: watch::Sender<LeaseState>,
    failed_start: watch::Sender<Option<Instant>>,
    heirs: mpsc::Receiver<ServerId>,
    withdrawn: oneshot::Receiver<()>,
}

impl Candidacy {
    pub fn start(duty: Duty, server: ServerId, connection: Connection, shards: u16) -> Self {
        let (state, failed_start) = (watch::channel(LeaseState::Vacant), watch::channel(None));
        let (heirs, (withdrawal, withdrawn)) = (mpsc::channel(1), oneshot::channel());
        let candidate = Candidate {
            duty,
            server,
            state: state.0,
            failed_start: failed_start.0,
            heirs: heirs.1,
            withdrawn,
        };
        Arbiter::new().spawn_fn(move || {
            // So that `top -H` shows which duty is busy.
            let name = CString::new(duty.lease()).unwrap_or_default();
            if let Err(error) = nix::sys::prctl::set_name(&name) {
                debug!(lease = duty.lease(), %error, "its thread keeps the default name");
            }
            actix::spawn(async move {
                if let Err(error) = candidate.stand(&connection, shards).await {
                    error!(lease = duty.lease(), "{error:#}");
                }
                Arbiter::current().stop();
            });
        });
        Self { duty, state: state.1, failed_start: failed_start.1, heirs: heirs.0, withdrawal }
    }

    /// The lease's name and state.
    pub fn watch(&self) -> (String, watch::Receiver<LeaseState>) {
        (self.duty.lease(), self.state.clone())
    }

    pub fn is_serving(&self) -> bool {
        matches!(*self.state.borrow(), LeaseState::Serving(_))
    }

    /// Whether it can be expected to serve if it is handed the lease.
    pub fn is_fit(&self) -> bool {
        matches!(*self.state.borrow(), LeaseState::Serving(_) | LeaseState::Standby)
            && self.failed_start.borrow().is_none_or(|at| at.elapsed() > SHUNNED_FOR)
    }

    pub fn hand_to(&self, heir: ServerId) {
        if let Err(error) = self.heirs.try_send(heir) {
            debug!(lease = self.duty.lease(), %error, "a hand-over is under way already");
        }
    }

    /// Waits until this server or another holds the lease.
    pub async fn covered(&mut self) -> Result<()> {
        let held =
            |state: &LeaseState| matches!(state, LeaseState::Serving(_) | LeaseState::Standby);
        let waited = tokio::time::timeout(START_PATIENCE, self.state.wait_for(held)).await;
        if waited.is_ok_and(|reached| reached.is_ok()) {
            return Ok(());
        }
        match &*self.state.borrow() {
            LeaseState::Failing(error) => {
                Err(anyhow!("cannot start {}: {error}", self.duty.lease()))
            }
            _ => bail!("cannot start {}", self.duty.lease()),
        }
    }

    pub fn check(&self) -> Result<()> {
        ensure!(self.state.has_changed().is_ok(), "the thread of {} has ended", self.duty.lease());
        Ok(())
    }

    pub async fn withdraw(mut self) {
        drop(self.withdrawal);
        while self.state.changed().await.is_ok() {}
    }
}

impl Candidate {
    async fn stand(self, connection: &Connection, shards: u16) -> Result<()> {
        let Self { duty, server, state: report, failed_start, heirs, mut withdrawn } = self;
        let open = async {
            let bus = connect::bus(connection, &duty.lease()).await?;
            let open = async || Ok(ServerContext::open(bus.clone(), shards).await?);
            let context = storage::patiently(&bus, open).await?;
            // Only frameworks have callers that wait for their writes.
            let Duty::Frameworks = duty else { return anyhow::Ok((context, None)) };
            let (store, aside) = storage::open_aside(connection.clone()).await?;
            Ok((ServerContext { store, ..context }, Some(aside)))
        };
        let (context, _aside) =
            tokio::select! { opened = open => opened?, _ = &mut withdrawn => return Ok(()) };
        let lease = Lease::new(&context.bus, &context.store, duty.lease())
            .shared(server, heirs)
            .keeping(move |key| duty.keeps(key, shards))
            .reading_early(matches!(duty, Duty::Shard(_)).then_some("roster"));
        let mut state = lease.state();
        let relay = async {
            while state.changed().await.is_ok() {
                report.send_replace(state.borrow_and_update().clone());
            }
        };
        let start = async |tenure: Tenure| {
            let epoch = tenure.epoch;
            let started = duty.start(context.during(tenure), epoch).await;
            failed_start.send_replace(started.is_err().then(Instant::now));
            started
        };
        tokio::join!(lease.run(start, async { drop(withdrawn.await) }), relay);
        if let Err(error) = context.bus.finish().await {
            debug!(%error, "rivals will notice by the silence that the lease is free");
        }
        Ok(())
    }
}
