//! What the relay does for each request.

use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use tender_host::HostError;

use super::attached::AttachedStep;
use super::feed::Feed;
use super::{LAST_READER_PATIENCE, Relay, Task, log};
use crate::relay::{self, Answer, Request};
use crate::wire;

const MAX_STEPS: usize = 16;
const MAX_CONNECTIONS: usize = 32;
const MAX_WAITING: usize = 4 * (MAX_STEPS + MAX_CONNECTIONS);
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

impl Relay<'_> {
    pub(super) fn accept(&mut self) -> io::Result<()> {
        let stream = match self.listener.accept() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(()),
            other => other?.0,
        };
        stream.set_read_timeout(Some(PEER_PATIENCE))?;
        stream.set_write_timeout(Some(PEER_PATIENCE))?;
        let Some((request, bytes)) = relay::receive::<Request>(&stream)? else { return Ok(()) };
        let now = Instant::now();
        if request == Request::Finish {
            self.finish();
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
        self.steps.values().for_each(AttachedStep::kill);
        self.finish_by.get_or_insert(Instant::now() + LINGER);
    }

    pub(super) fn answer_waiting(&mut self) {
        for waiting in std::mem::take(&mut self.waiting) {
            let Some((answer, bytes)) = self.answer(&waiting) else {
                self.waiting.push(waiting);
                continue;
            };
            match relay::send(&waiting.stream, &answer, &bytes) {
                Err(error) if !wire::is_hangup(&error) => log(HostError::os("answer", error)),
                _ => {}
            }
        }
    }

    fn answer(&mut self, waiting: &Waiting) -> Option<(Answer, Vec<u8>)> {
        let may_wait = Instant::now() < waiting.until;
        let answer = match &waiting.request {
            Request::Write { step, offset, end, .. } => match self.feed_of(step.as_ref()) {
                Some(feed) => feed.offer(*offset, &waiting.bytes, *end, may_wait)?,
                None => Answer::Gone,
            },
            Request::Resize { step, size } => {
                self.feed_of(step.as_ref()).map_or(Answer::Gone, |feed| feed.resize(*size))
            }
            Request::Read { step, offsets, .. } => {
                match self.steps.get_mut(step).and_then(AttachedStep::hear_caller) {
                    Some(step) => return step.read(*offsets, may_wait, &mut self.buffer),
                    None => Answer::Gone,
                }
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
            Request::StartStep { step, command, env, pty } => self.start(step, false, |task| {
                AttachedStep::start(task, &task.spec.process.later_step(command, env, *pty))
                    .map(Some)
            }),
            Request::Connect { step, port } => {
                self.start(step, true, |task| AttachedStep::connect(task, *port))
            }
            Request::Screen { .. } if !self.feed.is_terminal() => {
                Answer::Invalid("the task has no terminal".into())
            }
            Request::Screen { offset, .. } => {
                let (offset, bytes) = self.outputs[0].tail_from(*offset);
                return (!bytes.is_empty() || !may_wait)
                    .then_some((Answer::Shown { offset }, bytes));
            }
            Request::Signal { .. } | Request::Measure if self.finish_by.is_some() => Answer::Gone,
            Request::Signal { signal } => super::warning::send_asked(&self.task, *signal)
                .map_or_else(|error| Answer::Invalid(error.to_string()), |()| Answer::Done),
            Request::Measure => self.measure().unwrap_or_else(|it| Answer::Invalid(it.to_string())),
            Request::Extend { left } => {
                self.extend(*left);
                Answer::Done
            }
            Request::Close { step } => {
                self.steps
                    .get_mut(step)
                    .and_then(AttachedStep::hear_caller)
                    .into_iter()
                    .for_each(AttachedStep::hang_up);
                Answer::Done
            }
            Request::Terminating => {
                self.reader_patience = LAST_READER_PATIENCE;
                if self.feed.is_terminal() {
                    self.feed.end();
                }
                Answer::Done
            }
            Request::Preempted => {
                self.warn_at = None;
                super::warning::send_or_terminate(&self.task).unwrap_or_else(log);
                Answer::Done
            }
            Request::Finish => Answer::Done,
        };
        Some((answer, Vec::new()))
    }

    fn start(
        &mut self,
        name: &str,
        is_connection: bool,
        start: impl FnOnce(Task) -> Result<Option<AttachedStep>, HostError>,
    ) -> Answer {
        let alike = self.steps.values().filter(|it| it.is_connection() == is_connection).count();
        match is_connection {
            _ if self.steps.contains_key(name) => Answer::Done,
            _ if self.finish_by.is_some() => Answer::Gone,
            false if alike >= MAX_STEPS => {
                Answer::Busy(format!("{MAX_STEPS} commands are running in the task: end one"))
            }
            true if alike >= MAX_CONNECTIONS => Answer::Busy(format!(
                "{MAX_CONNECTIONS} connections to the task are open: close one"
            )),
            _ => match start(self.task) {
                Ok(None) => Answer::NotNow("the port takes no more connections just now".into()),
                Ok(Some(started)) => {
                    self.steps.insert(name.to_owned(), started);
                    Answer::Done
                }
                Err(error) => Answer::Invalid(error.to_string()),
            },
        }
    }

    fn measure(&self) -> Result<Answer, HostError> {
        let Some(cgroup) = self.task.first.cgroup else {
            return Ok(Answer::Invalid(
                "its agent does not isolate tasks, so it cannot measure them".into(),
            ));
        };
        Ok(match cgroup.usage()?.cpu_time.zip(cgroup.memory_in_use()?) {
            Some((cpu_time, memory_bytes)) => Answer::Measured { cpu_time, memory_bytes },
            None => Answer::Gone,
        })
    }

    fn feed_of(&mut self, step: Option<&String>) -> Option<&mut Feed> {
        let Some(step) = step else {
            // A terminal that was launched with nobody at it stays when whoever attached has gone.
            let process = &self.task.spec.process;
            self.writer_heard = (process.stdin || process.live_output).then(Instant::now);
            return Some(&mut self.feed);
        };
        self.steps.get_mut(step)?.hear_caller().map(|step| &mut step.feed)
    }
}
