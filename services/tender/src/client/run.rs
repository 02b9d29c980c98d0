//! `tender run`.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result};
use bus_schema::v1::{Cause, GetJob, JobExplanation, JobId, JobState};
use tender_client::{Client, Error};
use tokio::time::sleep;

use super::attach::{Attachment, attach, warn_of_unread_stdin};
use super::describe::{self, Stderr};
use super::interrupts::Interrupts;
use super::job_options::AskedJob;
use super::logs::{Shown, stream};
use super::terminal::{PipeClosed, Unwritable, say};
use super::{TENDER_FAILED, connect, exit_code, progress, submit, traced};
use crate::cluster::LocalCluster;

pub const CANCELLED: u8 = 130;
/// As if SIGPIPE had ended the job's own process.
pub const PIPE_CLOSED: u8 = 128 + 13;
/// A shorter wait needs no explaining.
const NOTICEABLE_WAIT: Duration = Duration::from_secs(1);
const PULL_PERIOD: Duration = Duration::from_secs(2);
const NOTICEABLE_IDLENESS: Duration = Duration::from_secs(600);
const WHY_PERIOD: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Args {
    /// Bring up a private cluster on this machine, for this job alone
    #[arg(long)]
    local: bool,
    #[command(flatten)]
    submit: submit::Args,
}

pub async fn run(args: Args) -> Result<u8> {
    let (asked, token) = (args.submit.job.into_job().await?, args.submit.token);
    if !args.local {
        return run_on(connect().await?, asked, token, Interrupts::catch()?).await;
    }
    anyhow::ensure!(
        asked.spec.on_end.is_none(),
        "with --local, the cluster is gone before --on-end could run"
    );
    let mut interrupts = Interrupts::catch()?;
    let cluster = tokio::select! {
        cluster = LocalCluster::start() => cluster?,
        () = interrupts.next() => return Ok(CANCELLED),
    };
    let code =
        run_on(Client::connect(cluster.connection()).await?, asked, token, interrupts).await?;
    cluster.stop()?;
    Ok(code)
}

async fn run_on(
    client: Client,
    mut asked: AskedJob,
    token: Option<String>,
    mut interrupts: Interrupts,
) -> Result<u8> {
    let spec = &mut asked.spec;
    let attachment = Attachment::prepare(spec)?;
    let stderr = if spec.output.is_some() { Stderr::Quote } else { Stderr::Omit };
    let shown = Shown::of_run(spec);
    spec.live_output = true;
    let has_image = spec.image.is_some();
    // An interrupt waits for the id, since the job may already be stored and has to be cancelled.
    let job = traced::submit("tender run", &client, asked, token).await?;
    if attachment.is_none() {
        warn_of_unread_stdin().await?;
    }
    let outcome = tokio::select! {
        outcome = watch(&client, job, shown, stderr) => outcome,
        outcome = cancel_on_interrupt(&client, job, &mut interrupts) => return outcome,
        error = attach(attachment, &client, job) => return cancel(&client, job).await.and(Err(error)),
        never = progress::show(&client, job) => match never {},
        never = explain_waits(&client, job) => match never {},
        never = show_pulls(&client, job), if has_image => match never {},
    };
    match outcome {
        Err(error) if error.is::<PipeClosed>() => cancel(&client, job).await.map(|()| PIPE_CLOSED),
        Err(error) if error.is::<Unwritable>() => {
            cancel(&client, job).await?;
            Err(error.context(format!("job {job} is cancelled")))
        }
        outcome => outcome.with_context(|| format!("lost sight of job {job}, which may still run")),
    }
}

async fn watch(client: &Client, job: JobId, shown: Shown, stderr: Stderr) -> Result<u8> {
    let streamed = stream(client, client.output(job, true).live(), shown).await?;
    if streamed.job.exit_code != Some(0) {
        let status = client.wait(job).await?;
        say(describe::ending(&status.job, &status.failures, stderr)).await;
    }
    let code = exit_code(&streamed.job)?;
    Ok(if code == 0 && !streamed.is_whole { TENDER_FAILED } else { code })
}

async fn cancel(client: &Client, job: JobId) -> Result<()> {
    let cancelled = client.cancel(job).await.map(drop);
    cancelled.with_context(|| format!("job {job} may still run; end it with `tender cancel {job}`"))
}

/// After the first interrupt the job's last words are still shown. It returns on the second.
async fn cancel_on_interrupt(
    client: &Client,
    job: JobId,
    interrupts: &mut Interrupts,
) -> Result<u8> {
    interrupts.next().await;
    cancel(client, job).await?;
    let hint = async {
        sleep(NOTICEABLE_WAIT).await;
        say(format!("job {job} is ending; press Ctrl-C again to stop waiting for it")).await;
        std::future::pending::<Infallible>().await
    };
    tokio::select! { () = interrupts.next() => Ok(CANCELLED), never = hint => match never {} }
}

/// Says why the job waits, and again whenever the causes change.
async fn explain_waits(client: &Client, job: JobId) -> Infallible {
    let mut told: Option<Vec<Cause>> = None;
    sleep(NOTICEABLE_WAIT).await;
    loop {
        match why_waiting(client, job).await {
            Ok(Some(why)) => {
                let findings = why.standing.iter().flat_map(|it| &it.causes).chain(&why.causes);
                let causes = Some(findings.map(|finding| finding.code.clone()).collect());
                if causes != told {
                    say(describe::explanation(&why)).await;
                    told = causes;
                }
            }
            // The stream of output reports an outage.
            Err(error) if !error.is_transient() => say(format!("cannot ask why: {error}")).await,
            Ok(None) | Err(_) => {}
        }
        sleep(WHY_PERIOD).await;
    }
}

/// Says how far the pull of the job's image is, whenever that has changed.
async fn show_pulls(client: &Client, job: JobId) -> Infallible {
    let mut told = String::new();
    loop {
        sleep(PULL_PERIOD).await;
        // The stream of output meets the same error, and reports it.
        let Ok(why) = client.why(job).await else { continue };
        let pull = why.causes.into_iter().find(|cause| cause.code == Cause::PullingImage);
        match pull {
            Some(pull) if pull.message != told => {
                told = pull.message;
                say(told.clone()).await;
            }
            // Asking about queued work makes every shard look at its agents.
            None if why.job.state != JobState::Queued => sleep(WHY_PERIOD).await,
            _ => {}
        }
    }
}

async fn why_waiting(client: &Client, job: JobId) -> Result<Option<JobExplanation>, Error> {
    let row = client.status(&GetJob::new(job)).await?.job;
    // Asking about queued work makes every shard look at its agents.
    if row.state != JobState::Queued && row.tasks.queued > 0 {
        return Ok(None);
    }
    let why = client.why(job).await?;
    let is_long = why.waited_secs.is_some_and(|waited| Duration::from(waited) >= NOTICEABLE_WAIT);
    let is_idle = why.job.idle_secs.is_some_and(|idle| Duration::from(idle) >= NOTICEABLE_IDLENESS);
    let troubles = [Cause::Unreachable, Cause::Stalled, Cause::GpuMemory];
    let is_in_trouble = why.causes.iter().any(|cause| troubles.contains(&cause.code));
    Ok((is_long || is_idle || is_in_trouble).then_some(why))
}
