//! What a proxy knows of one task.

use bus_schema::AgentName;
use bus_schema::internal::{KillOrder, LaunchRef, Status, Time};
use bus_schema::v1::{Reason, TaskRow, TaskState, Update};

pub struct Entry {
    pub agent: AgentName,
    pub status: Status,
    pub version: u64,
    pub permit_ends: Time,
    pub accepted: Time,
    pub in_gang: bool,
    pub is_ahead: bool,
    pub has_run: bool,
    /// As it is in the accounts.
    pub(super) started: Option<Time>,
    pub kill: Option<KillOrder>,
    /// When its agent was first asked something that it has not answered.
    pub unanswered_since: Option<Time>,
    pub repeats: u32,
    pub(super) due: Time,
}

impl Entry {
    pub fn new(
        agent: AgentName,
        status: Status,
        permit_ends: Time,
        now: Time,
        in_gang: bool,
    ) -> Self {
        Self {
            agent,
            status,
            version: 0,
            permit_ends,
            accepted: now,
            in_gang,
            is_ahead: false,
            has_run: false,
            started: None,
            kill: None,
            unanswered_since: None,
            repeats: 0,
            due: now,
        }
    }

    pub fn is_final(&self) -> bool {
        self.status.result.state.is_final()
    }

    /// It was given ahead and has had no slot, so no listing shows it.
    pub fn is_unplaced(&self) -> bool {
        let Status { allocation, result, .. } = &self.status;
        let may_have_run = matches!(result.reason, Some(Reason::AgentSilent | Reason::AgentLost));
        self.is_ahead && allocation.heir_of.is_none() && !may_have_run
    }

    pub fn reference(&self) -> LaunchRef {
        LaunchRef { launch: self.status.allocation.launch, until: self.permit_ends }
    }

    pub fn update(&self) -> Update {
        let Status { allocation, result, .. } = &self.status;
        let state = result.state.clone();
        let mut update = Update::new(allocation.task.clone(), self.version, state, self.is_final());
        update.set_result(result.clone());
        update.agent = Some(self.agent.clone());
        update.launch = Some(allocation.launch.to_string());
        update.gpus = allocation.gpus.clone();
        update.gpu_share = (update.gpus.len() == 1).then_some(allocation.resources.gpus);
        update.ports = allocation.ports.clone();
        update.time_limit_secs = allocation.time_limit;
        update
    }

    /// It is in a gang, and its machine or its GPU has failed or is silent.
    pub fn is_missed_by_gang(&self) -> bool {
        use Reason::{AgentLost, AgentSilent, MachineShutdown};
        let result = &self.status.result;
        self.in_gang
            && (result.gpu_fault
                || matches!(result.reason, Some(AgentSilent | AgentLost | MachineShutdown)))
    }

    /// Its agent was given up, and batch has not said that it can do without that agent's word.
    pub fn is_awaited(&self) -> bool {
        self.status.result.state == TaskState::Unreachable
            && self.status.result.reason == Some(Reason::AgentLost)
    }

    pub fn row(&self) -> TaskRow {
        let (status, allocation) = (&self.status, self.status.allocation.clone());
        let mut row = TaskRow::new(
            allocation.owner,
            allocation.framework.name,
            allocation.task,
            allocation.role,
            self.agent.clone(),
            status.result.state.clone(),
        );
        row.reason = status.result.reason.clone();
        row.launch = allocation.launch.to_string();
        row.resources = allocation.resources;
        row.gpus = allocation.gpus;
        row.ports = allocation.ports;
        row.labels = allocation.labels;
        row
    }
}
