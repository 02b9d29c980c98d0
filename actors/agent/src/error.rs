//! Why an agent cannot start or go on.

use std::io;
use std::path::{Path, PathBuf};

use tender_host::HostError;
use tender_launcher::ConnectError;
use tender_runtime::RuntimeError;

#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    #[error("cannot {action} {}: {cause}", path.display())]
    File { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("another agent is using {}: stop it, or give this one another --dir", .0.display())]
    FolderInUse(PathBuf),
    #[error("cannot read the journal {}: {problem}", path.display())]
    Journal { path: PathBuf, problem: String },
    #[error(
        "{count} task(s) are running that the journal does not list, so what they hold is unknown: \
         put the journal back, wait for them, or end them with `kill {launcher_pid}`"
    )]
    UnlistedTasks { count: usize, launcher_pid: u32 },
    #[error("{0}")]
    Settings(String),
    /// The cluster has refused it, or a part of it has failed.
    #[error("{0}")]
    Stopped(String),
    #[error(transparent)]
    Launcher(#[from] ConnectError),
    #[error(transparent)]
    Host(#[from] HostError),
    #[error(transparent)]
    Runtime(#[from] RuntimeError),
}

impl AgentError {
    pub(crate) fn file(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::File { action, path: path.to_owned(), cause }
    }
}
