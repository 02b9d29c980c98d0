//! The span of a command that submits a job, which lasts until the command exits.

use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Result, anyhow};
use bus_schema::v1::{Code, JobId, Problem, Submit};
use tender_client::Client;
use tender_runtime::trace::{self, Context, Lifetime, Span, TRACEPARENT_VARIABLE};

use super::job_options::AskedJob;
use super::terminal::say;

static COMMAND: Mutex<Option<Span>> = Mutex::new(None);

fn command() -> MutexGuard<'static, Option<Span>> {
    COMMAND.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Submits the job in a span of this name, in the caller's trace if there is one.
pub async fn submit(
    name: &'static str,
    client: &Client,
    AskedJob { mut spec, whole }: AskedJob,
    token: Option<String>,
) -> Result<JobId> {
    let were_compared = super::constraints::check(client, &spec).await?;
    if let Some(whole) = whole {
        super::whole_machine::take(client, whole, &mut spec).await?;
        say(format!("each task takes {}", spec.resources)).await;
    }
    if let Err(why) = trace::start("tender-cli", Lifetime::Command) {
        say(why).await;
    }
    let given = std::env::var(TRACEPARENT_VARIABLE).unwrap_or_default();
    let parent = Context::parse(&given);
    if parent.is_none() && !given.is_empty() {
        say("TRACEPARENT is not a W3C trace context, so the job is not in that trace").await;
    }
    let span = Span::start(name, parent).text("tender.user", client.user());
    let client = match span.traceparent() {
        Some(traceparent) => client.clone().with_traceparent(&traceparent)?,
        None => client.clone(),
    };
    let resources = spec.resources.clone();
    let (mut submit, token) =
        (Submit::new(spec), token.unwrap_or_else(|| nuid::next().to_string()));
    submit.token = Some(token.clone());
    let reply = client.submit_in_full(&submit).await;
    *command() = Some(span.text_if("tender.job.id", reply.as_ref().ok().map(|it| it.body.id)));
    let reply = reply.map_err(|error| match error.is_transient() {
        true => anyhow!(
            "{error}. The job may exist all the same. To find out, or else to submit it, repeat \
             this command with --token {token}"
        ),
        false if error.code() == Some(Code::NeverFits) => {
            anyhow!("{error}{}", super::job_options::remark_on_memory(&resources))
        }
        false => error.into(),
    })?;
    let is_news = |warning: &Problem| warning.code != Code::DoubtfulConstraint || !were_compared;
    for warning in reply.warnings.into_iter().filter(is_news) {
        say(warning.message).await;
    }
    Ok(reply.body.id)
}

pub async fn finish(code: u8) {
    let Some(span) = command().take() else { return };
    span.number("process.exit.code", Some(code))
        .failed_if((code != 0).then_some("exit_code"))
        .end();
    if let Err(why) = trace::flush() {
        say(why).await;
    }
}
