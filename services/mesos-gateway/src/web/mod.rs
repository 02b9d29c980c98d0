//! The HTTP side. Bodies and headers hold secrets, so nothing of them is logged.

mod guard;
mod listener;
mod streams;

use bus_schema::internal::without_generation;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use serde_json::json;
use tender_client::Error;
use tokio::time::{sleep, timeout};
use tracing::warn;

use self::listener::Tenure;
pub use self::listener::serve;
use self::streams::{Stream, Streams};
use crate::Settings;
use crate::framework::Framework;
use crate::names::{hex, new_framework_id};
use crate::wire::call::{self, Call, Subscribe};
use crate::wire::{VERSION, unsupported};

const STREAM_ID: &str = "mesos-stream-id";
const MAX_CALL_BYTES: usize = 4 * 1024 * 1024;
/// For a caller who is not yet known.
const MAX_SUBSCRIBE_BYTES: usize = 64 * 1024;
const BODY_PATIENCE: Duration = Duration::from_secs(30);
/// Less than the 10 s after which pymesos gives up.
const QUEUE_PATIENCE: Duration = Duration::from_secs(8);
/// pymesos tries again at once after a 503.
const RETRY_DELAY: Duration = Duration::from_secs(1);

struct Failure(StatusCode, String);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let code = error.code().filter(|_| !error.is_transient());
        let status = code.and_then(|code| StatusCode::from_u16(code.status()).ok());
        Self(status.unwrap_or(StatusCode::SERVICE_UNAVAILABLE), error.to_string())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let mut response = (self.0, self.1 + "\n").into_response();
        if self.0 == StatusCode::UNAUTHORIZED {
            let challenge = HeaderValue::from_static("Basic realm=\"tender\"");
            response.headers_mut().insert(header::WWW_AUTHENTICATE, challenge);
        }
        response
    }
}

fn forbidden(message: &str) -> Failure {
    Failure(StatusCode::FORBIDDEN, message.into())
}

fn not_subscribed() -> Failure {
    forbidden("no open stream has this Mesos-Stream-Id: SUBSCRIBE, and use the id in its response")
}

fn random<const N: usize>() -> Result<[u8; N], Failure> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes)
        .map_err(|it| Failure(StatusCode::INTERNAL_SERVER_ERROR, format!("no randomness: {it}")))?;
    Ok(bytes)
}

async fn read_body(body: Body, limit: usize) -> Result<Vec<u8>, Failure> {
    let too_large = || {
        let message = format!("the body is over {limit} bytes: split it into several calls");
        Failure(StatusCode::PAYLOAD_TOO_LARGE, message)
    };
    if body.size_hint().lower() > limit as u64 {
        return Err(too_large());
    }
    let (mut chunks, mut whole) = (body.into_data_stream(), Vec::new());
    let read = async {
        while let Some(chunk) = chunks.next().await {
            let chunk: Bytes = chunk.map_err(|cause| {
                Failure(StatusCode::BAD_REQUEST, format!("the body cannot be read: {cause}"))
            })?;
            if whole.len() + chunk.len() > limit {
                return Err(too_large());
            }
            whole.extend_from_slice(&chunk);
        }
        Ok(whole)
    };
    let late = |_| Failure(StatusCode::REQUEST_TIMEOUT, "the body did not arrive in time".into());
    timeout(BODY_PATIENCE, read).await.map_err(late)?
}

struct Gateway {
    settings: Settings,
    streams: Streams,
}

impl Gateway {
    fn new(settings: Settings) -> Self {
        Self { settings, streams: Streams::default() }
    }

    async fn answer(&self, request: Request, tenure: &Tenure) -> Response {
        self.route(request, tenure).await.into_response()
    }

    async fn route(&self, request: Request, tenure: &Tenure) -> Result<Response, Failure> {
        guard::keep_browsers_out(&self.settings, request.headers())?;
        let path = request.uri().path();
        match (request.method(), path.strip_prefix("/master").unwrap_or(path)) {
            (&Method::POST, "/api/v1/scheduler") => self.scheduler(request, tenure).await,
            (_, "/api/v1/scheduler") => {
                let refusal = Failure(StatusCode::METHOD_NOT_ALLOWED, "use POST".into());
                Ok(([(header::ALLOW, "POST")], refusal).into_response())
            }
            (&Method::GET, "/version") => Ok(Json(json!({"version": VERSION})).into_response()),
            (&Method::GET, "/health") => Ok(StatusCode::OK.into_response()),
            _ => {
                let what = "the operator and executor APIs and the web UI are";
                let remedy = "schedulers POST to /api/v1/scheduler, and operators use `tender`";
                Err(Failure(StatusCode::NOT_FOUND, unsupported(what, remedy)))
            }
        }
    }

    async fn scheduler(&self, request: Request, tenure: &Tenure) -> Result<Response, Failure> {
        let (head, body) = request.into_parts();
        guard::require_json(&head.headers)?;
        let login = guard::basic_login(&head.headers)?;
        // It stands for the credentials, which some clients send only when they subscribe.
        let stream = guard::text(&head.headers, STREAM_ID)
            .map(|id| self.streams.get(id).ok_or_else(not_subscribed))
            .transpose()?;
        if let Some(stream) = &stream {
            let owner = stream.framework.tender_id().user.as_str();
            if login.as_ref().is_some_and(|login| without_generation(&login.user) != owner) {
                return Err(forbidden("this stream is another user's"));
            }
            tenure.keep_for(stream);
        }
        let limit = if stream.is_some() { MAX_CALL_BYTES } else { MAX_SUBSCRIBE_BYTES };
        let body = read_body(body, limit).await?;
        let invalid = |message: String| Failure(StatusCode::BAD_REQUEST, message);
        match (call::Request::read(&body).map_err(invalid)?, stream) {
            (call::Request::Subscribe(_), Some(_)) => {
                Err(invalid("a SUBSCRIBE must have no Mesos-Stream-Id header".into()))
            }
            (call::Request::Subscribe(mut ask), None) => {
                ask.login = login.or(ask.login);
                match self.subscribe(ask, tenure).await {
                    Err(failure) if failure.0 == StatusCode::SERVICE_UNAVAILABLE => {
                        warn!(error = failure.1, "a Mesos framework cannot subscribe");
                        sleep(RETRY_DELAY).await;
                        Err(failure)
                    }
                    outcome => outcome,
                }
            }
            (call::Request::Call { .. }, None) => {
                Err(invalid("every call but SUBSCRIBE needs the Mesos-Stream-Id header".into()))
            }
            (call::Request::Call { framework, call }, Some(stream)) => {
                if framework.is_some_and(|id| id != stream.framework.id) {
                    return Err(forbidden("this stream is another framework's"));
                }
                enqueue(&stream, call, body.len()).await
            }
        }
    }

    async fn subscribe(&self, mut ask: Subscribe, tenure: &Tenure) -> Result<Response, Failure> {
        let client = guard::connect(&self.settings, ask.login.take()).await?;
        let (stream_id, fresh) = (hex(&random::<16>()?), random()?);
        let id = ask.id.take().unwrap_or_else(|| new_framework_id(&ask.name, &fresh));
        (self.streams.check_room(client.user(), &id))
            .map_err(|full| Failure(StatusCode::SERVICE_UNAVAILABLE, full))?;
        let framework = Framework::subscribe(&client, id, ask).await?;
        let events = Body::from_stream(framework.outbox.clone().stream());
        tenure.keep_for(&self.streams.start(stream_id.clone(), framework));
        let headers = [("content-type", "application/json".to_owned()), (STREAM_ID, stream_id)];
        Ok((headers, events).into_response())
    }
}

async fn enqueue(stream: &Arc<Stream>, call: Call, bytes: usize) -> Result<Response, Failure> {
    let queued = timeout(QUEUE_PATIENCE, async {
        let room = stream.call_bytes.clone().acquire_many_owned(bytes as u32).await.ok()?;
        let place = stream.calls.reserve().await.ok()?;
        (!stream.framework.outbox.has_ended()).then(|| place.send((call, room)))
    });
    let busy = "this framework's earlier calls are still waiting for the cluster: try again";
    let queued = queued.await.map_err(|_| Failure(StatusCode::SERVICE_UNAVAILABLE, busy.into()))?;
    queued.map(|()| StatusCode::ACCEPTED.into_response()).ok_or_else(not_subscribed)
}
