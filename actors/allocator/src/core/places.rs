//! Finds agents with room for a request, and gives it a slot on the best of a sample.

use std::collections::BTreeMap;

use bus_schema::Milli;

use super::Allocator;
use super::access::{Seeker, Space};
use super::agent::Lot;
use super::fleet::AgentKey;
use super::framework::RequestKey;
use super::glance::{Glance, Probe};
use super::gpus::{self, WHOLE};
use super::openings::Machines;
use super::packing::Stock;

/// Scoring this many agents that fit packs as well as scoring them all.
const SAMPLE: usize = 32;

impl Allocator {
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
    ) -> impl Iterator<Item = &Glance> {
        let (shape, openings) = (&seeker.shape.resources, &self.fleet.openings);
        let (plain, gpu) = (shape.gpus == Milli::ZERO, !self.avoids_gpu_machines(seeker));
        let mut recent: Vec<&Glance> = Vec::new();
        let mut search = since == 0 && openings.len() > SAMPLE;
        if !search {
            recent.extend(openings.gained_since(since).take(SAMPLE + 1));
            search = recent.len() > SAMPLE;
        }
        recent.retain(|glance| !search && if glance.has_gpus() { gpu } else { plain });
        recent.sort_by_key(|glance| (glance.has_gpus(), glance.stamp));
        let kinds = [(Machines::WithoutGpus, plain), (Machines::WithGpus, gpu)].into_iter();
        let searched = kinds.filter(move |&(_, wanted)| search && wanted);
        recent.into_iter().chain(
            searched.flat_map(move |(machines, _)| openings.candidates(shape, machines, seed)),
        )
    }

    /// As [`Self::access`], unless others are to have their turn at this agent first.
    pub(super) fn turn_space(&self, seeker: &Seeker<'_>, key: AgentKey) -> Option<Space> {
        let turns = &self.fleet[key].turns;
        let had_turn =
            seeker.framework.is_some_and(|framework| turns.declined_by.contains(&framework));
        if had_turn || (seeker.idle && turns.idle) { None } else { self.access(seeker, key).ok() }
    }

    /// As [`Probe::fits`]. In tests, every answer is checked.
    fn fits_at_a_glance(
        &self,
        seeker: &Seeker<'_>,
        probe: &Probe<'_>,
        glance: &Glance,
    ) -> Option<bool> {
        let fits = probe.fits(glance);
        debug_assert!(fits.is_none_or(|it| it == self.turn_space(seeker, glance.key()).is_some()));
        fits
    }

    pub(super) fn has_slots(&self, seeker: &Seeker<'_>, since: u64, wanted: u32) -> bool {
        let (probe, mut slots) = (self.probe(seeker), 0);
        self.places(seeker, since, 0).any(|glance| {
            slots += match self.fits_at_a_glance(seeker, &probe, glance) {
                Some(false) => 0,
                Some(true) if wanted == 1 => 1,
                _ => (self.turn_space(seeker, glance.key()))
                    .map_or(0, |space| space.slots(&seeker.shape.resources)),
            };
            slots >= wanted.into()
        })
    }

    /// The best of a sample of the agents that fit and, for a fraction, the GPU to put it on.
    /// It looks at no more than `most`.
    fn choose_agent(
        &self,
        key: RequestKey,
        seeker: Seeker<'_>,
        (seed, most): (u64, usize),
    ) -> Option<(AgentKey, Option<usize>)> {
        let request = &self.requests[key];
        let since = if request.shape.gang.is_some() { 0 } else { self.tried_until(request) };
        let probe = self.probe(&seeker);
        let mut places = self.places(&seeker, since, seed).take(most);
        let mut first: Vec<&Glance> = Vec::with_capacity(SAMPLE);
        first.extend(places.by_ref().take(SAMPLE));
        // Read in one go, so that they are fetched from memory together.
        std::hint::black_box(first.iter().fold(0, |any, glance| any | glance.stamp));
        let mut fitting = (first.into_iter().chain(places))
            .filter_map(|glance| match self.fits_at_a_glance(&seeker, &probe, glance) {
                Some(fits) => fits.then_some((glance, None)),
                None => Some((glance, Some(Box::new(self.turn_space(&seeker, glance.key())?)))),
            })
            .peekable();
        let on_gpus = fitting.peek()?.0.has_gpus();
        let mut sample = Vec::with_capacity(SAMPLE);
        sample.extend(fitting.take(SAMPLE).take_while(|(glance, _)| glance.has_gpus() == on_gpus));
        if let [(only, _)] = sample[..]
            && seeker.shape.resources.gpus.is_whole()
        {
            return Some((only.key(), None));
        }
        let scored = sample.into_iter().map(|(glance, space)| {
            let agent = glance.key();
            let in_full =
                |usable| self.mix.cost(&Stock::of(&self.fleet[agent]), usable, seeker.shape);
            let (cost, shared_gpu) = if let Some(space) = &space {
                in_full(&space.gpus)
            } else if !on_gpus {
                self.mix.cost(
                    &Stock { cpus: glance.cpus(), gpus: &[], models: &[] },
                    &[],
                    seeker.shape,
                )
            } else {
                let (free, models, count) = glance.gpus();
                let stock =
                    Stock { cpus: glance.cpus(), gpus: &free[..count], models: &models[..count] };
                let cost = self.mix.cost(&stock, stock.gpus, seeker.shape);
                debug_assert_eq!(cost, in_full(&self.fleet[agent].gpu_free));
                cost
            };
            let backfills = space.as_ref().is_some_and(|space| space.backfills);
            ((!request.held.contains(&agent), backfills, cost), agent, shared_gpu)
        });
        scored.min_by_key(|&(rank, ..)| rank).map(|(_, agent, shared_gpu)| (agent, shared_gpu))
    }

    pub(super) fn serve_slot(&mut self, key: RequestKey) -> bool {
        let seed = self.rng.u64(..);
        // A fraction that had to wait may share with anyone, but a GPU of its own may be free by now.
        let mut apart = self.seeker(key);
        let tries_apart = std::mem::take(&mut apart.orders.spilled) && apart.shape.sharer.is_some();
        let chosen =
            tries_apart.then(|| self.choose_agent(key, apart, (seed, 4 * SAMPLE))).flatten();
        let chosen =
            chosen.or_else(|| self.choose_agent(key, self.seeker(key), (seed, usize::MAX)));
        let Some((agent, shared_gpu)) = chosen else { return false };
        let Some(space) = self.turn_space(&self.seeker(key), agent) else { return false };

        let (resources, devices) =
            (self.requests[key].shape.resources.clone(), &self.fleet[agent].machine.gpus);
        let asked = resources.gpus.0;
        let chosen = match shared_gpu {
            _ if asked == 0 => Some(Vec::new()),
            Some(gpu) if space.gpus[gpu] < WHOLE => Some(vec![gpu]),
            _ => gpus::best_connected(devices, &space.gpus, asked.div_ceil(WHOLE) as usize),
        };
        let Some(chosen) = chosen else { return false };
        let gpus: BTreeMap<usize, u64> =
            chosen.into_iter().map(|gpu| (gpu, asked.min(WHOLE))).collect();

        let sharer = self.requests[key].shape.sharer.clone();
        let lot = Lot { resources, gpus, sharer, ..Lot::default() };
        self.draft(key, agent, lot, space.backfills, None);
        let request = &mut self.requests[key];
        request.left -= 1;
        request.orders.reclaim = request.orders.reclaim.saturating_sub(1);
        request.running = request.running.saturating_add(1);
        self.mix.record(&request.shape, &self.fleet);
        self.use_hold(key, agent);
        true
    }
}
