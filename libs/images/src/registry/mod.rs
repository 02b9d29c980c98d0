//! One image's repository, over the distribution protocol.
//!
//! It is spoken here because the client libraries read manifests, tokens and errors whole, whatever
//! their size, and do not pass on `Retry-After`.

mod pauses;
mod session;
#[cfg(test)]
mod tests;

use std::io::Write;
use std::net::IpAddr;
use std::path::Path;
use std::time::{Duration, Instant};

use oci_client::Reference;
use reqwest::{Method, Response};

use self::pauses::Pauses;
use self::session::Session;
use crate::digest::Digest;
use crate::manifest::{Descriptor, MAX_DOCUMENT_BYTES};
use crate::{Error, Kind, Watch};

/// How long a registry must have been busy before a tag's cached image stands in for its answer.
const BRIEF_OUTAGE: Duration = Duration::from_secs(3);
/// A registry that asks for a pause of more than so many times the patience is not waited for.
const LONGEST_PAUSE: u32 = 5;

#[derive(Clone, PartialEq, Eq)]
pub struct Login {
    pub username: String,
    pub password: String,
}

#[derive(Debug, Clone)]
pub struct RegistryPolicy {
    /// Hosts, with their ports, that may be spoken to without TLS. Loopback always may.
    pub insecure: Vec<String>,
    /// A registry that sends nothing for so long has stalled.
    pub patience: Duration,
}

impl RegistryPolicy {
    fn allows_plain_http(&self, registry: &str) -> bool {
        let host = match registry.strip_prefix('[') {
            Some(rest) => rest.split(']').next(),
            None => registry.split(':').next(),
        };
        let is_loopback = |host: &str| {
            host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
        };
        host.is_some_and(is_loopback) || self.insecure.iter().any(|listed| listed == registry)
    }
}

pub(crate) fn parse_reference(text: &str) -> Result<Reference, Error> {
    text.parse().map_err(|cause| {
        let form = "write [REGISTRY/]name[:tag][@sha256:DIGEST], with the name in lower case";
        Error::new(Kind::NotFound, format!("its name is not valid ({cause}); {form}"))
    })
}

/// What all the pulls of one agent share.
pub struct Registries {
    policy: RegistryPolicy,
    pauses: Pauses,
}

impl Registries {
    pub fn new(policy: RegistryPolicy) -> Self {
        Self { policy, pauses: Pauses::default() }
    }
}

pub(crate) struct Repository<'a> {
    session: Session<'a>,
    registries: &'a Registries,
    reference: &'a Reference,
    /// The user and the registry. Registries ration each login, so one user's pause holds up no other.
    pause_key: (String, String),
    watch: &'a Watch,
}

impl<'a> Repository<'a> {
    /// Sends nothing yet.
    pub fn new(
        registries: &'a Registries,
        reference: &'a Reference,
        user: &str,
        login: Option<&'a Login>,
        watch: &'a Watch,
    ) -> Result<Self, Error> {
        let session = Session::new(reference, login, &registries.policy, watch)?;
        let pause_key = (user.to_owned(), reference.registry().to_owned());
        Ok(Self { session, registries, reference, pause_key, watch })
    }

    /// What the tag names just now. A caller who can do without that is not kept waiting for long.
    pub fn resolve(&mut self, can_do_without: bool) -> Result<Digest, Error> {
        let path = format!("manifests/{}", self.reference.tag().unwrap_or("latest"));
        // Registries do not count this as a pull, but not all of them answer it.
        let head = self.request(Method::HEAD, &path, can_do_without)?;
        let named =
            head.headers().get("Docker-Content-Digest").filter(|_| head.status().is_success());
        if let Some(digest) = named {
            let digest = String::from_utf8_lossy(digest.as_bytes()).into_owned();
            return digest.try_into().map_err(Error::corrupt);
        }
        self.document(&path, can_do_without).map(|manifest| Digest::of(&manifest))
    }

    pub fn manifest(&mut self, digest: &Digest) -> Result<Vec<u8>, Error> {
        self.document(&format!("manifests/{digest}"), false)
    }

    fn document(&mut self, path: &str, can_do_without: bool) -> Result<Vec<u8>, Error> {
        let response = self.request(Method::GET, path, can_do_without)?;
        let response = self.session.require_success(response)?;
        self.session.read_whole("its manifest", response, MAX_DOCUMENT_BYTES)
    }

    /// Writes no more than the blob's size, and verifies it.
    pub fn blob(
        &mut self,
        what: &str,
        blob: &Descriptor,
        out: &mut impl Write,
        mut progress: impl FnMut(u64) -> Result<(), Error>,
    ) -> Result<(), Error> {
        // By its digest alone, so that no URL in a manifest is followed.
        let response = self.request(Method::GET, &format!("blobs/{}", blob.digest), false)?;
        let mut response = self.session.require_success(response)?;
        let (mut hashed, mut bytes) = (blob.digest.hasher(), 0);
        while let Some(chunk) = self.session.next_chunk(what, &mut response)? {
            let chunk = chunk.as_ref();
            bytes += chunk.len() as u64;
            if bytes > blob.size {
                let size = blob.size;
                return Err(Error::corrupt(format!(
                    "{what} is corrupt: it is over its {size} bytes"
                )));
            }
            hashed.update(chunk);
            out.write_all(chunk).map_err(Error::local("store", Path::new(what)))?;
            progress(bytes)?;
        }
        blob.digest.verify(what, hashed)
    }

    /// Asks until the registry is no longer busy, or it is time to give up.
    fn request(
        &mut self,
        method: Method,
        path: &str,
        can_do_without: bool,
    ) -> Result<Response, Error> {
        let (Registries { policy, pauses }, began) = (self.registries, Instant::now());
        loop {
            if let Some(pause) = pauses.current(&self.pause_key, Instant::now()) {
                let left = pause.until.saturating_duration_since(Instant::now());
                let is_too_long = can_do_without && pause.until > pause.since + BRIEF_OUTAGE
                    || began.elapsed() >= policy.patience
                    || left > policy.patience.saturating_mul(LONGEST_PAUSE);
                let (cause, seconds) = (&pause.cause, left.as_secs() + 1);
                if is_too_long {
                    return Err(Error::new(
                        Kind::Busy,
                        format!("{cause}; try again in {seconds}s"),
                    ));
                }
                self.watch.say(format!("{cause}, so it is asked again in {seconds}s"));
                self.watch.sleep(left)?;
            }
            match self.session.send(method.clone(), path) {
                Err(error) if error.kind == Kind::Busy => {
                    let asked = self.session.retry_after;
                    pauses.extend(&self.pause_key, Instant::now(), asked, error.message);
                }
                outcome => {
                    pauses.end(&self.pause_key, Instant::now());
                    return outcome;
                }
            }
        }
    }
}
