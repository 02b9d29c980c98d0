//! A folder that an idle launcher prepares, so that the next task need not wait for the filesystem.

use std::path::Path;
use std::time::{Duration, Instant};

use tender_host::HostError;

use crate::TaskFiles;

/// No launch's id begins with a dot.
const NAME: &str = ".next";
/// In a burst it would only add a rename to each launch.
const QUIET: Duration = Duration::from_millis(50);

pub(super) struct NextFolder {
    files: TaskFiles,
    is_ready: bool,
    prepare_at: Option<Instant>,
}

impl NextFolder {
    pub fn new(tasks_dir: &Path, now: Instant) -> Self {
        let files = TaskFiles::new(tasks_dir.join(NAME));
        Self { files, is_ready: false, prepare_at: Some(now + QUIET) }
    }

    /// As [`TaskFiles::claim`].
    pub fn claim(&mut self, files: &TaskFiles, now: Instant) -> Result<bool, HostError> {
        self.prepare_at = Some(now + QUIET);
        match std::mem::take(&mut self.is_ready) {
            true => files.claim_from(&self.files),
            false => files.claim(),
        }
    }

    pub fn next_check(&self) -> Option<Instant> {
        self.prepare_at
    }

    /// After an error it is not tried again until the next launch.
    pub fn on_time(&mut self, now: Instant) -> Result<(), HostError> {
        if self.prepare_at.take_if(|at| *at <= now).is_some() {
            self.files.prepare()?;
            self.is_ready = true;
        }
        Ok(())
    }

    pub fn remove(&mut self) -> Result<(), HostError> {
        self.is_ready = false;
        self.files.remove()
    }
}
