//! What each task has used over time, in bounded memory. It is lost when the agent restarts.

use std::collections::BTreeMap;

use bus_schema::Seconds;
use bus_schema::internal::{LaunchId, Time};
use bus_schema::v1::UseSample;

/// A task that ends sooner is never measured, unless someone asks.
pub(crate) const MEASURE_EVERY: Seconds = Seconds::new(10);
const MAX_SAMPLES: usize = 120;
const MAX_ENDED: usize = 1024;

struct Series {
    samples: Vec<UseSample>,
    /// Between those. It doubles whenever they are too many.
    step_ms: u64,
    latest: UseSample,
}

#[derive(Default)]
pub(crate) struct Meters(BTreeMap<LaunchId, Series>);

impl Meters {
    pub(crate) fn add(&mut self, launch: LaunchId, began: Time, sample: UseSample) {
        let series = self.0.entry(launch).or_insert_with(|| Series {
            samples: vec![UseSample::new(began.0)],
            step_ms: MEASURE_EVERY.as_millis(),
            latest: sample,
        });
        series.latest = sample;
        if series.samples.last().is_none_or(|last| sample.at_ms >= last.at_ms + series.step_ms) {
            series.samples.push(sample);
        }
        if series.samples.len() > MAX_SAMPLES {
            series.samples = series.samples.iter().copied().step_by(2).collect();
            series.step_ms *= 2;
        }
    }

    /// With the latest, whatever the step.
    pub(crate) fn samples(&self, launch: LaunchId) -> Option<Vec<UseSample>> {
        let series = self.0.get(&launch)?;
        let latest = Some(series.latest).filter(|it| series.samples.last() != Some(it));
        Some(series.samples.iter().copied().chain(latest).collect())
    }

    pub(crate) fn forget_oldest(&mut self, is_live: impl Fn(LaunchId) -> bool) {
        let ended = self.0.iter().filter(|(launch, _)| !is_live(**launch));
        let mut ended: Vec<_> = ended.map(|(&launch, it)| (it.latest.at_ms, launch)).collect();
        ended.sort_unstable();
        for (_, launch) in &ended[..ended.len().saturating_sub(MAX_ENDED)] {
            self.0.remove(launch);
        }
    }
}

#[cfg(test)]
mod tests {
    use bus_schema::internal::{OfferId, ShardId};

    use super::*;

    #[test]
    fn a_long_task_keeps_its_whole_life_in_few_samples() {
        let offer = OfferId { shard: ShardId(0), started: Time(0), seq: 1 };
        let (mut meters, launch) = (Meters::default(), LaunchId { offer, index: 0 });
        (1..=10_000).for_each(|at| meters.add(launch, Time(0), UseSample::new(at * 10_000)));
        let times: Vec<_> = meters.samples(launch).unwrap().iter().map(|it| it.at_ms).collect();
        assert!((MAX_SAMPLES / 2..=MAX_SAMPLES + 1).contains(&times.len()));
        assert_eq!((times[0], times[times.len() - 1]), (0, 100_000_000));
        assert!(times.windows(2).all(|pair| pair[1] - pair[0] <= 200_000_000 / MAX_SAMPLES as u64));
    }
}
