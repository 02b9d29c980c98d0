//! Benchmarks of a real server on a real NATS, with emulated agents and frameworks.

mod cluster;
pub mod full;
pub mod history;
mod load;
pub mod queue;
pub mod throughput;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use self::load::{Load, Tally};
use crate::report::median;

const PATIENCE: Duration = Duration::from_secs(90);
const TELL_EVERY: Duration = Duration::from_secs(5);
const CHECK_EVERY: Duration = Duration::from_millis(10);

#[derive(Debug, clap::Args)]
struct Common {
    /// The program to measure [default: the `tender` beside this one]
    #[arg(long, value_name = "PATH")]
    tender: Option<PathBuf>,
    #[arg(long, value_name = "N", default_value_t = 5)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// How many the agents share. On one they share a subscription too
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=256))]
    connections: u16,
}

impl Common {
    fn tender(&self) -> Result<PathBuf> {
        let beside = std::env::current_exe()?.with_file_name("tender");
        let tender = self.tender.clone().unwrap_or(beside);
        ensure!(
            tender.is_file(),
            "{} does not exist: build it, or pass --tender",
            tender.display()
        );
        Ok(tender)
    }
}

/// Gives the load back, unless it has failed meanwhile.
fn wait_until(load: Load, what: &str, holds: impl Fn() -> bool) -> Result<Load> {
    let (began, mut told) = (Instant::now(), Instant::now());
    while !holds() {
        if told.elapsed() > TELL_EVERY {
            told = Instant::now();
            let Tally { accepted, finished, .. } = &*load.tally;
            eprintln!("  waiting until {what}: {accepted:?} tasks accepted, {finished:?} finished");
        }
        if load.has_failed() || began.elapsed() > PATIENCE {
            load.stop()?;
            bail!("waited {PATIENCE:?} in vain until {what}");
        }
        std::thread::sleep(CHECK_EVERY);
    }
    Ok(load)
}

/// Every run has the same parts, in the same order.
fn median_parts<'a>(runs: impl Iterator<Item = &'a Vec<(String, f64)>> + Clone) -> String {
    let names = runs.clone().take(1).flatten().map(|(name, _)| name).enumerate();
    let part =
        |(at, name): (usize, _)| format!("{name} {:.1}", median(runs.clone().map(|run| run[at].1)));
    names.map(part).collect::<Vec<_>>().join(", ")
}
