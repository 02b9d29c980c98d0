//! The packing experiment of Weng et al., "Beware of Fragmentation" (USENIX ATC 2023): pods arrive one
//! by one and never end, and one that does not fit is dropped.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use bus_schema::v1::Want;
use bus_schema::{Milli, Resources};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::{Manner, Work, World, machine};

/// Pods arrive until they have asked for this many percent of the GPUs.
const FULL_LOAD: u64 = 130;
const MAX_ARRIVALS: usize = 10_000_000;
/// Long enough for a want to visit a shard in each of its rounds, in simulated milliseconds.
const PATIENCE_PER_SHARD: u64 = 4;
const PATIENCE: u64 = 16;

#[derive(Debug, Deserialize)]
pub struct NodeRow {
    pub sn: String,
    pub cpu_milli: u64,
    pub memory_mib: u64,
    pub gpu: u64,
    #[serde(default)]
    pub model: String,
}

#[derive(Debug, Deserialize)]
pub struct Pod {
    pub name: String,
    pub cpu_milli: u64,
    pub memory_mib: u64,
    pub num_gpu: u64,
    /// Of each GPU.
    pub gpu_milli: u64,
    /// The models that it allows, separated by `|`.
    #[serde(default)]
    pub gpu_spec: String,
}

impl Pod {
    fn gpus(&self) -> u64 {
        self.num_gpu.saturating_mul(self.gpu_milli)
    }

    fn want(&self, arrival: usize) -> Result<Want> {
        ensure!(
            self.gpu_milli <= 1000 && (self.num_gpu <= 1 || self.gpu_milli == 1000),
            "it asks for neither whole GPUs nor a part of one"
        );
        // The protocol demands some CPU and some memory, which a few pods lack.
        let resources = Resources::new(Milli(self.cpu_milli.max(1)), self.memory_mib.max(1));
        let mut want =
            Want::new(arrival.to_string().parse()?, resources.with_gpus(Milli(self.gpus())));
        if !self.gpu_spec.is_empty() && self.gpus() > 0 {
            want.constraints.push(format!("gpu.model=={}", self.gpu_spec).parse()?);
        }
        Ok(want)
    }
}

pub fn read_csv<T: DeserializeOwned>(path: &Path) -> Result<Vec<T>> {
    let mut reader = csv::ReaderBuilder::new()
        .trim(csv::Trim::All)
        .from_path(path)
        .with_context(|| format!("cannot read {}", path.display()))?;
    reader
        .deserialize()
        .collect::<Result<_, _>>()
        .with_context(|| format!("{} is not valid", path.display()))
}

#[derive(Debug)]
pub struct Placement<'a> {
    pub pod: &'a Pod,
    /// The node, and the indexes of the GPUs there.
    pub place: Option<(String, Vec<u32>)>,
}

#[derive(Debug)]
pub struct Packing<'a> {
    pub placements: Vec<Placement<'a>>,
    /// In thousandths.
    pub gpus: u64,
}

/// Percentages, once the arrivals have asked for some part of the cluster's GPUs.
#[derive(Debug)]
pub struct Figures {
    pub gpus_allocated: f64,
    /// `None` if no such pod has arrived.
    pub cpu_only_placed: Option<f64>,
}

impl Packing<'_> {
    pub fn at_load(&self, percent: u64) -> Figures {
        let (mut asked, mut allocated, mut cpu_only, mut cpu_only_placed) = (0, 0, 0u32, 0u32);
        for Placement { pod, place } in &self.placements {
            if asked * 100 >= self.gpus * percent {
                break;
            }
            asked += pod.gpus();
            allocated += if place.is_some() { pod.gpus() } else { 0 };
            cpu_only += u32::from(pod.gpus() == 0);
            cpu_only_placed += u32::from(pod.gpus() == 0 && place.is_some());
        }
        Figures {
            gpus_allocated: allocated as f64 * 100.0 / self.gpus as f64,
            cpu_only_placed: (cpu_only > 0)
                .then(|| f64::from(cpu_only_placed) * 100.0 / f64::from(cpu_only)),
        }
    }
}

/// The pods shuffled, and then cut short or drawn again until they ask for the full load.
fn arrivals<'a>(pods: &'a [Pod], gpus: u64, rng: &mut fastrand::Rng) -> Result<Vec<&'a Pod>> {
    ensure!(pods.iter().any(|pod| pod.gpus() > 0), "no pod asks for a GPU");
    let mut shuffled: Vec<&Pod> = pods.iter().collect();
    rng.shuffle(&mut shuffled);
    let (mut arrivals, mut asked) = (Vec::new(), 0u64);
    while asked.saturating_mul(100) < gpus * FULL_LOAD {
        ensure!(
            arrivals.len() < MAX_ARRIVALS,
            "{MAX_ARRIVALS} pods do not ask for {FULL_LOAD}% of the GPUs"
        );
        let pod =
            shuffled.get(arrivals.len()).copied().unwrap_or_else(|| &pods[rng.usize(..pods.len())]);
        asked = asked.saturating_add(pod.gpus());
        arrivals.push(pod);
    }
    Ok(arrivals)
}

/// Each pod becomes a want, and is placed by the offer that the want gets. Nodes without GPUs are left out.
pub fn pack<'a>(nodes: &[NodeRow], pods: &'a [Pod], shards: u16, seed: u64) -> Result<Packing<'a>> {
    let (mut world, mut gpus) = (World::new(shards, seed), 0);
    for node in nodes.iter().filter(|node| node.gpu > 0) {
        ensure!(
            node.gpu <= bus_schema::limits::MAX_GPUS_PER_AGENT as u64,
            "node {} has too many GPUs",
            node.sn
        );
        let total = Resources::new(Milli(node.cpu_milli), node.memory_mib)
            .with_gpus(Milli::whole(node.gpu));
        gpus += total.gpus.0;
        let before = world.nodes.len();
        world.add_agent(machine(&node.sn, total, &node.model))?;
        ensure!(world.nodes.len() > before, "node {} is listed twice", node.sn);
    }
    ensure!(gpus > 0, "no node has a GPU");
    let framework = world.add_framework("pack", json!({}), Manner::Declared, Vec::new())?;
    world.run_for(1000);

    let mut placements = Vec::new();
    for (arrival, pod) in
        arrivals(pods, gpus, &mut fastrand::Rng::with_seed(!seed))?.into_iter().enumerate()
    {
        let want = pod.want(arrival).with_context(|| format!("pod {} cannot be run", pod.name))?;
        world.change_work(&framework, |client| client.work = vec![Work::new(want.clone())]);
        let placed = |world: &World| {
            let (_, offer) = world.client(&framework).work[0].launches.first()?;
            let node = &world.nodes[&offer.agent];
            let task = node
                .running
                .values()
                .find(|task| task.allocation.want.as_ref() == Some(&want.id))?;
            let gpus =
                node.machine.gpus.iter().filter(|gpu| task.allocation.gpus.contains(&gpu.uuid));
            Some((offer.agent.to_string(), gpus.map(|gpu| gpu.minor).collect()))
        };
        world.run_until(PATIENCE + PATIENCE_PER_SHARD * u64::from(shards), |world| {
            placed(world).is_some()
        });
        if world.client(&framework).work[0].live > 0 {
            world.run_until(PATIENCE, |world| placed(world).is_some());
        }
        placements.push(Placement { pod, place: placed(&world) });
    }
    if let Some(violation) = world.checker.violations.first() {
        bail!("an invariant was broken: {violation}");
    }
    let placed = placements.iter().filter(|placement| placement.place.is_some()).count();
    ensure!(
        world.running().count() == placed,
        "{} tasks run, and {placed} pods were counted as placed",
        world.running().count()
    );
    Ok(Packing { placements, gpus })
}
