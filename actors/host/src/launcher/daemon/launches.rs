//! Every launch that the launcher knows, and what each request, exit and timer does to them.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use super::child::Child;
use super::handshake::{Handshake, Report};
use super::plan::{Inheritance, Plan};
use super::sys::Reaped;
use super::task::{Leaders, Task};
use super::{relay, stdio};
use crate::cgroup::{Root, TaskCgroup};
use crate::launcher::wire::Known;
use crate::launcher::{
    Config, Ending, Event, LaunchId, LaunchSpec, LaunchState, Outcome, TaskFiles, Usage,
};
use crate::steps::Stopwatch;
use crate::{Step, StepError};

/// Live ones and unreleased ended ones together.
const MAX_LAUNCHES: usize = 32_768;
/// For clients, cached device filters and the launch in hand.
const SPARE_DESCRIPTORS: u64 = 128;

pub(super) struct Launches {
    config: Config,
    /// `None` when running unisolated.
    root: Option<Root>,
    inheritance: Inheritance,
    live: BTreeMap<LaunchId, Task>,
    ended: BTreeMap<LaunchId, Ending>,
    /// The only descriptor that a running launch costs, and only until its exec.
    handshakes: BTreeMap<LaunchId, Handshake>,
    /// Of timed launches, until their start or end is announced.
    steps: BTreeMap<LaunchId, Vec<Step>>,
    leaders: Leaders,
    /// By pid, until they are reaped.
    relays: BTreeMap<u32, LaunchId>,
    checks: BTreeSet<(Instant, LaunchId)>,
    closing: bool,
    /// The server drains this at every turn.
    pub events: Vec<Event>,
}

impl Launches {
    /// Starts with whatever a dead launcher left in the root's cgroups.
    pub fn adopting(
        config: Config,
        root: Option<Root>,
        inheritance: Inheritance,
    ) -> Result<Self, StepError> {
        let survivors = root.as_ref().map_or(Ok(Vec::new()), Root::survivors)?;
        let mut launches = Self {
            config,
            root,
            inheritance,
            live: BTreeMap::new(),
            ended: BTreeMap::new(),
            handshakes: BTreeMap::new(),
            steps: BTreeMap::new(),
            leaders: Leaders::new(),
            relays: BTreeMap::new(),
            checks: BTreeSet::new(),
            closing: false,
            events: Vec::new(),
        };
        for (name, cgroup) in survivors {
            let id = LaunchId::new(name)?;
            let pid = launches.config.files(&id).recorded_pid();
            let pid = launches.or_warn(&id, pid);
            launches.live.insert(id.clone(), Task::adopted(cgroup, pid));
            launches.advance(&id);
        }
        Ok(launches)
    }

    pub fn snapshot(&self) -> Vec<Known> {
        let ids = self.live.keys().chain(self.ended.keys());
        ids.filter_map(|id| Some((id.clone(), self.state(id)?))).collect()
    }

    pub fn on_launch(&mut self, spec: &LaunchSpec) {
        let id = &spec.id;
        if self.state(id).is_some() {
            return self.announce(id);
        }
        if let Some(cause) = self.reason_to_refuse() {
            let outcome = Outcome::SetupFailed(StepError::new("take on another launch", cause));
            let ending = self.ending(id, outcome, Usage::default(), None);
            return self.events.push(Event::Ended { id: id.clone(), ending });
        }
        let files = self.config.files(id);
        let cgroup = self.root.as_ref().map(|root| root.task(id.as_str()));
        let mut watch = Stopwatch::start(spec.options.timed);
        let spawned = match files.claim() {
            Ok(true) => {
                self.spawn(spec, &files, cgroup.as_ref(), &mut watch).map_err(Outcome::SetupFailed)
            }
            Ok(false) => Err(Outcome::ExitUnknown),
            Err(error) => Err(Outcome::SetupFailed(error)),
        };
        if spec.options.timed {
            self.steps.insert(id.clone(), watch.steps);
        }
        let task = match spawned {
            Ok((pid, handshake)) => {
                self.or_warn(id, files.record_pid(pid));
                self.leaders.insert(pid, id.clone());
                self.handshakes.insert(id.clone(), handshake);
                Task::new(cgroup, Some(pid))
            }
            Err(outcome) => Task::unborn(cgroup, outcome),
        };
        self.live.insert(id.clone(), task);
        self.advance(id);
    }

    pub fn on_kill(&mut self, id: &LaunchId, grace: Duration) {
        let Some(task) = self.live.get_mut(id) else { return self.announce(id) };
        let signalled = task.on_kill(Instant::now(), grace);
        self.or_warn(id, signalled);
        self.or_warn(id, relay::announce_termination(&self.config.files(id)));
        self.advance(id);
    }

    pub fn on_release(&mut self, id: &LaunchId) {
        if self.ended.remove(id).is_none() && self.live.contains_key(id) {
            self.warn(format!("launch {id} cannot be released, because it has not ended"));
        }
    }

    pub fn on_shutdown(&mut self) {
        self.closing = true;
        for id in self.live.keys().cloned().collect::<Vec<_>>() {
            self.on_kill(&id, Duration::ZERO);
        }
    }

    pub fn on_handshake_closed(&mut self, id: &LaunchId) {
        let (Some(handshake), Some(task)) = (self.handshakes.remove(id), self.live.get_mut(id))
        else {
            return;
        };
        let before = task.state();
        let report = handshake.finish_timed(self.steps.get_mut(id).unwrap_or(&mut Vec::new()));
        task.on_report(report.unwrap_or_else(|error| Report::Failed(Outcome::SetupFailed(error))));
        if task.state() != before {
            self.announce(id);
        }
    }

    pub fn on_reaped(&mut self, reaped: Reaped) {
        if let Some(id) = self.relays.remove(&reaped.pid) {
            if reaped.outcome != (Outcome::Exited { code: 0 }) {
                self.warn(format!("launch {id}: its relay ended as {:?}", reaped.outcome));
            }
            return self.advance(&id);
        }
        // Anything else is an orphan that came to us as subreaper.
        let Some(id) = self.leaders.get(&reaped.pid).cloned() else { return };
        self.on_handshake_closed(&id);
        if let Some(task) = self.live.get_mut(&id) {
            task.on_reaped(reaped);
        }
        self.advance(&id);
    }

    pub fn on_time(&mut self, now: Instant) {
        let due = self.checks.iter().take_while(|(at, _)| *at <= now);
        for id in due.map(|(_, id)| id.clone()).collect::<Vec<_>>() {
            self.advance(&id);
        }
    }

    pub fn next_check(&self) -> Option<Instant> {
        self.checks.first().map(|(at, _)| *at)
    }

    pub fn handshakes(&self) -> impl Iterator<Item = (&LaunchId, BorrowedFd<'_>)> {
        self.handshakes.iter().map(|(id, handshake)| (id, handshake.as_fd()))
    }

    /// A shutdown has killed everything that can be killed.
    pub fn is_finished(&self) -> bool {
        self.closing && self.live.values().all(Task::is_stuck)
    }

    pub fn remove_root(&mut self) -> Result<(), StepError> {
        self.root.take().map_or(Ok(()), Root::remove)
    }

    pub fn warn(&mut self, message: String) {
        self.events.push(Event::Warning { message });
    }

    fn reason_to_refuse(&self) -> Option<String> {
        let (_, open_files) = self.inheritance.open_files;
        let starting = self.handshakes.len() as u64;
        if self.closing {
            Some("the launcher is shutting down".into())
        } else if self.live.len() + self.ended.len() >= MAX_LAUNCHES {
            Some(format!("the launcher already holds {MAX_LAUNCHES} launches"))
        } else if starting > open_files.saturating_sub(SPARE_DESCRIPTORS) {
            Some(format!(
                "{starting} tasks are still starting; raise the limit of {open_files} open files"
            ))
        } else {
            None
        }
    }

    fn spawn(
        &mut self,
        spec: &LaunchSpec,
        files: &TaskFiles,
        cgroup: Option<&TaskCgroup>,
        watch: &mut Stopwatch,
    ) -> Result<(u32, Handshake), StepError> {
        let (plan, options) = (Plan::new(spec, files)?, &spec.options);
        let output = watch.lap("sandbox.create", files.populate(plan.user.as_ref()))?;
        if let (Some(root), Some(cgroup)) = (&mut self.root, cgroup) {
            root.confine(cgroup, spec.limits, &spec.gpu_minors, &options.extra_devices, watch)?;
        }
        let (stdio, ends) = stdio::connect(options.stdin, options.pty, plan.user.as_ref())?;
        let inheritance = &self.inheritance;
        let task = relay::Task { spec, plan: &plan, files, cgroup, inheritance };
        self.relays
            .insert(watch.lap("relay.start", relay::spawn(task, ends, output))?, spec.id.clone());
        Child { plan: &plan, stdio: &stdio, cgroup, inheritance }.spawn()
    }

    fn advance(&mut self, id: &LaunchId) {
        let Some(task) = self.live.get_mut(id) else { return };
        if let Some(at) = task.check_at.take() {
            self.checks.remove(&(at, id.clone()));
        }
        let (now, was_stuck, mut problems) = (Instant::now(), task.is_stuck(), Vec::new());
        let result = task.advance(now, &self.config.files(id), &self.leaders, &mut problems);
        if result.is_none() {
            problems.extend(task.check_stuck(now, self.config.stuck_after, &self.leaders).err());
            task.check_at = task.next_check(now);
            self.checks.extend(task.check_at.map(|at| (at, id.clone())));
        }
        let (pid, newly_stuck) = (task.pid, task.is_stuck() && !was_stuck);
        let run_time = task.run_time();
        // Retries meet the same problem again and again.
        if !problems.is_empty() && !std::mem::replace(&mut task.warned, true) {
            problems.into_iter().for_each(|problem| self.or_warn(id, Err(problem)));
        }
        if let Some((outcome, usage)) = result {
            self.live.remove(id);
            if let Some(pid) = pid.filter(|pid| self.leaders.get(pid) == Some(id)) {
                self.leaders.remove(&pid);
            }
            let ending = self.ending(id, outcome, usage, run_time);
            self.ended.insert(id.clone(), ending);
            self.announce(id);
        } else if newly_stuck {
            self.announce(id);
        }
    }

    fn ending(
        &mut self,
        id: &LaunchId,
        outcome: Outcome,
        usage: Usage,
        run_time: Option<Duration>,
    ) -> Ending {
        let files = self.config.files(id);
        let (stdout_bytes, stderr_bytes) = self.or_warn(id, files.sizes());
        let stderr_tail = self.or_warn(id, files.tail());
        let steps = self.steps.remove(id).unwrap_or_default();
        Ending { outcome, usage, run_time, stdout_bytes, stderr_bytes, stderr_tail, steps }
    }

    fn state(&self, id: &LaunchId) -> Option<LaunchState> {
        let ended = || self.ended.get(id).cloned().map(LaunchState::Ended);
        self.live.get(id).map(Task::state).or_else(ended)
    }

    fn announce(&mut self, id: &LaunchId) {
        let (state, id) = (self.state(id), id.clone());
        self.events.push(match state {
            Some(LaunchState::Starting) => return,
            Some(LaunchState::Running { pid }) => {
                Event::Started { steps: self.steps.remove(&id).unwrap_or_default(), id, pid }
            }
            Some(LaunchState::Stuck { pids }) => Event::Stuck { id, pids },
            Some(LaunchState::Ended(ending)) => Event::Ended { id, ending },
            None => Event::NotFound { id },
        });
    }

    /// For failures that must not change how a launch ends.
    fn or_warn<T: Default>(&mut self, id: &LaunchId, result: Result<T, StepError>) -> T {
        result.unwrap_or_else(|error| {
            self.warn(format!("launch {id}: {error}"));
            T::default()
        })
    }
}
