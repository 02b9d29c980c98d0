//! Whole task lifecycles per second, at several shard counts.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::cluster::Cluster;
use super::load::{Load, Plan};
use super::{Common, median_parts, wait_until};
use crate::nats::Nats;
use crate::report::{Bound, median, verdict};

const ROUND_TRIPS: u32 = 3000;

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    common: Common,
    /// Of two slots each
    #[arg(long, value_name = "N", default_value_t = 10_000)]
    agents: u32,
    #[arg(long, value_name = "N", default_value_t = 20)]
    frameworks: u32,
    /// How many tasks each framework wants at once. They take no time
    #[arg(long, value_name = "N", default_value_t = 100)]
    wants: u32,
    #[arg(long, value_name = "N,...", value_delimiter = ',', default_value = "1,2,4,8")]
    shards: Vec<u16>,
    /// How long each run is measured
    #[arg(long, value_name = "SECONDS", default_value_t = 4)]
    secs: u64,
}

struct Run {
    round_trips: f64,
    lifecycles: f64,
    /// In microseconds for each task.
    cpu: Vec<(String, f64)>,
}

pub fn run(options: &Options) -> Result<()> {
    let mut runs: Vec<Vec<Run>> = options.shards.iter().map(|_| Vec::new()).collect();
    for _ in 0..options.common.runs {
        for (&shards, runs) in options.shards.iter().zip(&mut runs) {
            let run = measure(options, shards)?;
            eprintln!(
                "{shards} shards: {:.0} tasks/s, {:.0} round trips/s",
                run.lifecycles, run.round_trips
            );
            runs.push(run);
        }
    }
    for (shards, runs) in options.shards.iter().zip(&runs) {
        println!("{} agents, {shards} shards, median of {} runs", options.agents, runs.len());
        println!("  task lifecycles a second: {:.0}", median(runs.iter().map(|it| it.lifecycles)));
        println!(
            "  bare serial round trips a second: {:.0}",
            median(runs.iter().map(|it| it.round_trips))
        );
        let ratio = median(runs.iter().map(|it| it.lifecycles / it.round_trips));
        println!("  {}", verdict("lifecycles for each round trip", ratio, Bound::AtLeast(0.5)));
        println!("  CPU µs for each task: {}", median_parts(runs.iter().map(|it| &it.cpu)));
    }
    Ok(())
}

fn measure(options: &Options, shards: u16) -> Result<Run> {
    let nats = Nats::start()?;
    // Before the agents join, since their heartbeats would slow it and flatter the ratio.
    let round_trips = 1.0 / nats.round_trip(ROUND_TRIPS)?.as_secs_f64();
    let cluster = Cluster::on(nats, &options.common.tender()?, shards)?;
    let fleet = cluster.add_agents(options.agents, options.common.connections)?;
    let Options { frameworks, wants, .. } = *options;
    let plan = Plan { frameworks, wants, task_secs: 0.0, under_way: 0, is_mixed: false };
    let load = Load::start(&cluster.connection, plan)?;
    let tally = load.tally.clone();
    let warm = 3 * u64::from(frameworks) * u64::from(wants);
    let load =
        wait_until(load, "the first tasks have finished", || tally.finished.load(Relaxed) >= warm)?;

    // Agents count too, so that an update which came twice cannot raise the figure.
    let counts = || [tally.finished.load(Relaxed), fleet.slots().started.load(Relaxed)];
    let (began, before, cpu_before) = (Instant::now(), counts(), cluster.cpu_times()?);
    std::thread::sleep(Duration::from_secs(options.secs));
    let (took, after, mut cpu) = (began.elapsed(), counts(), cluster.cpu_since(&cpu_before)?);
    load.stop()?;
    cluster.show_warnings()?;
    let tasks = (after[0] - before[0]).min(after[1] - before[1]) as f64;
    let mishaps =
        [tally.take_failures(), tally.unreachable.load(Relaxed), tally.failed_calls.load(Relaxed)];
    ensure!(mishaps == [0; 3], "failed tasks, unreachable tasks and failed calls: {mishaps:?}");
    ensure!(tasks > 0.0, "no task finished");
    cpu.iter_mut().for_each(|(_, secs)| *secs *= 1e6 / tasks);
    Ok(Run { round_trips, lifecycles: tasks / took.as_secs_f64(), cpu })
}
