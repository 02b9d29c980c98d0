//! What the accounts tell the allocators of the past: who has used what, and how long tasks run.

use serde::{Deserialize, Serialize};

use super::{Epoch, Time};
use crate::{RoleName, Seconds, UserName};

/// Of CPUs, memory, GPUs and disk, as [`Self::KINDS`] has them: amounts times the seconds for which they
/// were held, with older use counting for less.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ResourceSeconds(pub [u64; 4]);

impl ResourceSeconds {
    pub const KINDS: [crate::Kind<'static>; 4] =
        [crate::Kind::Cpus, crate::Kind::Mem, crate::Kind::Gpus, crate::Kind::Disk];

    /// Other kinds have no past.
    pub fn get(&self, kind: crate::Kind<'_>) -> u64 {
        Self::KINDS.iter().position(|&it| it == kind).map_or(0, |at| self.0[at])
    }

    pub fn add(&mut self, other: &Self) {
        for (own, more) in self.0.iter_mut().zip(other.0) {
            *own = own.saturating_add(more);
        }
    }
}

/// Every shard gets the same, so that they agree on the order of requests.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct PastUse {
    /// Of the proxies' lease.
    pub epoch: Epoch,
    pub at: Time,
    /// How long a task typically runs. What is held now counts as that much use.
    pub horizon: Seconds,
    pub rows: Vec<(RoleName, UserName, ResourceSeconds)>,
}

/// How long a task may run, as the means of ten equally likely ranges: in seconds, and rising.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Forecast([u32; Self::PARTS]);

impl Forecast {
    const PARTS: usize = 10;

    /// From the seconds that like tasks ran. `None` if there were none.
    pub fn of(runs: impl Iterator<Item = u32>) -> Option<Self> {
        let mut runs: Vec<u32> = runs.collect();
        runs.sort_unstable();
        let count = runs.len();
        let part = |at: usize| {
            // With each run taken ten times, every part has the same number.
            let taken = (at * count..(at + 1) * count).map(|at| u64::from(runs[at / Self::PARTS]));
            (taken.sum::<u64>() / count as u64).max(1) as u32
        };
        (count > 0).then(|| Self(std::array::from_fn(part)))
    }

    #[must_use]
    pub fn within(self, limit: Seconds) -> Self {
        let limit = u32::try_from(limit.as_millis().div_ceil(1000)).unwrap_or(u32::MAX);
        Self(self.0.map(|part| part.min(limit)))
    }

    pub fn mean(&self) -> Seconds {
        Seconds::from_millis(self.0.iter().map(|&it| u64::from(it) * 100).sum())
    }

    /// About one task in ten ends sooner.
    pub fn short(&self) -> Seconds {
        Seconds::new(self.0[0].into())
    }

    /// About one task in ten runs longer.
    pub fn long(&self) -> Seconds {
        Seconds::from_millis((u64::from(self.0[8]) + u64::from(self.0[9])) * 500)
    }

    /// How much longer a task of this age is expected to run. Once it has outlived the forecast, that
    /// is as long again, which is how run times with a long tail behave.
    pub fn remaining(&self, age: Seconds) -> Seconds {
        const PART_WEIGHT: u64 = 3;
        let age = age.as_millis();
        let later = self.0.iter().filter_map(|&it| (u64::from(it) * 1000).checked_sub(age));
        let (sum, weight) = later
            .fold((age, 1), |(sum, weight), left| (sum + PART_WEIGHT * left, weight + PART_WEIGHT));
        Seconds::from_millis(sum / weight)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forecast_keeps_the_mean_and_the_tail_of_any_number_of_runs() {
        assert_eq!(Forecast::of(std::iter::empty()), None);
        for count in 1..=30 {
            let forecast = Forecast::of((1..=count).map(|it| it * 1000)).unwrap();
            let mean = u64::from(count + 1) * 500_000;
            assert!(forecast.mean().as_millis().abs_diff(mean) <= 1000, "{count}");
            assert!(forecast.short() <= forecast.mean() && forecast.mean() <= forecast.long());
        }
    }

    #[test]
    fn a_task_that_has_outlived_its_likes_is_expected_to_run_as_long_again() {
        let forecast = Forecast::of([10, 10, 10, 10, 1000].into_iter()).unwrap();
        let remaining = |age| forecast.remaining(Seconds::new(age)).as_millis() / 1000;
        assert_eq!([0, 100, 5000].map(remaining), [201, 785, 5000]);
        assert_eq!(forecast.within(Seconds::new(60)).long(), Seconds::new(60));
    }
}
