//! The cgroup that holds one agent's tasks, beneath the one that we were started in.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::cpusets::Cpusets;
use super::devices::{self, Filters};
use super::dirs::Dirs;
use super::limits::Ceilings;
use super::{
    Confinement, DeviceControl, Isolation, Layout, Limits, Scope, TaskCgroup, file, limits, scope,
};
use crate::error::{During, if_present};
use crate::machine::TaskBudget;
use crate::timings::Stopwatch;
use crate::{HostError, machine};

pub(crate) const TASK_PREFIX: &str = "task-";

pub struct Root {
    /// Where new tasks go. It has the v1 devices hierarchy only if that is what denies devices.
    active: Dirs,
    /// This root in every hierarchy, after those of earlier launchers that were started elsewhere.
    known: Vec<Dirs>,
    record: PathBuf,
    budget: TaskBudget,
    ceilings: Ceilings,
    denies_devices: bool,
    filters: Filters,
    /// Or why no task can have cores of its own, which only makes it slower.
    cpusets: Result<Cpusets, HostError>,
}

impl Root {
    /// The root of the agent in `dir`, and what it enforces: everything, or with `allow_unisolated` as
    /// much as it can. Without cgroups there is no root.
    pub fn isolate(
        dir: &Path,
        wanted: DeviceControl,
        allow_unisolated: bool,
    ) -> Result<(Isolation, Option<Self>), HostError> {
        let cause = match Self::open(dir, Some(wanted)) {
            Ok(root) => return Ok((root.isolation()?, Some(root))),
            Err(cause) if allow_unisolated => cause,
            Err(cause) => return Err(cause),
        };
        Ok(match Self::open(dir, None) {
            Ok(root) => {
                (Isolation::limits_only(cause, root.ceilings.cpu_millis.is_some()), Some(root))
            }
            Err(cause) => (Isolation::unisolated(cause), None),
        })
    }

    /// Creates or reopens a root, and proves that it can confine. With no `devices` it only sets the
    /// limits that it has controllers for, which takes no privilege in a delegated cgroup.
    fn open(dir: &Path, devices: Option<DeviceControl>) -> Result<Self, HostError> {
        Scope::enter()?;
        let layout = Layout::detect()?;
        let everywhere = Dirs::ours(&layout)?.child(&name_for(dir)?);
        let record = dir.join("launcher.cgroups");
        let mut known = read_record(&record)?;
        known.retain(|earlier| *earlier != everywhere && earlier.pids.exists());
        known.push(everywhere.clone());
        let budget = TaskBudget::detect()?;
        let cpu_millis = Some(layout.cpu_ceiling_millis()?.unwrap_or(u64::MAX));
        let mut root = Self {
            active: everywhere.clone(),
            known,
            record,
            budget,
            ceilings: Ceilings { cpu_millis, pids: budget.pids_per_task },
            denies_devices: devices.is_some(),
            filters: Filters::default(),
            cpusets: Err(HostError::new("give tasks cores", "there is no root cgroup yet")),
        };
        root.write_record()?;
        let activated = match devices {
            Some(wanted) => root.choose_device_control(&everywhere, wanted),
            None => {
                let unified = everywhere.unified.clone().filter(|_| everywhere.v2);
                root.activate(Dirs { devices: None, unified, ..everywhere.clone() })
            }
        };
        match activated {
            Ok(()) => Ok(root),
            Err(error) => Err(error.then(everywhere.remove().map(drop))),
        }
    }

    fn choose_device_control(
        &mut self,
        all: &Dirs,
        wanted: DeviceControl,
    ) -> Result<(), HostError> {
        // A v2 cgroup counts CPU time, so no hierarchy is joined for that alone.
        let cpuacct = all.cpuacct.clone().filter(|dir| [&all.cpu, &all.pids].contains(&dir));
        let filter = all.unified.is_some().then(|| Dirs { devices: None, cpuacct, ..all.clone() });
        let unified = all.unified.clone().filter(|_| all.v2);
        let rules = all.devices.is_some().then(|| Dirs { unified, ..all.clone() });
        match (wanted, filter, rules) {
            (DeviceControl::Auto, Some(filter), Some(rules)) => self
                .activate(filter)
                .or_else(|first| self.activate(rules).map_err(|second| first.then(Err(second)))),
            (DeviceControl::Auto | DeviceControl::V2Filter, Some(dirs), _)
            | (DeviceControl::Auto | DeviceControl::V1Rules, _, Some(dirs)) => self.activate(dirs),
            _ => {
                Err(HostError::new("find a cgroup hierarchy for device rules", "it is not mounted")
                    .with_value(wanted))
            }
        }
    }

    fn activate(&mut self, dirs: Dirs) -> Result<(), HostError> {
        let required = Dirs { cpuset: None, ..dirs.clone() };
        for dir in required.distinct() {
            file::ensure_dir("create the root cgroup for tasks", dir)?;
        }
        if dirs.v2 {
            scope::hand_down_controllers(&dirs.pids)?;
            match scope::require_controller(&dirs.cpu, "cpu") {
                Err(_) if !self.denies_devices => self.ceilings.cpu_millis = None,
                other => other?,
            }
        }
        limits::apply_to_root(&dirs, self.budget)?;
        self.cpusets = Cpusets::open(&dirs);
        let mut trial = TaskCgroup::new(required.child("trial"));
        self.active = if self.cpusets.is_ok() { dirs } else { required };
        trial.remove()?;
        let limits = Limits { cpu_millis: 100, mem_mib: 64, max_pids: 8 };
        let confined =
            self.confine(&mut trial, &Confinement::new(limits), None, &mut Stopwatch::default());
        let removed = trial.remove().map(drop);
        match confined {
            Ok(()) => removed,
            Err(error) => Err(error.then(removed)),
        }
    }

    fn isolation(&self) -> Result<Isolation, HostError> {
        let dirs = &self.active;
        let limits_swap = dirs.memory.join(limits::swap_file(dirs)).exists();
        let mut caveats = Vec::new();
        if !limits_swap && machine::meminfo_bytes("SwapTotal")? > 0 {
            let caveat = "the kernel does not account swap, so a task can swap beyond its memory \
                          limit; boot with swapaccount=1 or turn swap off";
            caveats.push(caveat.into());
        }
        let rules = dirs.devices.is_some();
        Ok(Isolation::Enforced {
            devices: if rules { DeviceControl::V1Rules } else { DeviceControl::V2Filter },
            roots: dirs.distinct().into_iter().map(Path::to_owned).collect(),
            caveats,
        })
    }

    /// Names a task's cgroup, and creates nothing.
    pub fn task(&self, launch: &str, confinement: &Confinement) -> TaskCgroup {
        let mut dirs = self.active.child(&format!("{TASK_PREFIX}{launch}"));
        dirs.cpuset.take_if(|_| confinement.pinned_near.is_none());
        TaskCgroup::new(dirs)
    }

    /// Why no task gets cores of its own.
    pub fn obstacle_to_pinning(&self) -> Option<&HostError> {
        self.cpusets.as_ref().err()
    }

    /// Keeps a survivor's cores from being given to another.
    pub fn adopt(&mut self, survivor: &TaskCgroup) -> Result<(), HostError> {
        self.cpusets.as_mut().map_or(Ok(()), |cpusets| cpusets.adopt(&survivor.dirs))
    }

    /// Frees the cores of a task that is gone.
    pub fn release(&mut self, launch: &str) -> Result<(), HostError> {
        let Ok(cpusets) = &mut self.cpusets else { return Ok(()) };
        let mut roots = self.known.iter().flat_map(|root| &root.cpuset);
        roots.try_for_each(|root| cpusets.release(&root.join(format!("{TASK_PREFIX}{launch}"))))
    }

    /// Creates the cgroup with every rule in force, or makes it from a `spare` one of the same
    /// confinement. After an error the caller removes both.
    pub fn confine(
        &mut self,
        cgroup: &mut TaskCgroup,
        confinement: &Confinement,
        spare: Option<&TaskCgroup>,
        watch: &mut Stopwatch,
    ) -> Result<(), HostError> {
        let inherited = spare.map(|spare| watch.lap("cgroup.create", cgroup.inherit(spare)));
        let (has_rules, dirs) = (inherited.transpose()? == Some(true), &cgroup.dirs);
        if spare.is_none() {
            let create = |dir| fs::create_dir(dir).during_at("create the task's cgroup", dir);
            watch.lap("cgroup.create", dirs.distinct().into_iter().try_for_each(create))?;
            watch.lap("cgroup.limits", limits::apply(dirs, confinement.limits, self.ceilings))?;
        }
        if let (Ok(cpusets), Some(dir), Some(near)) =
            (&mut self.cpusets, &dirs.cpuset, &confinement.pinned_near)
        {
            watch.lap("cgroup.cores", cpusets.admit(dir, confinement.limits.cpu_millis, near))?;
        }
        let rules = (!has_rules).then(|| devices::rules_for(confinement)).transpose()?;
        let Some((granted, gpus)) = rules.filter(|_| self.denies_devices) else { return Ok(()) };
        let denied = match (&dirs.devices, &dirs.unified) {
            (Some(dir), _) => devices::write_rules(dir, &granted, &gpus),
            (None, Some(dir)) => self.filters.attach(dir, &granted),
            (None, None) => Err(HostError::new("deny the cgroup all devices", "no hierarchy can")),
        };
        watch.lap("cgroup.devices", denied)
    }

    /// The task cgroups that exist now, by launch. At start-up these are a dead launcher's.
    pub fn survivors(&self) -> Result<Vec<(String, TaskCgroup)>, HostError> {
        let mut survivors = Vec::new();
        for root in &self.known {
            // In every hierarchy, since a launcher may have died while it renamed one.
            let mut names = BTreeSet::new();
            for hierarchy in root.distinct() {
                let dirs = file::children(hierarchy)?;
                names.extend(dirs.iter().filter_map(|dir| Some(dir.file_name()?.to_owned())));
            }
            for name in names.iter().map(|name| name.to_string_lossy()) {
                if let Some(launch) = name.strip_prefix(TASK_PREFIX) {
                    let cgroup = TaskCgroup::surviving(root.child(&name))?;
                    survivors.push((launch.to_owned(), cgroup));
                }
            }
        }
        Ok(survivors)
    }

    pub fn remove(self) -> Result<(), HostError> {
        for root in &self.known {
            if !root.remove()? {
                let cause = "a task that cannot be killed is still in it";
                return Err(HostError::new("remove the root cgroup", cause).at(&root.pids));
            }
        }
        let removal = fs::remove_file(&self.record);
        if_present(removal.during_at("remove the record of cgroups", &self.record)).map(drop)
    }

    fn write_record(&self) -> Result<(), HostError> {
        let (action, draft) = ("record where the cgroups are", self.record.with_extension("new"));
        fs::write(&draft, serde_json::to_vec(&self.known).during(action)?)
            .during_at(action, &draft)?;
        fs::rename(&draft, &self.record).during_at(action, &self.record)
    }
}

pub(crate) fn read_record(path: &Path) -> Result<Vec<Dirs>, HostError> {
    let action = "read where earlier cgroups are";
    match if_present(fs::read(path).during_at(action, path))? {
        // A power cut can leave the file empty, and leaves no cgroup either.
        Some(json) if !json.is_empty() => serde_json::from_slice(&json).during_at(action, path),
        _ => Ok(Vec::new()),
    }
}

/// FNV-1a of the folder's path, because the name must not change between releases.
fn name_for(dir: &Path) -> Result<String, HostError> {
    let dir = dir.canonicalize().during_at("find the agent's folder", dir)?;
    let hash = dir.as_os_str().as_bytes().iter().fold(0xcbf2_9ce4_8422_2325_u64, |hash, &byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    });
    Ok(format!("tender-{hash:016x}"))
}
