//! Logs on stderr, as text or JSON.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::{EnvFilter, Layer};

use crate::RuntimeError;

/// Picks what is logged, in the syntax of `RUST_LOG`.
pub const FILTER_VARIABLE: &str = "TENDER_LOG";
const FORMAT_VARIABLE: &str = "TENDER_LOG_FORMAT";

/// Call it once in a process.
pub fn init(default_filter: &str) -> Result<(), RuntimeError> {
    let filter = std::env::var(FILTER_VARIABLE).unwrap_or_else(|_| default_filter.to_owned());
    let filter = EnvFilter::try_new(filter)
        .map_err(|cause| RuntimeError::failed(format!("read {FILTER_VARIABLE}"), cause))?;
    let logs = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        // It would report a closed stderr on stderr, and panic.
        .log_internal_errors(false);
    let logs = match std::env::var(FORMAT_VARIABLE).unwrap_or_default().as_str() {
        "" | "text" => logs.with_ansi(std::io::stderr().is_terminal()).with_target(false).boxed(),
        "json" => logs.json().flatten_event(true).with_span_list(false).boxed(),
        other => {
            let cause = format!("{other:?} is not a format: use text or json");
            return Err(RuntimeError::failed(format!("read {FORMAT_VARIABLE}"), cause));
        }
    };
    tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(logs.with_filter(filter)),
    )
    .map_err(|cause| RuntimeError::failed("set up logging", cause))
}

/// Counts something that may happen in floods, so that it is logged at once and then once in a period.
pub(crate) struct Seldom {
    period: Duration,
    told: Option<Instant>,
    untold: u64,
}

impl Seldom {
    pub(crate) fn new(period: Duration) -> Self {
        Self { period, told: None, untold: 0 }
    }

    /// If a line is due, how many there have been since the last.
    pub(crate) fn count(&mut self, now: Instant, more: u64) -> Option<u64> {
        self.untold += more;
        if self.untold == 0 || self.told.is_some_and(|told| now < told + self.period) {
            return None;
        }
        self.told = Some(now);
        Some(std::mem::take(&mut self.untold))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_told_at_once_and_then_summed() {
        let (start, period) = (Instant::now(), Duration::from_secs(10));
        let mut seldom = Seldom::new(period);
        assert_eq!(seldom.count(start, 1), Some(1));
        assert!((0..999).all(|_| seldom.count(start + period / 2, 1).is_none()));
        assert_eq!(seldom.count(start + period, 1), Some(1000));
        assert_eq!(seldom.count(start + 3 * period, 0), None);
    }
}
