//! Finding the agent's shard, and keeping its allocator informed.

use std::collections::BTreeMap;

use bus_schema::Seconds;
use bus_schema::internal::timing::{
    AGENT_HEARTBEAT, LARGE_SHARD_ANSWER_TIME, LONGEST_WAIT_FOR_WELCOME, SLOWEST_HEARTBEAT,
};
use bus_schema::internal::{
    AgentNews, AgentReport, Allocation, Epoch, Gpu, LaunchId, Machine, Post, ShardId, ShardRun,
    Time, ToShard,
};

use super::{Agent, Effect, Stage, batches};

/// After so many unanswered reports our shard may be gone, and the first one knows where we belong.
const UNANSWERED_BEFORE_ASKING_FIRST: u32 = 3;
/// Beyond so many, a release that was lost takes effect only when its permit ends.
const MAX_RELEASES_KEPT: usize = 64 * 1024;

#[derive(Debug, Default)]
pub(super) struct Registration {
    pub(super) welcomed_by: Option<ShardRun>,
    home: ShardId,
    /// The last registration has had no welcome yet.
    open: bool,
    unanswered: u32,
    /// Between heartbeats, as its allocator last said.
    pause: Seconds,
    last_beat: Time,
    next_beat: Time,
    seq: u64,
    epochs: BTreeMap<ShardId, Epoch>,
    /// Releases of unconfirmed launches, repeated until a heartbeat that followed them is welcomed.
    /// The heartbeat alone cannot tell a launch that came and went from one that is still on its way.
    releases: Vec<LaunchId>,
    /// How many of them went before the last heartbeat.
    releases_repeated: usize,
    /// Launches that began before this were in a heartbeat that was welcomed, so the next one without
    /// them releases them. If a late welcome has misled us, the end of their permits does.
    confirmed_until: Time,
}

impl Registration {
    /// Notes the sender's epoch, and tells whether it is the highest of its shard.
    pub(super) fn is_current(&mut self, from: ShardRun) -> bool {
        let highest = self.epochs.entry(from.shard).or_default();
        *highest = from.epoch.max(*highest);
        from.epoch == *highest
    }

    /// How long an answer is waited for. A large shard that is slow to answer would never catch up
    /// if all its agents pressed it, so they ask twice more before they are called unreachable, and
    /// then seldom.
    fn patience(&self) -> Seconds {
        match self.unanswered {
            _ if self.pause <= AGENT_HEARTBEAT => AGENT_HEARTBEAT,
            ..UNANSWERED_BEFORE_ASKING_FIRST => self.pause.min(LARGE_SHARD_ANSWER_TIME),
            tries => Seconds::new(u64::from(tries) * self.pause.as_millis() / 1000)
                .min(LONGEST_WAIT_FOR_WELCOME),
        }
    }
}

impl Agent {
    /// Whether it is welcome, and an allocator still answers its heartbeats.
    pub fn is_answered(&self) -> bool {
        self.is_welcome() && self.registration.unanswered <= UNANSWERED_BEFORE_ASKING_FIRST
    }

    /// When a tick will next send a heartbeat or a registration.
    pub fn next_report(&self) -> Time {
        self.registration.next_beat
    }

    pub(super) fn on_roll_call(&mut self, from: ShardRun, shards: u16) {
        // One with a low epoch is answered too: that is how it learns of the higher.
        let is_new = self.registration.epochs.get(&from.shard) < Some(&from.epoch);
        self.registration.is_current(from);
        if is_new && self.registration.pause > AGENT_HEARTBEAT {
            // It waits for us only so long, so the backoff from its predecessor's silence must end.
            self.registration.unanswered = 0;
        }
        let home = ShardId::of(&self.settings.name, shards);
        if home != self.registration.home || home == from.shard {
            self.registration.home = home;
            self.register();
        }
    }

    pub(super) fn on_welcome(&mut self, from: ShardRun, incarnation: Time, pause: Seconds) {
        if incarnation != self.incarnation || !self.registration.is_current(from) {
            return;
        }
        // A new allocator's first welcomes do not yet show how large its shard is.
        let is_large = pause.max(self.registration.pause) > AGENT_HEARTBEAT;
        self.registration.pause = pause.clamp(AGENT_HEARTBEAT, SLOWEST_HEARTBEAT);
        self.registration.next_beat = self.next_turn();
        let registration = &mut self.registration;
        // With several reports open, it is likely to answer an earlier one.
        if registration.unanswered == 1 && !registration.open {
            registration.confirmed_until = registration.last_beat;
        }
        registration.home = from.shard;
        registration.unanswered = 0;
        let is_failover = registration.welcomed_by.replace(from).is_some_and(|last| last != from);
        let repeated = std::mem::take(&mut registration.releases_repeated);
        if std::mem::take(&mut registration.open) {
            self.send_releases(self.registration.releases.clone());
            match is_failover && is_large {
                true => self.report_unless_counted(),
                false => self.report_all(None),
            }
        } else {
            registration.releases.drain(..repeated);
        }
    }

    pub(super) fn on_health(&mut self, reason: Option<String>) {
        let is_too_late = self.closing && reason.is_none();
        if self.settings.machine.draining != reason && !is_too_late {
            self.settings.machine.draining = reason;
            self.register();
        }
    }

    /// Frees a slot, unless it has an heir. `began` is when its last launch came, if any was live.
    pub(super) fn release(&mut self, launch: LaunchId, began: Option<Time>) {
        if self.ahead.heirs.contains_key(&launch) {
            return;
        }
        let registration = &mut self.registration;
        let is_confirmed = began.is_some_and(|at| at < registration.confirmed_until);
        if !is_confirmed && registration.releases.len() < MAX_RELEASES_KEPT {
            registration.releases.push(launch);
        }
        self.pending.released.push(launch);
    }

    pub(super) fn send_releases(&mut self, launches: Vec<LaunchId>) {
        for launches in batches::of_ids(launches) {
            self.report_to(self.registration.home, AgentNews::Released(launches));
        }
    }

    pub(super) fn beat(&mut self) {
        if self.now < self.registration.next_beat {
            return;
        }
        self.registration.unanswered = self.registration.unanswered.saturating_add(1);
        if self.registration.unanswered > UNANSWERED_BEFORE_ASKING_FIRST {
            self.registration.open = true;
            if self.registration.home != ShardId::FIRST {
                self.register_with(ShardId::FIRST);
            }
        }
        if self.registration.open {
            return self.register();
        }
        self.await_answer();
        self.registration.releases_repeated = self.registration.releases.len();
        self.send_releases(self.registration.releases.clone());
        let live = self.allocations().map(Allocation::slot).collect();
        self.report_to(self.registration.home, AgentNews::Heartbeat(live));
    }

    /// Each agent beats at its own point of the period, or all that answered one roll call would
    /// beat together ever after.
    fn next_turn(&self) -> Time {
        let period = self.registration.pause.as_millis();
        let last = self.registration.last_beat;
        let into_period = (last.0 % period + self.settings.identity % period) % period;
        last + Seconds::from_millis(period - into_period)
    }

    fn await_answer(&mut self) {
        self.registration.last_beat = self.now;
        self.registration.next_beat = self.now + self.registration.patience();
    }

    pub(super) fn register(&mut self) {
        self.registration.open = true;
        self.await_answer();
        self.register_with(self.registration.home);
    }

    fn register_with(&mut self, shard: ShardId) {
        let allocations = self.live.values().map(|live| {
            let (launch, labels) = (live.allocation.slot(), BTreeMap::new());
            let allocation = Allocation { launch, labels, ..live.allocation.clone() };
            (allocation, self.now.since(live.since))
        });
        let mut parts = batches::of_allocations(allocations.collect()).into_iter();
        let register = AgentNews::Register {
            machine: Box::new(self.machine()),
            launches: parts.next().unwrap_or_default(),
            count: self.live.len() as u32,
            highest_epoch: self.registration.epochs.get(&shard).copied().unwrap_or_default(),
        };
        self.report_to(shard, register);
        parts.for_each(|part| self.report_to(shard, AgentNews::MoreLaunches(part)));
    }

    /// The machine as it is now.
    fn machine(&self) -> Machine {
        let mut machine = self.settings.machine.clone();
        for gpu in &mut machine.gpus {
            gpu.fault = self.fault_of(gpu).or_else(|| self.exposure_of(gpu));
        }
        self.leave_out_busy_ports(&mut machine);
        let stuck = self.live.values().filter(|live| live.stage == Stage::Stuck).count();
        if stuck > 0 {
            machine.notices.push(format!(
                "{stuck} task(s) cannot be killed and keep their resources: look for a hung \
                 device or filesystem, or restart the machine"
            ));
        }
        machine
    }

    pub(super) fn fault_of(&self, gpu: &Gpu) -> Option<String> {
        let mut stuck = self.live.values().filter(|live| live.stage == Stage::Stuck);
        let holder = stuck.find(|live| live.allocation.gpus.contains(&gpu.uuid));
        let fault =
            holder.map(|live| format!("launch {} cannot be killed", live.allocation.launch));
        gpu.fault.clone().or(fault)
    }

    fn report_to(&mut self, shard: ShardId, news: AgentNews) {
        // Once it is draining nothing can be offered, and the news takes it off the roster.
        if self.closing && self.settings.machine.draining.is_none() {
            return;
        }
        let lists_launches = matches!(news, AgentNews::Register { .. } | AgentNews::Heartbeat(_));
        self.registration.seq += 1;
        let is_heartbeat = matches!(news, AgentNews::Heartbeat(_));
        let report = AgentReport {
            agent: self.settings.name.clone(),
            identity: self.settings.identity,
            incarnation: self.incarnation,
            seq: self.registration.seq,
            clock: self.now,
            frameworks: lists_launches.then(|| self.frameworks()).flatten(),
            proxies: self.proxies,
            news,
            gpu_use: if is_heartbeat { self.gpu_use_with_idleness() } else { Vec::new() },
        };
        self.emit(Effect::Post(Post::Shard(shard, ToShard::Agent(report))));
    }
}
