//! `tender drain`, `undrain` and `forget`.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bus_schema::AgentName;
use bus_schema::v1::AgentState;

use super::terminal::print;
use super::{connect, moments};

const POLL_PERIOD: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Drain {
    agent: AgentName,
    /// Shown by `tender agents` and `tender why`
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
    /// Begin at this date or time, or after such as 2d; until then start only what ends before it
    #[arg(long, value_name = "TIME", value_parser = moments::future, conflicts_with = "wait")]
    at: Option<u64>,
    /// Wait until its last task has ended
    #[arg(long)]
    wait: bool,
}

fn tasks(count: u64) -> String {
    format!("{count} task{}", if count == 1 { "" } else { "s" })
}

pub async fn drain(Drain { agent, reason, at, wait }: Drain) -> Result<()> {
    let client = connect().await?;
    if let Some(at) = at.filter(|&at| at < moments::now_ms()) {
        bail!("{} has passed: to drain {agent} now, leave --at out", moments::written(at));
    }
    let left = client.drain_at(&agent, &reason.unwrap_or_default(), at).await?.tasks;
    if let Some(at) = at.map(moments::written) {
        return print(format!(
            "{agent} has {}, and starts only new ones whose time limit ends before {at}. From then \
             on it is drained, until `tender undrain {agent}`",
            tasks(left)
        ))
        .await;
    }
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
