//! How many tasks an agent's GPUs have room for. `free` is always thousandths by place in the agent's list.

use bus_schema::internal::Shape;

use crate::core::policy::space::allows_gpu;
use crate::core::state::agent::{Agent, WHOLE};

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

/// Takes GPUs out of `free` for a hold of so many slots: those of the holder's kind that will be wholly
/// free soonest.
pub fn set_aside(free: &mut [u64], agent: &Agent, holder: &Shape, slots: u64) {
    let each = if holder.is_sized_by_gpu { WHOLE } else { holder.resources.gpus.0 };
    let count = each.saturating_mul(slots).div_ceil(WHOLE).min(free.len() as u64);
    if count == 0 {
        return;
    }
    let gpus = free.iter_mut().zip(&agent.machine.gpus);
    let mut usable: Vec<_> = gpus.filter(|(_, gpu)| allows_gpu(holder, gpu)).collect();
    usable.sort_by_key(|(free, _)| **free);
    usable.into_iter().rev().take(count as usize).for_each(|(free, _)| *free = 0);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fraction_does_not_span_gpus() {
        assert_eq!(slots(&[400, 400, 1000], 500), 2);
        assert_eq!(slots(&[900, 900, 1000], 2000), 0);
    }
}
