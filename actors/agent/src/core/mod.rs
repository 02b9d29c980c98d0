//! The agent's decisions: `handle(now, input) -> effects`, with no clock, I/O or randomness.

mod activity;
mod ahead;
mod batches;
mod counts;
mod ending;
mod gpu_memory;
mod gpus;
mod held;
mod io;
mod launches;
mod neighbours;
mod ports;
mod registration;
mod retention;
mod saved;
#[cfg(test)]
pub(crate) mod tests;
mod tombstones;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use bus_schema::internal::{
    Allocation, Epoch, GpuUse, KillOrder, LaunchId, Machine, Neighbours, Post, Status, Time,
    ToAgent, ToProxy,
};
use bus_schema::{AgentName, FrameworkId, Seconds, UserName};

pub use activity::Vitals;
pub(crate) use gpu_memory::part_of_gpu;
pub use io::{Effect, Ending, Input, Outcome, Progress};
pub use retention::{Disk, MAX_SANDBOXES};
pub use saved::{Record, Saved};

use self::activity::{GpuActivity, TaskActivity};
use self::ahead::Ahead;
use self::counts::OwedReports;
use self::gpu_memory::Excess;
use self::held::HeldResources;
use self::registration::Registration;
use self::retention::Sandboxes;
use self::tombstones::Tombstones;

/// How often the core needs an [`Input::Tick`].
pub const TICK: Seconds = Seconds::from_millis(250);

#[derive(Debug, Clone, PartialEq)]
pub struct Settings {
    pub name: AgentName,
    /// Random, and the same in every life of this agent.
    pub identity: u64,
    pub machine: Machine,
}

/// A launch that holds resources.
#[derive(Debug)]
struct Live {
    allocation: Allocation,
    neighbours: Option<Neighbours>,
    since: Time,
    stage: Stage,
    kill: Option<KillOrder>,
    /// As [`Progress::Over`].
    is_over: bool,
    activity: TaskActivity,
    /// As in its [`Record::Intent`].
    knows_its_part: bool,
    excess: Option<Excess>,
}

impl Live {
    fn new(
        allocation: Allocation,
        neighbours: Option<Neighbours>,
        since: Time,
        stage: Stage,
    ) -> Self {
        let (kill, is_over, activity, excess) = Default::default();
        Self {
            allocation,
            neighbours,
            since,
            stage,
            kill,
            is_over,
            activity,
            knows_its_part: true,
            excess,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// From an earlier life. It has no status until the launcher has said what became of it.
    Recovering,
    Staging,
    Running,
    /// SIGKILL has not ended it.
    Stuck,
}

/// What one input has led to so far. News is gathered so that it leaves in few messages.
#[derive(Debug, Default)]
struct Pending {
    effects: Vec<Effect>,
    released: Vec<LaunchId>,
    statuses: BTreeMap<FrameworkId, Vec<Status>>,
}

#[derive(Debug)]
pub struct Agent {
    settings: Settings,
    incarnation: Time,
    now: Time,
    last_tick: Time,
    registration: Registration,
    held: HeldResources,
    gpu_use: Vec<GpuUse>,
    gpu_activity: Vec<GpuActivity>,
    activity_judged: Time,
    /// Ports of the machine's range that other programs have.
    busy_ports: BTreeSet<u16>,
    /// GPUs that a gang can open and none of its members holds, each with such a member's launch.
    exposed_gpus: BTreeMap<String, LaunchId>,
    live: BTreeMap<LaunchId, Live>,
    ahead: Ahead,
    /// Final statuses that are not acknowledged, and when each is next sent.
    finals: BTreeMap<LaunchId, Status>,
    finals_by_owner: BTreeMap<UserName, usize>,
    resends: VecDeque<(Time, LaunchId)>,
    tombstones: Tombstones,
    /// The highest epoch of the proxies' lease that it has seen.
    proxies: Epoch,
    owed_reports: OwedReports,
    sandboxes: Sandboxes,
    closing: bool,
    pending: Pending,
}

impl Agent {
    /// Begins a life. `saved` holds every [`Effect::Record`] of the earlier ones, and `now` is later
    /// than any time in them.
    pub fn start(now: Time, settings: Settings, saved: Saved) -> (Self, Vec<Effect>) {
        let mut agent = Self {
            settings,
            incarnation: now,
            now,
            last_tick: now,
            registration: Registration::default(),
            held: HeldResources::default(),
            gpu_use: Vec::new(),
            gpu_activity: Vec::new(),
            activity_judged: now,
            busy_ports: BTreeSet::new(),
            exposed_gpus: BTreeMap::new(),
            live: BTreeMap::new(),
            ahead: Ahead::default(),
            finals: BTreeMap::new(),
            finals_by_owner: BTreeMap::new(),
            resends: VecDeque::new(),
            tombstones: Tombstones::default(),
            proxies: Epoch::default(),
            owed_reports: OwedReports::default(),
            sandboxes: Sandboxes::default(),
            closing: false,
            pending: Pending::default(),
        };
        agent.recover(saved);
        agent.proxies = agent.all_allocations().map(|it| it.origin.epoch).max().unwrap_or_default();
        agent.exposed_gpus = neighbours::exposed_gpus(agent.live.values());
        agent.register();
        let effects = agent.flush();
        (agent, effects)
    }

    #[must_use]
    pub fn handle(&mut self, now: Time, input: Input) -> Vec<Effect> {
        self.now = now;
        match input {
            Input::Message(message) => self.on_message(message),
            Input::Launcher(news) => {
                news.into_iter().for_each(|(launch, progress)| self.on_progress(launch, progress));
                self.announce_exposed_gpus();
            }
            Input::Tick => {
                self.announce_exposed_gpus();
                self.beat();
                self.hand_back_all(|until, _| until < now);
                self.report_gathered();
                self.enforce_time_limits();
                self.enforce_gpu_memory();
                self.report_activity();
                self.resend_finals();
                self.send_owed_reports();
                self.tombstones.expire(now);
            }
            Input::Disk(disk) => self.collect_sandboxes(disk),
            Input::Measured(sizes) => sizes
                .into_iter()
                .for_each(|(launch, bytes)| self.sandboxes.on_measured(launch, bytes)),
            Input::Reconnected => self.register(),
            Input::Health(reason) => self.on_health(reason),
            Input::Gpus(states) => self.on_gpus(states),
            Input::Vitals(all) => {
                all.into_iter().for_each(|(launch, it)| self.on_vitals(launch, it))
            }
            Input::Ports(probed) => self.on_ports(probed),
            Input::Close(order) => self.on_close(&order),
        }
        self.flush()
    }

    /// Whether an allocator has accepted this agent under its name.
    pub fn is_welcome(&self) -> bool {
        self.registration.welcomed_by.is_some()
    }

    /// The launches that hold resources.
    pub fn allocations(&self) -> impl ExactSizeIterator<Item = &Allocation> {
        self.live.values().map(|live| &live.allocation)
    }

    pub fn is_live(&self, launch: LaunchId) -> bool {
        self.live.contains_key(&launch)
    }

    /// If it runs: since when, and the latest readings of its GPUs.
    pub fn running(&self, launch: LaunchId) -> Option<(Time, Vec<GpuUse>)> {
        let live = self.live.get(&launch).filter(|live| live.stage == Stage::Running)?;
        let readings = self.settings.machine.gpus.iter().zip(&self.gpu_use);
        let own = readings.filter(|(gpu, _)| live.allocation.gpus.contains(&gpu.uuid));
        Some((live.since, own.map(|(_, reading)| *reading).collect()))
    }

    /// How many final statuses wait for their acknowledgement.
    pub fn unacknowledged(&self) -> usize {
        self.finals.len()
    }

    /// Whose launch this is and [since when](Allocation::owner_since), for as long as its output is kept.
    pub fn owner_of(&self, launch: LaunchId) -> Option<(&UserName, Time)> {
        let owner =
            self.allocation(launch).map(|allocation| (&allocation.owner, allocation.owner_since));
        owner.or_else(|| self.sandboxes.owner(launch))
    }

    pub fn live_allocation(&self, launch: LaunchId) -> Option<&Allocation> {
        self.live.get(&launch).map(|live| &live.allocation)
    }

    fn allocation(&self, launch: LaunchId) -> Option<&Allocation> {
        let ended = || self.finals.get(&launch).map(|status| &status.allocation);
        self.live_allocation(launch).or_else(ended)
    }

    /// Notes an epoch of the proxies' lease, and tells whether it is the highest so far.
    fn admits_proxies(&mut self, epoch: Epoch) -> bool {
        self.proxies = self.proxies.max(epoch);
        epoch == self.proxies
    }

    fn on_message(&mut self, message: ToAgent) {
        let is_fenced_off = message.proxies().is_some_and(|epoch| !self.admits_proxies(epoch));
        match message {
            ToAgent::RollCall { from, shards } => self.on_roll_call(from, shards),
            ToAgent::Welcome { from, incarnation, pause, .. } => {
                self.on_welcome(from, incarnation, pause)
            }
            _ if is_fenced_off => {}
            ToAgent::Refused { identity, message } => {
                if identity == self.settings.identity {
                    self.emit(Effect::Exit(message));
                }
            }
            ToAgent::Launch { from, launches } => self.on_launches(from, launches),
            ToAgent::Kill { framework, mut launches, are_slots, order, .. } => {
                for it in launches.iter_mut().filter(|_| are_slots) {
                    self.hand_back_offer(it.launch.offer);
                    it.launch = self.ahead.heirs.get(&it.launch).copied().unwrap_or(it.launch);
                }
                self.on_kill(&framework, &launches, &order);
            }
            ToAgent::Recall(offer) => self.hand_back_offer(offer),
            ToAgent::Extend { framework, launches, limit, .. } => {
                self.on_extend(&framework, &launches, limit)
            }
            ToAgent::Query { framework, launches, .. } => self.on_query(&framework, &launches),
            ToAgent::Ack { launches, .. } => launches.into_iter().for_each(|it| self.on_ack(it)),
            ToAgent::Count { framework, round, .. } => self.on_count(&framework, round),
            // The scripts are the actor's affair.
            ToAgent::Resume => {}
        }
    }

    fn emit(&mut self, effect: Effect) {
        self.pending.effects.push(effect);
    }

    fn flush(&mut self) -> Vec<Effect> {
        // Releases go first, so that a framework which hears of an end finds the resources free.
        let released = std::mem::take(&mut self.pending.released);
        if !released.is_empty() {
            self.report_gathered();
        }
        self.send_releases(released);
        for (framework, statuses) in std::mem::take(&mut self.pending.statuses) {
            for statuses in batches::of_statuses(statuses) {
                let agent = self.settings.name.clone();
                self.tell_proxy(&framework, ToProxy::Statuses { agent, statuses, part: None });
            }
        }
        std::mem::take(&mut self.pending.effects)
    }

    fn tell_proxy(&mut self, framework: &FrameworkId, message: ToProxy) {
        if self.is_welcome() {
            self.emit(Effect::Post(Post::Proxy(framework.clone(), message)));
        }
    }
}
