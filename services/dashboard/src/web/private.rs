//! Commands, environments and output. They are asked for as the user who looks, and never cached.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, Query, State};
use axum::http::HeaderMap;
use bus_schema::AgentName;
use bus_schema::v1::{Code, Follow, GetJob, GetUse, MAX_LOG_CHUNK_BYTES, ReadLog, Stream, TaskUse};
use serde::Deserialize;
use serde_json::{Value, json};
use tender_client::{Client, Error};

use super::Site;
use super::failure::Failure;
use super::login::session_of;

/// Bounds the search for the end of a log, which reaches a petabyte.
const MAX_DOUBLINGS: u32 = 32;

#[derive(Deserialize)]
pub struct Since {
    cursor: Option<String>,
}

/// What was submitted comes only with the first page of attempts.
pub async fn job(
    State(site): State<Arc<Site>>,
    headers: HeaderMap,
    Path(id): Path<String>,
    Query(Since { cursor }): Query<Since>,
) -> Result<Json<Value>, Failure> {
    let client = session_of(&site, &headers).await.ok_or_else(Failure::needs_login)?;
    let id = id.parse()?;
    let (mut get, mut follow) = (GetJob::new(id), Follow::new(id));
    get.with_spec = cursor.is_none();
    follow.cursor = cursor;
    get.with_history = true;
    let (progress, status) = tokio::join!(client.follow(&follow), client.status(&get));
    // A job in the archive has no log to follow.
    let is_archived = |error: &Error| error.code() == Some(Code::NotFound);
    let progress =
        progress.map(Some).or_else(|it| if is_archived(&it) { Ok(None) } else { Err(it) })?;
    let status = status?;
    let trace = site.trace_viewer.as_ref().zip(status.trace_id.as_ref());
    let trace_url = trace.map(|(viewer, id)| viewer.replace("{trace_id}", id));
    Ok(Json(json!({"progress": progress, "status": status, "trace_url": trace_url})))
}

pub async fn task_use(
    State(site): State<Arc<Site>>,
    headers: HeaderMap,
    Path((agent, launch)): Path<(String, String)>,
) -> Result<Json<TaskUse>, Failure> {
    let client = session_of(&site, &headers).await.ok_or_else(Failure::needs_login)?;
    Ok(Json(client.task_use(&agent.parse()?, &GetUse::new(launch)).await?))
}

#[derive(Deserialize)]
pub struct Place {
    stream: Stream,
    /// Near the end if left out.
    offset: Option<u64>,
}

pub async fn log(
    State(site): State<Arc<Site>>,
    headers: HeaderMap,
    Path((agent, launch)): Path<(String, String)>,
    Query(Place { stream, offset }): Query<Place>,
) -> Result<Json<Value>, Failure> {
    let client = session_of(&site, &headers).await.ok_or_else(Failure::needs_login)?;
    let (agent, mut read) = (agent.parse()?, ReadLog::new(launch, stream));
    read.offset = match offset {
        Some(offset) => offset,
        None => near_end(&client, &agent, &read).await?,
    };
    let chunk = client.read_log(&agent, &read).await?;
    Ok(Json(json!({"offset": read.offset, "chunk": chunk})))
}

/// Where the last whole chunk begins. A live log does not tell its length, so this searches.
async fn near_end(client: &Client, agent: &AgentName, read: &ReadLog) -> Result<u64, Error> {
    let is_whole = |chunk: u64| {
        let mut read = read.clone();
        read.offset = chunk * MAX_LOG_CHUNK_BYTES;
        async move {
            let length = client.read_log(agent, &read).await?.data.len() as u64;
            Ok::<_, Error>(length == MAX_LOG_CHUNK_BYTES)
        }
    };
    let (mut whole, mut beyond) = (0, 1);
    while beyond < 1 << MAX_DOUBLINGS && is_whole(beyond).await? {
        whole = beyond;
        beyond *= 2;
    }
    while beyond - whole > 1 {
        let middle = whole.midpoint(beyond);
        *if is_whole(middle).await? { &mut whole } else { &mut beyond } = middle;
    }
    Ok(whole * MAX_LOG_CHUNK_BYTES)
}
