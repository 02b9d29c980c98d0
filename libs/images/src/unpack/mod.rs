//! Applies a layer to an image's files. A layer is outside input, and the process may be root.

mod rationed;
#[cfg(test)]
mod tests;
mod tree;

use std::ffi::OsStr;
use std::fs::{File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use tar::{Entry, EntryType};

pub(crate) use self::rationed::Rationed;
use self::tree::Tree;
use crate::cache::Draft;
use crate::compression::{BUFFER_BYTES, decompress};
use crate::digest::{Digest, Hashing};
use crate::watch::size;
use crate::{Error, Kind, Watch};

const WHITEOUT: &[u8] = b".wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
const MAX_ENTRIES: usize = 4_000_000;
/// What may follow the end of a tar stream.
const MAX_PADDING_BYTES: u64 = 16 << 20;

pub(crate) fn apply_layer(
    what: &str,
    layer: impl Read,
    diff_id: &Digest,
    draft: &mut Draft,
    watch: &Watch,
) -> Result<(), Error> {
    let broken = |cause| Error::corrupt(format!("{what} is corrupt: {cause}"));
    let mut plain =
        Hashing { reader: decompress(layer).map_err(broken)?, hashed: diff_id.hasher() };
    let (reader, ration) = Rationed::new(&mut plain);
    let mut archive = tar::Archive::new(reader);
    let mut unpacker =
        Unpacker { what, tree: Tree::new(draft), watch, buffer: vec![0; BUFFER_BYTES], bytes: 0 };
    for (count, entry) in archive.entries().map_err(broken)?.enumerate() {
        let mut entry = entry.map_err(broken)?;
        if count >= MAX_ENTRIES {
            return Err(Error::new(Kind::TooLarge, format!("{what} has over {MAX_ENTRIES} files")));
        }
        ration.allow(entry.size());
        unpacker.apply(&mut entry)?;
        ration.allow(0);
    }
    io::copy(&mut (&mut plain).take(MAX_PADDING_BYTES), &mut io::sink()).map_err(broken)?;
    diff_id.verify(what, plain.hashed)
}

/// So that the cause still fits in a message after it.
fn shortened(name: &Path) -> String {
    format!("{:.200}", name.to_string_lossy())
}

struct Unpacker<'a, 'd> {
    what: &'a str,
    tree: Tree<'a, 'd>,
    watch: &'a Watch,
    buffer: Vec<u8>,
    bytes: u64,
}

impl Unpacker<'_, '_> {
    fn apply(&mut self, entry: &mut Entry<impl Read>) -> Result<(), Error> {
        let name = Path::new(OsStr::from_bytes(&entry.path_bytes())).to_owned();
        // Before a byte is written, and also for what is only read past.
        self.tree.draft.charge(entry.size())?;
        let mut file = self.create(&name, entry).map_err(|error| match error.kind {
            Kind::Corrupt => Error::new(
                Kind::Corrupt,
                format!("{} is refused: {:?} {error}", self.what, shortened(&name)),
            ),
            _ => error,
        })?;
        loop {
            self.watch.check()?;
            let count = entry.read(&mut self.buffer);
            let count =
                count.map_err(|it| Error::corrupt(format!("{} is corrupt: {it}", self.what)))?;
            if count == 0 {
                break;
            }
            if let Some(file) = &mut file {
                self.tree.draft.mind_disk(count as u64)?;
                file.write_all(&self.buffer[..count]).map_err(Error::local("unpack", &name))?;
            }
            self.bytes += count as u64;
            self.watch.say(format!("unpacking {}, {} so far", self.what, size(self.bytes)));
        }
        // Python checks its compiled files against this.
        let since = entry.header().mtime().ok().map(|secs| Duration::from_secs(secs.min(1 << 33)));
        match file.zip(since) {
            Some((file, since)) => file.set_modified(SystemTime::UNIX_EPOCH + since),
            None => Ok(()),
        }
        .map_err(Error::local("unpack", &name))
    }

    /// Returns the file that the entry's bytes go to, if they go anywhere.
    fn create(&mut self, name: &Path, entry: &Entry<impl Read>) -> Result<Option<File>, Error> {
        let kind = entry.header().entry_type();
        if kind.is_pax_global_extensions() {
            return Ok(None);
        }
        let Some(path) = self.tree.place(name)? else { return Ok(None) };
        let last = path.file_name().unwrap_or_default().as_bytes();
        if last == OPAQUE {
            return self.tree.hide_within(path.parent().unwrap_or(&path)).map(|()| None);
        }
        if let Some(hidden) = last.strip_prefix(WHITEOUT) {
            if matches!(hidden, b"" | b"." | b"..") {
                return Err(tree::refusal("is a whiteout of no file"));
            }
            return self.tree.hide(&path.with_file_name(OsStr::from_bytes(hidden))).map(|()| None);
        }
        // Setuid and setgid bits are dropped, and the owner can always read.
        let mode = entry.header().mode().map_err(|_| tree::refusal("has no mode"))?;
        let target = entry.link_name_bytes().unwrap_or_default();
        let target = Path::new(OsStr::from_bytes(&target));
        match kind {
            EntryType::Directory => self.tree.folder(&path, mode & 0o1777 | 0o700)?,
            EntryType::Symlink => self.tree.symlink(&path, target)?,
            EntryType::Link => self.tree.hard_link(&path, target)?,
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let file = self.tree.file(&path)?;
                let permissions = Permissions::from_mode(mode & 0o777 | 0o400);
                file.set_permissions(permissions).map_err(Error::local("unpack", name))?;
                return Ok(Some(file));
            }
            // Devices and pipes are not made.
            _ => self.tree.clear(&path)?,
        }
        Ok(None)
    }
}
