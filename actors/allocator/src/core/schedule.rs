//! Hands out free resources, one slot at a time, to whoever is next by fair share and can use them.

use std::collections::BTreeMap;

use bus_schema::Milli;

use super::Allocator;
use super::access::{Seeker, Space};
use super::agent::Lot;
use super::fleet::{AgentKey, Machines};
use super::framework::RequestKey;
use super::gpus::{self, WHOLE};

/// Scoring this many agents that fit packs as well as scoring them all.
const SAMPLE: usize = 32;
/// In each lane, so many of the requests that are passed over are considered for a hold.
const OVERTAKEN: usize = 8;

enum Prospect {
    Servable,
    /// It fits on none of the open agents.
    NoRoom,
    /// Something other than room stops it.
    Barred,
}

impl Allocator {
    pub(super) fn schedule(&mut self) {
        loop {
            while self.fleet.newest() > if self.stirred { 0 } else { self.settled }
                && self.serve_next()
            {}
            (self.stirred, self.settled) = (false, self.settled.max(self.fleet.newest()));
            if !self.restart_turns() {
                break;
            }
        }
        self.finish_drafts();
    }

    /// What every other candidate has now passed over may go back to those that declined it.
    fn restart_turns(&mut self) -> bool {
        let mut restarted = false;
        for key in std::mem::take(&mut self.passed_on) {
            if self.fleet[key].free.cpus > Milli::ZERO && self.fleet[key].free.mem_mib > 0 {
                self.fleet.vacate(key, |agent| agent.turns = Default::default());
                restarted = true;
            }
        }
        restarted
    }

    /// Serves one request, or holds an agent for one that is about to be overtaken. False if neither.
    fn serve_next(&mut self) -> bool {
        let (mut without_room, mut overtaken, mut heads) = (Vec::new(), Vec::new(), Vec::new());
        let mut consider = |key: RequestKey, passed: &mut usize| {
            let prospect = self.prospect(key);
            if matches!(prospect, Prospect::NoRoom) {
                without_room.push(key);
                *passed += 1;
                if *passed <= OVERTAKEN {
                    overtaken.push(key);
                }
            }
            matches!(prospect, Prospect::Servable)
        };
        for lane in self.accounts.shares.lanes() {
            let mut passed = 0;
            heads.extend(self.accounts.shares.find(lane, &mut |key| consider(key, &mut passed)));
        }
        if self.idle_may_have_offer()
            && self.fleet.open_from(0).any(|key| !self.fleet[key].turns.idle)
        {
            let mut passed = 0;
            heads.extend(
                self.rotation.iter().map(|&(_, key)| key).find(|&key| consider(key, &mut passed)),
            );
        }
        for key in without_room {
            self.requests[key].searched = self.requests[key].searched.max(self.fleet.newest());
        }
        let Some(next) = heads.into_iter().min_by(|&a, &b| self.order(a, b)) else { return false };

        overtaken.retain(|&key| self.wants_hold(key) && self.order(key, next).is_lt());
        if let Some(first) = overtaken.into_iter().min_by(|&a, &b| self.order(a, b)) {
            self.seek_holds(first);
            return true;
        }
        if !self.serve(next) {
            self.requests[next].searched = self.fleet.newest();
        }
        true
    }

    /// The slots that one serving gives: a gang's part comes all together or not at all.
    fn serving(&self, key: RequestKey) -> u32 {
        let request = &self.requests[key];
        if request.shape.gang.is_some() { request.left } else { 1 }
    }

    fn prospect(&self, key: RequestKey) -> Prospect {
        let (request, seeker, serving) = (&self.requests[key], self.seeker(key), self.serving(key));
        if request.searched >= self.fleet.newest() || serving == 0 {
            return Prospect::NoRoom;
        }
        let least = if request.is_classic() {
            bus_schema::Resources::new(Milli(1), 1)
        } else {
            request.shape.resources.times(serving.into())
        };
        if self.now < request.denied_until
            || !self.quota_admits(&seeker, &least)
            || !self.idle_may_take(&seeker, &least)
        {
            return Prospect::Barred;
        }
        let mut slots = 0;
        let since = if request.shape.gang.is_some() { 0 } else { request.searched };
        let mut spaces =
            self.places(&seeker, since, 0).filter_map(|agent| self.turn_space(&seeker, agent));
        let enough = spaces.any(|space| {
            slots += space.slots(&request.shape.resources);
            slots >= serving.into()
        });
        if enough { Prospect::Servable } else { Prospect::NoRoom }
    }

    /// Work without GPUs stays off GPU machines until every shard has found its other machines full.
    pub(super) fn avoids_gpu_machines(&self, seeker: &Seeker<'_>) -> bool {
        let shape = &seeker.shape.resources;
        !shape.is_empty()
            && shape.gpus == Milli::ZERO
            && !seeker.orders.spilled
            && self.accounts.cluster.agents_without_gpus > 0
    }

    /// The open agents worth trying for a request that fitted nowhere at the stamp `since`, with
    /// machines without GPUs first.
    pub(super) fn places(
        &self,
        seeker: &Seeker<'_>,
        since: u64,
        seed: u64,
    ) -> impl Iterator<Item = AgentKey> {
        let shape = &seeker.shape.resources;
        let mut recent: Vec<AgentKey> = self.fleet.gained_since(since).take(SAMPLE + 1).collect();
        let search = recent.len() > SAMPLE;
        let (plain, gpu) = (shape.gpus == Milli::ZERO, !self.avoids_gpu_machines(seeker));
        recent.retain(|&key| !search && if self.fleet[key].has_gpus() { gpu } else { plain });
        recent.sort_by_key(|&key| self.fleet[key].has_gpus());
        let kinds = [(Machines::WithoutGpus, plain), (Machines::WithGpus, gpu)].into_iter();
        let searched = kinds.filter(move |&(_, wanted)| search && wanted);
        recent.into_iter().chain(
            searched.flat_map(move |(machines, _)| self.fleet.candidates(shape, machines, seed)),
        )
    }

    /// As [`Self::access`], unless others are to have their turn at this agent first.
    pub(super) fn turn_space(&self, seeker: &Seeker<'_>, key: AgentKey) -> Option<Space> {
        let turns = &self.fleet[key].turns;
        let had_turn =
            seeker.framework.is_some_and(|framework| turns.declined_by.contains(&framework));
        if had_turn || (seeker.idle && turns.idle) { None } else { self.access(seeker, key).ok() }
    }

    fn serve(&mut self, key: RequestKey) -> bool {
        let window = self.frameworks[self.requests[key].framework].window;
        let stirred = self.stirred;
        let served = if self.requests[key].is_classic() {
            self.serve_classic(key)
        } else {
            let slots = (0..self.serving(key)).take_while(|_| self.serve_slot(key)).count();
            self.requests[key].shape.resources.times(slots as u64)
        };
        // Only now, or a gang's first members would put it behind a rival, whose hold then bars the rest.
        let (request, framework) =
            (&self.requests[key], &self.frameworks[self.requests[key].framework]);
        self.accounts.charge(
            &request.shape.role,
            &framework.id,
            &served,
            request.shape.preemptible,
        );
        self.turns_given += 1;
        self.requests[key].turn = self.turns_given;
        self.requeue_framework(self.requests[key].framework, window);
        // Taking an offer makes nothing possible that was not.
        self.stirred = stirred;
        self.requeue(key);
        !served.is_empty()
    }

    fn serve_slot(&mut self, key: RequestKey) -> bool {
        let seed = self.rng.u64(..);
        let (seeker, request) = (self.seeker(key), &self.requests[key]);
        let since = if request.shape.gang.is_some() { 0 } else { request.searched };
        let mut fitting = self
            .places(&seeker, since, seed)
            .filter_map(|agent| Some((agent, self.turn_space(&seeker, agent)?)))
            .peekable();
        let Some(on_gpus) = fitting.peek().map(|&(agent, _)| self.fleet[agent].has_gpus()) else {
            return false;
        };
        let sample =
            fitting.take(SAMPLE).take_while(|&(agent, _)| self.fleet[agent].has_gpus() == on_gpus);
        let scored = sample.map(|(agent, space)| {
            (self.mix.cost(&self.fleet[agent], &space.gpus, seeker.shape), agent, space)
        });
        let rank = |((cost, _), agent, space): &(_, AgentKey, Space)| {
            (!request.held.contains(agent), space.backfills, *cost)
        };
        let Some(((_, shared_gpu), agent, space)) = scored.min_by_key(rank) else { return false };

        let (resources, devices) =
            (request.shape.resources.clone(), &self.fleet[agent].machine.gpus);
        let asked = resources.gpus.0;
        let chosen = match shared_gpu {
            _ if asked == 0 => Some(Vec::new()),
            Some(gpu) if space.gpus[gpu] < WHOLE => Some(vec![gpu]),
            _ => gpus::best_connected(devices, &space.gpus, asked.div_ceil(WHOLE) as usize),
        };
        let Some(chosen) = chosen else { return false };
        let gpus: BTreeMap<usize, u64> =
            chosen.into_iter().map(|gpu| (gpu, asked.min(WHOLE))).collect();

        self.draft(key, agent, Lot { resources, gpus, ..Lot::default() }, space.backfills, None);
        let request = &mut self.requests[key];
        request.left -= 1;
        request.orders.reclaim = request.orders.reclaim.saturating_sub(1);
        request.running = request.running.saturating_add(1);
        self.mix.record(&request.shape, &self.fleet);
        self.use_hold(key, agent);
        true
    }
}
