//! The `tender-bench` command.

use anyhow::Result;
use clap::Parser;
use tender_bench::scale::{full, history, queue, throughput};
use tender_bench::{Fleet, FleetOptions, node, placement};
use tender_client::Connection;

/// As in a server.
#[global_allocator]
static HEAP: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Measures Tender. Build it, and `tender`, with --release.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Runs emulated agents until Ctrl-C, in the cluster that the NATS_* variables name, or else in
    /// that of `tender dev`. They take any task and run nothing, so never give them a cluster that
    /// has real work.
    Agents(FleetOptions),
    /// Task lifecycles per second over NATS, and where the CPU time goes, at several shard counts
    Throughput(throughput::Options),
    /// Delays, memory and a failover in a large cluster that is kept full
    Full(full::Options),
    /// What listing, showing and summing jobs costs among many, and among a tenth of them
    History(history::Options),
    /// What a submit costs in a deep queue and in a short one, and the memory of a waiting job
    Queue(queue::Options),
    /// Submits to a running cluster through the Rust client, for the comparison with other schedulers
    Node(node::Options),
    /// What a placement costs in the allocator's core, in small and large clusters
    Placement(placement::Options),
}

fn main() -> Result<()> {
    let command = Command::parse();
    tender_runtime::trace::init("info,async_nats=off")?;
    match command {
        Command::Agents(options) => agents(&options),
        Command::Throughput(options) => throughput::run(&options),
        Command::Full(options) => full::run(&options),
        Command::History(options) => history::run(&options),
        Command::Queue(options) => queue::run(&options),
        Command::Node(options) => node::run(&options),
        Command::Placement(options) => placement::run(&options),
    }
}

fn agents(options: &FleetOptions) -> Result<()> {
    let mut fleet = Fleet::start(&Connection::from_env()?, options)?;
    fleet.registered()?;
    tracing::info!(agents = options.count, "all are registered");
    Err(fleet.failure())
}
