//! Real NATS servers and real Tender servers, each a process, for emulated agents to join.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bus_schema::v1::AgentState;
use tempfile::TempDir;
use tender_client::{Client, Connection};
use tender_runtime::{Bus, Store};

use crate::daemon::{Daemon, threads_of};
use crate::nats::{self, Nats};
use crate::{Fleet, FleetOptions, runtime};

const USER: &str = "bench";
const SETUP: &str = "cluster";
const TOOK: &str = "took the lease";
const TWO_SLOTS: &str = "cpus=2,mem=8G,gpus=0";
const ROSTER_PATIENCE: Duration = Duration::from_secs(300);

pub struct Cluster {
    pub servers: Vec<Daemon>,
    pub nats: Vec<Daemon>,
    /// With an administrator's rights.
    pub connection: Connection,
    /// Of NATS, if it asks for no login.
    pub url: Option<String>,
    pub dir: TempDir,
    tender: PathBuf,
    shards: u16,
    started: u32,
}

impl Cluster {
    /// One open NATS and one server.
    pub fn start(tender: &Path, shards: u16) -> Result<Self> {
        Self::on(Nats::start()?, tender, shards)
    }

    pub fn on(Nats { daemon, url, dir }: Nats, tender: &Path, shards: u16) -> Result<Self> {
        // This NATS asks for no login, so the password means nothing.
        let connection = Connection::new(&url).with_password(USER, USER);
        let (nats, url, tender) = (vec![daemon], Some(url), tender.into());
        Self { servers: Vec::new(), nats, connection, url, dir, tender, shards, started: 0 }
            .with_servers(1)
    }

    /// Three NATS servers and two Tender servers as `tender init --tls` sets them up, with a login for
    /// each of so many agents.
    pub fn secured(tender: &Path, shards: u16, agents: u32) -> Result<Self> {
        let dir = tempfile::tempdir()?;
        let listeners = (0..6).map(|_| TcpListener::bind("127.0.0.1:0"));
        let ports =
            listeners.collect::<Vec<_>>().into_iter().map(|it| Ok(it?.local_addr()?.port()));
        let ports = ports.collect::<Result<Vec<_>>>()?;
        let mut init = Command::new(tender);
        init.args(["init", "--tls", "--dir", SETUP, "--store-dir", "store"]).current_dir(&dir);
        init.args(ports.chunks(2).map(|it| format!("--nats=127.0.0.1:{}:{}", it[0], it[1])));
        for number in 1..=agents {
            init.arg(format!("--agent={}", FleetOptions::new(agents).name(number)?));
        }
        let done = init.env_clear().output()?;
        ensure!(done.status.success(), "init failed: {}", String::from_utf8_lossy(&done.stderr));
        let (setup, mut nats) = (dir.path().join(SETUP), Vec::new());
        for host in std::fs::read_dir(setup.join("nats"))? {
            let (host, mut command) = (host?.path(), Command::new(nats::program("2.15")));
            command.arg("--config").arg(host.join("nats.conf"));
            nats.push(Daemon::start(&mut command, &host.join("log"))?);
        }
        nats.iter_mut().try_for_each(|it| it.says("Server is ready").map(drop))?;
        let connection = Connection::from_env_file(&setup.join("users/admin/env"))?;
        let tender = tender.into();
        Self { servers: Vec::new(), nats, connection, url: None, dir, tender, shards, started: 0 }
            .with_servers(2)
    }

    fn with_servers(mut self, count: usize) -> Result<Self> {
        for _ in 0..count {
            self.start_server()?.says("the server is ready")?;
        }
        Ok(self)
    }

    fn start_server(&mut self) -> Result<&mut Daemon> {
        let (dir, mut command) = (self.dir.path(), Command::new(&self.tender));
        self.started += 1;
        let own = dir.join(format!("server-{}", self.started));
        command.args(["server", "--http", "127.0.0.1:0", "--shards", &self.shards.to_string()]);
        // No setting of the caller's may lead it to another cluster or to a trace collector.
        command.arg("--dir").arg(&own).env_clear().env("HOME", dir);
        match &self.url {
            Some(url) => command.arg("--open").env("NATS_URL", url).env("TENDER_USER", USER),
            None => command.env("TENDER_ENV_FILE", dir.join(SETUP).join("servers/default/env")),
        };
        self.servers.push(Daemon::start(&mut command, &own.with_extension("log"))?);
        self.servers.last_mut().context("there is no server")
    }

    pub fn open_url(&self) -> Result<&str> {
        self.url.as_deref().context("this cluster asks for logins")
    }

    /// Returns once all are on the roster and can be offered.
    pub fn add_agents(&self, count: u32, connections: u16) -> Result<Fleet> {
        let mut options = FleetOptions::new(count);
        options.resources = Some(TWO_SLOTS.parse()?);
        options.connections = connections;
        options.logins = self.url.is_none().then(|| self.dir.path().join(SETUP).join("agents"));
        let mut fleet = Fleet::start(&self.connection, &options)?;
        fleet.registered()?;
        runtime()?.block_on(self.until_on_roster(count))?;
        ensure!(self.active_agents()? == count as usize, "not every agent is listed as active");
        Ok(fleet)
    }

    async fn until_on_roster(&self, count: u32) -> Result<()> {
        let bus = Bus::connect(self.connection.options()?, self.connection.servers()?).await?;
        let jetstream = bus.jetstream();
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
            let connection = Connection::new(self.open_url()?).with_password(&name, &name);
            anyhow::Ok(Client::connect(&connection).await?)
        };
        futures_util::future::try_join_all((0..users).map(user).map(connect)).await
    }

    pub fn active_agents(&self) -> Result<usize> {
        let list = async { Client::connect(&self.connection).await?.agents().await };
        let agents = runtime()?.block_on(list).context("cannot list the agents")?;
        Ok(agents.iter().filter(|agent| agent.state == AgentState::Active).count())
    }

    /// Kills the server that has the proxies, and returns once another has taken a lease of its. If it was
    /// the only one, another is started, which waits out the leases as a standby would.
    pub fn kill_server(&mut self) -> Result<()> {
        let epoch = |server: &Daemon| {
            let said = server.said()?;
            let taken = said.lines().rfind(|it| it.contains(TOOK) && it.contains("frameworks"));
            // Lines begin with their time.
            anyhow::Ok(taken.map(str::to_owned))
        };
        let epochs = self.servers.iter().map(epoch).collect::<Result<Vec<_>>>()?;
        let holder =
            (0..epochs.len()).max_by_key(|&at| &epochs[at]).context("there is no server")?;
        self.servers.remove(holder).kill()?;
        if self.servers.is_empty() {
            self.start_server()?;
        }
        self.servers[0].forget_what_it_said()?;
        self.servers[0].says(TOOK).map(drop)
    }

    pub fn server_kib(&self) -> Result<f64> {
        resident_kib(&self.servers)
    }

    pub fn nats_kib(&self) -> Result<f64> {
        resident_kib(&self.nats)
    }

    /// The CPU time so far of each shard and of everything else, in a fixed order.
    pub fn cpu_times(&self) -> Result<Vec<(String, Duration)>> {
        let threads = |all: &[Daemon]| all.iter().map(Daemon::threads).collect::<Result<Vec<_>>>();
        let server = threads(&self.servers)?.concat();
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
            ("NATS".into(), sum(&threads(&self.nats)?.concat(), &|_| true)),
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
        let said = self.servers.iter().map(Daemon::said).collect::<Result<String>>()?;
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

fn resident_kib(processes: &[Daemon]) -> Result<f64> {
    processes.iter().map(|process| Ok(process.resident_kib()? as f64)).sum()
}
