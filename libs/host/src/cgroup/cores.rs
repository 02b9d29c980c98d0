//! Which CPUs each task runs on. One of whole CPUs has its own, and the others share the rest.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use crate::machine::Cpu;

/// Tasks go by any name.
pub(super) struct Cores<Task> {
    all: Vec<Cpu>,
    owners: BTreeMap<u32, Task>,
    sharers: BTreeSet<Task>,
}

impl<Task: Ord + Clone> Cores<Task> {
    pub fn new(all: Vec<Cpu>) -> Self {
        Self { all, owners: BTreeMap::new(), sharers: BTreeSet::new() }
    }

    fn free(&self) -> impl Iterator<Item = &Cpu> {
        self.all.iter().filter(|cpu| !self.owners.contains_key(&cpu.number))
    }

    /// The tasks that have none of their own, and their CPUs.
    pub fn shared(&self) -> (&BTreeSet<Task>, Vec<u32>) {
        // None is free only beside tasks that were started while the agent offered more.
        let is_full = self.free().next().is_none();
        let cpus = self.all.iter().filter(|cpu| is_full || !self.owners.contains_key(&cpu.number));
        (&self.sharers, cpus.map(|cpu| cpu.number).collect())
    }

    /// Its own CPUs, or `None` if it shares.
    pub fn admit(&mut self, task: &Task, cpu_millis: u64, near: &[u32]) -> Option<Vec<u32>> {
        let count =
            usize::try_from(cpu_millis / 1000).ok().filter(|_| cpu_millis.is_multiple_of(1000));
        let own = count.and_then(|count| self.choose(count, near));
        match &own {
            Some(cpus) => self.owners.extend(cpus.iter().map(|&cpu| (cpu, task.clone()))),
            None => drop(self.sharers.insert(task.clone())),
        }
        own
    }

    /// Takes in a task that already runs on these CPUs.
    pub fn adopt(&mut self, task: &Task, cpu_millis: u64, cpus: &[u32]) {
        let is_free = |cpu| !self.owners.contains_key(cpu);
        if cpus.len() as u64 * 1000 == cpu_millis && cpus.iter().all(is_free) {
            self.owners.extend(cpus.iter().map(|&cpu| (cpu, task.clone())));
        } else {
            self.sharers.insert(task.clone());
        }
    }

    /// Tells whether it had CPUs of its own.
    pub fn release(&mut self, task: &Task) -> bool {
        let before = self.owners.len();
        self.sharers.remove(task);
        self.owners.retain(|_, owner| owner != task);
        self.owners.len() < before
    }

    /// From the NUMA nodes in `near` first, then from those with the most free, which makes the fewest.
    /// Within a node it takes cores that no other task is on, each with all its threads.
    fn choose(&self, count: usize, near: &[u32]) -> Option<Vec<u32>> {
        let mut free: Vec<&Cpu> = self.free().collect();
        if count == 0 || free.len() < count + usize::from(!self.sharers.is_empty()) {
            return None;
        }
        let mut room: BTreeMap<u32, usize> = BTreeMap::new();
        free.iter().for_each(|cpu| *room.entry(cpu.node).or_default() += 1);
        let owned = self.all.iter().filter(|cpu| self.owners.contains_key(&cpu.number));
        let begun: BTreeSet<u32> = owned.map(|cpu| cpu.core).collect();
        free.sort_by_key(|&&Cpu { number, core, node }| {
            (!near.contains(&node), Reverse(room[&node]), node, begun.contains(&core), core, number)
        });
        Some(free[..count].iter().map(|cpu| cpu.number).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two nodes of four cores, whose second threads are numbered from 8, as Linux does.
    fn machine() -> Cores<u32> {
        Cores::new(
            (0..16).map(|number| Cpu { number, core: number % 8, node: number % 8 / 4 }).collect(),
        )
    }

    #[test]
    fn a_task_gets_whole_cores_near_its_gpus_and_on_the_fewest_nodes() {
        let mut cores = machine();
        assert_eq!(cores.admit(&1, 3000, &[1]), Some(vec![4, 12, 5]));
        assert_eq!(cores.admit(&2, 2000, &[1]), Some(vec![6, 14]));
        assert_eq!(cores.admit(&3, 4000, &[]), Some(vec![0, 8, 1, 9]));
        assert_eq!(cores.admit(&4, 4000, &[1]), Some(vec![7, 15, 13, 2]));
        assert_eq!(cores.admit(&5, 1500, &[]), None);
        assert_eq!(cores.shared().1, [3, 10, 11]);
        assert_eq!(cores.admit(&6, 3000, &[]), None, "the sharers keep a CPU");
    }

    #[test]
    fn whatever_fits_the_machine_is_disjoint_and_leaves_the_sharers_their_amount() {
        for seed in 0..200 {
            let (mut rng, mut cores) = (fastrand::Rng::with_seed(seed), machine());
            let mut live: Vec<(u32, u64, Option<Vec<u32>>)> = Vec::new();
            for task in 0..100 {
                let millis = if rng.bool() {
                    rng.u64(1..7) * 1000
                } else {
                    rng.u64(1..999) + rng.u64(..2) * 1000
                };
                while live.iter().map(|it| it.1).sum::<u64>() + millis > 16_000 {
                    let (task, _, own) = live.swap_remove(rng.usize(..live.len()));
                    assert_eq!(cores.release(&task), own.is_some());
                }
                let own = cores.admit(&task, millis, &[rng.u32(..2)]);
                let count = own.as_ref().map(|cpus| cpus.len() as u64 * 1000);
                assert_eq!(count, millis.is_multiple_of(1000).then_some(millis), "seed {seed}");
                live.push((task, millis, own));
                let shared_millis: u64 =
                    live.iter().filter(|it| it.2.is_none()).map(|it| it.1).sum();
                let mut all = if shared_millis > 0 { cores.shared().1 } else { Vec::new() };
                assert!(all.len() as u64 * 1000 >= shared_millis, "seed {seed}");
                all.extend(live.iter().flat_map(|it| it.2.iter().flatten()));
                assert_eq!(BTreeSet::from_iter(&all).len(), all.len(), "seed {seed}");
            }
        }
    }
}
