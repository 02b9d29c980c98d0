//! Which registries are being left alone because they said that they were busy.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use bus_schema::Seconds;
use bus_schema::internal::Backoff;

/// Unless the registry asks for more.
const DELAY: Backoff = Backoff::new(Seconds::from_millis(500), Seconds::new(30));
const MAX_RETRY_AFTER: Duration = Duration::from_secs(3600);
/// A refusal that comes so long after a pause has ended begins a new outage.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(60);
const MAX_PAUSES: usize = 4096;

type Key = (String, String);

#[derive(Debug, Clone)]
pub(super) struct Pause {
    /// When the outage began.
    pub since: Instant,
    pub until: Instant,
    pub cause: String,
    /// How many pauses the outage has had.
    count: u32,
}

#[derive(Default)]
pub(super) struct Pauses(Mutex<BTreeMap<Key, Pause>>);

impl Pauses {
    pub fn current(&self, key: &Key, now: Instant) -> Option<Pause> {
        self.all().get(key).filter(|pause| pause.until > now).cloned()
    }

    pub fn extend(&self, key: &Key, now: Instant, retry_after: Option<Duration>, cause: String) {
        let mut all = self.all();
        all.retain(|_, pause| pause.until + FORGOTTEN_AFTER > now);
        if all.len() >= MAX_PAUSES {
            all.pop_first();
        }
        let first = Pause { since: now, until: now, cause: String::new(), count: 0 };
        let pause = all.entry(key.clone()).or_insert(first);
        // Requests that were refused together count as one.
        if pause.until <= now {
            pause.until = now + Duration::from(DELAY.pause(pause.count));
            pause.count = pause.count.saturating_add(1);
        }
        pause.until = pause.until.max(now + retry_after.unwrap_or_default().min(MAX_RETRY_AFTER));
        pause.cause = cause;
    }

    /// The registry has answered. A pause that another request has just been asked for stands.
    pub fn end(&self, key: &Key, now: Instant) {
        self.all().retain(|other, pause| other != key || pause.until > now);
    }

    fn all(&self) -> MutexGuard<'_, BTreeMap<Key, Pause>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
