//! Tender's benchmarks, and the emulated agents that they and the tests use.

mod daemon;
mod fleet;
mod host;
mod machine;
mod nats;
pub mod node;
pub mod placement;
mod recorder;
mod report;
pub mod scale;

pub use fleet::{Fleet, FleetOptions};

fn runtime() -> anyhow::Result<tokio::runtime::Runtime> {
    Ok(tokio::runtime::Builder::new_current_thread().enable_all().build()?)
}
