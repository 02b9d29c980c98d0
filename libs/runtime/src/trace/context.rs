//! W3C trace context.

use std::collections::HashMap;
use std::fmt;

use bus_schema::internal::Launch;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{SpanContext, SpanId, TraceContextExt, TraceFlags, TraceId, TraceState};
use opentelemetry_sdk::propagation::TraceContextPropagator;

pub const TRACEPARENT_HEADER: &str = "traceparent";
pub const TRACEPARENT_VARIABLE: &str = "TRACEPARENT";

/// A place in a trace. It is displayed as a `traceparent`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Context {
    pub(super) trace: u128,
    pub(super) span: u64,
    pub(super) sampled: bool,
}

impl Context {
    /// The standard has a `traceparent` that is not valid passed over.
    pub fn parse(traceparent: &str) -> Option<Self> {
        let header = HashMap::from([(TRACEPARENT_HEADER.to_owned(), traceparent.to_owned())]);
        let read = TraceContextPropagator::new().extract_with_context(&Default::default(), &header);
        let span = read.span();
        let found = span.span_context();
        // The SDK also takes ids that are cut short, which would put our spans in another trace.
        let ids = format!("-{}-{}-", found.trace_id(), found.span_id());
        (found.is_valid() && traceparent.contains(&ids)).then(|| Self {
            trace: u128::from_be_bytes(found.trace_id().to_bytes()),
            span: u64::from_be_bytes(found.span_id().to_bytes()),
            sampled: found.is_sampled(),
        })
    }

    /// What the launch was handed on with, or else what its framework gave that one task.
    pub fn of(launch: &Launch) -> Option<Self> {
        let own = || Self::parse(launch.process.env.get(TRACEPARENT_VARIABLE)?);
        launch.traceparent.as_deref().and_then(Self::parse).or_else(own)
    }

    /// For the `trace_id` field of a log line.
    pub fn trace_id(self) -> String {
        format!("{:032x}", self.trace)
    }

    pub(super) fn as_parent(self) -> opentelemetry::Context {
        opentelemetry::Context::new().with_remote_span_context(self.exported())
    }

    pub(super) fn exported(self) -> SpanContext {
        let flags = TraceFlags::default().with_sampled(self.sampled);
        let (trace, span) = (TraceId::from(self.trace), SpanId::from(self.span));
        SpanContext::new(trace, span, flags, false, TraceState::NONE)
    }
}

impl fmt::Display for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut headers = HashMap::new();
        TraceContextPropagator::new().inject_context(&self.as_parent(), &mut headers);
        f.write_str(headers.get(TRACEPARENT_HEADER).map_or("", String::as_str))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_valid_traceparent_is_read() {
        let valid = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
        assert_eq!(Context::parse(valid).unwrap().to_string(), valid);
        assert_eq!(Context::parse(&format!("01{}-more", &valid[2..])), Context::parse(valid));
        assert!(!Context::parse(&valid.replace("-01", "-02")).unwrap().sampled);
        for bad in [
            "00-nonsense",
            &valid.to_uppercase(),
            &format!("{valid}-more"),
            &format!("ff{}", &valid[2..]),
            &valid.replace("b7ad6b7169203331", &"0".repeat(16)),
            &valid.replace("-0af7", "-+af7"),
        ] {
            assert_eq!(Context::parse(bad), None, "{bad}");
        }
    }
}
