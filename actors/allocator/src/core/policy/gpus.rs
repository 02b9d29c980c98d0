//! How many tasks an agent's GPUs have room for. `free` is always thousandths by place in the agent's list.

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

    #[test]
    fn a_fraction_does_not_span_gpus() {
        assert_eq!(slots(&[400, 400, 1000], 500), 2);
        assert_eq!(slots(&[900, 900, 1000], 2000), 0);
    }
}
