//! An image that is being built, and the room that it takes.

use std::cell::Cell;
use std::fs::{self, File};
use std::path::PathBuf;
use std::time::SystemTime;

use nix::sys::statvfs::statvfs;
use tracing::warn;

use super::{Cache, FORMAT, Image, Owner, RECORD, ROOTFS, Record};
use crate::watch::size;
use crate::{Defaults, Error, Kind};

/// Images leave the disk a twentieth of its bytes and inodes, or these if they are less.
const SPARE_BYTES: u64 = 1 << 30;
const SPARE_INODES: u64 = 100_000;
/// The disk is looked at again after so many bytes, which are at most 1,024 files.
const DISK_CHECK_BYTES: u64 = 4 << 20;

/// Dropping it before it is finished gives everything back.
pub(crate) struct Draft<'a> {
    cache: &'a Cache,
    owner: &'a Owner,
    key: String,
    folder: Option<PathBuf>,
    bytes: u64,
    unchecked: Cell<u64>,
}

impl<'a> Draft<'a> {
    pub(super) fn new(cache: &'a Cache, owner: &'a Owner, key: String) -> Self {
        Self { cache, owner, key, folder: None, bytes: 0, unchecked: DISK_CHECK_BYTES.into() }
    }

    pub(super) fn begin(&mut self) -> Result<(), Error> {
        self.folder = Some(self.cache.work_folder()?.keep());
        fs::create_dir(self.rootfs()).map_err(Error::local("create", &self.rootfs()))?;
        // Its record and its folders.
        self.charge(16 << 10)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.as_ref().unwrap_or_else(|| unreachable!("it has begun")).join(name)
    }

    pub fn rootfs(&self) -> PathBuf {
        self.path(ROOTFS)
    }

    pub fn owner(&self) -> &Owner {
        self.owner
    }

    /// It has no name, so a crash leaves nothing of it. Charge for what is written to it.
    pub fn scratch_file(&self) -> Result<File, Error> {
        tempfile::tempfile_in(self.path("")).map_err(Error::local("write in", &self.cache.dir))
    }

    /// Takes room for so many more bytes, evicting unused images as it must.
    pub fn charge(&mut self, bytes: u64) -> Result<(), Error> {
        let (most, remedy) = (self.cache.max_bytes, "use a smaller image, or raise --image-cache");
        let too_large = |why| Err(Error::new(Kind::TooLarge, why));
        if self.bytes.saturating_add(bytes) > most {
            return too_large(format!(
                "it is larger than the image cache of {}; {remedy}",
                size(most)
            ));
        }
        self.mind_disk(bytes)?;
        loop {
            let mut state = self.cache.state();
            if state.bytes.saturating_add(bytes) <= most {
                state.bytes += bytes;
                self.bytes += bytes;
                return Ok(());
            }
            drop(state);
            if !self.cache.evict()? {
                let most = size(most);
                return too_large(format!(
                    "it does not fit the image cache of {most} beside the images in use; try later, {remedy}"
                ));
            }
        }
    }

    /// Call it also as charged bytes are written, since others write to the disk meanwhile.
    pub fn mind_disk(&self, bytes: u64) -> Result<(), Error> {
        self.unchecked.update(|unchecked| unchecked.saturating_add(bytes));
        if self.unchecked.get() >= DISK_CHECK_BYTES {
            self.unchecked.set(0);
            while !self.disk_has_room(bytes)? {
                if !self.cache.evict()? {
                    let message = "it would fill the disk; free some space there";
                    return Err(Error::new(Kind::TooLarge, message));
                }
            }
        }
        Ok(())
    }

    pub fn refund(&mut self, bytes: u64) {
        self.bytes -= bytes;
        self.cache.state().bytes -= bytes;
    }

    fn disk_has_room(&self, bytes: u64) -> Result<bool, Error> {
        let dir = &self.cache.dir;
        let disk = statvfs(dir).map_err(|errno| Error::local("measure", dir)(errno.into()))?;
        let spare = (disk.blocks() * disk.fragment_size() / 20).min(SPARE_BYTES);
        Ok(disk.blocks_available() * disk.fragment_size() >= bytes.saturating_add(spare)
            && disk.files_available() >= (disk.files() / 20).min(SPARE_INODES))
    }

    pub(super) fn finish(mut self, defaults: Defaults) -> Result<Image, Error> {
        let (record, path) =
            (Record { format: FORMAT, bytes: self.bytes, defaults }, self.path(RECORD));
        let store = || {
            fs::write(&path, serde_json::to_vec(&record)?)?;
            // Or a power cut could leave empty files in an image that passes for verified.
            nix::unistd::syncfs(File::open(&path)?)?;
            fs::rename(self.path(""), self.cache.dir.join("ready").join(&self.key))
        };
        store().map_err(Error::local("store", &path))?;
        self.folder = None;
        self.bytes = 0;
        let image = self.cache.image(self.key.clone(), record);
        self.cache.state().ready.insert(self.key.clone(), (image.clone(), SystemTime::now()));
        Ok(image)
    }
}

impl Drop for Draft<'_> {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.folder.as_ref().map(fs::remove_dir_all) {
            warn!(%error, "part of an image is left until the agent restarts");
        }
        let mut state = self.cache.state();
        state.bytes -= self.bytes;
        state.building.remove(&self.key);
        self.cache.built.notify_all();
    }
}
