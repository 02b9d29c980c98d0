use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::{Error, Kind};

/// How soon a fetch that waits for something notices that it was cancelled.
pub(crate) const CANCEL_CHECK: Duration = Duration::from_millis(100);

/// Shared between a fetch and whoever waits for it: how far it is, and whether it is still wanted.
#[derive(Debug, Default)]
pub struct Watch {
    is_cancelled: AtomicBool,
    progress: Mutex<String>,
}

impl Watch {
    pub fn cancel(&self) {
        self.is_cancelled.store(true, Ordering::Relaxed);
    }

    pub fn progress(&self) -> String {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn say(&self, progress: impl Into<String>) {
        *self.progress.lock().unwrap_or_else(PoisonError::into_inner) = progress.into();
    }

    /// Ends early, with an error, if the fetch is cancelled.
    pub fn sleep(&self, time: Duration) -> Result<(), Error> {
        let deadline = Instant::now() + time;
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            self.check()?;
            std::thread::sleep(left.min(CANCEL_CHECK));
        }
        Ok(())
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        match self.is_cancelled.load(Ordering::Relaxed) {
            true => Err(Error::new(Kind::Cancelled, "nobody waits for it any longer")),
            false => Ok(()),
        }
    }
}

pub(crate) fn size(bytes: u64) -> String {
    match bytes {
        ..0x4000_0000 => format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20)),
        _ => format!("{:.2} GiB", bytes as f64 / f64::from(1 << 30)),
    }
}
