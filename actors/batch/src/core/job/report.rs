//! What is told of a job.

use std::collections::BTreeSet;
use std::ops::Bound::{Excluded, Unbounded};

use bus_schema::Seconds;
use bus_schema::internal::Time;
use bus_schema::v1::{
    Cause, JobReason, JobRow, JobState, JobStatus, JobTasks, PlacedTask, TaskCounts, Usage,
};
use tender_runtime::trace::Context;

use super::{Job, Live};
use crate::core::archive::Rights;
use crate::core::usage;

const CANCELLED_EXIT_CODE: u8 = 130;
const INCOMPLETE_EXIT_CODE: u8 = 125;
const AGENTS_NAMED: usize = 8;
const TASKS_PER_PAGE: usize = 2048;

impl Job {
    /// Whatever runs after it may well read the output that it has lost.
    pub fn state_for_dependants(&self) -> JobState {
        match self.outcome() {
            (_, Some(INCOMPLETE_EXIT_CODE)) => JobState::Failed,
            (state, _) => state,
        }
    }

    /// With its exit code, once it has ended.
    pub fn outcome(&self) -> (JobState, Option<u8>) {
        match (self.ended_at, self.failures.exit_code()) {
            (None, _) if self.live.is_empty() || self.started_at.is_none() => {
                (JobState::Queued, None)
            }
            (None, _) => (JobState::Running, None),
            _ if self.cancelled => (JobState::Cancelled, Some(CANCELLED_EXIT_CODE)),
            (_, Some(code)) => (JobState::Failed, Some(code)),
            _ if self.finished < self.total => (JobState::Cancelled, Some(CANCELLED_EXIT_CODE)),
            _ if self.incomplete.is_some() => (JobState::Finished, Some(INCOMPLETE_EXIT_CODE)),
            (_, None) => (JobState::Finished, Some(0)),
        }
    }

    /// When each running attempt started, and what it has held since.
    pub fn running_use(&self, now: Time) -> impl Iterator<Item = (Time, Usage)> {
        self.live.values().filter_map(move |live| {
            let since = live.started_at?;
            let mut held =
                usage::held(&self.submission.spec.resources, live.gpu_share, now.since(since));
            held.gpu_idle_secs = live.gpu_idle.unwrap_or_default().min(held.gpu_secs);
            Some((since, held))
        })
    }

    pub fn row(&self, now: Time) -> JobRow {
        let (state, exit_code) = self.outcome();
        let spec = &self.submission.spec;
        let mut row = JobRow::new(self.id, state, self.submission.user.clone(), self.role());
        (row.gpu_mem_mib, row.mig) = (spec.gpu_mem_mib, spec.mig.clone());
        row.name = spec.name.clone().unwrap_or_default();
        row.resources = spec.resources.clone();
        row.gang = self.is_gang();
        row.tasks = self.counts();
        row.submitted_at_ms = self.submitted_at.0;
        row.started_at_ms = self.started_at.map(|at| at.0);
        row.ended_at_ms = self.ended_at.map(|at| at.0);
        row.exit_code = exit_code;
        row.priority = spec.priority;
        row.usage = self.usage;
        self.running_use(now).for_each(|(_, held)| usage::add(&mut row.usage, &held));
        row.held = self.held_by.is_some() && self.ended_at.is_none();
        row.waits_for = self.own_obstacle(now);
        row.idle_secs = self.idle_for(now);
        row.stalled_secs = self.stall().map(|stall| stall.secs);
        let ended = if self.ended_at.is_some() { self.total as usize } else { 0 };
        let live = self.live.values().filter_map(|it| it.agent.as_ref());
        let agents: BTreeSet<_> = live.chain(self.chronicle.last_agents(ended)).collect();
        row.agents = agents.into_iter().take(AGENTS_NAMED).cloned().collect();
        let given = self.live.values().find_map(Live::longest_limit);
        row.time_limit_secs = spec.time_limit_secs.or(given);
        row.time_left_secs = self.live.values().filter_map(|live| time_left(live, now)).min();
        row.on_end_of = self.submission.on_end_of;
        row.array = spec.array.is_some();
        row.labels.clone_from(&spec.labels);
        row.failure = self.failures.lowest().and_then(|it| it.reason.clone());
        let incomplete = self.incomplete.clone().map(|message| (JobReason::Incomplete, message));
        if let Some((reason, message)) = self.cancellation.clone().or(incomplete) {
            row.reason = Some(reason);
            row.message = message;
        }
        row
    }

    /// What stands in its way, of the things that are its own.
    fn own_obstacle(&self, now: Time) -> Option<Cause> {
        Some(match self.queued() {
            _ if self.live.values().any(|live| live.is_unreachable) => Cause::Unreachable,
            0 => return None,
            _ if self.held_by.is_some() => Cause::JobHeld,
            _ if self.is_deferred && self.submission.spec.begin_at_ms > Some(now.0) => {
                Cause::BeginTime
            }
            _ if self.is_deferred => Cause::Dependency,
            _ if self.launchable() == 0 => Cause::ArrayLimit,
            _ => return None,
        })
    }

    pub fn is_open_to(&self, asker: &Rights) -> bool {
        asker.may_see(&self.submission.user, self.submission.user_since)
    }

    pub fn tasks(&self, row: JobRow, after: Option<u32>) -> JobTasks {
        let mut tasks = JobTasks::new(row);
        tasks.array.clone_from(&self.submission.spec.array);
        let waiting: BTreeSet<_> = self.waiting_ahead().collect();
        let queued = self.again.keys().copied().chain(self.untried.skipping(self.taken));
        let queued = queued.take(self.queued() as usize);
        tasks.queued = waiting.iter().copied().chain(queued).collect();
        let rest = self.live.range((after.map_or(Unbounded, Excluded), Unbounded));
        let mut rest = rest.filter(|(index, _)| !waiting.contains(index));
        for (&index, live) in rest.by_ref().take(TASKS_PER_PAGE) {
            let mut task = PlacedTask::new(index, live.tries.attempt());
            task.agent.clone_from(&live.agent);
            task.launch.clone_from(&live.launch);
            task.started_at_ms = live.started_at.map(|at| at.0);
            task.time_limit_secs = live.time_limit;
            tasks.placed.push(task);
        }
        tasks.more = rest.next().is_some();
        tasks
    }

    /// All that its owner may know, less what is not asked for.
    pub fn status(&self, row: JobRow, with_spec: bool, with_history: bool) -> JobStatus {
        let mut status = JobStatus::new(row);
        status.spec = with_spec.then(|| self.submission.spec.clone());
        if let Some(spec) = &mut status.spec {
            (spec.env, spec.registry_auth) = (self.env.whole(), None);
        }
        status.failures = self.failures.list();
        if with_history {
            status.history.clone_from(&self.chronicle.events);
            status.attempts.clone_from(&self.chronicle.attempts);
            let context = self.submission.traceparent.as_deref().and_then(Context::parse);
            status.trace_id = context.map(Context::trace_id);
        }
        status
    }

    fn counts(&self) -> TaskCounts {
        let mut counts = TaskCounts::new();
        counts.total = self.total;
        let waiting = self.waiting_ahead().count();
        counts.queued = self.queued() + waiting as u64;
        counts.running = self.live.len().saturating_sub(waiting) as u64;
        counts.finished = self.finished;
        counts.failed = self.failed;
        counts.cancelled =
            self.total.saturating_sub(counts.queued + counts.running + self.finished + self.failed);
        counts
    }
}

/// By the limit that its agent is known to have, which counts from the launch.
fn time_left(live: &Live, now: Time) -> Option<Seconds> {
    Some((live.launched_at + live.time_limit?).since(now))
}
