//! One logical cgroup is a folder in each hierarchy that we use.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::{Layout, file};
use crate::HostError;

/// On v2, and wherever v1 controllers share a mount, several of these are the same folder.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Dirs {
    pub v2: bool,
    /// Created first and removed last.
    pub pids: PathBuf,
    pub memory: PathBuf,
    pub cpu: PathBuf,
    pub cpuacct: Option<PathBuf>,
    #[serde(default)]
    pub cpuset: Option<PathBuf>,
    pub devices: Option<PathBuf>,
    pub unified: Option<PathBuf>,
}

impl Dirs {
    /// The cgroups that we were started in.
    pub fn ours(layout: &Layout) -> Result<Self, HostError> {
        let unified = layout.unified_base().map(Path::to_owned);
        let v1 = |controller: &str| layout.v1.get(controller).map(|place| place.dir.clone());
        let required = |controller| {
            let dir = if layout.is_v2() { unified.clone() } else { v1(controller) };
            let missing = || HostError::new("find a cgroup controller", "it is not mounted");
            dir.ok_or_else(|| missing().with_value(controller))
        };
        Ok(Self {
            v2: layout.is_v2(),
            pids: required("pids")?,
            memory: required("memory")?,
            cpu: required("cpu")?,
            cpuacct: v1("cpuacct").filter(|_| !layout.is_v2()),
            cpuset: if layout.is_v2() { unified.clone() } else { v1("cpuset") },
            devices: v1("devices"),
            unified,
        })
    }

    pub fn child(&self, name: &str) -> Self {
        let optional = |dir: &Option<PathBuf>| dir.as_ref().map(|dir| dir.join(name));
        Self {
            v2: self.v2,
            pids: self.pids.join(name),
            memory: self.memory.join(name),
            cpu: self.cpu.join(name),
            cpuacct: optional(&self.cpuacct),
            cpuset: optional(&self.cpuset),
            devices: optional(&self.devices),
            unified: optional(&self.unified),
        }
    }

    /// Drops the optional hierarchies in which this cgroup was never created.
    pub fn existing(self) -> Self {
        Self {
            cpuacct: self.cpuacct.filter(|dir| dir.exists()),
            cpuset: self.cpuset.filter(|dir| dir.exists()),
            devices: self.devices.filter(|dir| dir.exists()),
            unified: self.unified.filter(|dir| dir.exists()),
            ..self
        }
    }

    pub fn distinct(&self) -> Vec<&Path> {
        let optional =
            [&self.cpuacct, &self.cpuset, &self.devices, &self.unified].into_iter().flatten();
        let mut distinct = Vec::<&Path>::new();
        for dir in [&self.pids, &self.memory, &self.cpu].into_iter().chain(optional) {
            // As text, which is many times faster, and the same for paths that we built alike.
            if !distinct.iter().any(|known| known.as_os_str() == dir.as_os_str()) {
                distinct.push(dir.as_path());
            }
        }
        distinct
    }

    /// The count includes zombies, and the cgroups beneath.
    pub fn counts_no_process(&self) -> Result<bool, HostError> {
        let count = file::number("count the cgroup's processes", &self.pids.join("pids.current"))?;
        Ok(count == Some(0))
    }

    /// Removes the cgroup if it has no children. `false` means that something is still inside.
    pub fn remove(&self) -> Result<bool, HostError> {
        for dir in self.distinct().into_iter().rev() {
            if dir.exists() && !file::remove_dir(dir)? {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
