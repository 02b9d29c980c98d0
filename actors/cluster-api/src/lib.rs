//! Answers requests about the cluster: listings, role settings, users, drains, and why something waits.
//!
//! It runs beside the frameworks' proxies, under their lease, since it reads their tasks and tells them of
//! each change of settings.

mod actor;
mod roles;

use std::sync::Arc;

use actix::Actor;
use bus_schema::internal::timing::SETTINGS_REFRESH;
use bus_schema::internal::{DIRECTORY_ASKS, Directory, Epoch, RoleTable};
use bus_schema::subject;
use bus_schema::v1::Empty;
use tender_runtime::{RuntimeError, ServerContext, Service};
use tracing::warn;

pub use roles::set_role;

use self::actor::{ClusterApi, MOST_OPEN};

/// Runs the cluster API, the accounts and every framework's proxy for as long as the service lives.
pub async fn start(server: ServerContext, epoch: Epoch) -> Result<Service, RuntimeError> {
    let roles: Arc<RoleTable> = server.store.get(RoleTable::KEY).await?.unwrap_or_default();
    let users: Arc<Directory> = server.store.get(Directory::KEY).await?.unwrap_or_default();
    if users.revision == 0 {
        warn!(
            "this cluster is open: it keeps no list of users, so anyone whom NATS lets in may use \
             and change every role; `tender user set NAME --admin true` ends that"
        );
    }
    let mut service = Service::new();
    let accounts =
        tender_accounting::start(&mut service, server.clone(), epoch, roles.half_life()).await?;
    let settings = (roles.clone(), users.clone());
    let proxies = tender_framework_proxy::start(
        &mut service,
        server.clone(),
        epoch,
        settings,
        accounts.clone(),
    )
    .await?;
    let bus = server.bus.clone();
    let api = ClusterApi::new(server, proxies, accounts, roles, users).start();
    service.pump::<Empty>(&bus, DIRECTORY_ASKS, api.clone().recipient()).await?;
    service
        .pump_in_turns(&bus, subject::CLUSTER_REQUESTS, |_| MOST_OPEN, api.clone().recipient())
        .await?;
    service.tick(SETTINGS_REFRESH.into(), api.recipient());
    Ok(service)
}
