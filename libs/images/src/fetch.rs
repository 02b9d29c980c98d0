//! From a name to an unpacked image, by way of the cache.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::Duration;

use oci_client::Reference;

use crate::archive::{Archive, Contents};
use crate::cache::Draft;
use crate::compression::{BUFFER_BYTES, decompress, is_compressed};
use crate::digest::Digest;
use crate::manifest::{Config, Descriptor, MAX_DOCUMENT_BYTES, Manifest};
use crate::registry::{Repository, parse_reference};
use crate::unpack::apply_layer;
use crate::watch::size;
use crate::{Cache, Defaults, Error, Image, Kind, Login, Owner, Registries, Watch};

const DOWNLOAD_TRIES: u32 = 3;
const RETRY_DELAY: Duration = Duration::from_millis(500);

pub enum Source<'a> {
    Registry {
        reference: &'a str,
        login: Option<&'a Login>,
        registries: &'a Registries,
    },
    /// Opened with the user's rights.
    Archive(File),
}

#[derive(Debug, Clone)]
pub struct Fetched {
    pub image: Image,
    /// The digest that was taken for its tag, if it was named by a tag alone.
    pub resolved: Option<String>,
    /// Why the registry could not tell whether the tag still names this image.
    pub unconfirmed: Option<Error>,
}

/// Finds the image among the owner's own in the cache, or puts it there.
pub fn fetch(
    cache: &Cache,
    owner: &Owner,
    source: Source,
    watch: &Watch,
) -> Result<Fetched, Error> {
    let exact = |image| Fetched { image, resolved: None, unconfirmed: None };
    match source {
        Source::Archive(file) => from_archive(cache, owner, file, watch).map(exact),
        Source::Registry { reference, login, registries } => {
            watch.say("asking its registry");
            let reference = parse_reference(reference)?;
            let open = || Repository::new(registries, &reference, &owner.user, login, watch);
            let Some(digest) = reference.digest() else {
                return by_tag(cache, owner, &reference, &mut open()?, watch);
            };
            let invalid = |cause| Error::new(Kind::NotFound, cause);
            let digest = Digest::try_from(digest.to_owned()).map_err(invalid)?;
            let build = |draft: &mut Draft| pull(&mut open()?, &digest, draft, watch);
            cache.get_or_build(owner, digest.as_str(), watch, build).map(exact)
        }
    }
}

fn by_tag(
    cache: &Cache,
    owner: &Owner,
    reference: &Reference,
    repository: &mut Repository,
    watch: &Watch,
) -> Result<Fetched, Error> {
    let tag = reference.whole();
    let last = cache.last_of_tag(owner, &tag);
    let (digest, unconfirmed) = match (repository.resolve(last.is_some()), last) {
        (Ok(digest), _) => (digest, None),
        (Err(error), Some(last)) if matches!(error.kind, Kind::Busy | Kind::Unreachable) => {
            (last, Some(error))
        }
        (Err(error), _) => return Err(error),
    };
    let build = |draft: &mut Draft| pull(repository, &digest, draft, watch);
    let image = cache.get_or_build(owner, digest.as_str(), watch, build)?;
    if unconfirmed.is_none() {
        cache.note_tag(owner, &tag, &digest, &image);
    }
    Ok(Fetched { image, resolved: Some(digest.to_string()), unconfirmed })
}

fn pull(
    repository: &mut Repository,
    digest: &Digest,
    draft: &mut Draft,
    watch: &Watch,
) -> Result<Defaults, Error> {
    let top = repository.manifest(digest)?;
    digest.verify_bytes("its manifest", &top)?;
    let Manifest { config, layers } = Manifest::find(top, |digest| repository.manifest(digest))?;
    if config.size > MAX_DOCUMENT_BYTES {
        return Err(Error::corrupt(format!("its configuration has {}", size(config.size))));
    }
    let mut bytes = Vec::new();
    repository.blob("its configuration", &config, &mut bytes, |_| Ok(()))?;
    let config = Config::read(&bytes, &config.digest, layers.len())?;

    let total = layers.iter().fold(0, |sum: u64, layer| sum.saturating_add(layer.size));
    let mut done = 0;
    for (index, (layer, diff_id)) in layers.iter().zip(&config.rootfs.diff_ids).enumerate() {
        let what = format!("layer {} of {}", index + 1, layers.len());
        draft.charge(layer.size)?;
        let progress = |bytes| {
            watch.say(format!("{} of {} downloaded, at {what}", size(done + bytes), size(total)));
        };
        let file = download(repository, &what, layer, draft, watch, progress)?;
        apply_layer(&what, file, diff_id, draft, watch)?;
        draft.refund(layer.size);
        done += layer.size;
    }
    Ok(config.config.unwrap_or_default())
}

fn download(
    repository: &mut Repository,
    what: &str,
    layer: &Descriptor,
    draft: &Draft,
    watch: &Watch,
    progress: impl Fn(u64),
) -> Result<File, Error> {
    let mut tries = 1;
    loop {
        let mut file = draft.scratch_file()?;
        progress(0);
        let mut written = 0;
        let on_write = |bytes| {
            progress(bytes);
            draft.mind_disk(bytes - std::mem::replace(&mut written, bytes))
        };
        match repository.blob(what, layer, &mut file, on_write) {
            Err(error) if error.kind == Kind::Unreachable && tries < DOWNLOAD_TRIES => {
                tracing::warn!("{error}");
                watch.sleep(RETRY_DELAY * tries)?;
                tries += 1;
            }
            Err(error) => return Err(error),
            Ok(()) => {
                file.rewind().map_err(Error::local("read", Path::new(what)))?;
                return Ok(file);
            }
        }
    }
}

fn from_archive(cache: &Cache, owner: &Owner, file: File, watch: &Watch) -> Result<Image, Error> {
    watch.say("reading its archive");
    let unreadable = |cause| Error::corrupt(format!("it cannot be read: {cause}"));
    let mut start = [0; 4];
    file.read_exact_at(&mut start, 0).map_err(unreadable)?;
    if !is_compressed(&start) {
        let archive = Archive::open(file)?;
        let contents = archive.contents()?;
        contents.config_digest.verify_bytes("its configuration", &contents.config)?;
        let build = |draft: &mut Draft| load(&archive, &contents, draft, watch);
        return cache.get_or_build(owner, contents.config_digest.as_str(), watch, build);
    }
    // Its digest is not known until all of it is decompressed, so the file stands for it.
    let it = file.metadata().map_err(unreadable)?;
    let identity = format!("{:?}", (it.dev(), it.ino(), it.len(), it.ctime(), it.ctime_nsec()));
    cache.get_or_build(owner, &identity, watch, |draft| {
        let (mut packed, mut plain) =
            (decompress(file).map_err(unreadable)?, draft.scratch_file()?);
        let (mut buffer, mut bytes) = (vec![0; BUFFER_BYTES], 0);
        while let count @ 1.. = packed.read(&mut buffer).map_err(unreadable)? {
            watch.check()?;
            draft.charge(count as u64)?;
            bytes += count as u64;
            plain.write_all(&buffer[..count]).map_err(Error::local("store", "it".as_ref()))?;
            watch.say(format!("decompressing its archive, {} so far", size(bytes)));
        }
        let archive = Archive::open(plain)?;
        let defaults = load(&archive, &archive.contents()?, draft, watch)?;
        draft.refund(bytes);
        Ok(defaults)
    })
}

fn load(
    archive: &Archive,
    Contents { config_digest, config, layers }: &Contents,
    draft: &mut Draft,
    watch: &Watch,
) -> Result<Defaults, Error> {
    let config = Config::read(config, config_digest, layers.len())?;
    for (index, (layer, diff_id)) in layers.iter().zip(&config.rootfs.diff_ids).enumerate() {
        let what = format!("layer {} of {}", index + 1, layers.len());
        apply_layer(&what, archive.member(layer)?, diff_id, draft, watch)?;
    }
    Ok(config.config.unwrap_or_default())
}
