//! Spans as plain values, which can wait in an actor's state and be given times from elsewhere.

use std::borrow::Cow;
use std::fmt::Display;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bus_schema::internal::{Allocation, Time};
use opentelemetry::trace::{Link, SpanId, SpanKind, Status};
use opentelemetry::{InstrumentationScope, KeyValue};
use opentelemetry_sdk::trace::ShouldSample;
use opentelemetry_sdk::trace::{SamplingDecision, SpanData, SpanEvents, SpanLinks};

use super::Context;
use super::export::Pipeline;

/// The time, if tracing is on.
pub fn now() -> Option<SystemTime> {
    Pipeline::get().map(|_| SystemTime::now())
}

pub fn wall_time(time: Time) -> SystemTime {
    UNIX_EPOCH + Duration::from_millis(time.0)
}

/// It is exported when it is ended, and not when it is dropped. With tracing off it holds only its
/// parent's context, and every method does nothing.
#[derive(Debug, Default)]
#[must_use]
pub struct Span {
    context: Option<Context>,
    /// `None` unless it is sampled.
    data: Option<Box<SpanData>>,
}

impl Span {
    /// Without a parent it begins a trace.
    pub fn start(name: impl Into<Cow<'static, str>>, parent: Option<Context>) -> Self {
        let Some(pipeline) = Pipeline::get() else { return Self { context: parent, data: None } };
        let trace = parent.map_or_else(|| fastrand::u128(1..), |parent| parent.trace);
        let (name, origin) = (name.into(), parent.map(Context::as_parent));
        let sampling = pipeline.sampler.should_sample(
            origin.as_ref(),
            trace.into(),
            &name,
            &SpanKind::Internal,
            &[],
            &[],
        );
        Self::new(name, trace, parent, sampling.decision == SamplingDecision::RecordAndSample)
    }

    /// Begins a trace that a sampled span will link to, so the sampler is not asked.
    pub fn start_for_link(name: &'static str) -> Self {
        Self::new(name.into(), fastrand::u128(1..), None, true)
    }

    /// Begins a trace that is linked to `origin`, and is sampled if that is.
    pub fn start_beside(name: &'static str, origin: Context) -> Self {
        if Pipeline::get().is_none() {
            return Self::default();
        }
        Self::new(name.into(), fastrand::u128(1..), None, origin.sampled).link(Some(origin))
    }

    fn new(name: Cow<'static, str>, trace: u128, parent: Option<Context>, sampled: bool) -> Self {
        let (context, now) =
            (Context { trace, span: fastrand::u64(1..), sampled }, SystemTime::now());
        let data = sampled.then(|| {
            Box::new(SpanData {
                span_context: context.exported(),
                parent_span_id: parent.map_or(SpanId::INVALID, |parent| parent.span.into()),
                parent_span_is_remote: false,
                span_kind: SpanKind::Internal,
                name,
                start_time: now,
                end_time: now,
                attributes: Vec::new(),
                dropped_attributes_count: 0,
                events: SpanEvents::default(),
                links: SpanLinks::default(),
                status: Status::Unset,
                instrumentation_scope: InstrumentationScope::builder("tender").build(),
            })
        });
        Self { context: Some(context), data }
    }

    /// What to hand on.
    pub fn context(&self) -> Option<Context> {
        self.context
    }

    pub fn traceparent(&self) -> Option<String> {
        self.context.map(|context| context.to_string())
    }

    pub fn trace_id(&self) -> Option<String> {
        self.context.map(Context::trace_id)
    }

    pub fn is_recorded(&self) -> bool {
        self.data.is_some()
    }

    /// Makes its id from its parent's and the key, so that it can be made again after a restart.
    pub fn keyed(mut self, key: impl Display) -> Self {
        if let (Some(context), Some(data)) = (&mut self.context, &mut self.data) {
            // FNV-1a, because the next release must compute the same.
            let text = format!("{}{}{key}", data.parent_span_id, data.name);
            let mix = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
            context.span = text.bytes().fold(0xcbf2_9ce4_8422_2325, mix).max(1);
            data.span_context = context.exported();
        }
        self
    }

    pub fn since(self, start: SystemTime) -> Self {
        self.change(|data| data.start_time = start)
    }

    pub fn text(self, key: &'static str, value: impl Display) -> Self {
        self.change(|data| data.attributes.push(KeyValue::new(key, value.to_string())))
    }

    pub fn text_if(self, key: &'static str, value: Option<impl Display>) -> Self {
        value.into_iter().fold(self, |span, value| span.text(key, value))
    }

    pub fn number(self, key: &'static str, value: Option<impl Into<i64>>) -> Self {
        self.change(|data| data.attributes.extend(value.map(|it| KeyValue::new(key, it.into()))))
    }

    /// Says which task it is about.
    pub fn about(self, allocation: &Allocation) -> Self {
        self.text("tender.framework", &allocation.framework)
            .text("tender.task.id", &allocation.task)
            .text("tender.launch.id", allocation.launch)
    }

    pub fn link(self, to: Option<Context>) -> Self {
        self.change(|data| data.links.links.extend(to.map(|to| Link::with_context(to.exported()))))
    }

    /// Give a code and not a message, which may quote a command or its environment.
    pub fn failed_if(self, code: Option<impl Display>) -> Self {
        let Some(code) = code else { return self };
        self.change(|data| data.status = Status::error(code.to_string()))
    }

    pub fn end(self) {
        if self.is_recorded() {
            self.end_at(SystemTime::now());
        }
    }

    pub fn end_at(self, end: SystemTime) {
        if let Some((mut data, pipeline)) = self.data.zip(Pipeline::get()) {
            data.end_time = end.max(data.start_time);
            pipeline.push(*data);
        }
    }

    fn change(mut self, change: impl FnOnce(&mut SpanData)) -> Self {
        if let Some(data) = &mut self.data {
            change(data);
        }
        self
    }
}
