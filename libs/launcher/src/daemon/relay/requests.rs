//! What the relay does for each request.

use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use tender_host::HostError;

use super::attached::AttachedStep;
use super::feed::Feed;
use super::{LAST_READER_PATIENCE, Relay, log};
use crate::relay::{self, Answer, Request};
use crate::wire;

const MAX_STEPS: usize = 16;
const MAX_WAITING: usize = 4 * MAX_STEPS;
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
            Request::StartStep { step, .. } if self.steps.contains_key(step) => Answer::Done,
            Request::StartStep { .. } if self.finish_by.is_some() => Answer::Gone,
            Request::StartStep { .. } if self.steps.len() >= MAX_STEPS => {
                Answer::Busy(format!("{MAX_STEPS} commands are running in the task: end one"))
            }
            Request::StartStep { step, command, env, pty } => {
                let process = self.task.spec.process.later_step(command, env, *pty);
                match AttachedStep::start(self.task, &process) {
                    Ok(started) => {
                        self.steps.insert(step.clone(), started);
                        Answer::Done
                    }
                    Err(error) => Answer::Invalid(error.to_string()),
                }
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

    fn feed_of(&mut self, step: Option<&String>) -> Option<&mut Feed> {
        let Some(step) = step else {
            self.writer_heard = Some(Instant::now());
            return Some(&mut self.feed);
        };
        self.steps.get_mut(step)?.hear_caller().map(|step| &mut step.feed)
    }
}
