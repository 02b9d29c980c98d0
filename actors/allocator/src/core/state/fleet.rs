//! A shard's agents, with sums and lookups over them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;

use bus_schema::internal::{Capacity, LaunchId, Machine, Time};
use bus_schema::{AgentName, FrameworkId, Resources, RoleName};
use slab::Slab;

use crate::core::state::agent::{Agent, TrackedAllocation};
use crate::core::state::keys::{AgentKey, ClassKey};
use crate::core::state::maps::Lookup;

/// Models past this many share the last place, which only makes packing less exact.
pub const MAX_MODELS: usize = 128;

#[derive(Default)]
pub struct Fleet {
    /// Each with its class, while it is available.
    agents: Slab<(Agent, Option<ClassKey>)>,
    keys: Lookup<AgentName, AgentKey>,
    by_name: BTreeMap<AgentName, AgentKey>,
    /// The available agents, by what they have in all.
    classes: Slab<(Resources, BTreeSet<AgentKey>)>,
    class_keys: BTreeMap<Resources, ClassKey>,
    /// The launches that have time limits.
    endings: BTreeSet<(Time, AgentKey, LaunchId)>,
    /// Agents that run preemptible tasks, or are among the next.
    pub lenders: BTreeSet<AgentKey>,
    /// Agents with a task that is being evicted, or has left its GPUs idle for too long.
    pub yielding: BTreeSet<AgentKey>,
    /// By role, what the tasks hold that are being evicted.
    pub leaving: BTreeMap<RoleName, Resources>,
    /// Agents that came back declined, and have not been through the scheduler since.
    pub declined: BTreeSet<AgentKey>,
    /// Of the available agents.
    pub capacity: Capacity,
    /// Set whenever `capacity` may have changed.
    pub resized: bool,
    pub models: Vec<String>,
    pub free_by_model: Vec<u64>,
    /// Rises when an agent comes, goes or changes.
    pub edition: u64,
    /// The reverse of [`Agent::frameworks`], each with the copy of its name that agents share.
    by_framework: Lookup<FrameworkId, (FrameworkId, BTreeSet<AgentKey>)>,
    /// The agents that have too many frameworks to list, and so may have any.
    with_any_framework: BTreeSet<AgentKey>,
    /// How many agents are not heard.
    pub unheard: u64,
}

impl Index<AgentKey> for Fleet {
    type Output = Agent;

    fn index(&self, key: AgentKey) -> &Agent {
        &self.agents[key].0
    }
}

impl Fleet {
    pub fn key(&self, name: &AgentName) -> Option<AgentKey> {
        self.keys.get(name).copied()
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

    pub fn total_of(&self, class: ClassKey) -> &Resources {
        &self.classes[class].0
    }

    /// The available agents that have as much as `shape` in all, with those that have no GPUs first.
    /// One of each size goes ahead, since a constraint often rules out all of a size.
    pub fn big_enough<'a>(&'a self, shape: &'a Resources) -> impl Iterator<Item = AgentKey> {
        let of_kind = move |gpus: bool| {
            let classes = self.classes.iter().map(|(_, class)| class);
            let classes = classes
                .filter(move |(total, _)| (total.gpus.0 > 0) == gpus && shape.fits_in(total));
            let firsts = classes.clone().filter_map(|(_, members)| members.first());
            firsts.chain(classes.flat_map(|(_, members)| members.iter().skip(1)))
        };
        of_kind(false).chain(of_kind(true)).copied()
    }

    /// The agent of each launch whose time limit ends by then, the soonest first.
    pub fn ending_by(&self, by: Time) -> impl Iterator<Item = AgentKey> {
        self.endings.iter().take_while(move |&&(ends, ..)| ends <= by).map(|&(_, agent, _)| agent)
    }

    /// For the fields that no sum depends on, such as liveness counters.
    pub fn notes(&mut self, key: AgentKey) -> &mut Agent {
        &mut self.agents[key].0
    }

    /// `None` while the agent is not available.
    pub fn class_of(&self, key: AgentKey) -> Option<ClassKey> {
        self.agents[key].1
    }

    /// The first so many, by name.
    pub fn agents_with_launches_of(
        &self,
        framework: &FrameworkId,
        after: Option<&AgentName>,
        most: usize,
    ) -> Vec<AgentName> {
        let none = BTreeSet::new();
        let listed = self.by_framework.get(framework).map_or(&none, |(_, keys)| keys);
        let keys = listed.union(&self.with_any_framework);
        let mut names: Vec<&AgentName> =
            keys.map(|&key| &self[key].name).filter(|&name| Some(name) > after).collect();
        if names.len() > most {
            names.select_nth_unstable(most);
            names.truncate(most);
        }
        names.sort_unstable();
        names.into_iter().cloned().collect()
    }

    pub fn note_framework(&mut self, key: AgentKey, framework: &FrameworkId) {
        let agent = &mut self.agents[key].0;
        let first = || (framework.clone(), BTreeSet::new());
        let (shared, keys) = self.by_framework.or_insert_with(framework.clone(), first);
        if keys.insert(key) {
            agent.frameworks.push(shared.clone());
        }
    }

    /// Takes the agent's own list, which lacks the launches that are on their way to it.
    pub fn note_frameworks<'a>(
        &mut self,
        key: AgentKey,
        listed: Option<Vec<FrameworkId>>,
        framework_of: impl Fn(&TrackedAllocation) -> &'a FrameworkId,
    ) {
        match listed {
            Some(_) => self.with_any_framework.remove(&key),
            None => self.with_any_framework.insert(key),
        };
        let listed = listed.unwrap_or_default();
        let known = &mut self.agents[key].0.frameworks;
        if *known == listed {
            return;
        }
        // Agents list them in order, so that the next comparison can end above.
        known.sort();
        let unknown: Vec<_> = listed.iter().filter(|it| known.binary_search(it).is_err()).collect();
        unknown.into_iter().for_each(|framework| self.note_framework(key, framework));
        let agent = &self[key];
        if agent.frameworks.len() > listed.len() {
            let mut kept: BTreeSet<&FrameworkId> = listed.iter().collect();
            for tracked in agent.launches.values() {
                kept.insert(framework_of(tracked));
            }
            self.keep_frameworks(key, |framework| kept.contains(framework));
        }
    }

    fn keep_frameworks(&mut self, key: AgentKey, keeps: impl Fn(&FrameworkId) -> bool) {
        for framework in self.agents[key].0.frameworks.extract_if(.., |it| !keeps(it)) {
            let by_framework = self.by_framework.get_mut(&framework);
            if by_framework.is_some_and(|(_, keys)| keys.remove(&key) && keys.is_empty()) {
                self.by_framework.remove(&framework);
            }
        }
    }

    pub fn note_yielding(&mut self, key: AgentKey) {
        self.lenders.insert(key);
        self.yielding.insert(key);
    }

    pub fn model_id(&mut self, model: &str) -> usize {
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
        self.keys.insert(name.clone(), key);
        self.by_name.insert(name, key);
        self.list(key);
        self.edition += 1;
        key
    }

    /// It must have no launches.
    pub fn remove(&mut self, key: AgentKey) -> Agent {
        self.count(key, false);
        self.leave_class(key);
        self.lenders.remove(&key);
        self.yielding.remove(&key);
        self.with_any_framework.remove(&key);
        self.keep_frameworks(key, |_| false);
        let (agent, _) = self.agents.remove(key);
        self.keys.remove(&agent.name);
        self.by_name.remove(&agent.name);
        self.edition += 1;
        agent
    }

    /// Changes an agent, but not its machine, and keeps the sums right.
    pub fn change<T>(&mut self, key: AgentKey, change: impl FnOnce(&mut Agent) -> T) -> T {
        self.count(key, false);
        let result = change(&mut self.agents[key].0);
        self.list(key);
        result
    }

    pub fn change_condition(&mut self, key: AgentKey, machine: Machine) {
        self.count(key, false);
        self.leave_class(key);
        self.agents[key].0.change_condition(machine);
        self.list(key);
    }

    pub fn note_ending(&mut self, key: AgentKey, launch: LaunchId, ends_by: Option<Time>) {
        self.endings.extend(ends_by.map(|ends| (ends, key, launch)));
    }

    pub fn forget_ending(&mut self, key: AgentKey, launch: LaunchId, ends_by: Option<Time>) {
        ends_by.map(|ends| self.endings.remove(&(ends, key, launch)));
    }

    /// Adds the agent to the sums that its launches and offers bear on, or takes it out of them.
    fn count(&mut self, key: AgentKey, adds: bool) {
        let apply = if adds { u64::saturating_add } else { u64::saturating_sub };
        let agent = &self.agents[key].0;
        self.unheard = apply(self.unheard, u64::from(!agent.is_heard()));
        if !agent.has_gpus() || !agent.is_available() {
            return;
        }
        self.resized = true;
        if adds {
            self.capacity.beside_idle_gpus += &agent.beside_idle_gpus;
        } else {
            self.capacity.beside_idle_gpus -= &agent.beside_idle_gpus;
        }
        for (&model, &free) in agent.models.iter().zip(&agent.gpu_free) {
            self.free_by_model[model] = apply(self.free_by_model[model], free);
        }
    }

    fn join_class(&mut self, key: AgentKey) {
        let (agent, class @ None) = &mut self.agents[key] else { return };
        let total = &agent.machine.total;
        let first = || self.classes.insert((total.clone(), BTreeSet::new()));
        let class = *class.insert(*self.class_keys.entry(total.clone()).or_insert_with(first));
        self.classes[class].1.insert(key);
        self.capacity.total += total;
        self.capacity.beside_gpus += &agent.beside_gpus(agent.healthy_gpu_count());
        self.capacity.agents_without_gpus += u32::from(!agent.has_gpus());
        self.resized = true;
    }

    fn leave_class(&mut self, key: AgentKey) {
        let (agent, class) = &mut self.agents[key];
        let Some(class) = class.take() else { return };
        self.classes[class].1.remove(&key);
        if self.classes[class].1.is_empty() {
            self.class_keys.remove(&self.classes.remove(class).0);
        }
        self.capacity.total -= &agent.machine.total;
        self.capacity.beside_gpus -= &agent.beside_gpus(agent.healthy_gpu_count());
        self.capacity.agents_without_gpus -= u32::from(!agent.has_gpus());
        self.resized = true;
    }

    fn list(&mut self, key: AgentKey) {
        self.count(key, true);
        if self[key].is_available() {
            self.join_class(key);
        } else {
            self.leave_class(key);
        }
    }
}
