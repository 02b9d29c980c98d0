//! Enters each start and end in the accounts, and learns from the ends how long tasks run.

use bus_schema::TaskId;
use bus_schema::internal::{Status, Time};
use bus_schema::task::TaskResult;
use bus_schema::v1::TaskState;
use tender_accounting::{End, Record};

use super::TaskFollower;

impl TaskFollower<'_> {
    /// After a task's status has changed.
    pub(super) fn account_for(&mut self, task: &TaskId) {
        let now = self.ctx.now;
        let Some(entry) = self.tasks.get(task) else { return };
        let Status { allocation, result, age } = &entry.status;
        let ago = |span: bus_schema::Seconds| Time(now.0.saturating_sub(span.as_millis()));
        let (started_at_ms, end) = if entry.is_final() {
            // The agent's measure is the better, since the news of either end of the run may be late.
            let Some(started) = entry.started.or(result.run_secs.map(ago)) else { return };
            let at_ms = result.run_secs.map_or(now, |ran| now.min(started + ran));
            let want = allocation.want.as_ref().filter(|_| allocation.gang.is_some());
            let was_outlived = want.is_some_and(|want| self.tasks.has_live(want));
            let TaskResult { state, reason, exit_code, signal, cpu_secs, peak_mem_mib, .. } =
                result.clone();
            let end = End {
                at_ms,
                state,
                reason,
                exit_code,
                signal,
                cpu_secs,
                peak_mem_mib,
                was_outlived,
            };
            (started, Some(end))
        } else if result.state == TaskState::Running && entry.started.is_none() {
            (ago(*age), None)
        } else {
            return;
        };
        let record = Record {
            launch: allocation.launch,
            framework: allocation.framework.clone(),
            task: task.clone(),
            owner: allocation.owner.clone(),
            role: allocation.role.clone(),
            agent: entry.agent.clone(),
            resources: allocation.resources.clone(),
            gang: allocation.gang,
            started_at_ms,
            end,
        };
        self.tasks.get_mut(task).into_iter().for_each(|entry| entry.started = Some(started_at_ms));
        self.demand.run_times.learn(&record);
        self.tasks.records.push(record);
    }
}
