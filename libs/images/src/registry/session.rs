//! Single requests to a registry: TLS, the login, and a bound on the size and time of each answer.

use std::error::Error as _;
use std::time::{Duration, SystemTime};

use oci_client::Reference;
use reqwest::header::{ACCEPT, AUTHORIZATION, LOCATION, RETRY_AFTER, WWW_AUTHENTICATE};
use reqwest::redirect::Policy;
use reqwest::{Client, Method, RequestBuilder, Response, StatusCode, Url};
use serde::Deserialize;
use tokio::runtime::Runtime;
use tokio::time::{Instant, timeout};

use super::{Login, RegistryPolicy};
use crate::watch::{CANCEL_CHECK, size};
use crate::{Error, Kind, Watch};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, \
    application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, \
    application/vnd.docker.distribution.manifest.v2+json";
const MAX_TOKEN_BYTES: u64 = 1 << 20;
const MAX_ERROR_BYTES: u64 = 16 << 10;
/// So that a refusal whose body never ends is still a quick one.
const ERROR_PATIENCE: Duration = Duration::from_secs(1);
const MAX_REDIRECTS: usize = 10;
const BUSY_STATUSES: [u16; 6] = [408, 429, 500, 502, 503, 504];

enum Credential {
    None,
    Login,
    Token(String),
}

#[derive(Deserialize)]
struct TokenAnswer {
    token: Option<String>,
    access_token: Option<String>,
}

#[derive(Default, Deserialize)]
struct Refusal {
    errors: Vec<RefusalEntry>,
}

#[derive(Deserialize)]
struct RefusalEntry {
    code: String,
}

pub(super) struct Session<'a> {
    client: Client,
    /// Taken only on drop.
    runtime: Option<Runtime>,
    reference: &'a Reference,
    login: Option<&'a Login>,
    policy: &'a RegistryPolicy,
    watch: &'a Watch,
    /// The URL of the registry's API, once it has been logged in to.
    base: Option<String>,
    credential: Credential,
    /// What came with the last error of the kind [`Kind::Busy`].
    pub retry_after: Option<Duration>,
}

impl<'a> Session<'a> {
    pub fn new(
        reference: &'a Reference,
        login: Option<&'a Login>,
        policy: &'a RegistryPolicy,
        watch: &'a Watch,
    ) -> Result<Self, Error> {
        // An error only says that it is installed already.
        #[allow(deprecated, reason = "ring is the workspace's one provider, also for NATS")]
        drop(rustls::crypto::ring::default_provider().install_default());
        let local = |cause| Error::new(Kind::Local, format!("no HTTP client starts: {cause}"));
        let client = Client::builder().user_agent(concat!("tender/", env!("CARGO_PKG_VERSION")));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        Ok(Self {
            client: client
                .redirect(Policy::none())
                .build()
                .map_err(|cause| local(with_causes(cause)))?,
            runtime: Some(runtime.map_err(|cause| local(cause.to_string()))?),
            reference,
            login,
            policy,
            watch,
            base: None,
            credential: Credential::None,
            retry_after: None,
        })
    }

    /// `path` is within the repository. Any status comes back as a response, except those of a busy registry.
    pub fn send(&mut self, method: Method, path: &str) -> Result<Response, Error> {
        let base = match self.base.clone() {
            Some(base) => base,
            None => self.log_in()?,
        };
        let url = format!("{base}{}/{path}", self.reference.repository());
        let response = self.execute(self.authorised(method.clone(), &url))?;
        if response.status() != StatusCode::UNAUTHORIZED || !is_from(&response, &base) {
            return Ok(response);
        }
        // A token runs out during a long pull, and some registries guard only some repositories.
        self.credential = self.meet_challenge(&response)?;
        self.execute(self.authorised(method, &url))
    }

    /// Over TLS if the registry has it.
    fn log_in(&mut self) -> Result<String, Error> {
        let host = self.reference.resolve_registry();
        let mut base = format!("https://{host}/v2/");
        let mut outcome = self.wait(follow(self.client.get(&base)))?;
        if outcome.is_err() && self.policy.allows_plain_http(host) {
            base = format!("http://{host}/v2/");
            outcome = self.wait(follow(self.client.get(&base)))?;
        }
        let response = self.unless_busy(outcome)?;
        if is_from(&response, &base) {
            self.credential = self.meet_challenge(&response)?;
        }
        Ok(self.base.insert(base).clone())
    }

    fn meet_challenge(&mut self, response: &Response) -> Result<Credential, Error> {
        let headers = response.headers().get_all(WWW_AUTHENTICATE);
        if headers.iter().next().is_none() {
            return Ok(Credential::None);
        }
        let parsed =
            headers.iter().filter_map(|it| http_auth::parse_challenges(it.to_str().ok()?).ok());
        let bearer = parsed.flatten().find(|it| it.scheme.eq_ignore_ascii_case("Bearer"));
        let parameter = |wanted: &str| {
            let mut all = bearer.iter().flat_map(|challenge| &challenge.params);
            all.find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(|it| it.1.to_unescaped())
        };
        let Some(realm) = parameter("realm") else { return Ok(Credential::Login) };
        let is_safe =
            |url: Url| url.scheme() == "https" || self.policy.allows_plain_http(url.authority());
        if self.login.is_some() && !Url::parse(&realm).is_ok_and(is_safe) {
            let message = format!(
                "registry {} asks for your login at {realm:.200}, which has no TLS; give that \
                 TLS, or name it in the agent's --insecure-registry",
                self.reference.registry()
            );
            return Err(Error::new(Kind::AccessDenied, message));
        }
        let mut query = vec![("scope", format!("repository:{}:pull", self.reference.repository()))];
        query.extend(parameter("service").map(|service| ("service", service)));
        self.fetch_token(self.with_login(self.client.get(realm).query(&query)))
            .map(Credential::Token)
    }

    fn fetch_token(&mut self, request: RequestBuilder) -> Result<String, Error> {
        let response = self.execute(request)?;
        if !response.status().is_success() {
            let said = self.error_text(response)?;
            return Err(self.denial(&format!(" (its token service said \"{said:.200}\")")));
        }
        let registry = self.reference.registry();
        let what = format!("the token of registry {registry}");
        let answer = serde_json::from_slice(&self.read_whole(&what, response, MAX_TOKEN_BYTES)?);
        let token = answer.ok().and_then(|it: TokenAnswer| it.token.or(it.access_token));
        token.ok_or_else(|| Error::new(Kind::Unreachable, format!("{what} is malformed")))
    }

    fn authorised(&self, method: Method, url: &str) -> RequestBuilder {
        let request = self.client.request(method, url).header(ACCEPT, MANIFEST_TYPES);
        match &self.credential {
            Credential::None => request,
            Credential::Login => self.with_login(request),
            Credential::Token(token) => request.bearer_auth(token),
        }
    }

    fn with_login(&self, request: RequestBuilder) -> RequestBuilder {
        match self.login {
            Some(login) => request.basic_auth(&login.username, Some(&login.password)),
            None => request,
        }
    }

    fn execute(&mut self, request: RequestBuilder) -> Result<Response, Error> {
        let outcome = self.wait(follow(request))?;
        self.unless_busy(outcome)
    }

    fn unless_busy(&mut self, outcome: reqwest::Result<Response>) -> Result<Response, Error> {
        let registry = self.reference.registry();
        let response = outcome.map_err(|cause| {
            let remedy = "check its name, and that it has TLS or the agent has --insecure-registry";
            let cause = with_causes(cause);
            let message = format!("registry {registry} cannot be reached: {cause}; {remedy}");
            Error::new(Kind::Unreachable, message)
        })?;
        if !BUSY_STATUSES.contains(&response.status().as_u16()) {
            return Ok(response);
        }
        let asked = response.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok());
        self.retry_after = asked.and_then(|text| retry_after(text, SystemTime::now()));
        let (status, said) = (response.status(), self.error_text(response)?);
        let message = format!("registry {registry} answers {status} {said:.200}");
        Err(Error::new(Kind::Busy, message.trim_end()))
    }

    pub fn require_success(&self, response: Response) -> Result<Response, Error> {
        let (registry, status) = (self.reference.registry(), response.status());
        if status.is_success() {
            return Ok(response);
        }
        let said = self.error_text(response)?;
        let refusal: Refusal = serde_json::from_str(&said).unwrap_or_default();
        let code = refusal.errors.first().map_or("", |entry| &entry.code);
        Err(match (status.as_u16(), code) {
            (401 | 403, _) | (_, "DENIED" | "UNAUTHORIZED") => self.denial(""),
            (_, "BLOB_UNKNOWN") => {
                Error::corrupt(format!("registry {registry} has lost one of its blobs"))
            }
            (404, _)
            | (_, "MANIFEST_UNKNOWN" | "NAME_UNKNOWN" | "NAME_INVALID" | "TAG_INVALID") => {
                let remedy = "check its name and tag";
                Error::new(
                    Kind::NotFound,
                    format!("it was not found in registry {registry}; {remedy}"),
                )
            }
            _ => Error::new(
                Kind::Unreachable,
                format!("registry {registry} answers {status} {said:.200}"),
            ),
        })
    }

    fn denial(&self, detail: &str) -> Error {
        let refusal = match self.login {
            Some(login) => format!("refused the login of {}", login.username),
            None => "wants a login, and none was given".into(),
        };
        let registry = self.reference.registry();
        let remedy = "check the image's name, run `docker login`, and submit it again";
        Error::new(Kind::AccessDenied, format!("registry {registry} {refusal}{detail}; {remedy}"))
    }

    /// As much of it as comes soon. The status says enough without it.
    fn error_text(&self, mut response: Response) -> Result<String, Error> {
        let mut bytes = Vec::new();
        let reading = read_past(&mut response, MAX_ERROR_BYTES, &mut bytes);
        drop(self.wait_at_most(ERROR_PATIENCE, reading)?);
        Ok(String::from_utf8_lossy(&bytes).trim().to_owned())
    }

    /// The patience is for all of it, or a trickle would keep the pull for ever.
    pub fn read_whole(
        &self,
        what: &str,
        mut response: Response,
        most: u64,
    ) -> Result<Vec<u8>, Error> {
        let (mut bytes, patience) = (Vec::new(), self.policy.patience);
        let read = self.wait_at_most(patience, read_past(&mut response, most, &mut bytes))?;
        let late = || format!("{what} has not arrived whole within {patience:?}; try again");
        read.ok_or_else(|| Error::new(Kind::Unreachable, late()))?.map_err(broke_off(what))?;
        if bytes.len() as u64 > most {
            let message = format!("{what} is over {}; check the registry's name", size(most));
            return Err(Error::new(Kind::Corrupt, message));
        }
        Ok(bytes)
    }

    pub fn next_chunk(
        &self,
        what: &str,
        response: &mut Response,
    ) -> Result<Option<impl AsRef<[u8]> + use<>>, Error> {
        self.wait(response.chunk())?.map_err(broke_off(what))
    }

    fn wait<T>(&self, future: impl Future<Output = T>) -> Result<T, Error> {
        let (registry, patience) = (self.reference.registry(), self.policy.patience);
        let stalled =
            || format!("registry {registry} has sent nothing for {patience:?}; try again");
        self.wait_at_most(patience, future)?.ok_or_else(|| Error::new(Kind::Unreachable, stalled()))
    }

    /// `None` if the time runs out, and an error if the pull is cancelled.
    fn wait_at_most<T>(
        &self,
        time: Duration,
        future: impl Future<Output = T>,
    ) -> Result<Option<T>, Error> {
        let Some(runtime) = &self.runtime else { unreachable!("it is taken only on drop") };
        runtime.block_on(async {
            let (deadline, mut future) = (Instant::now() + time, Box::pin(future));
            while Instant::now() < deadline {
                self.watch.check()?;
                if let Ok(done) = timeout(CANCEL_CHECK, &mut future).await {
                    return Ok(Some(done));
                }
            }
            Ok(None)
        })
    }
}

impl Drop for Session<'_> {
    /// Without waiting for a look-up of a name that hangs.
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

/// Follows redirects, with the credential only as far as they stay on its host. reqwest's own policy
/// would send it again on a second redirect within another host.
async fn follow(request: RequestBuilder) -> reqwest::Result<Response> {
    let (client, request) = request.build_split();
    let mut request = request?;
    for _ in 0..MAX_REDIRECTS {
        let Some(mut next) = request.try_clone() else { break };
        let response = client.execute(request).await?;
        let location = response.headers().get(LOCATION).and_then(|it| it.to_str().ok());
        let target = location.and_then(|location| response.url().join(location).ok());
        let Some(target) = target.filter(|_| response.status().is_redirection()) else {
            return Ok(response);
        };
        if target.origin() != next.url().origin() {
            next.headers_mut().remove(AUTHORIZATION);
        }
        *next.url_mut() = target;
        request = next;
    }
    client.execute(request).await
}

/// Only the registry itself may say where the login goes, and not a host that it redirects to.
fn is_from(response: &Response, base: &str) -> bool {
    Url::parse(base).is_ok_and(|base| base.origin() == response.url().origin())
}

/// Stops at the end, or once it has more than `most` bytes.
async fn read_past(response: &mut Response, most: u64, bytes: &mut Vec<u8>) -> reqwest::Result<()> {
    while bytes.len() as u64 <= most
        && let Some(chunk) = response.chunk().await?
    {
        bytes.extend_from_slice(&chunk);
    }
    Ok(())
}

/// The header holds seconds or a date.
pub(super) fn retry_after(text: &str, now: SystemTime) -> Option<Duration> {
    match text.parse() {
        Ok(seconds) => Some(Duration::from_secs(seconds)),
        Err(_) => httpdate::parse_http_date(text).ok()?.duration_since(now).ok(),
    }
}

fn broke_off(what: &str) -> impl FnOnce(reqwest::Error) -> Error {
    move |cause| {
        let cause = with_causes(cause);
        Error::new(
            Kind::Unreachable,
            format!("the download of {what} broke off: {cause}; try again"),
        )
    }
}

/// Without the URL, which after a redirect may hold a signature.
fn with_causes(failure: reqwest::Error) -> String {
    let failure = failure.without_url();
    let causes = std::iter::successors(failure.source(), |&cause| cause.source());
    causes.fold(failure.to_string(), |text, cause| format!("{text}: {cause}"))
}
