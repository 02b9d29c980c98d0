//! Devices that the operator opens to every task.

use std::fs::{self, Metadata};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::sys::stat::{major, minor};

use super::devices::Rule;
use crate::HostError;
use crate::error::{During, if_present};
use crate::gpu::nodes::{MODESET_MINOR, NVIDIA_MAJOR};

/// Without the first, NCCL silently falls back to TCP.
pub const USUAL_DEVICES: [&str; 2] = ["/dev/infiniband", "/dev/fuse"];
/// `/dev/dri`, which is another door to the same GPUs.
const DRM_MAJOR: u32 = 226;
/// With room for all 2,048 IMEX channels that the driver has by default.
const MAX_DEVICES: usize = 2560;
const ACTION: &str = "allow an extra device";

/// Whether this character device, or folder of them, is there and may be opened to every task.
pub fn check_extra_device(path: &Path) -> Result<(), HostError> {
    fs::metadata(path).during_at(ACTION, path)?;
    let (rules, of_slices) = (rules(&[path.into()])?, crate::gpu::Slice::major()?);
    if rules.iter().any(|rule| Some(rule.major) == of_slices) {
        let cause = "it belongs to a MIG slice, and a task opens only the slice that it was given";
        return Err(HostError::new(ACTION, cause).at(path));
    }
    if rules.is_empty() {
        let cause = "it is neither a character device nor a folder that holds any";
        return Err(HostError::new(ACTION, cause).at(path));
    }
    Ok(())
}

/// Looked up at each launch, since a driver may load late. What is absent is left out.
pub(super) fn rules(paths: &[PathBuf]) -> Result<Vec<Rule>, HostError> {
    let mut rules = Vec::new();
    for path in paths {
        let node = look_up(path)?;
        if !node.as_ref().is_some_and(Metadata::is_dir) {
            rules.extend(rule(path, node)?);
            continue;
        }
        for entry in fs::read_dir(path).during_at(ACTION, path)? {
            let path = entry.during_at(ACTION, path)?.path();
            rules.extend(rule(&path, look_up(&path)?)?);
        }
    }
    if rules.len() > MAX_DEVICES {
        return Err(HostError::new(ACTION, format!("there are more than {MAX_DEVICES}")));
    }
    Ok(rules)
}

fn look_up(path: &Path) -> Result<Option<Metadata>, HostError> {
    if_present(fs::metadata(path).during_at(ACTION, path))
}

fn rule(path: &Path, node: Option<Metadata>) -> Result<Option<Rule>, HostError> {
    let Some(node) = node.filter(|node| node.file_type().is_char_device()) else { return Ok(None) };
    let rule = Rule::one(major(node.rdev()) as u32, minor(node.rdev()) as u32);
    let is_modeset = rule == Rule::one(NVIDIA_MAJOR, MODESET_MINOR);
    if [NVIDIA_MAJOR, DRM_MAJOR].contains(&rule.major) && !is_modeset {
        let cause = "it belongs to a GPU, and a task opens only the GPUs that it asked for";
        return Err(HostError::new(ACTION, cause).at(path));
    }
    Ok(Some(rule))
}
