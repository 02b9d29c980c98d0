//! The archive: a JetStream stream with the jobs that have left the log, and the ends of attempts' output.
//!
//! Each user has a fixed number of subjects, and each subject keeps its last few records. That bounds a
//! user's space, lets nobody push out another's records, and finds a record with no index.

use std::fmt::Display;
use std::time::{Duration, UNIX_EPOCH};

use async_nats::jetstream::Context;
use async_nats::jetstream::consumer::{AckPolicy, DeliverPolicy, pull};
use async_nats::jetstream::stream::{self, LastRawMessageErrorKind};
use bus_schema::v1::{
    Code, JobId, JobRow, KEPT_OUTPUT_BYTES, ListJobs, LogChunk, Page, Problem, ReadKept, ReadLog,
    Reply, Stream,
};
use bus_schema::{FrameworkId, UserName, subject};
use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tender_runtime::{Replicas, RuntimeError, streams, write_failures};
use tracing::debug;

use crate::core::{
    ARCHIVE_CURSOR, Answer, ArchiveQuery, ArchivedJob, CALL_BUDGET, JOBS_PER_PAGE, OutputToKeep,
    json_bytes,
};

pub const STREAM: &str = "tender_archive";
const PREFIX: &str = "tender.internal.archive";
const FORMAT: u32 = 1;
const KEPT_FOR: Duration = Duration::from_secs(400 * 86_400);
const RECORDS_PER_SUBJECT: i64 = 5;
/// For each user.
const JOB_SUBJECTS: u64 = 50_000;
const OUTPUT_SUBJECTS: u64 = 400;
const READER_EXPIRES: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
struct Record<T> {
    format: u32,
    body: T,
}

#[derive(Serialize, Deserialize)]
struct KeptOutput {
    launch: String,
    /// Of stdout and stderr, each with its offset.
    ends: [Option<LogChunk>; 2],
}

fn job_subject(user: impl Display, id: JobId) -> String {
    format!("{PREFIX}.job.{user}.{}", id.0 % JOB_SUBJECTS)
}

fn output_subject(user: &UserName, job: JobId, index: u32) -> String {
    format!("{PREFIX}.output.{user}.{}", job.0.wrapping_add(index.into()) % OUTPUT_SUBJECTS)
}

fn failed<E: Display>(action: &str) -> impl Fn(E) -> RuntimeError {
    move |cause| RuntimeError::failed(format!("{action} the archive of jobs"), cause)
}

fn decode<T: DeserializeOwned>(sequence: u64, payload: &[u8]) -> Result<T, RuntimeError> {
    let Record { format, body } =
        serde_json::from_slice::<Record<&serde_json::value::RawValue>>(payload)
            .map_err(failed("decode"))?;
    if format > FORMAT {
        let key = format!("record {sequence} of the archive of jobs");
        return Err(RuntimeError::NewerFormat { key, found: format, known: FORMAT });
    }
    serde_json::from_str(body.get()).map_err(failed("decode"))
}

/// Makes the stream if there is none.
pub async fn make(jetstream: &Context, replicas: Replicas) -> Result<(), RuntimeError> {
    let config = stream::Config {
        name: STREAM.into(),
        subjects: vec![format!("{PREFIX}.>")],
        max_age: KEPT_FOR,
        max_messages_per_subject: RECORDS_PER_SUBJECT,
        ..stream::Config::default()
    };
    streams::open(jetstream, config, replicas).await.map(drop)
}

#[derive(Clone)]
pub struct Archive {
    jetstream: Context,
    stream: stream::Stream,
}

impl Archive {
    pub async fn open(jetstream: &Context) -> Result<Self, RuntimeError> {
        let stream = jetstream.get_stream(STREAM).await.map_err(failed("open"))?;
        Ok(Self { jetstream: jetstream.clone(), stream })
    }

    pub async fn add_job(&self, job: &ArchivedJob) -> Result<(), RuntimeError> {
        self.put(job_subject(&job.status.job.user, job.status.job.id), job).await
    }

    /// Copies the end of each stream from the agent.
    pub async fn add_output(&self, wanted: OutputToKeep) -> Result<(), RuntimeError> {
        let mut kept = KeptOutput { launch: wanted.launch.clone(), ends: [None, None] };
        for (at, stream) in [Stream::Stdout, Stream::Stderr].into_iter().enumerate() {
            if wanted.bytes[at] > 0 {
                let mut read = ReadLog::new(wanted.launch.clone(), stream);
                read.offset = wanted.bytes[at].saturating_sub(KEPT_OUTPUT_BYTES);
                kept.ends[at] = self.fetch(&wanted, &read).await?;
            }
        }
        self.put(output_subject(&wanted.owner, wanted.job, wanted.index), &kept).await
    }

    /// `None` if the agent does not have it all, as when it was past the agent's cap.
    async fn fetch(
        &self,
        of: &OutputToKeep,
        read: &ReadLog,
    ) -> Result<Option<LogChunk>, RuntimeError> {
        let subject = subject::logs_request(&FrameworkId::batch().user, &of.agent);
        let body = serde_json::to_vec(read).map_err(failed("fill"))?;
        let answer = self.jetstream.client().request(subject, body.into()).await;
        match Reply::<LogChunk>::read(&answer.map_err(failed("fill"))?.payload) {
            Ok(Ok(Reply { body: mut chunk, .. })) => {
                let written = of.bytes[usize::from(read.stream == Stream::Stderr)];
                chunk.offset = Some(read.offset);
                Ok((chunk.data.len() as u64 == written - read.offset).then_some(chunk))
            }
            Ok(Err(Problem { code: Code::NotFound, .. })) => Ok(None),
            Ok(Err(problem)) => Err(failed("fill")(problem)),
            Err(error) => Err(failed("fill")(error)),
        }
    }

    async fn put(&self, subject: String, body: &impl Serialize) -> Result<(), RuntimeError> {
        let payload =
            serde_json::to_vec(&Record { format: FORMAT, body }).map_err(failed("write"))?;
        let written = async { self.jetstream.publish(subject, payload.into()).await?.await };
        write_failures::note(STREAM, written.await).map(drop).map_err(failed("write"))
    }

    pub async fn answer(&self, query: ArchiveQuery) -> Result<Answer, Problem> {
        let unavailable = |error: RuntimeError| Problem::new(Code::Unavailable, error.to_string());
        match query {
            ArchiveQuery::Job { id, get, reader, missing } => {
                let job = self.job(id).await.map_err(unavailable)?;
                Ok(job.ok_or(missing)?.answer(&reader, get.as_ref()))
            }
            ArchiveQuery::List { filter, after } => {
                self.list(&filter, after).await.map(Answer::Jobs).map_err(unavailable)
            }
            ArchiveQuery::Output { owner, read } => {
                let chunk = self.output(&owner, &read).await.map_err(unavailable)?;
                let missing = || Problem::new(Code::NotFound, "no copy of that output is kept");
                chunk.map(Answer::Output).ok_or_else(missing)
            }
        }
    }

    async fn job(&self, id: JobId) -> Result<Option<ArchivedJob>, RuntimeError> {
        self.find(&job_subject("*", id), |it: &ArchivedJob| it.status.job.id == id).await
    }

    async fn output(
        &self,
        owner: &UserName,
        read: &ReadKept,
    ) -> Result<Option<LogChunk>, RuntimeError> {
        let subject = output_subject(owner, read.id, read.index);
        let kept = self.find(&subject, |it: &KeptOutput| it.launch == read.launch).await?;
        let end =
            kept.and_then(|mut it| it.ends[usize::from(read.stream == Stream::Stderr)].take());
        Ok(end.map(|mut chunk| {
            let begins = chunk.offset.unwrap_or(0);
            let known = read.offset.saturating_sub(begins).min(chunk.data.len() as u64);
            chunk.data.drain(..known as usize);
            chunk.offset = (begins > read.offset).then_some(begins);
            chunk.end = true;
            chunk
        }))
    }

    async fn find<T: DeserializeOwned>(
        &self,
        subject: &str,
        is_it: impl Fn(&T) -> bool,
    ) -> Result<Option<T>, RuntimeError> {
        let mut sequence = 0;
        loop {
            let message =
                match self.stream.get_first_raw_message_by_subject(subject, sequence + 1).await {
                    Err(error) if error.kind() == LastRawMessageErrorKind::NoMessageFound => {
                        return Ok(None);
                    }
                    other => other.map_err(failed("read"))?,
                };
            sequence = message.sequence;
            let record = decode(sequence, &message.payload)?;
            if is_it(&record) {
                return Ok(Some(record));
            }
        }
    }

    /// The last page leads on to the jobs that are still in the log.
    async fn list(&self, filter: &ListJobs, after: u64) -> Result<Page<JobRow>, RuntimeError> {
        let (found, has_more) = match filter.ids.is_empty() {
            true => self.scan(filter, after).await?,
            false => (self.look_up(&filter.ids, after).await?, false),
        };
        let (mut rows, mut bytes, count) = (Vec::new(), 0, found.len());
        for (number, (place, row)) in (1..).zip(found) {
            if filter.matches(&row) {
                bytes += json_bytes(&row);
                rows.push(row);
            }
            if (number < count && bytes >= CALL_BUDGET) || (number == count && has_more) {
                return Ok(Page::new(rows, Some(format!("{ARCHIVE_CURSOR}{place}"))));
            }
        }
        Ok(Page::new(rows, Some(JobId(0).to_string())))
    }

    /// Each with its id as its place.
    async fn look_up(&self, ids: &[JobId], after: u64) -> Result<Vec<(u64, JobRow)>, RuntimeError> {
        let mut found = Vec::new();
        for &id in std::collections::BTreeSet::from_iter(ids).into_iter().filter(|id| id.0 > after)
        {
            found.extend(self.job(id).await?.map(|job| (id.0, job.status.job)));
        }
        Ok(found)
    }

    /// The next jobs, each with its sequence, and whether more follow.
    async fn scan(
        &self,
        filter: &ListJobs,
        after: u64,
    ) -> Result<(Vec<(u64, JobRow)>, bool), RuntimeError> {
        // A job is archived after it has ended.
        let since = filter.since_ms.map(|at| UNIX_EPOCH + Duration::from_millis(at.min(1 << 42)));
        let deliver_policy = match since.filter(|_| after == 0) {
            Some(time) => DeliverPolicy::ByStartTime { start_time: time.into() },
            None => DeliverPolicy::ByStartSequence { start_sequence: after.saturating_add(1) },
        };
        let user = filter.user.as_ref().map_or("*", UserName::as_str);
        let config = pull::Config {
            deliver_policy,
            filter_subject: format!("{PREFIX}.job.{user}.*"),
            ack_policy: AckPolicy::None,
            inactive_threshold: READER_EXPIRES,
            memory_storage: true,
            num_replicas: 1,
            ..pull::Config::default()
        };
        let reader = self.stream.create_consumer(config).await.map_err(failed("read"))?;
        let (mut found, mut pending) = (Vec::new(), reader.cached_info().num_pending);
        if pending > 0 {
            let page = reader.fetch().max_messages(JOBS_PER_PAGE.min(pending as usize));
            let mut messages = page.messages().await.map_err(failed("read"))?;
            while let Some(message) = messages.next().await {
                let message = message.map_err(failed("read"))?;
                let info = message.info().map_err(failed("read"))?;
                let job: ArchivedJob = decode(info.stream_sequence, &message.payload)?;
                found.push((info.stream_sequence, job.status.job));
                pending = info.pending;
            }
            if found.is_empty() {
                return Err(failed("read")("JetStream sent none of the jobs that it had counted"));
            }
        }
        if let Err(error) = self.stream.delete_consumer(&reader.cached_info().name).await {
            debug!(%error, "a reader of the archive is left to expire");
        }
        Ok((found, pending > 0))
    }
}
