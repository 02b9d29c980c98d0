//! The job log: a JetStream stream with a subject for each job, and one for each total of usage.

mod history;
mod recent;
pub(crate) mod record;
mod replay;
pub(crate) mod restore;

use std::cell::RefCell;
use std::fmt::Display;
use std::rc::Rc;
use std::time::Duration;

use async_nats::jetstream::consumer::push::OrderedConfig;
use async_nats::jetstream::context::PublishErrorKind;
use async_nats::jetstream::message::PublishMessage;
use async_nats::jetstream::stream::RawMessageErrorKind;
use async_nats::jetstream::{Context, stream};
use bus_schema::internal::Epoch;
use bus_schema::v1::JobId;
use bytes::Bytes;
use futures_util::StreamExt;
use serde::Serialize;
use tender_runtime::{Replicas, RuntimeError, streams, write_failures};
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, warn};

use crate::core::{Change, Core, Entry, Removal, StoredTotal, erase_secrets};
pub use history::History;
use recent::Recent;
use replay::Replay;

pub const STREAM: &str = "tender_jobs";
/// The stream's description, less the number.
const FIRST_ID: &str = "Jobs from id ";
const SUBJECTS: &str = "tender.internal.jobs.*";
/// Each new writer begins with an empty record here, which fences off the one before.
const OPENED: &str = "tender.internal.jobs.opened";
const REMOVALS: &str = "tender.internal.jobs.removed";
const USAGE_PREFIX: &str = "tender.internal.jobs.usage:";
const PATIENCE: Duration = Duration::from_secs(30);
const RETRY_DELAY: Duration = Duration::from_millis(250);
/// An append that is sent during an election may never be answered, and is safe to repeat.
const ANSWER_PATIENCE: Duration = Duration::from_secs(2);
const REPLAY_PATIENCE: Duration = Duration::from_secs(10);

fn subject_of(job: JobId) -> String {
    format!("tender.internal.jobs.{job}")
}

fn usage_subject(row: &StoredTotal) -> String {
    format!("{USAGE_PREFIX}{}:{}", row.user, row.role)
}

fn failed<E: Display>(action: &str) -> impl Fn(E) -> RuntimeError {
    move |cause| RuntimeError::failed(format!("{action} the job log"), cause)
}

/// Repeats an attempt for as long as JetStream may be electing a leader or restarting.
async fn patiently<T, E: Display>(
    action: &str,
    attempt: impl AsyncFn() -> Result<T, E>,
) -> Result<T, RuntimeError> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match attempt().await {
            Err(error) if Instant::now() < deadline => {
                warn!(%error, "cannot {action} the job log yet")
            }
            outcome => return outcome.map_err(failed(action)),
        }
        sleep(RETRY_DELAY).await;
    }
}

/// Makes the log if there is none.
pub async fn make(
    jetstream: &Context,
    replicas: Replicas,
    first_id: JobId,
) -> Result<(), RuntimeError> {
    let config = stream::Config {
        name: STREAM.into(),
        description: Some(format!("{FIRST_ID}{first_id}")),
        subjects: vec![SUBJECTS.into()],
        // Direct reads may come from a replica that is behind.
        allow_direct: false,
        ..stream::Config::default()
    };
    streams::open(jetstream, config, replicas).await.map(drop)
}

enum Tried {
    Written,
    /// Why no try can succeed.
    Never(&'static str),
}

/// The log's one writer. Each append names the sequence before it, so none succeeds after a rival's.
/// One is under way at a time: of two in a pipeline, the second could follow a rival's record.
pub struct JobLog {
    jetstream: Context,
    stream: stream::Stream,
    epoch: Epoch,
    last_sequence: u64,
    recent: Rc<RefCell<Recent>>,
}

impl JobLog {
    /// Takes over the log, and gives all that it holds to `core`.
    pub async fn open<C>(
        jetstream: &Context,
        epoch: Epoch,
        core: &mut Core<C>,
    ) -> Result<Self, RuntimeError> {
        let stream = jetstream.get_stream(STREAM).await.map_err(failed("open"))?;
        let description = stream.cached_info().config.description.as_deref();
        if let Some(first) = description.and_then(|text| text.strip_prefix(FIRST_ID)) {
            core.begin_ids_at(first.parse().map_err(failed("open"))?);
        }
        let last_sequence = stream.cached_info().state.last_sequence;
        let recent = Rc::default();
        let mut log = Self { jetstream: jetstream.clone(), stream, epoch, last_sequence, recent };
        log.check_lease().await?;
        if last_sequence > 0 {
            log.replay(core).await?;
        }
        Ok(log)
    }

    pub fn history(&self) -> History {
        History { stream: self.stream.clone(), recent: self.recent.clone() }
    }

    async fn replay<C>(&self, core: &mut Core<C>) -> Result<(), RuntimeError> {
        let deliver_subject = self.jetstream.client().new_inbox();
        let config = OrderedConfig { deliver_subject, ..OrderedConfig::default() };
        let consumer = self.stream.create_consumer(config).await.map_err(failed("replay"))?;
        let name = consumer.cached_info().name.clone();
        let mut messages = consumer.messages().await.map_err(failed("replay"))?;
        let (mut replay, mut sequence) = (Replay::new(core), 0);
        while sequence < self.last_sequence {
            let next = timeout(REPLAY_PATIENCE, messages.next()).await.map_err(failed("replay"))?;
            let next = next.ok_or("it ended early").map_err(failed("replay"))?;
            let message = next.map_err(failed("replay"))?;
            sequence = message.info().map_err(failed("replay"))?.stream_sequence;
            replay.take(sequence, &message.subject, &message.payload)?;
        }
        replay.finish();
        if let Err(error) = self.stream.delete_consumer(&name).await {
            debug!(%error, "the replay's consumer is left to expire");
        }
        Ok(())
    }

    /// After an error the log may or may not hold the entries, and must be opened again.
    pub async fn append(&mut self, job: JobId, entries: &[Entry]) -> Result<(), RuntimeError> {
        self.append_to(&subject_of(job), Some(job), entries).await
    }

    /// Fails if another writer has opened the log since.
    pub async fn check_lease(&mut self) -> Result<(), RuntimeError> {
        self.append_to::<Entry>(OPENED, None, &[]).await?;
        let earlier_fences = self.stream.purge().filter(OPENED).sequence(self.last_sequence);
        if let Err(error) = earlier_fences.await {
            warn!(%error, "empty records stay in the job log until the next session");
        }
        Ok(())
    }

    pub async fn append_usage(&mut self, row: &StoredTotal) -> Result<(), RuntimeError> {
        self.append_to(&usage_subject(row), None, &[row]).await
    }

    pub async fn append_removal(&mut self, removal: &Removal) -> Result<(), RuntimeError> {
        self.append_to(REMOVALS, None, &[removal]).await
    }

    /// Writes an ended job's first record again without its secrets, and has the old one overwritten.
    pub async fn erase(&mut self, job: JobId) -> Result<(), RuntimeError> {
        let subject = subject_of(job);
        let read = async || self.stream.get_first_raw_message_by_subject(&subject, 1).await;
        let first = patiently("read", read).await?;
        let mut entries: Vec<Entry> = record::decode(first.sequence, &first.payload)?;
        let Some(Entry { change: Change::Submitted(submission), .. }) = entries.first_mut() else {
            return Ok(());
        };
        erase_secrets(&mut submission.spec);
        let replacement = record::encode_replacement(self.epoch, first.sequence, &entries)?;
        self.append_record(&subject, Some(job), replacement).await?;
        let remove = async || match self.stream.get_raw_message(first.sequence).await {
            Err(error) if error.kind() == RawMessageErrorKind::NoMessageFound => Ok(()),
            _ => self.stream.delete_message(first.sequence).await.map(drop),
        };
        patiently("erase a record of", remove).await
    }

    async fn append_to<T: Serialize>(
        &mut self,
        subject: &str,
        job: Option<JobId>,
        entries: &[T],
    ) -> Result<(), RuntimeError> {
        for payload in record::encode(self.epoch, entries)? {
            self.append_record(subject, job, payload).await?;
        }
        Ok(())
    }

    async fn append_record(
        &mut self,
        subject: &str,
        job: Option<JobId>,
        payload: Bytes,
    ) -> Result<(), RuntimeError> {
        let write = async || {
            let tried = timeout(ANSWER_PATIENCE, self.try_write(subject, &payload)).await;
            let silence = |_| format!("JetStream did not answer within {ANSWER_PATIENCE:?}").into();
            write_failures::note(STREAM, tried.map_err(silence).flatten())
        };
        if let Tried::Never(cause) = patiently("append to", write).await? {
            return Err(failed("append to")(cause));
        }
        self.last_sequence += 1;
        self.recent.borrow_mut().push(self.last_sequence, job, payload);
        Ok(())
    }

    /// After an error it is worth trying again.
    async fn try_write(&self, subject: &str, payload: &Bytes) -> Result<Tried, async_nats::Error> {
        const TAKEN: Tried = Tried::Never("another server has written to it");
        const LOST: Tried = Tried::Never("JetStream has lost it, and the jobs in it");
        let message = PublishMessage::build()
            .payload(payload.clone())
            .expected_last_sequence(self.last_sequence);
        let sent = self.jetstream.send_publish(subject.to_owned(), message);
        let error = match async { sent.await?.await }.await {
            Ok(ack) if ack.sequence == self.last_sequence + 1 => return Ok(Tried::Written),
            Ok(_) => return Ok(TAKEN),
            Err(error) => error,
        };
        match error.kind() {
            // What stands in the way may be an earlier try whose acknowledgement was lost.
            PublishErrorKind::WrongLastSequence => {
                match self.stream.get_raw_message(self.last_sequence + 1).await {
                    Ok(found) if found.subject.as_str() == subject && found.payload == payload => {
                        Ok(Tried::Written)
                    }
                    Err(error) if error.kind() != RawMessageErrorKind::NoMessageFound => {
                        Err(error.into())
                    }
                    _ => Ok(TAKEN),
                }
            }
            PublishErrorKind::StreamNotFound
                if streams::find(&self.jetstream, STREAM).await?.is_none() =>
            {
                Ok(LOST)
            }
            _ => Err(error.into()),
        }
    }
}
