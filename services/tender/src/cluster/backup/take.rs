//! Copies the streams while they are written to.
//!
//! Whatever is removed from them has been replaced first, by a later record or by one in a stream that is
//! copied later. So reading each up to its moving end misses nothing. NATS' own snapshots promise no such thing.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use async_nats::jetstream::consumer::{AckPolicy, PullConsumer, pull};
use async_nats::jetstream::stream::{RawMessageErrorKind, Stream};
use futures_util::{StreamExt, TryStreamExt};
use tender_cli::moments::now_ms;
use tender_runtime::{Store, streams};

use super::Options;
use super::file::{FORMAT, Head, Line, Record, Writer};
use crate::cluster::setup::Setup;
use crate::cluster::{connect, say};

/// Of up to 1 MiB each, which is as much as NATS queues for a client.
const RECORDS_AT_ONCE: usize = 48;
const PATIENCE: Duration = Duration::from_secs(60);
const PAUSE: Duration = Duration::from_millis(50);

pub async fn run(Options { file, dir }: Options) -> Result<()> {
    let began_ms = now_ms();
    let folder = Setup::exists(&dir)?.then(|| Setup::open(&dir)?.copy()).transpose()?;
    if folder.is_none() {
        say(format_args!("{} is no cluster's folder, so the backup has no logins", dir.display()));
    }
    let jetstream = connect::server_bus(&super::connection(&dir)?).await?.jetstream();
    let cannot_write = || format!("cannot write {}", file.display());
    let mut out = Writer::create(&file).with_context(cannot_write)?;
    out.add(&Head { format: FORMAT, began_ms, folder }).with_context(cannot_write)?;
    let mut records = 0;
    // The store names a place in the accounts, and jobs move from the log to the archive.
    let (log, archive) = (tender_batch::JOB_STREAM, tender_batch::ARCHIVE_STREAM);
    for name in [Store::STREAM, log, archive, tender_accounting::STREAM] {
        let stream = streams::find(&jetstream, name).await?;
        let stream = stream.with_context(|| format!("NATS has no {name}: has a server run?"))?;
        records += copy(stream, &mut out).await.with_context(|| format!("cannot copy {name}"))?;
    }
    out.finish().with_context(cannot_write)?;
    say(format_args!("{} has {records} records, and secrets: keep it private", file.display()));
    Ok(())
}

/// Returns how many records there were.
async fn copy(stream: Stream, out: &mut Writer) -> Result<u64> {
    let config = pull::Config {
        ack_policy: AckPolicy::None,
        inactive_threshold: PATIENCE,
        memory_storage: true,
        ..pull::Config::default()
    };
    let consumer = stream.create_consumer(config).await?;
    let mut reader = Reader { stream, consumer, count: 0, newest: 0, subjects: BTreeSet::new() };
    reader.catch_up(out).await?;
    if reader.name() == tender_batch::JOB_STREAM {
        let present = reader.stream.info_with_subjects(">").await?;
        let present: BTreeSet<_> = present.map_ok(|(subject, _)| subject).try_collect().await?;
        let mut removed = reader.subjects.difference(&present);
        removed.try_for_each(|subject| out.add(&Line::Removed(subject.clone())))?;
        // What those jobs used was stored before they were removed.
        reader.catch_up(out).await?;
    }
    reader.stream.delete_consumer(&reader.consumer.cached_info().name).await?;
    Ok(reader.count)
}

struct Reader {
    stream: Stream,
    consumer: PullConsumer,
    count: u64,
    newest: u64,
    /// Those of the job log.
    subjects: BTreeSet<String>,
}

impl Reader {
    fn name(&self) -> &str {
        &self.stream.cached_info().config.name
    }

    async fn catch_up(&mut self, out: &mut Writer) -> Result<()> {
        let (last, mut heard) = (self.stream.info().await?.state.last_sequence, Instant::now());
        loop {
            let (before, has_all) = (self.count, self.read_some(out).await?);
            // The replica that we read from may be behind.
            if has_all && (self.newest >= last || self.is_removed(last).await?) {
                return Ok(());
            }
            if self.count > before {
                heard = Instant::now();
            } else {
                ensure!(heard.elapsed() < PATIENCE, "JetStream has stopped sending it");
                tokio::time::sleep(PAUSE).await;
            }
        }
    }

    async fn is_removed(&self, sequence: u64) -> Result<bool> {
        match self.stream.get_raw_message(sequence).await {
            Err(error) if error.kind() == RawMessageErrorKind::NoMessageFound => Ok(true),
            other => Ok(other.map(|_| false)?),
        }
    }

    /// Tells whether there was a moment at which nothing was left to read.
    async fn read_some(&mut self, out: &mut Writer) -> Result<bool> {
        let lost = "a record was lost on its way from NATS: try again";
        let mut messages = self.consumer.fetch().max_messages(RECORDS_AT_ONCE).messages().await?;
        let mut pending = None;
        while let Some(message) = messages.next().await {
            let message = message.map_err(|it| anyhow!(it))?;
            let info = message.info().map_err(|it| anyhow!(it))?;
            self.count += 1;
            ensure!(info.consumer_sequence == self.count, lost);
            (self.newest, pending) = (info.stream_sequence, Some(info.pending));
            let is_marker = message.headers.iter().any(|it| it.get("KV-Operation").is_some());
            let payload = (!is_marker).then(|| String::from_utf8(message.payload.to_vec()));
            let (stream, subject) = (self.name().to_owned(), message.subject.to_string());
            if stream == tender_batch::JOB_STREAM {
                self.subjects.insert(subject.clone());
            }
            let payload = payload.transpose().with_context(|| format!("record {}", self.newest))?;
            out.add(&Line::Record(Record { stream, sequence: self.newest, subject, payload }))?;
        }
        if let Some(pending) = pending {
            return Ok(pending == 0);
        }
        let info = self.consumer.info().await?;
        ensure!(info.delivered.consumer_sequence == self.count, lost);
        Ok(info.num_pending == 0)
    }
}
