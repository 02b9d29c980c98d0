//! An image's files while one layer is applied.
//!
//! Symlinks are followed here, with the image's root as `/`, and never by the kernel. Nobody else can
//! reach a draft, so a path that was found to hold no symlink stays so until this code changes it.

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::{self, File, Metadata, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Component, Path, PathBuf};

use crate::cache::Draft;
use crate::{Error, Kind};

/// What a file costs beside its bytes: an inode, and the rest of its last block.
const INODE_BYTES: u64 = 4096;
const MAX_SYMLINKS: u32 = 40;
/// Removing a tree takes a descriptor and a stack frame for each level.
const MAX_DEPTH: usize = 128;

pub(super) fn refusal(why: &str) -> Error {
    Error::new(Kind::Corrupt, why)
}

fn failure(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |cause| match cause.kind() {
        ErrorKind::InvalidFilename
        | ErrorKind::InvalidInput
        | ErrorKind::NotFound
        | ErrorKind::NotADirectory
        | ErrorKind::TooManyLinks => refusal(&format!("cannot be made: {cause}")),
        _ => Error::local("unpack", path)(cause),
    }
}

fn look_at(path: &Path) -> Result<Option<Metadata>, Error> {
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        found => found.map(Some).map_err(failure(path)),
    }
}

pub(super) struct Tree<'a, 'd> {
    pub draft: &'a mut Draft<'d>,
    root: PathBuf,
    /// Hashes of the paths that this layer has made or passed through. Its whiteouts spare them.
    own: HashSet<u64>,
    hasher: RandomState,
    /// The last folder that was named, and where it is.
    last: Option<(PathBuf, PathBuf)>,
}

impl<'a, 'd> Tree<'a, 'd> {
    pub fn new(draft: &'a mut Draft<'d>) -> Self {
        let (own, hasher) = Default::default();
        Self { root: draft.rootfs(), draft, own, hasher, last: None }
    }

    /// Where an entry of this name goes, with the folders above it made. `None` is the root itself.
    pub fn place(&mut self, name: &Path) -> Result<Option<PathBuf>, Error> {
        if name.components().any(|part| part == Component::ParentDir) {
            return Err(refusal("leads outside the image's root"));
        }
        let Some((parent, last)) = name.parent().zip(name.file_name()) else { return Ok(None) };
        if let Some((_, folder)) = self.last.as_ref().filter(|(named, _)| named == parent) {
            return Ok(Some(folder.join(last)));
        }
        let folder = self.walk(parent)?;
        self.last = Some((parent.into(), folder.clone()));
        Ok(Some(folder.join(last)))
    }

    fn walk(&mut self, folder: &Path) -> Result<PathBuf, Error> {
        let steps = |path: &Path| -> Vec<OsString> {
            path.components().rev().map(|part| part.as_os_str().into()).collect()
        };
        let (mut ahead, mut at, mut depth, mut links) = (steps(folder), self.root.clone(), 0, 0);
        while let Some(step) = ahead.pop() {
            match step.as_encoded_bytes() {
                b"/" => (at, depth) = (self.root.clone(), 0),
                b".." if depth > 0 => {
                    at.pop();
                    depth -= 1;
                }
                b"." | b".." => {}
                _ if depth >= MAX_DEPTH => return Err(refusal("is nested too deeply")),
                _ => {
                    let next = at.join(step);
                    match look_at(&next)? {
                        Some(found) if found.is_symlink() && links < MAX_SYMLINKS => {
                            links += 1;
                            ahead.extend(steps(&fs::read_link(&next).map_err(failure(&next))?));
                            continue;
                        }
                        Some(found) if found.is_dir() => self.claim(&next),
                        Some(_) => return Err(refusal("is beneath something that is no folder")),
                        None => self.make_folder(&next, 0o755)?,
                    }
                    at = next;
                    depth += 1;
                }
            }
        }
        Ok(at)
    }

    pub fn folder(&mut self, path: &Path, mode: u32) -> Result<(), Error> {
        if !look_at(path)?.is_some_and(|found| found.is_dir()) {
            return self.make_folder(path, mode);
        }
        self.claim(path);
        fs::set_permissions(path, Permissions::from_mode(mode)).map_err(failure(path))
    }

    fn make_folder(&mut self, path: &Path, mode: u32) -> Result<(), Error> {
        self.make(path, || {
            fs::create_dir(path)
                .and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))
        })
    }

    pub fn file(&mut self, path: &Path) -> Result<File, Error> {
        self.make(path, || File::create_new(path))
    }

    pub fn symlink(&mut self, path: &Path, target: &Path) -> Result<(), Error> {
        self.make(path, || symlink(target, path))
    }

    pub fn hard_link(&mut self, path: &Path, target: &Path) -> Result<(), Error> {
        let no_file = || refusal("is a hard link to no file in the image");
        // First, since the way to the target may lead through what this replaces.
        self.clear(path)?;
        let target = self.place(target)?.ok_or_else(no_file)?;
        if look_at(&target)?.is_none_or(|found| found.is_dir()) {
            return Err(no_file());
        }
        self.make(path, || fs::hard_link(&target, path))
    }

    fn make<T>(&mut self, path: &Path, make: impl FnOnce() -> io::Result<T>) -> Result<T, Error> {
        self.draft.charge(INODE_BYTES)?;
        self.clear(path)?;
        let made = make().map_err(failure(path))?;
        let owner = self.draft.owner();
        lchown(path, Some(owner.uid), Some(owner.gid)).map_err(failure(path))?;
        self.claim(path);
        Ok(made)
    }

    fn claim(&mut self, path: &Path) {
        self.own.insert(self.hasher.hash_one(path));
    }

    pub fn clear(&mut self, path: &Path) -> Result<(), Error> {
        let Some(found) = look_at(path)? else { return Ok(()) };
        self.last = None;
        if found.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
            .map_err(failure(path))
    }

    /// Removes what earlier layers put there.
    pub fn hide(&mut self, path: &Path) -> Result<(), Error> {
        if !self.own.contains(&self.hasher.hash_one(path)) {
            self.clear(path)
        } else if look_at(path)?.is_some_and(|found| found.is_dir()) {
            self.hide_within(path)
        } else {
            Ok(())
        }
    }

    pub fn hide_within(&mut self, folder: &Path) -> Result<(), Error> {
        for child in fs::read_dir(folder).map_err(failure(folder))? {
            self.hide(&child.map_err(failure(folder))?.path())?;
        }
        Ok(())
    }
}
