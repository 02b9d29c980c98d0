//! What the relay does for each request.

use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use bus_schema::v1::Recipients;
use nix::sys::signal::Signal;
use tender_host::HostError;
use tender_host::error::During;

use super::attached::AttachedStep;
use super::feed::Feed;
use super::news::News;
use super::{LAST_READER_PATIENCE, Relay, log, warning};
use crate::relay::{self, Answer, Request};
use crate::wire;

const MAX_WAITING: usize = 384;
const LONGEST_WAIT: Duration = Duration::from_secs(5);
/// Only Tender's own processes can connect, and they send and read without pause.
const PEER_PATIENCE: Duration = Duration::from_secs(1);
/// For the callers of steps to hear how those ended.
const LINGER: Duration = Duration::from_secs(1);

pub(super) struct Waiting {
    stream: UnixStream,
    request: Request,
    bytes: Vec<u8>,
    pub until: Instant,
}

impl Waiting {
    fn reply(&self, answer: &Answer, bytes: &[u8]) {
        match relay::send(&self.stream, answer, bytes) {
            Err(error) if !wire::is_hangup(&error) => log(HostError::os("answer", error)),
            _ => {}
        }
    }
}

impl Relay<'_> {
    pub(super) fn accept(&mut self) -> io::Result<()> {
        let stream = match self.listener.accept() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
            other => other?.0,
        };
        stream.set_read_timeout(Some(PEER_PATIENCE))?;
        stream.set_write_timeout(Some(PEER_PATIENCE))?;
        let Some(request) = wire::read::<Request>(&mut &stream)? else { return Ok(()) };
        // Then the stream stays open for the launcher's next order.
        let has_bytes = request != Request::StandBy;
        let bytes = if has_bytes { relay::receive_bytes(&stream)? } else { Vec::new() };
        let now = Instant::now();
        if let Request::Close { step } = &request {
            let is_its_start = |it: &mut Waiting| matches!(&it.request, Request::StartStep(spec) if spec.asked.exec == *step);
            // Or it would get its share later, with nobody to give that back.
            for start in self.waiting.extract_if(.., is_its_start) {
                start.reply(&Answer::Gone, &[]);
            }
        }
        if matches!(request, Request::Finish | Request::StandBy) {
            self.finish();
            self.stands_by = request == Request::StandBy;
            self.launcher = Some(stream);
        } else {
            let has_room = self.waiting.len() < MAX_WAITING;
            let wait = if has_room { request.wait().min(LONGEST_WAIT) } else { Duration::ZERO };
            self.waiting.push(Waiting { stream, request, bytes, until: now + wait });
        }
        Ok(())
    }

    /// Nothing of the task is left.
    pub(super) fn finish(&mut self) {
        self.steps.by_name.values().for_each(AttachedStep::kill);
        self.finish_by.get_or_insert(Instant::now() + LINGER);
    }

    pub(super) fn answer_waiting(&mut self) {
        for waiting in std::mem::take(&mut self.waiting) {
            let Some((answer, bytes)) = self.answer(&waiting) else {
                self.waiting.push(waiting);
                continue;
            };
            waiting.reply(&answer, &bytes);
        }
    }

    fn answer(&mut self, waiting: &Waiting) -> Option<(Answer, Vec<u8>)> {
        let may_wait = Instant::now() < waiting.until;
        let answer = match &waiting.request {
            Request::Write { step, task, channel, offset, end, .. } => {
                match self.feed_of(step.as_ref(), *task, *channel) {
                    Some(feed) => feed.offer(*offset, &waiting.bytes, *end, may_wait)?,
                    None => Answer::Gone,
                }
            }
            Request::Resize { step, size } => {
                self.feed_of(step.as_ref(), 0, false).map_or(Answer::Gone, |it| it.resize(*size))
            }
            Request::Read { step, offsets, .. } => {
                return self.read(
                    step,
                    may_wait,
                    |it| it.give_up_output(*offsets),
                    News::as_output,
                );
            }
            Request::ReadStep { step, cursor, .. } => {
                return self.read(step, may_wait, |it| it.give_up_events(*cursor), News::as_events);
            }
            Request::Pass { stream, offset, .. } => {
                self.reader_heard = self.reader_heard.map(|_| Instant::now());
                match self.outputs.get_mut(*stream).and_then(|output| output.pass(*offset)) {
                    Some(bytes) if bytes.is_empty() && may_wait => return None,
                    Some(bytes) => {
                        return Some((
                            Answer::Output { stdout_bytes: bytes.len(), outcome: None },
                            bytes,
                        ));
                    }
                    None => Answer::Done,
                }
            }
            Request::StartStep(_)
            | Request::Connect { .. }
            | Request::Signal { .. }
            | Request::Measure
                if self.finish_by.is_some() =>
            {
                Answer::Gone
            }
            Request::StartStep(spec) => match self.steps.start(self.task, spec) {
                Answer::Waits(_) if may_wait => return None,
                answer => answer,
            },
            Request::NumberStep => self.steps.next_number(),
            Request::Connect { step, port } => self.steps.connect(self.task, step, *port),
            Request::Screen { .. } if !self.feed.is_terminal() => {
                Answer::Invalid("the task has no terminal".into())
            }
            Request::Screen { offset, .. } => {
                let (offset, bytes) = self.outputs[0].tail_from(*offset);
                return (!bytes.is_empty() || !may_wait)
                    .then_some((Answer::Shown { offset }, bytes));
            }
            Request::Signal { signal, to, step } => (self.signal(*signal, *to, step.as_deref()))
                .unwrap_or_else(|error| Answer::Invalid(error.to_string())),
            Request::Measure => self.measure().unwrap_or_else(|it| Answer::Invalid(it.to_string())),
            Request::Extend { left } => {
                self.extend(*left);
                Answer::Done
            }
            Request::Close { step } => {
                self.steps.close(step);
                Answer::Done
            }
            Request::Terminating => {
                self.is_terminating = true;
                self.reader_patience = LAST_READER_PATIENCE;
                if self.feed.is_terminal() {
                    self.feed.end();
                }
                Answer::Done
            }
            Request::Preempted => {
                self.warn_at = None;
                self.warn_or_terminate().unwrap_or_else(log);
                Answer::Done
            }
            Request::Finish | Request::StandBy => Answer::Done,
        };
        Some((answer, Vec::new()))
    }

    fn read(
        &mut self,
        step: &str,
        may_wait: bool,
        give_up: impl FnOnce(&mut News) -> Result<(), String>,
        tell: fn(&News) -> (Answer, Vec<u8>),
    ) -> Option<(Answer, Vec<u8>)> {
        let Some(step) = self.steps.named(step) else { return Some((Answer::Gone, Vec::new())) };
        if let Err(problem) = give_up(&mut step.news) {
            return Some((Answer::Invalid(problem), Vec::new()));
        }
        step.gather(self.buffer);
        (!step.news.is_empty() || !may_wait).then(|| tell(&step.news))
    }

    fn signal(
        &mut self,
        number: i32,
        to: Option<Recipients>,
        step: Option<&str>,
    ) -> Result<Answer, HostError> {
        let signal = Signal::try_from(number).during("send a signal to the task")?;
        match step.map(|name| self.steps.named(name)) {
            Some(None) => return Ok(Answer::Gone),
            // The step has had this one, and its caller merely passes its own on.
            Some(Some(_)) if self.is_terminating && signal == Signal::SIGTERM => {}
            Some(Some(step)) => step.signal_tasks(signal)?,
            None => {
                let warning = self.task.spec.process.warning.as_ref();
                self.is_warned |= warning.is_some_and(|it| it.signal.number() == number);
                warning::send_asked(&self.task, self.recipients(to)?, signal)?;
            }
        }
        Ok(Answer::Done)
    }

    fn measure(&self) -> Result<Answer, HostError> {
        let Some(cgroup) = self.task.first.cgroup else {
            return Ok(Answer::Invalid(
                "its agent does not isolate tasks, so it cannot measure them".into(),
            ));
        };
        let mut signs = None;
        if !self.task.spec.allocation.gpus.is_empty() {
            let written = self.outputs.iter().map(|output| output.written).sum();
            signs = Some((tender_host::process::signs(&cgroup.members()?)?, written));
        }
        Ok(match cgroup.usage()?.cpu_time.zip(cgroup.memory_in_use()?) {
            Some((cpu_time, memory_bytes)) => Answer::Measured { cpu_time, memory_bytes, signs },
            None => Answer::Gone,
        })
    }

    fn feed_of(&mut self, step: Option<&String>, task: u32, channel: bool) -> Option<&mut Feed> {
        let Some(step) = step else {
            // A terminal that was launched with nobody at it stays when whoever attached has gone.
            let process = &self.task.spec.process;
            self.writer_heard = (process.stdin || process.live_output).then(Instant::now);
            return Some(&mut self.feed).filter(|_| task == 0 && !channel);
        };
        Some(
            &mut self.steps.named(step)?.members.get_mut(task as usize)?.feeds
                [usize::from(channel)],
        )
    }
}
