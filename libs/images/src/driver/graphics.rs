//! The files by which EGL, Vulkan, OpenCL and OptiX find NVIDIA's libraries.

use std::fs;
use std::path::{Path, PathBuf};

use super::Driver;
use super::search::files_in;
use crate::Error;

const SHARED: &str = "/usr/share";
const SETTINGS: &str = "/etc";
/// Each folder is looked for in every root. Here is the root in which a container gets it.
const VENDOR_DIRS: [(&str, &str); 6] = [
    (SHARED, "glvnd/egl_vendor.d"),
    (SHARED, "egl/egl_external_platform.d"),
    (SETTINGS, "vulkan/icd.d"),
    (SETTINGS, "vulkan/implicit_layer.d"),
    (SETTINGS, "OpenCL/vendors"),
    (SHARED, "nvidia"),
];

fn is_vendor_file(name: &str) -> bool {
    let is_listing = name.ends_with(".json") || name.ends_with(".icd");
    name.contains("nvidia") && is_listing && !name.contains("i686") || name == "nvoptix.bin"
}

/// Looks in `roots` first, and then in the usual ones.
pub(super) fn add_vendor_files(driver: &mut Driver, mut roots: Vec<PathBuf>) -> Result<(), Error> {
    roots.extend([SETTINGS, "/usr/local/share", SHARED].map(PathBuf::from));
    for (inside, dir) in VENDOR_DIRS {
        for found in roots.iter().map(|root| root.join(dir)).filter(|found| found.is_dir()) {
            for (name, path) in files_in(&found)? {
                if is_vendor_file(&name) && path.is_file() {
                    add_named_library(driver, &path);
                    driver.others.entry(Path::new(inside).join(dir).join(name)).or_insert(path);
                }
            }
        }
    }
    Ok(())
}

/// Some distributions name the library by a whole path, which another's image would lack.
fn add_named_library(driver: &mut Driver, listing: &Path) {
    let is_json = listing.extension().is_some_and(|it| it == "json");
    // One that cannot be read is of no use in the container either.
    let Some(Ok(text)) = is_json.then(|| fs::read(listing)) else { return };
    let listing: serde_json::Value = serde_json::from_slice(&text).unwrap_or_default();
    let named = listing["ICD"]["library_path"].as_str().map(PathBuf::from);
    if let Some(library) = named.filter(|path| path.is_absolute() && path.is_file()) {
        driver.others.insert(library.clone(), library);
    }
}
