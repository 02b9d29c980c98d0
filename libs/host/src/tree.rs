//! Removes a tree that a user made, which may be of any depth and have any modes.

use std::ffi::{CStr, CString};
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, openat};
use nix::sys::stat::Mode;
use nix::unistd::{UnlinkatFlags, unlinkat};

/// A folder with more subfolders than this is listed again for the rest.
const MAX_PENDING: usize = 1024;

/// A folder on the way from the top to the one that is being emptied.
struct Level {
    /// Its device and inode.
    identity: (u64, u64),
    /// Its subfolders that were not empty when it was listed.
    pending: Vec<CString>,
}

/// Removes a folder or a file, if there is one. It follows no link and enters no other mount.
///
/// `std::fs::remove_dir_all` takes a stack frame and a descriptor for each level. This holds one
/// folder open at a time, and climbs back through `..`.
pub fn remove_tree(path: &Path) -> io::Result<()> {
    let top = CString::new(path.as_os_str().as_bytes())?;
    if unlink(AT_FDCWD, &top)? {
        return Ok(());
    }
    let (mut folder, level) = enter(AT_FDCWD, &top)?;
    let mut levels = vec![level];
    while let Some(level) = levels.last_mut() {
        if level.pending.is_empty() {
            level.pending = remove_entries(&folder)?;
        }
        if let Some(name) = level.pending.last() {
            if unlink(&folder, name)? {
                level.pending.pop();
            } else {
                let (inner, level) = enter(&folder, name)?;
                folder = inner;
                levels.push(level);
            }
            continue;
        }
        levels.pop();
        if let Some(parent) = levels.last_mut() {
            folder = open(&folder, c"..")?;
            // Otherwise its owner could lead us out of the tree, by moving the folder that we were in.
            if identity(&folder.metadata()?) != parent.identity {
                return Err(io::Error::other("a folder was moved while it was being removed"));
            }
            parent.pending.pop().map_or(Ok(()), |name| remove_emptied(&folder, &name))?;
        }
    }
    remove_emptied(AT_FDCWD, &top)
}

/// Whether it is gone. `false` means that it is a folder with something in it.
fn unlink(folder: impl AsFd, name: &CStr) -> io::Result<bool> {
    let removed = match unlinkat(&folder, name, UnlinkatFlags::NoRemoveDir) {
        Err(Errno::EISDIR) => unlinkat(&folder, name, UnlinkatFlags::RemoveDir),
        other => other,
    };
    match removed {
        Ok(()) | Err(Errno::ENOENT) => Ok(true),
        Err(Errno::ENOTEMPTY | Errno::EEXIST) => Ok(false),
        Err(errno) => Err(errno.into()),
    }
}

/// It fails, and does not start over, if something keeps filling the folder.
fn remove_emptied(folder: impl AsFd, name: &CStr) -> io::Result<()> {
    if unlink(folder, name)? { Ok(()) } else { Err(Errno::ENOTEMPTY.into()) }
}

fn enter(parent: impl AsFd, name: &CStr) -> io::Result<(File, Level)> {
    let folder = open(parent, name)?;
    let found = folder.metadata()?;
    if found.mode() & 0o700 != 0o700 {
        fs::set_permissions(alias(&folder), Permissions::from_mode(0o700))?;
    }
    Ok((folder, Level { identity: identity(&found), pending: Vec::new() }))
}

/// Removes files and empty folders, and returns the folders that are not empty.
fn remove_entries(folder: &File) -> io::Result<Vec<CString>> {
    let mut pending = Vec::new();
    for entry in fs::read_dir(alias(folder))? {
        let name = CString::new(entry?.file_name().as_bytes())?;
        if !unlink(folder, &name)? {
            pending.push(name);
        }
        if pending.len() == MAX_PENDING {
            break;
        }
    }
    Ok(pending)
}

/// This takes no permission on the folder itself.
fn open(parent: impl AsFd, name: &CStr) -> io::Result<File> {
    let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    Ok(openat(parent, name, flags, Mode::empty())?.into())
}

fn alias(folder: &File) -> String {
    format!("/proc/thread-self/fd/{}", folder.as_raw_fd())
}

fn identity(folder: &fs::Metadata) -> (u64, u64) {
    (folder.dev(), folder.ino())
}
