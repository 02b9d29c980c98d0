//! `srun`: a step in the job that it is called in, or in a job that it makes.

pub mod image;
mod input;
mod launch;
mod output;
pub mod plan;
pub mod pmi;
mod session;

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tender_cli::inherited;
use tender_cli::terminal::{print, say};
use tender_client::{Client, Error};
use tokio::time::{Instant, sleep};

use self::plan::Plan;
use crate::allocation::Allocation;
use crate::getopt::{FirstWord, Given};
use crate::ids::Target;
use crate::request::export::{Export, Variables};
use crate::request::header::HETEROGENEOUS;
use crate::request::options;
use crate::{units, variable};

/// As long as an agent keeps a step whose caller is silent.
const OUTAGE_PATIENCE: Duration = Duration::from_secs(600);
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// Open MPI cannot find its other ranks without PMIx. This makes it stop, and print the advice.
const MPI_GUARD: (&str, &str) =
    ("OMPI_MCA_pml", "Tender:start_Open_MPI_programs_with_mpirun_and_not_with_srun");

/// What `srun` takes from its environment anywhere, and from the job that it is in.
#[rustfmt::skip]
const VARIABLES: &[(&str, &str)] = &[
    ("export", "EXPORT_ENV"), ("exact", "EXACT"), ("external-launcher", "EXTERNAL_LAUNCHER"), ("label", "LABELIO"),
    ("kill-on-bad-exit", "KILL_BAD_EXIT"), ("mpi", "MPI_TYPE"), ("open-mode", "OPEN_MODE"), ("overlap", "OVERLAP"),
    ("unbuffered", "UNBUFFEREDIO"), ("distribution", "DISTRIBUTION"), ("gpu-bind", "GPU_BIND"),
    ("overcommit", "OVERCOMMIT"), ("account", "ACCOUNT"), ("partition", "PARTITION"), ("qos", "QOS"),
];

pub fn is_mpi_guard(name: &str, value: &str) -> bool {
    (name, value) == MPI_GUARD
}

/// Reads `--open-mode`.
pub fn appends(mode: &str) -> Result<bool> {
    match mode {
        "a" | "append" => Ok(true),
        "t" | "truncate" => Ok(false),
        _ => bail!("it is append or truncate"),
    }
}

/// Repeats a request while its agent, or the way to it, is away.
pub async fn patiently<T, F: Future<Output = Result<T, Error>>>(
    ask: impl Fn() -> F,
) -> Result<T, Error> {
    let since = Instant::now();
    loop {
        match ask().await {
            Err(error) if error.is_transient() && since.elapsed() < OUTAGE_PATIENCE => {
                sleep(RETRY_PAUSE).await
            }
            outcome => return outcome,
        }
    }
}

pub async fn run(words: &[String]) -> Result<u8> {
    let mut given = Given::read(&options::of("srun"), words, FirstWord::BeginsCommand)?;
    given.fall_back_on("SRUN_", &[("export", "EXPORT_ENV"), ("cpus-per-task", "CPUS_PER_TASK")]);
    given.fall_back_on("SLURM_", VARIABLES);
    if given.get("mpi") == Some("list") {
        return print("MPI plugin types are...\n none\n pmi2").await.map(|()| 0);
    }
    options::screen(&given).await?;
    image::check(&given)?;
    let program = given.words.first().context("No command given to execute")?;
    let begins_part = |pair: &[String]| pair[0] == ":" && pair[1].starts_with('-');
    ensure!(program != ":" && !given.words.windows(2).any(begins_part), HETEROGENEOUS);
    let name = program.rsplit('/').next().unwrap_or(program).to_owned();

    let client = &Client::from_env().await?;
    let job = given
        .get("jobid")
        .map(String::from)
        .or(variable("SLURM_JOB_ID"))
        .or(variable("SLURM_JOBID"));
    let Some(job) = job else {
        let (allocation, of_job) = Allocation::make(client, &given, &name).await?;
        // It has the job to itself, and the job has its time limit.
        given.options.retain(|(name, _)| *name != "time");
        given.options.push(("whole", String::new()));
        let code = tokio::select! {
            code = step(client, &given, &allocation, of_job) => code,
            () = async { allocation.keep(client).await; std::future::pending().await } => Ok(1),
        };
        allocation.release(client, *code.as_ref().unwrap_or(&1)).await?;
        return code;
    };
    let allocation =
        async { Allocation::find(client, &Target::read(client, &job).await?, false).await };
    let allocation =
        allocation.await.with_context(|| format!("Unable to confirm allocation for job {job}"))?;
    if let Some((name, _)) = given.last_of(&["begin", "constraint", "dependency", "hold"]) {
        bail!("Tender does not support --{name} for a step in a running job: give it to sbatch");
    }
    if given.has("signal") {
        say("--signal has no effect on a step in a running job: give it to sbatch").await;
    }
    let (asked, has) =
        (given.parsed("mem", units::mib)?.unwrap_or(0), allocation.job.resources.mem_mib);
    ensure!(asked <= has, "the step asks for {asked}M of memory, and its job has {has}M on a node");
    let mut of_job = Variables::new();
    if variable("SLURM_JOB_ID").is_none_or(|own| own == allocation.id().to_string()) {
        let is_slurms =
            |name: &String| name.starts_with("SLURM_") && !name.starts_with("SLURM_STEP");
        let own = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        of_job.extend(own.filter(|(name, _)| is_slurms(name)));
    }
    of_job.entry("SLURM_JOB_NAME".into()).or_insert(allocation.job.name.clone());
    of_job.extend(crate::batch::job_variables(allocation.id(), &allocation.names()));
    step(client, &given, &allocation, of_job).await
}

/// `of_job` are the job's `SLURM_*`.
async fn step(
    client: &Client,
    given: &Given,
    allocation: &Allocation,
    of_job: Variables,
) -> Result<u8> {
    let refused = || format!("Unable to create step for job {}", allocation.id());
    let plan = Plan::new(given, &of_job, &allocation.names(), allocation.cpus_and_gpus())
        .with_context(refused)?;
    let mut env = match variable("TENDER_JOB_ID") == Some(allocation.job.id.to_string()) {
        true => inherited::own_environment().await,
        false => inherited::portable_environment().await,
    };
    // Each node has its own of these.
    env.retain(|name, value| match name.as_str() {
        "TMPDIR" => !value.starts_with("/tmp/tender-"),
        name => {
            !name.starts_with("SLURM") && !name.starts_with("PMI_") && !is_mpi_guard(name, value)
        }
    });
    env.extend(of_job);
    let export = Export::read(given.get("export").unwrap_or("ALL")).context("Invalid --export")?;
    let step = launch::start(client, given, allocation, &plan, export.apply(env))
        .await
        .with_context(refused)?;
    session::run(client, given, step).await
}
