//! Connecting a server or an agent to NATS.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use tender_client::Connection;
use tender_runtime::{Bus, RuntimeError};
use tracing::warn;

/// When machines boot together, NATS may be the last to come up.
const PATIENCE: Duration = Duration::from_secs(60);
const RETRY_DELAY: Duration = Duration::from_millis(250);

/// `name` is what NATS' monitoring shows for the connection.
pub async fn bus(connection: &Connection, name: &str) -> Result<Bus> {
    let (deadline, address, mut warned) = (Instant::now() + PATIENCE, connection.address(), false);
    loop {
        let options = connection.options()?.name(format!("tender {name}"));
        match Bus::connect(options, connection.servers()?).await {
            Err(error @ RuntimeError::Unreachable(_)) if Instant::now() < deadline => {
                if !std::mem::replace(&mut warned, true) {
                    warn!(address, "{error}; trying for {} s", PATIENCE.as_secs());
                }
                tokio::time::sleep(RETRY_DELAY).await;
            }
            other => {
                return other.with_context(|| format!("check the NATS_* settings for {address}"));
            }
        }
    }
}
