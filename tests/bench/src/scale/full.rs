//! A large cluster that frameworks keep full, after the experiment in the Mesos paper (Hindman and
//! others, NSDI 2011, section 6.5), and then a failover under that load.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::cluster::Cluster;
use super::load::{Load, Plan};
use super::{Common, median_parts, wait_until};
use crate::Fleet;
use crate::report::{Bound, percentile, verdict};

/// The part of the slots that run a task in a cluster which counts as full.
const FULL: f64 = 0.98;
const IDLE_SECS: u64 = 5;
const NONE: Bound = Bound::AtMost(0.0);

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    common: Common,
    /// Of two slots each
    #[arg(long, value_name = "N", default_value_t = 50_000)]
    agents: u32,
    /// Each wants twice its share
    #[arg(long, value_name = "N", default_value_t = 200)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1000))]
    frameworks: u32,
    /// The mean length of a task
    #[arg(long, value_name = "SECONDS", default_value_t = 30.0)]
    task_secs: f64,
    #[arg(long, value_name = "N", default_value_t = 2)]
    shards: u16,
    /// How long each run is measured
    #[arg(long, value_name = "SECONDS", default_value_t = 30)]
    secs: u64,
    #[arg(long)]
    no_failover: bool,
    /// No gangs, no preemptible tasks and no quotas
    #[arg(long)]
    plain: bool,
    /// Three NATS servers and two Tender servers. Each agent has its own TLS connection and permissions
    #[arg(long)]
    secured: bool,
}

/// Each figure with its name, and its target if it has one.
#[derive(Default)]
struct Run {
    figures: Vec<(&'static str, f64, Option<Bound>)>,
    cpu: Vec<(String, f64)>,
}

impl Run {
    fn note(&mut self, what: &'static str, figure: f64, target: impl Into<Option<Bound>>) {
        eprintln!("  {what}: {figure:.3}");
        self.figures.push((what, figure, target.into()));
    }
}

pub fn run(options: &Options) -> Result<()> {
    let runs = (1..=options.common.runs).map(|number| {
        eprintln!("run {number}");
        measure(options)
    });
    let runs = runs.collect::<Result<Vec<_>>>()?;
    let Options { agents, frameworks, .. } = options;
    println!(
        "{agents} agents, {frameworks} frameworks, median of {} runs [least, most]",
        runs.len()
    );
    for (at, &(what, _, target)) in runs.iter().take(1).flat_map(|it| it.figures.iter().enumerate())
    {
        let samples = || runs.iter().map(|run| run.figures[at].1);
        // What must never happen is judged by the worst run.
        let figure = percentile(samples(), if target == Some(NONE) { 100 } else { 50 });
        let line = target.map_or(format!("{what}: {figure:.2}"), |it| verdict(what, figure, it));
        println!("  {line} [{:.2}, {:.2}]", percentile(samples(), 0), percentile(samples(), 100));
    }
    println!("  percent of a core: {}", median_parts(runs.iter().map(|it| &it.cpu)));
    Ok(())
}

fn measure(options: &Options) -> Result<Run> {
    let Options { agents, frameworks, task_secs, .. } = *options;
    let mut run = Run::default();
    let tender = options.common.tender()?;
    let mut cluster = match options.secured {
        true => Cluster::secured(&tender, options.shards, agents)?,
        false => Cluster::start(&tender, options.shards)?,
    };
    let (began, empty, empty_nats) = (Instant::now(), cluster.server_kib()?, cluster.nats_kib()?);
    let fleet = cluster.add_agents(agents, options.common.connections)?;
    run.note("seconds until all new agents are listed", began.elapsed().as_secs_f64(), None);
    let (began, cpu) = (Instant::now(), cluster.cpu_times()?);
    std::thread::sleep(Duration::from_secs(options.secs.min(IDLE_SECS)));
    let percent = |part: &str, cpu: &[(String, f64)]| {
        let secs = cpu.iter().filter(|(name, _)| name.contains(part)).map(|(_, secs)| secs);
        100.0 * secs.sum::<f64>() / began.elapsed().as_secs_f64()
    };
    let cpu = cluster.cpu_since(&cpu)?;
    run.note("percent of a core for all shards when idle", percent("shard", &cpu), None);
    run.note("percent of a core for NATS when idle", percent("NATS", &cpu), None);
    let each = (cluster.server_kib()? - empty) / f64::from(agents);
    run.note("server KiB for each idle agent", each, Bound::Under(10.0));
    let each = (cluster.nats_kib()? - empty_nats) / f64::from(agents);
    run.note("NATS KiB for each idle agent", each, None);

    let share = (2 * agents).div_ceil(frameworks);
    let plan = Plan {
        frameworks,
        wants: 2 * share,
        task_secs,
        under_way: share,
        is_mixed: !options.plain,
    };
    let (began, load) = (Instant::now(), Load::start(&cluster.connection, plan)?);
    let load = wait_until(load, "the cluster is full", || fullness(&fleet, options) >= FULL)?;
    run.note("seconds to fill", began.elapsed().as_secs_f64(), None);
    // Tasks that were launched late in the filling end late, so the rate is low at first.
    std::thread::sleep(Duration::try_from_secs_f64(task_secs / 3.0)?);
    let mut load = keep_full(&mut run, &cluster, &fleet, load, options)?;
    cluster.show_warnings()?;
    if !options.no_failover {
        if options.secured {
            load = lose_nats(&mut run, &mut cluster, &fleet, load, options)?;
        }
        let outcome = fail_over(&mut run, &mut cluster, &fleet, load, options);
        cluster.show_warnings()?;
        load = outcome?;
    }
    load.stop()?;
    Ok(run)
}

fn fullness(fleet: &Fleet, options: &Options) -> f64 {
    fleet.slots().busy() as f64 / f64::from(2 * options.agents)
}

/// Watches until then.
fn least_fullness(fleet: &Fleet, options: &Options, until: Instant) -> f64 {
    let mut least = 1f64;
    while Instant::now() < until {
        least = least.min(fullness(fleet, options));
        std::thread::sleep(Duration::from_millis(100));
    }
    least
}

fn inactive_agents(cluster: &Cluster, options: &Options) -> Result<f64> {
    Ok(f64::from(options.agents) - cluster.active_agents()? as f64)
}

fn keep_full(
    run: &mut Run,
    cluster: &Cluster,
    fleet: &Fleet,
    load: Load,
    options: &Options,
) -> Result<Load> {
    let (tally, slots) = (load.tally.clone(), fleet.slots());
    let (began, started, cpu) = (Instant::now(), slots.started.load(Relaxed), cluster.cpu_times()?);
    let kinds = [&slots.in_gangs, &slots.preemptible, &tally.preempted];
    let before = kinds.map(|count| count.load(Relaxed));
    slots.gaps.start();
    tally.overheads.start();
    tally.is_probing.store(true, Relaxed);
    let emptiest = least_fullness(fleet, options, began + Duration::from_secs(options.secs));
    tally.is_probing.store(false, Relaxed);
    let took = began.elapsed().as_secs_f64();
    let started = (slots.started.load(Relaxed) - started) as f64;
    run.note("tasks a second", started / took, None);
    let names = ["percent of those in gangs", "percent preemptible", "percent preempted"];
    for ((name, count), before) in names.into_iter().zip(kinds).zip(before) {
        run.note(name, 100.0 * (count.load(Relaxed) - before) as f64 / started, None);
    }
    run.cpu = cluster.cpu_since(&cpu)?;
    run.cpu.iter_mut().for_each(|(_, secs)| *secs *= 100.0 / took);
    slots.are_gaps_wanted.store(true, Relaxed);
    let hosts = u32::from(options.common.connections).min(options.agents);
    let load =
        wait_until(load, "open gaps are counted", || slots.hosts_counted.load(Relaxed) == hosts)?;
    let gaps = slots.gaps.stop();
    let load = wait_until(load, "every probe has ended", || tally.open_probes.load(Relaxed) == 0)?;
    let overheads = tally.overheads.stop();

    let under_a_second = Bound::Under(1000.0);
    let millis = |samples: &[f64], percent| 1e3 * percentile(samples.iter().copied(), percent);
    run.note("least percent of slots in use", 100.0 * emptiest, None);
    run.note("ms from a task's end to the next in its slot, p50", millis(&gaps, 50), None);
    run.note(
        "ms from a task's end to the next in its slot, p99",
        millis(&gaps, 99),
        under_a_second,
    );
    run.note("ms of overhead for a new framework's task, p50", millis(&overheads, 50), None);
    run.note(
        "ms of overhead for a new framework's task, p99",
        millis(&overheads, 99),
        under_a_second,
    );
    run.note("tasks called unreachable", tally.unreachable.swap(0, Relaxed) as f64, NONE);
    run.note("tasks that did not finish", tally.take_failures() as f64, NONE);
    run.note("calls that failed", tally.failed_calls.swap(0, Relaxed) as f64, NONE);
    run.note("agents not listed as active", inactive_agents(cluster, options)?, NONE);
    run.note("server MiB when full", cluster.server_kib()? / 1024.0, None);
    run.note("NATS MiB when full", cluster.nats_kib()? / 1024.0, None);
    Ok(load)
}

/// Kills one NATS server for good, so that a third of the agents connect anew.
fn lose_nats(
    run: &mut Run,
    cluster: &mut Cluster,
    fleet: &Fleet,
    load: Load,
    options: &Options,
) -> Result<Load> {
    let (tally, killed) = (load.tally.clone(), Instant::now());
    cluster.nats.remove(0).kill()?;
    let watched_until = killed + Duration::try_from_secs_f64(options.task_secs)?;
    let emptiest = least_fullness(fleet, options, watched_until);
    let load = wait_until(load, "the cluster is full again", || fullness(fleet, options) >= FULL)?;
    let missing = inactive_agents(cluster, options)?;
    run.note("NATS dies: least percent of slots in use", 100.0 * emptiest, None);
    run.note("NATS dies: agents not listed as active", missing, NONE);
    run.note(
        "NATS dies: tasks called unreachable",
        tally.unreachable.swap(0, Relaxed) as f64,
        NONE,
    );
    // A launch that was on its way through that server is lost, and never starts.
    run.note("NATS dies: tasks that did not finish", tally.take_failures() as f64, None);
    Ok(load)
}

fn fail_over(
    run: &mut Run,
    cluster: &mut Cluster,
    fleet: &Fleet,
    load: Load,
    options: &Options,
) -> Result<Load> {
    let (tally, killed) = (load.tally.clone(), Instant::now());
    cluster.kill_server()?;
    // Not before, since answers of the old server may still be on their way.
    tally.served().clear();
    let load = wait_until(load, "offers resume", || !tally.served().is_empty())?;
    let took = killed.elapsed().as_secs_f64();
    run.note("failover: seconds until offers resume", took, Bound::AtMost(5.0));
    let most = (options.frameworks as usize).div_ceil(2);
    let load = wait_until(load, "most frameworks launch", || tally.served().len() >= most)?;
    run.note(
        "failover: seconds until most frameworks launch",
        killed.elapsed().as_secs_f64(),
        None,
    );
    let load = wait_until(load, "the cluster is full again", || fullness(fleet, options) >= FULL)?;
    run.note("failover: seconds until full again", killed.elapsed().as_secs_f64(), None);
    // Unreachable and lost tasks take a while to show.
    let watched_for = Duration::try_from_secs_f64(options.task_secs)?;
    std::thread::sleep(watched_for.saturating_sub(killed.elapsed()));
    let missing = inactive_agents(cluster, options)?;
    run.note("failover: agents not listed as active", missing, NONE);
    run.note("failover: tasks called unreachable", tally.unreachable.load(Relaxed) as f64, NONE);
    run.note("failover: tasks that did not finish", tally.take_failures() as f64, NONE);
    Ok(load)
}
