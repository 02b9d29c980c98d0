//! The commands that run a cluster's own processes.

mod agent;
mod backup;
pub mod connect;
mod dev;
mod discovery;
mod doctor;
mod first_users;
mod grow;
mod health;
mod keeper;
mod local;
mod mesos;
mod metrics;
mod nats;
mod rotate;
mod server;
pub mod setup;
mod signals;
mod systemd;
mod task_options;
mod tls;
mod units;

use std::fmt::Display;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use tender_launcher::LauncherCommand;
use tender_runtime::trace::{self, Lifetime};

pub use local::LocalCluster;

/// The NATS client repeats what the bus logs, once for each attempt to reconnect.
const DAEMON_LOG: &str = "info,async_nats=off";
const COMMAND_LOG: &str = "warn,async_nats=off";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run a whole cluster on this machine, on loopback, in the foreground
    Dev(dev::Options),
    /// Make this machine the head node of a new cluster, or change the cluster's hosts and groups
    Init(setup::init::Options),
    /// Make a token by which machines join, on the head node
    Invite(keeper::invite::Options),
    /// Make this machine an agent, a server, a login node or a NATS host of the cluster that gave the token
    Join(keeper::join::Options),
    /// Move the cluster from one NATS host to three, once two have joined, on the head node
    Grow(grow::Options),
    /// Replace every password and certificate while the cluster runs, on the head node
    Rotate(rotate::Options),
    /// Give credentials to machines that join, to login nodes and to NATS hosts, on the head node
    Keeper(keeper::Options),
    /// Let the accounts on this machine use the cluster as themselves, with no credentials
    LoginService,
    /// Keep a NATS host's files as the keeper has them. `tender nats-server` starts it
    #[command(hide = true)]
    FollowKeeper { folder: PathBuf },
    /// Run allocators, framework proxies and the job queue; start several for failover
    Server(server::Options),
    /// Offer this machine to a cluster and run its tasks
    Agent(Box<agent::Options>),
    /// Serve the Mesos scheduler API, so that Mesos frameworks run unchanged
    MesosGateway(mesos::Options),
    /// Check NVML, devices, cgroups and NATS step by step, and for an administrator the whole cluster
    Doctor(doctor::Options),
    /// Copy a running cluster's jobs, settings, usage and logins into a file
    Backup(backup::Options),
    /// Bring a cluster back from a backup, on a NATS that has no data
    Restore(backup::Options),
    /// Become the first nats-server here that is new enough. Its unit starts it so
    #[command(hide = true, disable_help_flag = true)]
    NatsServer {
        #[arg(allow_hyphen_values = true)]
        args: Vec<std::ffi::OsString>,
    },
    /// Unpack a verified nats-server into a folder, for Tender's package
    #[command(hide = true)]
    FetchNats { folder: PathBuf },
    /// The parent of an agent's tasks. The agent starts it
    #[command(hide = true)]
    Launcher,
    /// Become a program that dies with its parent
    #[command(hide = true)]
    Tether(nats::Tether),
}

pub fn run(command: Command) -> ExitCode {
    let outcome = match command {
        Command::Dev(options) => dev::run(options),
        Command::Init(options) => in_system(None, COMMAND_LOG, setup::init::run(options)),
        Command::Invite(options) => in_system(None, COMMAND_LOG, keeper::invite::run(options)),
        Command::Join(options) => in_system(None, COMMAND_LOG, keeper::join::run(options)),
        Command::Grow(options) => in_system(None, COMMAND_LOG, grow::run(options)),
        Command::Rotate(options) => in_system(None, COMMAND_LOG, rotate::run(options)),
        Command::Keeper(options) => in_system(None, DAEMON_LOG, keeper::run(options)),
        Command::LoginService => in_system(None, DAEMON_LOG, keeper::login_service::run()),
        Command::FollowKeeper { folder } => {
            in_system(None, DAEMON_LOG, keeper::follower::run(&folder))
        }
        Command::Server(options) => {
            in_system(Some("tender-server"), DAEMON_LOG, shielded(server::run(options)))
        }
        Command::Agent(options) => {
            systemd::enter_own_scope_from_login();
            in_system(Some("tender-agent"), DAEMON_LOG, shielded(agent::run(*options)))
        }
        Command::MesosGateway(options) => in_system(None, DAEMON_LOG, mesos::run(options)),
        Command::Doctor(options) => {
            systemd::enter_own_scope();
            in_system(None, "off", doctor::run(options))
        }
        Command::Backup(options) => in_system(None, COMMAND_LOG, backup::take::run(options)),
        Command::Restore(options) => in_system(None, COMMAND_LOG, backup::restore::run(options)),
        Command::NatsServer { args } => {
            keeper::follower::start(&args).and_then(|()| nats::exec(args))
        }
        Command::FetchNats { folder } => nats::fetch(&folder).map(drop),
        Command::Tether(tether) => tether.exec(),
        Command::Launcher => return tender_launcher::main(),
    };
    exit_code(outcome)
}

/// Says what went wrong, if anything did.
pub fn exit_code(outcome: Result<()>) -> ExitCode {
    outcome.map_or_else(
        |error| {
            say(format_args!("{error:#}"));
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

/// `service` is its name in traces, if it has any.
fn in_system(
    service: Option<&'static str>,
    log_filter: &str,
    command: impl Future<Output = Result<()>>,
) -> Result<()> {
    trace::init(log_filter)?;
    if let Some(Err(why)) = service.map(|name| trace::start(name, Lifetime::Daemon)) {
        tracing::warn!("{why}");
    }
    let outcome = actix::System::new().block_on(command);
    if let Err(why) = trace::flush() {
        tracing::warn!("{why}");
    }
    outcome
}

/// Runs a daemon that should outlast any task when the machine is out of memory.
async fn shielded(daemon: impl Future<Output = Result<()>>) -> Result<()> {
    if let Err(error) = tender_host::machine::shield_from_oom_killer() {
        tracing::info!("{error}");
    }
    daemon.await
}

/// Tells the person something on stderr. Unlike `eprintln!` it survives their having gone.
fn say(message: impl Display) {
    if let Err(error) = writeln!(std::io::stderr(), "tender: {message}") {
        tracing::debug!(%error, "stderr is closed");
    }
}

/// This program, even if an upgrade has replaced its file.
fn own_program() -> PathBuf {
    match std::env::current_exe() {
        Ok(path) if path.exists() => path,
        _ => "/proc/self/exe".into(),
    }
}

fn launcher_command() -> LauncherCommand {
    LauncherCommand { program: own_program(), args: vec!["launcher".into()] }
}
