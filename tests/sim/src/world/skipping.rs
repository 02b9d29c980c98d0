//! Jumps over the times in which only timers and heartbeats would run, so that weeks take minutes.

use bus_schema::Seconds;
use bus_schema::internal::Time;
use bus_schema::internal::timing::REVIEW_EVERY;

use super::{Happening, World};

/// After a task ends, timers run as they are until each request has had its next review.
const SETTLING: Seconds = Seconds::from_millis(REVIEW_EVERY.as_millis() + 120);
/// Each timer also fires this often while no task ends, and just before one does after a pause.
const WAKES_EVERY: Seconds = Seconds::new(600);
const PAUSE: Seconds = Seconds::new(60);
const LEAD_MS: u64 = 20;

impl World {
    pub fn run_skipping_until(&mut self, end: Time) {
        let next_end = |world: &Self| {
            let task_end = world.agenda.first_time(|it| matches!(it, Happening::TaskEnd(..)));
            task_end.map_or(end, |at| at.min(end))
        };
        while self.now < end {
            self.run_for(next_end(self).since(self.now).min(SETTLING).as_millis());
            while self.has_messages_in_flight() && self.now < end {
                self.run_for(1);
            }
            if self.now < self.last_task_end + SETTLING {
                continue;
            }
            let next = next_end(self).min(self.now + WAKES_EVERY);
            let wakes = next.since(self.now) >= PAUSE;
            if next.since(self.now).as_millis() > LEAD_MS {
                self.skip_to(Time(next.0 - if wakes { LEAD_MS } else { 0 }), wakes);
            }
            self.run_for(next.since(self.now).as_millis());
        }
    }

    fn has_messages_in_flight(&self) -> bool {
        use Happening::{Call, Delivery, Event, ToBatch};
        let is_message = |it: &_| matches!(it, Delivery(_) | Call(..) | Event(..) | ToBatch(_));
        self.agenda.first_time(is_message).is_some()
    }

    fn skip_to(&mut self, time: Time, wakes: bool) {
        let span = time.since(self.now);
        self.now = time;
        self.allocators.iter_mut().for_each(|allocator| allocator.skip_to(time));
        self.seats.values_mut().for_each(|seat| seat.proxy.skip_to(time));
        for (at, happening) in self.agenda.take_before(time) {
            // In the order in which each has news for the next.
            let delay = match happening {
                Happening::AccountsTick if wakes => 0,
                Happening::AllocatorTick(_) if wakes => 1,
                Happening::ProxyTick(_) if wakes => 5,
                _ => at.0 + span.as_millis() - time.0,
            };
            self.schedule(Time(time.0 + delay), happening);
        }
    }
}
