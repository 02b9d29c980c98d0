//! Batch's place in a job's trace.

use std::collections::BTreeMap;

use bus_schema::TaskId;
use bus_schema::v1::{Attempt, JobId, Problem, Reply, TaskState};
use tender_runtime::trace::{self, Context, Span, TRACEPARENT_VARIABLE};
use tender_runtime::{ReplyTo, Request};
use tracing::debug;

use crate::core::{Answer, Call, Change, Core, Effect, TaskKey};

/// Who awaits an answer.
#[derive(Debug)]
pub struct Asker {
    pub reply: ReplyTo,
    /// A submit's, which lasts until the job is stored.
    pub span: Span,
}

pub fn start_submit(request: &Request) -> Span {
    Span::start("batch.submit", request.traceparent().and_then(Context::parse))
}

pub fn end_request(span: Span, outcome: &Result<Reply<Answer>, Problem>) {
    match outcome {
        Ok(Reply { body: Answer::Submitted(job), .. }) => {
            debug!(job = %job.id, trace_id = span.trace_id(), "stored a job");
            span.text("tender.job.id", job.id).end();
        }
        other => span.failed_if(other.as_ref().err().map(|problem| &problem.code)).end(),
    }
}

pub fn observe(core: &Core<Asker>, effect: &mut Effect<Asker>) {
    match effect {
        Effect::Call { call: Call::Accept(accept), .. } => {
            accept.tasks.iter_mut().for_each(|task| on_launch(core, &task.id, &mut task.env));
            accept.copies.iter_mut().for_each(|copy| on_launch(core, &copy.id, &mut copy.env));
        }
        Effect::Store(job, entry) if trace::is_on() => {
            if let Change::Attempt(attempt) = &entry.change {
                on_attempt(core, *job, attempt);
            }
        }
        _ => {}
    }
}

/// One accept may hold tasks of several jobs, so each has its context in its environment.
fn on_launch(core: &Core<Asker>, id: &TaskId, env: &mut BTreeMap<String, String>) {
    let Some(TaskKey { job, index, launch }) = TaskKey::read(id.as_str()) else { return };
    let Some(traced) = core.trace_of(job, index, launch) else { return };
    let span = match Context::parse(traced.traceparent) {
        Some(origin) if !traced.is_within && trace::is_on() => {
            Span::start_beside("batch.queue", origin)
        }
        origin => Span::start("batch.queue", origin),
    };
    env.extend(span.traceparent().map(|own| (TRACEPARENT_VARIABLE.into(), own)));
    span.since(trace::wall_time(traced.queued_at))
        .text("tender.job.id", job)
        .number("tender.task.index", Some(index))
        .text("tender.task.id", id)
        .end();
}

/// This is how a trace shows the end of a task that never reached its agent, or was lost with it.
fn on_attempt(core: &Core<Asker>, job: JobId, attempt: &Attempt) {
    let Some(verdict) = &attempt.verdict else { return };
    let traced = core.trace_of(job, attempt.index, attempt.number).filter(|it| it.is_within);
    let Some(origin) = traced.and_then(|it| Context::parse(it.traceparent)) else { return };
    Span::start("batch.result", Some(origin))
        .text("tender.job.id", job)
        .number("tender.task.index", Some(attempt.index))
        .text("tender.task.state", &attempt.state)
        .text("tender.verdict", verdict)
        .failed_if(attempt.reason.as_ref().filter(|_| attempt.state != TaskState::Finished))
        .end();
}
