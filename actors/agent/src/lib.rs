//! The actor that owns one machine and has the last word on every launch.
//!
//! [`core`] decides. The actor feeds it and posts its messages, and a worker thread does whatever can
//! block: the journal, account look-ups and the launcher.

mod actor;
mod arrivals;
mod attach;
mod collector;
mod config;
pub mod core;
#[cfg(test)]
mod damage;
mod error;
mod gpus;
mod health;
mod job_socket;
mod journal;
mod logs;
pub mod machine;
pub mod meters;
mod network;
mod probe;
mod running;
mod script;
mod task_scripts;
mod worker;

pub use config::{Config, RunAs, TaskPolicy};
pub use error::AgentError;
pub use gpus::{GpuPolicy, GpuState, GpuWatch, Strangers};
pub use health::HealthScript;
pub use probe::{Probe, Vitals};
pub use running::{Departure, PreparedAgent, RunningAgent};
pub use script::Script;
