//! What agents report.

use bus_schema::internal::timing::{AGENT_HEARTBEAT, SLOWEST_HEARTBEAT};
use bus_schema::internal::{
    AgentNews, AgentReport, Holding, LaunchId, Machine, Post, ShardId, Time, ToAgent,
};
use bus_schema::limits::MAX_GPUS_PER_AGENT;
use bus_schema::v1::RescindReason;
use bus_schema::{AgentName, Milli, Seconds};

use super::Allocator;
use super::agent::{Agent, Lot, Placed};
use super::fleet::AgentKey;
use super::usage::TenantKey;

/// An agent that has missed this many heartbeats no longer defends its name.
const NAME_KEPT_FOR_BEATS: u64 = 3;
/// A shard with more agents than this rate allows for has them beat more slowly.
const HEARTBEATS_A_SECOND: u64 = 2500;

impl Allocator {
    pub(super) fn on_agent_report(&mut self, report: AgentReport) {
        let AgentReport {
            agent: name,
            identity,
            incarnation,
            seq,
            clock,
            news,
            gpu_use,
            frameworks,
            proxies,
        } = report;
        self.proxies = self.proxies.max(proxies);
        let lists_launches = matches!(news, AgentNews::Register { .. } | AgentNews::Heartbeat(_));
        let roll_call = ToAgent::RollCall { from: self.run, shards: self.shards };
        let pause = Seconds::new((self.fleet.len() as u64).div_ceil(HEARTBEATS_A_SECOND));
        let pause = pause.clamp(AGENT_HEARTBEAT, SLOWEST_HEARTBEAT);
        let name_kept_for = Seconds::from_millis(NAME_KEPT_FOR_BEATS * pause.as_millis());
        let welcome =
            ToAgent::Welcome { from: self.run, incarnation, pause, proxies: self.proxies };
        let (registers, mut reply) = (matches!(news, AgentNews::Register { .. }), None);
        let known = self.fleet.key(&name).map(|key| (key, &self.fleet[key]));
        if let Some((_, rival)) = known.filter(|(_, agent)| {
            agent.identity != identity && self.now < agent.heard + name_kept_for
        }) {
            let message = format!(
                "a live agent named {name} already runs on {}: stop that one, or choose another --name",
                rival.machine.hostname
            );
            return self.posts.push(Post::Agent(name, ToAgent::Refused { identity, message }));
        }
        let own = known.filter(|(_, agent)| agent.identity == identity);
        let stale =
            own.is_some_and(|(_, agent)| (incarnation, seq) <= (agent.incarnation, agent.seq));
        let current = own
            .filter(|(_, agent)| agent.incarnation == incarnation && agent.reachable)
            .map(|(key, _)| key);

        // The report that did not come may have been a registration with news of the machine, and
        // the agent takes the welcome for an earlier report as its answer. So it is asked again.
        if let Some(key) = current.filter(|_| !stale) {
            let agent = self.fleet.notes(key);
            agent.missed_a_report |= seq - agent.seq > 1;
        }

        let key = match (news, current) {
            // However late it comes, a release is still true.
            (AgentNews::Released(launches), Some(key)) => {
                launches.into_iter().for_each(|launch| self.release(key, launch));
                key
            }
            _ if stale => return,
            (AgentNews::Register { highest_epoch, .. }, _)
                if highest_epoch > self.run.epoch && self.owns(&name) =>
            {
                self.epoch_to_pass = self.epoch_to_pass.max(Some(highest_epoch));
                return;
            }
            // An agent that has seen our epoch starts nothing more for our predecessor.
            (AgentNews::Register { machine, launches, count, highest_epoch }, _)
                if highest_epoch == self.run.epoch && self.owns(&name) =>
            {
                let key = self.register(name.clone(), *machine, (identity, incarnation), count);
                self.fleet.notes(key).missed_a_report = false;
                self.adopt_launches(key, launches);
                reply = Some(welcome);
                key
            }
            (AgentNews::MoreLaunches(launches), Some(key)) => {
                self.adopt_launches(key, launches);
                key
            }
            (AgentNews::Heartbeat(launches), Some(key)) => {
                self.fleet.notes(key).gpu_readings = gpu_use;
                let in_step =
                    self.compare_launches(key, launches, clock) && !self.fleet[key].missed_a_report;
                reply = Some(if in_step { welcome } else { roll_call });
                key
            }
            _ => return self.posts.push(Post::Agent(name, roll_call)),
        };
        if !stale {
            let agent = self.fleet.notes(key);
            (agent.seq, agent.clock, agent.heard) = (seq, clock, self.now);
        }
        if lists_launches {
            self.fleet.notes(key).proxies = proxies;
            self.proxies_seen_by_all = self.proxies_seen_by_all.min(proxies);
            let accounts = &self.accounts;
            self.fleet
                .note_frameworks(key, frameworks, |placed| &accounts[placed.tenant].framework);
        }
        // Whatever the roster has to say of an agent, it has made a hindrance of.
        let agent = &self.fleet[key];
        if !registers && agent.hindrance.is_none() && agent.machine.draining.is_none() {
            return self.posts.extend(reply.map(|reply| Post::Agent(name, reply)));
        }
        self.posts.extend(reply.map(|reply| Post::Agent(name.clone(), reply)));
        let is_lost = self.roster.is_lost(&name);
        if lists_launches && is_lost {
            self.kill_lost_tasks(key);
        }
        if lists_launches || is_lost {
            self.update_standing(&name);
        }
    }

    pub(super) fn owns(&self, name: &AgentName) -> bool {
        ShardId::of(name, self.shards) == self.run.shard
    }

    fn register(
        &mut self,
        name: AgentName,
        mut machine: Machine,
        life: (u64, Time),
        launches: u32,
    ) -> AgentKey {
        machine.gpus.truncate(MAX_GPUS_PER_AGENT);
        machine.total.gpus = Milli::whole(machine.gpus.len() as u64);
        machine.total.ports = machine.ports.len();
        let same = |agent: &Agent| {
            (agent.identity, agent.incarnation) == life && agent.has_the_parts_of(&machine)
        };
        let key = match self.fleet.key(&name) {
            Some(key) if same(&self.fleet[key]) => {
                if self.fleet[key].machine != machine {
                    self.take_back_outdated_offers(key, &machine);
                    self.fleet.change_condition(key, machine);
                }
                // Launches still on their way are kept, and the others are about to be listed again.
                let confirmed = self.fleet[key]
                    .launches
                    .iter()
                    .filter(|(_, placed)| placed.unconfirmed_until.is_none());
                for launch in confirmed.map(|(&launch, _)| launch).collect::<Vec<_>>() {
                    self.release(key, launch);
                }
                key
            }
            known => {
                match known {
                    Some(key) => self.remove_agent(key),
                    None => self.prolong_recovery(),
                }

                let models =
                    machine.gpus.iter().map(|gpu| self.fleet.model_id(&gpu.model)).collect();
                self.fleet.insert(Agent::new(name, machine, models))
            }
        };
        self.vacate(key, |agent| {
            (agent.identity, agent.incarnation) = life;
            (agent.reachable, agent.unreported) = (true, launches);
        });
        self.fleet.edition += 1;
        key
    }

    fn adopt_launches(&mut self, key: AgentKey, launches: Vec<(Holding, Seconds)>) {
        let count = launches.len() as u32;
        for (holding, ran) in launches {
            let tenant = self.accounts.charge_for(&holding);
            self.place(
                key,
                (tenant, &holding),
                Time(self.now.0.saturating_sub(ran.as_millis())),
                None,
                false,
            );
        }
        self.vacate(key, |agent| agent.unreported = agent.unreported.saturating_sub(count));
    }

    /// The tenant has been charged for it.
    pub(super) fn place(
        &mut self,
        key: AgentKey,
        (tenant, holding): (TenantKey, &Holding),
        started: Time,
        until: Option<Time>,
        backfilled: bool,
    ) {
        self.release(key, holding.launch);
        self.fleet.note_framework(key, &holding.framework);
        let devices = &self.fleet[key].machine.gpus;
        let places =
            holding.gpus.iter().filter_map(|uuid| devices.iter().position(|gpu| gpu.uuid == *uuid));
        let lot = Lot {
            resources: holding.resources.clone(),
            gpus: places.map(|gpu| (gpu, holding.share_of_each_gpu().0)).collect(),
            ports: holding.ports.iter().copied().collect(),
            sharer: (!holding.resources.gpus.is_whole()).then(|| holding.owner.clone()),
        };
        let placed = Placed {
            tenant,
            lot,
            preemptible: holding.preemptible,
            backfilled,
            started,
            ends_by: holding.time_limit.map(|limit| started + limit),
            grace: holding.grace,
            unconfirmed_until: until,
            evicted: None,
        };
        self.fleet.note_ending(key, holding.launch, placed.ends_by);
        self.fleet.occupy(key, |agent| agent.add_launch(holding.launch, placed));
        if holding.preemptible {
            self.fleet.lenders.insert(key);
        }
    }

    fn release(&mut self, key: AgentKey, launch: LaunchId) {
        if self.fleet[key].launches.get(&launch).is_some()
            && let Some(placed) = self.vacate(key, |agent| agent.remove_launch(launch))
        {
            self.accounts.refund(placed.tenant, &placed.lot.resources, placed.preemptible);
            self.accounts.let_go(placed.tenant);
            self.fleet.forget_ending(key, launch, placed.ends_by);
        }
    }

    /// Changes an agent so that something there may now be offered.
    pub(super) fn vacate<T>(&mut self, key: AgentKey, change: impl FnOnce(&mut Agent) -> T) -> T {
        let result = self.fleet.vacate(key, change);
        if !self.fleet[key].turns.declined_by.is_empty() {
            self.passed_on.insert(key);
        }
        // Room under a quota can be used on any agent.
        self.stirred |= !self.accounts.quotas.is_empty();
        result
    }

    /// Releases what the agent no longer runs, and tells whether it runs nothing that is unknown here.
    fn compare_launches(&mut self, key: AgentKey, mut live: Vec<LaunchId>, clock: Time) -> bool {
        live.sort_unstable();
        let agent = self.fleet.notes(key);
        if !agent.awaits_launches && agent.launches.keys().eq(&live) {
            return agent.unreported == 0;
        }
        let mut gone = Vec::new();
        agent.awaits_launches = false;
        for (launch, placed) in agent.launches.iter_mut() {
            if live.binary_search(launch).is_ok() {
                placed.unconfirmed_until = None;
            } else if placed.unconfirmed_until.is_none_or(|until| clock > until) {
                gone.push(*launch);
            } else {
                agent.awaits_launches = true;
            }
        }
        gone.into_iter().for_each(|launch| self.release(key, launch));
        let agent = &self.fleet[key];
        agent.unreported == 0 && live.iter().all(|launch| agent.launches.get(launch).is_some())
    }

    /// GPUs leave service and return whenever a gang's members end one by one. Offers of other parts
    /// stay open then, since a launch that crosses the end of its offer is lost.
    fn take_back_outdated_offers(&mut self, key: AgentKey, machine: &Machine) {
        let agent = &self.fleet[key];
        let (gpus, notices) = (machine.gpus.clone(), machine.notices.clone());
        if *machine != (Machine { gpus, notices, ..agent.machine.clone() }) {
            return self.take_back_offers(key);
        }
        let is_faulty = |&gpu: &usize| machine.gpus[gpu].fault.is_some();
        let offers = agent.offers.keys().copied();
        let outdated = offers.filter(|&offer| self.offers[offer].lot.gpus.keys().any(is_faulty));
        for offer in outdated.collect::<Vec<_>>() {
            self.revoke(offer, RescindReason::AgentUnavailable);
        }
        self.clear_hold(key);
    }

    pub(super) fn take_back_offers(&mut self, key: AgentKey) {
        for offer in self.fleet[key].offers.keys().copied().collect::<Vec<_>>() {
            self.revoke(offer, RescindReason::AgentUnavailable);
        }
        self.clear_hold(key);
    }

    pub(super) fn stop_offering(&mut self, key: AgentKey) {
        self.take_back_offers(key);
        self.fleet.occupy(key, |agent| agent.reachable = false);
        self.fleet.edition += 1;
    }

    pub(super) fn remove_agent(&mut self, key: AgentKey) {
        self.stop_offering(key);
        for launch in self.fleet[key].launches.keys().copied().collect::<Vec<_>>() {
            self.release(key, launch);
        }
        // Its key will be used again.
        for (_, framework, _) in self.filter_ends.extract_if(.., |&(_, _, agent)| agent == key) {
            self.frameworks[framework].filters.remove(&key);
        }
        self.passed_on.remove(&key);
        self.withholding.forget(key);
        self.fleet.remove(key);
    }
}
