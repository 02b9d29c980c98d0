//! The launcher: a small single-threaded process that creates an agent's tasks, is their parent
//! and records how they end. It outlives the agent, which reaches it through a Unix socket.
//!
//! The binary calls [`main`] from a hidden subcommand; the agent calls [`connect_or_spawn`].

mod client;
mod config;
mod event;
mod files;
mod spawn;
mod spec;
mod wire;

pub use client::{ConnectError, Connection, Receiver, Sender, connect, connect_or_spawn};
pub use config::{Config, LauncherCommand};
pub use event::{Ending, Event, LaunchState, Outcome, Snapshot, Usage};
pub use files::TaskFiles;
pub use spec::{LaunchId, LaunchSpec};

/// The whole launcher process. Call it before any thread exists; it takes its settings from stdin.
pub fn main() -> std::process::ExitCode {
    std::process::ExitCode::FAILURE
}
