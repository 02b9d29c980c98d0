//! Denies every device but a few harmless ones, the operator's extras and the task's GPUs.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt;
use std::fs::OpenOptions;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use super::{Confinement, bpf, extra_devices, file};
use crate::error::During;
use crate::{HostError, gpu};

/// A character device that may be opened. No minor means all of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rule {
    pub major: u32,
    pub minor: Option<u32>,
}

impl Rule {
    pub const fn one(major: u32, minor: u32) -> Self {
        Self { major, minor: Some(minor) }
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.minor {
            Some(minor) => write!(f, "c {}:{minor} rwm", self.major),
            None => write!(f, "c {}:* rwm", self.major),
        }
    }
}

pub(super) const HARMLESS: [Rule; 8] = [
    Rule::one(1, 3),                  // null
    Rule::one(1, 5),                  // zero
    Rule::one(1, 7),                  // full
    Rule::one(1, 8),                  // random
    Rule::one(1, 9),                  // urandom
    Rule::one(5, 0),                  // tty
    Rule::one(5, 2),                  // ptmx
    Rule { major: 136, minor: None }, // pts/*
];

/// All that is granted beyond the harmless, and those of them that are for GPUs.
pub(super) fn rules_for(confinement: &Confinement) -> Result<(Vec<Rule>, Vec<Rule>), HostError> {
    let numbers = gpu::nodes::needed_for(&confinement.gpu_minors)?;
    let gpus: Vec<_> = numbers.iter().map(|&(major, minor)| Rule::one(major, minor)).collect();
    let mut granted = [&gpus[..], &extra_devices::rules(&confinement.extra_devices)?].concat();
    granted.retain(|rule| !HARMLESS.contains(rule));
    granted.sort();
    granted.dedup();
    Ok((granted, gpus))
}

/// Writes v1 rules. Denying comes first, because v1 cannot carve a hole in an allowed range.
pub(super) fn write_rules(
    dir: &Path,
    granted: &[Rule],
    promised: &[Rule],
) -> Result<(), HostError> {
    file::write("deny the cgroup all devices", &dir.join("devices.deny"), "a")?;
    let (action, path) = ("allow the cgroup a device", dir.join("devices.allow"));
    let mut allow = OpenOptions::new().write(true).open(&path).during_at(action, &path)?;
    let mut expected = Vec::new();
    for rule in HARMLESS.iter().chain(granted) {
        let line = rule.to_string();
        match allow.write_all(line.as_bytes()).during_at(action, &path) {
            Ok(()) => expected.push(line),
            // A cgroup above ours denies it, and no task was promised it.
            Err(error) if error.is(libc::EPERM) && !promised.contains(rule) => {}
            Err(error) => return Err(error.with_value(line)),
        }
    }
    let (action, path) = ("check the cgroup's device rules", dir.join("devices.list"));
    let listed = file::read(action, &path)?;
    if listed.lines().eq(&expected) {
        return Ok(());
    }
    let cause = format!("the kernel shows {listed:?} instead");
    Err(HostError::new(action, cause).at(path).with_value(expected.join(", ")))
}

const MAX_CACHED_FILTERS: usize = 64;

/// v2 device programs, by the devices that they grant. Loading one costs more than a launch.
#[derive(Default)]
pub(super) struct Filters(BTreeMap<Vec<Rule>, OwnedFd>);

impl Filters {
    pub fn attach(&mut self, dir: &Path, granted: &[Rule]) -> Result<(), HostError> {
        if self.0.len() >= MAX_CACHED_FILTERS && !self.0.contains_key(granted) {
            // Cgroups keep their own reference.
            self.0.pop_last();
        }
        let program = match self.0.entry(granted.to_vec()) {
            Entry::Occupied(cached) => cached.into_mut(),
            Entry::Vacant(slot) => {
                let program = bpf::load(&[&HARMLESS, granted].concat());
                slot.insert(program.during("load the cgroup's BPF device filter")?)
            }
        };
        let action = "attach the cgroup's BPF device filter";
        let cgroup = std::fs::File::open(dir).during_at(action, dir)?;
        bpf::attach(cgroup.as_fd(), program.as_fd()).during_at(action, dir)?;
        match bpf::count_attached(cgroup.as_fd()).during_at(action, dir)? {
            0 => Err(HostError::new(action, "the kernel shows no filter there").at(dir)),
            _ => Ok(()),
        }
    }
}
