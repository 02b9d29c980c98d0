//! The `tender` command.

mod client;
mod cluster;
mod config;
#[cfg(test)]
mod damage;
mod manual;
mod tips;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

// Unit tests count their allocations with an allocator of their own.
#[cfg(not(test))]
#[global_allocator]
static HEAP: tender_host::Heap = tender_host::Heap;

/// A GPU-aware cluster resource manager.
#[derive(Parser)]
#[command(name = "tender", version)]
#[expect(clippy::large_enum_variant, reason = "there is only ever one")]
enum Command {
    #[command(flatten)]
    Client(client::Command),
    #[command(flatten)]
    Cluster(cluster::Command),
    /// Set up Slurm's commands
    #[command(subcommand)]
    Slurm(Slurm),
    /// Write the manual pages and the commented configuration files into a folder
    #[command(hide = true)]
    Manual { folder: PathBuf },
}

#[derive(clap::Subcommand)]
enum Slurm {
    /// Put sbatch, srun, squeue and the others into a folder, as links to this program
    Link { dir: PathBuf },
}

/// Describing every command to clap would add half a millisecond to each job's start.
#[derive(Parser)]
enum OnlyRun {
    Run(client::RunArgs),
}

// No thread may exist before a command starts its own, because the launcher forks.
fn main() -> ExitCode {
    let mut arguments: Vec<_> = std::env::args_os().collect();
    if let Some(code) = tender_slurm::run_if_called(&arguments) {
        return code;
    }
    match config::arguments(Command::command, &arguments) {
        Ok(more) => arguments.extend(more),
        Err(error) => return cluster::exit_code(Err(error)),
    }
    // Help and mistakes are left to the whole parser.
    let command = match OnlyRun::try_parse_from(&arguments) {
        Ok(OnlyRun::Run(args)) => Ok(Command::Client(client::Command::Run(args))),
        Err(_) => Command::try_parse_from(&arguments),
    };
    match command.unwrap_or_else(|error| tips::improve(error, &arguments).exit()) {
        Command::Client(command) => client::run(command),
        Command::Cluster(command) => cluster::run(command),
        Command::Slurm(Slurm::Link { dir }) => cluster::exit_code(tender_slurm::link(&dir)),
        Command::Manual { folder } => {
            cluster::exit_code(manual::write(Command::command(), &folder))
        }
    }
}
