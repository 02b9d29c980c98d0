//! When a total was used, so that it can be summed over any period.
//!
//! Each attempt is a span, over which its use is spread evenly. When there are too many, they are poured
//! into steps, which are the longer the older they are. That never changes the sum.

use std::collections::BTreeMap;
use std::ops::Range;

use serde::{Deserialize, Serialize};

const MINUTE: u64 = 60_000;
const HOUR: u64 = 60 * MINUTE;
const DAY: u64 = 24 * HOUR;
/// The length of a step, and for how long steps have it. All before the last is one step of a day.
const STEPS: [(u64, u64); 3] = [(MINUTE, 2 * HOUR), (HOUR, 8 * DAY), (DAY, 400 * DAY)];
/// Well above the number of those steps.
const MAX_SPANS: usize = 1200;

/// Thousandths of jobs submitted, and milliseconds of run time, CPU time, CPUs held and GPUs held.
pub type Amounts = [u64; 5];

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Used(
    pub Amounts,
    /** The peak memory. */ pub u64,
    /** Milliseconds of GPUs idle. */
    #[serde(default)]
    pub u64,
);

impl Used {
    pub fn add(&mut self, other: &Self) {
        self.0 = std::array::from_fn(|at| self.0[at].saturating_add(other.0[at]));
        self.1 = self.1.max(other.1);
        self.2 = self.2.saturating_add(other.2);
    }

    /// What falls within `period`, if all of it was used over `span`. The parts of a span add up exactly.
    pub fn within(&self, span: &Range<u64>, period: &Range<u64>) -> Self {
        let (from, to) = (span.start.max(period.start), span.end.min(period.end));
        if from >= to {
            return Self::default();
        }
        let until = |amount: u64, time: u64| {
            (u128::from(amount) * u128::from(time - span.start) / u128::from(span.end - span.start))
                as u64
        };
        let part = |amount| until(amount, to) - until(amount, from);
        Self(self.0.map(part), self.1, part(self.2))
    }
}

type Stored = Vec<((u64, u64), Used)>;

/// By the span's start and end, in milliseconds since 1970.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub struct Timeline(BTreeMap<(u64, u64), Used>);

impl From<Stored> for Timeline {
    fn from(spans: Stored) -> Self {
        Self(spans.into_iter().collect())
    }
}

impl From<Timeline> for Stored {
    fn from(timeline: Timeline) -> Self {
        timeline.0.into_iter().collect()
    }
}

impl Timeline {
    pub fn add(&mut self, span: Range<u64>, used: &Used) {
        let end = span.end.max(span.start.saturating_add(1));
        self.0.entry((span.start, end)).or_default().add(used);
        if self.0.len() > MAX_SPANS {
            self.pour_into_steps();
        }
    }

    pub fn within(&self, period: &Range<u64>) -> Used {
        let mut sum = Used::default();
        self.0.iter().for_each(|(&(from, to), used)| sum.add(&used.within(&(from..to), period)));
        sum
    }

    fn pour_into_steps(&mut self) {
        let now = self.0.keys().map(|&(_, to)| to).max().unwrap_or(0);
        for ((from, to), used) in std::mem::take(&mut self.0) {
            let mut time = from;
            while time < to {
                let step = step_at(time, now);
                let part = used.within(&(from..to), &(time..step.end));
                self.0.entry((step.start, step.end)).or_default().add(&part);
                time = step.end;
            }
        }
    }
}

fn step_at(time: u64, now: u64) -> Range<u64> {
    let floor = |time: u64, length: u64| time - time % length;
    let mut since = 0;
    for (at, &(length, age)) in STEPS.iter().enumerate() {
        // The steps of one length begin where a longer step ends.
        let longer = STEPS.get(at + 1).map_or(DAY, |&(longer, _)| longer);
        since = floor(now.saturating_sub(age), longer);
        if time >= since {
            let start = floor(time, length);
            return start..start.saturating_add(length).min(now);
        }
    }
    since - DAY..since
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn periods_add_up_and_whole_days_stay_exact_however_many_spans_there_are() {
        for seed in 0..10 {
            let (mut rng, mut timeline) = (fastrand::Rng::with_seed(seed), Timeline::default());
            let (mut spans, mut now) = (Vec::new(), 20_000 * DAY);
            for _ in 0..3000 {
                now += rng.u64(..8 * HOUR);
                let longest = [MINUTE, DAY, 20 * DAY][rng.usize(..3)];
                let span = now - rng.u64(1..longest)..now;
                timeline.add(span.clone(), &Used([span.end - span.start; 5], 1, 0));
                spans.push(span);
            }
            assert!(timeline.0.len() <= MAX_SPANS);
            let truth = |period: &Range<u64>| -> u64 {
                let overlap = |it: &Range<u64>| {
                    it.end.min(period.end).saturating_sub(it.start.max(period.start))
                };
                spans.iter().map(overlap).sum()
            };
            let told = |period: &Range<u64>| timeline.within(period).0[0];
            let today = now - now % DAY;
            let month = today - 60 * DAY..today - 30 * DAY;
            assert!(told(&month).abs_diff(truth(&month)) < 1000, "seed {seed}");
            let edge = now - rng.u64(..600 * DAY);
            assert_eq!(told(&(0..edge)) + told(&(edge..u64::MAX)), truth(&(0..u64::MAX)));
        }
    }
}
