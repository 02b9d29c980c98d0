//! The `tender-sim` command.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Parser;
use tender_sim::pack::{Packing, Placement, pack, read_csv};

/// Runs Tender's real cores on a simulated clock and network.
#[derive(Parser)]
#[command(version)]
enum Command {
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
    let Command::Pack { nodes, pods, seed, shards, placements } = Command::parse();
    let (nodes, pods) = (read_csv(&nodes)?, read_csv(&pods)?);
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
