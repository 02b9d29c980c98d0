//! The shapes that were asked for lately, from which packing learns what to leave room for.

use std::collections::{BTreeMap, VecDeque};

use bus_schema::internal::Shape;
use bus_schema::{Constraint, Milli};

use crate::core::state::agent::WHOLE;
use crate::core::state::fleet::Fleet;

const REMEMBERED_ARRIVALS: usize = 2000;
/// The commonest shapes that cover this part of the arrivals stand for them all.
const COVERED: f64 = 0.95;
const MAX_COMMON_SHAPES: usize = 128;
/// Whole GPUs are expected to be wanted even if none was lately, or a run of fractions would break into all.
const LEAST_WHOLE_FREQUENCY: f64 = 0.25;
const ARRIVALS_PER_REFRESH: usize = 32;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Arrival {
    cpus: u64,
    gpus: u64,
    models: Vec<Constraint>,
}

pub struct Common {
    pub cpus: u64,
    pub gpus: u64,
    /// One bit for each of the fleet's models.
    pub models: u128,
    pub frequency: f64,
}

/// The shapes that were asked for lately.
#[derive(Default)]
pub struct Arrivals {
    recent: VecDeque<Arrival>,
    counts: BTreeMap<Arrival, u32>,
    since_refresh: usize,
    pub common: Vec<Common>,
    /// For each model: its part of the demand that names models, over its part of the free GPUs.
    pub pressure: Vec<f64>,
    pub cpus_per_gpu: f64,
}

impl Arrivals {
    pub fn record(&mut self, shape: &Shape, gpus: Milli, fleet: &Fleet) {
        let models = shape
            .constraints
            .iter()
            .filter(|rule| rule.key() == Constraint::GPU_MODEL)
            .cloned()
            .collect();
        let arrival = Arrival { cpus: shape.resources.cpus.0, gpus: gpus.0, models };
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
}
