//! Starts the services of a machine that has just been given its credentials.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bus_schema::UserName;
use bus_schema::v1::AgentState;
use tender_client::{Client, Connection};

use super::say;
use super::setup::DEFAULT_DIR;
use super::systemd;

const PATIENCE: Duration = Duration::from_secs(180);
const CHECK_EVERY: Duration = Duration::from_millis(500);

/// `services` are the units' names, less `tender-`. It waits until they do their work, as `connection` sees it.
pub async fn start(services: &[&str], connection: &Connection, machine: &UserName) -> Result<()> {
    if !systemd::is_running() {
        say("systemd does not run here, so start each of these as root, and keep it running:");
        for service in services {
            match *service {
                "nats" => {
                    say(format!("  tender nats-server -c {DEFAULT_DIR}/nats/{machine}/nats.conf"))
                }
                "login" => say("  tender login-service"),
                other => say(format!("  tender {other}")),
            }
        }
        return Ok(());
    }
    let units = Vec::from_iter(services.iter().map(|service| format!("tender-{service}")));
    let started =
        Command::new("systemctl").args(["enable", "--now", "--quiet"]).args(&units).status();
    let remedy = "`journalctl --unit 'tender-*'` has the services' logs";
    ensure!(started.context("cannot run systemctl")?.success(), "systemctl failed: {remedy}");
    say(format_args!("started {}", units.join(", ")));
    if services == ["login"] || services == ["nats"] {
        return Ok(());
    }
    let check = async || {
        let agents = Client::connect(connection).await?.agents().await?;
        let own = agents.iter().find(|agent| agent.name.as_str() == machine.as_str());
        let is_heard = own.is_some_and(|agent| agent.state != AgentState::Unreachable);
        ensure!(is_heard || !services.contains(&"agent"), "agent {machine} has not registered");
        Ok(())
    };
    let deadline = Instant::now() + PATIENCE;
    loop {
        match check().await {
            Err(_) if Instant::now() < deadline => tokio::time::sleep(CHECK_EVERY).await,
            outcome => return outcome.context(remedy),
        }
    }
}
