//! The batch process, and a user who submits jobs to it.

use std::collections::{BTreeMap, VecDeque};

use anyhow::Result;
use bus_schema::FrameworkId;
use bus_schema::v1::{JobId, JobRow, List, Submit};
use serde_json::Value;
use tender_batch::core::{Answer, Call, CallId, Caller, Change, Core, Effect, Input, JobRequest};

use super::cluster::{Cluster, Happening};
use super::network::{self, Message, Party};
use super::servers::{Actor, Duty, Store};
use super::{millis, workload};
use crate::batch_wire;

/// A caller is the place of its job in [`Submitter::jobs`].
pub struct Batch {
    core: Core<usize>,
    /// Effects that wait for the log.
    queue: VecDeque<Effect<usize>>,
    writing: bool,
}

impl Batch {
    pub fn replay(store: &Store) -> Self {
        let mut core = Core::default();
        (1..)
            .zip(&store.jobs)
            .for_each(|(sequence, (job, entry))| core.replay(sequence, *job, entry));
        Self { core, queue: VecDeque::new(), writing: false }
    }
}

pub struct Job {
    pub submit: Submit,
    /// Once it is acknowledged.
    pub id: Option<JobId>,
}

#[derive(Default)]
pub struct Submitter {
    pub jobs: Vec<Job>,
    /// As last listed.
    pub rows: BTreeMap<JobId, JobRow>,
}

impl Cluster {
    pub(super) fn add_job(&mut self) -> Result<()> {
        let mut submit = Submit::new(workload::job(&mut self.rng)?);
        submit.token = Some(self.submitter.jobs.len().to_string());
        self.trace(|| format!("JOB {submit:?}"));
        self.submitter.jobs.push(Job { submit, id: None });
        Ok(())
    }

    /// Submits what has had no answer, and lists the jobs.
    pub(super) fn pester_batch(&mut self) -> Result<()> {
        let at = self.holder(Duty::Batch);
        if self.paused.contains_key(&Party::Server(at)) {
            return Ok(());
        }
        let jobs = self.submitter.jobs.iter().enumerate().filter(|(_, job)| job.id.is_none());
        let submits =
            jobs.map(|(number, job)| (number, JobRequest::Submit(Box::new(job.submit.clone()))));
        for (reply, request) in
            submits.chain([(0, JobRequest::List(List::new()))]).collect::<Vec<_>>()
        {
            let from =
                Caller { user: "ann".parse()?, reply, warnings: Vec::new(), traceparent: None };
            self.feed_batch(at, Input::Request { from, request });
        }
        Ok(())
    }

    pub(super) fn step_batch(&mut self, at: usize, happening: Happening) {
        let input = match happening {
            Happening::Arrival(message) => match *message {
                Message::Event(envelope) => Input::Event(envelope),
                Message::Reply(number, verb, outcome) => Input::Answered {
                    call: CallId(number),
                    outcome: outcome.and_then(|body| batch_wire::read(&verb, body)),
                },
                _ => return,
            },
            Happening::Written => return self.carry_out_for_batch(at, true),
            _ => Input::Tick,
        };
        self.feed_batch(at, input);
    }

    fn feed_batch(&mut self, at: usize, input: Input<usize>) {
        let clock = self.clock_of(at);
        let Actor::Batch(batch) = &mut self.servers[at].actor else { return };
        batch.queue.extend(batch.core.handle(clock, input));
        if !batch.writing {
            self.carry_out_for_batch(at, false);
        }
    }

    fn carry_out_for_batch(&mut self, at: usize, written: bool) {
        while let Actor::Batch(batch) = &mut self.servers[at].actor {
            batch.writing = !written
                && matches!(batch.queue.front(), Some(Effect::Store(..) | Effect::CheckLease));
            if batch.writing {
                return self.begin_write(at);
            }
            match batch.queue.pop_front() {
                None => return,
                Some(Effect::Store(job, entry)) => self.store.jobs.push((job, entry)),
                Some(Effect::Call { id, session, call }) => {
                    self.call_for_batch(at, id, session, call)
                }
                Some(Effect::Answer(job, Ok(reply))) => match reply.body {
                    Answer::Submitted(submitted) => {
                        let earlier = self.submitter.jobs[job].id.replace(submitted.id);
                        self.referee.expect(earlier.is_none_or(|id| id == submitted.id), 7, || {
                            format!("one submit made the jobs {earlier:?} and {}", submitted.id)
                        });
                        self.check_acknowledgement(job, submitted.id);
                    }
                    Answer::Jobs(page) => {
                        self.submitter.rows =
                            page.items.into_iter().map(|row| (row.id, row)).collect()
                    }
                    _ => {}
                },
                Some(_) => {}
            }
        }
    }

    fn check_acknowledgement(&mut self, job: usize, id: JobId) {
        let stored = self.store.jobs.iter().filter(|(it, _)| *it == id);
        let tokens: Vec<_> = stored
            .filter_map(|(_, entry)| match &entry.change {
                Change::Submitted(submission) => Some(&submission.token),
                _ => None,
            })
            .collect();
        self.referee.expect(tokens == [&self.submitter.jobs[job].submit.token], 15, || {
            format!("submit {job} is told job {id}, under which the store has {tokens:?}")
        });
    }

    fn call_for_batch(&mut self, at: usize, id: CallId, session: Option<u64>, call: Call) {
        let (from, framework) = (Party::Server(at), FrameworkId::batch());
        match batch_wire::write(call) {
            Some((verb, body)) => self.call_proxy(network::Call {
                from,
                number: id.0,
                framework,
                session,
                verb,
                body,
            }),
            None => {
                let fits = Message::Reply(id.0, batch_wire::FITS.into(), Ok(Value::Null));
                self.later(millis(1), from, Happening::Arrival(Box::new(fits)));
            }
        }
    }
}
