//! The `tender` command.

mod client;
mod cluster;

use std::process::ExitCode;

use clap::Parser;

/// A GPU-aware cluster resource manager.
#[derive(Parser)]
#[command(name = "tender", version)]
enum Command {
    #[command(flatten)]
    Client(client::Command),
    #[command(flatten)]
    Cluster(cluster::Command),
}

// No thread may exist before a command starts its own, because the launcher forks.
fn main() -> ExitCode {
    match Command::parse() {
        Command::Client(command) => client::run(command),
        Command::Cluster(command) => cluster::run(command),
    }
}
