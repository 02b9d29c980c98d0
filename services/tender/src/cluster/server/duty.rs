//! One lease and its actor, with a thread and a NATS connection to themselves, so that a busy one
//! delays no other.

use std::time::Duration;

use actix::Arbiter;
use anyhow::{Result, anyhow, bail, ensure};
use bus_schema::internal::{Epoch, ShardId};
use tender_client::Connection;
use tender_runtime::{Lease, LeaseState, RuntimeError, ServerContext, Service};
use tokio::sync::{oneshot, watch};
use tracing::{debug, error};

use crate::cluster::connect;

const START_PATIENCE: Duration = Duration::from_secs(120);

#[derive(Debug, Clone, Copy)]
pub enum Duty {
    Shard(ShardId),
    Frameworks,
    Batch,
}

impl Duty {
    pub fn all(shards: u16) -> impl Iterator<Item = Duty> {
        ShardId::all(shards).map(Self::Shard).chain([Self::Frameworks, Self::Batch])
    }

    fn lease(self) -> String {
        match self {
            Self::Shard(shard) => format!("shard-{shard}"),
            Self::Frameworks => "frameworks".into(),
            Self::Batch => "batch".into(),
        }
    }

    async fn start(self, context: ServerContext, epoch: Epoch) -> Result<Service, RuntimeError> {
        match self {
            Self::Shard(shard) => tender_allocator::start(context, shard, epoch).await,
            Self::Frameworks => tender_framework_proxy::start(context, epoch).await,
            Self::Batch => tender_batch::start(context, epoch).await,
        }
    }
}

/// Standing for one duty. Dropping it withdraws without waiting.
pub struct Candidacy {
    duty: Duty,
    /// Closed once the thread has finished with the lease.
    state: watch::Receiver<LeaseState>,
    withdrawal: oneshot::Sender<()>,
}

impl Candidacy {
    pub fn start(duty: Duty, connection: Connection, shards: u16) -> Self {
        let (report, state) = watch::channel(LeaseState::Vacant);
        let (withdrawal, withdrawn) = oneshot::channel();
        Arbiter::new().spawn_fn(move || {
            actix::spawn(async move {
                if let Err(error) = stand(duty, &connection, shards, &report, withdrawn).await {
                    error!(lease = duty.lease(), "{error:#}");
                }
                Arbiter::current().stop();
            });
        });
        Self { duty, state, withdrawal }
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

async fn stand(
    duty: Duty,
    connection: &Connection,
    shards: u16,
    report: &watch::Sender<LeaseState>,
    mut withdrawn: oneshot::Receiver<()>,
) -> Result<()> {
    let open = async {
        let bus = connect::bus(connection, &duty.lease()).await?;
        anyhow::Ok(ServerContext::open(bus, shards).await?)
    };
    let context =
        tokio::select! { context = open => context?, _ = &mut withdrawn => return Ok(()) };
    let lease = Lease::new(&context.bus, &context.store, duty.lease());
    let mut state = lease.state();
    let relay = async {
        while state.changed().await.is_ok() {
            report.send_replace(state.borrow_and_update().clone());
        }
    };
    let start = async |epoch| duty.start(context.clone(), epoch).await;
    tokio::join!(lease.run(start, async { drop(withdrawn.await) }), relay);
    if let Err(error) = context.bus.finish().await {
        debug!(%error, "rivals will notice by the silence that the lease is free");
    }
    Ok(())
}
