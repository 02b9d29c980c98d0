//! Reads and writes of cgroup files and folders, with errors that name what failed.

use std::fmt::Display;
use std::fs::{self, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::HostError;
use crate::error::{During, if_present};

const USUAL_BYTES: usize = 512;

pub(super) fn read(action: &str, path: &Path) -> Result<String, HostError> {
    let mut text = fs::File::open(path).and_then(read_whole).during_at(action, path)?;
    text.truncate(text.trim_end().len());
    Ok(text)
}

/// The kernel cuts a first read of less than a page short only at the file's end.
fn read_whole(mut file: fs::File) -> io::Result<String> {
    let mut bytes = vec![0; USUAL_BYTES];
    match file.read(&mut bytes)? {
        USUAL_BYTES => drop(file.read_to_end(&mut bytes)?),
        length => bytes.truncate(length),
    }
    String::from_utf8(bytes).map_err(io::Error::other)
}

pub(super) fn write(action: &str, path: &Path, value: impl Display) -> Result<(), HostError> {
    let value = value.to_string();
    let file = OpenOptions::new().write(true).open(path);
    file.and_then(|mut file| file.write_all(value.as_bytes()))
        .map_err(|error| HostError::os(action, error).at(path).with_value(value))
}

pub(super) fn parse(action: &str, path: &Path, text: &str) -> Result<u64, HostError> {
    text.parse().map_err(|error| HostError::new(action, error).at(path).with_value(text))
}

/// The number in a file, unless this kernel has no such file.
pub(crate) fn number(action: &str, path: &Path) -> Result<Option<u64>, HostError> {
    if_present(read(action, path))?.map(|text| parse(action, path, &text)).transpose()
}

/// The number after `key` in a file of "key value" lines, unless this kernel has no such line.
pub(crate) fn keyed(action: &str, path: &Path, key: &str) -> Result<Option<u64>, HostError> {
    let text = if_present(read(action, path))?.unwrap_or_default();
    let value = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' '));
    value.map(|value| parse(action, path, value)).transpose()
}

pub(super) fn ensure_dir(action: &str, dir: &Path) -> Result<(), HostError> {
    match fs::create_dir(dir).during_at(action, dir) {
        Err(error) if error.is(libc::EEXIST) => Ok(()),
        other => other,
    }
}

pub(super) fn children(dir: &Path) -> Result<Vec<PathBuf>, HostError> {
    let action = "list a cgroup";
    let mut children = Vec::new();
    // A folder with two links has no subfolders, which saves listing dozens of control files.
    if if_present(fs::metadata(dir).during_at(action, dir))?.is_none_or(|dir| dir.nlink() == 2) {
        return Ok(children);
    }
    for entry in if_present(fs::read_dir(dir).during_at(action, dir))?.into_iter().flatten() {
        let entry = entry.during_at(action, dir)?;
        if entry.file_type().during_at(action, dir)?.is_dir() {
            children.push(entry.path());
        }
    }
    Ok(children)
}

/// `dir` and every cgroup beneath it, parents first.
pub(super) fn subtree(dir: &Path) -> Result<Vec<PathBuf>, HostError> {
    let (mut found, mut unvisited) = (Vec::new(), vec![dir.to_owned()]);
    while let Some(dir) = unvisited.pop() {
        unvisited.extend(children(&dir)?);
        found.push(dir);
    }
    Ok(found)
}

/// Removes one cgroup. `false` means that it still holds a process or a cgroup.
pub(super) fn remove_dir(dir: &Path) -> Result<bool, HostError> {
    match if_present(fs::remove_dir(dir).during_at("remove the cgroup", dir)) {
        Ok(_) => Ok(true),
        Err(error) if error.is(libc::EBUSY) => Ok(false),
        Err(error) => Err(error),
    }
}
