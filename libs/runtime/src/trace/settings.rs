//! The standard `OTEL_*` variables. An empty one counts as unset.

use std::time::Duration;

use opentelemetry::trace::{SpanKind, TraceId};
use opentelemetry_sdk::trace::{Sampler, SamplingDecision, ShouldSample};
use reqwest::Url;

use super::Context;

const DEFAULT_ENDPOINT: &str = "http://localhost:4318";
const MAX_NUMBER: usize = 1_000_000;

#[derive(Debug, PartialEq)]
pub(super) struct Settings {
    pub endpoint: Url,
    pub timeout: Duration,
    pub delay: Duration,
    pub queue: usize,
    pub batch: usize,
    pub sampling: Sampling,
    pub service: Option<String>,
    /// Paths of PEM files.
    pub authority: Option<String>,
    pub identity: Option<(String, String)>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Sampling {
    follows_parent: bool,
    ratio: f64,
}

impl Sampling {
    pub fn takes(self, trace: u128, parent: Option<Context>) -> bool {
        if let Some(parent) = parent.filter(|_| self.follows_parent) {
            return parent.sampled;
        }
        let (sampler, trace) = (Sampler::TraceIdRatioBased(self.ratio), TraceId::from(trace));
        let result = sampler.should_sample(None, trace, "", &SpanKind::Internal, &[], &[]);
        result.decision == SamplingDecision::RecordAndSample
    }
}

struct Variables<F>(F);

impl<F: Fn(&str) -> Option<String>> Variables<F> {
    fn get(&self, name: &str) -> Option<String> {
        Some(self.0(name)?.trim().to_owned()).filter(|value| !value.is_empty())
    }

    /// The name of an exporter's setting: the one for traces if that is set, or else the general one.
    fn otlp(&self, setting: &str) -> String {
        let own = format!("OTEL_EXPORTER_OTLP_TRACES_{setting}");
        if self.get(&own).is_some() { own } else { format!("OTEL_EXPORTER_OTLP_{setting}") }
    }

    fn number(&self, name: &str, default: usize) -> Result<usize, String> {
        let Some(text) = self.get(name) else { return Ok(default) };
        let number = text.parse().ok().filter(|number| (1..=MAX_NUMBER).contains(number));
        number.ok_or_else(|| format!("{name} is {text:?}: give a number from 1 to {MAX_NUMBER}"))
    }

    fn is_wanted(&self) -> Result<bool, String> {
        if self.get("OTEL_SDK_DISABLED").is_some_and(|it| it.eq_ignore_ascii_case("true")) {
            return Ok(false);
        }
        match self.get("OTEL_TRACES_EXPORTER").map(|it| it.to_ascii_lowercase()).as_deref() {
            None => Ok(self.get(&self.otlp("ENDPOINT")).is_some()),
            Some("none") => Ok(false),
            Some(list) if list.split(',').any(|it| it.trim() == "otlp") => Ok(true),
            Some(other) => Err(format!(
                "OTEL_TRACES_EXPORTER is {other:?}, which is not supported: use otlp or none"
            )),
        }
    }

    fn endpoint(&self) -> Result<Url, String> {
        let name = self.otlp("PROTOCOL");
        if let Some(other) = self.get(&name).filter(|it| !it.eq_ignore_ascii_case("http/protobuf"))
        {
            return Err(format!(
                "{name} is {other:?}, which is not supported: use http/protobuf, and the \
                 receiver's HTTP port (usually 4318)"
            ));
        }
        let name = self.otlp("ENDPOINT");
        let mut text = self.get(&name).unwrap_or_else(|| DEFAULT_ENDPOINT.into());
        if !name.contains("TRACES") {
            text = format!("{}/v1/traces", text.trim_end_matches('/'));
        }
        // The value is not repeated, since it may hold a password.
        let url = Url::parse(&text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        url.ok_or_else(|| format!("{name} is not an HTTP URL: write it as in {DEFAULT_ENDPOINT}"))
    }

    fn sampling(&self) -> Result<Sampling, String> {
        let name = self.get("OTEL_TRACES_SAMPLER").map(|it| it.to_ascii_lowercase());
        let name = name.as_deref().unwrap_or("parentbased_always_on");
        let root = name.strip_prefix("parentbased_");
        let ratio = match (root.unwrap_or(name), self.get("OTEL_TRACES_SAMPLER_ARG")) {
            ("always_on", _) | ("traceidratio", None) => 1.0,
            ("always_off", _) => 0.0,
            ("traceidratio", Some(text)) => {
                text.parse().ok().filter(|ratio| (0.0..=1.0).contains(ratio)).ok_or_else(|| {
                    format!("OTEL_TRACES_SAMPLER_ARG is {text:?}: give a ratio from 0 to 1")
                })?
            }
            _ => {
                return Err(format!(
                    "OTEL_TRACES_SAMPLER is {name:?}, which is not supported: use always_on, \
                     always_off or traceidratio, with or without parentbased_ in front"
                ));
            }
        };
        Ok(Sampling { follows_parent: root.is_some(), ratio })
    }
}

impl Settings {
    /// `None` means that tracing is off.
    pub fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>, String> {
        let all = Variables(variable);
        if !all.is_wanted()? {
            return Ok(None);
        }
        let millis = |name, default| all.number(name, default).map(|it| it as u64);
        let (path, timeout) = (|setting| all.get(&all.otlp(setting)), all.otlp("TIMEOUT"));
        Ok(Some(Self {
            endpoint: all.endpoint()?,
            timeout: Duration::from_millis(millis(&timeout, 10_000)?),
            delay: Duration::from_millis(millis("OTEL_BSP_SCHEDULE_DELAY", 1000)?),
            queue: all.number("OTEL_BSP_MAX_QUEUE_SIZE", 16_384)?,
            batch: all.number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", 512)?,
            sampling: all.sampling()?,
            service: all.get("OTEL_SERVICE_NAME"),
            authority: path("CERTIFICATE"),
            identity: path("CLIENT_CERTIFICATE").zip(path("CLIENT_KEY")),
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ON: &str = "OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:1/";

    fn read(variables: &str) -> Result<Option<Settings>, String> {
        let pairs: Vec<_> = variables.split(' ').filter_map(|it| it.split_once('=')).collect();
        Settings::read(|name| pairs.iter().rfind(|it| it.0 == name).map(|it| it.1.to_owned()))
    }

    #[test]
    fn it_is_off_unless_asked_for() {
        for off in [
            "",
            "OTEL_EXPORTER_OTLP_ENDPOINT= OTEL_TRACES_EXPORTER= OTEL_EXPORTER_OTLP_PROTOCOL=grpc",
            &format!("{ON} OTEL_SDK_DISABLED=TRUE"),
            &format!("{ON} OTEL_TRACES_EXPORTER=none"),
        ] {
            assert_eq!(read(off), Ok(None), "{off}");
        }
        let endpoint = |on: &str| read(on).unwrap().unwrap().endpoint.to_string();
        assert_eq!(endpoint(ON), "http://127.0.0.1:1/v1/traces");
        assert_eq!(endpoint("OTEL_TRACES_EXPORTER=otlp"), "http://localhost:4318/v1/traces");
        let own = format!("{ON} OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=https://127.0.0.1:2/in");
        assert_eq!(endpoint(&own), "https://127.0.0.1:2/in");
    }

    #[test]
    fn a_mistake_names_its_variable() {
        for bad in [
            "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=grpc",
            "OTEL_EXPORTER_OTLP_ENDPOINT=localhost:4318",
            "OTEL_TRACES_EXPORTER=zipkin",
            "OTEL_TRACES_SAMPLER=xray",
            "OTEL_TRACES_SAMPLER_ARG=2 OTEL_TRACES_SAMPLER=traceidratio",
            "OTEL_BSP_MAX_QUEUE_SIZE=0",
        ] {
            let message = read(&format!("{ON} {bad}")).unwrap_err();
            assert!(message.starts_with(bad.split('=').next().unwrap()), "{message}");
        }
    }

    #[test]
    fn a_ratio_decides_unless_the_parent_is_followed() {
        let sampling = |name| {
            let variables = format!("{ON} OTEL_TRACES_SAMPLER={name} OTEL_TRACES_SAMPLER_ARG=0.5");
            read(&variables).unwrap().unwrap().sampling
        };
        let (low, high) = (1, u128::MAX);
        let parent = Some(Context { trace: high, span: 1, sampled: true });
        let (following, alone) = (sampling("parentbased_traceidratio"), sampling("traceidratio"));
        assert!(following.takes(low, None) && !following.takes(high, None));
        assert!(following.takes(high, parent) && !alone.takes(high, parent));
    }
}
