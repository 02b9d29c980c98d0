//! Measures and deletes old sandboxes, on a thread of its own because a large one can take minutes.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io, thread};

use bus_schema::internal::LaunchId;
use tender_launcher::TaskFiles;
use tokio::sync::mpsc::{self, Sender};
use tracing::{debug, warn};

use crate::AgentError;
use crate::core::{MAX_SANDBOXES, Saved};

/// How long a folder that the journal does not list is left for the operator to find.
const STRAY_LIFETIME: Duration = Duration::from_secs(7 * 86_400);
/// A sandbox with more entries, or that cannot be walked, is taken to have this size.
const MAX_ENTRIES: usize = 10_000_000;
const UNMEASURABLE_BYTES: u64 = 1 << 30;
/// So that many small files count too, on a filesystem that has only so many inodes.
const LEAST_FILE_BYTES: u64 = 4096;

pub(crate) type Sizes = Sender<(LaunchId, u64)>;

pub(crate) enum Chore {
    Measure,
    Remove,
}

pub(crate) struct Collector(Sender<(Chore, LaunchId)>);

impl Collector {
    /// It begins with the old folders that the journal does not list, which a crash can leave.
    pub(crate) fn start(tasks_dir: &Path, saved: &Saved, sizes: Sizes) -> Result<Self, AgentError> {
        let strays = strays(tasks_dir, saved).map_err(AgentError::file("list", tasks_dir))?;
        let (queue, mut chores) = mpsc::channel::<(Chore, LaunchId)>(2 * MAX_SANDBOXES);
        let dir = tasks_dir.to_owned();
        let collect = move || {
            strays.into_iter().for_each(remove);
            while let Some((chore, launch)) = chores.blocking_recv() {
                let folder = dir.join(launch.to_string());
                if let Chore::Remove = chore {
                    remove(folder.clone());
                }
                if sizes.blocking_send((launch, size_of(folder))).is_err() {
                    debug!(%launch, "the agent is stopping");
                }
            }
        };
        let thread = thread::Builder::new().name("collector".into()).spawn(collect);
        thread.map_err(AgentError::file("start a thread to clean", tasks_dir))?;
        Ok(Self(queue))
    }

    pub(crate) fn add(&self, chore: Chore, launch: LaunchId) {
        if let Err(error) = self.0.try_send((chore, launch)) {
            warn!(%launch, %error, "an old sandbox is left for a later start");
        }
    }
}

fn size_of(folder: PathBuf) -> u64 {
    let (mut folders, mut bytes, mut entries) = (vec![folder], 0, 0);
    let mut walk = || {
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(folder)? {
                let entry = entry?;
                let found = entry.metadata()?;
                bytes += (found.blocks() * 512).max(LEAST_FILE_BYTES);
                folders.extend(found.is_dir().then(|| entry.path()));
                entries += 1;
                if entries > MAX_ENTRIES {
                    return Err(io::ErrorKind::FileTooLarge.into());
                }
            }
        }
        io::Result::Ok(())
    };
    match walk() {
        Err(error) if error.kind() != io::ErrorKind::NotFound => bytes.max(UNMEASURABLE_BYTES),
        _ => bytes,
    }
}

fn strays(tasks_dir: &Path, saved: &Saved) -> io::Result<Vec<PathBuf>> {
    let mut strays = Vec::new();
    for entry in fs::read_dir(tasks_dir)? {
        let entry = entry?;
        let launch = entry.file_name().to_str().and_then(|name| name.parse().ok());
        if launch.is_some_and(|launch| !saved.knows(launch)) {
            let age = entry.metadata()?.modified()?.elapsed().unwrap_or_default();
            strays.extend((STRAY_LIFETIME <= age).then(|| entry.path()));
        }
    }
    Ok(strays)
}

fn remove(folder: PathBuf) {
    if let Err(error) = TaskFiles::new(folder).remove() {
        warn!(%error, "cannot remove an old sandbox");
    }
}
