//! Logs, and W3C trace context.
//!
//! Spans cross neither a mailbox nor NATS, so the context travels in messages as `traceparent` text.

use std::collections::HashMap;
use std::io::IsTerminal;

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{TraceContextExt, TracerProvider};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{Sampler, SdkTracerProvider};
use tracing::{Level, Span, debug};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::{EnvFilter, Layer};

use crate::RuntimeError;

pub const TRACEPARENT_HEADER: &str = "traceparent";
/// Picks what is logged, in the syntax of `RUST_LOG`.
pub const FILTER_VARIABLE: &str = "TENDER_LOG";

/// Sends logs to stderr and gives spans their trace ids. Call it once in a process.
pub fn init(default_filter: &str) -> Result<(), RuntimeError> {
    let filter = std::env::var(FILTER_VARIABLE).unwrap_or_else(|_| default_filter.to_owned());
    let filter = EnvFilter::try_new(filter)
        .map_err(|cause| RuntimeError::failed(format!("read {FILTER_VARIABLE}"), cause))?;
    let logs = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false)
        // It would report a closed stderr on stderr, and panic.
        .log_internal_errors(false)
        .with_filter(filter);
    let sampler = Sampler::ParentBased(Box::new(Sampler::AlwaysOff));
    let tracer = SdkTracerProvider::builder().with_sampler(sampler).build().tracer("tender");
    let traces = tracing_opentelemetry::layer().with_tracer(tracer).with_filter(filter_fn(|it| {
        it.is_span() && *it.level() <= Level::INFO && it.target().starts_with("tender")
    }));
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(logs).with(traces))
        .map_err(|cause| RuntimeError::failed("set up logging", cause))
}

/// Makes a new `span` a child of `traceparent`, and returns the `traceparent` to hand on in its place.
/// Text that is not a valid `traceparent` gives `None`.
pub fn continue_in(span: &Span, traceparent: &str) -> Option<String> {
    let propagator = TraceContextPropagator::new();
    let mut carrier = HashMap::from([(TRACEPARENT_HEADER.to_owned(), traceparent.to_owned())]);
    let parent = propagator.extract_with_context(&opentelemetry::Context::new(), &carrier);
    if !parent.span().span_context().is_valid() {
        return None;
    }
    let context = match span.set_parent(parent.clone()) {
        Ok(()) => span.context(),
        Err(error) => {
            debug!(%error, "the trace goes on without this span");
            parent
        }
    };
    propagator.inject_context(&context, &mut carrier);
    carrier.remove(TRACEPARENT_HEADER)
}
