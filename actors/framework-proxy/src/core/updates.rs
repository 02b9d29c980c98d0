//! Follows tasks: turns what agents say, or fail to say, into updates, and passes on kills and acks.

use std::collections::BTreeMap;

use bus_schema::internal::timing::{AGENT_LOST_AFTER, AGENT_UNREACHABLE_AFTER};
use bus_schema::internal::{
    Allocation, KillOrder, Launch, LaunchId, LaunchRef, Origin, Post, Status, Time, ToAgent,
};
use bus_schema::task::TaskResult;
use bus_schema::v1::{Ack, Event, Reason, TaskState};
use bus_schema::{AgentName, Seconds, TaskId, quote};

use super::tasks::Entry;
use super::{Effect, Proxy};

/// How often an agent is asked about a task that has not started, is being killed or is unreachable.
pub(super) const CHASE_EVERY: Seconds = Seconds::new(3);
/// Asking about a launch that is still on its way ends it, so a busy allocator gets longer.
const FIRST_CHASE: Seconds = Seconds::new(8);
/// A gang gets longer still. Its launches take longer to pass on, and one that is ended ends them all,
/// so on a slow server a large gang would never start.
const CHASE_MS_PER_MEMBER: u64 = 25;
/// How often it is asked about one that runs, in case the agent has lost its journal.
const CHECK_EVERY: Seconds = Seconds::new(60);
const FIRST_REPEAT: Seconds = Seconds::new(2);
const LONGEST_REPEAT: Seconds = Seconds::new(30);
const GANG_START: Seconds = Seconds::new(60);
const COMMANDS_AT_ONCE: usize = 2000;
/// JSON may spell a byte of a stderr tail with six.
const UPDATE_BYTES_AT_ONCE: usize = bus_schema::limits::MAX_MESSAGE_BYTES / 8;

impl Proxy {
    /// It is one of `count` that its accept launches.
    pub(super) fn add_task(
        &mut self,
        agent: &AgentName,
        launch: &Launch,
        in_gang: bool,
        count: usize,
    ) {
        let status = Status::new(launch.allocation.clone(), TaskState::Staging);
        let mut entry = Entry::new(agent.clone(), status, launch.permit.until, self.now, in_gang);
        entry.version = self.next_version();
        self.tasks.insert(entry);
        let for_others = Seconds::from_millis(CHASE_MS_PER_MEMBER * (count as u64 - 1));
        let first_chase =
            self.now + FIRST_CHASE + if in_gang { for_others } else { Seconds::new(0) };
        self.tasks.set_due(&launch.allocation.task, first_chase);
        self.doubts.dismiss(&launch.allocation.task);
        self.spare(&launch.allocation.task);
    }

    /// Above that of every launch so far.
    pub(super) fn next_origin(&self) -> Origin {
        Origin { proxy: self.born, serial: self.versions + 1, epoch: self.epoch }
    }

    pub(super) fn next_version(&mut self) -> u64 {
        self.versions += 1;
        self.versions
    }

    pub(super) fn on_status(&mut self, agent: &AgentName, status: Status) {
        let (launch, task) = (status.allocation.launch, status.allocation.task.clone());
        if status.allocation.framework != self.id {
            return;
        }
        let Some(entry) =
            self.tasks.get_mut(&task).filter(|entry| entry.status.allocation.launch == launch)
        else {
            return self.on_stranger(agent, status);
        };
        entry.unanswered_since = None;
        if entry.is_final() {
            // It was given up for lost, and must not run beside whatever replaced it.
            if entry.status.result.state == TaskState::Lost && !status.result.state.is_final() {
                self.disown(agent, launch);
            }
        } else if status.result.state != entry.status.result.state
            && !(status.result.state == TaskState::Staging && entry.has_run)
        {
            self.change(&task, status);
        } else if status.result.state == TaskState::Staging
            && !entry.has_run
            && !status.result.message.is_empty()
        {
            // Its agent is fetching its image, and a gang's time to start counts from the end of that.
            entry.accepted = self.now;
            if status.result.message != entry.status.result.message {
                self.change(&task, status);
            }
        }
    }

    /// A status for a launch that is not in the table.
    fn on_stranger(&mut self, agent: &AgentName, status: Status) {
        let Allocation { launch, origin, .. } = status.allocation;
        let task = status.allocation.task.clone();
        let namesake = self.tasks.get(&task).map(|entry| entry.status.allocation.origin);
        // A namesake that is no older keeps the id.
        if self.tasks.is_closed(&status.allocation, self.born) || namesake >= Some(origin) {
            if status.result.state.is_final() {
                self.tasks.acks.entry(agent.clone()).or_default().push(launch);
            } else if namesake != Some(origin) {
                self.disown(agent, launch);
            }
            return;
        }
        // Its id may be in use again by a launch that is yet to be reported.
        if status.result.state.is_final() && self.recovering_until.is_some() {
            return self.recount.withhold(agent, status);
        }
        if let Some(older) = self.tasks.get(&task) {
            if !older.is_final() {
                self.disown(&older.agent.clone(), older.status.allocation.launch);
            }
            self.close(&task);
        }
        let want = status.allocation.want.as_ref();
        let in_gang = want
            .and_then(|want| self.wants.get(want))
            .is_some_and(|pursuit| pursuit.shape.gang.is_some());
        self.stale_wants.extend(want.cloned());
        self.tasks.insert(Entry::new(agent.clone(), status.clone(), Time(0), self.now, in_gang));
        self.doubts.dismiss(&task);
        self.change(&task, status);
        self.enforce_stored_kills(&task);
    }

    fn disown(&mut self, agent: &AgentName, launch: LaunchId) {
        let message = "killed because it was reported lost, or its id was used again, while its agent was away".to_owned();
        let order = KillOrder { reason: Reason::AgentLost, message, grace: None };
        self.tasks.kills.push((agent.clone(), order, LaunchRef { launch, until: Time(0) }));
    }

    fn change(&mut self, task: &TaskId, status: Status) {
        let version = self.next_version();
        let Some(entry) = self.tasks.get_mut(task) else { return };
        entry.has_run |= status.result.state == TaskState::Running;
        (entry.status, entry.version, entry.repeats) = (status, version, 0);
        self.updates.push(entry.update());
        let (state, want) = (
            entry.status.result.state.clone(),
            entry.status.allocation.want.clone().filter(|_| entry.in_gang),
        );
        let wait = match state {
            TaskState::Running if entry.kill.is_none() => CHECK_EVERY,
            _ if state.is_final() => FIRST_REPEAT,
            _ => CHASE_EVERY,
        };
        self.tasks.set_due(task, self.now + wait);
        if let Some(want) = want.filter(|_| state.is_final() && state != TaskState::Finished) {
            self.fail_gang(
                &want,
                format!("killed because {} of its gang ended as {state}", quote(task.as_str())),
            );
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
                Status { allocation, result: TaskResult::because(state, reason, message) },
            );
        }
    }

    fn fail_gang(&mut self, want: &bus_schema::WantId, message: String) {
        let order = KillOrder { reason: Reason::GangFailed, message, grace: None };
        let mut members = self.tasks.of_want(want);
        members.retain(|member| {
            self.tasks.get(member).is_some_and(|it| it.in_gang && it.kill.is_none())
        });
        self.kill_for_good(members, order);
    }

    pub(super) fn on_never_started(&mut self, launch: LaunchId, message: &str) {
        let Some(task) = self.tasks.of_launch(launch) else { return };
        let Some(entry) = self.tasks.get(&task) else { return };
        if entry.has_run {
            let message = format!(
                "agent {} no longer knows of it: its folder was lost or replaced",
                entry.agent
            );
            self.presume(&task, TaskState::Lost, Reason::AgentLost, message);
        } else {
            self.presume(&task, TaskState::Lost, Reason::NeverStarted, message.to_owned());
        }
    }

    pub(super) fn on_agent_silent(&mut self, agent: &AgentName, silence: Seconds, forgotten: bool) {
        if silence < AGENT_LOST_AFTER {
            for task in self.tasks.on_agent(agent) {
                self.presume_unreachable(&task, agent, silence);
            }
            return;
        }
        for task in self.tasks.on_agent(agent) {
            if forgotten {
                self.give_up(&task, "was forgotten by an administrator");
            } else if self.id.is_batch() {
                let message = format!("agent {agent} has been silent for over {AGENT_LOST_AFTER}");
                self.presume(&task, TaskState::Unreachable, Reason::AgentLost, message);
            } else {
                self.give_up(&task, &format!("has been silent for {silence}"));
            }
        }
        if forgotten {
            self.doubts.excuse_witness(agent, self.now);
        }
        self.strike_from_recount(agent);
    }

    /// `cause` follows the name of its agent.
    pub(super) fn give_up(&mut self, task: &TaskId, cause: &str) {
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
        if !self.id.is_batch() {
            message += &format!(", and is lost after {AGENT_LOST_AFTER}");
        }
        self.presume(task, TaskState::Unreachable, Reason::AgentSilent, message);
    }

    /// Nobody is left to kill or acknowledge the tasks of a framework that is being removed.
    pub(super) fn end_if_removed(&mut self, task: &TaskId) {
        let (Some(order), Some(entry)) = (self.removal_order(), self.tasks.get(task)) else {
            return;
        };
        if entry.is_final() {
            self.close(task);
        } else if entry.kill.is_none() {
            self.order_kill(task, order);
        }
    }

    pub(super) fn ack(&mut self, request: Ack) {
        for update in request.updates {
            let is_meant = |entry: &Entry| entry.is_final() && update.version >= entry.version;
            if self.tasks.get(&update.task).is_some_and(is_meant) {
                self.close(&update.task);
            }
        }
    }

    fn close(&mut self, task: &TaskId) {
        let Some(Entry { agent, status, .. }) = self.tasks.remove(task, self.born) else { return };
        self.tasks.acks.entry(agent).or_default().push(status.allocation.launch);
        self.stale_wants.extend(status.allocation.want);
    }

    pub(super) fn repeat_final_updates(&mut self) {
        self.updates.extend(
            self.tasks.launched_after(None).filter(|entry| entry.is_final()).map(Entry::update),
        );
    }

    pub(super) fn chase_tasks(&mut self) {
        while let Some(task) = self.tasks.pop_due(self.now) {
            let excused_until = self.tasks.excused_until;
            let Some(entry) = self.tasks.get_mut(&task) else { continue };
            if entry.is_final() {
                entry.repeats += 1;
                let wait = Seconds::from_millis(FIRST_REPEAT.as_millis() << entry.repeats.min(8))
                    .min(LONGEST_REPEAT);
                self.updates.push(entry.update());
                self.tasks.set_due(&task, self.now + wait);
                continue;
            }
            let (agent, launch, kill) =
                (entry.agent.clone(), entry.reference(), entry.kill.clone());
            let healthy = entry.status.result.state == TaskState::Running
                && kill.is_none()
                && entry.repeats > 0
                && entry.unanswered_since.is_none();
            if healthy {
                entry.repeats = 0;
                self.tasks.set_due(&task, self.now + CHECK_EVERY);
                continue;
            }
            entry.repeats = 1;
            let silence = self
                .now
                .since((*entry.unanswered_since.get_or_insert(self.now)).max(excused_until));
            let late_for_gang =
                entry.in_gang && !entry.has_run && self.now >= entry.accepted + GANG_START;
            let late_want = entry.status.allocation.want.clone().filter(|_| late_for_gang);

            self.tasks.kills.extend(kill.map(|order| (agent.clone(), order, launch)));
            self.tasks.queries.entry(agent.clone()).or_default().push(launch);
            self.tasks.set_due(&task, self.now + CHASE_EVERY);
            // Only its allocator gives an agent up: that sees whether the rest are silent too.
            if silence >= CHASE_EVERY {
                self.report_missing(&agent);
            }
            if silence >= AGENT_UNREACHABLE_AFTER {
                self.presume_unreachable(&task, &agent, silence);
            }
            if let Some(want) = late_want {
                self.fail_gang(
                    &want,
                    format!(
                        "killed because {} of its gang did not start within {GANG_START}",
                        quote(task.as_str())
                    ),
                );
            }
        }
    }

    pub(super) fn send_commands(&mut self) {
        let proxies = self.epoch;
        let mut post = |agent: &AgentName, command| {
            self.effects.push(Effect::Post(Post::Agent(agent.clone(), command)))
        };
        let mut kills: BTreeMap<_, (KillOrder, Vec<LaunchRef>)> = BTreeMap::new();
        for (agent, order, launch) in std::mem::take(&mut self.tasks.kills) {
            kills
                .entry((agent, order.message.clone(), order.grace))
                .or_insert((order, Vec::new()))
                .1
                .push(launch);
        }
        for ((agent, ..), (order, launches)) in kills {
            for launches in launches.chunks(COMMANDS_AT_ONCE) {
                post(
                    &agent,
                    ToAgent::Kill {
                        framework: self.id.clone(),
                        launches: launches.to_vec(),
                        order: order.clone(),
                        proxies,
                    },
                );
            }
        }
        for (agent, launches) in std::mem::take(&mut self.tasks.queries) {
            for launches in launches.chunks(COMMANDS_AT_ONCE) {
                post(
                    &agent,
                    ToAgent::Query {
                        framework: self.id.clone(),
                        launches: launches.to_vec(),
                        proxies,
                    },
                );
            }
        }
        for (agent, launches) in std::mem::take(&mut self.tasks.acks) {
            launches.chunks(COMMANDS_AT_ONCE).for_each(|launches| {
                post(&agent, ToAgent::Ack { launches: launches.to_vec(), proxies })
            });
        }
    }

    pub(super) fn send_updates(&mut self) {
        let (mut batch, mut bytes) = (Vec::new(), 0);
        for update in std::mem::take(&mut self.updates) {
            bytes += 200
                + update.task.as_str().len()
                + update.message.len()
                + update.stderr_tail.len()
                + 8 * update.gpus.len()
                + update.ports.len();
            batch.push(update);
            if bytes >= UPDATE_BYTES_AT_ONCE {
                self.emit(Event::Updates(std::mem::take(&mut batch)));
                bytes = 0;
            }
        }
        if !batch.is_empty() {
            self.emit(Event::Updates(batch));
        }
    }
}
