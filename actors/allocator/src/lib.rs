//! The actor that owns a shard of agents and makes offers on them.

mod actor;
mod core;
mod spans;

pub use actor::start;
pub use core::{Allocator, Input, RosterChange, RosterRecord, TICK};
