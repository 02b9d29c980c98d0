//! Follows tasks: turns what agents say, or fail to say, into updates.

use bus_schema::internal::timing::{
    AGENT_LOST_AFTER, AGENT_UNREACHABLE_AFTER, FIRST_QUERY_AFTER, FIRST_QUERY_PER_MEMBER,
    GANG_START, QUERY_EVERY, QUERY_RUNNING_EVERY, UPDATE_RESEND,
};
use bus_schema::internal::{Allocation, KillOrder, LaunchId, LaunchRef, Status, Time};
use bus_schema::task::TaskResult;
use bus_schema::v1::{Ack, AwaitedTask, Reason, Reconcile, TaskState};
use bus_schema::{AgentName, Seconds, TaskId, WantId, quote};

use super::{Entry, Tasks};
use crate::core::context::{Context, Outbox};
use crate::core::demand::Demand;
use crate::core::recovery::TaskRecovery;
use crate::core::session::Session;

/// The tasks, with the parts of the proxy that a change to one bears on.
pub struct TaskFollower<'a> {
    pub ctx: &'a Context,
    pub session: &'a mut Session,
    pub demand: &'a mut Demand,
    pub recovery: &'a mut TaskRecovery,
    pub tasks: &'a mut Tasks,
    pub out: &'a mut Outbox,
}

/// A launch that has just been accepted.
pub struct NewTask {
    pub agent: AgentName,
    pub allocation: Allocation,
    pub permit_ends: Time,
    pub in_gang: bool,
    pub is_ahead: bool,
}

impl TaskFollower<'_> {
    /// They are all that one accept launches.
    pub fn add_all(&mut self, launched: Vec<NewTask>) {
        let now = self.ctx.now;
        let others = launched.len().saturating_sub(1) as u64;
        let for_a_gang = Seconds::from_millis(FIRST_QUERY_PER_MEMBER.as_millis() * others);
        for NewTask { agent, allocation, permit_ends, in_gang, is_ahead } in launched {
            let task = allocation.task.clone();
            let status = Status::new(allocation, TaskState::Staging);
            let mut entry = Entry::new(agent, status, permit_ends, now, in_gang);
            entry.is_ahead = is_ahead;
            entry.version = self.tasks.next_version();
            self.tasks.insert(entry);
            let longer = if in_gang { for_a_gang } else { Seconds::new(0) };
            self.tasks.set_due(&task, now + FIRST_QUERY_AFTER + longer);
            self.recovery.on_found(&task);
        }
    }

    pub fn on_status(&mut self, agent: &AgentName, status: Status) {
        let (launch, task) = (status.allocation.launch, status.allocation.task.clone());
        if status.allocation.framework != self.ctx.id {
            return;
        }
        let Some(entry) =
            self.tasks.get_mut(&task).filter(|entry| entry.status.allocation.launch == launch)
        else {
            return self.on_unlisted(agent, status);
        };
        entry.unanswered_since = None;
        let is_extended = status.allocation.time_limit > entry.status.allocation.time_limit;
        let has_news = status.allocation.heir_of > entry.status.allocation.heir_of
            || (status.result.state == TaskState::Running && status.result != entry.status.result);
        if entry.is_final() {
            // It was given up for lost, and must not run beside whatever replaced it.
            if entry.status.result.state == TaskState::Lost && !status.result.state.is_final() {
                self.disown(agent, launch);
            }
        } else if (status.result.state != entry.status.result.state || is_extended || has_news)
            && !(status.result.state == TaskState::Staging && entry.has_run)
        {
            self.change(&task, status);
        } else if status.result.state == TaskState::Staging
            && !entry.has_run
            && !status.result.message.is_empty()
        {
            // Its agent is fetching its image, and a gang's time to start counts from the end of that.
            entry.accepted = self.ctx.now;
            if status.result.message != entry.status.result.message {
                self.change(&task, status);
            }
        }
    }

    /// A status for a launch that is not in the table.
    fn on_unlisted(&mut self, agent: &AgentName, status: Status) {
        let Allocation { launch, origin, .. } = status.allocation;
        let task = status.allocation.task.clone();
        let namesake = self.tasks.get(&task).map(|entry| entry.status.allocation.origin);
        // A namesake that is no older keeps the id.
        if self.tasks.is_closed(&status.allocation, self.session.first_term())
            || namesake >= Some(origin)
        {
            if status.result.state.is_final() {
                self.tasks.acks.entry(agent.clone()).or_default().push(launch);
            } else if namesake != Some(origin) {
                self.disown(agent, launch);
            }
            return;
        }
        // Its id may be in use again by a launch that is yet to be reported.
        if status.result.state.is_final() && self.recovery.offers_resume_at().is_some() {
            return self.recovery.withhold(agent, status);
        }
        if let Some(older) = self.tasks.get(&task) {
            if !older.is_final() {
                let (agent, launch) = (older.agent.clone(), older.status.allocation.launch);
                // The framework is not told, but the accounts must not have it run on.
                self.tasks
                    .get_mut(&task)
                    .into_iter()
                    .for_each(|it| it.status.result.state = TaskState::Lost);
                self.account_for(&task);
                self.disown(&agent, launch);
            }
            self.close(&task);
        }
        let want = status.allocation.want.as_ref();
        let plan = want.and_then(|want| self.demand.plan(want));
        let in_gang =
            status.allocation.gang.is_some() || plan.is_some_and(|plan| plan.shape.gang.is_some());
        if let Some(want) = want {
            self.demand.reconsider(want.clone());
        }
        self.tasks.insert(Entry::new(
            agent.clone(),
            status.clone(),
            Time(0),
            self.ctx.now,
            in_gang,
        ));
        self.recovery.on_found(&task);
        self.change(&task, status);
        self.enforce_stored_kills(&task);
    }

    fn disown(&mut self, agent: &AgentName, launch: LaunchId) {
        let message = "killed because it was reported lost, or its id was used again, while its agent \
                       was away";
        let message = message.to_owned();
        let order = KillOrder { reason: Reason::AgentLost, message, grace: None };
        self.tasks.kills.push((agent.clone(), order, LaunchRef { launch, until: Time(0) }));
    }

    fn change(&mut self, task: &TaskId, status: Status) {
        let version = self.tasks.next_version();
        let Some(entry) = self.tasks.get_mut(task) else { return };
        let state = status.result.state.clone();
        entry.has_run |= state == TaskState::Running;
        let was_missing = entry.is_missed_by_gang();
        entry.status = status;
        let is_news_to_gang = was_missing != entry.is_missed_by_gang();
        let regrouping = entry.status.allocation.want.clone().filter(|_| is_news_to_gang);
        entry.version = version;
        entry.repeats = 0;
        let wait = match state {
            TaskState::Running if entry.kill.is_none() => QUERY_RUNNING_EVERY,
            _ if state.is_final() => UPDATE_RESEND.pause(0),
            _ => QUERY_EVERY,
        };
        let has_failed_its_gang = entry.in_gang && state.is_final() && state != TaskState::Finished;
        let failed_gang = entry.status.allocation.want.clone().filter(|_| has_failed_its_gang);
        let update = entry.update();
        self.tasks.updates.push(update);
        self.tasks.set_due(task, self.ctx.now + wait);
        self.account_for(task);
        if let Some(want) = regrouping {
            self.keep_machines(&want);
        }
        if let Some(want) = failed_gang {
            let member = quote(task.as_str());
            self.fail_gang(&want, format!("killed because {member} of its gang ended as {state}"));
        }
        self.end_if_removed(task);
    }

    /// A change that no agent reported.
    fn presume(&mut self, task: &TaskId, state: TaskState, reason: Reason, message: String) {
        let is_news = |it: &&Entry| {
            it.status.result.state != state || (reason == Reason::AgentLost && !it.is_awaited())
        };
        if let Some(entry) = self.tasks.get(task).filter(|it| !it.is_final()).filter(is_news) {
            let allocation = entry.status.allocation.clone();
            self.change(
                task,
                Status::with_result(allocation, TaskResult::because(state, reason, message)),
            );
        }
    }

    /// From the moment that a member is silent, since the others may crash at any time after that.
    fn keep_machines(&mut self, want: &WantId) {
        let members = self.tasks.of_want(want);
        let members = members.iter().filter_map(|member| self.tasks.get(member));
        let (missed, others): (Vec<_>, Vec<_>) = members.partition(|it| it.is_missed_by_gang());
        // A member that returns to a gang which has failed meanwhile is only to be ended.
        if missed.is_empty() && others.iter().any(|it| it.kill.is_some()) {
            return;
        }
        let [missed, others] =
            [missed, others].map(|all| all.iter().map(|it| it.agent.clone()).collect());
        self.demand.keep_machines(self.ctx.now, want, missed, others);
    }

    fn fail_gang(&mut self, want: &WantId, message: String) {
        self.kill_gang(want, KillOrder { reason: Reason::GangFailed, message, grace: None });
    }

    pub fn on_preempting(&mut self, launch: LaunchId, order: KillOrder) {
        let entry = self.tasks.of_launch(launch).and_then(|task| self.tasks.get(&task));
        if let Some(want) = entry.and_then(|entry| entry.status.allocation.want.clone()) {
            self.kill_gang(&want, order);
        }
    }

    fn kill_gang(&mut self, want: &WantId, order: KillOrder) {
        let mut members = self.tasks.of_want(want);
        members.retain(|member| {
            self.tasks.get(member).is_some_and(|it| it.in_gang && it.kill.is_none())
        });
        self.kill_for_good(members, order);
    }

    pub fn on_never_started(&mut self, launches: Vec<LaunchId>, message: &str) {
        launches.into_iter().for_each(|launch| self.lose(launch, message));
    }

    /// Its agent does not have it.
    fn lose(&mut self, launch: LaunchId, message: &str) {
        let Some(task) = self.tasks.of_launch(launch) else { return };
        let Some(entry) = self.tasks.get(&task) else { return };
        if entry.has_run {
            let message = format!(
                "agent {} no longer knows of it: its folder was lost or replaced",
                entry.agent
            );
            self.presume(&task, TaskState::Lost, Reason::AgentLost, message);
        } else if entry
            .kill
            .as_ref()
            .is_some_and(|kill| matches!(kill.reason, Reason::KillRequested | Reason::Requeued))
        {
            // A kill goes straight to the agent, and may overtake its launch.
            let message = "killed at its framework's request, before it had started".into();
            self.presume(&task, TaskState::Killed, Reason::KillRequested, message);
        } else {
            self.presume(&task, TaskState::Lost, Reason::NeverStarted, message.to_owned());
        }
    }

    pub fn on_agent_silent(&mut self, agent: &AgentName, silence: Seconds, forgotten: bool) {
        if silence < AGENT_LOST_AFTER {
            for task in self.tasks.on_agent(agent) {
                self.presume_unreachable(&task, agent, silence);
            }
            return;
        }
        for task in self.tasks.on_agent(agent) {
            if forgotten {
                self.give_up(&task, "was forgotten by an administrator");
            } else if self.ctx.id.is_batch() {
                let message = format!("agent {agent} has been silent for over {AGENT_LOST_AFTER}");
                self.presume(&task, TaskState::Unreachable, Reason::AgentLost, message);
            } else {
                self.give_up(&task, &format!("has been silent for {silence}"));
            }
        }
    }

    /// `cause` follows the name of its agent.
    fn give_up(&mut self, task: &TaskId, cause: &str) {
        let Some(entry) = self.tasks.get(task).filter(|entry| !entry.is_final()) else { return };
        let (agent, launch) = (entry.agent.clone(), entry.status.allocation.launch);
        // If this news is late, the agent is back and its allocator will kill nothing more.
        self.disown(&agent, launch);
        let message = format!(
            "agent {agent} {cause}; the task may still be running, and is killed if the agent returns"
        );
        self.presume(task, TaskState::Lost, Reason::AgentLost, message);
    }

    fn presume_unreachable(&mut self, task: &TaskId, agent: &AgentName, silence: Seconds) {
        let mut message =
            format!("agent {agent} has been silent for {silence}; the task may well be running");
        if !self.ctx.id.is_batch() {
            message += &format!(", and is lost after {AGENT_LOST_AFTER}");
        }
        self.presume(task, TaskState::Unreachable, Reason::AgentSilent, message);
    }

    /// Nobody is left to kill or acknowledge the tasks of a framework that is being removed.
    pub fn end_if_removed(&mut self, task: &TaskId) {
        let (Some(order), Some(entry)) = (self.session.removal_order(), self.tasks.get(task))
        else {
            return;
        };
        if entry.is_final() {
            self.close(task);
        } else if entry.kill.is_none() {
            self.order_kill(task, order);
        }
    }

    pub fn ack(&mut self, request: Ack) {
        for update in request.updates {
            let is_meant = |entry: &Entry| entry.is_final() && update.version >= entry.version;
            if self.tasks.get(&update.task).is_some_and(is_meant) {
                self.close(&update.task);
            }
        }
    }

    fn close(&mut self, task: &TaskId) {
        let Some(Entry { agent, status, .. }) = self.tasks.remove(task, self.session.first_term())
        else {
            return;
        };
        self.tasks.acks.entry(agent).or_default().push(status.allocation.launch);
        if let Some(want) = status.allocation.want {
            self.demand.reconsider(want);
        }
    }

    /// Repeats the updates of those that it knows, and returns the others.
    pub fn reconcile(&mut self, Reconcile { tasks, awaited, .. }: Reconcile) -> Vec<AwaitedTask> {
        if tasks.is_empty() && awaited.is_empty() {
            self.tasks.repeat_updates(|_| true);
        }
        for task in &tasks {
            if self.tasks.get(task).is_some_and(Entry::is_awaited) {
                self.give_up(task, &format!("has been silent for over {AGENT_LOST_AFTER}"));
            }
        }
        let mut unknown = Vec::new();
        for asked in tasks.into_iter().map(AwaitedTask::new).chain(awaited) {
            match self.tasks.get(&asked.task).map(Entry::update) {
                Some(update) => self.tasks.updates.push(update),
                None => unknown.push(asked),
            }
        }
        unknown
    }

    /// Repeats final updates that are not acknowledged, and asks agents about the other tasks.
    pub fn query_due_tasks(&mut self) {
        let now = self.ctx.now;
        while let Some(task) = self.tasks.pop_due(now) {
            let Some(entry) = self.tasks.get_mut(&task) else { continue };
            let has_answered = entry.repeats > 0 && entry.unanswered_since.is_none();
            let is_running =
                entry.status.result.state == TaskState::Running && entry.kill.is_none();
            if entry.is_final() {
                entry.repeats = entry.repeats.saturating_add(1);
                let (update, wait) = (entry.update(), UPDATE_RESEND.pause(entry.repeats));
                self.tasks.updates.push(update);
                self.tasks.set_due(&task, now + wait);
            } else if is_running && has_answered {
                entry.repeats = 0;
                self.tasks.set_due(&task, now + QUERY_RUNNING_EVERY);
            } else {
                self.query(&task);
            }
        }
    }

    fn query(&mut self, task: &TaskId) {
        let (now, excused_until) = (self.ctx.now, self.tasks.excused_until);
        let Some(entry) = self.tasks.get_mut(task) else { return };
        entry.repeats = 1;
        let unanswered_since = *entry.unanswered_since.get_or_insert(now);
        let silence = now.since(unanswered_since.max(excused_until));
        let is_late_for_gang =
            entry.in_gang && !entry.has_run && now >= entry.accepted + GANG_START;
        let late_gang = entry.status.allocation.want.clone().filter(|_| is_late_for_gang);
        let (agent, launch) = (entry.agent.clone(), entry.reference());

        if let Some(order) = entry.kill.clone() {
            self.tasks.kills.push((agent.clone(), order, launch));
        }
        self.tasks.queries.entry(agent.clone()).or_default().push(launch);
        self.tasks.set_due(task, now + QUERY_EVERY);
        // Only its allocator gives an agent up: that sees whether the rest are silent too.
        if silence >= QUERY_EVERY {
            self.demand.links.report_missing(&agent);
        }
        if silence >= AGENT_UNREACHABLE_AFTER {
            self.presume_unreachable(task, &agent, silence);
        }
        if let Some(want) = late_gang {
            let member = quote(task.as_str());
            let message =
                format!("killed because {member} of its gang did not start within {GANG_START}");
            self.fail_gang(&want, message);
        }
    }
}
