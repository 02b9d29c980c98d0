//! How long a want waits before agents are held for it.
//!
//! A hold leaves resources idle until it is full, and most requests find room without one. So a want holds
//! only once it has waited half as long again as that is expected to take, which follows the cluster's own run
//! times. With nothing to judge by, or room close at hand, it holds at once.

use bus_schema::Seconds;
use bus_schema::internal::timing::{BRIEF_WAIT, HOLD_STALLS_AFTER};
use bus_schema::internal::{Orders, RoomOutlook, Time};

const WAITS_A_DRAIN: f64 = 1.5;
/// After holding for so many times as long as it had waited, it trusts no forecast that has failed it.
const TRUSTS_FOR: f64 = 3.0;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Patience {
    /// Of the work that it is for. Other work begins anew.
    waiting_since: Time,
    holding_since: Option<Time>,
    holds_spare: bool,
    is_out: bool,
}

impl Patience {
    /// `room` is when the cluster could have room for it. Tells whether its orders change.
    pub fn review(&mut self, now: Time, waiting_since: Time, room: RoomOutlook) -> bool {
        let before = self.orders(Orders::default());
        if self.waiting_since != waiting_since {
            *self = Self { waiting_since, ..Self::default() };
        }
        let millis = |span: Seconds| span.as_millis() as f64;
        let is_due = match room {
            RoomOutlook::NotAsked => false,
            RoomOutlook::Unknown => true,
            RoomOutlook::By(by) => {
                by <= now + BRIEF_WAIT
                    || millis(now.since(waiting_since)) >= WAITS_A_DRAIN * millis(by.since(now))
            }
        };
        self.holding_since = self.holding_since.or(is_due.then_some(now));
        if let Some(since) = self.holding_since {
            let waited = since.since(waiting_since).max(HOLD_STALLS_AFTER);
            self.holds_spare = now.since(since) >= waited;
            self.is_out = millis(now.since(since)) >= TRUSTS_FOR * millis(waited);
        }
        before != self.orders(Orders::default())
    }

    pub fn orders(&self, others: Orders) -> Orders {
        Orders {
            may_hold: self.holding_since.is_some(),
            holds_spare: self.holds_spare,
            is_out_of_patience: self.is_out,
            ..others
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first hour at which it may hold, holds a spare, and is out of patience.
    fn stages(room: impl Fn(Time) -> RoomOutlook) -> [Option<u64>; 3] {
        let (mut patience, mut stages) = (Patience::default(), [None; 3]);
        for hour in 0..100 {
            let now = Time(hour * 3_600_000);
            patience.review(now, Time(0), room(now));
            let orders = patience.orders(Orders::default());
            let reached = [orders.may_hold, orders.holds_spare, orders.is_out_of_patience];
            stages.iter_mut().zip(reached).for_each(|(at, is)| *at = at.or(is.then_some(hour)));
        }
        stages
    }

    #[test]
    fn it_holds_at_once_only_if_that_is_cheap_or_nothing_is_known() {
        let after = |secs| move |now| RoomOutlook::By(now + Seconds::new(secs));
        assert_eq!(stages(after(4 * 3600)), [Some(6), Some(12), Some(24)]);
        assert_eq!(stages(after(30))[0], Some(0));
        assert_eq!(stages(|_| RoomOutlook::Unknown)[0], Some(0));
        assert_eq!(stages(|_| RoomOutlook::NotAsked), [None; 3]);
    }
}
