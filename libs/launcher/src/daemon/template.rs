//! The mounts that a slot's next task starts from, if the last has left them as it found them.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::statvfs::fstatvfs;
use tender_host::HostError;
use tender_host::error::During;

use super::container::Base;
use super::namespace::SHM;
use super::plan::Plan;

const EXAMINE: &str = "look for changes in a task's mounts";

pub(super) enum Template {
    /// The next task gets this very namespace.
    Host {
        namespace: File,
        shm: File,
        mount_table: File,
    },
    Container(Base),
}

impl Template {
    /// Call it in a namespace that was just made.
    pub fn of_host(namespace: File) -> Result<Self, HostError> {
        let open = |path| File::open(path).during_at(EXAMINE, path);
        Ok(Self::Host { namespace, shm: open(SHM)?, mount_table: open("/proc/self/mounts")? })
    }

    /// For its way from the task's process to the relay.
    pub fn pack(&self) -> ([u8; 8], Vec<RawFd>) {
        match self {
            Self::Host { namespace, shm, mount_table } => {
                ([0; 8], [namespace, shm, mount_table].map(File::as_raw_fd).into())
            }
            Self::Container(base) => base.pack(),
        }
    }

    pub fn unpack(plan: &Plan, bytes: [u8; 8], fds: Vec<OwnedFd>) -> Option<Self> {
        let files: [File; 3] =
            Vec::from_iter(fds.into_iter().take(3).map(File::from)).try_into().ok()?;
        Some(match (&plan.container, files) {
            (Some(container), files) => {
                Self::Container(Base::of(container, files, u64::from_ne_bytes(bytes)))
            }
            (None, [namespace, shm, mount_table]) => Self::Host { namespace, shm, mount_table },
        })
    }

    pub fn descriptor(&self) -> RawFd {
        match self {
            Self::Host { namespace, .. } => namespace.as_raw_fd(),
            Self::Container(base) => base.descriptor(),
        }
    }

    /// Takes note of a task that has ended, and tells whether that has left it unchanged.
    pub fn has_survived(&mut self, plan: &Plan) -> Result<bool, HostError> {
        match self {
            Self::Host { shm, mount_table, .. } => {
                let mut table = [PollFd::new(mount_table.as_fd(), PollFlags::POLLPRI)];
                let has_same_mounts = poll(&mut table, PollTimeout::ZERO).during(EXAMINE)? == 0;
                let (room, top) =
                    (fstatvfs(&*shm).during(EXAMINE)?, shm.metadata().during(EXAMINE)?);
                let is_empty = room.files().checked_sub(room.files_free()) == Some(1);
                Ok(has_same_mounts && is_empty && (top.mode() & 0o7777, top.uid()) == (0o1777, 0))
            }
            Self::Container(base) => {
                plan.container.iter().for_each(|container| base.on_used_by(container));
                base.is_unchanged()
            }
        }
    }
}
