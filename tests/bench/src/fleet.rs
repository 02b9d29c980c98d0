//! Starting and stopping many emulated agents.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bus_schema::internal::{ALL_AGENTS, Launch, agent_hears, agent_subject};
use bus_schema::limits::MAX_GPUS_PER_AGENT;
use bus_schema::{AgentName, Milli, ResourceSpec, Resources};
use futures_util::{StreamExt, TryStreamExt, stream};
use tender_agent::core::Settings;
use tender_client::Connection;
use tender_runtime::Bus;
use tokio::sync::watch;

use crate::host::Host;
use crate::machine::machine;
use crate::recorder::Recorder;
use crate::runtime;

pub(crate) const THREAD: &str = "agents";
const DEFAULT_PREFIX: &str = "emulated";
const DEFAULT_MODEL: &str = "Emulated GPU 80GB";
const DEFAULT_CONNECTIONS: u16 = 2;
const CONNECTING_AT_ONCE: usize = 16;
const REGISTRATION_PATIENCE: Duration = Duration::from_secs(300);

#[derive(Debug, Clone, clap::Args)]
pub struct FleetOptions {
    /// How many agents
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    pub count: u32,
    /// What each has. What is left out is as in cpus=64,mem=512G,disk=1T,gpus=8
    #[arg(long, value_name = "SPEC")]
    pub resources: Option<ResourceSpec>,
    /// They are named PREFIX-01, PREFIX-02 and so on
    #[arg(long, default_value = DEFAULT_PREFIX)]
    pub prefix: String,
    #[arg(long, value_name = "MODEL", default_value = DEFAULT_MODEL)]
    pub gpu_model: String,
    /// How many connections to NATS they share, each with a thread
    #[arg(long, value_name = "N", default_value_t = DEFAULT_CONNECTIONS)]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=256))]
    pub connections: u16,
    /// Each has a connection and a login of its own instead, from the folder `agents` of `tender init`
    #[arg(long, value_name = "D")]
    pub logins: Option<PathBuf>,
}

impl FleetOptions {
    pub fn new(count: u32) -> Self {
        let (prefix, gpu_model) = (DEFAULT_PREFIX.into(), DEFAULT_MODEL.into());
        Self {
            count,
            resources: None,
            prefix,
            gpu_model,
            connections: DEFAULT_CONNECTIONS,
            logins: None,
        }
    }

    pub(crate) fn name(&self, number: u32) -> Result<AgentName> {
        let digits = self.count.to_string().len().max(2);
        format!("{}-{number:0digits$}", self.prefix).parse().context("give another --prefix")
    }

    fn agent(&self, number: u32) -> Result<Settings> {
        let mut total = Resources::new(Milli::whole(64), 512 * 1024).with_gpus(Milli::whole(8));
        total.disk_mib = 1024 * 1024;
        let total = self.resources.clone().unwrap_or_default().over(total);
        ensure!(
            total.gpus.is_whole() && total.gpus <= Milli::whole(MAX_GPUS_PER_AGENT as u64),
            "an agent cannot have {} GPUs: give a whole number up to {MAX_GPUS_PER_AGENT}",
            total.gpus
        );
        let name = self.name(number)?;
        // Made from the name, so that a fleet which is started again is the same agents.
        let mut identity = DefaultHasher::new();
        name.hash(&mut identity);
        let machine = machine(&name, total, &self.gpu_model);
        Ok(Settings { name, identity: identity.finish(), machine })
    }
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Condition {
    pub welcomed: u32,
    pub failure: Option<String>,
    is_stopping: bool,
}

/// The tasks of a whole fleet.
#[derive(Debug, Default)]
pub(crate) struct Slots {
    pub started: AtomicU64,
    /// Of those.
    pub in_gangs: AtomicU64,
    pub preemptible: AtomicU64,
    pub ended: AtomicU64,
    /// In seconds: from when a task was due to end until its agent starts another in its place.
    pub gaps: Recorder,
    /// Once this is set each host adds the gaps that are still open, or a stranded slot would never show.
    pub are_gaps_wanted: AtomicBool,
    pub hosts_counted: AtomicU32,
    pub watcher: OnceLock<mpsc::Sender<Launch>>,
}

impl Slots {
    pub fn busy(&self) -> u64 {
        self.started.load(Ordering::Relaxed).saturating_sub(self.ended.load(Ordering::Relaxed))
    }
}

/// Its methods block. Dropping it silences its agents, as a power cut would.
pub struct Fleet {
    count: u32,
    condition: watch::Sender<Condition>,
    slots: Arc<Slots>,
    threads: Vec<JoinHandle<()>>,
}

impl Fleet {
    pub fn start(connection: &Connection, options: &FleetOptions) -> Result<Self> {
        let (count, connections) = (options.count, u32::from(options.connections.max(1)));
        let (condition, slots, threads) = Default::default();
        let mut fleet = Self { count, condition, slots, threads };
        for first in 1..=connections.min(count) {
            let numbers = (first..=count).step_by(connections as usize);
            let agents = numbers.map(|number| options.agent(number)).collect::<Result<_>>()?;
            let (connection, condition) = (connection.clone(), fleet.condition.clone());
            let (slots, logins) = (fleet.slots.clone(), options.logins.clone());
            fleet.threads.push(thread::Builder::new().name(THREAD.into()).spawn(move || {
                let outcome = actix::System::new().block_on(async {
                    let groups = match &logins {
                        Some(folder) => connect_each(folder, agents).await?,
                        None => vec![(connect(&connection).await?, agents)],
                    };
                    let is_alone = connections == 1 && logins.is_none();
                    let _service = Host::serve(groups, is_alone, condition.clone(), slots).await?;
                    condition.subscribe().wait_for(|condition| condition.is_stopping).await?;
                    anyhow::Ok(())
                });
                if let Err(error) = outcome {
                    condition.send_modify(|it| it.failure = Some(format!("{error:#}")));
                }
            })?);
        }
        Ok(fleet)
    }

    pub(crate) fn slots(&self) -> &Slots {
        &self.slots
    }

    /// Every launch that its agents start from now on. Only the first caller gets any.
    pub fn launches(&self) -> mpsc::Receiver<Launch> {
        let (sender, receiver) = mpsc::channel();
        self.slots.watcher.get_or_init(|| sender);
        receiver
    }

    /// Waits until an allocator has accepted each agent.
    pub fn registered(&mut self) -> Result<()> {
        let all = self.wait_until(|condition| condition.welcomed >= self.count);
        let all =
            runtime()?.block_on(async { tokio::time::timeout(REGISTRATION_PATIENCE, all).await });
        all.with_context(|| {
            let welcomed = self.condition.borrow().welcomed;
            format!("{welcomed} of {} agents have registered: is a server running?", self.count)
        })?
    }

    /// Waits until an agent cannot go on, and tells why.
    pub fn failure(&mut self) -> anyhow::Error {
        let failed = runtime().and_then(|runtime| runtime.block_on(self.wait_until(|_| false)));
        failed.err().unwrap_or_else(|| anyhow!("the agents have stopped"))
    }

    async fn wait_until(&self, holds: impl Fn(&Condition) -> bool) -> Result<()> {
        let mut condition = self.condition.subscribe();
        let reached = condition.wait_for(|it| it.failure.is_some() || holds(it)).await?;
        reached.failure.clone().map_or(Ok(()), |failure| Err(anyhow!(failure)))
    }
}

impl Drop for Fleet {
    fn drop(&mut self) {
        self.condition.send_modify(|condition| condition.is_stopping = true);
        for thread in self.threads.drain(..) {
            if thread.join().is_err() {
                tracing::error!("a thread of emulated agents has panicked");
            }
        }
    }
}

async fn connect(connection: &Connection) -> Result<Bus> {
    let options = connection.options()?.name("tender-bench agents");
    Ok(Bus::connect(options, connection.servers()?).await?)
}

/// Each also hears all else that a real agent subscribes to, such as the list of users.
async fn connect_each(logins: &Path, agents: Vec<Settings>) -> Result<Vec<(Bus, Vec<Settings>)>> {
    let connect_one = async |agent: Settings| {
        let file = logins.join(agent.name.as_str()).join("env");
        let bus = connect(&Connection::from_env_file(&file)?).await?;
        let is_hosts = |it: &String| *it == agent_subject(&agent.name) || it == ALL_AGENTS;
        for subject in agent_hears(&agent.name).into_iter().filter(|it| !is_hosts(it)) {
            actix::spawn(bus.client().subscribe(subject).await?.for_each(async |_| ()));
        }
        Ok((bus, vec![agent]))
    };
    stream::iter(agents).map(connect_one).buffered(CONNECTING_AT_ONCE).try_collect().await
}
