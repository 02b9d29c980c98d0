//! A container without its volumes and its `/dev/shm`. Tasks that follow each other in a slot each get
//! a copy of its mounts, for as long as none has left anything in it.

use std::fs::{self, File};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use nix::sched::{CloneFlags, setns};
use tender_host::HostError;
use tender_host::error::{Action, Concern, During};
use tender_host::machine::Account;
use tender_host::rights::as_user;

use super::{ACT_AS_USER, ContainerPlan, ENTER, bundle_in};
use crate::TaskFiles;

const EXAMINE: Action = Concern::Container.action("look for changes in the container");
/// A layer with more has surely been changed, or is not worth examining.
const MAX_ENTRIES: usize = 512;

pub(in crate::daemon) struct Base {
    namespace: File,
    /// The two places in it that can be written to.
    layer: File,
    dev: File,
    /// Of those, before any task ran.
    fingerprint: u64,
    bundle: PathBuf,
    /// The last task's own mount points, which the next one removes.
    used_places: Vec<PathBuf>,
}

impl Base {
    /// Call it inside the container, once the volumes are there.
    pub(super) fn new(
        plan: &ContainerPlan,
        namespace: File,
        layer: File,
    ) -> Result<Option<Self>, HostError> {
        let dev = File::open("/dev").during(EXAMINE)?;
        let base = Self::of(plan, [namespace, layer, dev], 0);
        let fingerprint = base.examine().during(EXAMINE)?;
        Ok(fingerprint.map(|fingerprint| Self { fingerprint, ..base }))
    }

    pub fn of(plan: &ContainerPlan, [namespace, layer, dev]: [File; 3], fingerprint: u64) -> Self {
        let (bundle, used_places) = (bundle_in(&plan.files), plan.container.own_places.clone());
        Self { namespace, layer, dev, fingerprint, bundle, used_places }
    }

    pub fn pack(&self) -> ([u8; 8], Vec<RawFd>) {
        let files = [&self.namespace, &self.layer, &self.dev];
        (self.fingerprint.to_ne_bytes(), files.map(File::as_raw_fd).into())
    }

    pub fn descriptor(&self) -> RawFd {
        self.namespace.as_raw_fd()
    }

    pub fn is_unchanged(&self) -> Result<bool, HostError> {
        Ok(self.examine().during(EXAMINE)? == Some(self.fingerprint))
    }

    /// The layer must be in the folder of the task that uses it, since an ended task's may be removed.
    pub fn move_to(&mut self, files: &TaskFiles) -> Result<(), HostError> {
        let earlier = std::mem::replace(&mut self.bundle, bundle_in(files));
        fs::rename(&earlier, &self.bundle).during_at(ENTER, earlier)
    }

    pub fn on_used_by(&mut self, plan: &ContainerPlan) {
        self.used_places.clone_from(&plan.container.own_places);
    }

    pub(super) fn enter(&self, user: Option<&Account>) -> Result<(), HostError> {
        setns(&self.namespace, CloneFlags::CLONE_NEWNS).during(ENTER)?;
        for place in &self.used_places {
            // Any other failure means that it was in a volume, and is not here.
            if let Err(error) = as_user(user, || fs::remove_dir(place)).during(ACT_AS_USER)?
                && error.kind() == ErrorKind::DirectoryNotEmpty
            {
                return Err(error).during_at(ENTER, place);
            }
        }
        Ok(())
    }

    /// Any write to the overlay makes or changes an entry of its layer. A folder's times do not count,
    /// since mount points come and go.
    fn examine(&self) -> io::Result<Option<u64>> {
        let note = |path: &PathBuf, found: &fs::Metadata, is_timed: bool| {
            let identity = (path, found.ino(), found.mode(), found.uid(), found.gid());
            let changed = (found.ctime(), found.ctime_nsec(), found.mtime(), found.size());
            BuildHasherDefault::<DefaultHasher>::new()
                .hash_one((identity, is_timed.then_some(changed)))
        };
        let (top, root) = (format!("/proc/self/fd/{}", self.layer.as_raw_fd()), PathBuf::from("/"));
        let mut sum = note(&root, &self.dev.metadata()?, true);
        sum = sum.wrapping_add(note(&root, &self.layer.metadata()?, false));
        let (mut folders, mut entries) = (vec![(PathBuf::from(top), root)], 0);
        while let Some((folder, inside)) = folders.pop() {
            for entry in fs::read_dir(folder)? {
                let entry = entry?;
                let (path, found) = (inside.join(entry.file_name()), entry.metadata()?);
                entries += 1;
                if entries > MAX_ENTRIES || path.as_os_str().len() > 1024 {
                    return Ok(None);
                }
                if !(found.is_dir() && self.used_places.contains(&path)) {
                    sum = sum.wrapping_add(note(&path, &found, !found.is_dir()));
                }
                folders.extend(found.is_dir().then(|| (entry.path(), path)));
            }
        }
        Ok(Some(sum))
    }
}
