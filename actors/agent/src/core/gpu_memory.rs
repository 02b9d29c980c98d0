//! Keeps a task that has a fraction of a GPU to that fraction of its memory. Nothing in the driver does.

use bus_schema::internal::{Allocation, KillOrder, Machine, Time};
use bus_schema::v1::Reason;
use bus_schema::{Milli, Seconds, format_mib};

use super::{Agent, Live};
use crate::GpuState;

/// A cache may be over for a moment, and `tender run` asks for warnings only every so often.
const TOLERATED_FOR: Seconds = Seconds::new(20);
/// Its neighbours are short of memory meanwhile.
const LONGEST_GRACE: Seconds = Seconds::new(10);

#[derive(Debug)]
pub(super) struct Excess {
    since: Time,
    /// The numbers, in words.
    facts: String,
}

impl Excess {
    pub(super) fn warning(&self) -> String {
        format!("{}, and is ended unless it frees some within {TOLERATED_FOR}", self.facts)
    }
}

/// If it has a fraction of a GPU of known size, and no MIG slice: that GPU's place, its size, and the task's part in MiB.
pub fn part_of_gpu(machine: &Machine, allocation: &Allocation) -> Option<(usize, u64, u64)> {
    let share = Some(allocation.resources.gpus).filter(|it| !it.is_whole())?;
    let place = machine.gpus.iter().position(|gpu| allocation.gpus.contains(&gpu.uuid))?;
    let size = machine.gpus[place].mem_mib.filter(|_| machine.gpus[place].slice.is_none())?;
    Some((place, size, size * share.0 / Milli::ONE.0))
}

impl Agent {
    pub(super) fn note_gpu_memory(&mut self, states: &[GpuState]) {
        let mut changed = Vec::new();
        let bound = self.live.iter_mut().filter(|(_, live)| live.knows_its_part);
        for (launch, Live { allocation, excess, .. }) in bound {
            let Some((place, size, part)) = part_of_gpu(&self.settings.machine, allocation) else {
                continue;
            };
            let used =
                states.get(place).and_then(|it| it.memory_by_launch.get(&launch.to_string()));
            let was = excess.take().map(|it| it.since);
            *excess = used.filter(|&&used| used > part).map(|&used| {
                let [used, part, size] = [used, part, size].map(format_mib);
                let share = allocation.resources.gpus;
                let facts = format!("it uses {used} of its GPU's memory, where its part is {part} ({share} of {size})");
                Excess { since: was.unwrap_or(self.now), facts }
            });
            changed.extend((was.is_some() != excess.is_some()).then_some(*launch));
        }
        changed.into_iter().for_each(|launch| self.report(launch));
    }

    pub(super) fn enforce_gpu_memory(&mut self) {
        let spared = self.live.iter().filter(|(_, live)| live.kill.is_none());
        let orders = spared.filter_map(|(&launch, live)| {
            let excess = live.excess.as_ref().filter(|it| self.now >= it.since + TOLERATED_FOR)?;
            let message = format!(
                "{}, and has been above that for {TOLERATED_FOR}; ask for more of a GPU",
                excess.facts
            );
            let grace = Some(live.allocation.grace.min(LONGEST_GRACE));
            Some((launch, KillOrder { reason: Reason::GpuMemory, message, grace }))
        });
        for (launch, order) in Vec::from_iter(orders) {
            self.kill(launch, &order);
        }
    }
}
