//! The mounts that the runtime starts from, and the mount calls that nix lacks.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::Path;

use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use tender_host::HostError;
use tender_host::error::{Action, Concern, During, if_present};
use tender_host::machine::Account;

pub(super) const READ_ONLY: u64 = libc::MOUNT_ATTR_RDONLY;
pub(super) const INERT: u64 = libc::MOUNT_ATTR_NOSUID | libc::MOUNT_ATTR_NODEV;
const RECURSIVELY_AT_FD: libc::c_int = libc::AT_EMPTY_PATH | libc::AT_RECURSIVE;
const OVERLAY: Action = Concern::Container.action("mount the container's root");

/// What the host mounts later, as an automounter does, still arrives. Nothing goes the other way.
pub(in crate::daemon) fn leave_the_hosts() -> Result<(), HostError> {
    let (action, none) = ("give the task its own mounts", None::<&str>);
    unshare(CloneFlags::CLONE_NEWNS).during(action)?;
    mount(none, "/", none, MsFlags::MS_SLAVE | MsFlags::MS_REC, none).during(action)
}

/// Mounts the image on `bundle/rootfs`, beneath a layer that the user can write to. Returns that.
pub(super) fn overlay(
    image: &Path,
    bundle: &Path,
    user: Option<&Account>,
) -> Result<File, HostError> {
    let (layer, rootfs) = (bundle.join("layer"), bundle.join("rootfs"));
    for folder in [&layer, &rootfs] {
        fs::create_dir(folder).during_at(OVERLAY, folder)?;
    }
    match overlay_with(image, &layer, &rootfs, user) {
        // An overlay or NFS cannot hold the layer, so it goes to the task's memory.
        Err(error) if error.is(libc::EINVAL) => {
            let mounted =
                mount(Some("tmpfs"), &layer, Some("tmpfs"), MsFlags::empty(), None::<&str>);
            mounted.during_at(OVERLAY, &layer)?;
            overlay_with(image, &layer, &rootfs, user)
        }
        other => other,
    }
}

fn overlay_with(
    image: &Path,
    layer: &Path,
    rootfs: &Path,
    user: Option<&Account>,
) -> Result<File, HostError> {
    let (upper, work) = (layer.join("upper"), layer.join("work"));
    for folder in [&upper, &work] {
        fs::create_dir(folder).during_at(OVERLAY, folder)?;
    }
    let (uid, gid) = user.map(|user| (user.uid, user.gid)).unzip();
    chown(&upper, uid, gid).during_at(OVERLAY, &upper)?;
    fs::set_permissions(&upper, Permissions::from_mode(0o755)).during_at(OVERLAY, &upper)?;
    // By descriptor, since a comma or a colon in a path would end the option.
    let open = |path: &Path| File::open(path).during_at(OVERLAY, path);
    let folders = [open(image)?, open(&upper)?, open(&work)?];
    let [lower, upper, work] =
        folders.each_ref().map(|it| format!("/proc/self/fd/{}", it.as_raw_fd()));
    // Without `volatile`, the task's end would wait for a sync of the whole disk.
    let options = format!("lowerdir={lower},upperdir={upper},workdir={work},volatile");
    let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV;
    mount(Some("overlay"), rootfs, Some("overlay"), flags, Some(&*options))
        .during_at(OVERLAY, rootfs)?;
    let [_, layer, _] = folders;
    Ok(layer)
}

/// The runtime works beneath these as root, and must not be led away by a link in their place.
pub(super) fn make_mount_points(rootfs: &Path) -> Result<(), HostError> {
    for path in ["dev", "proc", "sys"].map(|name| rootfs.join(name)) {
        match if_present(fs::symlink_metadata(&path).during_at(OVERLAY, &path))? {
            Some(found) if found.is_dir() => continue,
            Some(_) => fs::remove_file(&path).during_at(OVERLAY, &path)?,
            None => {}
        }
        fs::create_dir(&path).during_at(OVERLAY, &path)?;
    }
    Ok(())
}

/// With every cgroup read-only, the runtime can neither leave the task's nor change its rules.
pub(super) fn seal_cgroups() -> Result<(), HostError> {
    let (action, table) = (
        Concern::Container.action("keep the container's runtime from the cgroups"),
        "/proc/self/mounts",
    );
    let mounts = fs::read(table).during_at(action, table)?;
    let mounts = String::from_utf8_lossy(&mounts);
    let elsewhere =
        mounts.lines().filter_map(|line| match line.split(' ').collect::<Vec<_>>()[..] {
            [_, path, "cgroup" | "cgroup2", ..] if !path.starts_with("/sys/") => Some(path),
            _ => None,
        });
    for path in elsewhere.chain(["/sys"]) {
        let top = File::open(path).during_at(action, path)?;
        restrict(top.as_fd(), READ_ONLY).during_at(action, path)?;
    }
    Ok(())
}

/// A copy of what is mounted at and beneath `source`, attached nowhere.
pub(super) fn copy_tree(source: BorrowedFd) -> Result<OwnedFd, Errno> {
    let flags = libc::OPEN_TREE_CLONE | libc::OPEN_TREE_CLOEXEC | RECURSIVELY_AT_FD as libc::c_uint;
    let here = CString::default();
    // SAFETY: the path outlives the call, and the descriptor that it returns has no other owner.
    unsafe {
        let tree = libc::syscall(libc::SYS_open_tree, source.as_raw_fd(), here.as_ptr(), flags);
        Ok(OwnedFd::from_raw_fd(Errno::result(tree)? as i32))
    }
}

pub(super) fn restrict(tree: BorrowedFd, attributes: u64) -> Result<(), Errno> {
    set_attributes(tree, attributes, 0)
}

pub(super) fn allow_exec(tree: BorrowedFd) -> Result<(), Errno> {
    set_attributes(tree, 0, libc::MOUNT_ATTR_NOEXEC)
}

fn set_attributes(tree: BorrowedFd, set: u64, clear: u64) -> Result<(), Errno> {
    // `struct mount_attr`: what to set, what to clear, the propagation and a user namespace.
    let (change, here) = ([set, clear, 0, 0], CString::default());
    let (tree, path, size) = (tree.as_raw_fd(), here.as_ptr(), size_of_val(&change));
    // SAFETY: the call only reads the path and the struct, which outlive it.
    Errno::result(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            tree,
            path,
            RECURSIVELY_AT_FD,
            &raw const change,
            size,
        )
    })
    .map(drop)
}

pub(super) fn attach(tree: BorrowedFd, target: BorrowedFd) -> Result<(), Errno> {
    let flags = libc::MOVE_MOUNT_F_EMPTY_PATH | libc::MOVE_MOUNT_T_EMPTY_PATH;
    let (tree, target, here) = (tree.as_raw_fd(), target.as_raw_fd(), CString::default());
    // SAFETY: the call only reads the paths, which outlive it.
    Errno::result(unsafe {
        libc::syscall(libc::SYS_move_mount, tree, here.as_ptr(), target, here.as_ptr(), flags)
    })
    .map(drop)
}
