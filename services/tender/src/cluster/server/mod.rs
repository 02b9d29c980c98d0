//! `tender server`.

mod duty;
mod mark;
mod sharing;
pub mod storage;

use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::StreamExt;
use futures_util::future::{join_all, try_join_all};
use tender_client::Connection;
use tender_runtime::{Bus, Replicas, ServerId};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::MissedTickBehavior;
use tracing::{debug, info, warn};

use self::duty::{Candidacy, Duty};
use self::mark::Mark;
use self::sharing::{Peers, Presence};
use self::storage::{IfEmpty, Settings, Storage};
use super::doctor::checkup::{self, Post, Role};
use super::health::{Door, NEEDS_TLS};
use super::keeper::renewal::Renewal;
use super::metrics::server::Leases;
use super::signals::Stop;
use super::{connect, discovery, health, own_program, tls};

pub const MAX_SHARDS: i64 = 256;
const DEFAULT_HTTP: &str = "127.0.0.1:7480";

#[derive(clap::Args)]
pub struct Options {
    /// Where it notes which clusters it has served [default: /var/lib/tender/server for root]
    #[arg(long, value_name = "D")]
    dir: Option<PathBuf>,
    /// How many allocators share the agents [default: as stored with the cluster, at first 2]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=MAX_SHARDS))]
    shards: Option<u16>,
    /// How many NATS servers keep each record; it is never lowered [default: 3 on a NATS cluster, else 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=5))]
    replicas: Option<u8>,
    /// Serve /healthz and /metrics here, and on loopback or behind a proxy the dashboard too [default: 127.0.0.1:7480, if free]
    #[arg(long, value_name = "ADDR")]
    http: Option<SocketAddr>,
    /// Serve all of those here over TLS; beyond loopback the dashboard needs a login
    #[arg(long, value_name = "ADDR", requires = "tls_cert")]
    https: Option<SocketAddr>,
    #[command(flatten)]
    tls: tls::Options,
    /// The dashboard links each job to its trace at this address, in which {trace_id} stands for the id
    #[arg(long, value_parser = trace_viewer, value_name = "URL")]
    trace_viewer: Option<String>,
    /// Serve a NATS that asks for no login, where anyone can speak as anyone
    #[arg(long)]
    open: bool,
    /// Go on although JetStream has lost the cluster's jobs and settings
    #[arg(long)]
    start_empty: bool,
    #[command(flatten)]
    _config: crate::config::Flag,
}

pub async fn run(options: Options) -> Result<()> {
    let (stop, connection) = (Stop::on_signals()?, Connection::from_env()?);
    let doors = doors(&options).await?;
    let replicas = options.replicas.map_or(Replicas::Auto, |count| Replicas::Exactly(count.into()));
    let mark = Mark::new(options.dir.clone(), &connection)?;
    let if_empty = match mark.exists()? {
        _ if options.start_empty => IfEmpty::BeginAgain,
        true => IfEmpty::Refuse,
        false => IfEmpty::NewCluster,
    };
    let start = async {
        let bus = connect::server_bus(&connection).await?;
        ensure!(
            options.open || bus.client().server_info().auth_required,
            "NATS at {} asks for no login, so anyone could speak as anyone. Set it up with \
             `tender init`, or pass --open and start the agents with --run-as",
            connection.address()
        );
        let settings = Settings { shards: options.shards, replicas, if_empty };
        let server = Server::start(bus, connection.clone(), settings).await?;
        mark.leave().map(|()| server)
    };
    let Some(server) = stop.unless(start).await else { return Ok(()) };
    let mut server = server?;
    for door in &doors {
        let address = door.socket.local_addr()?;
        match (&door.tls, door.takes_passwords) {
            (Some(_), _) => info!("the dashboard is at https://{address}"),
            (None, true) => info!("the dashboard is at http://{address}"),
            (None, false) => info!("http://{address} has /healthz and /metrics; {NEEDS_TLS}"),
        }
    }
    server.serve_http(doors, options.trace_viewer.clone());
    let post =
        Post { role: Role::Server, certificate_ends: options.tls.expiry()?, ..Post::default() };
    checkup::start(&server.bus, &connection, post);
    let mut renewal = Renewal::start(server.bus.client(), &connection).await?;
    let hosts_change = async {
        loop {
            let now = renewal.next().await;
            Mark::new(options.dir.clone(), &now)?.leave()?;
            if now.url != connection.url {
                return Ok(());
            }
        }
    };
    let serve = async {
        server.ready().await?;
        info!(shards = server.shards(), "the server is ready");
        server.follow_settings().await
    };
    let outcome = stop
        .unless(async {
            tokio::select! { it = serve => it, it = hosts_change => it }
        })
        .await;
    server.stop().await;
    let Some(()) = outcome.transpose()? else { return Ok(()) };
    // Each of its many connections has its own list of hosts.
    info!("the NATS hosts have changed, so the server starts again");
    let error = Command::new(own_program()).args(std::env::args_os().skip(1)).exec();
    Err(error).context("cannot start again")
}

fn trace_viewer(text: &str) -> Result<String, &'static str> {
    let is_web = text.starts_with("http://") || text.starts_with("https://");
    let example = "write an address such as https://jaeger.lab.example/trace/{trace_id}";
    (is_web && text.contains("{trace_id}")).then(|| text.to_owned()).ok_or(example)
}

async fn doors(options: &Options) -> Result<Vec<Door>> {
    let (mut doors, tls) = (Vec::new(), options.tls.acceptor()?);
    if let Some(socket) = listen(options.http).await? {
        let takes_passwords = options.tls.trusts_plain(socket.local_addr()?);
        doors.push(Door { socket, tls: None, takes_passwords });
    }
    ensure!(tls.is_none() || options.https.is_some(), "--tls-cert needs an address, in --https");
    if let Some(address) = options.https {
        let socket = TcpListener::bind(address).await;
        let socket = socket.with_context(|| format!("cannot listen on {address} for --https"))?;
        doors.push(Door { socket, tls, takes_passwords: true });
    }
    Ok(doors)
}

async fn listen(address: Option<SocketAddr>) -> Result<Option<TcpListener>> {
    if let Some(address) = address {
        let bound = TcpListener::bind(address).await;
        return bound.map(Some).with_context(|| format!("cannot listen on {address} for --http"));
    }
    let bound = TcpListener::bind(DEFAULT_HTTP).await.inspect_err(|error| {
        warn!(%error, "cannot listen on {DEFAULT_HTTP}, so there is no dashboard: pass --http");
    });
    Ok(bound.ok())
}

/// A candidate for every lease of the cluster.
pub struct Server {
    id: ServerId,
    connection: Connection,
    bus: Bus,
    storage: Storage,
    shards: u16,
    candidacies: Vec<Candidacy>,
    leases: watch::Sender<Leases>,
}

impl Server {
    pub async fn start(bus: Bus, connection: Connection, settings: Settings) -> Result<Self> {
        let id = getrandom::u64().map_err(|error| anyhow!("cannot draw an id: {error}"))?;
        let open = async || Storage::open(&bus, &connection, settings).await;
        let (storage, shards) = storage::patiently(&bus, open).await?;
        discovery::start(&bus, id).await?;
        health::answer_requests(&bus).await?;
        let (candidacies, leases) = Default::default();
        let mut server = Self { id, connection, bus, storage, shards, candidacies, leases };
        server.stand();
        Ok(server)
    }

    pub fn serve_http(&self, doors: Vec<Door>, trace_viewer: Option<String>) {
        let (bus, connection) = (self.bus.clone(), self.connection.clone());
        tokio::spawn(health::serve(doors, bus, connection, self.leases.subscribe(), trace_viewer));
    }

    pub fn shards(&self) -> u16 {
        self.shards
    }

    /// Waits until every duty is done, here or by another server.
    pub async fn ready(&mut self) -> Result<()> {
        try_join_all(self.candidacies.iter_mut().map(Candidacy::covered)).await.map(drop)
    }

    /// Shares the leases with other servers, and starts afresh whenever one of them changes the
    /// shard count. It returns only an error.
    pub async fn follow_settings(&mut self) -> Result<()> {
        loop {
            let shards = tokio::select! {
                shards = self.storage.tend_until_changed(self.shards) => shards,
                failure = self.share_leases() => return failure,
            };
            warn!(from = self.shards, to = shards, "the shard count has changed");
            withdraw(&mut self.candidacies).await;
            self.shards = shards;
            self.stand();
        }
    }

    async fn share_leases(&self) -> Result<()> {
        let mut heard = self.bus.client().subscribe(sharing::SUBJECT).await?;
        let (mut peers, mut ticks) = (Peers::default(), tokio::time::interval(sharing::PERIOD));
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                Some(message) = heard.next() => match serde_json::from_slice(&message.payload) {
                    Ok(presence) => peers.hear(Instant::now(), presence),
                    Err(error) => debug!(%error, "ignored a server's word that cannot be read"),
                },
                _ = ticks.tick() => {
                    self.candidacies.iter().try_for_each(Candidacy::check)?;
                    self.take_stock(&mut peers);
                }
            }
        }
    }

    fn take_stock(&self, peers: &mut Peers) {
        let mut held = self.candidacies.iter().filter(|it| it.is_serving());
        let own = Presence {
            server: self.id,
            leases: self.candidacies.len(),
            held: held.clone().count(),
            fit: self.candidacies.iter().all(Candidacy::is_fit),
        };
        if self.bus.is_connected() {
            self.bus.publish(sharing::SUBJECT.into(), &own);
        }
        if let Some((heir, lease)) = peers.heir(Instant::now(), &own).zip(held.next()) {
            lease.hand_to(heir);
        }
    }

    /// Releases its leases, so that another server takes over at once.
    pub async fn stop(mut self) {
        let ((), finished) = tokio::join!(withdraw(&mut self.candidacies), self.bus.finish());
        if let Err(error) = finished {
            debug!(%error, "the server stops without NATS");
        }
    }

    fn stand(&mut self) {
        let stand = |duty| Candidacy::start(duty, self.id, self.connection.clone(), self.shards);
        self.candidacies = Duty::all(self.shards).map(stand).collect();
        self.leases.send_replace(self.candidacies.iter().map(Candidacy::watch).collect());
    }
}

async fn withdraw(candidacies: &mut Vec<Candidacy>) {
    join_all(candidacies.drain(..).map(Candidacy::withdraw)).await;
}
