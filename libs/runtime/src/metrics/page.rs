//! One answer to a scrape.

use std::collections::BTreeMap;
use std::fmt;

use prometheus_client::encoding::{EncodeMetric, MetricEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::{Metric, Registry};

/// Names are given without `tender_`, and those of counters without `_total`.
pub struct Page(Registry);

impl Default for Page {
    fn default() -> Self {
        Self(Registry::with_prefix("tender"))
    }
}

impl Page {
    pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

    pub fn gauge(&mut self, name: &str, help: &str, samples: impl Into<Samples>) {
        self.add(name, help, Fixed { is_counter: false, samples: samples.into() });
    }

    pub fn counter(&mut self, name: &str, help: &str, samples: Samples) {
        self.add(name, help, Fixed { is_counter: true, samples });
    }

    pub(super) fn add(&mut self, name: &str, help: &str, metric: impl Metric) {
        self.0.register(name, help, metric);
    }

    /// In Prometheus' own text format, which every scraper and `promtool` read. It differs from the
    /// OpenMetrics that the library writes in that a counter is declared with its `_total`.
    pub fn render(&self) -> Result<String, fmt::Error> {
        let mut open_metrics = String::new();
        text::encode_registry(&mut open_metrics, &self.0)?;
        let mut page = String::with_capacity(open_metrics.len() + 256);
        let mut lines = open_metrics.split_inclusive('\n').peekable();
        while let Some(line) = lines.next() {
            let counter = lines
                .peek()
                .and_then(|next| next.strip_prefix("# TYPE ")?.strip_suffix(" counter\n"));
            match counter {
                Some(name) => {
                    page += &line.replacen(name, &format!("{name}_total"), 1);
                    page += &format!("# TYPE {name}_total counter\n");
                    lines.next();
                }
                None => page += line,
            }
        }
        Ok(page)
    }
}

/// The values of one metric. Those with the same labels add up, so no series can come twice.
#[derive(Debug, Default)]
pub struct Samples(BTreeMap<Vec<(&'static str, String)>, f64>);

impl Samples {
    pub fn add(&mut self, labels: &[(&'static str, &str)], value: f64) {
        let labels = labels.iter().map(|&(name, value)| (name, value.to_owned())).collect();
        *self.0.entry(labels).or_default() += value;
    }

    /// Zero for each value of one label.
    pub fn zeroes(label: &'static str, values: &[&str]) -> Self {
        Self(values.iter().map(|&value| (vec![(label, value.to_owned())], 0.0)).collect())
    }
}

impl From<f64> for Samples {
    fn from(value: f64) -> Self {
        Self(BTreeMap::from([(Vec::new(), value)]))
    }
}

impl From<bool> for Samples {
    fn from(holds: bool) -> Self {
        f64::from(holds).into()
    }
}

#[derive(Debug)]
struct Fixed {
    is_counter: bool,
    samples: Samples,
}

impl EncodeMetric for Fixed {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        let write = |encoder: &mut MetricEncoder, value: &f64| match self.is_counter {
            true => encoder.encode_counter::<NoLabelSet, _, u64>(value, None),
            false => encoder.encode_gauge(value),
        };
        for (labels, value) in &self.samples.0 {
            match labels.is_empty() {
                true => write(&mut encoder, value)?,
                false => write(&mut encoder.encode_family(labels)?, value)?,
            }
        }
        Ok(())
    }

    fn metric_type(&self) -> MetricType {
        if self.is_counter { MetricType::Counter } else { MetricType::Gauge }
    }

    fn is_empty(&self) -> bool {
        self.samples.0.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counters_are_declared_whole_and_no_label_can_end_its_line() {
        let (mut page, mut samples) = (Page::default(), Samples::default());
        samples.add(&[("model", "a\"}\n# TYPE x counter\n")], 1.0);
        samples.add(&[("model", "a\"}\n# TYPE x counter\n")], 2.0);
        page.counter("offers", "Offers", samples);
        page.gauge("nothing", "Left out", Samples::default());
        page.gauge("ready", "Ready", true);
        let expected = [
            "# HELP tender_offers_total Offers.",
            "# TYPE tender_offers_total counter",
            r#"tender_offers_total{model="a\"}\n# TYPE x counter\n"} 3.0"#,
            "# HELP tender_ready Ready.",
            "# TYPE tender_ready gauge",
            "tender_ready 1.0",
        ];
        assert_eq!(page.render().unwrap().lines().collect::<Vec<_>>(), expected);
    }
}
