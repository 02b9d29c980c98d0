//! Follows tasks: turns what agents say, or fail to say, into updates, and passes on kills and acks.

use std::collections::BTreeMap;

use bus_schema::internal::timing::{AGENT_LOST_AFTER, AGENT_UNREACHABLE_AFTER};
use bus_schema::internal::{KillOrder, Launch, LaunchId, LaunchRef, Post, Status, Time, ToAgent};
use bus_schema::v1::{Ack, Code, Event, Kill, Reason, TaskState};
use bus_schema::{AgentName, Seconds, TaskId, quote};

use super::tasks::Entry;
use super::{Effect, Proxy};

/// How often an agent is asked about a task that has not started, is being killed or is unreachable.
const CHASE_EVERY: Seconds = Seconds::new(3);
/// And about one that runs, in case the agent has lost its journal.
const CHECK_EVERY: Seconds = Seconds::new(60);
const FIRST_REPEAT: Seconds = Seconds::new(2);
const LONGEST_REPEAT: Seconds = Seconds::new(30);
const GANG_START: Seconds = Seconds::new(60);
const COMMANDS_AT_ONCE: usize = 2000;
/// JSON may spell a byte of a stderr tail with six.
const UPDATE_BYTES_AT_ONCE: usize = bus_schema::limits::MAX_MESSAGE_BYTES / 8;

impl Proxy {
    pub(super) fn add_task(&mut self, agent: &AgentName, launch: &Launch, in_gang: bool) {
        let status = Status::new(launch.holding.clone(), TaskState::Staging);
        let mut entry = Entry::new(agent.clone(), status, launch.permit.until, self.now, in_gang);
        entry.version = self.next_version();
        self.tasks.insert(entry);
        self.tasks.set_due(&launch.holding.task, self.now + CHASE_EVERY);
        self.doubts.dismiss(&launch.holding.task);
    }

    pub(super) fn next_version(&mut self) -> u64 {
        self.versions += 1;
        self.versions
    }

    pub(super) fn on_status(&mut self, agent: &AgentName, status: Status) {
        let (launch, task) = (status.holding.launch, status.holding.task.clone());
        if status.holding.framework != self.id {
            return;
        }
        let Some(entry) =
            self.tasks.get_mut(&task).filter(|entry| entry.status.holding.launch == launch)
        else {
            return self.on_stranger(agent, status);
        };
        entry.unanswered_since = None;
        if entry.is_final() {
            // It was given up for lost, and must not run beside whatever replaced it.
            if entry.status.state == TaskState::Lost && !status.state.is_final() {
                self.disown(agent, launch);
            }
        } else if status.state != entry.status.state
            && !(status.state == TaskState::Staging && entry.has_run)
        {
            self.change(&task, status);
        } else if status.state == TaskState::Staging && !entry.has_run && !status.message.is_empty()
        {
            // Its agent is fetching its image, and a gang's time to start counts from the end of that.
            entry.accepted = self.now;
            if status.message != entry.status.message {
                self.change(&task, status);
            }
        }
    }

    /// A status for a launch that is not in the table.
    fn on_stranger(&mut self, agent: &AgentName, status: Status) {
        let (launch, task) = (status.holding.launch, status.holding.task.clone());
        let closed = self.tasks.is_closed(launch);
        if !closed && self.tasks.get(&task).is_none() {
            let want = status.holding.want.as_ref();
            let in_gang = want
                .and_then(|want| self.wants.get(want))
                .is_some_and(|pursuit| pursuit.shape.gang.is_some());
            self.stale_wants.extend(want.cloned());
            self.tasks.insert(Entry::new(
                agent.clone(),
                status.clone(),
                Time(0),
                self.now,
                in_gang,
            ));
            self.doubts.dismiss(&task);
            self.change(&task, status);
        } else if status.state.is_final() {
            self.tasks.acks.entry(agent.clone()).or_default().push(launch);
        } else if closed {
            self.disown(agent, launch);
        }
    }

    fn disown(&mut self, agent: &AgentName, launch: LaunchId) {
        let message = "killed because it was reported lost while its agent was away".to_owned();
        let order = KillOrder { reason: Reason::AgentLost, message, grace: None };
        self.tasks.kills.push((agent.clone(), order, LaunchRef { launch, until: Time(0) }));
    }

    fn change(&mut self, task: &TaskId, status: Status) {
        let version = self.next_version();
        let Some(entry) = self.tasks.get_mut(task) else { return };
        entry.has_run |= status.state == TaskState::Running;
        (entry.status, entry.version, entry.repeats) = (status, version, 0);
        self.updates.push(entry.update());
        let (state, want) = (
            entry.status.state.clone(),
            entry.status.holding.want.clone().filter(|_| entry.in_gang),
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
        if let Some(entry) =
            self.tasks.get(task).filter(|entry| !entry.is_final() && entry.status.state != state)
        {
            self.change(
                task,
                Status {
                    reason: Some(reason),
                    message,
                    ..Status::new(entry.status.holding.clone(), state)
                },
            );
        }
    }

    fn fail_gang(&mut self, want: &bus_schema::WantId, message: String) {
        let order = KillOrder { reason: Reason::GangFailed, message, grace: None };
        for member in self.tasks.of_want(want) {
            if self.tasks.get(&member).is_some_and(|entry| entry.in_gang && entry.kill.is_none()) {
                self.order_kill(&member, order.clone());
            }
        }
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

    pub(super) fn on_agent_silent(&mut self, agent: &AgentName, silence: Seconds) {
        for task in self.tasks.on_agent(agent) {
            self.tasks
                .get_mut(&task)
                .into_iter()
                .for_each(|entry| entry.silence_timed = Some(self.now));
            self.presume_from_silence(&task, agent, silence);
        }
    }

    fn presume_from_silence(&mut self, task: &TaskId, agent: &AgentName, silence: Seconds) {
        if silence >= AGENT_LOST_AFTER {
            let message = format!(
                "agent {agent} has been silent for {silence}; the task may still be running, and is killed if the agent returns"
            );
            self.presume(task, TaskState::Lost, Reason::AgentLost, message);
        } else if silence >= AGENT_UNREACHABLE_AFTER {
            let message = format!(
                "agent {agent} has been silent for {silence}; the task may well be running, and is lost after {AGENT_LOST_AFTER}"
            );
            self.presume(task, TaskState::Unreachable, Reason::AgentSilent, message);
        }
    }

    pub(super) fn kill(&mut self, request: Kill) {
        let order = KillOrder {
            reason: Reason::KillRequested,
            message: "killed at its framework's request".into(),
            grace: request.grace_secs,
        };
        for task in &request.tasks {
            if self.tasks.get(task).is_some() {
                self.order_kill(task, order.clone());
            } else {
                self.warn(
                    Code::NotFound,
                    format!(
                        "task {} is not known: reconcile it to learn its fate",
                        quote(task.as_str())
                    ),
                );
            }
        }
    }

    fn order_kill(&mut self, task: &TaskId, order: KillOrder) {
        let Some(entry) = self.tasks.get_mut(task).filter(|entry| !entry.is_final()) else {
            return;
        };
        entry.kill = Some(order.clone());
        let kill = (entry.agent.clone(), order, entry.reference());
        self.tasks.kills.push(kill);
        self.tasks.set_due(task, self.now + CHASE_EVERY);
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
            if self
                .tasks
                .get(&update.task)
                .is_some_and(|entry| entry.is_final() && update.version >= entry.version)
            {
                self.close(&update.task);
            }
        }
    }

    fn close(&mut self, task: &TaskId) {
        let Some(Entry { agent, status, .. }) = self.tasks.remove(task) else { return };
        self.tasks.acks.entry(agent).or_default().push(status.holding.launch);
        self.stale_wants.extend(status.holding.want);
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
            let healthy = entry.status.state == TaskState::Running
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
            // An allocator that knows the agent is the better judge: it sees whether the rest are silent too.
            let timed_elsewhere =
                entry.silence_timed.is_some_and(|at| self.now < at + AGENT_UNREACHABLE_AFTER);
            let late_for_gang =
                entry.in_gang && !entry.has_run && self.now >= entry.accepted + GANG_START;
            let late_want = entry.status.holding.want.clone().filter(|_| late_for_gang);

            self.tasks.kills.extend(kill.map(|order| (agent.clone(), order, launch)));
            self.tasks.queries.entry(agent.clone()).or_default().push(launch);
            self.tasks.set_due(&task, self.now + CHASE_EVERY);
            if !timed_elsewhere {
                self.presume_from_silence(&task, &agent, silence);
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
                    },
                );
            }
        }
        for (agent, launches) in std::mem::take(&mut self.tasks.queries) {
            for launches in launches.chunks(COMMANDS_AT_ONCE) {
                post(
                    &agent,
                    ToAgent::Query { framework: self.id.clone(), launches: launches.to_vec() },
                );
            }
        }
        for (agent, launches) in std::mem::take(&mut self.tasks.acks) {
            launches
                .chunks(COMMANDS_AT_ONCE)
                .for_each(|launches| post(&agent, ToAgent::Ack { launches: launches.to_vec() }));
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
