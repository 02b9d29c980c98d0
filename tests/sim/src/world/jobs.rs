//! The real job queue in the simulated cluster, with a log that takes no time to write.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use bus_schema::internal::Time;
use bus_schema::v1::{
    Attempt, Code, Envelope, JobExplanation, JobId, JobRef, JobSpec, Problem, Standing, Submit,
    Want,
};
use bus_schema::{AgentName, FrameworkId, Seconds};
use serde_json::json;
use tender_batch::core::{
    Answer, Call, CallReply, Caller, Change, Core, Effect, Input, JobRequest, fit,
};
use tender_framework_proxy::{self as proxy, Proxy};

use super::{Happening, LATENCY, World};
use crate::{Client, Manner, batch_wire};

const BATCH_TICK: Seconds = Seconds::from_millis(100);

#[derive(Default)]
pub struct Jobs {
    /// When each job was launched, and where.
    pub launches: BTreeMap<JobId, Vec<(Time, Vec<AgentName>)>>,
    /// The attempts that have ended, in order.
    pub ended: Vec<(JobId, Attempt)>,
    core: Option<Core<()>>,
    declared: Vec<Want>,
    answer: Option<Result<Answer, Problem>>,
}

impl World {
    /// The first job starts the queue.
    pub fn submit(&mut self, user: &str, job: JobSpec) -> Result<JobId> {
        if self.jobs.core.is_none() {
            self.seat(&FrameworkId::batch(), Client::new(Manner::Hung, Vec::new()));
            self.jobs.core = Some(Core::default());
            self.tick_batch();
        }
        match self.ask_batch(user, JobRequest::Submit(Box::new(Submit::new(job))))? {
            Answer::Submitted(submitted) => Ok(submitted.id),
            other => bail!("a submit was answered with {other:?}"),
        }
    }

    pub fn why(&mut self, job: JobId) -> Result<JobExplanation> {
        match self.ask_batch("root", JobRequest::Why(JobRef::new(job)))? {
            Answer::Why(explanation) => Ok(*explanation),
            other => bail!("`why` was answered with {other:?}"),
        }
    }

    fn ask_batch(&mut self, user: &str, request: JobRequest) -> Result<Answer> {
        let from = Caller {
            user: user.parse()?,
            reply: (),
            is_in_job: false,
            warnings: Vec::new(),
            traceparent: None,
        };
        self.step_batch(Input::Request { from, request });
        let Some(answer) = self.jobs.answer.take() else { bail!("batch gave no answer") };
        Ok(answer?)
    }

    pub(super) fn tick_batch(&mut self) {
        self.step_batch(Input::Tick);
        self.schedule(self.now + BATCH_TICK, Happening::BatchTick);
    }

    pub(super) fn tell_batch(&mut self, envelope: Envelope) {
        self.checker.on_event(&FrameworkId::batch(), &envelope.event, self.jobs.declared.iter());
        self.schedule(self.now + LATENCY, Happening::ToBatch(Box::new(Input::Event(envelope))));
    }

    pub(super) fn step_batch(&mut self, input: Input<()>) {
        let effects = self.jobs.core.as_mut().map(|core| core.handle(self.now, input));
        for effect in effects.into_iter().flatten() {
            match effect {
                Effect::Store(job, entry) => match entry.change {
                    Change::Launched { agents, .. } => {
                        self.jobs.launches.entry(job).or_default().push((entry.at_ms, agents));
                    }
                    Change::Attempt(it) if it.verdict.is_some() => self.jobs.ended.push((job, *it)),
                    _ => {}
                },
                Effect::Answer((), answer) => self.jobs.answer = Some(answer.map(|it| it.body)),
                Effect::Call { id, call, .. } => {
                    // A caller waits for these, and no time passes for a caller.
                    let is_awaited = matches!(call, Call::Fit(_) | Call::Explain(_));
                    let answered = Input::Answered { call: id, outcome: self.call_for_batch(call) };
                    if is_awaited {
                        self.step_batch(answered);
                    } else {
                        self.schedule(self.now + LATENCY, Happening::ToBatch(Box::new(answered)));
                    }
                }
                _ => {}
            }
        }
    }

    fn call_for_batch(&mut self, call: Call) -> Result<CallReply, Problem> {
        let batch = FrameworkId::batch();
        match &call {
            Call::Fit(want) => return self.fit(want).map(Box::new).map(CallReply::Fits),
            Call::Explain(body) => {
                let unavailable = |error| Problem::new(Code::Unavailable, format!("{error}"));
                return self
                    .explain_wants(&batch, &json!(body))
                    .map(CallReply::Explained)
                    .map_err(unavailable);
            }
            Call::Demand(demand) => self.jobs.declared.clone_from(&demand.wants),
            Call::Accept(accept) => {
                accept.offers.iter().for_each(|it| self.checker.close_offer(it))
            }
            Call::Decline(it) => it.offers.iter().for_each(|it| self.checker.close_offer(it)),
            _ => {}
        }
        let Some((verb, body)) = batch_wire::write(call) else { return Ok(CallReply::Done) };
        Ok(match self.call_with_text(&batch, verb, &body)? {
            proxy::Answer::Subscribed(it) => CallReply::Subscribed(it),
            proxy::Answer::Demanded(it) => CallReply::Demanded(it),
            proxy::Answer::Accepted(it) => CallReply::Accepted(it),
            _ => CallReply::Done,
        })
    }

    fn fit(&mut self, want: &Want) -> Result<Standing, Problem> {
        let question = fit::question_for_shards(want);
        if question.is_some_and(|it| self.ask_every_shard(&it).iter().any(fit::vouches)) {
            return Ok(Standing::new(String::new()));
        }
        let query = Proxy::trial(want, &(&FrameworkId::batch().user).into(), &self.roles)?;
        let answers = self.ask_every_shard(&query.query());
        Ok(query.conclude(answers.into_iter().map(Ok).collect()).wants.remove(0))
    }
}
