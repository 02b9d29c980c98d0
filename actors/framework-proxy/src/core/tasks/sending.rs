//! Sends what has gathered for the framework and for agents, in as few messages as hold it.

use std::collections::BTreeMap;

use bus_schema::TaskId;
use bus_schema::internal::{KillOrder, LaunchRef, Post, Time, ToAgent};
use bus_schema::limits::MAX_MESSAGE_BYTES;
use bus_schema::v1::{Event, Reason, TaskState, Update};

use super::{Entry, Tasks};
use crate::core::Effect;
use crate::core::context::{Context, Outbox};
use crate::core::recovery::UnknownFate;

pub(super) const COMMANDS_AT_ONCE: usize = 2000;
/// JSON may spell a byte of a stderr tail with six.
const UPDATE_BYTES_AT_ONCE: usize = MAX_MESSAGE_BYTES / 8;
const LOST: &str = "no agent knows of this task: it never started, its final update was \
                    acknowledged, or its agent was given up";
const UNHEARD: &str =
    "no agent that is being heard knows of this task, but some have not been heard yet";

impl Tasks {
    /// Tells the framework the latest of these tasks again.
    pub fn repeat_updates(&mut self, is_meant: impl Fn(&Entry) -> bool) {
        let meant = self.launched_after(None).filter(|entry| is_meant(entry));
        let updates: Vec<_> = meant.map(Entry::update).collect();
        self.updates.extend(updates);
    }

    pub fn tell_of_unknown(&mut self, fates: Vec<(TaskId, UnknownFate)>) {
        for (task, fate) in fates {
            let (state, message) = match fate {
                UnknownFate::Lost => (TaskState::Lost, LOST),
                UnknownFate::Unreachable => (TaskState::Unreachable, UNHEARD),
            };
            let mut update =
                Update::new(task, self.next_version(), state, fate == UnknownFate::Lost);
            update.reason = Some(Reason::UnknownTask);
            update.message = message.to_owned();
            self.updates.push(update);
        }
    }

    pub fn send_commands(&mut self, ctx: &Context, out: &mut Outbox) {
        let (framework, proxies) = (&ctx.id, ctx.epoch);
        let mut kills: BTreeMap<_, (KillOrder, Vec<LaunchRef>)> = BTreeMap::new();
        for (agent, order, launch) in std::mem::take(&mut self.kills) {
            let key = (agent, order.message.clone(), order.grace);
            let (_, launches) = kills.entry(key).or_insert((order, Vec::new()));
            launches.push(launch);
        }
        for ((agent, ..), (order, launches)) in kills {
            for launches in launches.chunks(COMMANDS_AT_ONCE).map(Vec::from) {
                let (framework, order) = (framework.clone(), order.clone());
                let kill = ToAgent::Kill { framework, launches, are_slots: false, order, proxies };
                out.post(Post::Agent(agent.clone(), kill));
            }
        }
        for (agent, launches) in std::mem::take(&mut self.queries) {
            for launches in launches.chunks(COMMANDS_AT_ONCE).map(Vec::from) {
                let query = ToAgent::Query { framework: framework.clone(), launches, proxies };
                out.post(Post::Agent(agent.clone(), query));
            }
        }
        let mut acks = Vec::new();
        for (agent, launches) in std::mem::take(&mut self.acks) {
            for launches in launches.chunks(COMMANDS_AT_ONCE).map(Vec::from) {
                acks.push(Post::Agent(agent.clone(), ToAgent::Ack { launches, proxies }));
            }
        }
        if !acks.is_empty() || !self.records.is_empty() {
            out.effects.push(Effect::Account(std::mem::take(&mut self.records), acks));
        }
    }

    pub fn send_updates(&mut self, now: Time, out: &mut Outbox) {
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
                out.emit(now, Event::Updates(std::mem::take(&mut batch)));
                bytes = 0;
            }
        }
        if !batch.is_empty() {
            out.emit(now, Event::Updates(batch));
        }
    }
}
