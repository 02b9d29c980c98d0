//! How many nodes a job has, and how many tasks, CPUs and GPUs and how much memory on each.

use anyhow::{Context, Result, bail, ensure};
use bus_schema::limits::MAX_GANG;
use bus_schema::{Milli, Resources, quote};
use tender_cli::values::DEFAULT_MIB_PER_CPU;

use crate::getopt::Given;
use crate::units;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Gpus {
    InAll(u32),
    PerNode(u32),
    PerTask(u32),
}

/// What the options say of a job's or a step's size.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Asked {
    /// The least and the most.
    pub nodes: Option<(u32, u32)>,
    pub tasks: Option<u32>,
    pub tasks_per_node: Option<u32>,
    pub cpus_per_task: Option<u32>,
    cpus_per_gpu: Option<u32>,
    least_cpus: u32,
    pub gpus: Option<Gpus>,
    pub gpu_model: Option<String>,
    /// Which of the three options, and how much.
    pub memory: Option<(&'static str, u64)>,
    pub overcommits: bool,
    others: Resources,
}

impl Asked {
    pub fn read(given: &Given) -> Result<Self> {
        let mut asked = Self {
            nodes: given.parsed("nodes", units::count_range)?,
            tasks: given.count("ntasks")?,
            tasks_per_node: given.count("ntasks-per-node")?,
            cpus_per_task: given.count("cpus-per-task")?,
            cpus_per_gpu: given.count("cpus-per-gpu")?,
            least_cpus: given.count("mincpus")?.unwrap_or(1),
            overcommits: given.has("overcommit"),
            ..Self::default()
        };
        if let Some((name, _)) = given.last_of(&["mem", "mem-per-cpu", "mem-per-gpu"]) {
            asked.memory = given.parsed(name, units::mib)?.map(|mib| (name, mib));
        }
        asked.others.disk_mib = given.parsed("tmp", units::mib)?.unwrap_or(0);
        let per_task = given.parsed("gpus-per-task", units::gpus)?;
        let in_all = given.parsed("gpus", units::gpus)?;
        let per_node = given.parsed("gpus-per-node", units::gpus)?;
        let (of_gres, custom) = given.parsed("gres", read_gres)?.unwrap_or_default();
        asked.others.custom = custom.into_iter().collect();
        let per_node = per_node.or(of_gres);
        asked.gpu_model = [&per_task, &in_all, &per_node].into_iter().find_map(|it| it.clone()?.0);
        let [per_task, in_all, per_node] = [per_task, in_all, per_node].map(|it| it.map(|it| it.1));
        asked.gpus = (per_node.map(Gpus::PerNode))
            .or(in_all.map(Gpus::InAll))
            .or(per_task.map(Gpus::PerTask));

        let divided = |gpus: Option<u32>| gpus?.checked_div(per_task?).filter(|tasks| *tasks > 0);
        let per_gpu = given.count("ntasks-per-gpu")?;
        let multiplied =
            |gpus: Option<u32>| Some(gpus?.saturating_mul(per_gpu?)).filter(|it| *it > 0);
        if asked.tasks.is_none() && asked.tasks_per_node.is_none() {
            asked.tasks = divided(in_all).or(multiplied(in_all));
            asked.tasks_per_node = divided(per_node).or(multiplied(per_node));
        }
        if let Some((tasks, per_gpu)) = asked.tasks.zip(per_gpu).filter(|_| asked.gpus.is_none()) {
            asked.gpus = Some(Gpus::InAll(tasks.div_ceil(per_gpu)));
        }
        if let Some((count, all)) = per_node.zip(in_all).filter(|(count, _)| *count > 0) {
            asked.nodes =
                asked.nodes.or(Some((all.div_ceil(count).max(1), all.div_ceil(count).max(1))));
        }
        Ok(asked)
    }

    /// The numbers of nodes that would do, the best first. `named` is how many are named.
    pub fn node_counts(&self, named: u32) -> std::ops::RangeInclusive<u32> {
        let for_tasks =
            self.tasks.zip(self.tasks_per_node).map_or(1, |(all, each)| all.div_ceil(each));
        let divisible = match (self.tasks, self.gpus) {
            (Some(tasks), _) => tasks,
            (None, Some(Gpus::InAll(gpus))) => gpus,
            _ => 1,
        };
        let (least, most) = self.nodes.unwrap_or((named.max(for_tasks), divisible.max(named)));
        let within = |nodes: u32| nodes.min(self.tasks.unwrap_or(u32::MAX)).max(1);
        within(least.max(for_tasks.min(most)))..=within(most.max(least))
    }

    /// How many tasks each of so many nodes has.
    pub fn layout(&self, nodes: u32) -> Result<Vec<u32>> {
        ensure!(nodes <= MAX_GANG, "a job has at most {MAX_GANG} nodes");
        let tasks = self.tasks.unwrap_or(self.tasks_per_node.unwrap_or(1).saturating_mul(nodes));
        if let Some(each) = self.tasks_per_node.filter(|each| tasks.div_ceil(nodes) > *each) {
            bail!("{tasks} tasks do not fit on {nodes} nodes with --ntasks-per-node={each}");
        }
        Ok((0..nodes).map(|node| tasks / nodes + u32::from(node < tasks % nodes)).collect())
    }

    /// Of one of `nodes` nodes, which has so many tasks.
    pub fn gpus_on_node(&self, tasks: u32, nodes: u32) -> Option<u32> {
        self.gpus.map(|gpus| match gpus {
            Gpus::InAll(count) => count.div_ceil(nodes),
            Gpus::PerNode(count) => count,
            Gpus::PerTask(count) => count.saturating_mul(tasks),
        })
    }

    pub fn cpus_on_node(&self, tasks: u32, gpus: u32) -> u32 {
        let tasks = if self.overcommits { 1 } else { tasks };
        let for_gpus = self.cpus_per_gpu.unwrap_or(0).saturating_mul(gpus);
        tasks.saturating_mul(self.cpus_per_task.unwrap_or(1)).max(for_gpus).max(self.least_cpus)
    }

    /// Every node gets what the fullest needs. A memory of 0 stands for all.
    pub fn resources(&self, layout: &[u32]) -> Result<Resources> {
        let gpus = self.gpus_on_node(layout[0], layout.len() as u32).unwrap_or(0);
        let cpus = u64::from(self.cpus_on_node(layout[0], gpus));
        let mut resources = self.others.clone();
        resources.cpus = Milli::whole(cpus);
        resources.gpus = Milli::whole(gpus.into());
        resources.mem_mib = match self.memory {
            Some(("mem-per-gpu", _)) if gpus == 0 => bail!("--mem-per-gpu needs GPUs: give --mem"),
            Some(("mem-per-gpu", mib)) => mib.saturating_mul(gpus.into()),
            Some(("mem-per-cpu", mib)) => mib.saturating_mul(cpus),
            Some((_, mib)) => mib,
            None => DEFAULT_MIB_PER_CPU * cpus,
        };
        Ok(resources)
    }
}

type Gres = (Option<(Option<String>, u32)>, Vec<(String, Milli)>);

/// `gpu`, `gpu:2` or `gpu:h100:2`. Any other name is one of the agents' custom resources.
fn read_gres(text: &str) -> Result<Gres> {
    let (mut gpus, mut custom) = (None, Vec::new());
    for part in text.split(',') {
        let part = part.strip_prefix("gres/").or(part.strip_prefix("gres:")).unwrap_or(part);
        let (name, rest) = part.split_once(':').unwrap_or((part, "1"));
        match name.to_lowercase().as_str() {
            "none" => gpus = Some((None, 0)),
            "gpu" if gpus.is_some() => bail!("a job has GPUs of one model: name one"),
            "gpu" if !rest.contains(':') && rest.parse::<i64>().is_err() => {
                gpus = Some((Some(rest.into()), 1))
            }
            "gpu" => gpus = Some(units::gpus(rest)?),
            "mps" | "shard" => {
                bail!("{} is not supported: `tender submit --gpus 0.5` shares a GPU", quote(name))
            }
            _ => custom.push((
                name.into(),
                Milli::whole(
                    units::number(rest)
                        .with_context(|| {
                            format!("{} would be a custom resource of the agents", quote(name))
                        })?
                        .into(),
                ),
            )),
        }
    }
    Ok((gpus, custom))
}
