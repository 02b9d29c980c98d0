//! The table of a framework's tasks, from their accept until their final update is acknowledged.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::hash::Hash;

use bus_schema::internal::{
    Allocation, KillOrder, LaunchId, LaunchRef, OfferId, ShardId, Status, Time,
};
use bus_schema::v1::{Reason, TaskRow, TaskState, Update};
use bus_schema::{AgentName, TaskId, WantId};

/// Acknowledged tasks that `tender tasks --all` still lists.
const HISTORY: usize = 1000;
const REMEMBERED_RUNS: usize = 1024;
const REMEMBERED_ADOPTIONS: usize = 100_000;

pub struct Entry {
    pub agent: AgentName,
    pub status: Status,
    pub version: u64,
    pub permit_ends: Time,
    pub accepted: Time,
    pub in_gang: bool,
    pub has_run: bool,
    pub kill: Option<KillOrder>,
    /// When its agent was first asked something that it has not answered.
    pub unanswered_since: Option<Time>,
    pub repeats: u32,
    due: Time,
}

impl Entry {
    pub fn new(
        agent: AgentName,
        status: Status,
        permit_ends: Time,
        now: Time,
        in_gang: bool,
    ) -> Self {
        Self {
            agent,
            status,
            version: 0,
            permit_ends,
            accepted: now,
            in_gang,
            has_run: false,
            kill: None,
            unanswered_since: None,
            repeats: 0,
            due: now,
        }
    }

    pub fn is_final(&self) -> bool {
        self.status.result.state.is_final()
    }

    pub fn reference(&self) -> LaunchRef {
        LaunchRef { launch: self.status.allocation.launch, until: self.permit_ends }
    }

    pub fn update(&self) -> Update {
        let Status { allocation, result } = &self.status;
        let state = result.state.clone();
        let mut update = Update::new(allocation.task.clone(), self.version, state, self.is_final());
        update.set_result(result.clone());
        update.agent = Some(self.agent.clone());
        update.launch = Some(allocation.launch.to_string());
        update.gpus = allocation.gpus.clone();
        update.ports = allocation.ports.clone();
        update.time_limit_secs = allocation.time_limit;
        update
    }

    /// Its agent was given up, and batch has not said that it can do without that agent's word.
    pub fn is_awaited(&self) -> bool {
        self.status.result.state == TaskState::Unreachable
            && self.status.result.reason == Some(Reason::AgentLost)
    }

    pub fn row(&self) -> TaskRow {
        let (status, allocation) = (&self.status, self.status.allocation.clone());
        let mut row = TaskRow::new(
            allocation.owner,
            allocation.framework.name,
            allocation.task,
            allocation.role,
            self.agent.clone(),
            status.result.state.clone(),
        );
        (row.reason, row.launch) = (status.result.reason.clone(), allocation.launch.to_string());
        (row.resources, row.gpus, row.ports, row.labels) =
            (allocation.resources, allocation.gpus, allocation.ports, allocation.labels);
        row
    }
}

#[derive(Default)]
pub struct Tasks {
    /// No result follows the order of a hash map here. A tree would compare many names for each lookup.
    entries: HashMap<TaskId, Box<Entry>>,
    by_launch: BTreeMap<LaunchId, TaskId>,
    by_want: HashMap<WantId, BTreeSet<LaunchId>>,
    by_agent: HashMap<AgentName, BTreeSet<LaunchId>>,
    by_due: BTreeSet<(Time, TaskId)>,
    /// By launch, oldest first.
    pub history: VecDeque<(LaunchId, TaskRow)>,
    /// The allocators that have made this proxy an offer, by when they began.
    offering_runs: BTreeSet<(Time, ShardId)>,
    /// Launches of an earlier proxy that have left the table. Its own need no list: they bear its origin.
    closed_adoptions: BTreeSet<LaunchId>,
    /// The proxy could not hear until then, so no agent's silence counts from earlier.
    pub excused_until: Time,
    pub closed_lately: bool,

    /// What to tell each agent with the next flush.
    pub kills: Vec<(AgentName, KillOrder, LaunchRef)>,
    pub queries: BTreeMap<AgentName, Vec<LaunchRef>>,
    pub acks: BTreeMap<AgentName, Vec<LaunchId>>,
}

fn unindex<K: Hash + Eq>(index: &mut HashMap<K, BTreeSet<LaunchId>>, key: &K, launch: LaunchId) {
    if index.get_mut(key).is_some_and(|launches| launches.remove(&launch) && launches.is_empty()) {
        index.remove(key);
    }
}

impl Tasks {
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn get(&self, task: &TaskId) -> Option<&Entry> {
        self.entries.get(task).map(Box::as_ref)
    }

    pub fn get_mut(&mut self, task: &TaskId) -> Option<&mut Entry> {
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

    pub fn of_launch(&self, launch: LaunchId) -> Option<TaskId> {
        self.by_launch.get(&launch).cloned()
    }

    pub fn of_want(&self, want: &WantId) -> Vec<TaskId> {
        self.of_launches(self.by_want.get(want))
    }

    pub fn count_for(&self, want: &WantId) -> u32 {
        self.by_want.get(want).map_or(0, |tasks| tasks.len() as u32)
    }

    pub fn on_agent(&self, agent: &AgentName) -> Vec<TaskId> {
        self.of_launches(self.by_agent.get(agent))
    }

    fn of_launches(&self, launches: Option<&BTreeSet<LaunchId>>) -> Vec<TaskId> {
        launches.into_iter().flatten().filter_map(|&launch| self.of_launch(launch)).collect()
    }

    pub fn insert(&mut self, entry: Entry) {
        let (allocation, task) = (&entry.status.allocation, entry.status.allocation.task.clone());
        self.by_launch.insert(allocation.launch, task.clone());
        self.by_agent.entry(entry.agent.clone()).or_default().insert(allocation.launch);
        if let Some(want) = &allocation.want {
            self.by_want.entry(want.clone()).or_default().insert(allocation.launch);
        }
        self.entries.insert(task, Box::new(entry));
    }

    pub fn remove(&mut self, task: &TaskId, born: u64) -> Option<Entry> {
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
        if entry.status.allocation.origin.proxy != born {
            self.closed_adoptions.insert(launch);
            if self.closed_adoptions.len() > REMEMBERED_ADOPTIONS {
                self.closed_adoptions.pop_first();
            }
        }
        self.history.push_back((launch, entry.row()));
        if self.history.len() > HISTORY {
            self.history.pop_front();
        }
        Some(*entry)
    }

    pub fn set_due(&mut self, task: &TaskId, due: Time) {
        if let Some(entry) = self.entries.get_mut(task) {
            self.by_due.remove(&(std::mem::replace(&mut entry.due, due), task.clone()));
            self.by_due.insert((due, task.clone()));
        }
    }

    pub fn pop_due(&mut self, now: Time) -> Option<TaskId> {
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
    pub fn is_closed(&self, allocation: &Allocation, born: u64) -> bool {
        allocation.origin.proxy == born || self.closed_adoptions.contains(&allocation.launch)
    }
}
