//! When each phase of a launch ran, for the agent's traces.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Timing {
    pub name: String,
    /// Both are nanoseconds since 1970.
    start: u64,
    end: u64,
    pub failed: bool,
}

impl Timing {
    pub fn start(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_nanos(self.start)
    }

    pub fn end(&self) -> SystemTime {
        UNIX_EPOCH + Duration::from_nanos(self.end)
    }

    /// A phase that began when this one ended, and ends now.
    pub fn followed_by(&self, name: &str, failed: bool) -> Self {
        Self { name: name.into(), start: self.end, end: now(), failed }
    }
}

/// Times phases that follow one another. The default one is off, and reads no clock.
#[derive(Clone, Default)]
pub struct Stopwatch {
    last: Option<u64>,
    pub timings: Vec<Timing>,
}

impl Stopwatch {
    pub fn start(is_on: bool) -> Self {
        Self { last: is_on.then(now), timings: Vec::new() }
    }

    /// Notes that a phase has just ended with this result.
    pub fn lap<T, E>(&mut self, name: &str, result: Result<T, E>) -> Result<T, E> {
        if let Some(last) = &mut self.last {
            let (end, failed) = (now(), result.is_err());
            let start = std::mem::replace(last, end);
            self.timings.push(Timing { name: name.into(), start, end, failed });
        }
        result
    }
}

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos() as u64
}
