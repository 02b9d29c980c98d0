//! The time that cores are told.

use std::time::{Instant, SystemTime, UNIX_EPOCH};

use bus_schema::internal::Time;

/// The wall time at its start plus what has elapsed since, so setting the date moves no deadline.
#[derive(Debug, Clone, Copy)]
pub struct Clock {
    origin: Time,
    started: Instant,
}

impl Clock {
    pub fn start() -> Self {
        Self::start_after(Time::default())
    }

    /// A clock that reads later than `earlier`, even if the date has been set back since then.
    pub fn start_after(earlier: Time) -> Self {
        let wall = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let origin = (Time(0) + wall.into()).max(Time(earlier.0.saturating_add(1)));
        Self { origin, started: Instant::now() }
    }

    pub fn now(&self) -> Time {
        self.origin + self.started.elapsed().into()
    }
}
