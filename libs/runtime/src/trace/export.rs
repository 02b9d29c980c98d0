//! Sets up the SDK, which samples, batches and sends spans. Nobody who ends a span waits for it.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use opentelemetry::KeyValue;
use opentelemetry_otlp::{Protocol, RetryPolicy, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::{OTelSdkError, OTelSdkResult};
use opentelemetry_sdk::resource::{EnvResourceDetector, TelemetryResourceDetector};
use opentelemetry_sdk::trace::{
    BatchConfigBuilder, BatchSpanProcessor, Sampler, SpanData, SpanExporter, SpanProcessor,
};
use reqwest::{Certificate, Identity};
use tracing::warn;

use super::Seldom;
use super::settings::Settings;

const FLUSH_PATIENCE: Duration = Duration::from_secs(1);
const WARNING_PERIOD: Duration = Duration::from_secs(60);

static PIPELINE: OnceLock<Pipeline> = OnceLock::new();

/// How long the process lives.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lifetime {
    Daemon,
    /// Someone waits for it to exit, so a failed export is not tried again.
    Command,
}

pub(super) struct Pipeline {
    processor: BatchSpanProcessor,
    pub sampler: Sampler,
    /// For messages: without the user, password or query that the endpoint may have.
    receiver: String,
    /// The SDK does not say how many spans its queue has refused, so we count the room in it.
    room: AtomicUsize,
    overflow: AtomicU64,
    losses: Mutex<Losses>,
}

struct Losses {
    warnings: Seldom,
    /// Why the last export failed, if it did.
    last_failure: Option<String>,
}

impl Pipeline {
    pub fn get() -> Option<&'static Self> {
        PIPELINE.get()
    }

    pub fn push(&self, span: SpanData) {
        if self.room.try_update(Relaxed, Relaxed, |room| room.checked_sub(1)).is_ok() {
            self.processor.on_end(span);
        } else {
            self.overflow.fetch_add(1, Relaxed);
        }
    }

    fn losses(&self) -> MutexGuard<'_, Losses> {
        self.losses.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn failure(&self, why: &str) -> String {
        format!(
            "cannot export traces to {} ({why}): check that a receiver takes OTLP over HTTP there; \
             tasks are not affected",
            self.receiver
        )
    }
}

/// Tells the log of the spans that are lost, once in a while.
#[derive(Debug)]
struct CountingExporter(opentelemetry_otlp::SpanExporter);

impl SpanExporter for CountingExporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let Some(pipeline) = Pipeline::get() else { return Ok(()) };
        let size = batch.len();
        pipeline.room.fetch_add(size, Relaxed);
        let failure = self.0.export(batch).await.err().map(|error| match error {
            OTelSdkError::InternalFailure(why) => why,
            other => other.to_string(),
        });
        let lost = pipeline.overflow.swap(0, Relaxed) + failure.as_ref().map_or(0, |_| size as u64);
        let mut losses = pipeline.losses();
        if let Some(lost_spans) = losses.warnings.count(Instant::now(), lost) {
            let why = failure.as_deref().unwrap_or("it was down or too slow");
            warn!(lost_spans, "{}", pipeline.failure(why));
        }
        losses.last_failure = failure;
        Ok(())
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.0.set_resource(resource);
    }
}

pub fn is_on() -> bool {
    PIPELINE.get().is_some()
}

/// Starts to export if the `OTEL_*` variables ask for it. After an error, tracing is off.
pub fn start(service: &'static str, lifetime: Lifetime) -> Result<(), String> {
    let off = |why: String| format!("no traces are exported: {why}");
    let Some(settings) = Settings::read(|name| std::env::var(name).ok()).map_err(off)? else {
        return Ok(());
    };
    // A blocking HTTP client cannot be made on an async runtime's thread.
    let made = std::thread::scope(|scope| scope.spawn(|| exporter(&settings, lifetime)).join());
    let exporter =
        made.unwrap_or_else(|_| Err("its HTTP client has panicked".into())).map_err(off)?;
    let batching = BatchConfigBuilder::default()
        .with_max_queue_size(settings.queue)
        .with_scheduled_delay(settings.delay);
    let mut processor = BatchSpanProcessor::new(CountingExporter(exporter), batching.build());
    processor.set_resource(&resource(&settings, service));
    let pipeline = Pipeline {
        processor,
        sampler: settings.sampler,
        receiver: settings.endpoint.origin().ascii_serialization(),
        room: settings.queue.into(),
        overflow: 0.into(),
        losses: Mutex::new(Losses { warnings: Seldom::new(WARNING_PERIOD), last_failure: None }),
    };
    PIPELINE.set(pipeline).map_err(|_| "tracing was started twice".into())
}

/// For a process that is about to exit: sends the spans that have ended, and gives up after a second.
pub fn flush() -> Result<(), String> {
    let Some(pipeline) = Pipeline::get() else { return Ok(()) };
    let failure = match pipeline.processor.shutdown_with_timeout(FLUSH_PATIENCE) {
        Ok(()) => pipeline.losses().last_failure.take(),
        Err(OTelSdkError::Timeout(_)) => Some("no answer in time".into()),
        Err(error) => Some(error.to_string()),
    };
    failure.map_or(Ok(()), |why| Err(pipeline.failure(&why)))
}

/// It reads the variables for its headers itself.
fn exporter(
    settings: &Settings,
    lifetime: Lifetime,
) -> Result<opentelemetry_otlp::SpanExporter, String> {
    let mut builder = opentelemetry_otlp::SpanExporter::builder()
        .with_http()
        .with_endpoint(settings.endpoint.as_str())
        .with_protocol(Protocol::HttpBinary)
        .with_http_client(http_client(settings)?);
    if lifetime == Lifetime::Command {
        builder = builder.with_retry_policy(RetryPolicy::disabled());
    }
    builder.build().map_err(|error| error.to_string())
}

fn resource(settings: &Settings, service: &'static str) -> Resource {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").ok();
    Resource::builder_empty()
        .with_service_name(service)
        .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")))
        .with_attribute(KeyValue::new("process.pid", i64::from(std::process::id())))
        .with_attributes(host.map(|name| KeyValue::new("host.name", name.trim().to_owned())))
        .with_detector(Box::new(TelemetryResourceDetector))
        .with_detector(Box::new(EnvResourceDetector::new()))
        .with_attributes(settings.service.clone().map(|name| KeyValue::new("service.name", name)))
        .build()
}

fn http_client(settings: &Settings) -> Result<reqwest::blocking::Client, String> {
    // It fails only if another part of the process has installed the same.
    #[allow(deprecated, reason = "ring is the workspace's one provider, also for NATS")]
    drop(rustls::crypto::ring::default_provider().install_default());
    let read = |path: &str| std::fs::read(path).map_err(|it| format!("cannot read {path}: {it}"));
    let mut client = reqwest::blocking::Client::builder().timeout(settings.timeout);
    if let Some(path) = &settings.authority {
        let roots = Certificate::from_pem_bundle(&read(path)?).ok().filter(|it| !it.is_empty());
        client = client.tls_certs_only(roots.ok_or(format!("{path} holds no PEM certificate"))?);
    } else if settings.endpoint.scheme() == "http" {
        // The system's roots take time to load, and a small image has none.
        client = client.tls_certs_only([]);
    }
    if let Some((certificate, key)) = &settings.identity {
        let identity = Identity::from_pem(&[read(certificate)?, read(key)?].join(&b'\n'));
        let unusable = |it| format!("{certificate} and {key} are not a certificate and key: {it}");
        client = client.identity(identity.map_err(unusable)?);
    }
    client.build().map_err(|error| format!("cannot make an HTTP client: {error:?}"))
}
