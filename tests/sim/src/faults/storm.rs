//! The faults, and the jobs that are submitted meanwhile.

use anyhow::Result;
use bus_schema::internal::{Maintenance, ShardAnswer, ShardId, ShardQuery};
use bus_schema::{AgentName, Seconds};

use super::cluster::{Cluster, Happening};
use super::millis;
use super::network::{Block, Party, Weather};
use super::servers::{Actor, Duty};

/// Past the time after which a silent agent is given up.
const LONG_OUTAGE: Seconds = Seconds::new(700);
const MOST_JOBS: usize = 20;

impl Cluster {
    pub fn weather_storm(&mut self) -> Result<()> {
        // With no faults, jobs come faster and meet in more ways.
        let has_faults = self.rng.u8(..4) > 0;
        let (mut calm_ms, mut seconds) = (1000, self.rng.u64(3..15));
        if has_faults {
            let mut chance = |most| if self.rng.bool() { self.rng.u32(1..=most) } else { 0 };
            let (loss, doubling, delay) = (chance(150), chance(100), chance(200));
            let longest_delay_ms = [50, 1000, 5000, 20_000][self.rng.usize(..4)];
            self.network.weather = Weather { loss, doubling, delay, longest_delay_ms };
            calm_ms = [1000, 3000, 8000][self.rng.usize(..3)];
            seconds = self.rng.u64(20..90);
        }
        let end = self.now + Seconds::new(seconds);
        let mut long_outage = self.rng.u8(..5) == 0;
        while self.now < end {
            let calm = millis(self.rng.u64(..calm_ms));
            self.run_for(calm)?;
            if self.submitter.jobs.len() < MOST_JOBS && (!has_faults || self.rng.u8(..3) == 0) {
                (0..self.rng.u8(1..=5)).try_for_each(|_| self.add_job())?;
            }
            self.pester_batch()?;
            (0..self.rng.u8(..3)).try_for_each(|_| self.change_a_job())?;
            if !has_faults {
                continue;
            }
            self.strike();
            if long_outage && self.rng.u8(..5) == 0 {
                long_outage = false;
                self.begin_long_outage();
            }
        }
        // In a storm, an agent that is away for long is nearly always forgotten, and then nobody waits for it.
        if !has_faults && long_outage {
            self.run_for(millis(100))?;
            self.begin_long_outage();
        }
        self.network.weather = Weather::default();
        Ok(())
    }

    pub(super) fn strike_late(&mut self) {
        if self.late_crash.take_if(|at| *at <= self.now).is_some() {
            for _ in 0..self.rng.u8(..4) {
                let at = self.pick_server();
                self.servers[at].actor = Actor::Gone;
                self.trace(|| format!("FAULT late crash: Server({at})"));
            }
        }
    }

    fn pick_agent(&mut self) -> usize {
        self.rng.usize(..self.machines.len())
    }

    fn pick_server(&mut self) -> usize {
        // The proxies have the most to lose.
        let duties: Vec<_> = Duty::all(self.shards).chain([Duty::Proxies]).collect();
        let duty = duties[self.rng.usize(..duties.len())];
        self.holder(duty)
    }

    fn pick_party(&mut self) -> Party {
        match self.rng.u8(..7) {
            0..3 => Party::Server(self.pick_server()),
            3..6 => Party::Agent(self.pick_agent()),
            _ => Party::Framework(self.rng.usize(..self.frameworks.len())),
        }
    }

    fn block(&mut self, from: Option<Party>, to: Option<Party>, span: Seconds) {
        self.network.blocks.push(Block { from, to, since: self.now, until: self.now + span });
    }

    fn strike(&mut self) {
        let longest = [2000, 8000, 40_000][self.rng.usize(..3)];
        let (span, party) = (millis(self.rng.u64(1..longest)), self.pick_party());
        let fault = match (self.rng.u8(..20), party) {
            (0..5, Party::Server(at)) => {
                self.servers[at].actor = Actor::Gone;
                "crashes of a server"
            }
            (0..4, Party::Agent(at)) => {
                self.crash_agent(at, span);
                "crashes of an agent"
            }
            (4, Party::Agent(at)) => {
                self.reboot(at, span);
                "reboots"
            }
            (0..4, Party::Framework(at)) => {
                self.restart_framework(at);
                "crashes of a framework"
            }
            (4, Party::Framework(at)) => {
                self.tear_down(at);
                "teardowns"
            }
            (5..9, _) => {
                self.paused.entry(party).or_default().0 = self.now + span;
                "pauses"
            }
            (9..13, _) => {
                let (from, to) =
                    if self.rng.bool() { (Some(party), None) } else { (None, Some(party)) };
                self.block(from, to, span);
                "one-way partitions from all"
            }
            (13..16, _) => {
                let other = self.pick_party();
                self.block(Some(party), Some(other), span);
                "one-way partitions from one"
            }
            (16, _) => {
                self.store.away_until = self.now + span.min(Seconds::new(8));
                "elections in the store"
            }
            (17, _) => {
                for duty in Duty::all(self.shards) {
                    let at = self.holder(duty);
                    self.servers[at].actor = Actor::Gone;
                }
                if self.rng.bool() {
                    "crashes of all servers"
                } else {
                    // What was being written is lost with them.
                    (0..self.machines.len()).for_each(|at| self.reboot(at, span));
                    self.store.away_until = self.now + span;
                    "power cuts"
                }
            }
            _ => return self.forget_unreachable(),
        };
        self.count(fault);
        self.trace(|| format!("FAULT {fault}: {party:?}, {span}"));
    }

    /// The tasks that it has outlast the time after which it is given up.
    fn begin_long_outage(&mut self) {
        let (one, other) = (self.pick_agent(), self.pick_agent());
        let at = if self.machines[one].node.running.is_empty() { other } else { one };
        self.referee.on_outage(self.now, &self.machines[at].name);
        self.block(Some(Party::Agent(at)), None, LONG_OUTAGE);
        if self.rng.bool() {
            self.crash_agent(at, LONG_OUTAGE);
        }
        self.prolong_tasks(at, self.now + LONG_OUTAGE);
        // Whoever waits for those tasks may be replaced, and its successor must wait too.
        self.late_crash = Some(self.now + millis(self.rng.u64(..LONG_OUTAGE.as_millis())));
        self.count("long outages");
        self.trace(|| format!("FAULT long outage: Agent({at})"));
    }

    /// `None` while the shard's allocator cannot be asked.
    pub(super) fn ask(&mut self, shard: ShardId, query: ShardQuery) -> Option<ShardAnswer> {
        let at = self.holder(Duty::Shard(shard));
        let Actor::Allocator(core, _) = &mut self.servers[at].actor else { return None };
        let answer = (!self.paused.contains_key(&Party::Server(at))).then(|| core.answer(query))?;
        self.step_allocator(at, Happening::Tick);
        Some(answer)
    }

    /// The allocator refuses for an agent that it hears.
    fn forget_unreachable(&mut self) {
        for name in self.machines.iter().map(|host| host.name.clone()).collect::<Vec<AgentName>>() {
            let query = ShardQuery::Maintain(name.clone(), Maintenance::Forget);
            if let Some(ShardAnswer::Maintained(Ok(_))) =
                self.ask(ShardId::of(&name, self.shards), query)
            {
                self.trace(|| format!("FAULT forgot {name}"));
                self.referee.on_forget(self.now, name);
                self.count("agents forgotten");
            }
        }
    }
}
