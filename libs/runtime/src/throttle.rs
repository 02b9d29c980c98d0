//! Limits the rate of each caller's requests.

use std::collections::BTreeMap;

use bus_schema::internal::Time;
use bus_schema::limits::{BYTES_PER_CALL, MAX_CALLS_PER_SECOND};
use bus_schema::v1::{Code, Problem};
use bus_schema::{UserName, subject};

use crate::{Bus, Request};

const MICROS: u64 = 1_000_000;
/// Answering every call of a flood would crowd out what is sent to others.
const REFUSALS_PER_SECOND: u64 = 10_000;
const MAX_CALLERS: usize = 16_384;

/// How many calls a message of this size counts as.
fn weight(bytes: usize) -> usize {
    1 + bytes / BYTES_PER_CALL
}

/// A caller may run up to a second ahead of the rate.
struct Meter<K> {
    per_second: u64,
    /// When each will have paid off its calls, in microseconds.
    paid_until: BTreeMap<K, u64>,
    pruned: Time,
}

impl<K: Ord + Clone> Meter<K> {
    fn new(per_second: u64) -> Self {
        Self { per_second, paid_until: BTreeMap::new(), pruned: Time(0) }
    }

    fn take(&mut self, now: Time, caller: &K, calls: usize) -> bool {
        let micros = now.0.saturating_mul(1000);
        if now.0 >= self.pruned.0 + 1000 {
            self.pruned = now;
            self.paid_until.retain(|_, until| *until > micros);
        }
        let cost = calls as u64 * MICROS / self.per_second;
        if let Some(until) = self.paid_until.get_mut(caller) {
            let allowed = *until < micros + MICROS;
            *until = if allowed { micros.max(*until) + cost } else { *until };
            return allowed;
        }
        // Those that do not fit go uncounted for under a second.
        if self.paid_until.len() < MAX_CALLERS {
            self.paid_until.insert(caller.clone(), micros + cost);
        }
        true
    }
}

pub struct Throttle<K> {
    calls: Meter<K>,
    refusals: Meter<K>,
}

impl<K: Ord + Clone> Default for Throttle<K> {
    fn default() -> Self {
        Self { calls: Meter::new(MAX_CALLS_PER_SECOND), refusals: Meter::new(REFUSALS_PER_SECOND) }
    }
}

impl<K: Ord + Clone> Throttle<K> {
    pub fn admit(&mut self, now: Time, caller: &K, bytes: usize) -> Result<(), Problem> {
        if self.calls.take(now, caller, weight(bytes)) {
            return Ok(());
        }
        let message = format!(
            "that is over {MAX_CALLS_PER_SECOND} calls a second: slow down, or put more into each"
        );
        Err(Problem::new(Code::TooFast, message))
    }

    /// Whether a refusal is to be sent. Those of a flood mostly are not.
    pub fn may_refuse(&mut self, now: Time, caller: &K, problem: &Problem) -> bool {
        problem.code != Code::TooFast || self.refusals.take(now, caller, 1)
    }
}

impl Throttle<UserName> {
    /// Tells whether a screened request may be served, and otherwise refuses it.
    pub fn lets_through(&mut self, now: Time, request: &Request, bus: &Bus) -> bool {
        let Ok((user, _)) = subject::parse_caller(&request.subject) else { return true };
        let Err(problem) = self.admit(now, &user, request.payload.len()) else { return true };
        if self.may_refuse(now, &user, &problem) {
            bus.refuse(&request.reply, problem);
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admitted(throttle: &mut Throttle<u8>, at_ms: u64, caller: u8, bytes: usize) -> u64 {
        let calls = 0..3 * MAX_CALLS_PER_SECOND;
        calls.filter(|_| throttle.admit(Time(at_ms), &caller, bytes).is_ok()).count() as u64
    }

    #[test]
    fn a_caller_gets_a_burst_and_then_the_rate_whatever_others_do() {
        let mut throttle = Throttle::default();
        assert_eq!(admitted(&mut throttle, 5000, 1, 10), MAX_CALLS_PER_SECOND);
        assert_eq!(admitted(&mut throttle, 5100, 1, 10), MAX_CALLS_PER_SECOND / 10);
        assert_eq!(admitted(&mut throttle, 5100, 2, 3 * BYTES_PER_CALL), MAX_CALLS_PER_SECOND / 4);
        assert_eq!(admitted(&mut throttle, 60_000, 1, 10), MAX_CALLS_PER_SECOND);
        assert_eq!(throttle.calls.paid_until.len(), 1);
    }
}
