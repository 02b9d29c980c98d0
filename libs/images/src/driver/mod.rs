//! The files of the host's NVIDIA driver that a GPU task's container needs.

mod cdi;
mod compat;
mod graphics;
mod search;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::Error;

/// Where CUDA's images look, by their `LD_LIBRARY_PATH` and `PATH`.
pub const LIBRARY_DIR: &str = "/usr/local/nvidia/lib64";
pub const PROGRAM_DIR: &str = "/usr/local/nvidia/bin";

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Driver {
    /// By each name that they are loaded by.
    libraries: BTreeMap<String, PathBuf>,
    programs: BTreeMap<String, PathBuf>,
    /// By their place in the container.
    others: BTreeMap<PathBuf, PathBuf>,
    pub env: BTreeMap<String, String>,
}

impl Driver {
    /// From the CDI spec of `nvidia.com/gpu` in these folders, or else as the loader would find them.
    pub fn find(cdi_dirs: &[PathBuf]) -> Result<Self, Error> {
        cdi::read(cdi_dirs)?.map_or_else(search::host, Ok)
    }

    /// The host's file for each path in a container of this image.
    pub fn mounts(&self, rootfs: &Path) -> BTreeMap<PathBuf, PathBuf> {
        // There they load even if a script overwrites `LD_LIBRARY_PATH`, with no `ldconfig` run on the image.
        let multiarch = format!("lib/{}-linux-gnu", std::env::consts::ARCH);
        let usual =
            [multiarch.as_str(), "lib64", "lib"].map(|dir| [format!("usr/{dir}"), dir.into()]);
        let usual = usual.into_iter().flatten().find(|dir| rootfs.join(dir).is_dir());
        let library_dirs =
            usual.map(|it| Path::new("/").join(it)).into_iter().chain([LIBRARY_DIR.into()]);
        let mut mounts = self.others.clone();
        let mut add = |dir: &Path, files: &BTreeMap<String, PathBuf>| {
            mounts.extend(files.iter().map(|(name, source)| (dir.join(name), source.clone())));
        };
        library_dirs.for_each(|dir| add(&dir, &self.libraries));
        add(PROGRAM_DIR.as_ref(), &self.programs);
        mounts
    }
}
