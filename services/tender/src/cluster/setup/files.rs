//! Writing secrets.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use anyhow::{Context, Result};
use nix::unistd::geteuid;

/// Lets the account of a service reach its own folder further down.
pub const PASSABLE: u32 = 0o755;
pub const PRIVATE: u32 = 0o700;

/// One that exists is left as it is.
pub fn make_folder(path: &Path, mode: u32) -> Result<()> {
    if path.as_os_str().is_empty() || path.is_dir() {
        return Ok(());
    }
    path.parent().map_or(Ok(()), |parent| make_folder(parent, PASSABLE))?;
    // The umask would keep services out.
    let made = DirBuilder::new().recursive(true).mode(mode).create(path);
    made.and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))
        .with_context(|| format!("cannot create {}", path.display()))
}

/// Before a secret is printed, in case that goes to a file.
pub fn make_stdout_private() -> Result<()> {
    let stdout = File::from(std::io::stdout().as_fd().try_clone_to_owned()?);
    if stdout.metadata()?.is_file() {
        stdout
            .set_permissions(Permissions::from_mode(0o600))
            .context("cannot make the output private")?;
    }
    Ok(())
}

pub fn write_private(path: &Path, text: &str) -> Result<()> {
    write(path, text, 0o600)
}

/// Whole or not at all, also after a power cut.
pub fn write(path: &Path, text: &str, mode: u32) -> Result<()> {
    let write = || {
        let folder = path.parent().unwrap_or(Path::new("."));
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        // A folder that root has given to a service must stay readable to that service.
        let owner = fs::metadata(folder)?;
        if geteuid().is_root() && owner.uid() != 0 {
            fchown(draft.as_file(), Some(owner.uid()), Some(owner.gid()))?;
        }
        draft.write_all(text.as_bytes())?;
        draft.as_file().set_permissions(Permissions::from_mode(mode))?;
        draft.as_file().sync_all()?;
        draft.persist(path).map_err(|error| error.error)?;
        File::open(folder)?.sync_all()
    };
    if fs::read(path).is_ok_and(|old| old == text.as_bytes()) {
        return Ok(());
    }
    write().with_context(|| format!("cannot write {}", path.display()))
}
