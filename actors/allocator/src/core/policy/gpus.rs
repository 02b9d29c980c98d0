//! Which of an agent's GPUs a task gets. `free` is always thousandths by place in the agent's list.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use bus_schema::internal::Gpu;

use crate::core::state::agent::WHOLE;

/// How many tasks that each ask for `asked` have room. A fraction never spans two GPUs.
pub fn slots(free: &[u64], asked: u64) -> u64 {
    match asked {
        0 => u64::MAX,
        1..WHOLE => free.iter().map(|free| free / asked).sum(),
        _ => free.iter().filter(|&&free| free == WHOLE).count() as u64 / asked.div_ceil(WHOLE),
    }
}

/// The whole GPUs, or else the largest fraction.
pub fn most_for_one_task(free: &[u64]) -> u64 {
    let whole = free.iter().filter(|&&free| free == WHOLE).count() as u64;
    free.iter().copied().fold(whole * WHOLE, u64::max)
}

/// The best-connected `count` of the wholly free GPUs: by weakest link, then by all links. Of equally
/// good sets it takes the one least tied to the GPUs left over, so small tasks use up one island of
/// NVLink before they break another.
pub fn best_connected(gpus: &[Gpu], free: &[u64], count: usize) -> Option<Vec<usize>> {
    let link = |a: usize, b: usize| u64::from(gpus[a].closeness.get(b).copied().unwrap_or(0));
    let idle: Vec<usize> = (0..free.len()).filter(|&gpu| free[gpu] == WHOLE).collect();
    if count > 0 && idle.len() <= count {
        return (idle.len() == count).then_some(idle);
    }
    let ties = |gpu: usize, others: &[usize]| -> (u64, u64) {
        let links = others.iter().filter(|&&other| other != gpu).map(|&other| link(gpu, other));
        (links.clone().min().unwrap_or(u64::MAX), links.sum())
    };
    let grown_from = |seed: usize| {
        let mut set = vec![seed];
        while set.len() < count {
            let outside = idle.iter().copied().filter(|gpu| !set.contains(gpu));
            set.push(outside.max_by_key(|&gpu| (ties(gpu, &set), Reverse(gpu)))?);
        }
        set.sort_unstable();
        Some(set)
    };
    let merit = |set: &Vec<usize>| {
        let weakest = set.iter().map(|&gpu| ties(gpu, set).0).min();
        let inside: u64 = set.iter().map(|&gpu| ties(gpu, set).1).sum();
        let with_all: u64 = set.iter().map(|&gpu| ties(gpu, &idle).1).sum();
        Reverse((weakest, inside, Reverse(with_all)))
    };
    idle.iter().filter_map(|&seed| grown_from(seed)).min_by_key(merit)
}

/// The thousandths that one task gets of each GPU. `shared` is where packing would put a fraction.
pub fn for_task(
    gpus: &[Gpu],
    free: &[u64],
    asked: u64,
    shared: Option<usize>,
) -> Option<BTreeMap<usize, u64>> {
    let chosen = match shared {
        _ if asked == 0 => Vec::new(),
        Some(gpu) if free[gpu] < WHOLE => vec![gpu],
        _ => best_connected(gpus, free, asked.div_ceil(WHOLE) as usize)?,
    };
    Some(chosen.into_iter().map(|gpu| (gpu, asked.min(WHOLE))).collect())
}

/// Takes `count` GPUs out of `free` for a hold: those that will be wholly free soonest.
pub fn set_aside(free: &mut [u64], count: u64) {
    for _ in 0..count.min(free.len() as u64) {
        if let Some(most) = free.iter_mut().max() {
            *most = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Eight GPUs whose islands interleave, so that taking them in order is wrong.
    fn two_islands() -> Vec<Gpu> {
        let gpu = |at: usize| Gpu {
            uuid: format!("GPU-{at}"),
            minor: at as u32,
            model: "X".into(),
            mem_mib: None,
            closeness: (0..8).map(|other| if other % 2 == at % 2 { 3 } else { 1 }).collect(),
            fault: None,
        };
        (0..8).map(gpu).collect()
    }

    #[test]
    fn single_gpus_leave_an_island_whole() {
        let (gpus, mut free) = (two_islands(), vec![WHOLE; 8]);
        for _ in 0..3 {
            let taken = best_connected(&gpus, &free, 1).unwrap();
            free[taken[0]] = 0;
        }
        assert_eq!(best_connected(&gpus, &free, 4), Some(vec![1, 3, 5, 7]));
        assert_eq!(best_connected(&gpus, &free, 6), None);
    }

    #[test]
    fn a_fraction_does_not_span_gpus() {
        assert_eq!(slots(&[400, 400, 1000], 500), 2);
        assert_eq!(slots(&[900, 900, 1000], 2000), 0);
    }
}
