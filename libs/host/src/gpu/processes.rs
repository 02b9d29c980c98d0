//! Tells an agent's tasks from the other processes of its machine.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::cgroup::{Isolation, TASK_PREFIX};
use crate::{HostError, process};

/// The kernel gives the machine's first pid namespace this inode.
const FIRST_PID_NAMESPACE: u64 = 0xEFFF_FFFC;
/// `nvidia-cuda-mps-server`, as the kernel cuts it.
const MPS_SERVER: &str = "nvidia-cuda-mps";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Process {
    pub pid: u32,
    pub name: Option<String>,
    pub origin: ProcessOwner,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProcessOwner {
    Task,
    /// It computes only for its clients, which are listed too.
    MpsServer,
    Elsewhere,
    /// It has gone or is in another pid namespace, or tasks have no cgroups to know them by.
    Unknown,
}

/// Where one agent's tasks are to be found.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tasks {
    /// The cgroup that holds theirs, unless they are not isolated.
    root: Option<PathBuf>,
    launcher_pid: u32,
    launcher_start: Option<String>,
    pid_namespace: u64,
}

impl Tasks {
    pub fn of(launcher_pid: u32, isolation: &Isolation) -> Result<Self, HostError> {
        let root = match isolation {
            Isolation::Enforced { roots, .. } => roots.first().cloned(),
            Isolation::Unisolated { .. } => None,
        };
        Ok(Self {
            root,
            launcher_pid,
            launcher_start: process::start_time(launcher_pid)?,
            pid_namespace: pid_namespace(),
        })
    }

    /// Also returns the launch that it belongs to.
    pub(super) fn identify(&self, pid: u32) -> (Process, Option<String>) {
        // NVML may give the machine's pids, which in a container mean nothing or another process.
        let read = |file: &str| {
            let visible = self.pid_namespace == FIRST_PID_NAMESPACE;
            let bytes = visible.then(|| fs::read(format!("/proc/{pid}/{file}")).ok()).flatten()?;
            Some(String::from_utf8_lossy(&bytes).trim_end().to_owned())
        };
        let name = read("comm").map(|name| name.replace(char::is_control, " "));
        let root = self.root.as_deref().and_then(Path::file_name).and_then(|name| name.to_str());
        let cgroups = read("cgroup");
        let launch = root.zip(cgroups.as_ref()).and_then(|(root, cgroups)| {
            let (_, rest) = cgroups.split_once(&format!("/{root}/{TASK_PREFIX}"))?;
            rest.split(['/', '\n']).next().map(String::from)
        });
        let origin = match (root, cgroups) {
            _ if name.as_deref() == Some(MPS_SERVER) => ProcessOwner::MpsServer,
            (Some(root), Some(cgroups)) if cgroups.contains(&format!("/{root}/")) => {
                ProcessOwner::Task
            }
            (Some(_), Some(_)) => ProcessOwner::Elsewhere,
            _ => ProcessOwner::Unknown,
        };
        (Process { pid, name, origin }, launch.filter(|_| origin == ProcessOwner::Task))
    }

    /// Whether any still runs, as far as can be seen from here. It takes no privilege.
    pub(super) fn any_runs(&self) -> bool {
        let has_text = |path: PathBuf| {
            let mut first = [0];
            let read = |mut file: fs::File| std::io::Read::read(&mut file, &mut first);
            fs::File::open(path).and_then(read).is_ok_and(|count| count > 0)
        };
        // Anyone may have written this record, so it leads only to the kernel's own files.
        let root = self.root.as_deref().filter(|root| is_cgroup(root));
        let mut cgroups = root.and_then(|root| fs::read_dir(root).ok()).into_iter().flatten();
        let in_cgroup = cgroups.any(|entry| {
            entry.is_ok_and(|entry| {
                entry.file_name().to_string_lossy().starts_with(TASK_PREFIX)
                    && has_text(entry.path().join("cgroup.procs"))
            })
        });
        let pid = self.launcher_pid;
        let launcher_lives = self.pid_namespace == pid_namespace()
            && process::start_time(pid).is_ok_and(|it| it.is_some() && it == self.launcher_start);
        let children = PathBuf::from(format!("/proc/{pid}/task/{pid}/children"));
        // That file is a kernel option.
        in_cgroup || launcher_lives && (!children.exists() || has_text(children))
    }
}

fn is_cgroup(path: &Path) -> bool {
    use nix::sys::statfs::{CGROUP_SUPER_MAGIC, CGROUP2_SUPER_MAGIC, statfs};
    statfs(path)
        .is_ok_and(|it| [CGROUP_SUPER_MAGIC, CGROUP2_SUPER_MAGIC].contains(&it.filesystem_type()))
}

/// A kernel without namespaces has only the first.
fn pid_namespace() -> u64 {
    fs::metadata("/proc/self/ns/pid").map_or(FIRST_PID_NAMESPACE, |namespace| namespace.ino())
}
