//! The `tender-bench` command.

use anyhow::Result;
use clap::Parser;
use tender_bench::{Fleet, FleetOptions};
use tender_client::Connection;

/// Puts load on the cluster that the NATS_* variables name, or else on that of `tender dev`.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Runs emulated agents until Ctrl-C. They take any task and run nothing, so never give them
    /// a cluster that has real work.
    Agents(FleetOptions),
}

fn main() -> Result<()> {
    let Command::Agents(options) = Command::parse();
    tender_runtime::trace::init("info,async_nats=off")?;
    let mut fleet = Fleet::start(&Connection::from_env()?, &options)?;
    fleet.registered()?;
    tracing::info!(agents = options.count, "all are registered");
    Err(fleet.failure())
}
