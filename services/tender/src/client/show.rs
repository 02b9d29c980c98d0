//! `tender show`: everything about one job.

use anyhow::Result;
use bus_schema::v1::{
    AttemptSummary, Failure, GetJob, JobEvent, JobId, JobRow, JobSpec, JobStatus, Reason,
};
use serde::Serialize;

use super::moments::{now_ms, span, written};
use super::terminal::{print, printable, printable_json};
use super::top::{self, LiveUse};
use super::{connect, describe};

const TASKS_MEASURED: usize = 8;
const LABEL_WIDTH: usize = 12;

#[derive(clap::Args)]
pub struct Args {
    job: JobId,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// Only the job's owner and administrators get more than its row.
#[derive(Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    job: &'a JobRow,
    command: Option<&'a Vec<String>>,
    workdir: Option<&'a String>,
    spec: Option<&'a JobSpec>,
    attempts: &'a [AttemptSummary],
    history: &'a [JobEvent],
    failures: &'a [Failure],
    trace_id: Option<&'a String>,
    live_use: &'a [LiveUse],
}

pub async fn run(Args { job: id, json }: Args) -> Result<()> {
    let (client, mut get) = (connect().await?, GetJob::new(id));
    get.with_spec = true;
    get.with_history = true;
    let mut status = client.status(&get).await?;
    // A report is often pasted somewhere, and these may hold secrets.
    if let Some(spec) = &mut status.spec {
        spec.env.clear();
        spec.script = None;
    }
    let JobStatus { job, spec, failures, history, attempts, trace_id, .. } = &status;
    let measured = if spec.is_some() { std::slice::from_ref(job) } else { &[] };
    let live_use = &top::measure(&client, measured, TASKS_MEASURED).await?;
    if json {
        let (spec, trace_id) = (spec.as_ref(), trace_id.as_ref());
        let (command, workdir) =
            (spec.map(|it| &it.command), spec.and_then(|it| it.workdir.as_ref()));
        let report =
            Report { job, command, workdir, spec, attempts, history, failures, trace_id, live_use };
        return print(printable_json(&serde_json::to_string(&report)?)).await;
    }
    let mut text = match job.state.is_final() {
        true => describe::ending(job, failures, describe::Stderr::Quote),
        false => describe::explanation(&client.why(id).await?),
    };
    text.push('\n');
    for (label, lines) in facts(&status, live_use) {
        for (line, label) in lines.iter().zip(std::iter::once(label).chain(std::iter::repeat(""))) {
            text += &format!("\n{label:LABEL_WIDTH$}{}", printable(line));
        }
    }
    if spec.is_none() {
        text += &format!(
            "\n\nOnly {} and administrators can see its command and its history.",
            job.user
        );
    }
    print(text).await
}

fn facts(status: &JobStatus, live_use: &[LiveUse]) -> Vec<(&'static str, Vec<String>)> {
    let (job, spec) = (&status.job, status.spec.as_ref());
    let one =
        |line: Option<String>| line.into_iter().filter(|it| !it.is_empty()).collect::<Vec<_>>();
    let list = |words: Vec<String>| one(Some(words.join(", ")));
    let command = spec.and_then(|it| shlex::try_join(it.command.iter().map(String::as_str)).ok());
    let left = job.time_left_secs.map(|left| format!(", with {} left", span(0, left.as_millis())));
    let index =
        |index: u32| if job.tasks.total > 1 { format!("index {index} ") } else { String::new() };
    let using = |it: &LiveUse| format!("{}on {}: {}", index(it.index), it.agent, it.in_words());
    vec![
        ("Name", one(Some(job.name.clone()))),
        ("User", vec![format!("{}, in role {}", job.user, job.role)]),
        ("Command", one(command)),
        ("Folder", one(spec.and_then(|it| it.workdir.clone()))),
        ("Image", one(spec.and_then(|it| it.image.clone()))),
        ("Output", one(spec.and_then(|it| it.output.clone()))),
        ("Each task", vec![job.resources.to_string()]),
        ("Options", list(spec.map(options).unwrap_or_default())),
        (
            "Time limit",
            one(job.time_limit_secs.map(|it| format!("{it}{}", left.unwrap_or_default()))),
        ),
        ("Agents", list(job.agents.iter().map(ToString::to_string).collect())),
        ("Using", live_use.iter().map(using).collect()),
        ("Used", describe::efficiency(job)),
        ("Exit code", one(job.exit_code.map(|code| code.to_string()))),
        ("Trace", one(status.trace_id.clone())),
        ("History", status.history.iter().map(event).collect()),
        ("Attempts", status.attempts.iter().map(|it| attempt(it, &index(it.index))).collect()),
    ]
}

fn options(spec: &JobSpec) -> Vec<String> {
    let count = |name: &str, count: u32| (count > 0).then(|| format!("{name} {count}"));
    let flag = |name: &str, is_set: bool| is_set.then(|| name.to_owned());
    let jobs = |name: &str, ids: &[JobId]| {
        let ids: Vec<_> = ids.iter().map(ToString::to_string).collect();
        (!ids.is_empty()).then(|| format!("{name} {}", ids.join(",")))
    };
    let all = [
        spec.array.as_ref().map(|array| format!("array {array}")),
        count("gang", spec.gang.unwrap_or(0)),
        flag("spread", spec.spread),
        spec.within.as_ref().map(|it| format!("within {it}")),
        spec.near.as_ref().map(|it| format!("near {it}")),
        spec.gpu_mem_mib.map(|it| format!("gpu-mem {}", bus_schema::format_mib(it))),
        spec.mig.as_ref().map(|it| format!("mig {it}")),
        (spec.priority != 0).then(|| format!("priority {}", spec.priority)),
        count("retries", spec.retries),
        count("resumes", spec.resumes),
        spec.stall_timeout_secs.map(|it| format!("stall-timeout {it}")),
        spec.warning.as_ref().map(|it| format!("signal {}@{}", it.signal, it.before_secs)),
        flag("urgent", spec.urgent),
        flag("preemptible", spec.preemptible),
        flag("requeue-lost", spec.requeue_lost),
        flag("pty", spec.pty.is_some()),
        jobs("after", &spec.after),
        jobs("after-any", &spec.after_any),
        jobs("after-failure", &spec.after_failure),
        spec.begin_at_ms.map(|at| format!("begin {}", written(at))),
        spec.on_end.as_ref().map(|line| format!("on-end {line:?}")),
    ];
    let constraints = spec.constraints.iter().map(|rule| format!("constraint {rule}"));
    let variables = spec.named_env.iter().map(|name| format!("env {name}"));
    all.into_iter().flatten().chain(constraints).chain(variables).collect()
}

fn event(event: &JobEvent) -> String {
    let by = event.by.as_ref().map(|user| format!(" (by {user})")).unwrap_or_default();
    format!("{}  {}{by}", written(event.at_ms), event.message)
}

fn attempt(attempt: &AttemptSummary, index: &str) -> String {
    let ended = attempt.ended_at_ms.unwrap_or_else(now_ms);
    let started = attempt.started_at_ms.unwrap_or(ended);
    let agent = attempt.agent.as_ref().map(|agent| format!(" on {agent}")).unwrap_or_default();
    let end = match (&attempt.reason, attempt.exit_code) {
        (Some(Reason::ExitCode), Some(code @ 1..)) => format!("{} with code {code}", attempt.state),
        (Some(reason), _) => format!("{} ({reason})", attempt.state),
        (None, _) => attempt.state.to_string(),
    };
    format!(
        "{}  {index}#{}{agent}: {end}, {}",
        written(started),
        attempt.number,
        span(started, ended)
    )
}
