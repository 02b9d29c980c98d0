//! Mounts the user's folders. A runtime would follow both paths as root, and by name. Here the user
//! opens each, and the mount joins the two descriptors, so no link that is swapped meanwhile matters.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::OFlag;
use tender_host::HostError;
use tender_host::error::{Concern, During};
use tender_host::machine::Account;
use tender_host::rights::{as_user, open_plainly};

use super::{ACT_AS_USER, mounts};
use crate::Volume;

pub(in crate::daemon) struct Detached<'a> {
    target: &'a Path,
    tree: OwnedFd,
    is_folder: bool,
}

impl Detached<'_> {
    /// Whatever the filesystem that it comes from is mounted with.
    pub(in crate::daemon) fn allow_exec(&self) -> Result<(), HostError> {
        mounts::allow_exec(self.tree.as_fd()).during_at("let the script be executed", self.target)
    }
}

/// Call it on the host's side.
pub(in crate::daemon) fn detach<'a>(
    volumes: &'a [Volume],
    user: Option<&Account>,
) -> Result<Vec<Detached<'a>>, HostError> {
    let mut detached = Vec::new();
    for Volume { source, target, read_only, optional } in volumes {
        let action = if *optional {
            Concern::Workdir.action("mount the working folder")
        } else {
            Concern::Volume.action("reach the volume")
        };
        // Asking for a folder wakes an automounter.
        let open = || match open_plainly(source, OFlag::O_PATH | OFlag::O_DIRECTORY) {
            Err(Errno::ENOTDIR) => open_plainly(source, OFlag::O_PATH).map(|file| (file, false)),
            folder => folder.map(|folder| (folder, true)),
        };
        let (opened, is_folder) = match as_user(user, open).during(ACT_AS_USER)? {
            Err(Errno::ENOENT) if *optional => continue,
            opened => opened.during_at(action, source)?,
        };
        let tree = mounts::copy_tree(opened.as_fd()).during_at(action, source)?;
        let attributes = mounts::INERT | if *read_only { mounts::READ_ONLY } else { 0 };
        mounts::restrict(tree.as_fd(), attributes).during_at(action, source)?;
        detached.push(Detached { target, tree, is_folder });
    }
    Ok(detached)
}

/// Call it inside the container, or once the targets are hidden.
pub(in crate::daemon) fn attach(
    volumes: Vec<Detached>,
    user: Option<&Account>,
) -> Result<(), HostError> {
    let action = Concern::Volume.action("make a place for the volume");
    for Detached { target, tree, is_folder } in volumes {
        let place = as_user(user, || make_place(target, is_folder)).during(ACT_AS_USER)?;
        let place = place.during_at(action, target)?;
        mounts::attach(tree.as_fd(), place.as_fd()).during_at(action, target)?;
    }
    Ok(())
}

fn make_place(target: &Path, is_folder: bool) -> io::Result<OwnedFd> {
    if is_folder {
        // It cannot make a folder whose path ends in `/.`.
        fs::create_dir_all(target.components().as_path())?;
    } else if !target.try_exists()? {
        fs::create_dir_all(target.parent().unwrap_or(target))?;
        File::create_new(target)?;
    }
    if target.canonicalize()? == Path::new("/") {
        return Err(io::Error::other("that is the image's root"));
    }
    Ok(open_plainly(target, OFlag::O_PATH)?)
}
