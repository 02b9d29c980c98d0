//! `tender update`, `hold`, `release`, `requeue` and `signal`.

use anyhow::{Result, ensure};
use bus_schema::v1::{ChangeJob, Code, JobId, JobRow, SendSignal, Signal, UpdateJob};
use bus_schema::{Milli, Seconds, parse_mib};
use futures_util::{StreamExt, stream};
use tender_client::{Client, Error};

use super::job_options::duration;
use super::running::{self, ASKED_AT_ONCE};
use super::terminal::say;
use super::{FAILED, connect};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("what").required(true).multiple(true))]
pub struct UpdateArgs {
    job: JobId,
    /// The time limit of each attempt, counted from its start; a running one can only gain time
    #[arg(long, group = "what", value_parser = duration, value_name = "DURATION")]
    time: Option<Seconds>,
    /// Among your waiting jobs, higher goes first
    #[arg(long, group = "what", allow_negative_numbers = true, value_name = "N")]
    priority: Option<i32>,
    /// What listings call it
    #[arg(long, group = "what", value_name = "TEXT")]
    name: Option<String>,
    /// CPUs for each task, while none runs
    #[arg(long, group = "what", value_name = "N")]
    cpus: Option<Milli>,
    /// Memory for each task, while none runs
    #[arg(long, group = "what", value_parser = parse_mib, value_name = "SIZE")]
    mem: Option<u64>,
    /// GPUs for each task, while none runs
    #[arg(long, group = "what", value_name = "N")]
    gpus: Option<Milli>,
}

pub async fn update(args: UpdateArgs) -> Result<()> {
    let mut update = UpdateJob::new(args.job);
    update.name = args.name;
    update.priority = args.priority;
    update.time_limit_secs = args.time;
    update.cpus = args.cpus;
    update.mem_mib = args.mem;
    update.gpus = args.gpus;
    let job = connect().await?.update(update).await?;
    let keeps_its_own = job.time_left_secs.is_none_or(|left| Some(left) > args.time);
    if args.time.is_some() && job.tasks.running > 0 && keeps_its_own {
        say("a running task can only gain time, so this limit is for later attempts").await;
    }
    Ok(())
}

#[derive(clap::Args)]
pub struct Args {
    #[arg(required = true, value_name = "JOB")]
    jobs: Vec<JobId>,
    /// Why, for the job's history
    #[arg(long, value_name = "TEXT")]
    reason: Option<String>,
}

/// One job's refusal does not stop the others' changes.
pub async fn each(
    args: Args,
    change: impl AsyncFn(&Client, ChangeJob) -> Result<JobRow, Error>,
) -> Result<u8> {
    let (client, mut code) = (connect().await?, 0);
    for id in args.jobs {
        let mut request = ChangeJob::new(id);
        request.reason.clone_from(&args.reason);
        match change(&client, request).await {
            Ok(_) => {}
            Err(error) if error.is_transient() => return Err(error.into()),
            Err(error) => {
                say(error.to_string()).await;
                code = FAILED;
            }
        }
    }
    Ok(code)
}

pub async fn hold(client: &Client, change: ChangeJob) -> Result<JobRow, Error> {
    let job = client.hold(change).await?;
    if job.tasks.running > 0 {
        let id = job.id;
        say(format!("what job {id} already runs goes on: `tender requeue {id}` ends that")).await;
    }
    Ok(job)
}

#[derive(clap::Args)]
pub struct SignalArgs {
    job: JobId,
    /// Such as USR1, TERM or 10
    signal: Signal,
    /// Only this task of an array or a gang
    #[arg(long, value_name = "N")]
    index: Option<u32>,
}

pub async fn signal(SignalArgs { job, signal, index }: SignalArgs) -> Result<u8> {
    let client = &connect().await?;
    let send = async |task: running::Task| {
        (client.signal(&task.agent, &SendSignal::new(task.launch, signal)).await, task.index)
    };
    let tasks = stream::iter(running::at_least_one(client, job, index).await?);
    let outcomes: Vec<_> = tasks.map(send).buffered(ASKED_AT_ONCE).collect().await;
    let (mut code, mut was_sent) = (0, false);
    for (outcome, index) in outcomes {
        match outcome {
            Ok(()) => was_sent = true,
            Err(error) if error.code() == Some(Code::NotFound) => {}
            Err(error) => {
                say(format!("index {index} may not have got the signal: {error}")).await;
                code = FAILED;
            }
        }
    }
    ensure!(was_sent || code != 0, "job {job} had no task left to get the signal");
    Ok(code)
}
