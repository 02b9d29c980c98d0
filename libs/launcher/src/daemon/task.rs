//! One live launch, from its fork until nothing of it is left.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use tender_host::cgroup::{Root, TaskCgroup};
use tender_host::{HostError, process};

use super::handshake::Report;
use super::relay::{self, Farewell};
use super::sys::Reaped;
use super::tmpdir::Removal;
use crate::{LaunchId, LaunchState, Outcome, Usage};

const FASTEST_CHECK: Duration = Duration::from_millis(1);
const SLOWEST_CHECK: Duration = Duration::from_millis(250);
const LONGEST_GRACE: Duration = Duration::from_secs(7 * 24 * 3600);
/// For a task whose own grace only an earlier launcher knew.
const ADOPTED_GRACE: Duration = Duration::from_secs(60);
const MAX_STUCK_PIDS: usize = 32;

/// Live launches by the pid of their first process, which is also their session.
pub(super) type Leaders = BTreeMap<u32, LaunchId>;

enum Stop {
    NotAsked,
    Grace { until: Instant },
    Killing { since: Instant },
    Stuck { pids: Vec<u32> },
}

pub(super) struct Task {
    /// `None` when running unisolated.
    cgroup: Option<TaskCgroup>,
    pub pid: Option<u32>,
    /// Another launcher forked it, so its end brings no SIGCHLD and its pid proves nothing.
    adopted: bool,
    started: bool,
    /// Why the command never ran, which says more than the wait status that follows.
    failure: Option<Outcome>,
    /// Set once the first process is gone.
    outcome: Option<Outcome>,
    usage: Usage,
    measured: bool,
    born: Instant,
    /// Set once its processes and cgroup are gone, and only its relay is left.
    cleared: Option<(Instant, Farewell)>,
    tmpdir: Removal,
    stop: Stop,
    /// What it gets when the launcher is stopped.
    pub grace: Duration,
    /// It was still running then.
    pub is_shut_down: bool,
    /// Of its time limit, until that has been enforced.
    pub deadline: Option<Instant>,
    pub timed_out: bool,
    /// Its last output may be slow to go, and nobody has asked for its end.
    relay_may_linger: bool,
    /// Its relay failed, with whatever output it had.
    pub lost_relay: bool,
    pub check_at: Option<Instant>,
    pub warned: bool,
}

impl Task {
    pub fn new(cgroup: Option<TaskCgroup>, pid: Option<u32>) -> Self {
        Self {
            cgroup,
            pid,
            adopted: false,
            started: false,
            failure: None,
            outcome: None,
            usage: Usage::default(),
            measured: false,
            born: Instant::now(),
            cleared: None,
            tmpdir: Removal::default(),
            stop: Stop::NotAsked,
            grace: Duration::ZERO,
            is_shut_down: false,
            deadline: None,
            timed_out: false,
            relay_may_linger: true,
            lost_relay: false,
            check_at: None,
            warned: false,
        }
    }

    /// It has no process, but may have part of a cgroup to remove.
    pub fn unborn(cgroup: Option<TaskCgroup>, outcome: Outcome) -> Self {
        Self { outcome: Some(outcome), ..Self::new(cgroup, None) }
    }

    pub fn adopted(cgroup: TaskCgroup) -> Self {
        Self { adopted: true, started: true, grace: ADOPTED_GRACE, ..Self::new(Some(cgroup), None) }
    }

    /// Its process may exist, but nothing will tell us how it ends, so whatever there is gets killed.
    pub fn on_lost_sight(&mut self) {
        self.outcome.get_or_insert(Outcome::ExitUnknown);
    }

    /// No process was created.
    pub fn on_unborn(&mut self) {
        self.outcome = Some(self.failure.take().unwrap_or(Outcome::ExitUnknown));
    }

    pub fn state(&self) -> LaunchState {
        match &self.stop {
            Stop::Stuck { pids } => LaunchState::Stuck { pids: pids.clone() },
            _ if self.started => LaunchState::Running { pid: self.pid.unwrap_or(0) },
            _ => LaunchState::Starting,
        }
    }

    pub fn is_stuck(&self) -> bool {
        matches!(self.stop, Stop::Stuck { .. })
    }

    pub fn run_time(&self) -> Option<Duration> {
        let (end, _) = self.cleared.as_ref().filter(|_| self.started && !self.adopted)?;
        Some(*end - self.born)
    }

    pub fn on_report(&mut self, report: Report) {
        match report {
            // A process that we kill in the middle of exec closes the pipe just as success does.
            Report::Executed => self.started = matches!(self.stop, Stop::NotAsked),
            Report::Failed(failure) => self.failure = Some(failure),
            Report::DiedEarly => {}
        }
    }

    pub fn on_reaped(&mut self, reaped: Reaped) {
        if self.outcome.is_none() {
            self.outcome = Some(self.failure.take().unwrap_or(reaped.outcome));
            self.usage = reaped.usage;
        }
    }

    /// A service manager signals everyone at once, so the task may have died of that a moment ago.
    pub fn on_shutdown(&mut self) {
        let is_by_sigterm = |outcome: &Outcome| match *outcome {
            Outcome::Signaled { signal } => signal == libc::SIGTERM,
            Outcome::Exited { code } => code == 128 + libc::SIGTERM,
            _ => false,
        };
        self.is_shut_down |= self.outcome.as_ref().is_none_or(is_by_sigterm);
    }

    /// Tells once that it must be stopped for its time limit.
    pub fn reaches_limit(&mut self, now: Instant) -> bool {
        let is_due = self.deadline.take_if(|deadline| *deadline <= now).is_some()
            && self.outcome.is_none()
            && matches!(self.stop, Stop::NotAsked);
        self.timed_out |= is_due;
        is_due
    }

    pub fn on_kill(
        &mut self,
        now: Instant,
        grace: Duration,
        has_sigterm: bool,
    ) -> Result<(), HostError> {
        let until = now + grace.min(LONGEST_GRACE);
        self.relay_may_linger = false;
        match self.stop {
            // Before exec there is nothing that could use the grace.
            Stop::NotAsked if grace.is_zero() || !self.started => {
                self.stop = Stop::Killing { since: now };
            }
            Stop::NotAsked => {
                self.stop = Stop::Grace { until };
                let term = (!has_sigterm).then_some(Signal::SIGTERM);
                // A stopped process runs no handler until it is continued.
                return self.signal(term.into_iter().chain([Signal::SIGCONT]));
            }
            Stop::Grace { until: earlier } => self.stop = Stop::Grace { until: until.min(earlier) },
            Stop::Killing { .. } | Stop::Stuck { .. } => {}
        }
        Ok(())
    }

    /// Takes the next step towards the end. Returns the result once nothing of the task is left.
    pub fn advance(
        &mut self,
        now: Instant,
        relay: relay::Handle,
        tmpdir: &Path,
        root: Option<&mut Root>,
        leaders: &Leaders,
        problems: &mut Vec<HostError>,
    ) -> Option<(Outcome, Usage)> {
        let mut note = |result: Result<(), HostError>| problems.extend(result.err());
        if self.adopted && self.outcome.is_none() {
            // Its relay may record the pid only now, on seeing that the last launcher has gone.
            if self.pid.is_none() {
                note(relay.files.recorded_pid().map(|pid| self.pid = pid));
            }
            note(self.look_for_adopted_leader());
        }
        match self.stop {
            Stop::NotAsked if self.outcome.is_some() => self.stop = Stop::Killing { since: now },
            Stop::Grace { until } if now >= until => self.stop = Stop::Killing { since: now },
            _ => {}
        }
        if self.outcome.is_some() && self.cleared.is_none() {
            match self.clear_away(now, root, leaders, &mut note) {
                Ok(true) => self.cleared = Some((now, Farewell::new(now))),
                other => note(other.map(drop)),
            }
        }
        if let Some((since, farewell)) = &mut self.cleared {
            match self.tmpdir.is_over(tmpdir, now - *since) {
                Ok(false) => return None,
                other => note(other.map(drop)),
            }
            match farewell.is_done(now, relay, self.relay_may_linger) {
                Ok(false) => return None,
                Ok(true) => {}
                Err(error) => {
                    self.lost_relay = true;
                    note(Err(error));
                }
            }
            return self.outcome.take().map(|outcome| (outcome, self.usage));
        }
        if matches!(self.stop, Stop::Killing { .. } | Stop::Stuck { .. }) {
            note(self.kill(leaders));
        }
        None
    }

    /// Gives up waiting, though not trying, once SIGKILL has had `patience` to work.
    pub fn check_stuck(
        &mut self,
        now: Instant,
        patience: Duration,
        leaders: &Leaders,
    ) -> Result<(), HostError> {
        let is_overdue = matches!(self.stop, Stop::Killing { since } if now - since >= patience);
        if is_overdue && self.cleared.is_none() {
            self.stop = Stop::Stuck { pids: Vec::new() };
            let mut pids = self.members(leaders)?;
            pids.truncate(MAX_STUCK_PIDS);
            self.stop = Stop::Stuck { pids };
        }
        Ok(())
    }

    /// `None` while only a signal or a request can change anything.
    pub fn next_check(&self, now: Instant) -> Option<Instant> {
        let must_poll = self.adopted || self.outcome.is_some();
        match self.stop {
            Stop::NotAsked => must_poll.then(|| now + SLOWEST_CHECK).or(self.deadline),
            Stop::Grace { until } if must_poll => Some(until.min(now + SLOWEST_CHECK / 5)),
            Stop::Grace { until } => Some(until),
            Stop::Killing { since } => {
                Some(now + (now - since).clamp(FASTEST_CHECK, SLOWEST_CHECK))
            }
            Stop::Stuck { .. } => Some(now + SLOWEST_CHECK),
        }
    }

    fn look_for_adopted_leader(&mut self) -> Result<(), HostError> {
        let members = self.members(&Leaders::new())?;
        if self.pid.map_or(members.is_empty(), |pid| !members.contains(&pid)) {
            self.outcome = Some(Outcome::ExitUnknown);
        }
        Ok(())
    }

    fn clear_away(
        &mut self,
        now: Instant,
        root: Option<&mut Root>,
        leaders: &Leaders,
        note: &mut impl FnMut(Result<(), HostError>),
    ) -> Result<bool, HostError> {
        let Some(cgroup) = &self.cgroup else { return Ok(self.members(leaders)?.is_empty()) };
        if !cgroup.is_empty()? {
            return Ok(false);
        }
        // Only once, because a removal that stops half way takes some of the counters with it.
        if !std::mem::replace(&mut self.measured, true) {
            note(cgroup.usage().map(|usage| {
                self.usage = Usage {
                    peak_memory_bytes: usage.peak_memory_bytes.or(self.usage.peak_memory_bytes),
                    cpu_time: usage.cpu_time.or(self.usage.cpu_time),
                    ..usage
                };
            }));
            // Only the cgroup of a task that we started is sure to be whole, and in our root.
            if let Some(root) = root.filter(|_| self.started && !self.adopted)
                && root.retire(cgroup, now)?
            {
                return Ok(true);
            }
        }
        cgroup.remove()
    }

    /// Our own child that we have not reaped, so its pid cannot have been reused.
    fn live_leader(&self) -> Option<u32> {
        self.pid.filter(|_| !self.adopted && self.outcome.is_none())
    }

    fn signal(&self, mut signals: impl Iterator<Item = Signal>) -> Result<(), HostError> {
        let members = match (&self.cgroup, self.live_leader()) {
            (Some(cgroup), _) => cgroup.members()?,
            (None, Some(leader)) => process::family(leader)?,
            (None, None) => Vec::new(),
        };
        signals
            .try_for_each(|signal| members.iter().try_for_each(|&pid| process::signal(pid, signal)))
    }

    fn kill(&self, leaders: &Leaders) -> Result<(), HostError> {
        let kill = |pid| process::signal(pid, Signal::SIGKILL);
        match &self.cgroup {
            // On v1 a very young leader has not joined its cgroups yet.
            Some(cgroup) => self.live_leader().map_or(Ok(()), kill).and(cgroup.kill()),
            None => self.members(leaders)?.into_iter().try_for_each(kill),
        }
    }

    /// Without a cgroup this is the top of what is left: each generation that is killed hands the
    /// next to the launcher. An orphan in no live task's session counts for every ended task.
    fn members(&self, leaders: &Leaders) -> Result<Vec<u32>, HostError> {
        let pid = match (&self.cgroup, self.pid) {
            (Some(cgroup), _) => return cgroup.members(),
            (None, None) => return Ok(Vec::new()),
            (None, Some(pid)) if self.outcome.is_none() => return Ok(vec![pid]),
            (None, Some(pid)) => pid,
        };
        let mut orphans = Vec::new();
        for child in process::children()?.into_iter().filter(|child| !leaders.contains_key(child)) {
            let session = process::session_of(child)?;
            let is_relay = session == std::process::id();
            if !is_relay && (session == pid || !leaders.contains_key(&session)) {
                orphans.push(child);
            }
        }
        Ok(orphans)
    }
}
