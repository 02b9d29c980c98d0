//! Deletes old sandboxes, on a thread of its own because a large one can take minutes.

use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, SyncSender};
use std::{fs, io, thread};

use bus_schema::internal::LaunchId;
use tender_host::launcher::TaskFiles;
use tracing::warn;

use crate::AgentError;
use crate::core::{MAX_SANDBOXES, SANDBOX_LIFETIME, Saved};

pub(crate) struct Collector(SyncSender<LaunchId>);

impl Collector {
    /// It begins with the old folders that the journal does not list, which a crash can leave.
    pub(crate) fn start(tasks_dir: &Path, saved: &Saved) -> Result<Self, AgentError> {
        let strays = strays(tasks_dir, saved).map_err(AgentError::file("list", tasks_dir))?;
        let (queue, launches) = mpsc::sync_channel::<LaunchId>(MAX_SANDBOXES);
        let dir = tasks_dir.to_owned();
        let collect = move || {
            let folders = launches.iter().map(|launch| dir.join(launch.to_string()));
            strays.into_iter().chain(folders).for_each(remove);
        };
        let thread = thread::Builder::new().name("collector".into()).spawn(collect);
        thread.map_err(AgentError::file("start a thread to clean", tasks_dir))?;
        Ok(Self(queue))
    }

    pub(crate) fn collect(&self, launch: LaunchId) {
        if let Err(error) = self.0.try_send(launch) {
            warn!(%launch, %error, "an old sandbox is left for a later start to remove");
        }
    }
}

fn strays(tasks_dir: &Path, saved: &Saved) -> io::Result<Vec<PathBuf>> {
    let mut strays = Vec::new();
    for entry in fs::read_dir(tasks_dir)? {
        let entry = entry?;
        let launch = entry.file_name().to_str().and_then(|name| name.parse().ok());
        if launch.is_some_and(|launch| !saved.knows(launch)) {
            let age = entry.metadata()?.modified()?.elapsed().unwrap_or_default();
            strays.extend((SANDBOX_LIFETIME <= age.into()).then(|| entry.path()));
        }
    }
    Ok(strays)
}

fn remove(folder: PathBuf) {
    if let Err(error) = TaskFiles::new(folder).remove() {
        warn!(%error, "cannot remove an old sandbox");
    }
}
