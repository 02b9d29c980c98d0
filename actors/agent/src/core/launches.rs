//! A launch's life: its admission, its kill, its end, and the statuses that tell of them.

use bus_schema::internal::timing::STATUS_RESEND;
use bus_schema::internal::{
    Allocation, KillOrder, Launch, LaunchId, LaunchRef, ShardRun, Status, Time, ToProxy,
};
use bus_schema::v1::Reason;
use bus_schema::v1::TaskState;
use bus_schema::{FrameworkId, Seconds};

use super::gpu_memory::Excess;
use super::{
    Agent, Effect, Ending, Live, Outcome, Progress, Record, Saved, Stage, batches, ending,
};

/// A heartbeat lists them all in one message.
const MAX_LIVE: usize = 8192;
/// Of one user's tasks.
const MAX_UNACKNOWLEDGED: usize = 200_000;
/// Spreads a large backlog over several ticks.
const RESENDS_PER_TICK: usize = 4096;

impl Agent {
    pub(super) fn recover(&mut self, saved: Saved) {
        for record in saved.records().cloned() {
            match record {
                Record::Intent { allocation, at, neighbours, knows_its_part, .. } => {
                    self.emit(Effect::Inquire(allocation.launch));
                    let live = Live::new(*allocation, neighbours, at, Stage::Recovering);
                    self.hold(Live { knows_its_part, ..live });
                }
                Record::Kill { launch, order } => {
                    self.live.entry(launch).and_modify(|live| live.kill = Some(order));
                }
                Record::Extended { .. } => {}
                Record::Ended { status } => self.keep_final(*status),
                Record::Acknowledged { launch, owner, owner_since, at } => {
                    self.keep_sandbox(launch, (owner, owner_since), at)
                }
                Record::Collected { launch, at } => self.sandboxes.on_removed(launch, at),
            }
        }
    }

    pub(super) fn on_launches(&mut self, from: ShardRun, launches: Vec<Launch>) {
        let may_start = self.registration.is_current(from) && self.is_welcome() && !self.closing;
        for launch in launches {
            let (id, permit) = (launch.allocation.launch, launch.permit);
            let for_us = permit.incarnation == self.incarnation;
            // Before the welcome, another incarnation may be a live agent of our name.
            if self.allocation(id).is_some() || !(for_us || self.is_welcome()) {
                continue;
            }
            let holds = for_us && self.now <= permit.until;
            let fresh = holds
                && !self.tombstones.forbids(id, permit.until)
                && self.admits_proxies(launch.allocation.origin.epoch);
            if holds {
                self.tombstones.add(id, permit.until);
            }
            let unacknowledged = self.finals_by_owner.get(&launch.allocation.owner);
            match may_start && fresh && unacknowledged < Some(&MAX_UNACKNOWLEDGED) {
                true if launch.is_ahead => self.line_up(launch),
                true => self.admit(launch),
                false => self.release(id, None),
            }
        }
    }

    pub(super) fn admit(&mut self, launch: Launch) {
        let (allocation, neighbours) = (launch.allocation.clone(), launch.neighbours.clone());
        if let Some(obstacle) = self.obstacle(&launch) {
            self.conclude(ending::refused(allocation, &self.settings.name, &obstacle));
            self.release(launch.allocation.launch, None);
            return self.report(launch.allocation.launch);
        }
        let traceparent = launch.traceparent.clone();
        let intent = Record::Intent {
            allocation: Box::new(allocation.clone()),
            at: self.now,
            neighbours: neighbours.clone(),
            traceparent,
            knows_its_part: !allocation.resources.gpus.is_whole(),
        };
        self.emit(Effect::Record(intent));
        self.emit(Effect::Start(Box::new(launch)));
        self.hold(Live::new(allocation, neighbours, self.now, Stage::Staging));
    }

    fn hold(&mut self, live: Live) {
        self.held.take(&self.settings.machine, &live.allocation);
        self.ahead.heirs.extend(live.allocation.heir_of.zip(Some(live.allocation.launch)));
        self.live.insert(live.allocation.launch, live);
    }

    fn obstacle(&self, launch: &Launch) -> Option<String> {
        if self.live.len() >= MAX_LIVE {
            return Some(format!("an agent runs at most {MAX_LIVE} tasks at once"));
        }
        let allocation = &launch.allocation;
        if let Some(port) = allocation.ports.iter().find(|port| self.busy_ports.contains(port)) {
            return Some(format!("another program has port {port}"));
        }
        let misfit =
            self.held.obstacle(&self.settings.machine, allocation, |gpu| self.fault_of(gpu));
        misfit.or_else(|| self.obstacle_among_neighbours(launch))
    }

    pub(super) fn on_progress(&mut self, launch: LaunchId, progress: Progress) {
        let Some(live) = self.live.get_mut(&launch) else { return };
        let was = live.stage;
        match progress {
            Progress::Pulling(message) => {
                if let Some(mut status) = live.status(self.now).filter(|_| was == Stage::Staging) {
                    status.result.message = message;
                    let framework = live.allocation.framework.clone();
                    self.pending.statuses.entry(framework).or_default().push(status);
                }
                return;
            }
            Progress::Started => {
                live.stage = Stage::Running;
                if was == Stage::Staging {
                    live.activity.began = self.now;
                }
                // A launcher that was out of reach has missed earlier kills and extensions.
                let may_be_extended = was != Stage::Staging && live.allocation.time_limit.is_some();
                let extend = may_be_extended.then_some(Effect::Extend(launch));
                if let Some(effect) = live.kill_effect().or(extend) {
                    self.emit(effect);
                }
            }
            Progress::Stuck => live.stage = Stage::Stuck,
            Progress::Over => {
                live.is_over = true;
                // Counts wait for every launch to have a status.
                if was == Stage::Recovering {
                    live.stage = Stage::Running;
                }
            }
            Progress::Ended(ending) => self.on_end(launch, ending),
        }
        let stage = self.live.get(&launch).map(|live| live.stage);
        if stage.is_none() || matches!(was, Stage::Recovering | Stage::Staging) {
            match self.ahead.waits_behind(launch) {
                true => drop(self.ahead.unreported.insert(launch)),
                false => self.report(launch),
            }
        }
        if (was == Stage::Stuck) != (stage == Some(Stage::Stuck)) {
            self.register();
        }
    }

    fn on_end(&mut self, launch: LaunchId, mut ending: Ending) {
        let Some(live) = self.live.remove(&launch) else { return };
        ending.measured.gpu_idle_secs = self.gpu_idle_time(&live);
        let Live { allocation, kill, since, .. } = live;
        if !matches!(ending.outcome, Outcome::NotRun { .. } | Outcome::NeverStarted) {
            // The launcher's figure is better, since the agent may have been away at the end.
            ending.measured.run_secs.get_or_insert(self.now.since(since));
        }
        self.held.give_back(&self.settings.machine, &allocation);
        self.ahead.heirs.remove(&allocation.slot());
        // A kill may be to make room, and what fails to start here should be tried elsewhere.
        let has_run = matches!(ending.outcome, Outcome::Exited(_) | Outcome::Signaled(_));
        let bequeaths = has_run && kill.is_none() && self.ahead.waits_behind(launch);
        let (slot, bequest) = (allocation.slot(), bequeaths.then(|| allocation.clone()));
        let status = ending::status(allocation, kill, ending, &self.settings.name);
        self.conclude(self.with_gpu_faults(status));
        self.emit(Effect::Forget(launch));
        bequest.iter().for_each(|ended| self.pass_on_slot(ended));
        self.hand_back_if_stranded(launch.offer);
        self.release(slot, Some(since));
    }

    pub(super) fn conclude(&mut self, status: Status) {
        self.emit(Effect::Record(Record::Ended { status: Box::new(status.clone()) }));
        self.keep_final(status);
    }

    fn keep_final(&mut self, status: Status) {
        self.resends.push_back((self.now + STATUS_RESEND, status.allocation.launch));
        let owner = status.allocation.owner.clone();
        if self.finals.insert(status.allocation.launch, status).is_none() {
            *self.finals_by_owner.entry(owner).or_default() += 1;
        }
    }

    pub(super) fn on_kill(
        &mut self,
        framework: &FrameworkId,
        launches: &[LaunchRef],
        order: &KillOrder,
    ) {
        self.hand_back_named(framework, launches, &TaskState::Killed);
        for launch in self.sift(framework, launches) {
            if self.is_live(launch) {
                self.kill(launch, order);
            } else {
                self.report(launch);
            }
        }
    }

    /// The first order gives the reason. A later one can only shorten the grace.
    pub(super) fn kill(&mut self, launch: LaunchId, order: &KillOrder) {
        let Some(live) = self.live.get_mut(&launch).filter(|live| !live.is_over) else { return };
        let grace = order.grace.unwrap_or(live.allocation.grace);
        if live.grace_of_kill().is_some_and(|earlier| earlier <= grace) {
            return;
        }
        let kept = live.kill.get_or_insert_with(|| order.clone());
        kept.grace = Some(grace);
        let (order, kill) = (kept.clone(), live.kill_effect());
        self.emit(Effect::Record(Record::Kill { launch, order }));
        kill.into_iter().for_each(|kill| self.emit(kill));
    }

    /// A limit only ever rises, so the order in which these come does not matter.
    pub(super) fn on_extend(
        &mut self,
        framework: &FrameworkId,
        launches: &[LaunchId],
        limit: Seconds,
    ) {
        let mut has_changed = false;
        for &launch in launches {
            let live =
                self.live.get_mut(&launch).filter(|it| it.allocation.framework == *framework);
            let Some(live) = live else { continue };
            if live.kill.is_none() && live.allocation.time_limit.is_some_and(|old| old < limit) {
                live.allocation.time_limit = Some(limit);
                self.emit(Effect::Record(Record::Extended { launch, limit }));
                self.emit(Effect::Extend(launch));
                has_changed = true;
            }
            self.report(launch);
        }
        if has_changed {
            // Its allocator plans by when tasks end.
            self.register();
        }
    }

    pub(super) fn enforce_time_limits(&mut self) {
        // After a pause, the news that a task ended in time may be just behind the first tick.
        let as_of = std::mem::replace(&mut self.last_tick, self.now);
        // One from an earlier life may have ended in time, which the launcher is about to say.
        let overdue = self.live.iter().filter(|(_, live)| live.stage != Stage::Recovering);
        let overdue = overdue.filter(|(_, live)| live.kill.is_none());
        let overdue = overdue.filter_map(|(&launch, live)| {
            let limit = live.allocation.time_limit?;
            (as_of.since(live.since) >= limit).then_some((launch, limit))
        });
        for (launch, limit) in overdue.collect::<Vec<_>>() {
            self.kill(launch, &ending::at_time_limit(limit));
        }
    }

    pub(super) fn on_close(&mut self, order: &KillOrder) {
        self.closing = true;
        self.hand_back_all(|_, _| true);
        for launch in self.live.keys().copied().collect::<Vec<_>>() {
            self.kill(launch, order);
        }
    }

    pub(super) fn on_query(&mut self, framework: &FrameworkId, launches: &[LaunchRef]) {
        self.hand_back_named(framework, launches, &TaskState::Lost);
        self.sift(framework, launches).into_iter().for_each(|launch| self.report(launch));
    }

    /// Returns those of these launches that we have and are the framework's, and disowns the unknown.
    fn sift(&mut self, framework: &FrameworkId, launches: &[LaunchRef]) -> Vec<LaunchId> {
        let (mut known, mut unknown) = (Vec::new(), Vec::new());
        for &LaunchRef { launch, until } in launches {
            match self.allocation(launch) {
                Some(allocation) if allocation.framework == *framework => known.push(launch),
                Some(_) => {}
                None if self.is_welcome() => {
                    self.tombstones.add(launch, until);
                    self.release(launch, None);
                    unknown.push(launch);
                }
                None => {}
            }
        }
        for launches in batches::of_ids(unknown) {
            let message = format!(
                "the launch did not reach agent {} in time, so nothing ran; launch it again",
                self.settings.name
            );
            let agent = self.settings.name.clone();
            self.tell_proxy(framework, ToProxy::NeverStarted { agent, launches, message });
        }
        known
    }

    pub(super) fn on_ack(&mut self, launch: LaunchId) {
        if let Some(status) = self.finals.remove(&launch) {
            let (Allocation { owner, owner_since, .. }, at) = (status.allocation, self.now);
            self.finals_by_owner.entry(owner.clone()).and_modify(|count| *count -= 1);
            self.finals_by_owner.retain(|_, count| *count > 0);
            self.keep_sandbox(launch, (owner.clone(), owner_since), at);
            self.emit(Effect::Record(Record::Acknowledged { launch, owner, owner_since, at }));
        }
    }

    pub(super) fn resend_finals(&mut self) {
        let mut sent = 0;
        while sent < RESENDS_PER_TICK
            && let Some((_, launch)) = self.resends.pop_front_if(|(due, _)| *due <= self.now)
        {
            if self.finals.contains_key(&launch) {
                self.resends.push_back((self.now + STATUS_RESEND, launch));
                self.report(launch);
                sent += 1;
            }
        }
    }

    /// Sends the status of every launch, or of one framework's.
    pub(super) fn report_all(&mut self, framework: Option<&FrameworkId>) {
        let wanted = self
            .all_allocations()
            .filter(|it| framework.is_none_or(|wanted| *wanted == it.framework));
        for launch in wanted.map(|allocation| allocation.launch).collect::<Vec<_>>() {
            self.report(launch);
        }
    }

    /// Of the live launches, and of those whose final statuses are kept.
    pub(super) fn all_allocations(&self) -> impl Iterator<Item = &Allocation> {
        self.allocations().chain(self.final_allocations())
    }

    /// Of the launches whose final statuses wait for their acknowledgement.
    pub fn final_allocations(&self) -> impl Iterator<Item = &Allocation> {
        self.finals.values().map(|status| &status.allocation)
    }

    pub(super) fn status_of(&self, launch: LaunchId) -> Option<Status> {
        let live = self.live.get(&launch).and_then(|live| live.status(self.now));
        live.or_else(|| self.finals.get(&launch).cloned())
    }

    pub(super) fn report(&mut self, launch: LaunchId) {
        if let Some(status) = self.status_of(launch) {
            self.pending
                .statuses
                .entry(status.allocation.framework.clone())
                .or_default()
                .push(status);
        }
    }
}

impl Live {
    fn status(&self, now: Time) -> Option<Status> {
        let state = match self.stage {
            Stage::Recovering => return None,
            Stage::Staging => TaskState::Staging,
            Stage::Running | Stage::Stuck => TaskState::Running,
        };
        let mut status = Status::new(self.allocation.clone(), state);
        status.age = now.since(self.since);
        self.activity.tell(&mut status.result);
        status.result.message = self.excess.as_ref().map(Excess::warning).unwrap_or_default();
        Some(status)
    }

    fn kill_effect(&self) -> Option<Effect> {
        let (launch, grace) = (self.allocation.launch, self.grace_of_kill()?);
        let is_preempted = matches!(
            self.kill.as_ref()?.reason,
            Reason::Reclaimed | Reason::Requeued | Reason::GpuIdle
        );
        Some(Effect::Kill { launch, grace, is_preempted })
    }

    fn grace_of_kill(&self) -> Option<Seconds> {
        self.kill.as_ref().map(|order| order.grace.unwrap_or(self.allocation.grace))
    }
}
