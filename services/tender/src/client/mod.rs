//! The commands that use a cluster, through its public API alone.

mod attach;
mod cancel;
mod change;
mod completions;
mod constraints;
mod describe;
mod exec;
mod job_filter;
pub(crate) mod job_options;
mod list;
mod logs;
mod maintenance;
mod ports;
mod retry;
mod role;
mod run;
mod running;
mod sessions;
mod show;
mod submit;
mod top;
mod traced;
mod user;
mod wait;
mod why;

use std::process::ExitCode;

use anyhow::{Context, Result};
use bus_schema::AgentName;
use bus_schema::v1::{JobId, JobRow};
use tender_cli::{interrupts, moments, progress, terminal, whole_machine};
use tender_client::Client;

use job_options::JobOptions;
use list::Format;
pub use run::Args as RunArgs;
use terminal::{PipeClosed, say};

/// From `run`, `exec`, `attach` and `wait`, whose other codes are the job's.
const TENDER_FAILED: u8 = 125;
const FAILED: u8 = 1;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run a job and stream its output; Ctrl-C cancels it
    Run(run::Args),
    /// Queue a job and print its id
    Submit(submit::Args),
    /// Wait for a job to end, and exit as it did
    Wait { job: JobId },
    /// Print a job's output
    Logs(logs::Args),
    /// Run a command inside a running job
    Exec(exec::Args),
    /// Join the terminal of a job that has --pty; Ctrl-] leaves it running
    Attach { job: JobId },
    /// Reach a port of a running job from this machine
    Forward(sessions::forward::Args),
    /// Print what ssh, scp and editors need to log into a running job
    SshConfig(sessions::ssh::Args),
    /// Say everything about one job
    Show(show::Args),
    /// Show what running jobs use just now
    Top(top::Args),
    /// Change a job's time limit, priority or name, or its resources while it waits
    Update(change::UpdateArgs),
    /// Keep jobs from starting
    Hold(change::Args),
    /// Let held jobs start
    Release(change::Args),
    /// End what jobs run, and queue that again
    Requeue(change::Args),
    /// Send a signal to a job's running tasks
    Signal(change::SignalArgs),
    /// Submit what failed of an ended job again, and print the new id
    Retry(retry::Args),
    /// End jobs, or some indexes of an array
    Cancel(cancel::Args),
    /// Say why a job or a framework waits, or why a job failed
    Why(why::Args),
    /// List jobs: the live ones, and the last few that ended
    Jobs(list::jobs::Args),
    /// List the live tasks of all frameworks
    Tasks {
        /// Also list those that ended lately
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        format: Format,
    },
    /// List agents
    Agents(Format),
    /// Give an agent no new tasks; those that it has run on
    Drain(maintenance::Drain),
    /// Give a drained agent tasks again
    Undrain { agent: AgentName },
    /// Give up an unreachable agent, so that its tasks are lost now
    Forget { agent: AgentName },
    /// List GPUs
    Gpus(Format),
    /// List frameworks
    Frameworks(Format),
    /// List roles, with their settings and their use
    Roles(Format),
    /// Change a role's settings
    #[command(subcommand)]
    Role(role::Command),
    /// Show or change for how long past use counts
    FairShare(role::FairShareArgs),
    /// Add, change, remove and list users, and the credentials of servers and agents
    User(user::Args),
    /// Say who you are to the cluster, and which roles you may use
    Whoami {
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Sum what jobs have used, by user and role
    Usage(list::jobs::UsageArgs),
    /// Print a script that completes these commands in a shell
    Completions { shell: clap_complete::Shell },
}

pub fn run(command: Command) -> ExitCode {
    let exits_as_job = matches!(
        command,
        Command::Run(_) | Command::Exec(_) | Command::Wait { .. } | Command::Attach { .. }
    );
    let failed = if exits_as_job { TENDER_FAILED } else { FAILED };
    let runtime = match tokio::runtime::Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => runtime,
        Err(error) => {
            eprintln!("tender: cannot start: {error}");
            return failed.into();
        }
    };
    let code = runtime.block_on(async {
        let code = match carry_out(command).await {
            Ok(code) => code,
            // The reader has all that it wanted.
            Err(error) if error.is::<PipeClosed>() => 0,
            Err(error) => {
                say(format!("{error:#}")).await;
                failed
            }
        };
        traced::finish(code).await;
        code
    });
    // A write to a pipe that nobody reads would hold up an orderly shutdown for ever.
    runtime.shutdown_background();
    code.into()
}

async fn carry_out(command: Command) -> Result<u8> {
    match command {
        Command::Run(args) => return run::run(args).await,
        Command::Exec(args) => return exec::run(args).await,
        Command::Wait { job } => return wait::run(job).await,
        Command::Logs(args) => return logs::run(args).await,
        Command::Cancel(args) => return cancel::run(args).await,
        Command::Jobs(args) => return list::jobs::jobs(args).await,
        Command::Attach { job } => return sessions::attach::run(job).await,
        Command::SshConfig(args) => return sessions::ssh::run(args).await,
        Command::Hold(args) => return change::each(args, change::hold).await,
        Command::Release(args) => return change::each(args, Client::release).await,
        Command::Requeue(args) => return change::each(args, Client::requeue).await,
        Command::Signal(args) => return change::signal(args).await,
        Command::Forward(args) => sessions::forward::run(args).await,
        Command::Show(args) => show::run(args).await,
        Command::Top(args) => top::run(args).await,
        Command::Update(args) => change::update(args).await,
        Command::Retry(args) => retry::run(args).await,
        Command::Submit(args) => submit::run(args).await,
        Command::Why(args) => why::run(args).await,
        Command::Tasks { all, format } => list::tasks(all, format).await,
        Command::Agents(format) => list::agents(format).await,
        Command::Drain(args) => maintenance::drain(args).await,
        Command::Undrain { agent } => maintenance::undrain(agent).await,
        Command::Forget { agent } => maintenance::forget(agent).await,
        Command::Gpus(format) => list::gpus(format).await,
        Command::Frameworks(format) => list::frameworks(format).await,
        Command::Roles(format) => list::roles(format).await,
        Command::Role(command) => role::run(command).await,
        Command::FairShare(args) => role::fair_share(args).await,
        Command::User(args) => user::run(args).await,
        Command::Whoami { json } => user::whoami(json).await,
        Command::Usage(args) => list::jobs::usage(args).await,
        Command::Completions { shell } => completions::run(shell).await,
    }
    .map(|()| 0)
}

async fn connect() -> Result<Client> {
    Ok(Client::from_env().await?)
}

fn exit_code(job: &JobRow) -> Result<u8> {
    job.exit_code.with_context(|| format!("job {} is {}, with no exit code", job.id, job.state))
}
