//! The actors that keep each framework's session, demand and tasks, and answer questions about the cluster.

mod actor;
mod core;
mod desk;
mod explain;
mod hub;
mod intake;
mod line;
mod meter;
mod roles;
mod spans;

pub use core::{Answer, Call, Effect, Input, Proxy, Record};
pub use explain::ExplainQuery;
pub use hub::start;
pub use roles::set_role;
