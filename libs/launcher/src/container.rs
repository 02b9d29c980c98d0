//! What the agent asks for when a task runs in an image.

use std::collections::BTreeMap;
use std::env::{split_paths, var_os};
use std::fs;
use std::path::PathBuf;

use nix::unistd::{AccessFlags, access, geteuid};
use serde::{Deserialize, Serialize};

const RUNTIME: &str = "runc";
const USUAL_DIRS: [&str; 4] = ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin"];
const CAP_SYS_ADMIN: u32 = 21;
/// The first with `mount_setattr`.
const OLDEST_KERNEL: (u32, u32) = (5, 12);

/// With this, a launch's command and working folder are looked for inside the container. Its output
/// file is still the host's.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Container {
    /// From [`container_runtime`].
    pub runtime: PathBuf,
    /// The image's files. The task writes to a layer of its own above them.
    pub rootfs: PathBuf,
    /// Files that the agent vouches for, by their place in the container. They are mounted read-only.
    pub host_files: BTreeMap<PathBuf, PathBuf>,
    /// Mounted in this order.
    pub volumes: Vec<Volume>,
    /// The mount points that are named after this launch, inner ones first.
    #[serde(default)]
    pub own_places: Vec<PathBuf>,
    /// Made if the image lacks them.
    pub folders: Vec<PathBuf>,
    /// Lines for the container's `/etc/passwd` and `/etc/group`, in place of any of the same name or number.
    pub passwd_line: String,
    pub group_line: String,
}

/// Both paths are followed with the rights of the task's user.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    pub source: PathBuf,
    pub target: PathBuf,
    pub read_only: bool,
    /// It is left out if its source does not exist.
    pub optional: bool,
}

impl Volume {
    /// It is writable, and has the same path inside as outside.
    pub fn in_place(path: PathBuf, optional: bool) -> Self {
        Self { source: path.clone(), target: path, read_only: false, optional }
    }
}

/// The OCI runtime, or why this process can build no container and what to do about it.
pub fn container_runtime() -> Result<PathBuf, String> {
    let read =
        |path: &str| fs::read_to_string(path).map_err(|it| format!("{path} is unreadable: {it}"));
    let status = read("/proc/self/status")?;
    let capabilities = status.lines().find_map(|line| line.strip_prefix("CapEff:"));
    let capabilities = capabilities.and_then(|hex| u64::from_str_radix(hex.trim(), 16).ok());
    if !geteuid().is_root() || capabilities.is_none_or(|held| held >> CAP_SYS_ADMIN & 1 == 0) {
        return Err("it may not mount filesystems; run it as root, with CAP_SYS_ADMIN".into());
    }
    let release = read("/proc/sys/kernel/osrelease")?;
    let mut numbers = release.split(['.', '-']).map(|number| number.trim().parse().unwrap_or(0));
    if (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) < OLDEST_KERNEL {
        return Err(format!("its kernel is {}; upgrade to Linux 5.12 or later", release.trim()));
    }
    if let Some(named) = var_os("TENDER_RUNC").map(PathBuf::from) {
        let is_usable = named.is_absolute() && is_program(&named);
        let problem =
            format!("TENDER_RUNC is {}, which is no program; correct it", named.display());
        return is_usable.then_some(named).ok_or(problem);
    }
    let path = var_os("PATH").unwrap_or_default();
    let dirs = split_paths(&path).filter(|dir| dir.is_absolute()).chain(USUAL_DIRS.map(Into::into));
    let found = dirs.map(|dir| dir.join(RUNTIME)).find(|path| is_program(path));
    found.ok_or_else(|| format!("{RUNTIME} is not installed; install it, and restart the agent"))
}

fn is_program(path: &std::path::Path) -> bool {
    path.is_file() && access(path, AccessFlags::X_OK).is_ok()
}
