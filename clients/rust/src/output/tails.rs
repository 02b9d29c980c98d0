//! Which logs to read next, and what to make of the answers. It does no I/O.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use bus_schema::AgentName;
use bus_schema::v1::{
    Attempt, Code, LogChunk, MAX_LOG_CHUNK_BYTES, Problem, ReadLog, Reason, Stream,
};
use tokio::time::Instant;

use super::Output;
use super::lines::Lines;
use crate::Error;
use crate::jobs::POLL_MS;

/// Reads under way, and ended attempts whose logs are being read.
pub const AT_ONCE: usize = 64;
/// Of answers that wait for their turn. Any more are asked for again.
const MAX_EARLY: usize = 2 * AT_ONCE;
/// With more live attempts than this, waiting reads would leave no room for the others.
const MAX_WAITED_FOR: usize = AT_ONCE / 3;
/// Most tasks of a big array end within this, and their ends tell whether they wrote anything.
const FIRST_READ_DELAY: Duration = Duration::from_millis(200);
const POLL_PAUSE: Duration = Duration::from_millis(250);
const POLL_PAUSE_PER_ATTEMPT: Duration = Duration::from_millis(2);
/// For the agent of an ended attempt: long enough for it to restart, when following.
const AGENT_PATIENCE: (Duration, Duration) = (Duration::from_secs(60), Duration::from_secs(2));
const STREAMS: [Stream; 2] = [Stream::Stdout, Stream::Stderr];

/// A launch, and a position in [`STREAMS`].
pub type TailId = (String, usize);

#[derive(Debug, Default)]
struct Tail {
    offset: u64,
    lines: Lines,
    /// Set while it is in the schedule.
    turn: Option<(Instant, u64)>,
    asked_at: Option<Instant>,
    /// A read has reached the end of what there was.
    is_current: bool,
    /// Why its agent cannot give the rest, which is then asked of the servers.
    agents_error: Option<Error>,
    done: bool,
}

#[derive(Debug)]
struct Followed {
    attempt: Attempt,
    agent: AgentName,
    tails: [Tail; 2],
    /// It had started and was lost with its agent, so only that agent knows how much it wrote.
    is_unmeasured: bool,
    /// Its place among the starts and ends: that of its end, once it has one.
    place: u64,
}

#[derive(Debug, Default)]
pub struct Tails {
    /// Whether to wait for what live attempts have yet to write.
    pub follow: bool,
    /// As in [`ReadLog`].
    pub live: bool,
    /// Whether the job has several tasks, whose output is mixed.
    pub mixed: bool,
    /// Until each log has been read to its present end, no read waits.
    pub is_catching_up: bool,
    /// No more reads are planned.
    pub is_sated: bool,
    pub ready: VecDeque<Output>,
    launches: BTreeMap<String, Followed>,
    schedule: BTreeSet<((Instant, u64), TailId)>,
    turns: u64,
    places: u64,
    /// The places of the ended attempts whose output is not yet out. All later output waits for theirs.
    ended: BTreeSet<u64>,
    /// Answers that wait so.
    early: Vec<(TailId, Result<LogChunk, Error>)>,
    silent_since: BTreeMap<AgentName, Instant>,
}

impl Tails {
    pub fn new(follow: bool) -> Self {
        Self { follow, ..Self::default() }
    }

    /// A single task's next attempt waits until the last one's output is out.
    pub fn has_room(&self) -> bool {
        self.ended.len() < if self.mixed { AT_ONCE } else { 1 }
    }

    /// It says so once.
    pub fn has_just_caught_up(&mut self) -> bool {
        let mut tails = self.launches.values().flat_map(|followed| &followed.tails);
        let has = self.is_catching_up && tails.all(|tail| tail.done || tail.is_current);
        self.is_catching_up &= !has;
        has
    }

    /// The attempt's index, if this log is to be read from the copy that the servers keep.
    pub fn kept_at(&self, (launch, stream): &TailId) -> Option<u32> {
        let followed = self.launches.get(launch)?;
        followed.tails[*stream].agents_error.as_ref().map(|_| followed.attempt.index)
    }

    pub fn next_due(&self) -> Option<Instant> {
        self.schedule.first().map(|((due, _), _)| *due)
    }

    pub fn on_attempt(&mut self, now: Instant, attempt: Attempt) {
        let has_ended = attempt.verdict.is_some();
        if !has_ended {
            self.ready.push_back(Output::Started(attempt.clone()));
        }
        // The end of an attempt that was lost need not name its launch.
        let same = |known: &Attempt| (known.index, known.number) == (attempt.index, attempt.number);
        let started_as = || {
            let mut live = self.launches.iter().filter(|(_, it)| it.attempt.verdict.is_none());
            live.find(|(_, it)| same(&it.attempt)).map(|(launch, _)| launch.clone())
        };
        let launch = attempt.launch.clone().or_else(started_as);
        let known = launch.as_ref().and_then(|launch| self.launches.remove(launch));
        let agent = known.as_ref().map(|it| it.agent.clone()).or(attempt.agent.clone());
        let (Some(launch), Some(agent)) = (launch, agent) else {
            return self.ready.extend(has_ended.then_some(Output::Ended(attempt)));
        };
        let is_new = known.is_none();
        // The live reader has had all that there was to hear.
        let is_unmeasured = !is_new && !self.live && attempt.reason == Some(Reason::AgentLost);
        let tails = known.map(|it| it.tails).unwrap_or_default();
        let is_idle = tails.each_ref().map(|tail| is_new || tail.turn.is_some());
        self.places += 1;
        self.launches.insert(
            launch.clone(),
            Followed { attempt, agent, tails, is_unmeasured, place: self.places },
        );
        self.ended.extend(has_ended.then_some(self.places));
        let delay = self.follow && self.mixed && !has_ended;
        for stream in (0..STREAMS.len()).filter(|&stream| is_idle[stream]) {
            self.plan((launch.clone(), stream), if delay { now + FIRST_READ_DELAY } else { now });
        }
        self.retire(&launch);
        self.release(now);
    }

    /// Takes the next read that is due out of the schedule.
    pub fn next_read(&mut self, now: Instant) -> Option<(TailId, AgentName, ReadLog)> {
        self.next_due().filter(|&due| due <= now)?;
        let (_, (launch, stream)) = self.schedule.pop_first()?;
        let waits =
            self.follow && self.launches.len().saturating_sub(self.ended.len()) <= MAX_WAITED_FOR;
        let followed = self.launches.get_mut(&launch)?;
        let tail = &mut followed.tails[stream];
        tail.turn = None;
        tail.asked_at = Some(now);
        let mut read = ReadLog::new(launch.clone(), STREAMS[stream]);
        read.offset = tail.offset;
        read.wait_ms = if waits && !self.is_catching_up { POLL_MS } else { 0 };
        read.live = self.live;
        Some(((launch, stream), followed.agent.clone(), read))
    }

    pub fn on_read(&mut self, now: Instant, id: TailId, outcome: Result<LogChunk, Error>) {
        // What it has asked for by then is bounded, and is not asked for again.
        if self.is_sated || self.is_its_turn(&id) || self.early.len() < MAX_EARLY {
            self.early.push((id, outcome));
            self.release(now);
        } else {
            self.plan(id, now + POLL_PAUSE);
        }
    }

    fn is_its_turn(&self, (launch, _): &TailId) -> bool {
        let both = self.launches.get(launch).zip(self.ended.first());
        both.is_none_or(|(followed, &first)| followed.place <= first)
    }

    fn release(&mut self, now: Instant) {
        while let Some(at) = self.early.iter().position(|(id, _)| self.is_its_turn(id)) {
            let (id, outcome) = self.early.remove(at);
            self.take_answer(now, id, outcome);
        }
    }

    fn take_answer(&mut self, now: Instant, id: TailId, outcome: Result<LogChunk, Error>) {
        let pause = POLL_PAUSE.max(POLL_PAUSE_PER_ATTEMPT * self.launches.len() as u32);
        let Some(Followed { attempt, agent, tails, is_unmeasured, .. }) =
            self.launches.get_mut(&id.0)
        else {
            return;
        };
        let (tail, stream, is_live) = (&mut tails[id.1], STREAMS[id.1], attempt.verdict.is_none());
        let asked_at = tail.asked_at.unwrap_or(now);
        let (index, agents_error) = (attempt.index, tail.agents_error.take());
        let due = match (outcome, agents_error) {
            (Err(_), Some(error)) => {
                self.ready.push_back(Output::Missing { index, stream, error });
                None
            }
            (Ok(chunk), Some(error)) => {
                if chunk.offset.is_some() {
                    self.ready.extend(data(index, stream, tail.lines.finish()));
                    self.ready.push_back(Output::Missing { index, stream, error });
                }
                let bytes = if self.mixed { tail.lines.push(&chunk.data) } else { chunk.data };
                self.ready.extend(data(index, stream, bytes));
                None
            }
            (Ok(chunk), None) => {
                self.silent_since.remove(agent);
                let length = chunk.data.len() as u64;
                tail.is_current |= length < MAX_LOG_CHUNK_BYTES;
                tail.offset += length;
                let bytes = if self.mixed { tail.lines.push(&chunk.data) } else { chunk.data };
                self.ready.extend(data(attempt.index, stream, bytes));
                let total = written(attempt, stream);
                if chunk.end && tail.offset < total {
                    let message = format!("{agent} has only {} of its {total} bytes", tail.offset);
                    let error = Problem::new(Code::NotFound, message).into();
                    self.ready.push_back(Output::Missing { index: attempt.index, stream, error });
                }
                let is_caught_up =
                    (*is_unmeasured || (is_live && !self.follow)) && length < MAX_LOG_CHUNK_BYTES;
                let due = if length > 0 { now } else { asked_at + pause };
                (!chunk.end && !is_caught_up).then_some(due)
            }
            (Err(error), None) => {
                let silence = now - *self.silent_since.entry(agent.clone()).or_insert(asked_at);
                let patience = if self.follow && !*is_unmeasured {
                    AGENT_PATIENCE.0
                } else {
                    AGENT_PATIENCE.1
                };
                let may_mend = (is_live && self.follow) || silence < patience;
                let owed = is_live || *is_unmeasured || tail.offset < written(attempt, stream);
                let again = error.is_transient() && may_mend;
                tail.is_current |= is_live;
                if again || !owed {
                    again.then_some(now + pause)
                } else if is_live || *is_unmeasured {
                    self.ready.push_back(Output::Missing { index, stream, error });
                    None
                } else {
                    tail.agents_error = Some(error);
                    Some(now)
                }
            }
        };
        let launch = id.0.clone();
        match due {
            Some(due) => self.plan(id, due),
            None => self.finish(&id),
        }
        self.retire(&launch);
    }

    /// Schedules a tail's next read, unless it is known that there is nothing more.
    fn plan(&mut self, id: TailId, due: Instant) {
        let Some(Followed { attempt, tails, is_unmeasured, .. }) = self.launches.get_mut(&id.0)
        else {
            return;
        };
        let tail = &mut tails[id.1];
        if let Some(turn) = tail.turn.take() {
            self.schedule.remove(&(turn, id.clone()));
        }
        let is_measured = attempt.verdict.is_some() && !*is_unmeasured;
        if self.is_sated || (is_measured && tail.offset >= written(attempt, STREAMS[id.1])) {
            return self.finish(&id);
        }
        self.turns += 1;
        self.schedule.insert((*tail.turn.insert((due, self.turns)), id));
    }

    fn finish(&mut self, (launch, stream): &TailId) {
        if let Some(Followed { attempt, tails, .. }) = self.launches.get_mut(launch) {
            tails[*stream].done = true;
            self.ready.extend(data(attempt.index, STREAMS[*stream], tails[*stream].lines.finish()));
        }
    }

    fn retire(&mut self, launch: &str) {
        let is_over =
            |it: &Followed| it.attempt.verdict.is_some() && it.tails.iter().all(|tail| tail.done);
        if self.launches.get(launch).is_some_and(is_over)
            && let Some(followed) = self.launches.remove(launch)
        {
            self.ended.remove(&followed.place);
            self.ready.push_back(Output::Ended(followed.attempt));
        }
    }
}

fn written(attempt: &Attempt, stream: Stream) -> u64 {
    if stream == Stream::Stdout { attempt.stdout_bytes } else { attempt.stderr_bytes }
}

fn data(index: u32, stream: Stream, bytes: Vec<u8>) -> Option<Output> {
    (!bytes.is_empty()).then_some(Output::Data { index, stream, bytes })
}

#[cfg(test)]
mod tests {
    use bus_schema::v1::{TaskState, Verdict};

    use super::*;

    fn started(index: u32) -> Attempt {
        let mut attempt = Attempt::new(index, 1, TaskState::Running);
        attempt.agent = Some("a".parse().unwrap());
        attempt.launch = Some(format!("l{index}"));
        attempt
    }

    fn ended(index: u32, stdout_bytes: u64) -> Attempt {
        let mut attempt = started(index);
        attempt.verdict = Some(Verdict::Finished);
        attempt.stdout_bytes = stdout_bytes;
        attempt
    }

    fn silence() -> Result<LogChunk, Error> {
        Err(Error::NoAnswer { who: "agent a".into(), cause: "timed out".into() })
    }

    #[test]
    fn a_short_task_that_wrote_nothing_costs_no_read() {
        let (mut tails, now) = (Tails { mixed: true, ..Tails::new(true) }, Instant::now());
        tails.on_attempt(now, started(1));
        assert!(tails.next_read(now).is_none());
        tails.on_attempt(now, ended(1, 0));
        assert_eq!(tails.next_due(), None);
        assert_eq!(tails.ready.back(), Some(&Output::Ended(ended(1, 0))));
    }

    #[test]
    fn an_end_is_told_after_the_output_and_holds_back_the_next_attempt() {
        let (mut tails, now) = (Tails::new(true), Instant::now());
        tails.on_attempt(now, ended(0, 2));
        assert!(!tails.has_room() && tails.ready.is_empty());
        let (id, ..) = tails.next_read(now).unwrap();
        let mut chunk = LogChunk::new();
        chunk.data = b"hi".into();
        tails.on_read(now, id, Ok(chunk));
        let data = Output::Data { index: 0, stream: Stream::Stdout, bytes: b"hi".into() };
        assert_eq!(tails.ready, [data, Output::Ended(ended(0, 2))]);
        assert!(tails.has_room());
    }

    #[test]
    fn attempts_come_in_order_however_their_reads_are_answered() {
        let (mut tails, now) = (Tails { mixed: true, ..Tails::new(false) }, Instant::now());
        for index in 1..=3 {
            tails.on_attempt(now, started(index));
            tails.on_attempt(now, ended(index, 2));
        }
        let reads: Vec<_> = std::iter::from_fn(|| tails.next_read(now)).collect();
        for (id, ..) in reads.into_iter().rev() {
            let mut chunk = LogChunk::new();
            chunk.data = b"x\n".into();
            tails.on_read(now, id, Ok(chunk));
        }
        let indexes = tails.ready.iter().filter_map(|output| match output {
            Output::Data { index, .. } => Some(*index),
            _ => None,
        });
        assert_eq!(indexes.collect::<Vec<_>>(), [1, 2, 3]);
    }

    #[test]
    fn output_on_an_agent_that_stays_away_is_reported_missing() {
        let (mut tails, now) = (Tails::new(true), Instant::now());
        tails.on_attempt(now, ended(0, 2));
        // The last read is of the copy that the servers keep.
        for now in [now, now + AGENT_PATIENCE.0, now + AGENT_PATIENCE.0] {
            assert!(tails.ready.is_empty());
            let (id, ..) = tails.next_read(now).unwrap();
            tails.on_read(now, id, silence());
        }
        assert!(matches!(
            tails.ready.make_contiguous(),
            [Output::Missing { .. }, Output::Ended(_)]
        ));
    }

    #[test]
    fn a_lost_attempt_is_let_go_even_if_its_end_names_no_launch() {
        let (mut tails, now) = (Tails::new(true), Instant::now());
        tails.on_attempt(now, started(0));
        let (id, ..) = tails.next_read(now).unwrap();
        let mut lost = Attempt::new(0, 1, TaskState::Lost);
        lost.verdict = Some(Verdict::Requeue);
        tails.on_attempt(now, lost.clone());
        tails.on_read(now, id, silence());
        assert_eq!((tails.next_due(), tails.ready.back()), (None, Some(&Output::Ended(lost))));
    }
}
