//! Opening files with a user's rights, from a process that stays root.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat2};
use nix::unistd::{Gid, Uid, geteuid, getgroups, setfsgid, setfsuid};

use crate::machine::Account;

/// Runs `work` with the user's access to files. It affects only this thread. `None` is our own account.
pub(crate) fn as_user<T>(user: Option<&Account>, work: impl FnOnce() -> T) -> Result<T, Errno> {
    let Some(user) = user else { return Ok(work()) };
    let groups: Vec<_> = getgroups()?.into_iter().map(Gid::as_raw).collect();
    let own = (geteuid(), nix::unistd::getegid());
    let done =
        assume(Uid::from_raw(user.uid), Gid::from_raw(user.gid), &user.groups).map(|()| work());
    assume(own.0, own.1, &groups).and(done)
}

fn assume(uid: Uid, gid: Gid, groups: &[u32]) -> Result<(), Errno> {
    // SAFETY: the pointer and the length are of a live slice. libc's wrapper would change every thread.
    Errno::result(unsafe { libc::syscall(libc::SYS_setgroups, groups.len(), groups.as_ptr()) })?;
    setfsgid(gid);
    setfsuid(uid);
    // These report no error, only the value from before.
    if (setfsgid(gid), setfsuid(uid)) == (gid, uid) { Ok(()) } else { Err(Errno::EPERM) }
}

/// Follows no link like `/proc/self/fd/3`, which would lead to what is ours and not the user's.
pub(crate) fn open_plainly(path: &Path, flags: OFlag) -> Result<OwnedFd, Errno> {
    let how = OpenHow::new().flags(flags | OFlag::O_CLOEXEC);
    openat2(AT_FDCWD, path, how.resolve(ResolveFlag::RESOLVE_NO_MAGICLINKS))
}

/// Opens a regular file for reading if this user may.
pub fn open_as(user: Option<&Account>, path: &Path) -> io::Result<File> {
    let open = || {
        // A device is never opened, since the agent is in no task's cgroup.
        let handle = File::from(open_plainly(path, OFlag::O_PATH)?);
        let found = handle.metadata()?;
        // Those in /proc have no length.
        if !found.is_file() || found.len() == 0 {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "it is empty, or not a file"));
        }
        File::open(format!("/proc/thread-self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&handle)))
    };
    as_user(user, open)?
}
