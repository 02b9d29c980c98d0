//! The agents that have something free: by how much, and by when they gained it.

use std::collections::{BTreeMap, BTreeSet};

use bus_schema::Resources;

use crate::core::index::summary::AgentSummary;
use crate::core::state::agent::{Agent, WHOLE};
use crate::core::state::fleet::Fleet;
use crate::core::state::keys::AgentKey;

const NO_GPUS: u8 = 0;
const NO_GPU_FREE: u8 = 1;
const FRACTION_FREE: u8 = 2;

/// Agents that have roughly as much free: the first field is about GPUs, and the second is the
/// logarithm of the CPUs.
pub type Bucket = (u8, u8);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Machines {
    WithoutGpus,
    WithGpus,
}

#[derive(Clone, Copy)]
struct Listing {
    bucket: Bucket,
    place: u32,
    /// Its neighbours in the order of stamps.
    older: Option<u32>,
    newer: Option<u32>,
}

#[derive(Default)]
pub struct FreeAgents {
    buckets: BTreeMap<Bucket, Vec<AgentSummary>>,
    /// By agent.
    listings: Vec<Option<Listing>>,
    open: BTreeSet<AgentKey>,
    /// Those of them that are held. A wave of preemption holds thousands more, which have nothing free yet.
    held: BTreeSet<AgentKey>,
    /// The stamp and key of the agent that gained something last. A request that was tried at one
    /// stamp need only look at the later ones.
    newest: Option<(u64, u32)>,
    stamps: u64,
}

impl FreeAgents {
    fn listed(&self, key: u32) -> Option<(&Listing, &AgentSummary)> {
        let listing = self.listings.get(key as usize)?.as_ref()?;
        Some((listing, self.buckets.get(&listing.bucket)?.get(listing.place as usize)?))
    }

    fn relink(&mut self, key: Option<u32>, change: impl FnOnce(&mut Listing)) {
        key.and_then(|key| self.listings[key as usize].as_mut()).map(change);
    }

    /// Call it after any change to what an agent has free, or to whether it is available.
    pub fn on_agent_changed(&mut self, fleet: &Fleet, key: AgentKey, gained: bool) {
        let place = bucket_of(&fleet[key]).zip(fleet.class_of(key));
        let listing =
            place.map(|(bucket, class)| (bucket, AgentSummary::of(key, class, &fleet[key])));
        self.update(key, listing, gained);
    }

    pub fn on_agent_removed(&mut self, key: AgentKey) {
        self.update(key, None, false);
    }

    /// Lists an agent as it now is. It keeps its stamp unless it has `gained` or was not open.
    fn update(&mut self, key: AgentKey, state: Option<(Bucket, AgentSummary)>, gained: bool) {
        if self.listings.len() <= key {
            self.listings.resize(key + 1, None);
        }
        self.note_hold(key, state.is_some_and(|(_, summary)| summary.is_held()));
        let old = self.listings[key].take().and_then(|old| Some((old, self.take_out(&old)?)));
        let kept = old.filter(|_| state.is_some() && !gained);
        if let Some((Listing { older, newer, .. }, _)) = old.filter(|_| kept.is_none()) {
            self.relink(older, |listing| listing.newer = newer);
            self.relink(newer, |listing| listing.older = older);
            if newer.is_none() {
                self.newest = older.and_then(|key| Some((self.listed(key)?.1.stamp, key)));
            }
        }
        let Some((bucket, mut summary)) = state else {
            old.map(|_| self.open.remove(&key));
            return;
        };
        if old.is_none() {
            self.open.insert(key);
        }
        let (older, newer) = if let Some((listing, stamp)) = kept {
            summary.stamp = stamp;
            (listing.older, listing.newer)
        } else {
            self.stamps += 1;
            summary.stamp = self.stamps;
            let older = self.newest.replace((self.stamps, key as u32)).map(|(_, key)| key);
            self.relink(older, |listing| listing.newer = Some(key as u32));
            (older, None)
        };
        let members = self.buckets.entry(bucket).or_default();
        self.listings[key] = Some(Listing { bucket, place: members.len() as u32, older, newer });
        members.push(summary);
    }

    /// Takes it out of its bucket, and returns its stamp.
    fn take_out(&mut self, listing: &Listing) -> Option<u64> {
        let members = self.buckets.get_mut(&listing.bucket)?;
        let stamp = members.swap_remove(listing.place as usize).stamp;
        let moved = members.get(listing.place as usize).map(|moved| moved.key() as u32);
        self.relink(moved, |moved| moved.place = listing.place);
        Some(stamp)
    }

    /// After a change that leaves as much free.
    pub fn refresh(&mut self, mut summary: AgentSummary) {
        if let Some(Some(listing)) = self.listings.get(summary.key())
            && let Some(members) = self.buckets.get_mut(&listing.bucket)
        {
            summary.stamp = members[listing.place as usize].stamp;
            members[listing.place as usize] = summary;
            self.note_hold(summary.key(), summary.is_held());
        }
    }

    fn note_hold(&mut self, key: AgentKey, is_held: bool) {
        match is_held {
            true => self.held.insert(key),
            false => self.held.remove(&key),
        };
    }

    pub fn held(&self) -> impl Iterator<Item = AgentKey> {
        self.held.iter().copied()
    }

    /// The stamp of the open agent that gained something last; 0 if none is open.
    pub fn newest(&self) -> u64 {
        self.newest.map_or(0, |(stamp, _)| stamp)
    }

    /// The newest first.
    pub fn gained_since(&self, stamp: u64) -> impl Iterator<Item = &AgentSummary> {
        let mut next = self.newest.filter(|&(newest, _)| newest > stamp).map(|(_, key)| key);
        std::iter::from_fn(move || {
            let (listing, summary) = self.listed(next.take()?)?;
            // Stamps differ, so the one before need not be fetched to know that it is too old.
            next = listing.older.filter(|_| summary.stamp > stamp + 1);
            (summary.stamp > stamp).then_some(summary)
        })
    }

    pub fn len(&self) -> usize {
        self.open.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = &AgentSummary> {
        self.buckets.values().flatten()
    }

    /// Every open agent once, from `start` round to the one before it.
    pub fn keys_from(&self, start: AgentKey) -> impl Iterator<Item = AgentKey> {
        self.open.range(start..).chain(self.open.range(..start)).copied()
    }

    /// Every open agent, roughly from those that lack least of the CPUs and GPUs of `shape`.
    pub fn closest_to(&self, shape: &Resources) -> impl Iterator<Item = &AgentSummary> {
        let lacks = |free: u64, needed: u64| {
            needed.saturating_sub(free).saturating_mul(1000).checked_div(needed).unwrap_or(0)
        };
        let distance = |&(grade, cpus): &Bucket| {
            let gpus = match grade.checked_sub(FRACTION_FREE + 1) {
                Some(log) => WHOLE << log,
                None => u64::from(grade == FRACTION_FREE) * WHOLE / 2,
            };
            let is_other_kind = (grade == NO_GPUS) != (shape.gpus.0 == 0);
            (is_other_kind, lacks(1 << cpus, shape.cpus.0).max(lacks(gpus, shape.gpus.0)))
        };
        let buckets = self.buckets.iter().filter(|(_, members)| !members.is_empty());
        let mut buckets: Vec<_> = buckets.map(|(it, members)| (distance(it), members)).collect();
        buckets.sort_by_key(|&(distance, _)| distance);
        buckets.into_iter().flat_map(|(_, members)| members.iter().rev())
    }

    /// Every agent that might have room for `shape`, once each, in an order that `seed` shuffles. A
    /// caller that stops early has a fair sample, and one that goes on cannot miss the only fit.
    pub fn candidates(
        &self,
        shape: &Resources,
        machines: Machines,
        seed: u64,
    ) -> impl Iterator<Item = &AgentSummary> + use<'_> {
        let (lowest, highest) = match machines {
            Machines::WithoutGpus => (NO_GPUS, NO_GPUS),
            Machines::WithGpus => (gpu_grade(shape.gpus.0 / WHOLE, shape.gpus.0 > 0), u8::MAX),
        };
        let cpus = shape.cpus.0.checked_ilog2().unwrap_or(0) as u8;
        // Each with the number of agents before it.
        let mut buckets = Vec::with_capacity(32);
        let mut count = 0;
        for (&(_, log), members) in self.buckets.range((lowest, cpus)..=(highest, u8::MAX)) {
            if log >= cpus && !members.is_empty() {
                buckets.push((count, members.as_slice()));
                count += members.len() as u64;
            }
        }
        // A prime above any count is coprime to it, so the walk visits each place once.
        const PRIMES: [u64; 4] = [2_654_435_761, 2_246_822_519, 3_266_489_917, 4_294_967_291];
        let [mut place, stride] =
            [seed >> 32, PRIMES[(seed % 4) as usize]].map(|it| it % count.max(1));
        (0..count).map(move |_| {
            let (before, members) = buckets[buckets.partition_point(|it| it.0 <= place) - 1];
            let summary = &members[(place - before) as usize];
            place += stride;
            place -= if place >= count { count } else { 0 };
            summary
        })
    }
}

fn gpu_grade(whole: u64, any: bool) -> u8 {
    match whole.checked_ilog2() {
        Some(log) => FRACTION_FREE + 1 + log as u8,
        None if any => FRACTION_FREE,
        None => NO_GPU_FREE,
    }
}

/// `None` for an agent that is not open.
fn bucket_of(agent: &Agent) -> Option<Bucket> {
    let is_open = agent.is_available() && agent.free.mem_mib > 0;
    let cpus = agent.free.cpus.0.checked_ilog2().filter(|_| is_open)?;
    let whole = agent.gpu_free.iter().filter(|&&free| free == WHOLE).count() as u64;
    let grade = if agent.has_gpus() { gpu_grade(whole, agent.free.gpus.0 > 0) } else { NO_GPUS };
    Some((grade, cpus as u8))
}

#[cfg(test)]
mod tests {
    use bus_schema::Milli;
    use bus_schema::internal::Machine;

    use super::*;

    fn agent(cpus: u64) -> Agent {
        let machine =
            Machine { total: Resources::new(Milli::whole(cpus), 1), ..Machine::default() };
        let mut agent = Agent::new("a".parse().unwrap(), machine, Vec::new());
        agent.hindrance = None;
        agent
    }

    #[test]
    fn stamps_and_candidates_agree_with_a_scan() {
        let mut rng = fastrand::Rng::with_seed(1);
        // Each open agent's stamp and CPUs.
        let mut free_agents = FreeAgents::default();
        let mut model = BTreeMap::new();
        let mut stamps = 0;
        for _ in 0..5000 {
            let key = rng.usize(..40);
            let cpus = rng.u64(..9);
            let gained = rng.bool();
            let agent = agent(cpus);
            free_agents.update(
                key,
                bucket_of(&agent).map(|it| (it, AgentSummary::of(key, 0, &agent))),
                gained,
            );
            let kept = model.remove(&key).filter(|_| !gained).map(|(stamp, _)| stamp);
            if cpus > 0 {
                stamps += u64::from(kept.is_none());
                model.insert(key, (kept.unwrap_or(stamps), cpus));
            }

            let since = stamps.saturating_sub(rng.u64(..30));
            let mut later: Vec<_> = model.iter().map(|(&key, &(stamp, _))| (stamp, key)).collect();
            later.sort_by(|a, b| b.cmp(a));
            assert_eq!(free_agents.newest(), later.first().map_or(0, |it| it.0));
            later.retain(|&(stamp, _)| stamp > since);
            assert!(free_agents.gained_since(since).map(|it| (it.stamp, it.key())).eq(later));
            assert!(free_agents.keys_from(0).eq(model.keys().copied()));

            let shape = Resources::new(Milli::whole(rng.u64(1..9)), 1);
            let found = free_agents.candidates(&shape, Machines::WithoutGpus, rng.u64(..));
            let mut found: Vec<_> =
                found.filter(|it| it.cpus() >= shape.cpus.0).map(AgentSummary::key).collect();
            found.sort_unstable();
            let roomy = model.iter().filter(|(_, (_, cpus))| Milli::whole(*cpus) >= shape.cpus);
            assert!(roomy.map(|(&key, _)| key).eq(found));
            assert_eq!(free_agents.closest_to(&shape).count(), model.len());
        }
    }
}
