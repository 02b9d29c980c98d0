//! The `/dev/shm` that a gang's members on this machine share.
//!
//! It is mounted at `shm/<group>` in the agent's folder, where only root can reach it, so that it
//! outlives a launcher. A link in each member's folder leads there.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::mount::{MntFlags, umount2};
use tender_host::HostError;
use tender_host::error::{During, if_present};

use super::namespace;
use crate::{AllocationSpec, Config, LaunchId, Neighbours, TaskFiles};

const SHARE: &str = "give the task its gang's /dev/shm";
const REMOVE: &str = "remove a gang's /dev/shm";
/// Members are sent together, so one that has not come by then was refused or killed on the way.
const LATECOMER_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Group {
    live: BTreeSet<LaunchId>,
    /// How many members have yet to come.
    awaited: u32,
    /// Set while it has no live member.
    remove_at: Option<Instant>,
}

pub(super) struct Groups {
    dir: PathBuf,
    /// By mount point.
    groups: BTreeMap<PathBuf, Group>,
}

impl Groups {
    /// Takes over those of an earlier launcher. Any that none of `live` is in is due for removal.
    pub fn adopting<'a>(
        config: &Config,
        live: impl Iterator<Item = &'a LaunchId>,
    ) -> Result<Self, HostError> {
        let (action, dir) = ("look for gangs' shared memory", config.dir.join("shm"));
        let mut groups = BTreeMap::new();
        for entry in if_present(fs::read_dir(&dir).during_at(action, &dir))?.into_iter().flatten() {
            let unused = Group { remove_at: Some(Instant::now()), ..Group::default() };
            groups.insert(entry.during_at(action, &dir)?.path(), unused);
        }
        for id in live {
            let link = config.files(id).shm_link();
            let place = if_present(fs::read_link(&link).during_at(action, &link))?;
            let place = place.and_then(|place| Some(dir.join(place.file_name()?)));
            if let Some(group) = place.and_then(|place| groups.get_mut(&place)) {
                group.live.insert(id.clone());
                group.remove_at = None;
            }
        }
        Ok(Self { dir, groups })
    }

    pub fn join(
        &mut self,
        spec: &AllocationSpec,
        Neighbours { id, members }: &Neighbours,
        files: &TaskFiles,
    ) -> Result<(), HostError> {
        let place = self.dir.join(id.as_str());
        let group = match self.groups.entry(place.clone()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(slot) => {
                let made = DirBuilder::new().recursive(true).mode(0o700).create(&place);
                made.during_at(SHARE, &place)?;
                let mem_mib = spec.confinement.limits.mem_mib.saturating_mul((*members).into());
                namespace::mount_shm(&place, mem_mib).map_err(|it| it.then(remove(&place)))?;
                slot.insert(Group { awaited: *members, ..Group::default() })
            }
        };
        group.live.insert(spec.id.clone());
        group.awaited = group.awaited.saturating_sub(1);
        group.remove_at = None;
        symlink(&place, files.shm_link()).during_at(SHARE, &place)
    }

    pub fn on_ended(&mut self, id: &LaunchId, now: Instant) -> Result<(), HostError> {
        for group in self.groups.values_mut() {
            if group.live.remove(id) && group.live.is_empty() {
                let patience = if group.awaited > 0 { LATECOMER_PATIENCE } else { Duration::ZERO };
                group.remove_at = Some(now + patience);
            }
        }
        self.on_time(now)
    }

    pub fn next_check(&self) -> Option<Instant> {
        self.groups.values().filter_map(|group| group.remove_at).min()
    }

    pub fn on_time(&mut self, now: Instant) -> Result<(), HostError> {
        self.remove_if(|group| group.remove_at.is_some_and(|at| at <= now))
    }

    pub fn remove_all(&mut self) -> Result<(), HostError> {
        self.remove_if(|_| true)
    }

    fn remove_if(&mut self, is_due: impl Fn(&Group) -> bool) -> Result<(), HostError> {
        self.groups.extract_if(.., |_, group| is_due(group)).try_for_each(|(at, _)| remove(&at))
    }
}

/// Removing the folder also takes away the copies of the mount in other tasks' namespaces.
fn remove(place: &Path) -> Result<(), HostError> {
    match umount2(place, MntFlags::MNT_DETACH) {
        // A reboot leaves only the folder.
        Ok(()) | Err(Errno::EINVAL) => fs::remove_dir(place).during_at(REMOVE, place),
        Err(errno) => Err(HostError::os(REMOVE, errno).at(place)),
    }
}
