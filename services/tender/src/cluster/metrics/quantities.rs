//! Tender's quantities in Prometheus' base units.

use bus_schema::{Kind, Milli, Resources};
use tender_runtime::metrics::Samples;

/// Further custom resources are left out.
const MAX_KINDS: usize = Kind::BUILT_IN.len() + 16;

pub fn units(amount: Milli) -> f64 {
    amount.0 as f64 / Milli::ONE.0 as f64
}

pub fn bytes(mib: u64) -> f64 {
    mib as f64 * 1024.0 * 1024.0
}

/// The kinds of resource that get a series: every built-in one, and the custom ones of a capacity.
pub struct Kinds<'a>(Vec<Kind<'a>>);

impl<'a> Kinds<'a> {
    pub fn of(capacity: &'a Resources) -> Self {
        let custom = capacity.custom.keys().map(|name| Kind::Custom(name));
        Self(Kind::BUILT_IN.into_iter().chain(custom).take(MAX_KINDS).collect())
    }

    pub fn samples(&self, resources: &Resources) -> Samples {
        let mut samples = Samples::default();
        self.add(&mut samples, &[], |kind| Some(resources.get(kind)));
        samples
    }

    /// Adds the kinds that have an amount.
    pub fn add(
        &self,
        samples: &mut Samples,
        labels: &[(&'static str, &str)],
        amount: impl Fn(Kind<'_>) -> Option<u64>,
    ) {
        for &kind in &self.0 {
            let Some(amount) = amount(kind) else { continue };
            let (resource, unit, value) = match kind {
                Kind::Gpus => ("gpus", "count", units(Milli(amount))),
                Kind::Cpus => ("cpus", "count", units(Milli(amount))),
                Kind::Mem => ("mem", "bytes", bytes(amount)),
                Kind::Disk => ("disk", "bytes", bytes(amount)),
                Kind::Ports => ("ports", "count", amount as f64),
                Kind::Custom(name) => (name, "count", units(Milli(amount))),
                _ => continue,
            };
            samples.add(&[labels, &[("resource", resource), ("unit", unit)]].concat(), value);
        }
    }
}
