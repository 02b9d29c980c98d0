//! One picture of the cluster, shared by all who look at it.
//!
//! Nothing is read until somebody asks, except for a slow sample of what is in use.

mod cached;
mod conduct;
mod gpus;
mod history;
mod waits;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bus_schema::v1::{
    AgentRow, Code, Explanation, FrameworkRow, JobExplanation, JobId, JobRow, ListUsage, Problem,
    RoleRow, TaskRow, UsageRow, WhyFramework,
};
use bus_schema::{FrameworkId, Resources};
use tender_client::{Client, Connection, Error};
use tokio::sync::OnceCell;
use tracing::debug;

pub use cached::Reading;
pub(crate) use cached::no_answer_yet;
pub use conduct::{Conduct, Framework};
pub use gpus::{GpuState, gpu_states};
pub use history::Sample;
pub use waits::{Likeness, Obstacle, Wait, Waiter};

use cached::Cached;
use conduct::Baselines;
use history::History;

const PATIENCE: Duration = Duration::from_secs(2);
const SAMPLE_EVERY: Duration = Duration::from_secs(15);
/// A large cluster is sampled less often: the pause is so many times as long as a sample took.
const SAMPLE_REST_FACTOR: u32 = 100;
const MAX_SAMPLE_REST: Duration = Duration::from_secs(300);
const MAX_EXPLANATIONS_KEPT: usize = 256;

/// Who is in the cluster, and what they hold.
#[derive(Debug, Default)]
pub struct Census {
    /// By name.
    pub agents: Vec<AgentRow>,
    pub frameworks: Vec<Framework>,
    /// Of all agents, whatever their state.
    pub total: Resources,
    pub used: Resources,
    /// How many GPUs are in each state.
    pub gpus: BTreeMap<GpuState, u64>,
}

impl Census {
    pub(crate) fn new(agents: Vec<AgentRow>, frameworks: Vec<Framework>) -> Self {
        let mut census = Self { frameworks, ..Self::default() };
        for agent in &agents {
            census.total += &agent.total;
            census.used += &agent.used;
            gpu_states(agent).for_each(|state| *census.gpus.entry(state).or_default() += 1);
        }
        Self { agents, ..census }
    }

    pub fn count(&self, state: GpuState) -> u64 {
        self.gpus.get(&state).copied().unwrap_or(0)
    }
}

/// The census, with what waits and why.
#[derive(Debug, Default)]
pub struct Snapshot {
    pub census: Arc<Census>,
    pub roles: Vec<RoleRow>,
    /// Oldest first.
    pub jobs: Vec<JobRow>,
    /// Explaining is costly, so in a long queue these are only some: one of each kind comes first.
    pub waits: Vec<Wait>,
}

pub struct View {
    connection: Connection,
    client: OnceCell<Client>,
    snapshot: Cached<Snapshot>,
    tasks: Cached<Vec<TaskRow>>,
    jobs: Mutex<BTreeMap<JobId, Arc<Cached<JobExplanation>>>>,
    frameworks: Mutex<BTreeMap<FrameworkId, Arc<Cached<Explanation>>>>,
    history: Mutex<History>,
    baselines: Mutex<Baselines>,
}

impl View {
    /// It needs a Tokio runtime, and connects when it is first asked.
    pub fn start(connection: Connection) -> Arc<Self> {
        let view = Arc::new(Self {
            connection,
            client: OnceCell::new(),
            snapshot: Cached::default(),
            tasks: Cached::default(),
            jobs: Mutex::default(),
            frameworks: Mutex::default(),
            history: Mutex::default(),
            baselines: Mutex::default(),
        });
        tokio::spawn(keep_sampling(Arc::downgrade(&view)));
        view
    }

    /// Like the others here, it answers within 2 s, with an older reading or none if it must.
    pub async fn snapshot(self: &Arc<Self>) -> Reading<Snapshot> {
        self.snapshot.get(self.clone().read_snapshot()).await
    }

    /// The live tasks.
    pub async fn tasks(self: &Arc<Self>) -> Reading<Vec<TaskRow>> {
        let view = self.clone();
        self.tasks.get(async move { view.client().await?.tasks(false).await }).await
    }

    /// Only what every user may know: it has no failures.
    pub async fn job(self: &Arc<Self>, id: JobId) -> Result<Reading<JobExplanation>, Error> {
        let (cached, view) = (entry(&self.jobs, &id)?, self.clone());
        let fetch = async move {
            let mut explanation = view.client().await?.why(id).await?;
            // We may be its owner or an administrator, and whoever looks may be neither.
            explanation.failures.clear();
            Ok(explanation)
        };
        Ok(cached.get(fetch).await)
    }

    /// It is not kept, since each period is another, and it costs the cluster little.
    pub async fn usage(&self, period: ListUsage) -> Result<Vec<UsageRow>, Error> {
        self.client().await?.usage_in(period).await
    }

    pub async fn framework(
        self: &Arc<Self>,
        id: &FrameworkId,
    ) -> Result<Reading<Explanation>, Error> {
        let (cached, view) = (entry(&self.frameworks, id)?, self.clone());
        let mut question = WhyFramework::new(id.name.clone());
        question.user = Some(id.user.clone());
        Ok(cached.get(async move { view.client().await?.why_framework(&question).await }).await)
    }

    /// Oldest first, and few enough to draw.
    pub fn history(&self, span: Duration) -> Vec<Sample> {
        lock(&self.history).over(now_ms(), span)
    }

    pub(crate) fn connection(&self) -> &Connection {
        &self.connection
    }

    async fn client(&self) -> Result<&Client, Error> {
        let connect =
            || async { Ok(Client::connect(&self.connection).await?.with_patience(PATIENCE)) };
        self.client.get_or_try_init(connect).await
    }

    async fn census(&self) -> Result<Arc<Census>, Error> {
        let census = self.read_census().await;
        lock(&self.history).record(now_ms(), census.as_ref().ok());
        census.map(Arc::new)
    }

    async fn read_census(&self) -> Result<Census, Error> {
        let client = self.client().await?;
        let (agents, frameworks): (_, Vec<FrameworkRow>) =
            tokio::try_join!(client.agents(), client.frameworks())?;
        Ok(Census::new(agents, lock(&self.baselines).judge(now_ms(), frameworks)))
    }

    async fn read_snapshot(self: Arc<Self>) -> Result<Snapshot, Error> {
        let client = self.client().await?;
        let (census, roles, jobs) = tokio::try_join!(self.census(), client.roles(), client.jobs())?;
        let waits = waits::read(client, &census, &jobs).await?;
        Ok(Snapshot { census, roles, jobs, waits })
    }
}

async fn keep_sampling(view: Weak<View>) {
    let mut pause = SAMPLE_EVERY;
    loop {
        tokio::time::sleep(pause).await;
        let (Some(view), began) = (view.upgrade(), tokio::time::Instant::now()) else { return };
        match view.census().await {
            Ok(_) => {
                pause = (began.elapsed() * SAMPLE_REST_FACTOR).clamp(SAMPLE_EVERY, MAX_SAMPLE_REST)
            }
            Err(error) => debug!(%error, "the chart of use will have a gap"),
        }
    }
}

fn entry<K: Ord + Clone, T: Send + Sync + 'static>(
    kept: &Mutex<BTreeMap<K, Arc<Cached<T>>>>,
    key: &K,
) -> Result<Arc<Cached<T>>, Error> {
    let mut kept = lock(kept);
    if kept.len() >= MAX_EXPLANATIONS_KEPT && !kept.contains_key(key) {
        kept.retain(|_, cached| cached.is_fetching());
        if kept.len() >= MAX_EXPLANATIONS_KEPT {
            let message = format!("{MAX_EXPLANATIONS_KEPT} questions await an answer: try again");
            return Err(Problem::new(Code::TooFast, message).into());
        }
    }
    Ok(kept.entry(key.clone()).or_default().clone())
}

pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(crate) fn now_ms() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64
}
