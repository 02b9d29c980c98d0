//! `tender drain`, `undrain` and `forget`.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bus_schema::AgentName;
use bus_schema::v1::AgentState;

use super::connect;
use super::terminal::print;

const POLL_PERIOD: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Drain {
    agent: AgentName,
    /// Shown by `tender agents` and `tender why`
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    /// Wait until its last task has ended
    #[arg(long)]
    wait: bool,
}

fn tasks(count: u64) -> String {
    format!("{count} task{}", if count == 1 { "" } else { "s" })
}

pub async fn drain(Drain { agent, reason, wait }: Drain) -> Result<()> {
    let client = connect().await?;
    let left = client.drain(&agent, &reason.unwrap_or_default()).await?.tasks;
    let find = async || anyhow::Ok(client.agents().await?.into_iter().find(|it| it.name == agent));
    let has = match find().await? {
        Some(row) if row.state != AgentState::Unreachable => format!("has {}", tasks(left)),
        _ => "is unreachable and may still run tasks".to_owned(),
    };
    print(format!("{agent} {has}, and gets no new ones until `tender undrain {agent}`")).await?;
    if !wait {
        return Ok(());
    }
    loop {
        let row = find().await?.with_context(|| format!("{agent} is no longer listed"))?;
        ensure!(row.state != AgentState::Active, "{agent} was undrained meanwhile");
        // An agent that its allocator has yet to hear of is listed with nothing.
        if row.used.is_empty() && !row.total.is_empty() {
            return print(format!("{agent} is empty")).await;
        }
        tokio::time::sleep(POLL_PERIOD).await;
    }
}

pub async fn undrain(agent: AgentName) -> Result<()> {
    connect().await?.undrain(&agent).await?;
    print(format!("{agent} is no longer drained")).await
}

pub async fn forget(agent: AgentName) -> Result<()> {
    let lost = match connect().await?.forget(&agent).await?.tasks {
        0 => "any task that it had is".to_owned(),
        count => format!("its {} {}", tasks(count), if count == 1 { "is" } else { "are" }),
    };
    print(format!("{agent} is forgotten; {lost} lost, and killed if it returns")).await
}
