//! What each message, change of settings and tick does, and a framework's removal.

use bus_schema::internal::timing::{AGENT_LOST_AFTER, FRAMEWORK_HEARTBEAT};
use bus_schema::internal::{CountPart, ShardNews, ShardRun, Status, Time, ToProxy};
use bus_schema::v1::{Empty, Event};
use bus_schema::{AgentName, Seconds};

use super::{Effect, HOUSEKEEPING, Input, Proxy};

impl Proxy {
    /// Time in which the proxy was paused or cut off counts against nobody.
    pub(super) fn advance_clock(&mut self, now: Time, connected: bool) {
        let elapsed = now.since(self.ctx.now);
        self.ctx.now = self.ctx.now.max(now);
        if !connected || elapsed.as_millis() > 4 * HOUSEKEEPING.as_millis() {
            self.excuse(elapsed);
            self.suspect_successor();
        }
    }

    pub(super) fn excuse(&mut self, span: Seconds) {
        self.session.excuse(span);
        self.tasks.excuse_agents(self.ctx.now, span);
    }

    /// A successor may have spent offers and launched tasks, and then no shard will answer us again.
    fn suspect_successor(&mut self) {
        self.offers.doubt_unknown();
        self.recovery.count_again(self.ctx.now, false);
    }

    pub(super) fn take_in(&mut self, input: Input) {
        match input {
            Input::Tick { .. } => self.on_tick(),
            Input::Roles(roles) => {
                self.ctx.roles = roles;
                self.apply_declared_wants();
            }
            Input::Users(users) => {
                self.ctx.users = users;
                self.on_users_changed();
            }
            Input::Go => self.recovery.go(&self.ctx, &mut self.demand.links, &mut self.out),
            Input::RunTimes(times) => self.demand.run_times = times,
            Input::Message(_) if self.is_vacant() => {}
            Input::Message(message) => self.on_message(message),
        }
    }

    fn on_users_changed(&mut self) {
        if self.ctx.users.removed.contains(&self.ctx.id.user) && !self.session.is_being_removed() {
            return self.remove("its user was removed");
        }
        self.offer_handler().give_back_forbidden();
        self.demand.reconsider_all();
    }

    fn on_message(&mut self, message: ToProxy) {
        match message {
            ToProxy::Shard { from, term, news } => self.on_shard_news(from, term, news),
            ToProxy::Resync(shard) => self.demand.links.resync(shard),
            ToProxy::Outranked(epoch) if epoch > self.ctx.epoch => {
                self.out.effects.push(Effect::StepDown(epoch));
            }
            ToProxy::Outranked(_) => {}
            ToProxy::Census { shard, all_heard, page } => {
                if let Some(page) = page {
                    let knew_another = self.tasks.had_offers_of_another_run(shard, page.started);
                    let Self { ctx, recovery, demand, out, .. } = self;
                    if recovery.on_page(ctx, shard, page, knew_another, &mut demand.links, out) {
                        self.on_all_counted();
                    }
                }
                let fates = self.recovery.on_census(self.ctx.now, shard, all_heard);
                self.tasks.tell_of_unknown(fates);
            }
            ToProxy::Statuses { agent, statuses, part } => self.on_statuses(&agent, statuses, part),
            ToProxy::NeverStarted { agent, mut launches, message } => {
                launches.retain(|&launch| self.tasks.may_report(&agent, launch));
                self.task_follower().on_never_started(launches, &message);
            }
            ToProxy::Preempting(launch, order) => self.task_follower().on_preempting(launch, order),
            ToProxy::AgentSilent { agent, silence, forgotten } => {
                self.task_follower().on_agent_silent(&agent, silence, forgotten);
                let Self { ctx, recovery, demand, out, .. } = self;
                if silence >= AGENT_LOST_AFTER
                    && recovery.on_agent_given_up(ctx, &agent, forgotten, &mut demand.links, out)
                {
                    self.on_all_counted();
                }
            }
        }
    }

    fn on_shard_news(&mut self, from: ShardRun, term: u64, news: ShardNews) {
        if term > self.session.term() {
            self.suspect_successor();
        }
        if term != self.session.term() || !self.offer_handler().hear_from(from) {
            return;
        }
        let mut ready = Vec::new();
        for grant in news.grants {
            if !self.demand.links.note_grant(self.ctx.now, &grant) {
                continue;
            }
            self.tasks.note_own_offer(grant.id);
            let is_classic = self.session.record().is_some_and(|record| record.wants.is_none());
            let room = match &grant.offer.want {
                _ if !self.seeks_offers(&grant.offer.role) => 0,
                Some(want) => self.demand.room_for(&grant, self.tasks.count_for(want)),
                None => u32::from(is_classic),
            };
            ready.extend(self.offer_handler().take(grant, room));
        }
        self.offer_handler().show(ready);
        self.offer_handler().on_recalls(news.recalls);
        self.demand.on_availabilities(from.shard, news.availabilities);
    }

    fn on_statuses(&mut self, agent: &AgentName, mut all: Vec<Status>, part: Option<CountPart>) {
        all.retain(|status| self.tasks.may_report(agent, status.allocation.launch));
        let found = !all.is_empty();
        for status in all {
            self.task_follower().on_status(agent, status);
        }
        let Self { ctx, recovery, demand, out, .. } = self;
        if let Some(part) = part
            && recovery.on_count_part(ctx, agent, part, found, &mut demand.links, out)
        {
            self.on_all_counted();
        }
    }

    /// Every agent that may have the framework's launches has told of them, or was given up.
    fn on_all_counted(&mut self) {
        self.resume_offers();
        self.recovery.ask_about_unknown(self.ctx.now, &mut self.demand.links);
        self.forget_if_removed();
    }

    fn resume_offers(&mut self) {
        let Some(withheld) = self.recovery.resume_offers() else { return };
        for (agent, status) in withheld {
            self.task_follower().on_status(&agent, status);
        }
        self.demand.reconsider_all();
    }

    fn on_tick(&mut self) {
        let now = self.ctx.now;
        self.offer_handler().expire();
        if !self.is_vacant() {
            self.recovery.go_on(&self.ctx, &mut self.demand.links, &mut self.out);
        }
        self.demand.on_tick(now);
        if now >= self.next_housekeeping {
            self.next_housekeeping = now + HOUSEKEEPING;
            self.keep_session();
            self.demand.review(now);
            self.task_follower().query_due_tasks();
            self.task_follower().prune_kills();
            let fates = self.recovery.review_unknown(now, &mut self.demand.links);
            self.tasks.tell_of_unknown(fates);
        }
    }

    fn keep_session(&mut self) {
        let now = self.ctx.now;
        if self.recovery.offers_resume_at().is_some_and(|at| now >= at) {
            self.resume_offers();
        }
        self.forget_if_removed();
        if self.is_vacant() || self.session.is_being_removed() {
            return;
        }
        if let Some(failover) = self.session.has_outlasted_failover(&self.ctx) {
            return self.remove(&format!(
                "its framework was silent for longer than its failover_secs, {failover}"
            ));
        }
        if self.session.falls_silent(now) {
            self.demand.reconsider_all();
        }
        if now >= self.out.last_event() + FRAMEWORK_HEARTBEAT {
            self.out.emit(now, Event::Heartbeat(Empty::new()));
        }
    }

    /// Kills all the framework's tasks, and forgets it once they have ended.
    pub(super) fn remove(&mut self, cause: &str) {
        if self.is_vacant() {
            return;
        }
        self.session.begin_removal(cause);
        self.begin_term();
        for task in self.tasks.ids() {
            self.task_follower().end_if_removed(&task);
        }
        self.forget_if_removed();
    }

    fn forget_if_removed(&mut self) {
        if !self.session.is_being_removed() || !self.tasks.is_empty() {
            return;
        }
        // A framework's first proxy knows all its tasks, so no absent agent runs one.
        let skips_absent = !self.session.is_restored();
        if !self.recovery.is_complete() {
            if skips_absent && !self.recovery.skips_absent() {
                self.recovery.count_again(self.ctx.now, true);
            }
            return;
        }
        // An agent that missed the last acks would keep those statuses for ever.
        if self.tasks.take_closed_lately() || self.recovery.found_any() {
            return self.recovery.count_again(self.ctx.now, skips_absent);
        }
        self.send_notes();
        self.session.forget();
        self.out.close_stream();
    }
}
