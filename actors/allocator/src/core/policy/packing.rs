//! Chooses among the agents that fit: the one whose unusable GPU capacity is expected to grow least.
//!
//! The first term is Fragmentation Gradient Descent (Weng et al., USENIX ATC 2023), with the mix of
//! shapes learned from recent arrivals. The other two keep scarce models for the work that names them,
//! and keep CPUs beside free GPUs.

use bus_schema::Milli;
use bus_schema::internal::Shape;
use bus_schema::limits::MAX_GPUS_PER_AGENT;

use crate::core::policy::view::RequestView;
use crate::core::state::State;
use crate::core::state::agent::{Agent, WHOLE};
use crate::core::state::arrivals::{Arrivals, Common};

/// Costs closer than this many thousandths of a GPU tie, and best fit decides.
const STEP: f64 = 40.0;
const MODEL_PRESSURE_WEIGHT: f64 = 0.5;
const STRANDED_GPU_WEIGHT: f64 = 0.3;

/// What is free on one agent.
pub struct Stock<'a> {
    pub cpus: u64,
    pub gpus: &'a [u64],
    pub models: &'a [usize],
}

impl<'a> Stock<'a> {
    pub fn of(agent: &'a Agent) -> Self {
        Self { cpus: agent.free.cpus.0, gpus: &agent.gpu_free, models: &agent.models }
    }
}

/// Lower is better.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cost {
    steps: i64,
    left_over: u64,
}

impl Cost {
    /// For a task that is sized by the GPU, of one on which so much memory is free.
    pub fn of_gpu_with(free_mib: u64) -> Self {
        Self { steps: 0, left_over: free_mib }
    }
}

/// The free GPU capacity that the next arrival is expected to be unable to use, plus that which
/// lacks CPUs to go with it.
fn unusable(arrivals: &Arrivals, models: u128, cpus: u64, free: &[u64]) -> f64 {
    let all: u64 = free.iter().sum();
    if all == 0 {
        return 0.0;
    }
    let whole = free.iter().filter(|&&free| free == WHOLE).count() as u64 * WHOLE;
    let waste = |shape: &Common| {
        if shape.gpus == 0 || shape.cpus > cpus || shape.models & models == 0 {
            return all;
        }
        let usable = match shape.gpus {
            ..WHOLE => free.iter().map(|&free| if free >= shape.gpus { free } else { 0 }).sum(),
            _ => whole,
        };
        if usable >= shape.gpus { all - usable } else { all }
    };
    let fragments: f64 =
        arrivals.common.iter().map(|shape| shape.frequency * waste(shape) as f64).sum();
    let fed =
        if arrivals.cpus_per_gpu > 0.0 { cpus as f64 / arrivals.cpus_per_gpu } else { f64::MAX };
    fragments + STRANDED_GPU_WEIGHT * (all as f64 - fed).max(0.0)
}

/// The cost of one task of `shape` on this agent and, for a fraction, the GPU to put it on.
/// `usable` is the part of each free GPU that the task may have.
pub fn cost(
    arrivals: &Arrivals,
    stock: &Stock<'_>,
    usable: &[u64],
    shape: &Shape,
) -> (Cost, Option<usize>) {
    let asked = shape.resources.gpus.0;
    let cpus_left = stock.cpus.saturating_sub(shape.resources.cpus.0);
    if stock.gpus.is_empty() && asked == 0 {
        return (Cost { steps: 0, left_over: cpus_left }, None);
    }
    let models = stock.models.iter().fold(0u128, |models, id| models | 1 << id);
    let before = unusable(arrivals, models, stock.cpus, stock.gpus);
    let gpus_left = stock.gpus.iter().sum::<u64>().saturating_sub(asked);
    let cpus_per_gpu = arrivals.cpus_per_gpu.max(1.0);
    let left_over = (gpus_left as f64 * cpus_per_gpu) as u64 + cpus_left;
    let cost_on = |gpus: &mut dyn Iterator<Item = usize>| {
        let (free, mut scarcity) = (&mut [0; MAX_GPUS_PER_AGENT][..stock.gpus.len()], 0.0);
        free.copy_from_slice(stock.gpus);
        for gpu in gpus {
            free[gpu] -= asked.min(WHOLE);
            scarcity +=
                asked.min(WHOLE) as f64 * arrivals.pressure.get(stock.models[gpu]).unwrap_or(&0.0);
        }
        let growth =
            unusable(arrivals, models, cpus_left, free) - before + MODEL_PRESSURE_WEIGHT * scarcity;
        Cost { steps: (growth / STEP).ceil() as i64, left_over }
    };
    let roomy = (0..usable.len()).filter(|&gpu| usable[gpu] >= asked.min(WHOLE));
    if asked == 0 || asked >= WHOLE {
        return (cost_on(&mut roomy.take((asked / WHOLE) as usize)), None);
    }
    let distinct = roomy.filter(|&gpu| !usable[..gpu].contains(&usable[gpu]));
    let best = distinct.map(|gpu| (cost_on(&mut std::iter::once(gpu)), usable[gpu], gpu)).min();
    best.map_or((Cost { steps: i64::MAX, left_over }, None), |(cost, _, gpu)| (cost, Some(gpu)))
}

/// Work without GPUs stays off GPU machines until every shard has found its other machines full.
pub fn avoids_gpu_machines(state: &State, view: &RequestView<'_>) -> bool {
    let shape = &view.shape.resources;
    !shape.is_empty()
        && shape.gpus == Milli::ZERO
        && !view.orders.spilled
        && state.accounts.cluster.agents_without_gpus > 0
}
