//! Opening files with a user's rights, from a process that stays root.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat2};
use nix::unistd::{Gid, getegid, geteuid, getgroups};

use crate::machine::Account;

/// Runs `work` as the user, with no capability. It affects only this thread. `None` is our own account.
///
/// The filesystem id alone would not do: with our capabilities, `/proc/PID/cwd` leads anywhere.
pub fn as_user<T>(user: Option<&Account>, work: impl FnOnce() -> T) -> Result<T, Errno> {
    let Some(user) = user else { return Ok(work()) };
    let groups: Vec<_> = getgroups()?.into_iter().map(Gid::as_raw).collect();
    let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
    let switched = set_groups(user.gid, &user.groups).and_then(|()| set_user(user.uid));
    let done = switched.map(|()| work());
    set_user(uid).and_then(|()| set_groups(gid, &groups)).and(done)
}

// These go around libc, whose wrappers would change every thread.
const UNCHANGED: u32 = u32::MAX;

fn set_user(uid: u32) -> Result<(), Errno> {
    // SAFETY: this call takes only numbers.
    Errno::result(unsafe { libc::syscall(libc::SYS_setresuid, UNCHANGED, uid, UNCHANGED) })
        .map(drop)
}

fn set_groups(gid: u32, groups: &[u32]) -> Result<(), Errno> {
    // SAFETY: the pointer and the length are of a live slice, and the rest are numbers.
    unsafe {
        Errno::result(libc::syscall(libc::SYS_setgroups, groups.len(), groups.as_ptr()))?;
        Errno::result(libc::syscall(libc::SYS_setresgid, UNCHANGED, gid, UNCHANGED)).map(drop)
    }
}

/// Follows no link like `/proc/self/fd/3`, which would lead to what is ours and not the user's.
pub fn open_plainly(path: &Path, flags: OFlag) -> Result<OwnedFd, Errno> {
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
        File::open(format!("/proc/thread-self/fd/{}", handle.as_raw_fd()))
    };
    as_user(user, open)?
}
