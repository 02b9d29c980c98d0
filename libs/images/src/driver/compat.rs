//! Forward compatibility: CUDA's images bring the libraries of a newer driver, which can run above an older one.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};

use super::Driver;
use super::search::is_of_driver;
use crate::Error;

const COMPAT_DIR: &str = "/usr/local/cuda/compat";
/// Real images have about a dozen, and each becomes a mount.
const MAX_ENTRIES: usize = 64;

impl Driver {
    /// Takes the image's libraries in place of the host's, if they are of a later branch than `host_branch`.
    pub fn prefer_newer(&mut self, rootfs: &Path, host_branch: u32) -> Result<(), Error> {
        let root = File::open(rootfs).map_err(Error::local("open", rootfs))?;
        let Some(dir) = locate(&root, COMPAT_DIR.as_ref()).filter(|dir| dir.is_dir()) else {
            return Ok(());
        };
        let mut libraries = Vec::new();
        for entry in fs::read_dir(&dir).map_err(Error::local("list", &dir))?.take(MAX_ENTRIES) {
            let name = entry.map_err(Error::local("list", &dir))?.file_name();
            let Some(name) = name.to_str().filter(|name| is_of_driver(name)) else { continue };
            let file = locate(&root, &Path::new(COMPAT_DIR).join(name)).filter(|it| it.is_file());
            libraries.extend(file.map(|file| (name.to_owned(), file)));
        }
        if libraries.iter().filter_map(|(name, _)| branch_of(name)).any(|it| it > host_branch) {
            self.libraries.extend(libraries);
        }
        Ok(())
    }
}

/// Where a path of the image is on the host. No link of the image's leads out of it.
fn locate(root: &File, path: &Path) -> Option<PathBuf> {
    let how = OpenHow::new()
        .flags(OFlag::O_PATH | OFlag::O_CLOEXEC)
        .resolve(ResolveFlag::RESOLVE_IN_ROOT);
    // A rename or a mount anywhere on the machine interrupts a look-up that passes through `..`.
    let mut tries = (0..100).map(|_| openat2(root, path, how));
    let found = tries.find(|it| !matches!(it, Err(nix::errno::Errno::EAGAIN)))?.ok()?;
    // The runtime is told of it in JSON.
    fs::read_link(format!("/proc/self/fd/{}", found.as_raw_fd()))
        .ok()
        .filter(|it| it.to_str().is_some())
}

/// The 570 of `libcuda.so.570.86.10`.
fn branch_of(name: &str) -> Option<u32> {
    name.strip_prefix("libcuda.so.")?.split_once('.')?.0.parse().ok()
}
