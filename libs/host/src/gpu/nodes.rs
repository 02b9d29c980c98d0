//! The device nodes and numbers of the NVIDIA driver.

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::sys::stat::{Mode, SFlag, makedev, mknod};

use crate::HostError;
use crate::error::During;

pub const NVIDIA_MAJOR: u32 = 195;
pub const CONTROL_MINOR: u32 = 255;
pub(crate) const MODESET_MINOR: u32 = 254;
pub const LAST_GPU_MINOR: u32 = MODESET_MINOR - 1;

/// What a GPU task also gets where the machine has it. Vulkan and EGL need the first. NCCL needs a
/// channel of the second where NVLink spans machines, and each node's own mode says who may use it.
pub const COMPANION_DEVICES: [&str; 2] = ["/dev/nvidia-modeset", "/dev/nvidia-caps-imex-channels"];

pub fn path_of(gpu_minor: u32) -> String {
    format!("/dev/nvidia{gpu_minor}")
}

/// How `path` differs from the character device with these numbers.
pub fn problem_with(path: &str, major: u32, minor: u32) -> Option<String> {
    let number = makedev(major.into(), minor.into());
    match fs::metadata(path) {
        Ok(node) if node.file_type().is_char_device() && node.rdev() == number => None,
        Ok(_) => Some(format!("{path} is not the character device {major}:{minor}")),
        Err(error) => Some(format!("{path}: {error}")),
    }
}

/// Every `/dev/nvidia<N>`.
pub(crate) fn present() -> Result<Vec<PathBuf>, HostError> {
    let action = "list the GPU device nodes";
    let mut nodes = Vec::new();
    for entry in fs::read_dir("/dev").during_at(action, "/dev")? {
        let entry = entry.during_at(action, "/dev")?;
        let name = entry.file_name();
        let minor = name.to_str().and_then(|name| name.strip_prefix("nvidia"));
        if minor.is_some_and(|minor| minor.parse::<u8>().is_ok()) {
            nodes.push(entry.path());
        }
    }
    nodes.sort();
    Ok(nodes)
}

/// The (major, minor) of each character device that a task with these GPUs opens.
pub fn needed_for(gpu_minors: &[u32]) -> Result<Vec<(u32, u32)>, HostError> {
    if gpu_minors.is_empty() {
        return Ok(Vec::new());
    }
    if let Some(minor) = gpu_minors.iter().find(|&&minor| minor > LAST_GPU_MINOR) {
        return Err(
            HostError::new("allow the task's GPUs", "no GPU has this minor").with_value(minor)
        );
    }
    let mut numbers: Vec<_> =
        gpu_minors.iter().chain(&[CONTROL_MINOR]).map(|&minor| (NVIDIA_MAJOR, minor)).collect();
    // nvidia-uvm and nvidia-uvm-tools.
    numbers.extend(uvm_major()?.into_iter().flat_map(|major| [(major, 0), (major, 1)]));
    Ok(numbers)
}

/// Read afresh each time, since the module may load after we start.
pub(crate) fn uvm_major() -> Result<Option<u32>, HostError> {
    major_of("nvidia-uvm")
}

/// One that is there already stays as it is.
pub(super) fn make(path: &Path, major: u32, minor: u32, mode: u32) -> Result<(), HostError> {
    let action = "make the device node";
    match mknod(path, SFlag::S_IFCHR, Mode::empty(), makedev(major.into(), minor.into())) {
        Err(Errno::EEXIST) => return Ok(()),
        made => made.during_at(action, path)?,
    }
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).during_at(action, path)
}

pub(super) fn major_of(driver: &str) -> Result<Option<u32>, HostError> {
    let path = "/proc/devices";
    let devices =
        fs::read_to_string(path).during_at("look up the NVIDIA driver's devices", path)?;
    Ok(character_major(&devices, driver))
}

pub(crate) fn character_major(devices: &str, driver: &str) -> Option<u32> {
    devices.lines().take_while(|line| !line.starts_with("Block")).find_map(|line| {
        let (major, name) = line.trim().split_once(' ')?;
        major.parse().into_iter().find(|_| name == driver)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_uvm_major_comes_from_the_character_devices() {
        let loaded = "Character devices:\n  1 mem\n195 nvidia\n508 nvidia-uvm\n\nBlock devices:\n";
        assert_eq!(character_major(loaded, "nvidia-uvm"), Some(508));
        assert_eq!(character_major("Block devices:\n  8 nvidia-uvm\n", "nvidia-uvm"), None);
    }
}
