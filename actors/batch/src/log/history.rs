//! Reading and removing what the log holds of one job. Attempts that have ended live only there.

use std::cell::RefCell;
use std::rc::Rc;

use async_nats::jetstream::stream::{LastRawMessageErrorKind, Stream};
use bus_schema::v1::{Code, JobId, JobRow, Problem, Progress};
use bytes::Bytes;
use tender_runtime::RuntimeError;

use super::{REMOVALS, Recent, failed, record, subject_of, usage_subject};
use crate::core::{Change, Cursor, Entry, MAX_REMEMBERED, StoredTotal};

/// With the record that crosses it, this stays within one message.
const PAGE_BYTES: usize = 256 * 1024;
const RECORDS_PER_PAGE: usize = 256;
const MAX_PASSED_OVER: u64 = 4096;

pub struct History {
    pub(super) stream: Stream,
    pub(super) recent: Rc<RefCell<Recent>>,
}

impl History {
    /// The next page of a job of which `logged` attempts are stored.
    pub async fn read(
        &self,
        job: JobRow,
        mut at: Cursor,
        logged: u64,
    ) -> Result<Progress, Problem> {
        let (mut attempts, mut bytes) = (Vec::new(), 0);
        let mut told = 0;
        for records in 0.. {
            let is_full = records >= RECORDS_PER_PAGE || bytes >= PAGE_BYTES;
            if at.attempts >= logged || (is_full && at.attempts >= told) {
                break;
            }
            let (sequence, payload) = match self.next_record(job.id, at.sequence).await {
                // A restore numbers the records anew, so a cursor from before it is found again by its count.
                Err(it)
                    if it.code == Code::NotFound
                        && records == 0
                        && at.attempts <= MAX_PASSED_OVER =>
                {
                    told = std::mem::take(&mut at).attempts;
                    continue;
                }
                found => found?,
            };
            bytes += payload.len();
            at.sequence = sequence;
            for entry in record::decode::<Entry>(sequence, &payload).map_err(unavailable)? {
                if let Change::Attempt(mut attempt) = entry.change {
                    attempt.at_ms = Some(entry.at_ms.0);
                    at.attempts += 1;
                    attempts.extend((at.attempts > told).then_some(*attempt));
                }
            }
        }
        let mut progress = Progress::new(job, at.to_string());
        progress.attempts = attempts;
        progress.more = at.attempts < logged;
        Ok(progress)
    }

    async fn next_record(&self, job: JobId, after: u64) -> Result<(u64, Bytes), Problem> {
        if let Some(record) = self.recent.borrow().next(job, after) {
            return Ok(record);
        }
        let next = self.stream.raw_message_builder().sequence(after.saturating_add(1));
        match next.next_by_subject(subject_of(job)).send().await {
            Ok(message) => Ok((message.sequence, message.payload)),
            Err(error) if error.kind() == LastRawMessageErrorKind::NoMessageFound => {
                let message = format!("the log of job {job} has nothing past that cursor");
                Err(Problem::new(Code::NotFound, message))
            }
            Err(error) => Err(unavailable(failed("read")(error))),
        }
    }

    pub async fn forget(&self, job: JobId) -> Result<(), RuntimeError> {
        // Its submission goes first, wherever it is. Left alone, that would be a job to run.
        let action = failed("remove a job from");
        let last =
            self.stream.get_last_raw_message_by_subject(&subject_of(job)).await.map_err(action)?;
        if record::decode_with_origin::<Entry>(last.sequence, &last.payload)?.0.is_some() {
            self.stream.delete_message(last.sequence).await.map_err(failed("remove a job from"))?;
        }
        self.stream
            .purge()
            .filter(subject_of(job))
            .await
            .map(drop)
            .map_err(failed("remove a job from"))
    }

    pub async fn forget_earlier_removals(&self) -> Result<(), RuntimeError> {
        let earlier = self.stream.purge().filter(REMOVALS).keep(MAX_REMEMBERED as u64);
        earlier.await.map(drop).map_err(failed("tidy"))
    }

    pub async fn forget_earlier_usage(&self, row: &StoredTotal) -> Result<(), RuntimeError> {
        // By sequence, so that it removes the same whenever a replica carries it out.
        let subject = usage_subject(row);
        let last =
            self.stream.get_last_raw_message_by_subject(&subject).await.map_err(failed("tidy"))?;
        let earlier = self.stream.purge().filter(subject).sequence(last.sequence);
        earlier.await.map(drop).map_err(failed("tidy"))
    }
}

fn unavailable(error: RuntimeError) -> Problem {
    Problem::new(Code::Unavailable, error.to_string())
}
