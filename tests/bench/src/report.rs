//! Turning samples into figures and verdicts.

/// By nearest rank. Not a number if there is no sample.
pub fn percentile(samples: impl IntoIterator<Item = f64>, percent: usize) -> f64 {
    let mut sorted: Vec<f64> = samples.into_iter().collect();
    sorted.sort_by(f64::total_cmp);
    let rank = (sorted.len() * percent).div_ceil(100);
    sorted.get(rank.saturating_sub(1)).copied().unwrap_or(f64::NAN)
}

pub fn median(samples: impl IntoIterator<Item = f64>) -> f64 {
    percentile(samples, 50)
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
    Under(f64),
}

/// A line that gives a figure and says whether it meets its target.
pub fn verdict(what: &str, figure: f64, bound: Bound) -> String {
    let (holds, target) = match bound {
        Bound::AtLeast(least) => (figure >= least, format!("at least {least}")),
        Bound::AtMost(most) => (figure <= most, format!("at most {most}")),
        Bound::Under(limit) => (figure < limit, format!("under {limit}")),
    };
    format!("{what}: {figure:.2} (target {target}: {})", if holds { "met" } else { "MISSED" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_go_by_nearest_rank() {
        assert_eq!(median([5.0, 1.0, 3.0, 2.0, 4.0]), 3.0);
        assert_eq!(percentile((1..=200).map(f64::from), 99), 198.0);
    }

    #[test]
    fn no_sample_meets_no_target() {
        for bound in [Bound::AtLeast(0.0), Bound::AtMost(1.0), Bound::Under(1.0)] {
            assert!(verdict("it", median([]), bound).contains("MISSED"));
        }
    }
}
