//! Connecting a server or an agent to NATS.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bus_schema::AgentName;
use bus_schema::internal::{DIRECTORY, agent_subject};
use tender_client::{Client, Connection, Error, SettingsError};
use tender_runtime::{Bus, RuntimeError};
use tracing::{debug, warn};

use super::setup::Kind;

/// When machines boot together, NATS may be the last to come up.
const PATIENCE: Duration = Duration::from_secs(60);
const RETRY_DELAY: Duration = Duration::from_millis(250);

pub async fn server_bus(connection: &Connection) -> Result<Bus> {
    let bus = bus(connection, "server").await?;
    super::nats::require_version(&bus.client().server_info().version)?;
    let remedy = "a server needs the credentials of `tender user add NAME --server`, or an administrator's password file; root on the head node has those";
    check_rights(connection, DIRECTORY.into()).await.context(remedy)?;
    Ok(bus)
}

pub async fn agent_bus(connection: &Connection, name: &AgentName) -> Result<Bus> {
    let bus = bus(connection, &format!("agent {name}")).await?;
    check_rights(connection, agent_subject(name)).await.with_context(|| {
        format!("agent {name} needs the credentials of `tender user add {name} --agent`, or another --name")
    })?;
    Ok(bus)
}

/// With another's credentials a server or an agent would wait in silence for ever.
async fn check_rights(connection: &Connection, subject: String) -> Result<(), Error> {
    match Client::connect(connection).await {
        Ok(client) => client.check_subscription(subject).await,
        // A login that was set up by hand need have no name.
        Err(error) => {
            debug!(%error, "the login's permissions are not checked in advance");
            Ok(())
        }
    }
}

/// `name` is what NATS' monitoring shows for the connection.
pub async fn bus(connection: &Connection, name: &str) -> Result<Bus> {
    let (deadline, address, mut warned) = (Instant::now() + PATIENCE, connection.address(), false);
    let mut spare_tries = 0..2;
    loop {
        let options = connection.options()?.name(format!("tender {name}"));
        match Bus::connect(options, connection.servers()?).await {
            Err(error @ RuntimeError::Unreachable(_)) if Instant::now() < deadline => {
                if !std::mem::replace(&mut warned, true) {
                    warn!(address, "{error}; trying for {} s", PATIENCE.as_secs());
                }
                tokio::time::sleep(RETRY_DELAY).await;
            }
            // A reload of NATS turns away whoever is halfway in.
            Err(_) if spare_tries.next().is_some() => {}
            other => {
                return other.with_context(|| format!("check the NATS_* settings for {address}"));
            }
        }
    }
}

/// Whether the environment leaves it to us to find the cluster.
pub fn names_no_cluster() -> bool {
    !std::env::vars_os()
        .any(|(name, _)| name == "TENDER_ENV_FILE" || name.as_encoded_bytes().starts_with(b"NATS_"))
}

/// The credentials that this machine has for that agent, unless the environment names others.
pub fn as_agent(name: &str) -> Result<Connection, SettingsError> {
    let file = name.parse().map(|name| Kind::Agent.unit_folder(&name).join("env"));
    match file.ok().filter(|file| names_no_cluster() && file.exists()) {
        Some(file) => Connection::from_env_file(&file),
        None => Connection::from_env(),
    }
}
