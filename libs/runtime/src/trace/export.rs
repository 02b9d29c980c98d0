//! The thread that sends spans, and the queue to it. Nobody who ends a span waits for it.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use opentelemetry::KeyValue;
use opentelemetry_otlp::{Protocol, RetryPolicy, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkError;
use opentelemetry_sdk::resource::{EnvResourceDetector, TelemetryResourceDetector};
use opentelemetry_sdk::trace::{SpanData, SpanExporter};
use reqwest::{Certificate, Identity};
use tracing::{debug, warn};

use super::Seldom;
use super::settings::{Sampling, Settings};

const FLUSH_PATIENCE: Duration = Duration::from_secs(1);
const WARNING_PERIOD: Duration = Duration::from_secs(60);

static QUEUE: OnceLock<Queue> = OnceLock::new();
/// Spans that did not fit the queue, and that the log has yet to count.
static OVERFLOW: AtomicU64 = AtomicU64::new(0);

/// How long the process lives.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lifetime {
    Daemon,
    /// Someone waits for it to exit, so a failed export is not tried again.
    Command,
}

enum Item {
    Span(Box<SpanData>),
    Flush(SyncSender<Result<(), String>>),
}

pub(super) struct Queue {
    items: SyncSender<Item>,
    pub sampling: Sampling,
    /// For messages: without the user, password or query that the endpoint may have.
    receiver: String,
}

impl Queue {
    pub fn get() -> Option<&'static Self> {
        QUEUE.get()
    }

    pub fn push(&self, span: Box<SpanData>) {
        if self.items.try_send(Item::Span(span)).is_err() {
            OVERFLOW.fetch_add(1, Ordering::Relaxed);
        }
    }
}

pub fn is_on() -> bool {
    QUEUE.get().is_some()
}

/// Starts to export if the `OTEL_*` variables ask for it. After an error, tracing is off.
pub fn start(service: &'static str, lifetime: Lifetime) -> Result<(), String> {
    let off = |why: String| format!("no traces are exported: {why}");
    let Some(settings) = Settings::read(|name| std::env::var(name).ok()).map_err(off)? else {
        return Ok(());
    };
    let (items, queued) = sync_channel(settings.queue);
    let (url, sampling) = (&settings.endpoint, settings.sampling);
    let receiver = format!("{}{}", url.origin().ascii_serialization(), url.path());
    let (name, (report, reported)) = (receiver.clone(), sync_channel(1));
    // A blocking HTTP client can be neither made nor used on an async runtime's thread.
    let run = move || match exporter(&settings, service, lifetime) {
        Ok(exporter) => {
            drop(report.send(Ok(())));
            send_all(&exporter, &settings, &name, &queued);
        }
        Err(why) => drop(report.send(Err(why))),
    };
    let thread = std::thread::Builder::new().name("trace-export".into()).spawn(run);
    thread.map_err(|error| off(format!("cannot start a thread: {error}")))?;
    reported.recv().unwrap_or_else(|error| Err(error.to_string())).map_err(off)?;
    QUEUE.set(Queue { items, sampling, receiver }).map_err(|_| "tracing was started twice".into())
}

/// Sends the spans that have ended, and gives up on them after a second.
pub fn flush() -> Result<(), String> {
    let Some(Queue { items, receiver, .. }) = QUEUE.get() else { return Ok(()) };
    let (done, outcome) = sync_channel(1);
    let asked = items.try_send(Item::Flush(done)).ok();
    let outcome = asked.and_then(|()| outcome.recv_timeout(FLUSH_PATIENCE).ok());
    let outcome = outcome.unwrap_or_else(|| Err("no answer in time".into()));
    outcome.map_err(|why| failure(receiver, &why))
}

fn failure(receiver: &str, why: &str) -> String {
    format!(
        "cannot export traces to {receiver} ({why}): check that a receiver takes OTLP over HTTP \
         there; tasks are not affected"
    )
}

fn send_all(exporter: &impl SpanExporter, settings: &Settings, to: &str, queued: &Receiver<Item>) {
    let mut losses = Seldom::new(WARNING_PERIOD);
    let mut cause = None;
    loop {
        let (due, mut batch, mut flush) = (Instant::now() + settings.delay, Vec::new(), None);
        while batch.len() < settings.batch && flush.is_none() {
            match queued.recv_timeout(due.saturating_duration_since(Instant::now())) {
                Ok(Item::Span(span)) => batch.push(*span),
                Ok(Item::Flush(done)) => flush = Some(done),
                Err(RecvTimeoutError::Timeout) => break,
                Err(RecvTimeoutError::Disconnected) => return,
            }
        }
        let size = batch.len() as u64;
        let outcome = send(exporter, batch);
        let mut lost = OVERFLOW.swap(0, Ordering::Relaxed);
        if let Err(why) = &outcome {
            (lost, cause) = (lost + size, Some(why.clone()));
        }
        if let Some(lost_spans) = losses.count(Instant::now(), lost) {
            let why = cause.take().unwrap_or_else(|| "it is too slow, so the queue is full".into());
            warn!(lost_spans, "{}", failure(to, &why));
        }
        if flush.is_some_and(|done| done.send(outcome).is_err()) {
            debug!("nobody waits for the last spans any longer");
        }
    }
}

fn send(exporter: &impl SpanExporter, batch: Vec<SpanData>) -> Result<(), String> {
    if batch.is_empty() {
        return Ok(());
    }
    // With a blocking client the future never has to wait.
    match exporter.export(batch).now_or_never() {
        Some(Ok(())) => Ok(()),
        Some(Err(OTelSdkError::InternalFailure(why))) => Err(why),
        Some(Err(error)) => Err(error.to_string()),
        None => Err("the exporter did not finish".into()),
    }
}

/// It reads the variables for headers itself.
fn exporter(
    settings: &Settings,
    service: &'static str,
    lifetime: Lifetime,
) -> Result<opentelemetry_otlp::SpanExporter, String> {
    let mut builder = opentelemetry_otlp::SpanExporter::builder()
        .with_http()
        .with_protocol(Protocol::HttpBinary)
        .with_endpoint(settings.endpoint.as_str())
        .with_timeout(settings.timeout)
        .with_http_client(http_client(settings)?);
    if lifetime == Lifetime::Command {
        builder = builder.with_retry_policy(RetryPolicy::disabled());
    }
    let mut exporter = builder.build().map_err(|error| error.to_string())?;
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").ok();
    let resource = Resource::builder_empty()
        .with_service_name(service)
        .with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")))
        .with_attribute(KeyValue::new("process.pid", i64::from(std::process::id())))
        .with_attributes(host.map(|name| KeyValue::new("host.name", name.trim().to_owned())))
        .with_detector(Box::new(TelemetryResourceDetector))
        .with_detector(Box::new(EnvResourceDetector::new()))
        .with_attributes(settings.service.clone().map(|name| KeyValue::new("service.name", name)));
    exporter.set_resource(&resource.build());
    Ok(exporter)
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
