//! `tender dev`: nats-server, a server and agents on this machine.

mod agents;
mod folder;
mod users;

use std::io::Write;
use std::net::Ipv4Addr;
use std::path::{PathBuf, absolute};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bus_schema::ResourceSpec;
use futures_util::future::{join_all, select_all, try_join_all};
use tender_agent::machine::Hardware;
use tender_agent::{Departure, PreparedAgent, RunningAgent};
use tender_client::Connection;
use tender_host::cgroup::{DeviceControl, Scope};
use tender_runtime::Replicas;
use tokio::net::TcpListener;

use self::folder::Folder;
use super::nats::{self, NatsServer};
use super::server::storage::{self, IfEmpty, Settings};
use super::server::{MAX_SHARDS, Server};
use super::signals::Stop;
use super::task_options::TaskOptions;
use super::{connect, in_system, say, systemd};

const DEFAULT_PORT: u16 = 4222;
const DEFAULT_HTTP_PORT: u16 = 7480;
/// The nats-server of a `tender dev` that was just killed takes a moment to let go of its port.
const PORT_PATIENCE: Duration = Duration::from_secs(2);
const REGISTRATION_PATIENCE: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub struct Options {
    /// Holds its data, ports and credentials [default: ~/.local/state/tender/dev]
    #[arg(long, value_name = "D")]
    dir: Option<PathBuf>,
    /// NATS' port; 0 picks a free one [default: as last time, at first 4222 if that is free]
    #[arg(long, value_name = "P")]
    port: Option<u16>,
    /// The dashboard's port; 0 picks a free one [default: as last time, at first 7480 if free]
    #[arg(long, value_name = "P")]
    http_port: Option<u16>,
    /// Also serve Mesos frameworks on this port, with no credentials needed; 0 picks a free one
    #[arg(long, value_name = "P")]
    mesos_port: Option<u16>,
    /// How many allocators share the agents [default: as last time, at first 2]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=MAX_SHARDS))]
    shards: Option<u16>,
    /// How many agents share this machine
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u16).range(..=256))]
    agents: u16,
    /// What each agent has, such as cpus=4,mem=8G [default: an equal part of the machine]
    #[arg(long, value_name = "SPEC")]
    resources: Option<ResourceSpec>,
    /// What denies devices on a hybrid host: v1 rules, the v2 filter, or auto
    #[arg(long, value_name = "auto|v1|v2", default_value_t)]
    device_control: DeviceControl,
    #[command(flatten)]
    tasks: TaskOptions,
    /// For `tender run --local`: be quiet, stop when stdin ends, and then remove the folder
    #[arg(long, hide = true, requires = "dir")]
    private: bool,
}

pub fn run(options: Options) -> Result<()> {
    systemd::enter_own_scope();
    let filter = if options.private { "error,async_nats=off" } else { "warn,async_nats=off" };
    in_system(Some("tender-dev"), filter, async {
        let stop = Stop::on_signals()?;
        let dir = options.dir.clone().map_or_else(tender_client::default_dev_dir, Ok)?;
        let mut folder = Folder::open(absolute(dir)?, options.private)?;
        if options.private {
            stop.also_on_end_of_stdin();
        }
        // Before any child exists. If it fails, the launchers meet the same error and report it.
        let scope = Scope::enter().ok();
        let mut cluster = Cluster::default();
        let served = cluster.serve(&options, &mut folder, &stop).await;
        let withdrawn = folder.remove_env();
        let stopped = cluster.stop().await;
        let left = scope.map_or(Ok(()), Scope::leave).map_err(Into::into);
        first_error([served, withdrawn, stopped, left, folder.close()])
    })
}

/// Whatever has been started so far.
#[derive(Default)]
struct Cluster {
    nats: Option<NatsServer>,
    server: Option<Server>,
    agents: Vec<RunningAgent>,
}

impl Cluster {
    async fn serve(&mut self, options: &Options, folder: &mut Folder, stop: &Stop) -> Result<()> {
        let program = nats::find_or_fetch()?;
        let hardware = Hardware::detect(folder.path())?;
        let mut kept = folder.kept()?;
        let configs = agents::configs(options, folder.path(), &hardware, &kept.user)?;
        let if_empty = if kept.port.is_some() { IfEmpty::BeginAgain } else { IfEmpty::NewCluster };

        let http_port = if options.private { Some(0) } else { options.http_port };
        let http = listen("--http-port", http_port, kept.http_port, DEFAULT_HTTP_PORT).await?;
        let port = match (options.port, kept.port) {
            // nats-server picks it, so that nobody can take it in between.
            (Some(0), None) => 0,
            (asked, last) => {
                listen("--port", asked, last, DEFAULT_PORT).await?.local_addr()?.port()
            }
        };
        let nats_dir = folder.path().join("nats");
        users::write(&nats_dir, &kept, port)?;
        let nats = self.nats.insert(NatsServer::start(program, nats_dir.clone(), port).await?);
        users::write(&nats_dir, &kept, nats.port())?;
        (kept.port, kept.http_port) = (Some(nats.port()), Some(http.local_addr()?.port()));
        let url = format!("nats://{}:{}", Ipv4Addr::LOCALHOST, nats.port());
        let connection = Connection::new(url).with_password(kept.user.as_str(), &kept.password);
        let http_url = format!("http://{}", http.local_addr()?);

        let bus = connect::server_bus(&connection).await?;
        let (shards, replicas) = (options.shards, Replicas::Auto);
        let store = storage::open_streams(&bus.jetstream(), replicas, if_empty).await?;
        folder.keep(&kept)?;
        users::store(&nats_dir, &store).await?;
        let started =
            Server::start(bus, connection.clone(), Settings { shards, replicas, if_empty });
        let server = self.server.insert(started.await?);
        server.serve_http(
            vec![super::health::Door { socket: http, tls: None, takes_passwords: true }],
            None,
        );
        for config in configs {
            let bus = connect::bus(&connection, &format!("agent {}", config.name)).await?;
            let prepared = PreparedAgent::open(config)?;
            if self.agents.is_empty() {
                prepared.isolation().warning().inspect(|warning| say(warning));
            }
            self.agents.push(prepared.start(&bus).await?);
        }

        let serve = async {
            server.ready().await?;
            let registered = try_join_all(self.agents.iter().map(RunningAgent::registered));
            let registered = tokio::time::timeout(REGISTRATION_PATIENCE, registered).await;
            registered.context("the agents have not registered")??;
            if let Some(port) = options.mesos_port {
                let socket = listen("--mesos-port", Some(port), None, port).await?;
                let address = super::mesos::start_open(socket, connection.clone())?;
                say(format_args!(
                    "the Mesos gateway is at http://{address} and needs no credentials: anyone on this machine can run tasks as you"
                ));
            }
            let env = folder.write_env(&connection.url, &kept, &http_url)?;
            announce(options, &connection, &http_url, server.shards(), &env)?;
            let failures = self.agents.iter().map(|agent| Box::pin(agent.failure()));
            tokio::select! {
                failed = nats.supervise() => failed,
                failed = server.follow_settings() => failed,
                (error, ..) = async { select_all(failures).await }, if options.agents > 0 => {
                    Err(error.into())
                }
            }
        };
        stop.unless(serve).await.unwrap_or(Ok(()))
    }

    /// Agents go first, while there is still a server to tell how their tasks ended.
    async fn stop(self) -> Result<()> {
        let agents = self.agents.into_iter().map(|agent| agent.stop(Departure::EndTasks));
        let stopped = join_all(agents).await.into_iter();
        let mut results: Vec<_> = stopped.map(|it| it.map(drop).map_err(Into::into)).collect();
        if let Some(server) = self.server {
            server.stop().await;
        }
        if let Some(nats) = self.nats {
            results.push(nats.stop().await);
        }
        first_error(results)
    }
}

/// A port that was asked for is had or refused. Any other gives way to a free one.
async fn listen(
    flag: &str,
    asked: Option<u16>,
    last: Option<u16>,
    default: u16,
) -> Result<TcpListener> {
    let fixed = asked.filter(|&port| port != 0);
    let wanted = fixed.or(last).or(asked).unwrap_or(default);
    let deadline = Instant::now() + PORT_PATIENCE;
    let error = loop {
        match TcpListener::bind((Ipv4Addr::LOCALHOST, wanted)).await {
            Ok(listener) => return Ok(listener),
            Err(error) if last != Some(wanted) || Instant::now() >= deadline => break error,
            Err(_) => tokio::time::sleep(Duration::from_millis(20)).await,
        }
    };
    if fixed.is_some() {
        anyhow::bail!("cannot listen on port {wanted} ({error}): give {flag} another, or 0");
    }
    if last.is_some() {
        say(format_args!("cannot have port {wanted} again ({error}), so another is used"));
    }
    TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.context("cannot listen on loopback")
}

fn announce(
    options: &Options,
    connection: &Connection,
    http_url: &str,
    shards: u16,
    env: &std::path::Path,
) -> Result<()> {
    if options.private {
        return writeln!(std::io::stdout(), "ready").or_else(|error| match error.kind() {
            // Whoever started us has gone, and the end of stdin will stop us.
            std::io::ErrorKind::BrokenPipe => Ok(()),
            _ => Err(error.into()),
        });
    }
    let (url, agents) = (&connection.url, options.agents);
    say(format_args!(
        "ready at {url} with {shards} shard(s) and {agents} agent(s); Ctrl-C stops it"
    ));
    say(format_args!("the dashboard is at {http_url}"));
    let settings = options.dir.as_ref().map(|_| format!("set -a; . '{}'; set +a; ", env.display()));
    let settings = settings.unwrap_or_default();
    say(format_args!("in another terminal, try: {settings}tender run -- echo hello"));
    Ok(())
}

/// Returns the first error, and says the others.
fn first_error(results: impl IntoIterator<Item = Result<()>>) -> Result<()> {
    let mut errors = results.into_iter().filter_map(Result::err);
    let first = errors.next();
    errors.for_each(|error| say(format_args!("{error:#}")));
    first.map_or(Ok(()), Err)
}
