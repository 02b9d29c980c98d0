//! The actors that keep each framework's session, demand and tasks.

mod actor;
mod call_queue;
mod core;
mod explain;
mod intake;
mod meter;
mod proxies;
mod record_writer;
mod router;
mod spans;

pub use core::{Answer, Call, Effect, Input, Proxy, Record};
pub use explain::ExplainQuery;
pub use proxies::Proxies;
pub use record_writer::RecordWriter;
pub use router::start;
