//! Unpacked images, each one user's own, within a bound on their size.
//!
//! `ready/KEY` is a whole image, and gets there by one rename. `work/` holds what is being made or
//! removed, and is emptied at the start. `pins/NAME` keeps an image for a task that may outlive us.
//! `tags.json` says which image each tag last named.

mod draft;
mod tags;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use tracing::warn;

pub(crate) use self::draft::Draft;
use crate::digest::Digest;
use crate::watch::CANCEL_CHECK;
use crate::{Defaults, Error, Watch};

const FORMAT: u32 = 1;
const RECORD: &str = "image.json";
const ROOTFS: &str = "rootfs";

/// Whose an image is. Users who share a Unix account still do not share images.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Owner {
    pub user: String,
    pub uid: u32,
    pub gid: u32,
}

impl Owner {
    fn key_of(&self, name: &str) -> String {
        let whose = format!("{} {} {} {name}", self.user, self.uid, self.gid);
        Digest::of(whose.as_bytes()).hex().to_owned()
    }
}

/// An unpacked image. It is not evicted while a copy of this lives.
#[derive(Debug, Clone)]
pub struct Image(Arc<Unpacked>);

#[derive(Debug)]
struct Unpacked {
    key: String,
    rootfs: PathBuf,
    record: Record,
}

impl Image {
    pub fn rootfs(&self) -> &Path {
        &self.0.rootfs
    }

    pub fn defaults(&self) -> &Defaults {
        &self.0.record.defaults
    }
}

#[derive(Debug, Serialize, Deserialize)]
struct Record {
    format: u32,
    bytes: u64,
    defaults: Defaults,
}

#[derive(Default)]
struct State {
    /// With the time of each one's last use.
    ready: BTreeMap<String, (Image, SystemTime)>,
    building: BTreeSet<String>,
    pins: BTreeMap<String, Image>,
    tags: tags::Tags,
    /// Of what is ready, and of drafts.
    bytes: u64,
}

pub struct Cache {
    dir: PathBuf,
    max_bytes: u64,
    state: Mutex<State>,
    built: Condvar,
}

impl Cache {
    /// Keeps the pins of an earlier life for which `is_live` holds.
    pub fn open(dir: &Path, max_bytes: u64, is_live: impl Fn(&str) -> bool) -> Result<Self, Error> {
        for part in ["ready", "work", "pins"].map(|part| dir.join(part)) {
            // Users reach their images only through their containers.
            let made = DirBuilder::new().recursive(true).mode(0o700).create(&part);
            made.map_err(Error::local("create", &part))?;
        }
        let cache =
            Self { dir: dir.into(), max_bytes, state: Mutex::default(), built: Condvar::new() };
        let mut state = cache.state();
        state.tags = tags::read(dir);
        for (key, path) in list(&dir.join("ready"))? {
            match read_record(&path.join(RECORD)) {
                Ok((record, used)) => {
                    state.bytes += record.bytes;
                    state.ready.insert(key.clone(), (cache.image(key, record), used));
                }
                Err(cause) => {
                    warn!("the cached image {} is dropped: {cause}", path.display());
                    cache.set_aside(&key)?.close().map_err(Error::local("remove", &path))?;
                }
            }
        }
        for (name, path) in list(&dir.join("pins"))? {
            let key = fs::read_to_string(&path).map_err(Error::local("read", &path))?;
            match state.ready.get(&key).filter(|_| is_live(&name)).cloned() {
                Some((image, _)) => drop(state.pins.insert(name, image)),
                None => fs::remove_file(&path).map_err(Error::local("remove", &path))?,
            }
        }
        drop(state);
        for (_, path) in list(&dir.join("work"))? {
            fs::remove_dir_all(&path).map_err(Error::local("remove", &path))?;
        }
        Ok(cache)
    }

    /// Keeps the image until [`unpin`](Self::unpin), also through a restart. `name` is a file's name.
    pub fn pin(&self, name: &str, image: &Image) -> Result<(), Error> {
        let path = self.dir.join("pins").join(name);
        fs::write(&path, &image.0.key).map_err(Error::local("write", &path))?;
        self.state().pins.insert(name.into(), image.clone());
        Ok(())
    }

    /// Also takes out the pins whose names are this one, a `+` and more.
    pub fn unpin(&self, name: &str) -> Result<(), Error> {
        let names = name.to_owned()..format!("{name},");
        let pins: Vec<_> = self.state().pins.extract_if(names, |_, _| true).collect();
        pins.into_iter().try_for_each(|(name, _)| {
            let path = self.dir.join("pins").join(name);
            fs::remove_file(&path).map_err(Error::local("remove", &path))
        })
    }

    /// `identity` names the image's content. Of several who ask for one at once, one builds it.
    pub(crate) fn get_or_build(
        &self,
        owner: &Owner,
        identity: &str,
        watch: &Watch,
        build: impl FnOnce(&mut Draft) -> Result<Defaults, Error>,
    ) -> Result<Image, Error> {
        let key = owner.key_of(identity);
        let mut state = self.state();
        while state.building.contains(&key) {
            watch.check()?;
            watch.say("waiting for another pull of it");
            state = self
                .built
                .wait_timeout(state, CANCEL_CHECK)
                .unwrap_or_else(PoisonError::into_inner)
                .0;
        }
        if let Some((image, used)) = state.ready.get_mut(&key) {
            *used = SystemTime::now();
            let (image, used) = (image.clone(), *used);
            drop(state);
            let path = image.rootfs().with_file_name(RECORD);
            let noted = File::open(&path).and_then(|record| record.set_modified(used));
            return noted.map(|()| image).map_err(Error::local("mark the use of", &path));
        }
        state.building.insert(key.clone());
        drop(state);
        let mut draft = Draft::new(self, owner, key);
        draft.begin()?;
        let defaults = build(&mut draft)?;
        watch.say("writing it to disk");
        draft.finish(defaults)
    }

    /// Removes the image that has been unused for longest, and tells whether there was one.
    fn evict(&self) -> Result<bool, Error> {
        let mut state = self.state();
        // A new copy of an image comes only from another copy, or from here under the lock.
        let unused = state.ready.values().filter(|(image, _)| Arc::strong_count(&image.0) == 1);
        let Some((oldest, _)) = unused.min_by_key(|(_, used)| *used) else { return Ok(false) };
        let (key, bytes) = (oldest.0.key.clone(), oldest.0.record.bytes);
        let removed = self.set_aside(&key)?;
        state.ready.remove(&key);
        state.bytes -= bytes;
        drop(state);
        removed.close().map_err(Error::local("evict an image from", &self.dir))?;
        Ok(true)
    }

    /// So that a crash leaves no half of an image among the ready ones.
    fn set_aside(&self, key: &str) -> Result<tempfile::TempDir, Error> {
        let (path, aside) = (self.dir.join("ready").join(key), self.work_folder()?);
        fs::rename(&path, aside.path().join(key)).map_err(Error::local("evict", &path))?;
        Ok(aside)
    }

    fn work_folder(&self) -> Result<tempfile::TempDir, Error> {
        let work = self.dir.join("work");
        tempfile::tempdir_in(&work).map_err(Error::local("create a folder in", &work))
    }

    fn image(&self, key: String, record: Record) -> Image {
        let rootfs = self.dir.join("ready").join(&key).join(ROOTFS);
        Image(Arc::new(Unpacked { key, rootfs, record }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn list(folder: &Path) -> Result<Vec<(String, PathBuf)>, Error> {
    let named = |entry: fs::DirEntry| (entry.file_name().to_string_lossy().into(), entry.path());
    let entries = fs::read_dir(folder).and_then(|all| all.map(|it| it.map(named)).collect());
    entries.map_err(Error::local("list", folder))
}

fn read_record(path: &Path) -> std::io::Result<(Record, SystemTime)> {
    let record: Record = serde_json::from_slice(&fs::read(path)?)?;
    if record.format > FORMAT {
        return Err(std::io::Error::other("a later release wrote it"));
    }
    Ok((record, fs::metadata(path)?.modified()?))
}
