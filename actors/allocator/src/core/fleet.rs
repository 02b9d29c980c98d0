//! A shard's agents, indexed so that finding room does not mean visiting them all.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;

use bus_schema::internal::Capacity;
use bus_schema::{AgentName, FrameworkId, Resources};
use slab::Slab;

use super::agent::Agent;
use super::gpus::WHOLE;

pub type AgentKey = usize;

/// Agents that have roughly as much free: the first field is about GPUs, and the second is the
/// logarithm of the CPUs.
type Bucket = (u32, u32);

const NO_GPUS: u32 = 0;
const NO_GPU_FREE: u32 = 1;
const FRACTION_FREE: u32 = 2;

fn gpu_grade(whole: u64, any: bool) -> u32 {
    match whole.checked_ilog2() {
        Some(log) => FRACTION_FREE + 1 + log,
        None if any => FRACTION_FREE,
        None => NO_GPU_FREE,
    }
}

/// Where an agent that has something free stands in the indexes.
#[derive(Clone, Copy)]
struct Listing {
    bucket: Bucket,
    place: usize,
    stamp: u64,
}

#[derive(Default)]
pub struct Fleet {
    agents: Slab<(Agent, Option<Listing>)>,
    by_name: BTreeMap<AgentName, AgentKey>,
    buckets: BTreeMap<Bucket, Vec<AgentKey>>,
    open: BTreeSet<AgentKey>,
    /// Open agents by when they last gained something. A request that was tried at one stamp need
    /// only look at the later ones.
    by_stamp: BTreeMap<u64, AgentKey>,
    stamps: u64,
    /// Agents that run preemptible tasks.
    pub lenders: BTreeSet<AgentKey>,
    /// Of the available agents.
    pub capacity: Capacity,
    pub models: Vec<String>,
    pub free_by_model: Vec<u64>,
    /// Rises when an agent comes, goes or changes.
    pub edition: u64,
    /// The reverse of [`Agent::frameworks`].
    holders: BTreeMap<FrameworkId, BTreeSet<AgentName>>,
    /// How many agents are not heard, and how many do not list their frameworks.
    pub unheard: u64,
    pub inexact: u64,
}

impl Index<AgentKey> for Fleet {
    type Output = Agent;

    fn index(&self, key: AgentKey) -> &Agent {
        &self.agents[key].0
    }
}

impl Fleet {
    pub fn key(&self, name: &AgentName) -> Option<AgentKey> {
        self.by_name.get(name).copied()
    }

    pub fn len(&self) -> usize {
        self.agents.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (AgentKey, &Agent)> {
        self.agents.iter().map(|(key, (agent, _))| (key, agent))
    }

    pub fn named_after(&self, after: Option<&AgentName>) -> impl Iterator<Item = &Agent> {
        use std::ops::Bound::{Excluded, Unbounded};
        self.by_name
            .range((after.map_or(Unbounded, Excluded), Unbounded))
            .map(|(_, &key)| &self[key])
    }

    /// For the fields that no index depends on: liveness counters, the hold and the turns.
    pub fn notes(&mut self, key: AgentKey) -> &mut Agent {
        &mut self.agents[key].0
    }

    pub fn holders_of(
        &self,
        framework: &FrameworkId,
        after: Option<&AgentName>,
    ) -> impl Iterator<Item = &AgentName> {
        use std::ops::Bound::{Excluded, Unbounded};
        let names = self.holders.get(framework).into_iter();
        names.flat_map(move |names| names.range((after.map_or(Unbounded, Excluded), Unbounded)))
    }

    pub fn note_framework(&mut self, key: AgentKey, framework: &FrameworkId) {
        let agent = &mut self.agents[key].0;
        if !agent.frameworks.contains(framework) {
            agent.frameworks.insert(framework.clone());
            self.holders.entry(framework.clone()).or_default().insert(agent.name.clone());
        }
    }

    /// Takes the agent's own list, which lacks the launches that are on their way to it.
    pub fn note_frameworks(&mut self, key: AgentKey, listed: Option<Vec<FrameworkId>>) {
        if self[key].lists_frameworks != listed.is_some() {
            self.occupy(key, |agent| agent.lists_frameworks = listed.is_some());
        }
        let listed = listed.unwrap_or_default();
        listed.iter().for_each(|framework| self.note_framework(key, framework));
        let agent = &self[key];
        if agent.frameworks.len() > listed.len() {
            let placed = agent.launches.values().map(|placed| &placed.framework);
            let kept: BTreeSet<_> = placed.chain(&listed).collect();
            let gone = agent.frameworks.iter().filter(|it| !kept.contains(it)).cloned().collect();
            self.drop_frameworks(key, gone);
        }
    }

    fn drop_frameworks(&mut self, key: AgentKey, frameworks: BTreeSet<FrameworkId>) {
        let agent = &mut self.agents[key].0;
        for framework in frameworks {
            agent.frameworks.remove(&framework);
            if self
                .holders
                .get_mut(&framework)
                .is_some_and(|it| it.remove(&agent.name) && it.is_empty())
            {
                self.holders.remove(&framework);
            }
        }
    }

    pub fn model_id(&mut self, model: &str) -> usize {
        /// Models past this many share the last place, which only makes packing less exact.
        const MAX_MODELS: usize = 128;
        let known = self.models.iter().position(|known| known == model);
        known.unwrap_or_else(|| {
            if self.models.len() < MAX_MODELS {
                self.models.push(model.to_owned());
                self.free_by_model.push(0);
            }
            self.models.len() - 1
        })
    }

    pub fn insert(&mut self, agent: Agent) -> AgentKey {
        let name = agent.name.clone();
        let key = self.agents.insert((agent, None));
        self.by_name.insert(name, key);
        self.list(key, None);
        self.edition += 1;
        key
    }

    pub fn remove(&mut self, key: AgentKey) -> Agent {
        self.unlist(key);
        self.lenders.remove(&key);
        self.drop_frameworks(key, self[key].frameworks.clone());
        let (agent, _) = self.agents.remove(key);
        self.by_name.remove(&agent.name);
        self.edition += 1;
        agent
    }

    /// Changes an agent in a way that frees nothing.
    pub fn occupy<T>(&mut self, key: AgentKey, change: impl FnOnce(&mut Agent) -> T) -> T {
        let stamp = self.unlist(key);
        let result = change(&mut self.agents[key].0);
        self.list(key, stamp);
        result
    }

    /// Changes an agent in a way that waiting requests should notice.
    pub fn vacate<T>(&mut self, key: AgentKey, change: impl FnOnce(&mut Agent) -> T) -> T {
        self.unlist(key);
        let result = change(&mut self.agents[key].0);
        self.list(key, None);
        result
    }

    fn count(
        &mut self,
        key: AgentKey,
        apply: fn(&mut Resources, &Resources),
        step: fn(u64, u64) -> u64,
    ) {
        let (agent, capacity) = (&self.agents[key].0, &mut self.capacity);
        self.unheard = step(self.unheard, u64::from(!agent.is_heard()));
        self.inexact = step(self.inexact, u64::from(!agent.lists_frameworks));
        if !agent.is_available() {
            return;
        }
        apply(&mut capacity.total, &agent.machine.total);
        if !agent.has_gpus() {
            capacity.agents_without_gpus = step(capacity.agents_without_gpus.into(), 1) as u32;
            return;
        }
        apply(&mut capacity.beside_gpus, &agent.beside_gpus(agent.healthy_gpu_count()));
        apply(&mut capacity.beside_idle_gpus, &agent.beside_gpus(agent.idle_gpu_count()));
        for (&model, &free) in agent.models.iter().zip(&agent.gpu_free) {
            self.free_by_model[model] = step(self.free_by_model[model], free);
        }
    }

    fn unlist(&mut self, key: AgentKey) -> Option<u64> {
        self.count(key, |sum, part| *sum -= part, u64::saturating_sub);
        let listing = self.agents[key].1.take()?;
        self.open.remove(&key);
        self.by_stamp.remove(&listing.stamp);
        let bucket = self.buckets.get_mut(&listing.bucket)?;
        bucket.swap_remove(listing.place);
        if let Some(moved) =
            bucket.get(listing.place).and_then(|&moved| self.agents[moved].1.as_mut())
        {
            moved.place = listing.place;
        }
        Some(listing.stamp)
    }

    fn list(&mut self, key: AgentKey, stamp: Option<u64>) {
        self.count(key, |sum, part| *sum += part, u64::saturating_add);
        let (agent, listing) = &mut self.agents[key];
        if !agent.is_available() || agent.free.cpus.0 == 0 || agent.free.mem_mib == 0 {
            return;
        }
        let whole = agent.gpu_free.iter().filter(|&&free| free == WHOLE).count() as u64;
        let grade =
            if agent.has_gpus() { gpu_grade(whole, agent.free.gpus.0 > 0) } else { NO_GPUS };
        let bucket = (grade, agent.free.cpus.0.ilog2());
        let members = self.buckets.entry(bucket).or_default();
        let stamp = stamp.unwrap_or_else(|| {
            self.stamps += 1;
            self.stamps
        });
        *listing = Some(Listing { bucket, place: members.len(), stamp });
        members.push(key);
        self.open.insert(key);
        self.by_stamp.insert(stamp, key);
    }

    /// The stamp of the open agent that gained something last; 0 if none is open.
    pub fn newest(&self) -> u64 {
        self.by_stamp.last_key_value().map_or(0, |(&stamp, _)| stamp)
    }

    pub fn gained_since(&self, stamp: u64) -> impl Iterator<Item = AgentKey> {
        self.by_stamp.range(stamp + 1..).map(|(_, &key)| key)
    }

    /// Every open agent once, from `start` round to the one before it.
    pub fn open_from(&self, start: AgentKey) -> impl Iterator<Item = AgentKey> {
        self.open.range(start..).chain(self.open.range(..start)).copied()
    }

    /// Every agent that might have room for `shape`, once each, in an order that `seed` shuffles. A
    /// caller that stops early has a fair sample, and one that goes on cannot miss the only fit.
    pub fn candidates(
        &self,
        shape: &Resources,
        machines: Machines,
        seed: u64,
    ) -> impl Iterator<Item = AgentKey> {
        let grades = match machines {
            Machines::WithoutGpus => NO_GPUS..=NO_GPUS,
            Machines::WithGpus => gpu_grade(shape.gpus.0 / WHOLE, shape.gpus.0 > 0)..=u32::MAX,
        };
        let cpus = shape.cpus.0.checked_ilog2().unwrap_or(0);
        let roomy = |&(&(grade, log), _): &(&Bucket, _)| grades.contains(&grade) && log >= cpus;
        let buckets: Vec<&Vec<AgentKey>> =
            self.buckets.iter().filter(roomy).map(|(_, keys)| keys).collect();
        let count = buckets.iter().map(|keys| keys.len() as u64).sum::<u64>();
        // A prime above any count is coprime to it, so the walk visits each place once.
        const PRIMES: [u64; 4] = [2_654_435_761, 2_246_822_519, 3_266_489_917, 4_294_967_291];
        let (start, stride) = (seed >> 32, PRIMES[(seed % 4) as usize]);
        (0..count).filter_map(move |step| {
            let mut place = ((start + step * stride) % count) as usize;
            buckets.iter().find_map(|keys| {
                let found = keys.get(place).copied();
                place = place.saturating_sub(keys.len());
                found
            })
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Machines {
    WithoutGpus,
    WithGpus,
}
