//! Logs, and traces over OTLP.
//!
//! Spans cross neither a mailbox nor NATS, so the context travels in messages as `traceparent` text. A
//! process that exports nothing makes no spans and hands that text on as it came, so the trace has no gap.

mod context;
mod export;
mod logs;
mod settings;
mod span;

pub use context::{Context, TRACEPARENT_HEADER, TRACEPARENT_VARIABLE};
pub use export::{Lifetime, flush, is_on, start};
pub(crate) use logs::Seldom;
pub use logs::{FILTER_VARIABLE, init};
pub use span::{Span, now, wall_time};
