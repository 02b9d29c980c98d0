//! The files that users name for their output.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// It always appends, since several processes may share the file. Missing folders are made.
pub fn open_for_output(path: &Path, truncate: bool) -> io::Result<File> {
    let flags = if truncate { libc::O_TRUNC } else { 0 };
    let open = || OpenOptions::new().append(true).create(true).custom_flags(flags).open(path);
    open().or_else(|error| match path.parent() {
        Some(folder) if error.kind() == ErrorKind::NotFound => {
            fs::create_dir_all(folder).and_then(|()| open())
        }
        _ => Err(error),
    })
}
