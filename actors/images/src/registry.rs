//! One image's repository, over the distribution protocol.

use std::error::Error as _;
use std::io::Write;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use futures_util::StreamExt;
use oci_client::client::{ClientConfig, ClientProtocol};
use oci_client::errors::{OciDistributionError as Failure, OciErrorCode as Code};
use oci_client::secrets::RegistryAuth;
use oci_client::{Client, Reference, RegistryOperation};
use tokio::runtime::Runtime;
use tokio::time::{Instant, timeout};

use crate::digest::Digest;
use crate::manifest::Descriptor;
use crate::{Error, Kind, Watch};

const CANCEL_CHECK: Duration = Duration::from_millis(100);
const MANIFEST_TYPES: [&str; 4] = [
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
];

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

pub(crate) struct Repository<'a> {
    client: Client,
    /// Taken only on drop.
    runtime: Option<Runtime>,
    reference: &'a Reference,
    auth: RegistryAuth,
    patience: Duration,
    watch: &'a Watch,
}

impl<'a> Repository<'a> {
    /// Logs in, over TLS if the registry has it.
    pub fn open(
        reference: &'a Reference,
        login: Option<&Login>,
        policy: &RegistryPolicy,
        watch: &'a Watch,
    ) -> Result<Self, Error> {
        // An error only says that it is installed already.
        #[allow(deprecated, reason = "ring is the workspace's one provider, also for NATS")]
        drop(rustls::crypto::ring::default_provider().install_default());
        let local = |cause| Error::new(Kind::Local, format!("no HTTP client starts: {cause}"));
        let client = |protocol| {
            let config = ClientConfig { protocol, ..ClientConfig::default() };
            Client::try_from(config).map_err(|cause| local(with_causes(&cause)))
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let mut repository = Self {
            client: client(ClientProtocol::Https)?,
            runtime: Some(runtime.map_err(|cause| local(cause.to_string()))?),
            reference,
            auth: login.map_or(RegistryAuth::Anonymous, |login| {
                RegistryAuth::Basic(login.username.clone(), login.password.clone())
            }),
            patience: policy.patience,
            watch,
        };
        let mut outcome = repository.log_in()?;
        if matches!(outcome, Err(Failure::RequestError(_)))
            && policy.allows_plain_http(reference.resolve_registry())
        {
            repository.client = client(ClientProtocol::Http)?;
            outcome = repository.log_in()?;
        }
        outcome.map_err(|failure| repository.explain(&failure))?;
        Ok(repository)
    }

    fn log_in(&self) -> Result<Result<Option<String>, Failure>, Error> {
        self.wait(self.client.auth(self.reference, &self.auth, RegistryOperation::Pull))
    }

    /// What the reference names just now. Registries do not count this as a pull.
    pub fn resolve(&self) -> Result<Digest, Error> {
        let digest = self.ask(self.client.fetch_manifest_digest(self.reference, &self.auth))?;
        digest.try_into().map_err(Error::corrupt)
    }

    pub fn manifest(&self, digest: &Digest) -> Result<Vec<u8>, Error> {
        let reference = self.reference.clone_with_digest(digest.to_string());
        let request = self.client.pull_manifest_raw(&reference, &self.auth, &MANIFEST_TYPES);
        Ok(self.ask(request)?.0.into())
    }

    /// Writes no more than the blob's size, and verifies it.
    pub fn blob(
        &self,
        what: &str,
        blob: &Descriptor,
        out: &mut impl Write,
        mut progress: impl FnMut(u64) -> Result<(), Error>,
    ) -> Result<(), Error> {
        // By its digest alone, so that no URL in a manifest is followed.
        let request = self.client.pull_blob_stream(self.reference, blob.digest.as_str());
        let mut stream = self.ask(request)?.stream;
        let (mut hashed, mut bytes) = (blob.digest.hasher(), 0);
        while let Some(chunk) = self.wait(stream.next())? {
            let chunk = match chunk {
                Ok(chunk) => chunk,
                // The client's own check of the digest, which ours below words better.
                Err(cause)
                    if cause
                        .get_ref()
                        .is_some_and(|it| it.is::<oci_client::errors::DigestError>()) =>
                {
                    break;
                }
                Err(cause) => {
                    let message = format!("the download of {what} broke off: {cause}; try again");
                    return Err(Error::new(Kind::Unreachable, message));
                }
            };
            bytes += chunk.len() as u64;
            if bytes > blob.size {
                let size = blob.size;
                return Err(Error::corrupt(format!(
                    "{what} is corrupt: it is over its {size} bytes"
                )));
            }
            hashed.update(&chunk);
            out.write_all(&chunk).map_err(Error::local("store", Path::new(what)))?;
            progress(bytes)?;
        }
        blob.digest.verify(what, hashed)
    }

    fn ask<T>(&self, request: impl Future<Output = Result<T, Failure>>) -> Result<T, Error> {
        self.wait(request)?.map_err(|failure| self.explain(&failure))
    }

    fn wait<T>(&self, future: impl Future<Output = T>) -> Result<T, Error> {
        let Some(runtime) = &self.runtime else { unreachable!("it is taken only on drop") };
        runtime.block_on(async {
            let (deadline, mut future) = (Instant::now() + self.patience, Box::pin(future));
            while Instant::now() < deadline {
                self.watch.check()?;
                if let Ok(done) = timeout(CANCEL_CHECK, &mut future).await {
                    return Ok(done);
                }
            }
            let (registry, patience) = (self.reference.registry(), self.patience);
            let message =
                format!("registry {registry} has sent nothing for {patience:?}; try again");
            Err(Error::new(Kind::Unreachable, message))
        })
    }

    fn explain(&self, failure: &Failure) -> Error {
        let registry = self.reference.registry();
        let code = match failure {
            Failure::RegistryError { envelope, .. } => envelope.errors.first().map(|it| &it.code),
            _ => None,
        };
        match (failure, code) {
            (Failure::AuthenticationFailure(_) | Failure::UnauthorizedError { .. }, _)
            | (Failure::ServerError { code: 403, .. }, _)
            | (_, Some(Code::Denied | Code::Unauthorized)) => {
                let refusal = match &self.auth {
                    RegistryAuth::Basic(user, _) => format!("refused the login of {user}"),
                    _ => "wants a login, and none was given".into(),
                };
                let remedy = "check the image's name, run `docker login`, and submit it again";
                // The client reports any failure of a token service so, an outage too.
                let said = match failure {
                    Failure::AuthenticationFailure(said) => {
                        format!(" (its token service said \"{:.200}\")", said.trim())
                    }
                    _ => String::new(),
                };
                let message = format!("registry {registry} {refusal}{said}; {remedy}");
                Error::new(Kind::AccessDenied, message)
            }
            (_, Some(Code::BlobUnknown)) => {
                Error::corrupt(format!("registry {registry} has lost one of its blobs"))
            }
            (
                Failure::ImageManifestNotFoundError(_) | Failure::ServerError { code: 404, .. },
                _,
            )
            | (_, Some(Code::ManifestUnknown | Code::NameUnknown | Code::NotFound))
            | (_, Some(Code::NameInvalid | Code::TagInvalid)) => Error::new(
                Kind::NotFound,
                format!("it was not found in registry {registry}; check its name and tag"),
            ),
            (Failure::DigestError(cause), _) => {
                Error::corrupt(format!("its manifest is corrupt: {cause}"))
            }
            (Failure::RequestError(_), _) => Error::new(
                Kind::Unreachable,
                format!(
                    "registry {registry} cannot be reached: {}; check its name, and that it has TLS \
                     or the agent has --insecure-registry",
                    with_causes(failure)
                ),
            ),
            _ => Error::new(Kind::Unreachable, format!("registry {registry} failed: {failure}")),
        }
    }
}

impl Drop for Repository<'_> {
    /// Without waiting for a look-up of a name that hangs.
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

fn with_causes(failure: &Failure) -> String {
    let causes = std::iter::successors(failure.source(), |&cause| cause.source());
    causes.fold(failure.to_string(), |text, cause| format!("{text}: {cause}"))
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};
    use std::net::TcpListener;

    use super::*;

    /// As the public registries do it: a token for the login `ann:pw`, and nothing without a token.
    fn registry_with_tokens() -> String {
        let socket = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = socket.local_addr().unwrap().to_string();
        let challenge =
            format!("401 No\r\nWWW-Authenticate: Bearer realm=\"http://{address}/token\"");
        std::thread::spawn(move || {
            for mut peer in socket.incoming().map(Result::unwrap) {
                let mut reader = BufReader::new(&peer);
                // TLS is tried first.
                if !reader.fill_buf().unwrap().starts_with(b"GET") {
                    continue;
                }
                let lines = reader.lines().map(Result::unwrap);
                let head: String = lines.take_while(|line| !line.is_empty()).collect();
                let (status, body) = match head.starts_with("GET /token") {
                    true if head.contains("Basic YW5uOnB3") => ("200 OK", r#"{"token":"t"}"#),
                    true => ("503 Busy", "try later"),
                    false if head.contains("Bearer t") => ("200 OK", "{}"),
                    false => (challenge.as_str(), ""),
                };
                let headers = format!("Connection: close\r\nContent-Length: {}", body.len());
                write!(peer, "HTTP/1.1 {status}\r\n{headers}\r\n\r\n{body}").unwrap();
            }
        });
        address
    }

    #[test]
    fn a_login_buys_a_token_and_a_failing_token_service_is_quoted() {
        let reference = parse_reference(&format!("{}/app", registry_with_tokens())).unwrap();
        let policy = RegistryPolicy { insecure: Vec::new(), patience: Duration::from_secs(60) };
        let watch = Watch::default();
        let open = |login| Repository::open(&reference, login, &policy, &watch);
        let login = Login { username: "ann".into(), password: "pw".into() };
        assert_eq!(open(Some(&login)).unwrap().manifest(&Digest::of(b"{}")).unwrap(), b"{}");
        let error = open(None).err().unwrap();
        assert!(error.message.contains("try later"), "{error}");
    }

    #[test]
    fn plain_http_is_for_loopback_and_listed_registries() {
        let insecure = vec!["lab.example:5000".into()];
        let policy = RegistryPolicy { insecure, patience: Duration::ZERO };
        for registry in ["localhost", "127.0.0.9:5000", "[::1]:5000", "lab.example:5000"] {
            assert!(policy.allows_plain_http(registry), "{registry}");
        }
        for registry in ["lab.example", "localhost.example", "127.0.0.1.example:5000"] {
            assert!(!policy.allows_plain_http(registry), "{registry}");
        }
    }
}
