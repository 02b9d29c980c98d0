//! `tender retry`.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use bus_schema::v1::{Attempt, Follow, GetJob, JobId, JobSpec, JobStatus, Verdict};
use bus_schema::{Indexes, Seconds};
use tender_client::Client;

use super::job_options::{self, AskedJob, duration, variable};
use super::terminal::{print, say};
use super::{connect, traced};

#[derive(clap::Args)]
pub struct Args {
    job: JobId,
    /// Set a variable on top of your own environment; may be repeated
    #[arg(long, value_parser = variable, value_name = "K=V")]
    env: Vec<(String, String)>,
    /// Start once this job has finished, in the place of an earlier one that did not; may be repeated
    #[arg(long, value_delimiter = ',', value_name = "JOB")]
    after: Vec<JobId>,
    /// Another time limit
    #[arg(long, value_parser = duration, value_name = "DURATION")]
    time: Option<Seconds>,
    /// Your submits with the same token make one job [default: a new one]
    #[arg(long, value_name = "TEXT")]
    token: Option<String>,
}

pub async fn run(Args { job, env, after, time, token }: Args) -> Result<()> {
    let (client, mut get) = (connect().await?, GetJob::new(job));
    get.with_spec = true;
    let status = client.status(&get).await?;
    let owner = &status.job.user;
    ensure!(
        owner == client.user(),
        "job {job} belongs to {owner}, and only its owner can retry it"
    );
    ensure!(
        !tender_slurm::has_submitted(&status.job),
        "job {job} came from Slurm's commands, so submit it with those again; `tender why {job}` \
         lists what failed"
    );
    let mut spec = again(&client, status).await?;
    let missed = drop_ended_dependencies(&client, &mut spec).await?;
    if let Some(earlier) = missed.filter(|_| after.is_empty()) {
        bail!(
            "job {job} depends on job {earlier}, which did not end as it had to: name the job that \
             takes its place, as in `tender retry {job} --after JOB`"
        );
    }
    spec.after.extend(after);
    spec.held = false;
    spec.time_limit_secs = time.or(spec.time_limit_secs);
    let is_missing = |name: &&String| env.iter().all(|(given, _)| given != *name);
    let missing: Vec<_> = spec.named_env.iter().filter(is_missing).cloned().collect();
    job_options::renew(&mut spec, env).await?;
    let new =
        traced::submit("tender retry", &client, AskedJob { spec, whole: None }, token).await?;
    if !missing.is_empty() {
        let options: String = missing.iter().map(|name| format!(" --env {name}=…")).collect();
        say(format!(
            "job {job} had its own values for {}, which were erased at its end, so job {new} does not \
             get them. If it needs them, cancel it and run `tender retry {job}{options}`",
            missing.join(", ")
        ))
        .await;
    }
    print(new.to_string()).await
}

async fn again(
    client: &Client,
    JobStatus { job, spec, failures, .. }: JobStatus,
) -> Result<JobSpec> {
    let id = job.id;
    ensure!(job.state.is_final(), "job {id} has not ended: `tender requeue {id}` starts it over");
    ensure!(job.exit_code != Some(0), "job {id} finished, so there is nothing to retry");
    let mut spec = spec.with_context(|| format!("what job {id} ran is no longer known"))?;
    if let Some(array) = &mut spec.array {
        let mut left: Indexes = failures.iter().flat_map(|it| it.indexes.iter()).collect();
        if left.len() + job.tasks.finished < job.tasks.total || left.is_empty() {
            let done = completed(client, id).await;
            let done =
                done.with_context(|| format!("cannot tell which indexes of job {id} finished"))?;
            left = array.indexes().iter().filter(|index| !done.contains(index)).collect();
        }
        ensure!(!left.is_empty(), "every index of job {id} finished, so there is nothing to retry");
        let at_once = array.at_once().map(|count| format!("%{count}")).unwrap_or_default();
        *array = format!("{left}{at_once}").parse()?;
    }
    // Nobody watches it.
    spec.stdin = false;
    spec.live_output = false;
    Ok(spec)
}

/// The indexes that finished with all their output.
async fn completed(client: &Client, job: JobId) -> Result<BTreeSet<u32>> {
    let (mut follow, mut done) = (Follow::new(job), BTreeSet::new());
    loop {
        let progress = client.follow(&follow).await?;
        let is_complete =
            |it: &&Attempt| it.verdict == Some(Verdict::Finished) && it.reason.is_none();
        done.extend(progress.attempts.iter().filter(is_complete).map(|it| it.index));
        if !progress.more {
            return Ok(done);
        }
        follow.cursor = Some(progress.cursor);
    }
}

/// Returns one that did not end as it had to.
async fn drop_ended_dependencies(client: &Client, spec: &mut JobSpec) -> Result<Option<JobId>> {
    let mut missed = None;
    let kinds = [
        (&mut spec.after, Some(true)),
        (&mut spec.after_failure, Some(false)),
        (&mut spec.after_any, None),
    ];
    for (ids, has_to_succeed) in kinds {
        for id in std::mem::take(ids) {
            match client.status(&GetJob::new(id)).await?.job.exit_code {
                None => ids.push(id),
                Some(code) if has_to_succeed == Some(code != 0) => missed = Some(id),
                Some(_) => {}
            }
        }
    }
    Ok(missed)
}
