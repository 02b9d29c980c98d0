//! A real NATS and a real `tender server`, each a process, for emulated agents to join.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bus_schema::v1::AgentState;
use tender_client::{Client, Connection};
use tender_runtime::Store;

use crate::daemon::{Daemon, threads_of};
use crate::nats::Nats;
use crate::{Fleet, FleetOptions, runtime};

const USER: &str = "bench";
const TWO_SLOTS: &str = "cpus=2,mem=8G,gpus=0";
const ROSTER_PATIENCE: Duration = Duration::from_secs(300);

pub struct Cluster {
    pub server: Daemon,
    pub nats: Nats,
    pub connection: Connection,
    tender: PathBuf,
    shards: u16,
}

impl Cluster {
    pub fn start(tender: &Path, shards: u16) -> Result<Self> {
        let nats = Nats::start()?;
        let mut server = start_server(tender, &nats, shards)?;
        server.says("the server is ready")?;
        // This NATS asks for no login, so the password means nothing.
        let connection = Connection::new(&nats.url).with_password(USER, USER);
        Ok(Self { server, nats, connection, tender: tender.into(), shards })
    }

    /// Returns once all are on the roster and can be offered.
    pub fn add_agents(&self, count: u32, connections: u16) -> Result<Fleet> {
        let mut options = FleetOptions::new(count);
        options.resources = Some(TWO_SLOTS.parse()?);
        options.connections = connections;
        let mut fleet = Fleet::start(&self.connection, &options)?;
        fleet.registered()?;
        runtime()?.block_on(self.until_on_roster(count))?;
        ensure!(self.active_agents()? == count as usize, "not every agent is listed as active");
        Ok(fleet)
    }

    async fn until_on_roster(&self, count: u32) -> Result<()> {
        let jetstream = async_nats::jetstream::new(async_nats::connect(&self.nats.url).await?);
        let (store, began) = (Store::open(&jetstream).await?, Instant::now());
        let stream = jetstream.get_stream(Store::STREAM).await?;
        // The count of all records is the cheaper question, so it goes first.
        while stream.get_info().await?.state.messages < count.into()
            || store.keys("roster").await?.len() < count as usize
        {
            ensure!(began.elapsed() < ROSTER_PATIENCE, "not every agent has got onto the roster");
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
        Ok(())
    }

    pub async fn log_in(&self, users: u32) -> Result<Vec<Client>> {
        let connect = async |name: String| {
            Client::connect(&Connection::new(&self.nats.url).with_password(&name, &name)).await
        };
        Ok(futures_util::future::try_join_all((0..users).map(user).map(connect)).await?)
    }

    pub fn active_agents(&self) -> Result<usize> {
        let list = async { Client::connect(&self.connection).await?.agents().await };
        let agents = runtime()?.block_on(list).context("cannot list the agents")?;
        Ok(agents.iter().filter(|agent| agent.state == AgentState::Active).count())
    }

    /// Kills the server and starts another, which waits out the leases as a standby would.
    pub fn replace_server(&mut self) -> Result<()> {
        self.server.kill()?;
        self.server = start_server(&self.tender, &self.nats, self.shards)?;
        Ok(())
    }

    /// The CPU time so far of each shard and of everything else, in a fixed order.
    pub fn cpu_times(&self) -> Result<Vec<(String, Duration)>> {
        let server = self.server.threads()?;
        let sum = |threads: &[(String, Duration)], counts: &dyn Fn(&str) -> bool| {
            threads.iter().filter(|(name, _)| counts(name)).map(|&(_, time)| time).sum()
        };
        let named: Vec<_> =
            (0..self.shards).map(|it| format!("shard-{it}")).chain(["frameworks".into()]).collect();
        let mut times: Vec<_> =
            named.iter().map(|name| (name.clone(), sum(&server, &|it| it == name))).collect();
        let own = threads_of(std::process::id())?;
        times.extend([
            ("rest of server".into(), sum(&server, &|it| !named.iter().any(|name| name == it))),
            ("NATS".into(), sum(&self.nats.daemon.threads()?, &|_| true)),
            ("emulated agents".into(), sum(&own, &|it| it == crate::fleet::THREAD)),
            ("emulated frameworks".into(), sum(&own, &|it| it == super::load::THREAD)),
        ]);
        Ok(times)
    }

    /// The CPU seconds that each part has used since `before`.
    pub fn cpu_since(&self, before: &[(String, Duration)]) -> Result<Vec<(String, f64)>> {
        let now = self.cpu_times()?.into_iter().zip(before);
        Ok(now
            .map(|((name, now), (_, then))| (name, now.saturating_sub(*then).as_secs_f64()))
            .collect())
    }

    /// What the server has complained of, so that no figure hides it.
    pub fn show_warnings(&self) -> Result<()> {
        const SHOWN: usize = 5;
        let said = self.server.said()?;
        let is_trouble = |line: &&str| {
            (line.contains("WARN") || line.contains("ERROR")) && !line.contains("cluster is open")
        };
        let trouble: Vec<_> = said.lines().filter(is_trouble).collect();
        trouble.iter().take(SHOWN).for_each(|line| eprintln!("the server said: {line}"));
        if trouble.len() > SHOWN {
            eprintln!("and {} more", trouble.len() - SHOWN);
        }
        Ok(())
    }
}

pub fn user(number: u32) -> String {
    format!("user{number}")
}

fn start_server(tender: &Path, nats: &Nats, shards: u16) -> Result<Daemon> {
    let mut command = Command::new(tender);
    command.args(["server", "--http", "127.0.0.1:0", "--shards", &shards.to_string()]);
    command.args(["--open", "--dir"]).arg(nats.dir.path().join("server"));
    // No setting of the caller's may lead it to another cluster or to a trace collector.
    command.env_clear().env("HOME", nats.dir.path());
    command.env("NATS_URL", &nats.url).env("TENDER_USER", USER);
    Daemon::start(&mut command, &nats.dir.path().join("server.log"))
}
