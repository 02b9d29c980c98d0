//! The image that each user's tag last named, for when its registry cannot be asked.

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};
use tracing::warn;

use super::{Cache, Image, Owner, State};
use crate::digest::Digest;

const FILE: &str = "tags.json";
const MAX_TAGS: usize = 4096;

/// By a hash of the owner and the tag.
pub(super) type Tags = BTreeMap<String, Tagged>;

#[derive(PartialEq, Serialize, Deserialize)]
pub(super) struct Tagged {
    digest: Digest,
    /// Its key among the ready images.
    image: String,
}

/// Without the file, tags only need their registries again.
pub(super) fn read(dir: &Path) -> Tags {
    let path = dir.join(FILE);
    let tags = fs::read(&path).and_then(|bytes| Ok(serde_json::from_slice(&bytes)?));
    tags.unwrap_or_else(|error: io::Error| {
        if error.kind() != io::ErrorKind::NotFound {
            warn!(%error, "{} is passed over", path.display());
        }
        Tags::new()
    })
}

impl Cache {
    /// Only if that image is still cached.
    pub(crate) fn last_of_tag(&self, owner: &Owner, tag: &str) -> Option<Digest> {
        let state = self.state();
        let tagged = state.tags.get(&owner.key_of(tag))?;
        state.ready.contains_key(&tagged.image).then(|| tagged.digest.clone())
    }

    pub(crate) fn note_tag(&self, owner: &Owner, tag: &str, digest: &Digest, image: &Image) {
        let key = owner.key_of(tag);
        let tagged = Tagged { digest: digest.clone(), image: image.0.key.clone() };
        let State { tags, ready, .. } = &mut *self.state();
        if tags.get(&key) == Some(&tagged) {
            return;
        }
        tags.retain(|_, tagged| ready.contains_key(&tagged.image));
        if tags.len() >= MAX_TAGS {
            tags.pop_first();
        }
        tags.insert(key, tagged);
        let (draft, path) = (self.dir.join("tags.new"), self.dir.join(FILE));
        let store = || {
            fs::write(&draft, serde_json::to_vec(tags)?)?;
            fs::rename(&draft, &path)
        };
        if let Err(error) = store() {
            warn!(%error, "cannot write {}, so a restart forgets what {tag} names", path.display());
        }
    }
}
