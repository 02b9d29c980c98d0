//! Whether a holder can be sure that no rival has had the time to take over.

use std::time::Instant;

use bus_schema::internal::timing::{LEASE_LISTEN_FOR, LEASE_SURE_FOR};

/// Follows the holder's own beats as NATS hands them back, which proves that they were sent.
pub struct Pulse {
    last_echo: Instant,
    in_doubt_until: Instant,
}

impl Pulse {
    /// For a lease that was claimed no earlier than `claimed`.
    pub fn new(claimed: Instant) -> Self {
        Self { last_echo: claimed, in_doubt_until: claimed }
    }

    pub fn echo(&mut self, now: Instant) {
        if now > self.last_echo + LEASE_SURE_FOR {
            self.in_doubt_until = now + LEASE_LISTEN_FOR;
        }
        self.last_echo = now;
    }

    /// In the past while it is in doubt.
    pub fn sure_until(&self) -> Instant {
        if self.last_echo < self.in_doubt_until {
            self.last_echo
        } else {
            self.last_echo + LEASE_SURE_FOR
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn after_a_gap_it_is_sure_again_only_once_a_successor_would_have_been_heard() {
        let start = Instant::now();
        let mut pulse = Pulse::new(start);
        let sure = [500, 2900, 9000, 9001, 9500, 10_000, 13_000].map(|millis| {
            let now = start + Duration::from_millis(millis);
            pulse.echo(now);
            now < pulse.sure_until()
        });
        assert_eq!(sure, [true, true, false, false, false, true, false]);
    }
}
