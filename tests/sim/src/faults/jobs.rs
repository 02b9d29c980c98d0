//! The batch process, and a user who submits jobs to it.

use std::collections::{BTreeMap, VecDeque};

use anyhow::Result;
use bus_schema::FrameworkId;
use bus_schema::internal::ShardId;
use bus_schema::v1::{Code, JobId, JobRow, Problem, Standing, Submit, Want};
use serde_json::json;
use tender_batch::core::ordering::{Action, in_order};
use tender_batch::core::{
    Answer, Call, CallId, Caller, Change, Core, Effect, Input, JobRequest, fit,
};
use tender_framework_proxy::Proxy;

use super::cluster::{Cluster, Happening};
use super::network::{self, Message, Party};
use super::servers::{Actor, Duty, Store};
use super::{liveness, millis, workload};
use crate::batch_wire;

pub const OWNERS: [&str; 2] = ["ann", "bob"];

#[derive(Debug)]
pub enum Asker {
    /// With the place of its job in [`Submitter::jobs`].
    Submit(usize),
    Change {
        id: JobId,
        number: u64,
        is_owner: bool,
        must_store: bool,
    },
    Other,
}

pub struct Batch {
    core: Core<Asker>,
    /// Effects that wait for the log.
    queue: Vec<Effect<Asker>>,
    /// What is left to do of the effects that were taken from it last.
    actions: VecDeque<Action<Asker>>,
    writing: bool,
}

impl Batch {
    pub fn replay(store: &Store) -> Self {
        let mut core = Core::default();
        (1..)
            .zip(&store.jobs)
            .for_each(|(sequence, (job, entry))| core.replay(sequence, *job, entry));
        Self { core, queue: Vec::new(), actions: VecDeque::new(), writing: false }
    }
}

pub struct Job {
    pub submit: Submit,
    /// Once it is acknowledged.
    pub id: Option<JobId>,
    /// It was told that it can never fit, and is not submitted again.
    pub is_refused: bool,
}

#[derive(Default)]
pub struct Submitter {
    pub jobs: Vec<Job>,
    /// As last listed.
    pub rows: BTreeMap<JobId, JobRow>,
    /// How many changes of jobs have been asked for.
    pub changes: u64,
}

impl Cluster {
    pub(super) fn add_job(&mut self) -> Result<()> {
        let mut submit = Submit::new(workload::job(&mut self.rng)?);
        submit.token = Some(self.submitter.jobs.len().to_string());
        self.trace(|| format!("JOB {submit:?}"));
        self.submitter.jobs.push(Job { submit, id: None, is_refused: false });
        Ok(())
    }

    /// Submits what has had no answer, and lists the jobs.
    pub(super) fn pester_batch(&mut self) -> Result<()> {
        for number in 0..self.submitter.jobs.len() {
            let job = &self.submitter.jobs[number];
            if job.id.is_none() && !job.is_refused {
                let request = JobRequest::Submit(Box::new(job.submit.clone()));
                self.ask_batch(OWNERS[number % OWNERS.len()], Asker::Submit(number), request)?;
            }
        }
        self.ask_batch(OWNERS[0], Asker::Other, JobRequest::List(Box::default()))
    }

    pub(super) fn ask_batch(
        &mut self,
        user: &str,
        reply: Asker,
        request: JobRequest,
    ) -> Result<()> {
        let at = self.holder(Duty::Batch);
        if !self.paused.contains_key(&Party::Server(at)) {
            let from = Caller {
                user: user.parse()?,
                reply,
                is_in_job: false,
                warnings: Vec::new(),
                traceparent: None,
            };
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

    fn feed_batch(&mut self, at: usize, input: Input<Asker>) {
        let clock = self.clock_of(at);
        let Actor::Batch(batch) = &mut self.servers[at].actor else { return };
        batch.queue.extend(batch.core.handle(clock, input));
        if !batch.writing {
            self.carry_out_for_batch(at, false);
        }
    }

    /// `written` if the write that is first in line has just ended.
    fn carry_out_for_batch(&mut self, at: usize, mut written: bool) {
        while let Actor::Batch(batch) = &mut self.servers[at].actor {
            if batch.actions.is_empty() {
                batch.actions = in_order(batch.queue.drain(..)).into();
            }
            let is_write = batch.actions.front().is_some_and(|it| !matches!(it, Action::Then(_)));
            batch.writing = is_write && !std::mem::take(&mut written);
            if batch.writing {
                return self.begin_write(at);
            }
            match batch.actions.pop_front() {
                None => return,
                Some(Action::Append(job, entries)) => {
                    self.store.jobs.extend(entries.into_iter().map(|entry| (job, entry)));
                }
                Some(Action::Then(Effect::Call { id, session, call })) => {
                    self.call_for_batch(at, id, session, call)
                }
                Some(Action::Then(Effect::Answer(job, outcome))) => {
                    self.on_answer(job, outcome.map(|reply| reply.body));
                }
                Some(_) => {}
            }
        }
    }

    fn on_answer(&mut self, asker: Asker, outcome: Result<Answer, Problem>) {
        match (asker, outcome) {
            (Asker::Change { id, number, is_owner, must_store }, outcome) => {
                self.check_change((id, number), is_owner, must_store, &outcome);
            }
            (Asker::Submit(job), Ok(Answer::Submitted(submitted))) => {
                let earlier = self.submitter.jobs[job].id.replace(submitted.id);
                self.referee.expect(earlier.is_none_or(|id| id == submitted.id), 7, || {
                    format!("one submit made the jobs {earlier:?} and {}", submitted.id)
                });
                self.check_acknowledgement(job, submitted.id);
            }
            (_, Ok(Answer::Jobs(page))) => {
                self.submitter.rows = page.items.into_iter().map(|row| (row.id, row)).collect();
            }
            (Asker::Submit(job), Err(Problem { code: Code::NeverFits, .. })) => {
                self.submitter.jobs[job].is_refused = true
            }
            _ => {}
        }
    }

    /// As batch's actor and the cluster API find it out, but with no time passing.
    fn fit(&mut self, want: &Want) -> Result<Standing, Problem> {
        let shards = || ShardId::all(self.shards);
        let (first_asked, then_asked) = (shards(), shards());
        if let Some(query) = fit::question_for_shards(want) {
            let mut answers = first_asked.filter_map(|shard| self.ask(shard, query.clone()));
            if answers.any(|answer| fit::vouches(&answer)) {
                return Ok(Standing::new(String::new()));
            }
        }
        let known = self.machines.iter().filter(|host| {
            self.store.roster.get(&host.name).is_some_and(|record| *record == Default::default())
        });
        let known = known.filter(|host| !self.referee.being_forgotten.contains(&host.name));
        let known: Vec<_> = known.map(|host| host.node.machine.clone()).collect();
        let query = Proxy::trial(want, &(&FrameworkId::batch().user).into(), &self.store.roles)?;
        let answers =
            then_asked.map(|shard| self.ask(shard, query.query()).ok_or("no answer".into()));
        let answers = answers.collect();
        let standing = query.conclude(answers).wants.remove(0);
        let is_wrong = standing.never_fits && liveness::has_room_for(want, &known);
        self.referee.expect(!is_wrong, 11, || format!("{want:?} is refused: {standing:?}"));
        Ok(standing)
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
        if let Call::Fit(want) = &call {
            let outcome = self.fit(want).map(|standing| json!(standing));
            let reply = Message::Reply(id.0, batch_wire::FITS.into(), outcome);
            self.later(millis(1), from, Happening::Arrival(Box::new(reply)));
        } else if let Some((verb, body)) = batch_wire::write(call) {
            let body = serde_json::from_str(&body).unwrap_or_default();
            self.call_proxy(network::Call { from, number: id.0, framework, session, verb, body });
        }
    }
}
