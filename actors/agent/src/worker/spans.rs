//! The spans of launches: from their admission, through the launcher's timings, to their exit.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use bus_schema::AgentName;
use bus_schema::internal::{Launch, LaunchId, Status};
use bus_schema::task::TaskResult;
use bus_schema::v1::TaskState;
use tender_host::Timing;
use tender_launcher::{Event, LaunchState, Outcome};
use tender_runtime::trace::{self, Context, Span};
use tracing::debug;

use crate::core::{Record, Saved};

enum Stage {
    /// `wait` is over when the launcher is asked.
    Launching {
        launch: Span,
        wait: Span,
    },
    Running,
    /// An earlier life of the agent took the launch, at this time.
    Recovered(SystemTime),
}

struct Traced {
    stage: Stage,
    /// The one that the task knows as its `TRACEPARENT`.
    run: Span,
}

/// Shared by the worker and the thread that listens to the launcher. It holds only live launches that
/// have a trace, and the core bounds those.
#[derive(Clone, Default)]
pub(super) struct Spans(Arc<Mutex<BTreeMap<LaunchId, Traced>>>);

fn spans_of(id: LaunchId, parent: Option<Context>) -> (Span, Span) {
    let launch = Span::start("agent.launch", parent).keyed(id);
    let run = Span::start("task.run", launch.context()).keyed(id);
    (launch, run)
}

impl Spans {
    pub(super) fn recover(saved: &Saved) -> Self {
        let traced = saved.records().filter_map(|record| {
            let Record::Intent { allocation, at, traceparent, .. } = record else { return None };
            let (_, run) =
                spans_of(allocation.launch, Some(Context::parse(traceparent.as_ref()?)?));
            Some((
                allocation.launch,
                Traced { stage: Stage::Recovered(trace::wall_time(*at)), run },
            ))
        });
        Self(Arc::new(Mutex::new(traced.collect())))
    }

    /// Gives the launch the `traceparent` that its task is to see.
    pub(super) fn on_admitted(&self, launch: &mut Launch, agent: &AgentName) {
        let allocation = &launch.allocation;
        let (span, run) = spans_of(allocation.launch, Context::of(launch));
        let (id, task) = (allocation.launch, &allocation.task);
        debug!(%agent, launch = %id, %task, trace_id = span.trace_id(), "starting a task");
        launch.traceparent = run.traceparent();
        if launch.traceparent.is_some() {
            let wait = if launch.process.image.is_some() { "image.pull" } else { "agent.journal" };
            let wait = Span::start(wait, span.context());
            let launch = span.about(allocation).text("tender.agent", agent);
            self.lock().insert(id, Traced { stage: Stage::Launching { launch, wait }, run });
        }
    }

    /// Returns whether the launcher should time what it does.
    pub(super) fn on_handed_over(&self, id: LaunchId) -> bool {
        let mut all = self.lock();
        let Some(Stage::Launching { launch, wait }) = all.get_mut(&id).map(|it| &mut it.stage)
        else {
            return false;
        };
        std::mem::take(wait).end();
        launch.is_recorded()
    }

    pub(super) fn on_event(&self, event: &Event) {
        let (Event::Started { id, .. } | Event::Ended { id, .. }) = event else { return };
        let Ok(id) = id.as_str().parse() else { return };
        match event {
            Event::Started { pid, timings, .. } => self.on_started(id, Some(*pid), timings),
            Event::Ended { ending, .. } => self.on_steps(id, &ending.timings),
            _ => {}
        }
    }

    /// The news of a start may have been lost with an earlier connection.
    pub(super) fn on_snapshot(&self, id: LaunchId, state: &LaunchState) {
        match state {
            LaunchState::Running { .. } | LaunchState::Stuck { .. } => {
                self.on_started(id, None, &[])
            }
            LaunchState::Ended(ending) if matches!(ending.outcome, Outcome::Exited { .. }) => {
                self.on_started(id, None, &[])
            }
            LaunchState::Starting | LaunchState::Ended(_) => {}
        }
    }

    fn on_steps(&self, id: LaunchId, timings: &[Timing]) {
        let all = self.lock();
        let Some(Stage::Launching { launch, .. }) = all.get(&id).map(|it| &it.stage) else {
            return;
        };
        for timing in timings {
            let span = Span::start(timing.name.clone(), launch.context()).since(timing.start());
            span.failed_if(timing.failed.then_some("failed")).end_at(timing.end());
        }
    }

    fn on_started(&self, id: LaunchId, pid: Option<u32>, timings: &[Timing]) {
        self.on_steps(id, timings);
        let mut all = self.lock();
        let is_launching = |it: &&mut Traced| matches!(it.stage, Stage::Launching { .. });
        let Some(Traced { stage, run }) = all.get_mut(&id).filter(is_launching) else { return };
        if let Stage::Launching { launch, .. } = std::mem::replace(stage, Stage::Running) {
            let at = timings.last().map_or_else(SystemTime::now, Timing::end);
            launch.end_at(at);
            *run = std::mem::take(run).since(at).number("process.pid", pid);
        }
    }

    pub(super) fn on_ended(&self, status: &Status, agent: &AgentName) {
        let Status { allocation, result: TaskResult { state, reason, run_secs, .. }, .. } = status;
        let traced = self.lock().remove(&allocation.launch);
        let (launch, task) = (allocation.launch, &allocation.task);
        debug!(
            %agent, %launch, %task, %state,
            reason = reason.as_ref().map(|reason| reason.as_str()),
            trace_id = traced.as_ref().and_then(|traced| traced.run.trace_id()),
            "a task has ended"
        );
        let Some(Traced { stage, run }) = traced else { return };
        let failure = reason.as_ref().filter(|_| *state != TaskState::Finished);
        let judged = |span: Span| span.text("tender.task.state", state).failed_if(failure);
        let (run, end) = match stage {
            Stage::Launching { launch, wait } => {
                wait.failed_if(failure).end();
                return judged(launch).end();
            }
            Stage::Running => (run, None),
            Stage::Recovered(since) => {
                let end = run_secs.and_then(|run| since.checked_add(Duration::from(run)));
                (run.since(since), end)
            }
        };
        judged(run.about(allocation).text("tender.agent", agent))
            .number("process.exit.code", status.result.exit_code)
            .number("tender.task.signal", status.result.signal)
            .end_at(end.unwrap_or_else(SystemTime::now));
    }

    pub(super) fn trace_id(&self, id: LaunchId) -> Option<String> {
        self.lock().get(&id)?.run.trace_id()
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<LaunchId, Traced>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
