//! The `tender` command.

mod client;
mod cluster;
#[cfg(test)]
mod damage;
mod tips;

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
    let arguments: Vec<_> = std::env::args_os().collect();
    let command = Command::try_parse_from(&arguments);
    match command.unwrap_or_else(|error| tips::improve(error, &arguments).exit()) {
        Command::Client(command) => client::run(command),
        Command::Cluster(command) => cluster::run(command),
    }
}
