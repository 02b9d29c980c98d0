//! W3C trace context.

use std::fmt;

use bus_schema::internal::Launch;
use opentelemetry::trace::{SpanContext, SpanId, TraceFlags, TraceId, TraceState};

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
        let mut fields = traceparent.trim().split('-');
        let mut hex = |digits: usize| {
            let is_hex =
                |text: &str| text.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'));
            let field = fields.next().filter(|it| it.len() == digits && is_hex(it))?;
            u128::from_str_radix(field, 16).ok()
        };
        let (version, trace, span, flags) = (hex(2)?, hex(32)?, hex(16)? as u64, hex(2)?);
        // Later versions may add fields.
        let is_whole = version != 0 || fields.next().is_none();
        let is_valid = is_whole && version != 0xff && trace != 0 && span != 0;
        is_valid.then_some(Self { trace, span, sampled: flags & 1 == 1 })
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

    pub(super) fn exported(self) -> SpanContext {
        let flags = TraceFlags::default().with_sampled(self.sampled);
        let (trace, span) = (TraceId::from(self.trace), SpanId::from(self.span));
        SpanContext::new(trace, span, flags, false, TraceState::NONE)
    }
}

impl fmt::Display for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "00-{:032x}-{:016x}-{:02x}", self.trace, self.span, u8::from(self.sampled))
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
