//! A tar file from `docker save`, or of an OCI layout, read where it lies.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use crate::digest::Digest;
use crate::manifest::{MAX_DOCUMENT_BYTES, Manifest, parse};
use crate::unpack::Rationed;
use crate::{Error, Kind};

const MAX_MEMBERS: usize = 10_000;
const MAX_NAME_BYTES: usize = 4096;

pub(crate) struct Archive {
    file: File,
    /// Where each file's bytes start, and how many there are.
    members: BTreeMap<PathBuf, (u64, u64)>,
}

/// The image in an archive.
pub(crate) struct Contents {
    pub config_digest: Digest,
    pub config: Vec<u8>,
    pub layers: Vec<PathBuf>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: PathBuf,
    layers: Option<Vec<PathBuf>>,
}

fn unreadable(cause: io::Error) -> Error {
    // What a tar reader says of another kind of file quotes that file.
    Error::corrupt(format!("it is not a whole tar archive ({:.60})", cause.to_string()))
}

fn normal(path: &Path) -> PathBuf {
    let mut normal = PathBuf::new();
    for part in path.components() {
        match part {
            Component::Normal(name) => normal.push(name),
            Component::ParentDir => drop(normal.pop()),
            _ => {}
        }
    }
    normal
}

fn blob_path(digest: &Digest) -> PathBuf {
    Path::new("blobs").join(digest.as_str().replace(':', "/"))
}

impl Archive {
    pub fn open(mut file: File) -> Result<Self, Error> {
        file.rewind().map_err(unreadable)?;
        let (mut members, mut links) = (BTreeMap::new(), Vec::new());
        let (reader, ration) = Rationed::new(&file);
        let mut tar = tar::Archive::new(reader);
        for (count, entry) in tar.entries_with_seek().map_err(unreadable)?.enumerate() {
            let entry = entry.map_err(unreadable)?;
            ration.allow(0);
            let link_bytes = entry.link_name_bytes().map_or(0, |name| name.len());
            if count >= MAX_MEMBERS || entry.path_bytes().len().max(link_bytes) > MAX_NAME_BYTES {
                return Err(Error::corrupt("it holds too much to be an image's archive"));
            }
            let path = normal(&entry.path().map_err(unreadable)?);
            // Docker before 25 saves a repeated layer as a link.
            match entry.link_name().map_err(unreadable)? {
                Some(target) if entry.header().entry_type().is_symlink() => {
                    links.push((normal(&path.with_file_name(&*target)), path));
                }
                Some(target) => links.push((normal(&target), path)),
                None => drop(members.insert(path, (entry.raw_file_position(), entry.size()))),
            }
        }
        for (target, path) in links {
            members.extend(members.get(&target).map(|&place| (path, place)));
        }
        Ok(Self { file, members })
    }

    /// Either kind is read whatever it was called, since one file is often both.
    pub fn contents(&self) -> Result<Contents, Error> {
        if self.members.contains_key(Path::new("manifest.json")) {
            return self.saved_by_docker();
        }
        if !self.members.contains_key(Path::new("index.json")) {
            let message = "it has no manifest.json or index.json; make it with `docker save`";
            return Err(Error::new(Kind::Corrupt, message));
        }
        let index = self.read("index.json".as_ref())?;
        let Manifest { config, layers } = Manifest::find(index, |it| self.read(&blob_path(it)))?;
        Ok(Contents {
            config: self.read(&blob_path(&config.digest))?,
            config_digest: config.digest,
            layers: layers.iter().map(|layer| blob_path(&layer.digest)).collect(),
        })
    }

    fn saved_by_docker(&self) -> Result<Contents, Error> {
        let saved: Vec<Saved> = parse("its manifest.json", &self.read("manifest.json".as_ref())?)?;
        let [Saved { config, layers }] = <[Saved; 1]>::try_from(saved).map_err(|saved| {
            let message = format!("it holds {} images; save just one", saved.len());
            Error::new(Kind::NotFound, message)
        })?;
        // Most tools name the file for its digest, which then shows damage. Some do not.
        let name = config.file_stem().unwrap_or_default().to_string_lossy();
        let named = Digest::try_from(format!("sha256:{}", name.trim_start_matches("sha256:")));
        let config = self.read(&config)?;
        let config_digest = named.unwrap_or_else(|_| Digest::of(&config));
        Ok(Contents { config_digest, config, layers: layers.unwrap_or_default() })
    }

    pub fn member(&self, path: &Path) -> Result<io::Take<&File>, Error> {
        let missing = || Error::corrupt(format!("it lacks {}", path.display()));
        let &(start, size) = self.members.get(&normal(path)).ok_or_else(missing)?;
        (&self.file).seek(SeekFrom::Start(start)).map_err(unreadable)?;
        Ok((&self.file).take(size))
    }

    fn read(&self, path: &Path) -> Result<Vec<u8>, Error> {
        let mut bytes = Vec::new();
        self.member(path)?.take(MAX_DOCUMENT_BYTES).read_to_end(&mut bytes).map_err(unreadable)?;
        Ok(bytes)
    }
}
