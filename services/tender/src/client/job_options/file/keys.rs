//! The keys of a job file, and what a mistaken one may have meant.

use std::fmt;

use anyhow::{Result, bail};
use bus_schema::quote;
use clap::{ArgAction, Args};

use super::JobOptions;

/// What other schedulers call things.
const OTHER_NAMES: [(&str, &str); 14] = [
    ("args", "command"),
    ("chdir", "workdir"),
    ("cmd", "command"),
    ("cores", "cpus"),
    ("cwd", "workdir"),
    ("dependency", "after"),
    ("gres", "gpus"),
    ("job-name", "name"),
    ("nodes", "gang"),
    ("partition", "constraint"),
    ("ram", "mem"),
    ("script", "command"),
    ("stdout", "output"),
    ("walltime", "time"),
];
/// On Jaro's scale, from 0 to 1.
const ALIKE: f64 = 0.72;

#[derive(Debug, Clone, PartialEq)]
pub struct Key {
    name: String,
    takes_list: bool,
    is_flag: bool,
}

impl Key {
    fn all() -> Vec<Self> {
        let options = JobOptions::augment_args(clap::Command::new(""));
        let key = |option: &clap::Arg| {
            Some(Self {
                name: option.get_long().or(option.is_last_set().then_some("command"))?.to_owned(),
                takes_list: matches!(option.get_action(), ArgAction::Append),
                is_flag: option.is_require_equals_set(),
            })
        };
        options.get_arguments().filter_map(key).collect()
    }

    /// `gpu_model` is `gpu-model`, and a list of constraints or volumes may be called that.
    pub fn named(written: &str) -> Result<Self> {
        let (all, name) = (Self::all(), written.replace('_', "-"));
        let name = match name.as_str() {
            "constraints" => "constraint",
            "volumes" => "volume",
            name => name,
        };
        if let Some(key) = all.iter().find(|key| key.name == name) {
            return Ok(key.clone());
        }
        let names: Vec<&str> = all.iter().map(Self::name).collect();
        match likely(name.to_lowercase().trim_start_matches('-'), &names) {
            Some(meant) => bail!("the key {} is unknown: did you mean `{meant}`?", quote(written)),
            None => bail!(
                "the key {} is unknown: use these, outside any [section]: {}",
                quote(written),
                names.join(", ")
            ),
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn takes_list(&self) -> bool {
        self.takes_list
    }

    pub fn is_flag(&self) -> bool {
        self.is_flag
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

fn likely<'a>(written: &str, names: &[&'a str]) -> Option<&'a str> {
    let other = OTHER_NAMES.iter().find(|(other, _)| *other == written).map(|&(_, name)| name);
    let slip = names.iter().find(|name| strsim::damerau_levenshtein(written, name) <= 1);
    let longer = || names.iter().find(|name| written.starts_with(**name));
    let nearest = || {
        let scored = names.iter().map(|name| (strsim::jaro(written, name), name));
        scored.filter(|(score, _)| *score > ALIKE).max_by(|a, b| a.0.total_cmp(&b.0)).map(|it| it.1)
    };
    let exact = names.iter().find(|name| **name == written);
    other.or(exact.or(slip).or_else(longer).or_else(nearest).copied())
}
