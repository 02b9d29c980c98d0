//! `tender agent`.

use std::net::SocketAddr;
use std::path::{PathBuf, absolute};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bus_schema::{AgentName, PortSet, ResourceSpec, RoleName, quote};
use nix::unistd::geteuid;
use tender_agent::machine::{Hardware, Offering};
use tender_agent::{AgentError, Config, Departure, GpuPolicy, PreparedAgent, RunAs, Strangers};
use tender_host::cgroup::{DeviceControl, Scope};
use tender_host::machine::Account;
use tender_launcher::{self as launcher, ConnectError};
use tender_runtime::Bus;
use tracing::{info, warn};

use super::doctor::checkup::{self, Post, Role};
use super::keeper::renewal::Renewal;
use super::signals::Stop;
use super::task_options::TaskOptions;
use super::{connect, launcher_command, metrics, systemd};

/// Tasks' ports begin here, below those that Linux gives to outgoing connections.
pub const FIRST_PORT: u16 = 31000;
pub const DEFAULT_PORT_COUNT: u64 = 1000;
const MAX_ATTRIBUTES: usize = 256;
const MAX_ATTRIBUTE_BYTES: usize = 256;

#[derive(clap::Args)]
pub struct Options {
    /// Unique in the cluster [default: the hostname]
    #[arg(long, value_name = "N")]
    name: Option<AgentName>,
    /// Holds the journal and the tasks' sandboxes [default: /var/lib/tender/agents/NAME for root]
    #[arg(long, value_name = "D")]
    dir: Option<PathBuf>,
    /// Such as cpus=32,mem=64G,disk=1T,gpus=2; what is left out is detected
    #[arg(long, value_name = "SPEC")]
    resources: Option<ResourceSpec>,
    /// Something for constraints to match, such as rack=r1
    #[arg(long = "attribute", value_name = "K=V", value_parser = attribute)]
    attributes: Vec<(String, String)>,
    /// Run every task as this Unix account, instead of its owner's
    #[arg(long, value_name = "USER")]
    run_as: Option<String>,
    /// Run a task even if its owner's account is root
    #[arg(long, conflicts_with = "run_as")]
    allow_root: bool,
    /// Offer this machine only to this role and those beneath it
    #[arg(long, value_name = "ROLE")]
    reserve: Option<RoleName>,
    /// The ports that tasks are given [default: 31000-31999]
    #[arg(long, value_name = "FIRST-LAST", value_parser = port_range)]
    port_range: Option<PortSet>,
    /// Where other machines reach this one's tasks [default: the hostname's address]
    #[arg(long, value_name = "HOST")]
    address: Option<String>,
    /// Go on where tasks cannot be fully isolated, with whichever limits can be set
    #[arg(long)]
    allow_unisolated: bool,
    /// Start the launcher in a systemd scope of its own, so that tasks outlive the agent's unit
    #[arg(long)]
    launcher_scope: bool,
    /// What denies devices on a hybrid host: v1 rules, the v2 filter, or auto
    #[arg(long, value_name = "auto|v1|v2", default_value_t)]
    device_control: DeviceControl,
    /// Offer a GPU even while a compute process that Tender did not start is using it
    #[arg(long)]
    allow_busy_gpus: bool,
    /// Let every task run on any core, instead of giving a task of whole CPUs its own
    #[arg(long)]
    no_pinning: bool,
    /// How long a GPU must be idle and check clean after a hardware Xid [default: 5m]
    #[arg(long, value_name = "TIME", value_parser = gpu_time)]
    gpu_probation: Option<Duration>,
    /// How long NVML may take over a GPU before that is out of service [default: 20s]
    #[arg(long, value_name = "TIME", value_parser = gpu_time)]
    gpu_timeout: Option<Duration>,
    /// Serve /metrics and /healthz here, with no login [default: off]
    #[arg(long, value_name = "ADDR")]
    http: Option<SocketAddr>,
    #[command(flatten)]
    tasks: TaskOptions,
    #[command(flatten)]
    _config: crate::config::Flag,
}

pub async fn run(options: Options) -> Result<()> {
    let stop = Stop::on_signals()?;
    let probe = options.http.map(metrics::agent::serve).transpose()?.unwrap_or_default();
    let config = options.into_config()?;
    let disk = Some(config.launcher.tasks_dir.clone());
    let (name, total) = (config.name.clone(), config.machine.total.clone());
    let connection = connect::as_agent(name.as_str())?;
    let Some(bus) = stop.unless(connect::agent_bus(&connection, &name)).await else {
        return Ok(());
    };
    let bus = bus?;
    // If this fails, the launcher meets the same error and reports it.
    let scope = Scope::enter().ok();
    let prepared = PreparedAgent::open(config).map_err(|error| match error {
        AgentError::Launcher(ConnectError::CannotIsolate { .. }) => {
            anyhow!(
                "{error}. Or pass --allow-unisolated to run tasks with whatever can be enforced"
            )
        }
        other => other.into(),
    })?;
    prepared.isolation().warning().inspect(|warning| warn!("{warning}"));
    let agent = prepared.start(&bus).await?;
    probe.get_or_init(|| agent.probe());
    checkup::start(&bus, &connection, Post { role: Role::Agent, disk, ..Post::default() });
    actix::spawn(learn_hosts(Renewal::start(bus.client(), &connection).await?, bus.clone()));
    info!("agent {name} has {total}, and is waiting for a server");
    let serve = async {
        agent.registered().await?;
        info!("agent {name} has registered");
        Err(agent.failure().await)
    };
    let outcome = match stop.unless(serve).await {
        Some(failure) => failure,
        None if systemd::is_machine_stopping().await => {
            info!("the machine is going down, so its tasks are ended, each with its grace");
            agent.evacuate().await
        }
        None => Ok(()),
    };
    if agent.stop(Departure::LeaveTasks).await? {
        scope.map(Scope::leave).transpose()?;
    } else {
        info!("its tasks run on, and an agent started on the same folder takes them over");
    }
    Ok(outcome?)
}

async fn learn_hosts(mut renewal: Renewal, bus: Bus) {
    loop {
        let now = renewal.next().await;
        let learn = async || anyhow::Ok(bus.client().set_server_pool(now.servers()?).await?);
        if let Err(error) = learn().await {
            warn!("it will know the new NATS hosts only after a restart: {error:#}");
        }
    }
}

impl Options {
    fn into_config(self) -> Result<Config> {
        ensure!(
            self.attributes.len() <= MAX_ATTRIBUTES,
            "give at most {MAX_ATTRIBUTES} attributes"
        );
        let run_as = match self.run_as {
            Some(name) => usable_account(name)?,
            None => RunAs::Owner { allow_root: self.allow_root },
        };
        let (policy, health_script) = (self.tasks.policy()?, self.tasks.health_script()?);
        let name = self.name.map_or_else(name_from_hostname, Ok)?;
        let dir = absolute(self.dir.map_or_else(|| default_dir(&name), Ok)?)?;
        let usual = GpuPolicy::default();
        let gpu_policy = GpuPolicy {
            strangers: if self.allow_busy_gpus { Strangers::Allow } else { Strangers::Avoid },
            probation: self.gpu_probation.unwrap_or(usual.probation),
            timeout: self.gpu_timeout.unwrap_or(usual.timeout),
        };
        let hardware = Hardware::detect_within(&dir, gpu_policy.timeout)?;
        let resources = self.resources.unwrap_or_default();
        let default_ports = || {
            PortSet::range(FIRST_PORT, u16::MAX).take(resources.ports.unwrap_or(DEFAULT_PORT_COUNT))
        };
        let machine = hardware.describe(Offering {
            ports: self.port_range.unwrap_or_else(default_ports),
            resources,
            first_gpu: 0,
            address: self.address,
            attributes: self.attributes.into_iter().collect(),
            reserved_for: self.reserve,
        })?;
        let launcher = launcher::Config {
            device_control: self.device_control,
            allow_unisolated: self.allow_unisolated,
            ..launcher::Config::new(dir)
        };
        let mut launcher_command = launcher_command();
        if self.launcher_scope {
            launcher_command = systemd::in_launcher_scope(launcher_command)?;
        }
        Ok(Config {
            gpus: hardware.watch(&machine, gpu_policy),
            pins_tasks: !self.no_pinning && hardware.claim_cores(&machine)?,
            name,
            machine,
            run_as,
            policy,
            health_script,
            launcher,
            launcher_command,
        })
    }
}

fn usable_account(name: String) -> Result<RunAs> {
    let account = Account::by_name(&name)?;
    let account =
        account.with_context(|| format!("--run-as: there is no account {}", quote(&name)))?;
    let can_switch = geteuid().is_root() || geteuid().as_raw() == account.uid;
    ensure!(can_switch, "only root can run tasks as {name}: start the agent as root, or as {name}");
    Ok(RunAs::Account(name))
}

fn name_from_hostname() -> Result<AgentName> {
    Ok(super::setup::machine_name().context("pass --name")?.as_str().parse()?)
}

fn default_dir(name: &AgentName) -> Result<PathBuf> {
    let agents = if geteuid().is_root() {
        PathBuf::from("/var/lib/tender/agents")
    } else {
        tender_client::default_dev_dir()?.with_file_name("agents")
    };
    Ok(agents.join(name.as_str()))
}

fn attribute(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE, as in rack=r1")?;
    let plain = |c: char| c.is_ascii_alphanumeric() || "._-/".contains(c);
    if key.is_empty() || !key.chars().all(plain) {
        return Err("a key has letters, digits, `.`, `_`, `-` and `/`".into());
    }
    if matches!(key, "hostname" | "gpu.model") {
        return Err(format!("Tender sets {key} itself"));
    }
    if text.len() > MAX_ATTRIBUTE_BYTES || value.contains(char::is_control) {
        return Err(format!("use at most {MAX_ATTRIBUTE_BYTES} bytes, and no control characters"));
    }
    Ok((key.to_owned(), value.to_owned()))
}

fn gpu_time(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_secs(1)..=Duration::from_secs(365 * 86_400);
    let time = humantime::parse_duration(text).ok().filter(|time| allowed.contains(time));
    time.ok_or("expected a time from 1s to 365d, such as 30s or 5m")
}

fn port_range(text: &str) -> Result<PortSet, &'static str> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match (first.parse(), last.parse()) {
        (Ok(first), Ok(last)) if 0 < first && first <= last => Ok(PortSet::range(first, last)),
        _ => Err("expected a range within 1-65535, such as 31000-31999"),
    }
}
