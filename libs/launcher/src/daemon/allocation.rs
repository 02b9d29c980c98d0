//! One live allocation, from the start of its first step until nothing of it is left.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use tender_host::cgroup::TaskCgroup;
use tender_host::{HostError, Timing, process};

use super::relay::RelayExit;
use super::slots::{self, Lineage, Slot};
use super::step::Step;
use super::sys::Reaped;
use super::tmpdir::{Removal, Spare};
use crate::{LaunchId, LaunchState, Outcome, TaskFiles, Usage};

const FASTEST_CHECK: Duration = Duration::from_millis(1);
const SLOWEST_CHECK: Duration = Duration::from_millis(250);
const LONGEST_GRACE: Duration = Duration::from_secs(7 * 24 * 3600);
/// For a task whose own grace only an earlier launcher knew.
const ADOPTED_GRACE: Duration = Duration::from_secs(60);
const MAX_STUCK_PIDS: usize = 32;

/// Live launches by the pid of their first step, which is also their session.
pub(super) type Leaders = BTreeMap<u32, LaunchId>;

enum Stop {
    NotAsked,
    Grace { until: Instant },
    Killing { since: Instant },
    Stuck { pids: Vec<u32> },
}

enum FirstStep {
    Own(Step),
    /// Another launcher started it, so its end brings no SIGCHLD and its pid proves nothing.
    Adopted {
        pid: Option<u32>,
    },
    /// It could not be created.
    Missing,
}

pub(super) struct Allocation {
    /// `None` when running unisolated.
    cgroup: Option<TaskCgroup>,
    first: FirstStep,
    /// Set for as long as it may leave a slot, which only a brief task that succeeds does.
    pub lineage: Option<Lineage>,
    /// It asks for a warning signal, which its relay knows how to send.
    pub has_warning: bool,
    /// Its command has been executed.
    started: bool,
    /// Set once the first step is gone.
    outcome: Option<Outcome>,
    /// Of the phases before its first step, until they are reported.
    pub timings: Vec<Timing>,
    usage: Usage,
    measured: bool,
    born: Instant,
    /// Set once its processes and cgroup are gone, and only its relay is left.
    cleared: Option<(Instant, RelayExit)>,
    tmpdir: Removal,
    stop: Stop,
    /// What it gets when the launcher is stopped.
    pub grace: Duration,
    /// It was still running then.
    pub is_shut_down: bool,
    /// Of its time limit, until that has been enforced.
    pub deadline: Option<Instant>,
    pub timed_out: bool,
    /// Nobody has asked for its end, so its last output may take its time.
    is_left_alone: bool,
    /// Its relay is our child, and has not been reaped.
    pub has_own_relay: bool,
    /// A kill came before we knew its process, which may so have run for a moment.
    was_unborn_at_kill: bool,
    /// Its relay failed, with whatever output it had.
    pub lost_relay: bool,
    pub check_at: Option<Instant>,
    pub warned: bool,
}

impl Allocation {
    /// If its first step could not be started, it may still have part of a cgroup to remove.
    pub fn new(cgroup: Option<TaskCgroup>, first: Result<Step, Outcome>) -> Self {
        let (first, outcome) = match first {
            Ok(step) => (FirstStep::Own(step), None),
            Err(outcome) => (FirstStep::Missing, Some(outcome)),
        };
        Self {
            cgroup,
            first,
            lineage: None,
            has_warning: false,
            started: false,
            outcome,
            timings: Vec::new(),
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
            is_left_alone: true,
            has_own_relay: false,
            was_unborn_at_kill: false,
            lost_relay: false,
            check_at: None,
            warned: false,
        }
    }

    pub fn adopted(cgroup: TaskCgroup) -> Self {
        Self {
            first: FirstStep::Adopted { pid: None },
            started: true,
            outcome: None,
            grace: ADOPTED_GRACE,
            ..Self::new(Some(cgroup), Err(Outcome::ExitUnknown))
        }
    }

    /// Of its first step.
    pub fn pid(&self) -> Option<u32> {
        match &self.first {
            FirstStep::Own(step) => Some(step.pid).filter(|&pid| pid > 0),
            FirstStep::Adopted { pid } => *pid,
            FirstStep::Missing => None,
        }
    }

    fn is_adopted(&self) -> bool {
        matches!(self.first, FirstStep::Adopted { .. })
    }

    /// The first step, if it is our child and has not been reaped.
    fn live_step(&self) -> Option<&Step> {
        match &self.first {
            FirstStep::Own(step) if step.end().is_none() => Some(step),
            _ => None,
        }
    }

    /// As [`Step::handshake`].
    pub fn handshake(&self) -> Option<BorrowedFd<'_>> {
        self.live_step()?.handshake()
    }

    /// As [`RelayExit::answer`].
    pub fn relay_answer(&self) -> Option<BorrowedFd<'_>> {
        self.cleared.as_ref().filter(|_| matches!(self.tmpdir, Removal::Over))?.1.answer()
    }

    pub fn has_ended(&self) -> bool {
        self.outcome.is_some()
    }

    pub fn state(&self) -> LaunchState {
        match &self.stop {
            Stop::Stuck { pids } => LaunchState::Stuck { pids: pids.clone() },
            _ if self.started => LaunchState::Running { pid: self.pid().unwrap_or(0) },
            _ => LaunchState::Starting,
        }
    }

    pub fn is_stuck(&self) -> bool {
        matches!(self.stop, Stop::Stuck { .. })
    }

    pub fn run_time(&self) -> Option<Duration> {
        let (end, _) = self.cleared.as_ref().filter(|_| self.started && !self.is_adopted())?;
        Some(*end - self.born)
    }

    /// Tells once that its command has started.
    pub fn check_start(&mut self) -> bool {
        self.hear(Step::check_start)
    }

    /// Tells the same.
    pub fn on_reaped(&mut self, reaped: Reaped) -> bool {
        self.hear(|step| step.on_reaped(reaped))
    }

    fn hear(&mut self, news: impl FnOnce(&mut Step) -> bool) -> bool {
        let FirstStep::Own(step) = &mut self.first else { return false };
        if step.end().is_some() {
            return false;
        }
        // A process that we kill in the middle of exec closes the pipe just as success does.
        let has_started = news(step)
            && (self.was_unborn_at_kill
                || matches!(self.stop, Stop::NotAsked | Stop::Grace { .. }));
        self.timings.append(&mut step.timings);
        self.started |= has_started;
        if let Some((outcome, usage)) = step.end() {
            self.outcome = Some(outcome.clone());
            self.usage = usage;
        }
        has_started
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

    pub fn can_be_warned(&self) -> bool {
        self.has_warning && self.started && !self.lost_relay && matches!(self.stop, Stop::NotAsked)
    }

    pub fn on_kill(
        &mut self,
        now: Instant,
        grace: Duration,
        has_sigterm: bool,
    ) -> Result<(), HostError> {
        let until = now + grace.min(LONGEST_GRACE);
        self.is_left_alone = false;
        self.was_unborn_at_kill |= self.pid().is_none();
        let may_run = self.started || self.live_step().is_some_and(Step::is_at_exec);
        match self.stop {
            // Before exec there is nothing that could use the grace.
            Stop::NotAsked if grace.is_zero() || !may_run => {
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

    /// Moves it towards its end. Returns the result once nothing of the task is left.
    pub fn advance(
        &mut self,
        now: Instant,
        files: &TaskFiles,
        tmpdir: &Path,
        leaders: &Leaders,
        problems: &mut Vec<HostError>,
    ) -> Option<(Outcome, Usage)> {
        let mut note = |result: Result<(), HostError>| problems.extend(result.err());
        if self.outcome.is_none() {
            note(self.look_for_adopted_step(files));
        }
        match self.stop {
            Stop::NotAsked if self.outcome.is_some() => self.stop = Stop::Killing { since: now },
            Stop::Grace { until } if now >= until => self.stop = Stop::Killing { since: now },
            _ => {}
        }
        if self.outcome.is_some() && self.cleared.is_none() {
            match self.clear_away(leaders, &mut note) {
                Ok(true) => self.cleared = Some((now, RelayExit::new(now, self.lineage.as_mut()))),
                other => note(other.map(drop)),
            }
        }
        if let Some((since, relay)) = &mut self.cleared {
            if let (Some(lineage), Removal::NotBegun) = (&mut self.lineage, &self.tmpdir)
                && let Some(spare) = Spare::of(tmpdir, lineage.kind.user.as_ref())
            {
                (lineage.tmpdir, self.tmpdir) = (Some(spare), Removal::Over);
            }
            match self.tmpdir.is_over(tmpdir, now - *since) {
                Ok(false) => return None,
                other => note(other.map(drop)),
            }
            match relay.is_done(now, files, self.is_left_alone, self.has_own_relay) {
                Ok(false) => return None,
                Ok(true) => {}
                Err(error) => {
                    self.lost_relay = true;
                    note(Err(error));
                }
            }
            if self.lineage.take_if(|_| !relay.stands_by()).is_some() {
                // A step may have entered the cgroup since it was found empty.
                self.cleared = None;
                return self.advance(now, files, tmpdir, leaders, problems);
            }
            return self.outcome.take().map(|outcome| (outcome, self.usage));
        }
        if matches!(self.stop, Stop::Killing { .. } | Stop::Stuck { .. }) {
            self.lineage = None;
            note(self.kill(leaders));
        }
        None
    }

    /// Once [`Self::advance`] has returned its result: the slot that it leaves, if any.
    pub fn leave_slot(&mut self) -> Result<Option<Slot>, HostError> {
        let Some((lineage, cgroup)) = self.lineage.take().zip(self.cgroup.take()) else {
            return Ok(None);
        };
        let orders = self.cleared.as_mut().and_then(|(_, relay)| relay.standing_by());
        let is_as_new = cgroup.is_as_new(&self.usage, lineage.kind.confinement.limits);
        if is_as_new != Ok(true) {
            slots::remove_empty(&cgroup)?;
        }
        let cgroup = is_as_new?.then_some(cgroup);
        Ok(orders.map(|orders| Slot { lineage, orders, cgroup }))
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
        let must_poll = self.is_adopted() || self.outcome.is_some();
        match self.stop {
            Stop::NotAsked => must_poll.then(|| now + SLOWEST_CHECK).or(self.deadline),
            Stop::Grace { until } if must_poll => Some(until.min(now + SLOWEST_CHECK / 5)),
            Stop::Grace { until } => Some(until),
            // Its answer wakes us.
            Stop::Killing { .. } if self.relay_answer().is_some() => Some(now + SLOWEST_CHECK),
            Stop::Killing { since } => {
                Some(now + (now - since).clamp(FASTEST_CHECK, SLOWEST_CHECK))
            }
            Stop::Stuck { .. } => Some(now + SLOWEST_CHECK),
        }
    }

    fn look_for_adopted_step(&mut self, files: &TaskFiles) -> Result<(), HostError> {
        let FirstStep::Adopted { pid } = &mut self.first else { return Ok(()) };
        let mut recorded = Ok(());
        if pid.is_none() {
            recorded = files.recorded_pid().map(|found| *pid = found);
        }
        let members = self.members(&Leaders::new())?;
        if self.pid().map_or(members.is_empty(), |pid| !members.contains(&pid)) {
            self.outcome = Some(Outcome::ExitUnknown);
        }
        recorded
    }

    fn clear_away(
        &mut self,
        leaders: &Leaders,
        note: &mut impl FnMut(Result<(), HostError>),
    ) -> Result<bool, HostError> {
        let Some(cgroup) = &self.cgroup else { return Ok(self.members(leaders)?.is_empty()) };
        let may_stay = self.lineage.as_ref().is_some_and(Lineage::may_go_on)
            && self.outcome == Some(Outcome::Exited { code: 0 })
            && self.is_left_alone
            && self.born.elapsed() < slots::BRIEF
            && cgroup.counts_no_process()?;
        if !may_stay && !cgroup.is_empty()? {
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
        }
        self.lineage.take_if(|_| !may_stay || self.usage.oom_kills > 0);
        Ok(self.lineage.is_some() || cgroup.remove()?)
    }

    fn signal(&self, mut signals: impl Iterator<Item = Signal>) -> Result<(), HostError> {
        let members = match (&self.cgroup, self.live_step()) {
            (Some(cgroup), _) => cgroup.members()?,
            (None, Some(step)) => process::family(step.pid)?,
            (None, None) => Vec::new(),
        };
        signals
            .try_for_each(|signal| members.iter().try_for_each(|&pid| process::signal(pid, signal)))
    }

    fn kill(&self, leaders: &Leaders) -> Result<(), HostError> {
        let kill = |pid| process::signal(pid, Signal::SIGKILL);
        match &self.cgroup {
            // On v1 a very young step has not joined its cgroups yet.
            Some(cgroup) => self.live_step().map_or(Ok(()), Step::kill).and(cgroup.kill()),
            None => self.members(leaders)?.into_iter().try_for_each(kill),
        }
    }

    /// Without a cgroup this is the top of what is left: each generation that is killed hands the
    /// next to the launcher. An orphan in no live task's session counts for every ended task.
    fn members(&self, leaders: &Leaders) -> Result<Vec<u32>, HostError> {
        let pid = match (&self.cgroup, self.pid()) {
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
