//! An amount of every kind of resource, and its arithmetic.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::{AddAssign, SubAssign};

use serde::{Deserialize, Serialize};

use crate::quantity::whole_number;
use crate::{Milli, format_mib};

/// A kind of resource. Its amounts are thousandths, except MiB of memory and disk and a count of ports.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Kind<'a> {
    Gpus,
    Cpus,
    Mem,
    Disk,
    Ports,
    Custom(&'a str),
}

impl Kind<'_> {
    pub const BUILT_IN: [Kind<'static>; 5] =
        [Kind::Gpus, Kind::Cpus, Kind::Mem, Kind::Disk, Kind::Ports];

    /// An amount with no noun, for when the kind is already named: `1.5`, `64 GiB`.
    pub fn number(self, amount: u64) -> String {
        match self {
            Kind::Mem | Kind::Disk => format_mib(amount),
            Kind::Ports => amount.to_string(),
            Kind::Gpus | Kind::Cpus | Kind::Custom(_) => Milli(amount).to_string(),
        }
    }

    /// An amount in words: `1 GPU`, `1.5 CPUs`, `64 GiB of memory`.
    pub fn describe(self, amount: u64) -> String {
        let number = self.number(amount);
        match self {
            Kind::Mem | Kind::Disk => format!("{number} of {self}"),
            Kind::Gpus | Kind::Cpus | Kind::Ports if number == "1" => {
                format!("1 {}", self.to_string().trim_end_matches('s'))
            }
            _ => format!("{number} {self}"),
        }
    }
}

impl fmt::Display for Kind<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Kind::Gpus => "GPUs",
            Kind::Cpus => "CPUs",
            Kind::Mem => "memory",
            Kind::Disk => "disk",
            Kind::Ports => "ports",
            Kind::Custom(name) => name,
        })
    }
}

/// What a task needs, an offer holds or an agent has. Arithmetic saturates.
#[derive(Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Resources {
    pub cpus: Milli,
    #[serde(deserialize_with = "whole_number")]
    pub mem_mib: u64,
    pub gpus: Milli,
    #[serde(deserialize_with = "whole_number")]
    pub disk_mib: u64,
    #[serde(deserialize_with = "whole_number")]
    pub ports: u64,
    pub custom: BTreeMap<String, Milli>,
}

impl Clone for Resources {
    #[inline]
    fn clone(&self) -> Self {
        let custom = if self.custom.is_empty() { BTreeMap::new() } else { self.custom.clone() };
        Self { custom, ..*self }
    }
}

impl Resources {
    #[inline]
    pub fn new(cpus: Milli, mem_mib: u64) -> Self {
        Self { cpus, mem_mib, ..Self::default() }
    }

    #[must_use]
    pub fn with_gpus(self, gpus: Milli) -> Self {
        Self { gpus, ..self }
    }

    #[inline]
    pub fn get(&self, kind: Kind<'_>) -> u64 {
        match kind {
            Kind::Gpus => self.gpus.0,
            Kind::Cpus => self.cpus.0,
            Kind::Mem => self.mem_mib,
            Kind::Disk => self.disk_mib,
            Kind::Ports => self.ports,
            Kind::Custom(name) => self.custom.get(name).map_or(0, |amount| amount.0),
        }
    }

    #[inline]
    pub fn set(&mut self, kind: Kind<'_>, amount: u64) {
        match kind {
            Kind::Gpus => self.gpus.0 = amount,
            Kind::Cpus => self.cpus.0 = amount,
            Kind::Mem => self.mem_mib = amount,
            Kind::Disk => self.disk_mib = amount,
            Kind::Ports => self.ports = amount,
            Kind::Custom(name) if amount == 0 => drop(self.custom.remove(name)),
            Kind::Custom(name) => drop(self.custom.insert(name.to_owned(), Milli(amount))),
        }
    }

    /// The kinds that there is some of.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (Kind<'_>, u64)> {
        let built_in = Kind::BUILT_IN.into_iter().map(|kind| (kind, self.get(kind)));
        let custom = self.custom.iter().map(|(name, amount)| (Kind::Custom(name), amount.0));
        built_in.chain(custom).filter(|&(_, amount)| amount > 0)
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        (self.cpus.0 | self.mem_mib | self.gpus.0 | self.disk_mib | self.ports) == 0
            && self.custom.values().all(|amount| amount.0 == 0)
    }

    #[inline]
    pub fn fits_in(&self, available: &Resources) -> bool {
        self.cpus <= available.cpus
            && self.gpus <= available.gpus
            && self.mem_mib <= available.mem_mib
            && self.disk_mib <= available.disk_mib
            && self.ports <= available.ports
            && (self.custom.is_empty()
                || self.custom_amounts().all(|(kind, amount)| amount <= available.get(kind)))
    }

    fn custom_amounts(&self) -> impl Iterator<Item = (Kind<'_>, u64)> {
        let amounts = self.custom.iter().map(|(name, amount)| (Kind::Custom(name), amount.0));
        amounts.filter(|&(_, amount)| amount > 0)
    }

    /// Field by field, since this is the inner loop of allocation.
    #[inline]
    fn combine(&mut self, other: &Resources, step: impl Fn(u64, u64) -> u64) {
        self.cpus.0 = step(self.cpus.0, other.cpus.0);
        self.mem_mib = step(self.mem_mib, other.mem_mib);
        self.gpus.0 = step(self.gpus.0, other.gpus.0);
        self.disk_mib = step(self.disk_mib, other.disk_mib);
        self.ports = step(self.ports, other.ports);
        if !other.custom.is_empty() {
            self.combine_custom(other, &step);
        }
    }

    #[cold]
    fn combine_custom(&mut self, other: &Resources, step: &dyn Fn(u64, u64) -> u64) {
        other
            .custom_amounts()
            .for_each(|(kind, amount)| self.set(kind, step(self.get(kind), amount)));
    }

    /// The first kind of which `available` holds too little.
    pub fn shortage_in(&self, available: &Resources) -> Option<Kind<'_>> {
        self.iter().find(|&(kind, amount)| amount > available.get(kind)).map(|(kind, _)| kind)
    }

    /// How many of this fit into `available`, by sums alone.
    #[inline]
    pub fn times_in(&self, available: &Resources) -> u64 {
        let times = |kind| available.get(kind).checked_div(self.get(kind)).unwrap_or(u64::MAX);
        let built_in = times(Kind::Gpus)
            .min(times(Kind::Cpus))
            .min(times(Kind::Mem))
            .min(times(Kind::Disk))
            .min(times(Kind::Ports));
        self.custom.keys().map(|name| times(Kind::Custom(name))).fold(built_in, u64::min)
    }

    /// Changes the amount of each kind that there is some of.
    #[must_use]
    #[inline]
    pub fn map(&self, mut change: impl FnMut(Kind<'_>, u64) -> u64) -> Resources {
        let mut some = |kind, amount| if amount > 0 { change(kind, amount) } else { 0 };
        let mut changed = Resources {
            gpus: Milli(some(Kind::Gpus, self.gpus.0)),
            cpus: Milli(some(Kind::Cpus, self.cpus.0)),
            mem_mib: some(Kind::Mem, self.mem_mib),
            disk_mib: some(Kind::Disk, self.disk_mib),
            ports: some(Kind::Ports, self.ports),
            custom: BTreeMap::new(),
        };
        if !self.custom.is_empty() {
            self.custom_amounts().for_each(|(kind, amount)| changed.set(kind, some(kind, amount)));
        }
        changed
    }

    #[must_use]
    #[inline]
    pub fn times(&self, count: u64) -> Resources {
        self.map(|_, amount| amount.saturating_mul(count))
    }

    #[must_use]
    #[inline]
    pub fn plus(&self, other: &Resources) -> Resources {
        let mut sum = self.clone();
        sum += other;
        sum
    }

    #[must_use]
    #[inline]
    pub fn minus(&self, other: &Resources) -> Resources {
        let mut rest = self.clone();
        rest -= other;
        rest
    }

    /// Why no task can have this shape, if none can.
    pub fn task_shape_problem(&self) -> Option<String> {
        if self.cpus == Milli::ZERO || self.mem_mib == 0 {
            return Some(
                "a task needs some CPU and some memory: set `cpus` and `mem_mib` above 0".into(),
            );
        }
        if self.gpus > Milli::ONE && !self.gpus.is_whole() {
            return Some(format!(
                "{} GPUs cannot be given: ask for whole GPUs, or for less than 1",
                self.gpus
            ));
        }
        let bad_name =
            |name: &String| crate::names::check_word(name).err().map(|rule| (name.clone(), rule));
        let (name, rule) = self.custom.keys().find_map(bad_name)?;
        Some(format!("{} is not a valid name for a custom resource: {rule}", crate::quote(&name)))
    }
}

impl AddAssign<&Resources> for Resources {
    #[inline]
    fn add_assign(&mut self, other: &Resources) {
        self.combine(other, u64::saturating_add);
    }
}

impl SubAssign<&Resources> for Resources {
    #[inline]
    fn sub_assign(&mut self, other: &Resources) {
        self.combine(other, u64::saturating_sub);
    }
}

/// `4 GPUs, 16 CPUs and 64 GiB of memory`.
impl fmt::Display for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts: Vec<String> = self.iter().map(|(kind, amount)| kind.describe(amount)).collect();
        match parts.split_last() {
            None => f.write_str("nothing"),
            Some((only, [])) => f.write_str(only),
            Some((last, others)) => write!(f, "{} and {last}", others.join(", ")),
        }
    }
}
