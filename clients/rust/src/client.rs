//! One user's connection, and how a request is made on it.

use std::time::Duration;

use async_nats::connection::State;
use async_nats::{ClientError, ConnectErrorKind, Event, HeaderMap, RequestErrorKind, ServerError};
use bus_schema::Seconds;
use bus_schema::codec::Encoding;
use bus_schema::internal::Backoff;
use bus_schema::internal::in_job::{
    MAX_SOCKET_BODY_BYTES, SOCKET_VARIABLE, TASK_VARIABLE, USER_VARIABLE,
};
use bus_schema::internal::timing::REQUEST_RETRY;
use bus_schema::v1::{Code, Operation, Page, Problem, Reply};
use bus_schema::{UserName, subject};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::broadcast::{self, error::RecvError};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use crate::dial::{TRIES, dial};
use crate::job_socket::JobSocket;
use crate::{Connection, Error};

/// Longer than a failover takes.
const DEFAULT_PATIENCE: Duration = Duration::from_secs(10);
/// Nobody watches a job to repeat its command, so it outlasts a restart of its agent or the servers.
const IN_JOB_PATIENCE: Duration = Duration::from_secs(600);
/// For one try, beyond any wait that it asks for.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
const RECONNECT_PAUSE: Backoff = Backoff::new(Seconds::from_millis(50), Seconds::from_millis(500));
/// How long to look for a denial of permission, and how long after the next answer one may still come.
const DENIAL_TIMEOUT: Duration = Duration::from_millis(500);
const DENIAL_LAG: Duration = Duration::from_millis(10);
const PING_INTERVAL: Duration = Duration::from_secs(5);
const CONNECTION_CHECK: Duration = Duration::from_millis(20);
const OUT_OF_DATE: &str = "these credentials are from before a rotation of the cluster's secrets";
const DENIALS_KEPT: usize = 64;
const MAX_TRACEPARENT_BYTES: usize = 512;
#[doc(hidden)]
pub const UNTRUSTED: &str = "NATS has a certificate that these settings do not trust: check the name in NATS_URL, \
    and if the cluster's secrets were rotated, get a new password file and ca.pem from an administrator";
pub(crate) const SERVER: &str = "the Tender server";

/// Clones share the connection, which is made again for as long as one of them lives.
#[derive(Debug, Clone)]
pub struct Client {
    link: Link,
    user: UserName,
    /// NATS answers a denied request with silence, and tells why only out of band.
    denials: broadcast::Sender<Denial>,
    /// How often NATS has turned the login away since it last accepted it.
    refusals: watch::Sender<usize>,
    patience: Duration,
    traceparent: Option<String>,
}

#[derive(Debug, Clone)]
enum Link {
    Nats(async_nats::Client),
    Job(JobSocket),
}

/// A publish or a subscription that NATS did not permit.
#[derive(Debug, Clone)]
struct Denial {
    subject: String,
    text: String,
}

impl Denial {
    /// NATS says it only in words, as in `Permissions Violation for Publish to "a.b"`.
    fn read(text: String) -> Option<Self> {
        let subject = text.split('"').nth(1)?.to_owned();
        let is_denial = text.to_ascii_lowercase().contains("permissions violation");
        is_denial.then_some(Self { subject, text })
    }
}

/// One request, which can be sent more than once.
pub(crate) struct Ask {
    pub subject: String,
    pub payload: Vec<u8>,
    pub headers: HeaderMap,
    pub who: String,
    /// How long the other side is asked to wait before it answers.
    pub wait: Duration,
}

impl Ask {
    pub fn new(subject: String, body: &impl Serialize) -> Result<Self, Error> {
        let (payload, headers) = (Encoding::Json.encode(body)?, HeaderMap::new());
        Ok(Self { subject, payload, headers, who: SERVER.into(), wait: Duration::ZERO })
    }

    pub fn waiting(self, wait_ms: u64) -> Self {
        Self { wait: Duration::from_millis(wait_ms), ..self }
    }
}

impl Client {
    pub async fn connect(connection: &Connection) -> Result<Self, Error> {
        let (options, servers) = (connection.options()?, connection.servers()?);
        let user = connection.user()?;
        let denials = broadcast::Sender::new(DENIALS_KEPT);
        let refusals = watch::Sender::new(0_usize);
        let (report, report_refusal) = (denials.clone(), refusals.clone());
        let options = options
            .custom_inbox_prefix(subject::inbox_prefix(&user))
            .ping_interval(PING_INTERVAL)
            .max_reconnects(None)
            .reconnect_delay_callback(|attempts| match attempts.checked_sub(2) {
                Some(earlier) => {
                    RECONNECT_PAUSE.pause(earlier.try_into().unwrap_or(u32::MAX)).into()
                }
                None => Duration::ZERO,
            })
            .event_callback(move |event| {
                match event {
                    Event::ServerError(ServerError::Other(text)) => {
                        if let Some(denial) = Denial::read(text) {
                            // It fails only when no request is under way, and then there is nobody to tell.
                            drop(report.send(denial));
                        }
                    }
                    // That is all that is said of a refused reconnection. Being cut off may only mean a rotation.
                    Event::ClientError(ClientError::Other(text))
                        if text == ConnectErrorKind::AuthorizationViolation.to_string() =>
                    {
                        report_refusal.send_modify(|count| *count = count.saturating_add(1));
                    }
                    Event::Connected => {
                        report_refusal.send_replace(0);
                    }
                    _ => {}
                }
                std::future::ready(())
            });
        let nats = dial(options, &servers).await.map_err(|cause| {
            let login_refused = matches!(
                cause.kind(),
                ConnectErrorKind::Authentication | ConnectErrorKind::AuthorizationViolation
            );
            let remedy = match cause.kind() {
                _ if login_refused => {
                    "this login is not permitted: check NATS_USER and NATS_PASSWORD, or your other credentials"
                }
                _ if cause.to_string().contains("invalid peer certificate") => UNTRUSTED,
                ConnectErrorKind::Tls => "check NATS_CA, NATS_CERT and NATS_KEY",
                _ => "check that NATS runs there, and NATS_URL if it is set, or start a cluster with `tender dev`",
            };
            let address = connection.address();
            Error::Connect { address, cause: cause.to_string(), remedy, login_refused }
        })?;
        let link = Link::Nats(nats);
        Ok(Self { link, user, denials, refusals, patience: DEFAULT_PATIENCE, traceparent: None })
    }

    /// Inside a job, a client that needs no credentials. It acts as the job's owner, with none of an
    /// administrator's rights, and cannot be a framework. `None` if this process is in no job, or if
    /// `NATS_URL` or `NATS_CONTEXT` names a cluster. Call it within a Tokio runtime.
    pub fn in_job() -> Option<Self> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let path = variable(SOCKET_VARIABLE)?;
        if variable("NATS_URL").or(variable("NATS_CONTEXT")).is_some() {
            return None;
        }
        Some(Self {
            user: variable(USER_VARIABLE)?.parse().ok()?,
            link: Link::Job(JobSocket::open(path.into(), variable(TASK_VARIABLE)?)),
            denials: broadcast::Sender::new(1),
            refusals: watch::Sender::new(0),
            patience: IN_JOB_PATIENCE,
            traceparent: None,
        })
    }

    /// As the command line does: [`Self::in_job`], or else by [`Connection::from_env`].
    pub async fn from_env() -> Result<Self, Error> {
        match Self::in_job() {
            Some(client) => Ok(client),
            None => Self::connect(&Connection::from_env()?).await,
        }
    }

    pub(crate) fn nats(&self) -> Result<&async_nats::Client, Error> {
        let Link::Nats(nats) = &self.link else {
            let message = "a framework needs credentials of its own, also inside a job";
            return Err(Problem::new(Code::Unsupported, message).into());
        };
        Ok(nats)
    }

    /// What follows the user in a request's subject.
    fn operation<'a>(&self, ask: &'a Ask) -> &'a str {
        ask.subject.strip_prefix(&subject::request(&self.user, "")).unwrap_or(&ask.subject)
    }

    /// Inside a job, has the agent make this request if our process dies before it has done so itself.
    pub(crate) async fn ask_at_exit(&self, ask: &Ask) -> Result<(), Error> {
        let Link::Job(socket) = &self.link else { return Ok(()) };
        let told = socket.call_at_close(self.operation(ask), &ask.payload).await;
        told.map_err(|cause| Error::NoAnswer { who: ask.who.clone(), cause })
    }

    /// Whether NATS has been turning its login away.
    #[doc(hidden)]
    pub fn is_revoked(&self) -> bool {
        *self.refusals.borrow() >= TRIES
    }

    pub fn user(&self) -> &UserName {
        &self.user
    }

    /// How long a request is repeated while the cluster cannot answer it; 10 s unless changed.
    #[must_use]
    pub fn with_patience(self, patience: Duration) -> Self {
        Self { patience, ..self }
    }

    /// Puts the jobs that it submits, and the tasks that its frameworks launch, into a W3C trace.
    /// Use a clone for each trace.
    pub fn with_traceparent(self, traceparent: &str) -> Result<Self, Error> {
        let lengths = traceparent.split('-').take(4).map(|field| {
            field.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f')).then_some(field.len())
        });
        let fits = traceparent.len() <= MAX_TRACEPARENT_BYTES
            && traceparent.bytes().all(|byte| byte.is_ascii_graphic());
        if !(fits && lengths.eq([2, 32, 16, 2].map(Some))) {
            let message = "a traceparent is 00-<32 hex digits>-<16 hex digits>-01, in lower case";
            return Err(Problem::new(Code::BadRequest, message).into());
        }
        Ok(Self { traceparent: Some(traceparent.to_owned()), ..self })
    }

    /// Completes when NATS denies this subject, our inbox or our login.
    pub(crate) fn denial_of(&self, subject: String) -> impl Future<Output = Error> + use<> {
        let inbox = format!("{}.", subject::inbox_prefix(&self.user));
        self.denial_where(move |denied| denied == subject || denied.starts_with(&inbox))
    }

    /// Completes when NATS denies such a subject, or our login.
    fn denial_where<F: Fn(&str) -> bool>(
        &self,
        is_awaited: F,
    ) -> impl Future<Output = Error> + use<F> {
        let (mut denials, user) = (self.denials.subscribe(), self.user.clone());
        let mut refusals = self.refusals.subscribe();
        async move {
            loop {
                let denial = tokio::select! {
                    denial = denials.recv() => denial,
                    true = async { refusals.wait_for(|&count| count >= TRIES).await.is_ok() } => {
                        let cause = "authorization violation, so the credentials were revoked".into();
                        return Error::NotPermitted { user, cause };
                    }
                };
                match denial {
                    Ok(Denial { subject, text }) if is_awaited(&subject) => {
                        return Error::NotPermitted { user, cause: text };
                    }
                    Ok(_) | Err(RecvError::Lagged(_)) => {}
                    Err(RecvError::Closed) => std::future::pending().await,
                }
            }
        }
    }

    /// Fails if NATS does not let this login subscribe to the subject.
    #[doc(hidden)]
    pub async fn check_subscription(&self, subject: String) -> Result<(), Error> {
        let denial = self.denial_where(|denied| denied == subject);
        let action = format!("subscribe to {subject}");
        let subscribed = self.nats()?.subscribe(subject.clone()).await;
        let _kept = subscribed.map_err(|it| Error::Nats { action, cause: it.to_string() })?;
        // NATS confirms nothing, but it answers in order. Any outcome of a later request will do.
        let later = subject::cluster_request(&self.user, &Operation::Agents);
        let later = timeout(DENIAL_TIMEOUT, self.nats()?.request(later, "".into()));
        let passed = async {
            drop(later.await);
            sleep(DENIAL_LAG).await;
        };
        tokio::select! { biased; denial = denial => Err(denial), () = passed => Ok(()) }
    }

    pub(crate) async fn ask_once<T: DeserializeOwned>(&self, ask: &Ask) -> Result<Reply<T>, Error> {
        let no_answer = |cause: String| Error::NoAnswer { who: ask.who.clone(), cause };
        // This timeout, unlike the library's, also covers waiting for room to send.
        let limit = ANSWER_TIMEOUT.saturating_add(ask.wait);
        let timed_out = |_| no_answer("the request timed out".into());
        let too_large = || {
            let message = format!("a request of {} bytes is too large for NATS", ask.payload.len());
            Problem::new(Code::TooLarge, message).into()
        };
        if let Link::Job(socket) = &self.link {
            if ask.payload.len() > MAX_SOCKET_BODY_BYTES {
                return Err(too_large());
            }
            let answer = timeout(limit, socket.call(self.operation(ask), &ask.payload)).await;
            let answer = answer.map_err(timed_out)?.map_err(no_answer)?;
            return Ok(Reply::read(answer.get().as_bytes())??);
        }
        let denial = self.denial_of(ask.subject.clone());
        let mut headers = ask.headers.clone();
        if let Some(traceparent) = &self.traceparent {
            headers.insert("traceparent", traceparent.as_str());
        }
        let request = async_nats::Request::new()
            .headers(headers)
            .payload(ask.payload.clone().into())
            .timeout(None);
        let nats = self.nats()?;
        let send = async {
            // The library would keep it, and send it long after its caller was told that it had failed.
            while nats.connection_state() != State::Connected {
                sleep(CONNECTION_CHECK).await;
            }
            nats.send_request(ask.subject.clone(), request).await
        };
        let timed_out = |_| match nats.connection_state() {
            State::Connected => no_answer("the request timed out".into()),
            _ => no_answer(format!("NATS cannot be reached, or {OUT_OF_DATE}")),
        };
        let answer = timeout(limit, send);
        let answer = tokio::select! {
            biased;
            answer = answer => answer.map_err(timed_out)?,
            denial = denial => return Err(denial),
        };
        let message = answer.map_err(|cause| match cause.kind() {
            RequestErrorKind::MaxPayloadExceeded => too_large(),
            RequestErrorKind::NoResponders => no_answer("it is not connected to NATS".into()),
            _ => no_answer(cause.to_string()),
        })?;
        Ok(Reply::read(&message.payload)??)
    }

    /// Only for requests that are safe to repeat.
    pub(crate) async fn ask<T: DeserializeOwned>(&self, ask: &Ask) -> Result<Reply<T>, Error> {
        let (started, mut retries) = (Instant::now(), 0_u32);
        loop {
            match self.ask_once(ask).await {
                Err(error) if error.is_transient() && started.elapsed() < self.patience => {
                    sleep(REQUEST_RETRY.pause(retries).into()).await;
                    retries = retries.saturating_add(1);
                }
                outcome => return outcome,
            }
        }
    }

    pub(crate) async fn all_pages<T: DeserializeOwned, L: Serialize>(
        &self,
        subject: String,
        mut list: L,
        after: fn(&mut L) -> &mut Option<String>,
    ) -> Result<Vec<T>, Error> {
        let mut items = Vec::new();
        loop {
            let page: Page<T> = self.ask(&Ask::new(subject.clone(), &list)?).await?.body;
            items.extend(page.items);
            match page.next {
                None => return Ok(items),
                next if next == *after(&mut list) => {
                    let cause = "the server gave the same page twice".into();
                    return Err(Error::Nats { action: format!("list {subject}"), cause });
                }
                next => *after(&mut list) = next,
            }
        }
    }
}
