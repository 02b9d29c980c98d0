//! Emulated agents: the real agent core on a real NATS, with no processes and no machine behind it.

mod fleet;
mod host;
mod machine;

pub use fleet::{Fleet, FleetOptions};
