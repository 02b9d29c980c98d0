//! Use over time, in bounded memory.

use std::collections::VecDeque;
use std::time::Duration;

use bus_schema::Milli;
use serde::Serialize;

use super::{Census, GpuState};

const SAMPLES_PER_TIER: usize = 1800;
/// The least time between samples: the first tier reaches back an hour, the second over a day.
const SPACING_MS: [u64; 2] = [2000, 50_000];
const POINTS_DRAWN: u64 = 240;

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize)]
pub struct Sample {
    pub at_ms: u64,
    /// The cluster could not be read at some time since the sample before.
    pub after_gap: bool,
    pub gpus: Milli,
    pub gpus_allocated: Milli,
    /// The part of `gpus_allocated` that does not compute.
    pub gpus_idle: Milli,
    pub cpus: Milli,
    pub cpus_allocated: Milli,
    /// Tasks that declared wants lack, those of jobs included.
    pub waiting: Milli,
}

impl Sample {
    fn of(at_ms: u64, census: &Census) -> Self {
        let gpus = census.agents.iter().flat_map(|it| it.gpus.iter().zip(super::gpu_states(it)));
        let idle = gpus.filter(|&(_, state)| state == GpuState::Idle).map(|(gpu, _)| gpu.used.0);
        Self {
            at_ms,
            after_gap: false,
            gpus: Milli(
                census.agents.iter().flat_map(|it| &it.gpus).map(|it| it.capacity().0).sum(),
            ),
            gpus_allocated: census.used.gpus,
            gpus_idle: Milli(idle.sum()),
            cpus: census.total.cpus,
            cpus_allocated: census.used.cpus,
            waiting: Milli::whole(census.frameworks.iter().map(|it| it.row.waiting).sum()),
        }
    }

    fn mean(samples: &[Self]) -> Option<Self> {
        let at_ms = samples.last()?.at_ms;
        let mean = |of: fn(&Self) -> Milli| {
            Milli(samples.iter().map(|it| of(it).0).sum::<u64>() / samples.len() as u64)
        };
        Some(Self {
            at_ms,
            after_gap: samples.iter().any(|it| it.after_gap),
            gpus: mean(|it| it.gpus),
            gpus_allocated: mean(|it| it.gpus_allocated),
            gpus_idle: mean(|it| it.gpus_idle),
            cpus: mean(|it| it.cpus),
            cpus_allocated: mean(|it| it.cpus_allocated),
            waiting: mean(|it| it.waiting),
        })
    }
}

#[derive(Default)]
struct Tier {
    samples: VecDeque<Sample>,
    has_gap: bool,
}

#[derive(Default)]
pub struct History([Tier; 2]);

impl History {
    /// `None` is a reading that failed.
    pub fn record(&mut self, now_ms: u64, census: Option<&Census>) {
        let sample = census.map(|census| Sample::of(now_ms, census));
        for (tier, spacing) in self.0.iter_mut().zip(SPACING_MS) {
            let Some(sample) = sample else {
                tier.has_gap = true;
                continue;
            };
            // The date may have been set back.
            while tier.samples.pop_back_if(|last| last.at_ms > now_ms).is_some() {}
            if tier.samples.back().is_none_or(|last| now_ms - last.at_ms >= spacing) {
                if tier.samples.len() == SAMPLES_PER_TIER {
                    tier.samples.pop_front();
                }
                let after_gap = std::mem::take(&mut tier.has_gap);
                tier.samples.push_back(Sample { after_gap, ..sample });
            }
        }
    }

    pub fn over(&self, now_ms: u64, span: Duration) -> Vec<Sample> {
        let [fine, coarse] = &self.0;
        let from = now_ms.saturating_sub(span.as_millis().try_into().unwrap_or(u64::MAX));
        let seam = fine.samples.front().map_or(u64::MAX, |first| first.at_ms);
        let all = coarse.samples.iter().take_while(|it| it.at_ms < seam).chain(&fine.samples);
        let all: Vec<Sample> = all.filter(|it| it.at_ms >= from).copied().collect();
        let covered = all.first().map_or(0, |first| now_ms.saturating_sub(first.at_ms));
        // A power of two, so that the points do not shift as the history grows.
        let width = (covered / POINTS_DRAWN + 1).next_power_of_two();
        all.chunk_by(|a, b| a.at_ms / width == b.at_ms / width).filter_map(Sample::mean).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_days_of_readings_leave_a_day_in_bounded_memory_and_keep_their_gaps() {
        let (mut history, mut census) = (History::default(), Census::default());
        census.used.cpus = Milli::whole(3);
        let (day, end) = (Duration::from_secs(86_400), 2 * 86_400_000);
        for now in (0..=end).step_by(1000) {
            history.record(now, Some(&census).filter(|_| now != end - 7_200_000));
        }
        assert!(history.0.iter().all(|tier| tier.samples.len() == SAMPLES_PER_TIER));
        let points = history.over(end, day);
        assert!((120..=241).contains(&points.len()), "{}", points.len());
        assert!(points[0].at_ms < end - 85_000_000 && points.is_sorted_by_key(|it| it.at_ms));
        assert!(points.iter().all(|it| it.cpus_allocated == Milli::whole(3)));
        assert_eq!(points.iter().filter(|it| it.after_gap).count(), 1);

        history.record(5000, Some(&census));
        assert_eq!(history.over(5000, day).len(), 1);
    }
}
