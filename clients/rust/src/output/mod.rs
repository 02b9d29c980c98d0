//! A job's output, gathered from the agents of all its attempts.

mod lines;
mod tails;

use std::collections::VecDeque;

use bus_schema::v1::{Attempt, Follow, JobId, JobRow, LogChunk, Progress, ReadKept, Stream};
use futures_util::future::{BoxFuture, OptionFuture};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::time::{Instant, sleep_until};

use crate::jobs::{OUTAGE_PATIENCE, POLL_MS};
use crate::{Client, Error};
use tails::{AT_ONCE, TailId, Tails};

#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Output {
    Started(Attempt),
    /// Byte for byte if the job has one task, and in whole lines if it has several.
    Data {
        index: u32,
        stream: Stream,
        bytes: Vec<u8>,
    },
    /// It comes after all of that attempt's output.
    Ended(Attempt),
    /// The rest of this log cannot be read, or only its end, which then follows.
    Missing {
        index: u32,
        stream: Stream,
        error: Error,
    },
    /// The cluster has stopped answering. It is asked again for ten minutes.
    Outage(Error),
    /// All that had been written when the reading began is out. Only [`JobOutput::marking_the_past`] has it.
    CaughtUp,
}

/// It reads only as fast as [`JobOutput::next`] is called, and a slow reader loses nothing.
pub struct JobOutput {
    client: Client,
    follow: Follow,
    job: Option<JobRow>,
    /// No more attempts will be asked for.
    is_told: bool,
    only_index: Option<u32>,
    /// Every attempt that there was at first has been asked for.
    knows_the_past: bool,
    outage_since: Option<Instant>,
    progress: Option<BoxFuture<'static, Result<Progress, Error>>>,
    attempts: VecDeque<Attempt>,
    tails: Tails,
    reads: FuturesUnordered<BoxFuture<'static, (TailId, Result<LogChunk, Error>)>>,
}

impl Client {
    /// The job's output from its beginning: with `follow` until the job ends, and otherwise up to now.
    pub fn output(&self, job: JobId, follow: bool) -> JobOutput {
        let mut request = Follow::new(job);
        request.wait_ms = if follow { POLL_MS } else { 0 };
        JobOutput {
            client: self.clone(),
            follow: request,
            job: None,
            is_told: false,
            only_index: None,
            knows_the_past: false,
            outage_since: None,
            progress: None,
            attempts: VecDeque::new(),
            tails: Tails::new(follow),
            reads: FuturesUnordered::new(),
        }
    }
}

impl JobOutput {
    /// For the one reader of a job with `live_output`, which also gets what agents cannot store.
    #[must_use]
    pub fn live(mut self) -> Self {
        self.tails.live = true;
        self
    }

    /// Only the output of this index, byte for byte.
    #[must_use]
    pub fn of_index(mut self, index: Option<u32>) -> Self {
        self.only_index = index;
        self
    }

    /// Adds one [`Output::CaughtUp`].
    #[must_use]
    pub fn marking_the_past(mut self) -> Self {
        self.tails.is_catching_up = true;
        self
    }

    /// From here on it tells only of starts and ends, and of what it has already asked for.
    pub fn skip_data(&mut self) {
        self.tails.is_sated = true;
    }

    /// The job as it was last seen.
    pub fn job(&self) -> Option<&JobRow> {
        self.job.as_ref()
    }

    /// `None` at the end. Dropping the future loses nothing.
    pub async fn next(&mut self) -> Result<Option<Output>, Error> {
        loop {
            if let Some(output) = self.tails.ready.pop_front() {
                return Ok(Some(output));
            }
            self.start_requests();
            if !self.tails.ready.is_empty() {
                continue;
            }
            if self.knows_the_past && self.attempts.is_empty() && self.tails.has_just_caught_up() {
                return Ok(Some(Output::CaughtUp));
            }
            let due = self.tails.next_due().filter(|_| self.reads.len() < AT_ONCE);
            tokio::select! {
                Some((id, outcome)) = self.reads.next() => self.tails.on_read(Instant::now(), id, outcome),
                Some(outcome) = OptionFuture::from(self.progress.as_mut()) => self.on_progress(outcome)?,
                Some(()) = OptionFuture::from(due.map(sleep_until)) => {}
                else => return Ok(None),
            }
        }
    }

    fn start_requests(&mut self) {
        let now = Instant::now();
        while self.tails.has_room()
            && let Some(attempt) = self.attempts.pop_front()
        {
            self.tails.on_attempt(now, attempt);
        }
        if self.attempts.is_empty() && self.progress.is_none() && !self.is_told {
            let (client, mut follow) = (self.client.clone(), self.follow.clone());
            if self.tails.is_catching_up && !self.knows_the_past {
                follow.wait_ms = 0;
            }
            self.progress = Some(async move { client.follow(&follow).await }.boxed());
        }
        while self.reads.len() < AT_ONCE
            && let Some((id, agent, read)) = self.tails.next_read(now)
        {
            let (client, job, kept_at) =
                (self.client.clone(), self.follow.id, self.tails.kept_at(&id));
            let reading = async move {
                let Some(index) = kept_at else {
                    return (id, client.read_log(&agent, &read).await);
                };
                let mut kept = ReadKept::new(job, index, read.launch, read.stream);
                kept.offset = read.offset;
                (id, client.read_kept(&kept).await)
            };
            self.reads.push(reading.boxed());
        }
    }

    fn on_progress(&mut self, outcome: Result<Progress, Error>) -> Result<(), Error> {
        self.progress = None;
        let progress = match (outcome, self.outage_since) {
            (Ok(progress), _) => progress,
            (Err(error), _) if !error.is_transient() || !self.tails.follow => return Err(error),
            (Err(error), Some(since)) if since.elapsed() > OUTAGE_PATIENCE => return Err(error),
            (Err(_), Some(_)) => return Ok(()),
            (Err(error), None) => {
                self.outage_since = Some(Instant::now());
                self.tails.ready.push_back(Output::Outage(error));
                return Ok(());
            }
        };
        self.outage_since = None;
        self.is_told = !progress.more && (progress.job.state.is_final() || !self.tails.follow);
        self.tails.mixed = progress.job.tasks.total > 1 && self.only_index.is_none();
        self.knows_the_past |= !progress.more;
        self.follow.cursor = Some(progress.cursor);
        let is_wanted = |it: &Attempt| self.only_index.is_none_or(|index| index == it.index);
        self.attempts.extend(progress.attempts.into_iter().filter(is_wanted));
        self.job = Some(progress.job);
        Ok(())
    }
}
