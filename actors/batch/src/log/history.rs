//! Reading and removing what the log holds of one job. Attempts that have ended live only there.

use async_nats::jetstream::stream::{LastRawMessageErrorKind, Stream};
use bus_schema::v1::{Code, JobId, JobRow, Problem, Progress, UsageRow};
use tender_runtime::RuntimeError;

use super::{failed, record, subject_of, usage_subject};
use crate::core::{Change, Cursor, Entry};

/// With the record that crosses it, this stays within one message.
const PAGE_BYTES: usize = 256 * 1024;
const RECORDS_PER_PAGE: usize = 256;

pub struct History(pub(super) Stream);

impl History {
    /// The next page of a job of which `logged` attempts are stored.
    pub async fn read(
        &self,
        job: JobRow,
        mut at: Cursor,
        logged: u64,
    ) -> Result<Progress, Problem> {
        let (mut attempts, mut bytes) = (Vec::new(), 0);
        for _ in 0..RECORDS_PER_PAGE {
            if at.attempts >= logged || bytes >= PAGE_BYTES {
                break;
            }
            let next = self.0.raw_message_builder().sequence(at.sequence.saturating_add(1));
            let message = match next.next_by_subject(subject_of(job.id)).send().await {
                Ok(message) => message,
                Err(error) if error.kind() == LastRawMessageErrorKind::NoMessageFound => {
                    let message = format!("the log of job {} has nothing past that cursor", job.id);
                    return Err(Problem::new(Code::NotFound, message));
                }
                Err(error) => return Err(unavailable(failed("read")(error))),
            };
            bytes += message.payload.len();
            at.sequence = message.sequence;
            for entry in
                record::decode::<Entry>(at.sequence, &message.payload).map_err(unavailable)?
            {
                if let Change::Attempt(attempt) = entry.change {
                    at.attempts += 1;
                    attempts.push(*attempt);
                }
            }
        }
        let mut progress = Progress::new(job, at.to_string());
        (progress.attempts, progress.more) = (attempts, at.attempts < logged);
        Ok(progress)
    }

    pub async fn forget(&self, job: JobId) -> Result<(), RuntimeError> {
        self.0.purge().filter(subject_of(job)).await.map(drop).map_err(failed("remove a job from"))
    }

    pub async fn forget_earlier_usage(&self, row: &UsageRow) -> Result<(), RuntimeError> {
        // By sequence, so that it removes the same whenever a replica carries it out.
        let subject = usage_subject(row);
        let last =
            self.0.get_last_raw_message_by_subject(&subject).await.map_err(failed("tidy"))?;
        let earlier = self.0.purge().filter(subject).sequence(last.sequence);
        earlier.await.map(drop).map_err(failed("tidy"))
    }
}

fn unavailable(error: RuntimeError) -> Problem {
    Problem::new(Code::Unavailable, error.to_string())
}
