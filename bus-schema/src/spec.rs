//! Amounts of only the kinds that were named, as in `cpus=32,mem=64G`.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::names::check_word;
use crate::{Kind, Milli, ParseError, Resources, parse_mib, quote};

/// Unlike in [`Resources`], a kind that is left out is not zero: a limit of `gpus=0` forbids GPUs
/// and leaves CPUs alone.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ResourceSpec {
    pub cpus: Option<Milli>,
    pub mem_mib: Option<u64>,
    pub gpus: Option<Milli>,
    pub disk_mib: Option<u64>,
    pub ports: Option<u64>,
    pub custom: BTreeMap<String, Milli>,
}

impl ResourceSpec {
    /// The kinds that were named, zeros included.
    pub fn iter(&self) -> impl Iterator<Item = (Kind<'_>, u64)> {
        let amounts = [
            self.gpus.map(|n| n.0),
            self.cpus.map(|n| n.0),
            self.mem_mib,
            self.disk_mib,
            self.ports,
        ];
        let built_in =
            Kind::BUILT_IN.into_iter().zip(amounts).filter_map(|(kind, n)| Some((kind, n?)));
        built_in.chain(self.custom.iter().map(|(name, amount)| (Kind::Custom(name), amount.0)))
    }

    pub fn is_empty(&self) -> bool {
        self.iter().next().is_none()
    }

    /// `base`, with the named kinds replaced.
    pub fn over(&self, mut base: Resources) -> Resources {
        self.iter().for_each(|(kind, amount)| base.set(kind, amount));
        base
    }

    /// Reads one `key=value`, and tells whether that key was already set.
    fn read(&mut self, key: &str, value: &str) -> Result<bool, ParseError> {
        Ok(match key.to_ascii_lowercase().as_str() {
            "cpus" => self.cpus.replace(value.parse()?).is_some(),
            "gpus" => self.gpus.replace(value.parse()?).is_some(),
            "mem" => self.mem_mib.replace(parse_mib(value)?).is_some(),
            "disk" => self.disk_mib.replace(parse_mib(value)?).is_some(),
            "ports" => {
                let not_a_count =
                    |_| ParseError(format!("{} is not a count of ports", quote(value)));
                self.ports.replace(value.parse::<u16>().map_err(not_a_count)?.into()).is_some()
            }
            // A prefix is required so that a slip such as `gpu=2` is not taken for a new resource.
            _ => match key.strip_prefix("custom.") {
                Some(name) => {
                    check_word(name).map_err(ParseError)?;
                    self.custom.insert(name.to_owned(), value.parse()?).is_some()
                }
                None => {
                    let known = "use cpus, mem, gpus, disk, ports or custom.NAME";
                    return Err(ParseError(format!("no such resource: {known}")));
                }
            },
        })
    }
}

/// `none` is the spec that names nothing.
impl FromStr for ResourceSpec {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let mut spec = Self::default();
        if text.trim().eq_ignore_ascii_case("none") {
            return Ok(spec);
        }
        for part in text.trim().trim_end_matches(',').split(',') {
            let in_part =
                |problem: &dyn fmt::Display| ParseError(format!("in {}: {problem}", quote(part)));
            let (key, value) = part
                .split_once('=')
                .ok_or_else(|| in_part(&"expected KEY=AMOUNT, as in cpus=32,mem=64G"))?;
            if spec.read(key.trim(), value.trim()).map_err(|problem| in_part(&problem))? {
                return Err(in_part(&"that resource is named twice"));
            }
        }
        Ok(spec)
    }
}

impl fmt::Display for ResourceSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = |mib: u64| {
            if mib.is_multiple_of(1024) { format!("{}G", mib / 1024) } else { format!("{mib}M") }
        };
        let part = |(kind, amount): (Kind<'_>, u64)| match kind {
            Kind::Mem => format!("mem={}", size(amount)),
            Kind::Disk => format!("disk={}", size(amount)),
            Kind::Custom(name) => format!("custom.{name}={}", Milli(amount)),
            _ => format!("{}={}", kind.to_string().to_lowercase(), kind.number(amount)),
        };
        let parts: Vec<String> = self.iter().map(part).collect();
        if parts.is_empty() { f.write_str("none") } else { f.write_str(&parts.join(",")) }
    }
}
