//! The connection to NATS, as actors use it.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use async_nats::connection::State;
use async_nats::{
    Client, ConnectErrorKind, ConnectOptions, Event, HeaderMap, ServerAddr, Subject, Subscriber,
    ToServerAddrs,
};
use bus_schema::codec::{CodecError, Encoding};
use bus_schema::internal::timing::SHARD_QUERY_TIMEOUT;
use bus_schema::internal::{Post, ShardAnswer, ShardId, ShardQuery, shard_query_subject};
use bus_schema::limits::MAX_MESSAGE_BYTES;
use bus_schema::subject::{ERROR_CODE_HEADER, ERROR_HEADER};
use bus_schema::v1::{Code, Problem, Refusal};
use bytes::Bytes;
use serde::Serialize;
use tracing::{debug, error, warn};

use crate::outbox::{Gate, Outbox};
use crate::peers::{Peer, Peers, WireFormat};
use crate::trace::Seldom;
use crate::turns::Turn;
use crate::{Line, QueryReply, ReplyTo, RuntimeError};

/// The client gives up on a link after three pings with no answer.
const PING_INTERVAL: Duration = Duration::from_secs(2);
const MAX_RECONNECT_DELAY: Duration = Duration::from_secs(1);
/// Trying a NATS server that is gone must not outlast a lease.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// With nowhere else to go, giving up on a slow NATS only adds handshakes to its work.
const LONE_CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// A request that is sent during an election may never be answered.
const JETSTREAM_TIMEOUT: Duration = Duration::from_secs(5);
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);
const LOSS_WARNING_PERIOD: Duration = Duration::from_secs(10);
const MAX_ERROR_HEADER_CHARS: usize = 500;

/// Everything that is sent through one bus and its clones leaves in the order of the calls, and arrives
/// at most once. No sending method waits or fails; what cannot be sent is logged.
#[derive(Clone)]
pub struct Bus {
    client: Client,
    outbox: Arc<Outbox>,
    leaving: Arc<AtomicBool>,
    way: Arc<(ConnectOptions, Vec<ServerAddr>)>,
    pub(crate) peers: Arc<Peers>,
}

impl Bus {
    /// `options` brings the credentials. Once connected, the bus reconnects for ever.
    pub async fn connect(
        options: ConnectOptions,
        servers: impl ToServerAddrs,
    ) -> Result<Self, RuntimeError> {
        let servers =
            servers.to_server_addrs().map_err(|it| RuntimeError::failed("find NATS", it))?;
        let servers: Vec<_> = servers.collect();
        let patience = if servers.len() == 1 { LONE_CONNECT_TIMEOUT } else { CONNECT_TIMEOUT };
        let leaving = Arc::new(AtomicBool::new(false));
        let is_leaving = leaving.clone();
        let losses = Mutex::new(Seldom::new(LOSS_WARNING_PERIOD));
        let options = options
            // Actors speak for several users, and this inbox may be answered for any.
            .custom_inbox_prefix("_INBOX")
            .ping_interval(PING_INTERVAL)
            .connection_timeout(patience)
            .max_reconnects(None)
            .reconnect_delay_callback(|attempts| {
                let failures = attempts.saturating_sub(1) as u64;
                Duration::from_millis(failures.saturating_mul(100)).min(MAX_RECONNECT_DELAY)
            })
            .event_callback(move |event| {
                log_event(&event, is_leaving.load(Ordering::Relaxed), &losses);
                std::future::ready(())
            });
        let client =
            (options.clone().connect(&servers[..]).await).map_err(|cause| match cause.kind() {
                ConnectErrorKind::Io | ConnectErrorKind::Dns | ConnectErrorKind::TimedOut => {
                    RuntimeError::Unreachable(cause.to_string())
                }
                _ => RuntimeError::failed("connect to NATS", cause),
            })?;
        let outbox = Arc::new(Outbox::start(client.clone(), None));
        Ok(Self {
            client,
            outbox,
            leaving,
            way: Arc::new((options, servers)),
            peers: Arc::default(),
        })
    }

    /// Another connection with the same login, for what others can flood.
    pub async fn open_line(&self) -> Result<Line, RuntimeError> {
        let (options, servers) = (*self.way).clone();
        Line::open(options, servers).await
    }

    /// For requests. What is sent through it may overtake what the bus still has queued.
    pub fn client(&self) -> &Client {
        &self.client
    }

    pub fn jetstream(&self) -> async_nats::jetstream::Context {
        let mut jetstream = async_nats::jetstream::new(self.client.clone());
        jetstream.set_timeout(JETSTREAM_TIMEOUT);
        jetstream
    }

    /// A bus on the same connection, with a queue of its own behind the gate.
    pub(crate) fn gated(&self, gate: Gate) -> Self {
        Self { outbox: Arc::new(Outbox::start(self.client.clone(), Some(gate))), ..self.clone() }
    }

    pub fn is_connected(&self) -> bool {
        self.client.connection_state() == State::Connected
    }

    /// Sends a message to another actor.
    pub fn post(&self, post: Post) {
        let subject = post.subject();
        let to = |peer: Peer| self.peers.encoding_for(&peer);
        match post {
            Post::Shard(shard, message) => {
                self.with_format(subject, to(Peer::Shard(shard)), &message)
            }
            Post::Agent(agent, message) => {
                self.with_format(subject, to(Peer::Agent(agent)), &message)
            }
            Post::Proxy(_, message) => self.with_format(subject, to(Peer::Proxies), &message),
            Post::AllShards(message) => self.with_format(subject, Encoding::Json, &message),
            Post::AllAgents(message) => self.with_format(subject, Encoding::Json, &message),
        }
    }

    /// Publishes JSON.
    pub fn publish(&self, subject: String, body: &impl Serialize) {
        self.send(subject, Encoding::Json.encode(body).map(|payload| (None, payload)), None);
    }

    /// Answers a public request with JSON.
    pub fn reply(&self, to: &ReplyTo, body: &impl Serialize) {
        let Some(subject) = &to.0 else { return };
        match Encoding::Json.encode(body) {
            Ok(payload) if payload.len() > MAX_MESSAGE_BYTES => {
                let message = format!(
                    "the answer has {} bytes, and a message holds {MAX_MESSAGE_BYTES}: ask for less",
                    payload.len()
                );
                self.refuse(to, Problem::new(Code::TooLarge, message));
            }
            encoded => {
                to.1.answered();
                self.send(subject.clone(), encoded.map(|payload| (None, payload)), to.2.clone());
            }
        }
    }

    /// Answers a public request with a refusal, in its body and in the headers that NATS tools read.
    pub fn refuse(&self, to: &ReplyTo, problem: Problem) {
        to.1.refused(&problem.code);
        let Some(subject) = &to.0 else { return };
        let printable = |c: char| if c.is_control() { ' ' } else { c };
        let line: String =
            problem.message.chars().take(MAX_ERROR_HEADER_CHARS).map(printable).collect();
        let mut headers = HeaderMap::new();
        headers.insert(ERROR_HEADER, line);
        headers.insert(ERROR_CODE_HEADER, problem.code.status().to_string());
        let encoded = Encoding::Json.encode(&Refusal::new(problem));
        self.send(subject.clone(), encoded.map(|payload| (Some(headers), payload)), None);
    }

    /// [`Bus::reply`] or [`Bus::refuse`].
    pub fn respond(&self, to: &ReplyTo, outcome: Result<impl Serialize, Problem>) {
        match outcome {
            Ok(body) => self.reply(to, &body),
            Err(problem) => self.refuse(to, problem),
        }
    }

    /// Asks a shard and waits a few seconds for its answer.
    pub async fn query(
        &self,
        shard: ShardId,
        query: &ShardQuery,
    ) -> Result<ShardAnswer, RuntimeError> {
        let failed = |cause: String| RuntimeError::failed(format!("ask shard {shard}"), cause);
        let encoding = self.peers.encoding_for(&Peer::Shard(shard));
        let (headers, payload) =
            WireFormat::encode(encoding, query).map_err(|cause| failed(cause.to_string()))?;
        let mut request = async_nats::Request::new()
            .payload(payload.into())
            .timeout(Some(SHARD_QUERY_TIMEOUT.into()));
        request.headers = headers;
        let answer = self.client.send_request(shard_query_subject(shard), request).await;
        let answer = answer.map_err(|cause| failed(cause.to_string()))?;
        let format = WireFormat::of(&answer);
        self.peers.heard(Peer::Shard(shard), format);
        format.decode(&answer.payload).map_err(failed)
    }

    pub fn answer(&self, to: QueryReply, answer: &ShardAnswer) {
        self.with_format(to.subject, to.encoding, answer);
    }

    /// Waits until everything sent so far has been written to the server. From then on, losing the
    /// connection is no cause for a warning.
    pub async fn finish(&self) -> Result<(), RuntimeError> {
        self.leaving.store(true, Ordering::Relaxed);
        match tokio::time::timeout(FLUSH_TIMEOUT, self.outbox.flush()).await {
            Ok(true) => Ok(()),
            _ => Err(RuntimeError::failed("send the last messages", "NATS is not taking them")),
        }
    }

    pub(crate) async fn subscribe(&self, subject: String) -> Result<Subscriber, RuntimeError> {
        let action = format!("subscribe to {subject}");
        self.client.subscribe(subject).await.map_err(|cause| RuntimeError::failed(action, cause))
    }

    fn with_format(
        &self,
        subject: impl Into<Subject>,
        encoding: Encoding,
        message: &impl Serialize,
    ) {
        self.send(subject, WireFormat::encode(encoding, message), None);
    }

    fn send(
        &self,
        subject: impl Into<Subject>,
        encoded: Result<(Option<HeaderMap>, Vec<u8>), CodecError>,
        turn: Option<Arc<Turn>>,
    ) {
        let subject = subject.into();
        match encoded {
            Ok((headers, payload)) => {
                self.outbox.push(subject, headers, Bytes::from(payload), turn)
            }
            Err(error) => error!(%subject, %error, "cannot encode a message"),
        }
    }
}

/// A denied publish or subscription, and a dropped message, show up here and nowhere else.
fn log_event(event: &Event, leaving: bool, losses: &Mutex<Seldom>) {
    match event {
        Event::ServerError(error) => error!(%error, "NATS refused something"),
        Event::SlowConsumer(subscription) => {
            let mut losses = losses.lock().unwrap_or_else(PoisonError::into_inner);
            if let Some(lost) = losses.count(Instant::now(), 1) {
                warn!(
                    subscription,
                    lost, "messages arrive faster than they are handled, so some were lost"
                );
            }
        }
        // The client has no type for this cause.
        Event::ClientError(error) if error.to_string().to_lowercase().contains("authoriz") => {
            let mut refusals = losses.lock().unwrap_or_else(PoisonError::into_inner);
            if refusals.count(Instant::now(), 1).is_some() {
                warn!(%error, "NATS refuses our credentials: were they revoked or replaced?");
            }
        }
        Event::Disconnected if !leaving => {
            warn!("lost the connection to NATS, and will keep trying")
        }
        other => debug!(event = %other, "NATS connection"),
    }
}
