//! The `tender-sim` command.

use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use tender_sim::faults::{self, Tally};
use tender_sim::pack::{Packing, Placement, pack, read_csv};
use tender_sim::replay::{self, Job, Start};

/// Runs Tender's real cores on a simulated clock and network.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Runs clusters through seeded faults and then a quiet phase, and checks the guarantees throughout.
    Faults {
        #[arg(long, value_name = "N", default_value_t = 0)]
        first: u64,
        /// How many seeds to run.
        #[arg(long, value_name = "N", default_value_t = 200)]
        seeds: u64,
        /// Print every message and fault on stderr.
        #[arg(long)]
        trace: bool,
    },
    /// Places the pods of a GPU trace one by one, and prints how much of the GPUs they got.
    Pack {
        /// With the columns sn, cpu_milli, memory_mib, gpu and model.
        #[arg(long, value_name = "CSV")]
        nodes: PathBuf,
        /// With the columns name, cpu_milli, memory_mib, num_gpu, gpu_milli and, if it has one, gpu_spec.
        #[arg(long, value_name = "CSV")]
        pods: PathBuf,
        #[arg(long, value_name = "N", default_value_t = 0)]
        seed: u64,
        #[arg(long, value_name = "N", default_value_t = 4, value_parser = clap::value_parser!(u16).range(1..=256))]
        shards: u16,
        /// Where to list every arrival, in order, as pod,node,gpus.
        #[arg(long, value_name = "CSV")]
        placements: Option<PathBuf>,
    },
    /// Replays a trace of jobs on machines of 8 GPUs, and prints how long they waited.
    Replay {
        /// With the columns job, user, submit_s, duration_s and gpus.
        #[arg(long, value_name = "CSV")]
        jobs: PathBuf,
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=100_000))]
        machines: u32,
        /// Where to list every job as job,start_s,machines,earliest_s,latest_s.
        #[arg(long, value_name = "CSV")]
        starts: Option<PathBuf>,
        #[arg(long, value_name = "N", default_value_t = 0)]
        seed: u64,
        #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..=256))]
        shards: u16,
    },
}

fn write_starts(path: &Path, jobs: &[Job], starts: &[Start]) -> Result<()> {
    let mut out = csv::Writer::from_path(path)?;
    out.write_record(["job", "start_s", "machines", "earliest_s", "latest_s"])?;
    for (job, Start { at, machines, earliest, latest }) in jobs.iter().zip(starts) {
        let machines: Vec<_> = machines.iter().map(u32::to_string).collect();
        out.serialize((&job.job, at, machines.join("|"), earliest, latest))?;
    }
    Ok(out.flush()?)
}

fn write_placements(path: &Path, packing: &Packing<'_>) -> Result<()> {
    let mut out = csv::Writer::from_path(path)?;
    out.write_record(["pod", "node", "gpus"])?;
    for Placement { pod, place } in &packing.placements {
        let (node, gpus) = place.clone().unwrap_or_default();
        out.write_record([
            &pod.name,
            &node,
            &gpus.iter().map(u32::to_string).collect::<Vec<_>>().join("|"),
        ])?;
    }
    Ok(out.flush()?)
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Faults { first, seeds, trace } => {
            run_faults(first..first.saturating_add(seeds), trace)
        }
        Command::Pack { nodes, pods, seed, shards, placements } => {
            run_pack(&nodes, &pods, seed, shards, placements)
        }
        Command::Replay { jobs, machines, starts: path, seed, shards } => {
            let jobs = read_csv(&jobs)?;
            let starts = replay::replay(&jobs, machines, shards, seed)?;
            if let Some(path) = path {
                write_starts(&path, &jobs, &starts)
                    .with_context(|| format!("cannot write {}", path.display()))?;
            }
            Ok(writeln!(std::io::stdout(), "{}", replay::summary(&jobs, &starts))?)
        }
    }
}

fn run_faults(seeds: Range<u64>, trace: bool) -> Result<()> {
    let (mut out, mut tally, mut failed) = (std::io::stdout().lock(), Tally::new(), 0);
    for seed in seeds.clone() {
        if let Err(violation) = faults::run(seed, trace, &mut tally) {
            writeln!(out, "seed {seed}: {violation:#}")?;
            failed += 1;
        }
    }
    tally.iter().try_for_each(|(what, count)| writeln!(out, "{count:>12} {what}"))?;
    ensure!(failed == 0, "{failed} of {} seeds broke a guarantee", seeds.count());
    Ok(writeln!(out, "all {} seeds kept every guarantee", seeds.count())?)
}

fn run_pack(
    nodes: &Path,
    pods: &Path,
    seed: u64,
    shards: u16,
    placements: Option<PathBuf>,
) -> Result<()> {
    let (nodes, pods) = (read_csv(nodes)?, read_csv(pods)?);
    let packing = pack(&nodes, &pods, shards, seed)?;
    if let Some(path) = placements {
        write_placements(&path, &packing)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    let mut out = std::io::stdout().lock();
    writeln!(out, "{} pods arrived for {} GPUs", packing.placements.len(), packing.gpus / 1000)?;
    for load in [100, 130] {
        let figures = packing.at_load(load);
        let cpu_only =
            figures.cpu_only_placed.map(|placed| format!(", {placed:.2}% of CPU-only pods placed"));
        writeln!(
            out,
            "at {load}% load: {:.2}% of GPUs allocated{}",
            figures.gpus_allocated,
            cpu_only.unwrap_or_default()
        )?;
    }
    Ok(())
}
