//! The commands that run a cluster's own processes.

mod local;

use std::path::PathBuf;
use std::process::ExitCode;

pub use local::LocalCluster;

#[derive(clap::Subcommand)]
pub enum Command {
    /// The parent of an agent's tasks. The agent starts it.
    #[command(hide = true)]
    Launcher,
}

pub fn run(command: Command) -> ExitCode {
    match command {
        Command::Launcher => tender_host::launcher::main(),
    }
}

/// This program, even if an upgrade has replaced its file.
fn own_program() -> PathBuf {
    match std::env::current_exe() {
        Ok(path) if path.exists() => path,
        _ => "/proc/self/exe".into(),
    }
}
