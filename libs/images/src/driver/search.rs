//! Finds the driver where there is no CDI spec.

use std::env::{split_paths, var_os};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::{Driver, graphics};
use crate::Error;

const LIBRARIES: [&str; 9] = [
    "libcuda.so",
    "libcudadebugger.so",
    "libnvcuvid.so",
    "libnvoptix.so",
    "libnvidia-",
    "libEGL_nvidia.so",
    "libGLESv1_CM_nvidia.so",
    "libGLESv2_nvidia.so",
    "libGLX_nvidia.so",
];
/// These share the prefix, and are of the container toolkit and of `nvidia-settings`.
const OTHER_LIBRARIES: [&str; 2] = ["libnvidia-container", "libnvidia-gtk"];
const PROGRAMS: [&str; 4] =
    ["nvidia-smi", "nvidia-debugdump", "nvidia-cuda-mps-control", "nvidia-cuda-mps-server"];
const LDCONFIG: &str = "/sbin/ldconfig";

pub(super) fn host() -> Result<Driver, Error> {
    let dirs = |name| -> Vec<_> {
        split_paths(&var_os(name).unwrap_or_default()).filter(|it| it.is_absolute()).collect()
    };
    let (mut library_dirs, mut program_dirs) = (dirs("LD_LIBRARY_PATH"), dirs("PATH"));
    for dir in in_loader_cache().map_err(Error::local("run", LDCONFIG.as_ref()))? {
        if !library_dirs.contains(&dir) {
            library_dirs.push(dir);
        }
    }
    program_dirs.push("/usr/bin".into());

    let mut driver = Driver::default();
    // The CUDA toolkit's stubs only link.
    for dir in library_dirs.iter().filter(|dir| dir.is_dir() && !dir.ends_with("stubs")) {
        for (name, path) in files_in(dir)? {
            if is_of_driver(&name) && is_64_bit(&path) {
                driver.libraries.entry(name).or_insert(path);
            }
        }
    }
    for name in PROGRAMS {
        let found = program_dirs.iter().map(|dir| dir.join(name)).find(|path| path.is_file());
        driver.programs.extend(found.map(|path| (name.into(), path)));
    }
    graphics::add_vendor_files(&mut driver, dirs("XDG_DATA_DIRS"))?;
    Ok(driver)
}

pub(super) fn files_in(dir: &Path) -> Result<Vec<(String, PathBuf)>, Error> {
    let named = |entry: fs::DirEntry| (entry.file_name().to_string_lossy().into(), entry.path());
    let entries = fs::read_dir(dir).and_then(|all| all.map(|it| it.map(named)).collect());
    entries.map_err(Error::local("look for the GPU driver in", dir))
}

pub(super) fn is_of_driver(name: &str) -> bool {
    let starts = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
    name.contains(".so") && starts(&LIBRARIES) && !starts(&OTHER_LIBRARIES)
}

/// A dangling link is not, and hosts often have 32-bit copies of the same names.
pub(super) fn is_64_bit(path: &Path) -> bool {
    let mut start = [0; 5];
    let read = File::open(path).and_then(|file| file.read_exact_at(&mut start, 0));
    read.is_ok() && start == *b"\x7fELF\x02"
}

/// The folders in which the loader's cache has any of the driver's libraries.
fn in_loader_cache() -> io::Result<Vec<PathBuf>> {
    let listing = match Command::new(LDCONFIG).arg("-p").output() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        output => output?.stdout,
    };
    let listing = String::from_utf8_lossy(&listing);
    let entries = listing.lines().filter_map(|line| line.trim().split_once(" => "));
    let ours = entries.filter(|(name, _)| is_of_driver(name));
    Ok(ours.filter_map(|(_, path)| Path::new(path).parent().map(Into::into)).collect())
}
