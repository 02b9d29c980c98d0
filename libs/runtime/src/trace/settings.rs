//! The `OTEL_*` variables that the SDK does not read, or whose mistakes it would pass over in silence
//! or repeat with their password. An empty one counts as unset.

use std::time::Duration;

use opentelemetry_sdk::trace::Sampler;
use reqwest::Url;

const DEFAULT_ENDPOINT: &str = "http://localhost:4318";
const MAX_NUMBER: usize = 1_000_000;

#[derive(Debug)]
pub(super) struct Settings {
    pub endpoint: Url,
    pub sampler: Sampler,
    pub timeout: Duration,
    /// These two have other defaults than the SDK's.
    pub delay: Duration,
    pub queue: usize,
    pub service: Option<String>,
    /// Paths of PEM files.
    pub authority: Option<String>,
    pub identity: Option<(String, String)>,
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
        let text = self.get(&name).unwrap_or_else(|| DEFAULT_ENDPOINT.into());
        // The value is not repeated, since it may hold a password.
        let url = Url::parse(&text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
        let mut url = url.ok_or_else(|| {
            format!("{name} is not an HTTP URL: write it as in {DEFAULT_ENDPOINT}")
        })?;
        if !name.contains("TRACES") {
            url.set_path(&format!("{}/v1/traces", url.path().trim_end_matches('/')));
        }
        Ok(url)
    }

    fn ratio(&self) -> Result<f64, String> {
        let Some(text) = self.get("OTEL_TRACES_SAMPLER_ARG") else { return Ok(1.0) };
        let ratio = text.parse().ok().filter(|ratio| (0.0..=1.0).contains(ratio));
        ratio
            .ok_or_else(|| format!("OTEL_TRACES_SAMPLER_ARG is {text:?}: give a ratio from 0 to 1"))
    }

    fn sampler(&self) -> Result<Sampler, String> {
        let name = self.get("OTEL_TRACES_SAMPLER").map(|it| it.to_ascii_lowercase());
        let name = name.as_deref().unwrap_or("parentbased_always_on");
        let of_roots = name.strip_prefix("parentbased_");
        let sampler = match of_roots.unwrap_or(name) {
            "always_on" => Sampler::AlwaysOn,
            "always_off" => Sampler::AlwaysOff,
            "traceidratio" => Sampler::TraceIdRatioBased(self.ratio()?),
            _ => {
                return Err(format!(
                    "OTEL_TRACES_SAMPLER is {name:?}, which is not supported: use always_on, \
                     always_off or traceidratio, with or without parentbased_ in front"
                ));
            }
        };
        Ok(if of_roots.is_some() { Sampler::ParentBased(Box::new(sampler)) } else { sampler })
    }
}

impl Settings {
    /// `None` means that tracing is off.
    pub fn read(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>, String> {
        let all = Variables(variable);
        if !all.is_wanted()? {
            return Ok(None);
        }
        all.number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", 1)?;
        let millis = |name, default| all.number(name, default).map(|it| it as u64);
        let (path, timeout) = (|setting| all.get(&all.otlp(setting)), all.otlp("TIMEOUT"));
        Ok(Some(Self {
            endpoint: all.endpoint()?,
            sampler: all.sampler()?,
            timeout: Duration::from_millis(millis(&timeout, 10_000)?),
            delay: Duration::from_millis(millis("OTEL_BSP_SCHEDULE_DELAY", 1000)?),
            queue: all.number("OTEL_BSP_MAX_QUEUE_SIZE", 16_384)?,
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
            assert!(read(off).unwrap().is_none(), "{off}");
        }
        let endpoint = |on: &str| read(on).unwrap().unwrap().endpoint.to_string();
        assert_eq!(endpoint(ON), "http://127.0.0.1:1/v1/traces");
        assert_eq!(endpoint("OTEL_TRACES_EXPORTER=otlp"), "http://localhost:4318/v1/traces");
        let own = format!("{ON} OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=https://127.0.0.1:2/in");
        assert_eq!(endpoint(&own), "https://127.0.0.1:2/in");
    }

    #[test]
    fn a_carriage_return_or_capitals_change_nothing() {
        let settings = read(&format!("{ON}\r OTEL_TRACES_SAMPLER=Always_Off\r")).unwrap().unwrap();
        assert_eq!(settings.endpoint.as_str(), "http://127.0.0.1:1/v1/traces");
        assert!(matches!(settings.sampler, Sampler::AlwaysOff));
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
}
