//! `tender server`.

mod duty;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::{join_all, try_join_all};
use serde::{Deserialize, Serialize};
use tender_client::Connection;
use tender_runtime::{Bus, Store};
use tokio::net::TcpListener;
use tracing::{debug, info, warn};

use self::duty::{Candidacy, Duty};
use super::signals::Stop;
use super::{connect, health};

const DEFAULT_SHARDS: u16 = 2;
pub const MAX_SHARDS: i64 = 256;
const SETTINGS_KEY: &str = "cluster";
const SETTINGS_CHECK: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Options {
    /// The server's folder. All its state is in JetStream, so it keeps nothing there
    #[arg(long, value_name = "D")]
    dir: Option<PathBuf>,
    /// How many allocators share the agents [default: as stored with the cluster, at first 2]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=MAX_SHARDS))]
    shards: Option<u16>,
    /// Serve /healthz at this address, such as 127.0.0.1:7480
    #[arg(long, value_name = "ADDR")]
    http: Option<SocketAddr>,
}

pub async fn run(options: Options) -> Result<()> {
    let (stop, connection) = (Stop::on_signals()?, Connection::from_env()?);
    let mut listener = None;
    if let Some(address) = options.http {
        let bound = TcpListener::bind(address).await;
        listener = Some(bound.with_context(|| format!("cannot listen on {address} for --http"))?);
    }
    let Some(server) = stop.unless(Server::start(connection, options.shards)).await else {
        return Ok(());
    };
    let mut server = server?;
    if let Some(listener) = listener {
        info!("serving http://{}/healthz", listener.local_addr()?);
        tokio::spawn(health::serve(listener, server.bus().clone(), server.connection.clone()));
    }
    let serve = async {
        server.ready().await?;
        info!(shards = server.shards(), "the server is ready");
        server.follow_settings().await
    };
    let outcome = stop.unless(serve).await;
    server.stop().await;
    outcome.unwrap_or(Ok(()))
}

/// What all servers of a cluster must agree on.
#[derive(Serialize, Deserialize)]
struct Settings {
    shards: u16,
}

/// A candidate for every lease of the cluster.
pub struct Server {
    connection: Connection,
    bus: Bus,
    store: Store,
    shards: u16,
    candidacies: Vec<Candidacy>,
}

impl Server {
    /// `shards` replaces the count that is stored with the cluster.
    pub async fn start(connection: Connection, shards: Option<u16>) -> Result<Self> {
        let bus = connect::server_bus(&connection).await?;
        let store = Store::open(&async_nats::jetstream::new(bus.client().clone())).await?;
        super::first_users::begin(&store, &connection).await?;
        let settings = Settings { shards: shards.unwrap_or(DEFAULT_SHARDS) };
        if !store.create(SETTINGS_KEY, &settings).await? && shards.is_some() {
            store.put(SETTINGS_KEY, &settings).await?;
        }
        let shards = store.get(SETTINGS_KEY).await?.unwrap_or(settings).shards;
        let mut server = Self { connection, bus, store, shards, candidacies: Vec::new() };
        server.stand();
        Ok(server)
    }

    pub fn bus(&self) -> &Bus {
        &self.bus
    }

    pub fn shards(&self) -> u16 {
        self.shards
    }

    /// Waits until every duty is done, here or by another server.
    pub async fn ready(&mut self) -> Result<()> {
        try_join_all(self.candidacies.iter_mut().map(Candidacy::covered)).await.map(drop)
    }

    /// Starts afresh whenever another server changes the shard count. It returns only an error.
    pub async fn follow_settings(&mut self) -> Result<()> {
        loop {
            tokio::time::sleep(SETTINGS_CHECK).await;
            self.candidacies.iter().try_for_each(Candidacy::check)?;
            match self.store.get::<Settings>(SETTINGS_KEY).await {
                Ok(Some(Settings { shards })) if shards != self.shards => {
                    warn!(from = self.shards, to = shards, "the shard count has changed");
                    withdraw(&mut self.candidacies).await;
                    self.shards = shards;
                    self.stand();
                }
                Ok(_) => {}
                Err(error) => debug!(%error, "the shard count will be checked later"),
            }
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
        let stand = |duty| Candidacy::start(duty, self.connection.clone(), self.shards);
        self.candidacies = Duty::all(self.shards).map(stand).collect();
    }
}

async fn withdraw(candidacies: &mut Vec<Candidacy>) {
    join_all(candidacies.drain(..).map(Candidacy::withdraw)).await;
}
