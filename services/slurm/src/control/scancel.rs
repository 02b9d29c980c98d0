//! `scancel`.

use anyhow::{Context, Result, bail, ensure};
use bus_schema::Indexes;
use bus_schema::v1::{CancelJob, Code, JobState, ListJobs, Recipients, SendSignal, Signal};
use futures_util::{StreamExt, stream};
use tender_cli::terminal::say;
use tender_client::{Client, Error};

use crate::getopt::{FirstWord, Given};
use crate::ids::Target;
use crate::listings::records::{self, Part, State};

#[rustfmt::skip]
const OPTIONS: &[&str] = &[
    "A account=", "b batch", "M clusters cluster=", "ctld", "f full", "me", "n name jobname=", "w nodelist=", "p partition=",
    "q qos=", "Q quiet", "s signal=", "t state=", "u user=", "v verbose",
];
const SENT_AT_ONCE: usize = 256;
const FILTERS: [&str; 7] = ["account", "name", "nodelist", "partition", "qos", "state", "user"];

pub async fn run(words: &[String]) -> Result<u8> {
    let mut given = Given::read(OPTIONS, words, FirstWord::IsOneOfMany)?;
    let signal = given.parsed("signal", |text| Ok(text.parse::<Signal>()?))?;
    let client = &Client::from_env().await?;
    given.options.extend(given.has("me").then(|| ("user", client.user().to_string())));
    let mut targets = Target::read_all(client, given.words.iter().map(String::as_str)).await?;
    if given.last_of(&FILTERS).is_some() {
        if targets.is_empty() && !given.has("user") {
            // An administrator's filter must not reach everybody's jobs unasked.
            given.options.push(("user", client.user().to_string()));
            if client.whoami().await?.admin {
                say("this takes only your own jobs: name other users in --user").await;
            }
        }
        targets = matching(client, &targets, &given).await?;
    } else {
        ensure!(!targets.is_empty(), "No job identification provided");
    }
    super::outlive_own_job()?;
    let mut code = 0;
    for target in &targets {
        let is_kill = signal.is_none_or(|it| it.number() == nix::libc::SIGKILL);
        let done = match is_kill && target.step.as_deref().is_none_or(|step| step == "batch") {
            true => cancel(client, target).await,
            false => send(client, target, signal.map_or("KILL".parse(), Ok)?, &given).await,
        };
        // A job that has gone is what was asked for.
        let is_gone = |error: &anyhow::Error| {
            error.downcast_ref().and_then(Error::code) == Some(Code::NotFound)
        };
        if let Some(error) = done.err().filter(|error| !is_gone(error) || !given.has("quiet")) {
            say(format!("error: Kill job error on job id {}: {error:#}", target.job)).await;
            code |= u8::from(!is_gone(&error));
        }
    }
    Ok(code)
}

/// The newest come first, so that none starts in the place of one that was cancelled.
async fn matching(client: &Client, named: &[Target], given: &Given) -> Result<Vec<Target>> {
    let (mut filter, states) = (ListJobs::new(), State::listed(given, "state")?);
    filter.states = vec![JobState::Queued, JobState::Running];
    let mut rows =
        records::of(client, records::jobs(client, filter, named, given).await?, named, false)
            .await?;
    rows.retain(|row| {
        row.meets(given) && states.as_ref().is_none_or(|states| states.contains(&row.state))
    });
    let is_partial = given.last_of(&["state", "nodelist"]).is_some()
        || named.iter().any(|it| it.indexes.is_some());
    let target = |same: &[records::Record]| {
        let indexes = same.iter().flat_map(|row| match &row.part {
            Part::Whole => Vec::new(),
            Part::Element(index) => vec![*index],
            Part::Elements(indexes, _) => indexes.iter().collect(),
        });
        let (job, indexes) = (
            same[0].job.id,
            Some(Indexes::from_iter(indexes)).filter(|it| is_partial && !it.is_empty()),
        );
        Target {
            job,
            indexes,
            step: named.iter().find(|it| it.job == job).and_then(|it| it.step.clone()),
        }
    };
    Ok(rows.chunk_by(|a, b| a.job.id == b.job.id).rev().map(target).collect())
}

async fn cancel(client: &Client, target: &Target) -> Result<()> {
    let mut cancel = CancelJob::new(target.job);
    if let Some(indexes) = &target.indexes {
        // Slurm passes over the indexes that an array lacks.
        let array = client.job_tasks(target.job).await?.array.context("it is not an array")?;
        cancel.indexes =
            Some(indexes.iter().filter(|&index| array.indexes().contains(index)).collect());
    }
    client.cancel_in_full(&cancel).await?;
    Ok(())
}

async fn send(client: &Client, target: &Target, signal: Signal, given: &Given) -> Result<()> {
    let tasks = client.job_tasks(target.job).await?;
    let running = tasks.placed.into_iter().filter(|task| target.has(task.index));
    let running: Vec<_> =
        running.filter_map(|task| Some((task.index, task.agent?, task.launch?))).collect();
    if running.is_empty() && !tasks.job.state.is_final() {
        bail!("it is not running, so it cannot get a signal");
    }
    let is_for_script = given.has("batch") || target.step.as_deref() == Some("batch");
    let mut sends = Vec::new();
    for (index, agent, launch) in running {
        let mut send = SendSignal::new(launch, signal);
        let has_script = !tasks.job.gang || index == 0;
        send.exec = target.step.clone().filter(|_| !is_for_script);
        send.to = match (is_for_script, given.has("full") && has_script) {
            (true, _) if !has_script => continue,
            (true, _) => Some(Recipients::Command),
            (_, true) => None,
            _ => Some(Recipients::Steps),
        };
        sends.push(async move { client.signal(&agent, &send).await });
    }
    // Ranks that save together should hear of it together.
    let outcomes: Vec<_> = stream::iter(sends).buffer_unordered(SENT_AT_ONCE).collect().await;
    let mut errors = outcomes.into_iter().filter_map(Result::err);
    errors.find(|error| error.code() != Some(Code::NotFound)).map_or(Ok(()), |it| Err(it.into()))
}
