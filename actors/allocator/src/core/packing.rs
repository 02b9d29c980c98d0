//! Chooses among the agents that fit: the one whose unusable GPU capacity is expected to grow least.
//!
//! The first term is Fragmentation Gradient Descent (Weng et al., USENIX ATC 2023), with the mix of
//! shapes learned from recent arrivals. The other two keep scarce models for the work that names them,
//! and keep CPUs beside free GPUs.

use std::collections::{BTreeMap, VecDeque};

use bus_schema::Constraint;
use bus_schema::internal::Shape;
use bus_schema::limits::MAX_GPUS_PER_AGENT;

use super::agent::Agent;
use super::fleet::Fleet;
use super::gpus::WHOLE;

const REMEMBERED_ARRIVALS: usize = 2000;
/// The commonest shapes that cover this part of the arrivals stand for them all.
const COVERED: f64 = 0.95;
const MAX_COMMON_SHAPES: usize = 128;
/// Whole GPUs are expected to be wanted even if none was lately, or a run of fractions would break into all.
const LEAST_WHOLE_FREQUENCY: f64 = 0.25;
const ARRIVALS_PER_REFRESH: usize = 32;
/// Costs closer than this many thousandths of a GPU tie, and best fit decides.
const STEP: f64 = 40.0;
const MODEL_PRESSURE_WEIGHT: f64 = 0.5;
const STRANDED_GPU_WEIGHT: f64 = 0.3;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Arrival {
    cpus: u64,
    gpus: u64,
    models: Vec<Constraint>,
}

struct Common {
    cpus: u64,
    gpus: u64,
    /// One bit for each of the fleet's models.
    models: u128,
    frequency: f64,
}

/// The shapes that were asked for lately.
#[derive(Default)]
pub struct Mix {
    recent: VecDeque<Arrival>,
    counts: BTreeMap<Arrival, u32>,
    since_refresh: usize,
    common: Vec<Common>,
    /// For each model: its part of the demand that names models, over its part of the free GPUs.
    pressure: Vec<f64>,
    cpus_per_gpu: f64,
}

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

impl Mix {
    pub fn record(&mut self, shape: &Shape, fleet: &Fleet) {
        let models = shape
            .constraints
            .iter()
            .filter(|rule| rule.key() == Constraint::GPU_MODEL)
            .cloned()
            .collect();
        let arrival =
            Arrival { cpus: shape.resources.cpus.0, gpus: shape.resources.gpus.0, models };
        *self.counts.entry(arrival.clone()).or_default() += 1;
        self.recent.push_back(arrival);
        if self.recent.len() > REMEMBERED_ARRIVALS
            && let Some(oldest) = self.recent.pop_front()
        {
            match self.counts.get_mut(&oldest) {
                Some(count) if *count > 1 => *count -= 1,
                _ => drop(self.counts.remove(&oldest)),
            }
        }
        self.since_refresh += 1;
        if self.since_refresh >= ARRIVALS_PER_REFRESH || self.recent.len() < ARRIVALS_PER_REFRESH {
            self.refresh(fleet);
        }
    }

    fn refresh(&mut self, fleet: &Fleet) {
        self.since_refresh = 0;
        let arrivals = self.recent.len() as f64;
        let describe = |(arrival, &count): (&Arrival, &u32)| {
            let allowed =
                |model: &String| arrival.models.iter().all(|rule| rule.allows(Some(model)));
            let bits = fleet.models.iter().enumerate().filter(|(_, model)| allowed(model));
            let models = bits.fold(0, |models, (id, _)| models | 1 << id);
            let common = Common {
                cpus: arrival.cpus,
                gpus: arrival.gpus,
                models,
                frequency: f64::from(count) / arrivals,
            };
            (common, !arrival.models.is_empty())
        };
        let mut shapes: Vec<(Common, bool)> = self.counts.iter().map(describe).collect();

        let with_gpus = || shapes.iter().map(|(shape, _)| shape).filter(|shape| shape.gpus > 0);
        let gpus: f64 = with_gpus().map(|shape| shape.frequency * shape.gpus as f64).sum();
        let cpus: f64 = with_gpus().map(|shape| shape.frequency * shape.cpus as f64).sum();
        self.cpus_per_gpu = if gpus > 0.0 { cpus / gpus } else { 0.0 };

        // A shape that allows several models spreads over them by their free supply, so each of them
        // feels its demand over their joint supply.
        let all_free = fleet.free_by_model.iter().sum::<u64>() as f64;
        self.pressure = vec![0.0; fleet.models.len()];
        for (shape, _) in
            shapes.iter().filter(|(shape, names_models)| *names_models && shape.gpus > 0)
        {
            let allowed = || (0..fleet.models.len()).filter(|id| shape.models >> id & 1 == 1);
            let supply = allowed().map(|id| fleet.free_by_model[id]).sum::<u64>().max(WHOLE) as f64;
            let demand = shape.frequency * shape.gpus as f64 / gpus;
            allowed().for_each(|id| self.pressure[id] += demand * all_free / supply);
        }

        shapes.sort_by(|(a, _), (b, _)| b.frequency.total_cmp(&a.frequency));
        let mut covered = 0.0;
        let needed = |shape: &Common| {
            covered += shape.frequency;
            covered - shape.frequency < COVERED
        };
        self.common = shapes
            .into_iter()
            .map(|(shape, _)| shape)
            .take_while(needed)
            .take(MAX_COMMON_SHAPES)
            .collect();
        let kept: f64 = self.common.iter().map(|shape| shape.frequency).sum();
        self.common.iter_mut().for_each(|shape| shape.frequency /= kept);
        let whole: f64 = self
            .common
            .iter()
            .filter(|shape| shape.gpus >= WHOLE)
            .map(|shape| shape.frequency)
            .sum();
        if whole < LEAST_WHOLE_FREQUENCY {
            self.common.push(Common {
                cpus: 0,
                gpus: WHOLE,
                models: u128::MAX,
                frequency: LEAST_WHOLE_FREQUENCY - whole,
            });
        }
    }

    /// The free GPU capacity that the next arrival is expected to be unable to use, plus that which
    /// lacks CPUs to go with it.
    fn unusable(&self, models: u128, cpus: u64, free: &[u64]) -> f64 {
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
            self.common.iter().map(|shape| shape.frequency * waste(shape) as f64).sum();
        let fed = if self.cpus_per_gpu > 0.0 { cpus as f64 / self.cpus_per_gpu } else { f64::MAX };
        fragments + STRANDED_GPU_WEIGHT * (all as f64 - fed).max(0.0)
    }

    /// The cost of one task of `shape` on this agent and, for a fraction, the GPU to put it on.
    /// `usable` is the part of each free GPU that the task may have.
    pub fn cost(&self, stock: &Stock<'_>, usable: &[u64], shape: &Shape) -> (Cost, Option<usize>) {
        let (asked, cpus_left) =
            (shape.resources.gpus.0, stock.cpus.saturating_sub(shape.resources.cpus.0));
        if stock.gpus.is_empty() && asked == 0 {
            return (Cost { steps: 0, left_over: cpus_left }, None);
        }
        let models = stock.models.iter().fold(0u128, |models, id| models | 1 << id);
        let before = self.unusable(models, stock.cpus, stock.gpus);
        let gpus_left = stock.gpus.iter().sum::<u64>().saturating_sub(asked);
        let cpus_per_gpu = self.cpus_per_gpu.max(1.0);
        let left_over = (gpus_left as f64 * cpus_per_gpu) as u64 + cpus_left;
        let cost_on = |gpus: &mut dyn Iterator<Item = usize>| {
            let (free, mut scarcity) = (&mut [0; MAX_GPUS_PER_AGENT][..stock.gpus.len()], 0.0);
            free.copy_from_slice(stock.gpus);
            for gpu in gpus {
                free[gpu] -= asked.min(WHOLE);
                scarcity +=
                    asked.min(WHOLE) as f64 * self.pressure.get(stock.models[gpu]).unwrap_or(&0.0);
            }
            let growth =
                self.unusable(models, cpus_left, free) - before + MODEL_PRESSURE_WEIGHT * scarcity;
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
}
