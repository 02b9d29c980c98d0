//! What a task in a container image has beside the image's name.
//!
//! The fields that hold these are left out of JSON when they are not set. Bincode cannot leave a field
//! out, so their messages travel as JSON only.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::quote;

const MAX_IMAGE_BYTES: usize = 4096;
const MAX_VOLUMES: usize = 64;
const ARCHIVE_PREFIXES: [&str; 2] = ["docker-archive:", "oci-archive:"];

message! {
    /// A folder or a file of the agent's machine, mounted in a container with the user's own rights.
    pub struct Volume {
        /// An absolute path on the agent.
        source: String,
        ;
        /// An absolute path in the container; `source` if left out.
        target: Option<String>,
        read_only: bool,
    }
}

message! {
    /// A login to the registry of a task's image. No answer, listing or task is shown it.
    pub struct RegistryAuth { username: String, password: Secret, ; }
}

/// Text that `Debug` does not show.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Secret(pub String);

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("<secret>")
    }
}

/// Splits `docker-archive:FILE` or `oci-archive:FILE` after the colon. `None` is a registry's image.
pub fn split_archive(image: &str) -> Option<(&'static str, &str)> {
    ARCHIVE_PREFIXES.iter().find_map(|&prefix| Some((prefix, image.strip_prefix(prefix)?)))
}

/// What is wrong with the form of an image's name. Whether it exists, only an agent finds out.
pub fn image_problem(image: &str) -> Option<String> {
    let in_reference = |it: char| it.is_ascii_alphanumeric() || "._-/:@+[]".contains(it);
    let forms = "write a reference such as ubuntu:24.04, docker-archive:FILE or oci-archive:FILE";
    let why = match split_archive(image) {
        _ if image.len() > MAX_IMAGE_BYTES => "it is too long",
        Some((_, path)) if !is_absolute(path) => "an archive needs an absolute path",
        Some(_) => return None,
        None if image.is_empty() || image.contains("://") || !image.chars().all(in_reference) => {
            forms
        }
        None => return None,
    };
    Some(format!("{} is not an image: {why}", quote(image)))
}

/// What is wrong with these fields of a task or a job.
pub fn container_problem(
    image: Option<&str>,
    entrypoint: Option<&[String]>,
    volumes: &[Volume],
    registry_auth: Option<&RegistryAuth>,
) -> Option<String> {
    let Some(image) = image else {
        let is_for_image = entrypoint.is_some() || !volumes.is_empty() || registry_auth.is_some();
        return is_for_image.then(|| {
            "an entrypoint, volumes and a registry login are for an image: name one, or leave them out"
                .into()
        });
    };
    let mut paths = volumes.iter().flat_map(|it| it.target.iter().chain([&it.source]));
    if volumes.len() > MAX_VOLUMES {
        Some(format!("it has {} volumes and may have {MAX_VOLUMES}", volumes.len()))
    } else if let Some(path) = paths.find(|path| !is_absolute(path)) {
        Some(format!("{} in a volume is not an absolute path", quote(path)))
    } else if entrypoint.into_iter().flatten().any(|word| word.contains('\0')) {
        Some("the entrypoint holds a NUL, which no program can be given".into())
    } else {
        image_problem(image)
    }
}

fn is_absolute(path: &str) -> bool {
    path.starts_with('/') && !path.contains('\0') && path.len() <= MAX_IMAGE_BYTES
}
