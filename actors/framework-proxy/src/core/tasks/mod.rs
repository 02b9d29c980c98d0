//! The table of a framework's tasks, from their accept until their final update is acknowledged.

mod accounts;
mod entry;
mod extensions;
mod follow;
mod kills;
mod sending;

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::hash::Hash;

use bus_schema::internal::{
    Allocation, KillOrder, LaunchId, LaunchRef, OfferId, Origin, ShardId, Time,
};
use bus_schema::v1::{TaskRow, Update};
use bus_schema::{AgentName, Seconds, TaskId, WantId};

pub use entry::Entry;
pub use follow::{NewTask, TaskFollower};

use super::context::Context;
use super::session::Session;

/// Acknowledged tasks that `tender tasks --all` still lists.
const HISTORY: usize = 1000;
const REMEMBERED_RUNS: usize = 1024;
const REMEMBERED_ADOPTIONS: usize = 100_000;

#[derive(Default)]
pub struct Tasks {
    /// No result follows the order of a hash map here. A tree would compare many names for each lookup.
    entries: HashMap<TaskId, Box<Entry>>,
    by_launch: BTreeMap<LaunchId, TaskId>,
    by_want: HashMap<WantId, BTreeSet<LaunchId>>,
    by_agent: HashMap<AgentName, BTreeSet<LaunchId>>,
    by_due: BTreeSet<(Time, TaskId)>,
    /// By launch, oldest first.
    history: VecDeque<(LaunchId, TaskRow)>,
    /// The allocators that have made this proxy an offer, by when they began.
    offering_runs: BTreeSet<(Time, ShardId)>,
    /// Launches of an earlier proxy that have left the table. Its own need no list: they bear its origin.
    closed_adoptions: BTreeSet<LaunchId>,
    /// The proxy could not hear until then, so no agent's silence counts from earlier.
    excused_until: Time,
    /// All such time. It does not count in `by_due`, so that not every task is due at once afterwards.
    excused: Seconds,
    closed_lately: bool,

    /// The last version of any task.
    versions: u64,

    /// What to tell the framework and each agent with the next flush.
    updates: Vec<Update>,
    kills: Vec<(AgentName, KillOrder, LaunchRef)>,
    queries: BTreeMap<AgentName, Vec<LaunchRef>>,
    acks: BTreeMap<AgentName, Vec<LaunchId>>,
    records: Vec<tender_accounting::Record>,
}

fn unindex<K: Hash + Eq>(index: &mut HashMap<K, BTreeSet<LaunchId>>, key: &K, launch: LaunchId) {
    if index.get_mut(key).is_some_and(|launches| launches.remove(&launch) && launches.is_empty()) {
        index.remove(key);
    }
}

impl Tasks {
    pub fn with_versions_above(versions: u64) -> Self {
        Self { versions, ..Self::default() }
    }

    fn next_version(&mut self) -> u64 {
        self.versions += 1;
        self.versions
    }

    /// Above that of every launch so far.
    pub fn next_origin(&self, ctx: &Context, session: &Session) -> Origin {
        Origin { proxy: session.first_term(), serial: self.versions + 1, epoch: ctx.epoch }
    }

    pub fn excuse_agents(&mut self, until: Time, span: Seconds) {
        self.excused_until = until;
        self.excused = Seconds::from_millis(self.excused.as_millis() + span.as_millis());
    }

    fn less_excused(&self, time: Time) -> Time {
        Time(time.0.saturating_sub(self.excused.as_millis()))
    }

    /// Whether a task has left the table since this was last asked.
    pub fn take_closed_lately(&mut self) -> bool {
        std::mem::take(&mut self.closed_lately)
    }

    pub fn history(&self) -> impl Iterator<Item = &(LaunchId, TaskRow)> {
        self.history.iter()
    }

    /// An agent has no say about a launch that is known to be on another.
    pub fn may_report(&self, agent: &AgentName, launch: LaunchId) -> bool {
        let entry = self.by_launch.get(&launch).and_then(|task| self.get(task));
        entry.is_none_or(|entry| entry.agent == *agent)
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn get(&self, task: &TaskId) -> Option<&Entry> {
        self.entries.get(task).map(Box::as_ref)
    }

    fn get_mut(&mut self, task: &TaskId) -> Option<&mut Entry> {
        self.entries.get_mut(task).map(Box::as_mut)
    }

    pub fn ids(&self) -> Vec<TaskId> {
        let mut ids: Vec<_> = self.entries.keys().cloned().collect();
        ids.sort();
        ids
    }

    pub fn launched_after(&self, launch: Option<LaunchId>) -> impl Iterator<Item = &Entry> {
        use std::ops::Bound::{Excluded, Unbounded};
        self.by_launch
            .range((launch.map_or(Unbounded, Excluded), Unbounded))
            .filter_map(|(_, task)| self.get(task))
    }

    fn of_launch(&self, launch: LaunchId) -> Option<TaskId> {
        self.by_launch.get(&launch).cloned()
    }

    fn of_want(&self, want: &WantId) -> Vec<TaskId> {
        self.of_launches(self.by_want.get(want))
    }

    fn has_live(&self, want: &WantId) -> bool {
        // From the back, since those that end first tend to be at the front.
        let launches = self.by_want.get(want).into_iter().flatten().rev();
        let mut entries = launches.filter_map(|launch| self.get(self.by_launch.get(launch)?));
        entries.any(|entry| !entry.is_final())
    }

    pub fn count_for(&self, want: &WantId) -> u32 {
        self.by_want.get(want).map_or(0, |tasks| tasks.len() as u32)
    }

    fn on_agent(&self, agent: &AgentName) -> Vec<TaskId> {
        self.of_launches(self.by_agent.get(agent))
    }

    fn of_launches(&self, launches: Option<&BTreeSet<LaunchId>>) -> Vec<TaskId> {
        launches.into_iter().flatten().filter_map(|&launch| self.of_launch(launch)).collect()
    }

    fn insert(&mut self, entry: Entry) {
        let (allocation, task) = (&entry.status.allocation, entry.status.allocation.task.clone());
        self.by_launch.insert(allocation.launch, task.clone());
        self.by_agent.entry(entry.agent.clone()).or_default().insert(allocation.launch);
        if let Some(want) = &allocation.want {
            self.by_want.entry(want.clone()).or_default().insert(allocation.launch);
        }
        self.entries.insert(task, Box::new(entry));
    }

    fn remove(&mut self, task: &TaskId, first_term: u64) -> Option<Entry> {
        let entry = self.entries.remove(task)?;
        let launch = entry.status.allocation.launch;
        self.by_launch.remove(&launch);
        self.by_due.remove(&(entry.due, task.clone()));
        unindex(&mut self.by_agent, &entry.agent, launch);
        entry
            .status
            .allocation
            .want
            .iter()
            .for_each(|want| unindex(&mut self.by_want, want, launch));
        self.closed_lately = true;
        if entry.status.allocation.origin.proxy != first_term {
            self.closed_adoptions.insert(launch);
            if self.closed_adoptions.len() > REMEMBERED_ADOPTIONS {
                self.closed_adoptions.pop_first();
            }
        }
        self.history.extend((!entry.is_unplaced()).then(|| (launch, entry.row())));
        if self.history.len() > HISTORY {
            self.history.pop_front();
        }
        Some(*entry)
    }

    fn set_due(&mut self, task: &TaskId, due: Time) {
        let due = self.less_excused(due);
        if let Some(entry) = self.entries.get_mut(task) {
            self.by_due.remove(&(std::mem::replace(&mut entry.due, due), task.clone()));
            self.by_due.insert((due, task.clone()));
        }
    }

    fn pop_due(&mut self, now: Time) -> Option<TaskId> {
        let now = self.less_excused(now);
        self.by_due.first().filter(|&&(due, _)| due <= now)?;
        self.by_due.pop_first().map(|(_, task)| task)
    }

    pub fn note_own_offer(&mut self, offer: OfferId) {
        self.offering_runs.insert((offer.started, offer.shard));
        if self.offering_runs.len() > REMEMBERED_RUNS {
            self.offering_runs.pop_first();
        }
    }

    pub fn had_offers_of_another_run(&self, shard: ShardId, started: Time) -> bool {
        let may_have_forgotten = self.offering_runs.len() == REMEMBERED_RUNS;
        may_have_forgotten
            || self.offering_runs.iter().any(|&(at, of)| of == shard && at != started)
    }

    /// For a launch that is not in the table: whether it was, and its final update was acknowledged.
    fn is_closed(&self, allocation: &Allocation, first_term: u64) -> bool {
        allocation.origin.proxy == first_term || self.closed_adoptions.contains(&allocation.launch)
    }
}
