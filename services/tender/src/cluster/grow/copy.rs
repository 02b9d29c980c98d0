//! Moves a stream between two JetStreams with its sequences, so that running servers notice only a pause.

use std::io::{Read, Seek, Write};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use async_nats::jetstream::Context as JetStream;
use async_nats::jetstream::stream::Config;
use async_nats::{Client, Request, RequestErrorKind, StatusCode};
use futures_util::StreamExt;
use serde_json::{Value, json};
use tokio::time::timeout;

/// Before each subject of a stream that is to take no writes.
const CLOSED: &str = "tender.moving.";
const CHUNK_BYTES: u64 = 128 * 1024;
const PATIENCE: Duration = Duration::from_secs(600);

pub fn is_closed(config: &Config) -> bool {
    config.subjects.iter().any(|subject| subject.starts_with(CLOSED))
}

/// Writers of a closed stream get no answer, and try again as they do in an election.
pub async fn set_closed(jetstream: &JetStream, name: &str, closed: bool) -> Result<()> {
    let mut config = jetstream.get_stream(name).await?.cached_info().config.clone();
    if is_closed(&config) != closed {
        for subject in &mut config.subjects {
            *subject =
                subject.strip_prefix(CLOSED).map_or(format!("{CLOSED}{subject}"), String::from);
        }
        jetstream.update_stream(config).await?;
    }
    Ok(())
}

pub async fn copy(name: &str, from: &JetStream, to: &JetStream) -> Result<()> {
    let (source, target) = (&from.client(), &to.client());
    // NATS gives up on a reader that is slow, so it goes by way of a file.
    let (mut file, inbox) = (tempfile::tempfile()?, source.new_inbox());
    let mut chunks = source.subscribe(inbox.clone()).await?;
    let request = json!({"deliver_subject": inbox, "no_consumers": true});
    let snapshot =
        call(source, format!("$JS.API.STREAM.SNAPSHOT.{name}"), request.to_string().into()).await?;
    loop {
        let chunk = timeout(PATIENCE, chunks.next()).await?.context("NATS has hung up")?;
        if chunk.payload.is_empty() {
            let is_whole = chunk.status.is_none_or(|it: StatusCode| it.is_success());
            ensure!(is_whole, "NATS stopped sending it: {}", chunk.description.unwrap_or_default());
            break;
        }
        file.write_all(&chunk.payload).context("cannot write a temporary file")?;
        if let Some(reply) = chunk.reply {
            source.publish(reply, "".into()).await?;
        }
    }
    file.rewind()?;
    let request = json!({"config": snapshot["config"], "state": snapshot["state"]});
    let restore =
        call(target, format!("$JS.API.STREAM.RESTORE.{name}"), request.to_string().into()).await?;
    let subject = restore["deliver_subject"].as_str().context("NATS names no subject for it")?;
    // An empty chunk ends it.
    loop {
        let mut chunk = Vec::new();
        let size = (&file).take(CHUNK_BYTES).read_to_end(&mut chunk)?;
        call(target, subject.into(), chunk).await?;
        if size == 0 {
            return Ok(());
        }
    }
}

/// Records may have been removed from the original since, and none added.
pub async fn check(name: &str, from: &JetStream, to: &JetStream) -> Result<()> {
    let state =
        async |it: &JetStream| anyhow::Ok(it.get_stream(name).await?.cached_info().state.clone());
    let (copied, original) = (state(to).await?, state(from).await?);
    ensure!(
        copied.last_sequence == original.last_sequence && copied.messages >= original.messages,
        "the copy of {name} has {} records up to {}, and the original {} up to {}",
        copied.messages,
        copied.last_sequence,
        original.messages,
        original.last_sequence
    );
    Ok(())
}

async fn call(nats: &Client, subject: String, payload: Vec<u8>) -> Result<Value> {
    let send = async || {
        let request = Request::new().payload(payload.clone().into()).timeout(Some(PATIENCE));
        match nats.send_request(subject.clone(), request).await {
            // A restore's subject may be named before the host that we talk to has heard of it. Nobody got
            // such a request, so only it is safe to repeat.
            Err(error) if error.kind() == RequestErrorKind::NoResponders => Err(error.into()),
            outcome => Ok(outcome),
        }
    };
    let answer = super::until(super::PATIENCE, send).await??.payload;
    if answer.is_empty() {
        return Ok(Value::Null);
    }
    match serde_json::from_slice::<Value>(&answer) {
        Ok(answer) if answer.get("error").is_none() => Ok(answer),
        _ => bail!("NATS says {}", String::from_utf8_lossy(&answer)),
    }
}
