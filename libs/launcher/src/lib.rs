//! The launcher: a small single-threaded process that creates an agent's tasks, is their parent
//! and records how they end. It outlives the agent, which reaches it through a Unix socket.
//!
//! A task is an *allocation*, which has the cgroup, the owner and the time limit, and the *steps* that
//! run in it. The first step is the task's command, and `tender exec` starts more.
//!
//! The binary calls [`main`] from a hidden subcommand; the agent calls [`connect_or_spawn`].

mod client;
mod config;
mod container;
mod daemon;
#[cfg(test)]
mod damage;
mod event;
mod files;
pub mod relay;
mod spawn;
mod spec;
mod wire;

pub use client::{ConnectError, Connection, Receiver, Sender, connect, connect_or_spawn};
pub use config::{Config, LauncherCommand};
pub use container::{Container, Volume, container_runtime};
pub use daemon::main;
pub use event::{Ending, Event, Flaw, Intervention, LaunchState, Outcome, Snapshot};
pub use files::TaskFiles;
pub use spec::{AllocationSpec, LaunchId, LaunchSpec, Neighbours};

pub use tender_host::cgroup::Usage;
