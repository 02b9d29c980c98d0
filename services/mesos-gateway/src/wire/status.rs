//! A task's state, as Mesos spells it.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bus_schema::v1::{Reason, TaskState, Update};
use serde_json::{Value, json};

use super::event::{self, id};
use crate::names::fingerprint;

pub const RECONCILIATION: &str = "REASON_RECONCILIATION";

#[derive(Debug, Clone)]
pub struct Status {
    pub task: String,
    pub agent: Option<String>,
    pub state: &'static str,
    pub reason: Option<&'static str>,
    pub message: String,
    /// Only an update that awaits an acknowledgement has one.
    pub uuid: Option<String>,
}

/// Why a launch was not carried out.
#[derive(Debug, PartialEq)]
pub enum Refusal {
    /// It would fail on any offer.
    Invalid(String),
    /// It may work on the next.
    Dropped(String),
}

/// Frameworks that are not partition-aware know only one state for all kinds of loss.
fn loss(state: &'static str, partition_aware: bool) -> &'static str {
    if partition_aware { state } else { "TASK_LOST" }
}

impl Status {
    pub fn refused(task: String, agent: Option<String>, why: Refusal, aware: bool) -> Self {
        let (state, reason, message) = match why {
            Refusal::Invalid(message) => ("TASK_ERROR", "REASON_TASK_INVALID", message),
            Refusal::Dropped(message) => {
                (loss("TASK_DROPPED", aware), "REASON_INVALID_OFFERS", message)
            }
        };
        Self { task, agent, state, reason: Some(reason), message, uuid: None }
    }

    /// For an id that no task can have.
    pub fn impossible(task: String, message: String, aware: bool) -> Self {
        let state = loss("TASK_UNKNOWN", aware);
        Self { task, agent: None, state, reason: Some(RECONCILIATION), message, uuid: None }
    }

    pub fn of(update: &Update, partition_aware: bool) -> Self {
        let state = match (&update.state, &update.reason) {
            (TaskState::Running, _) => "TASK_RUNNING",
            (TaskState::Unreachable, _) => "TASK_UNREACHABLE",
            (TaskState::Finished, _) => "TASK_FINISHED",
            (TaskState::Failed, _) | (_, Some(Reason::TimeLimit)) => "TASK_FAILED",
            (TaskState::Killed | TaskState::Preempted, _) => "TASK_KILLED",
            (_, Some(Reason::NeverStarted)) => loss("TASK_DROPPED", partition_aware),
            (_, Some(Reason::UnknownTask)) => loss("TASK_UNKNOWN", partition_aware),
            _ if update.is_final => "TASK_LOST",
            _ => "TASK_STAGING",
        };
        let has_gone_well = matches!(state, "TASK_STAGING" | "TASK_RUNNING" | "TASK_FINISHED");
        let reason = update.reason.as_ref().filter(|_| !has_gone_well);
        let mut message = match reason {
            Some(reason) => format!("{reason}: {}", update.message),
            None => update.message.clone(),
        };
        if !has_gone_well && !update.stderr_tail.is_empty() {
            message += &format!("\nits stderr ended:\n{}", update.stderr_tail);
        }
        Self {
            task: update.task.to_string(),
            agent: update.agent.as_ref().map(ToString::to_string),
            state,
            reason: reason.and_then(mesos_reason),
            message,
            // Clients acknowledge with the agent's id, and fail without one.
            uuid: update.agent.as_ref().and(update.launch.as_ref()).map(|launch| {
                let mut uuid = fingerprint(&format!("{launch} {} {state}", update.version));
                // Mesos' library refuses a UUID of no known version.
                (uuid[6], uuid[8]) = (uuid[6] & 0x0f | 0x40, uuid[8] & 0x3f | 0x80);
                BASE64_STANDARD.encode(uuid)
            }),
        }
    }

    pub fn event(&self, timestamp: f64) -> Value {
        let source = if self.uuid.is_some() { "SOURCE_EXECUTOR" } else { "SOURCE_MASTER" };
        let mut status = json!({
            "task_id": id(&self.task),
            "state": self.state,
            "source": source,
            "message": self.message,
            "timestamp": timestamp,
        });
        if let Some(agent) = &self.agent {
            (status["agent_id"], status["executor_id"]) = (id(agent), id(&self.task));
        }
        if let Some(reason) = self.reason {
            status["reason"] = reason.into();
        }
        if let Some(uuid) = &self.uuid {
            status["uuid"] = uuid.as_str().into();
        }
        event::update(status)
    }
}

fn mesos_reason(reason: &Reason) -> Option<&'static str> {
    Some(match reason {
        Reason::ExitCode | Reason::Signal => "REASON_COMMAND_EXECUTOR_FAILED",
        Reason::OutOfMemory => "REASON_CONTAINER_LIMITATION_MEMORY",
        Reason::TimeLimit => "REASON_MAX_COMPLETION_TIME_REACHED",
        Reason::Reclaimed => "REASON_CONTAINER_PREEMPTED",
        Reason::FrameworkRemoved => "REASON_FRAMEWORK_REMOVED",
        Reason::ExitUnknown => "REASON_EXECUTOR_TERMINATED",
        Reason::AgentSilent | Reason::NeverStarted => "REASON_AGENT_DISCONNECTED",
        Reason::AgentLost => "REASON_AGENT_REMOVED",
        Reason::UnknownTask => RECONCILIATION,
        Reason::ExecFailed
        | Reason::IsolationFailed
        | Reason::AccountUnusable
        | Reason::ImageNotFound
        | Reason::ImageAccessDenied
        | Reason::ImageCorrupt
        | Reason::ImageTooLarge
        | Reason::ImagePullFailed
        | Reason::VolumeUnusable
        | Reason::ContainerFailed
        | Reason::AgentError => "REASON_CONTAINER_LAUNCH_FAILED",
        _ => return None,
    })
}
