//! How a step's tasks are spread over the nodes of its job, and what share of each they take.

use anyhow::{Context, Result, bail, ensure};
use bus_schema::quote;

use crate::getopt::Given;
use crate::request::export::Variables;
use crate::request::place::hosts;
use crate::request::shape::Asked;
use crate::units;

/// The options that a step has from its job, unless it names its own.
#[rustfmt::skip]
const OF_THE_JOB: [(&str, &str); 4] = [
    ("cpus-per-task", "SLURM_CPUS_PER_TASK"), ("gpus-per-task", "SLURM_GPUS_PER_TASK"),
    ("cpus-per-gpu", "SLURM_CPUS_PER_GPU"), ("ntasks-per-node", "SLURM_NTASKS_PER_NODE"),
];

/// What a step has on one node.
#[derive(Debug, PartialEq)]
pub struct Part {
    pub ranks: Vec<u32>,
    /// This and the next are all of the job's there, if left out.
    pub cpus: Option<u32>,
    pub gpus: Option<u32>,
}

#[derive(Debug, PartialEq)]
pub struct Plan {
    /// The places among the job's nodes of those that it may use. It takes the first that have room.
    pub candidates: Vec<usize>,
    pub parts: Vec<Part>,
    pub overlaps: bool,
    pub gpus_per_task: Option<u32>,
    pub has_pmi: bool,
}

impl Plan {
    /// `job` are the job's variables, and it has so many CPUs and GPUs on each of `nodes`.
    pub fn new(
        given: &Given,
        job: &Variables,
        nodes: &[&str],
        (cpus, gpus): (u32, u32),
    ) -> Result<Self> {
        let (candidates, named) = candidates(given, nodes)?;
        let is_launcher = given.has("external-launcher");
        let names_gpus =
            given.last_of(&["gres", "gpus", "gpus-per-node", "gpus-per-task"]).is_some();
        let mut whole = given.clone();
        for (option, name) in OF_THE_JOB.into_iter().filter(|_| !is_launcher) {
            let is_replaced = given.has(option)
                || (option == "gpus-per-task" && names_gpus)
                || (option == "ntasks-per-node" && given.has("ntasks"));
            whole
                .options
                .extend(job.get(name).filter(|_| !is_replaced).map(|it| (option, it.clone())));
        }
        let mut asked = Asked::read(&whole)?;
        if asked.tasks.is_none() && asked.tasks_per_node.is_none() && !is_launcher {
            asked.tasks = job.get("SLURM_NTASKS").map(|it| units::count(it)).transpose()?;
        }
        let usable = candidates.len() as u32;
        let (least, most) = asked.nodes.unwrap_or((1, if named > 0 { named } else { usable }));
        ensure!(least <= usable, "it needs {least} nodes, and can use {usable} of the job's");
        let for_tasks = asked.tasks.map(|all| all.div_ceil(asked.tasks_per_node.unwrap_or(1)));
        let count = most.min(usable).min(for_tasks.unwrap_or(u32::MAX).max(least));
        let layout = asked.layout(count.min(asked.tasks.unwrap_or(u32::MAX)))?;
        let most_tasks = bus_schema::v1::MAX_STEP_TASKS;
        ensure!(layout[0] as usize <= most_tasks, "a node runs at most {most_tasks} tasks");

        let is_exact = ["exact", "exclusive", "cpus-per-task"].iter().any(|it| given.has(it))
            && !given.has("whole");
        let part = |ranks: Vec<u32>| {
            let own_gpus = asked.gpus_on_node(ranks.len() as u32, layout.len() as u32);
            let own_cpus = asked.cpus_on_node(ranks.len() as u32, own_gpus.unwrap_or(gpus));
            ensure!(
                own_cpus <= cpus || is_launcher,
                "More processors requested than permitted: {own_cpus} on a node, where the job has {cpus}"
            );
            if let Some(count) = own_gpus.filter(|&count| count > gpus) {
                bail!(
                    "Invalid generic resource (gres) specification: {count} GPUs on a node, where the job has {gpus}"
                );
            }
            // All of the job's may be less than whole ones.
            Ok(Part {
                ranks,
                cpus: Some(own_cpus).filter(|&it| is_exact && it < cpus),
                gpus: own_gpus,
            })
        };
        let is_cyclic = given.parsed("distribution", is_cyclic)?.unwrap_or(false);
        let is_bound = given.parsed("gpu-bind", is_bound)?.unwrap_or(true);
        let has_pmi = match given.get("mpi") {
            None => !is_launcher && layout.iter().sum::<u32>() > 1,
            Some("none") => false,
            Some("pmi2") => true,
            Some(other) => bail!(
                "Tender does not support --mpi={}: it has pmi2, for MPICH. Start Open MPI programs with mpirun",
                quote(other)
            ),
        };
        Ok(Self {
            candidates,
            parts: ranks(&layout, is_cyclic).into_iter().map(part).collect::<Result<_>>()?,
            overlaps: is_launcher || given.has("overlap"),
            gpus_per_task: whole
                .parsed("gpus-per-task", units::gpus)?
                .map(|it| it.1)
                .filter(|_| is_bound),
            has_pmi,
        })
    }

    pub fn layout(&self) -> Vec<u32> {
        self.parts.iter().map(|part| part.ranks.len() as u32).collect()
    }
}

/// With how many are named.
fn candidates(given: &Given, nodes: &[&str]) -> Result<(Vec<usize>, u32)> {
    let is_node = |host: &str, node: &str| host == node || host.split('.').next() == Some(node);
    let (named, excluded) = (hosts(given, "nodelist")?, hosts(given, "exclude")?);
    let mut first = Vec::new();
    for host in &named {
        let place = nodes.iter().position(|node| is_node(host, node));
        first
            .push(place.with_context(|| format!("{} is not one of the job's nodes", quote(host)))?);
    }
    let skipped = given.parsed("relative", units::number)?.unwrap_or(0) as usize;
    let is_usable = |place: &usize| !excluded.iter().any(|host| is_node(host, nodes[*place]));
    let others = (skipped..nodes.len()).filter(|place| !first.contains(place));
    let more = given
        .parsed("nodes", units::count_range)?
        .map_or(0, |it| (it.0 as usize).saturating_sub(named.len()));
    let taken = if named.is_empty() { usize::MAX } else { more };
    let mut all: Vec<_> = others
        .filter(is_usable)
        .take(taken)
        .chain(first.iter().copied().filter(is_usable))
        .collect();
    // Steps take nodes in one order, so they never wait for each other in a ring.
    all.sort_unstable();
    all.dedup();
    let count = if named.is_empty() { 0 } else { all.len() as u32 };
    Ok((all, count))
}

fn is_cyclic(distribution: &str) -> Result<bool> {
    match distribution.split([':', ',']).next().unwrap_or_default().to_lowercase().as_str() {
        "cyclic" => Ok(true),
        "block" | "*" | "" | "pack" | "nopack" => Ok(false),
        _ => bail!("Tender supports block and cyclic"),
    }
}

/// Whether each task is told of its own GPUs alone.
fn is_bound(binding: &str) -> Result<bool> {
    match binding.trim_start_matches("verbose,").split(':').next().unwrap_or_default() {
        "none" | "closest" => Ok(false),
        "per_task" => Ok(true),
        _ => bail!("Tender does not support that: give --gpus-per-task"),
    }
}

fn ranks(layout: &[u32], is_cyclic: bool) -> Vec<Vec<u32>> {
    let (nodes, mut next) = (layout.len() as u32, 0);
    let of_node = |(node, &count): (u32, &u32)| {
        next += count;
        (0..count).map(|at| if is_cyclic { node + at * nodes } else { next - count + at }).collect()
    };
    (0..).zip(layout).map(of_node).collect()
}
