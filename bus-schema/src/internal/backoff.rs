//! The one backoff: pauses that double up to a bound.

use crate::Seconds;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Backoff {
    first: Seconds,
    longest: Seconds,
}

impl Backoff {
    pub const fn new(first: Seconds, longest: Seconds) -> Self {
        Self { first, longest }
    }

    /// The pause that follows so many earlier ones.
    pub fn pause(self, earlier: u32) -> Seconds {
        let millis = self.first.as_millis().saturating_mul(2_u64.saturating_pow(earlier));
        Seconds::from_millis(millis).min(self.longest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_and_stay_at_the_longest() {
        let backoff = Backoff::new(Seconds::new(2), Seconds::new(9));
        assert_eq!(
            [0, 1, 2, 3, u32::MAX].map(|it| backoff.pause(it)),
            [2, 4, 8, 9, 9].map(Seconds::new)
        );
    }
}
