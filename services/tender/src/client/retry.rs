//! `tender retry`.

use anyhow::{Context, Result, bail, ensure};
use bus_schema::Indexes;
use bus_schema::v1::{GetJob, JobId, JobSpec, JobState, JobStatus};

use super::job_options::{self, AskedJob, variable};
use super::terminal::{print, say};
use super::{connect, traced};

#[derive(clap::Args)]
pub struct Args {
    job: JobId,
    /// Set a variable on top of your own environment; may be repeated
    #[arg(long, value_parser = variable, value_name = "K=V")]
    env: Vec<(String, String)>,
    /// Your submits with the same token make one job [default: a new one]
    #[arg(long, value_name = "TEXT")]
    token: Option<String>,
}

pub async fn run(Args { job, env, token }: Args) -> Result<()> {
    let (client, mut get) = (connect().await?, GetJob::new(job));
    get.with_spec = true;
    let status = client.status(&get).await?;
    let owner = &status.job.user;
    ensure!(
        owner == client.user(),
        "job {job} belongs to {owner}, and only its owner can retry it"
    );
    let mut spec = again(status)?;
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

fn again(JobStatus { job, spec, failures, .. }: JobStatus) -> Result<JobSpec> {
    let id = job.id;
    ensure!(job.state.is_final(), "job {id} has not ended: `tender requeue {id}` starts it over");
    ensure!(job.exit_code != Some(0), "job {id} finished, so there is nothing to retry");
    let mut spec = spec.with_context(|| format!("what job {id} ran is no longer known"))?;
    if let Some(array) = &mut spec.array {
        let failed: Indexes = failures.iter().flat_map(|it| it.indexes.iter()).collect();
        match job.tasks.failed {
            0 if job.state == JobState::Cancelled => {
                bail!("job {id} was cancelled, and no index failed")
            }
            0 => bail!("no index of job {id} failed"),
            count => ensure!(
                failed.len() == count,
                "{count} indexes of job {id} failed, and only {} are known: submit it again",
                failed.len()
            ),
        }
        let at_once = array.at_once().map(|count| format!("%{count}")).unwrap_or_default();
        *array = format!("{failed}{at_once}").parse()?;
    }
    // What it waited for is over, and nobody watches it.
    (spec.after, spec.after_any, spec.after_failure) = Default::default();
    spec.begin_at_ms = None;
    spec.stdin = false;
    spec.live_output = false;
    Ok(spec)
}
