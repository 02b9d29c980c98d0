//! Whether JetStream takes this process's writes, for `/healthz` and `tender doctor`.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// Longer than most elections.
const TOLERATED: Duration = Duration::from_secs(7);
/// A writer tries again sooner than this, unless another server has taken its place.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(20);

struct Failure {
    first: Instant,
    last: Instant,
    cause: String,
}

/// By stream.
fn failures() -> MutexGuard<'static, BTreeMap<&'static str, Failure>> {
    static FAILURES: Mutex<BTreeMap<&'static str, Failure>> = Mutex::new(BTreeMap::new());
    let mut failures = FAILURES.lock().unwrap_or_else(PoisonError::into_inner);
    failures.retain(|_, failure| failure.last.elapsed() < FORGOTTEN_AFTER);
    failures
}

/// Takes the outcome of each write to a stream, and hands it back.
pub fn note<T, E: Display>(stream: &'static str, outcome: Result<T, E>) -> Result<T, E> {
    let (mut failures, now) = (failures(), Instant::now());
    let first = failures.remove(stream).map_or(now, |earlier| earlier.first);
    if let Err(error) = &outcome {
        failures.insert(stream, Failure { first, last: now, cause: error.to_string() });
    }
    outcome
}

pub(crate) fn has_failed(stream: &str) -> bool {
    failures().contains_key(stream)
}

/// What is wrong and what to do, if writes have been failing for a while.
pub fn trouble() -> Option<String> {
    let failures = failures();
    let lasting = failures.values().find(|failure| failure.last - failure.first >= TOLERATED)?;
    Some(format!(
        "JetStream takes no writes ({}). Look at the disk that holds its data, by default in \
         /var/lib/tender-nats on each NATS host. If that is or was full, make room and then restart \
         nats-server, as with `systemctl restart tender-nats`",
        lasting.cause
    ))
}
