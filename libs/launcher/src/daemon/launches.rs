//! Every launch that the launcher knows, and what each request, exit and timer does to them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags};
use tender_host::HostError;
use tender_host::cgroup::Root;
use tender_host::error::{Concern, if_present};
use tender_host::timings::Stopwatch;

use super::allocation::{Allocation, Leaders};
use super::plan::Inheritance;
use super::provisions::Provisions;
use super::relay;
use super::sys::Reaped;
use crate::files::Gaps;
use crate::wire::Known;
use crate::{
    Config, Ending, Event, Intervention, LaunchId, LaunchSpec, LaunchState, Outcome, Usage,
};

/// Live ones and unreleased ended ones together.
const MAX_LAUNCHES: usize = 32_768;
/// For clients, cached device filters and the launch in hand.
const SPARE_DESCRIPTORS: u64 = 128;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Shutdown {
    AtOnce,
    /// Each task gets SIGTERM and its grace.
    Gracefully,
    /// Each task gets its grace, and has had SIGTERM when we did.
    ByServiceManager,
}

pub(super) struct Launches {
    config: Config,
    provisions: Provisions,
    live: BTreeMap<LaunchId, Allocation>,
    ended: BTreeMap<LaunchId, Ending>,
    /// Those whose first step has not reached exec. Each costs a descriptor.
    starting: BTreeSet<LaunchId>,
    /// Those whose relay's answer is awaited.
    finishing: BTreeSet<LaunchId>,
    leaders: Leaders,
    /// By pid, until they are reaped.
    relays: BTreeMap<u32, LaunchId>,
    checks: BTreeSet<(Instant, LaunchId)>,
    closing: bool,
    has_told_of_pinning: bool,
    /// The server drains this at every turn.
    pub events: Vec<Event>,
}

impl Launches {
    /// Starts with whatever a dead launcher left in the root's cgroups.
    pub fn adopting(
        config: Config,
        root: Option<Root>,
        inheritance: Inheritance,
    ) -> Result<Self, HostError> {
        let survivors = root.as_ref().map_or(Ok(Vec::new()), Root::survivors)?;
        let survivors = (survivors.into_iter())
            .map(|(name, cgroup)| Ok((LaunchId::new(name)?, cgroup)))
            .collect::<Result<BTreeMap<_, _>, HostError>>()?;
        let mut launches = Self {
            provisions: Provisions::adopting(&config, root, inheritance, survivors.keys())?,
            config,
            live: BTreeMap::new(),
            ended: BTreeMap::new(),
            starting: BTreeSet::new(),
            finishing: BTreeSet::new(),
            leaders: Leaders::new(),
            relays: BTreeMap::new(),
            checks: BTreeSet::new(),
            closing: false,
            has_told_of_pinning: false,
            events: Vec::new(),
        };
        for (id, cgroup) in survivors {
            let adopted =
                launches.provisions.root.as_mut().map_or(Ok(()), |root| root.adopt(&cgroup));
            launches.or_warn(&id, adopted);
            launches.live.insert(id.clone(), Allocation::adopted(cgroup));
            launches.advance(&id);
        }
        Ok(launches)
    }

    pub fn snapshot(&self) -> Vec<Known> {
        let ids = self.live.keys().chain(self.ended.keys());
        ids.filter_map(|id| Some((id.clone(), self.state(id)?))).collect()
    }

    pub fn on_launch(&mut self, spec: &mut LaunchSpec) {
        let id = &spec.allocation.id.clone();
        if self.state(id).is_some() {
            return self.announce(id);
        }
        if self.reason_to_refuse().is_some() {
            let discarded = self.provisions.slots.discard_by(None);
            self.or_warn(id, discarded);
        }
        if let Some(cause) = self.reason_to_refuse() {
            let error = HostError::new(Concern::Agent.action("take on another launch"), cause);
            let mut refused = Allocation::new(None, Err(Outcome::ExitUnknown));
            refused.is_shut_down = self.closing;
            let ending = self.ending(id, refused, Outcome::SetupFailed(error), Usage::default());
            return self.events.push(Event::Ended { id: id.clone(), ending });
        }
        let files = self.config.files(id);
        let confinement = &spec.allocation.confinement;
        let mut cgroup =
            self.provisions.root.as_ref().map(|root| root.task(id.as_str(), confinement));
        if let Some(error) = self.provisions.root.as_ref().and_then(Root::obstacle_to_pinning)
            && confinement.pinned_near.is_some()
            && !std::mem::replace(&mut self.has_told_of_pinning, true)
        {
            self.warn(format!("tasks get no cores of their own: Tender {error}"));
        }
        let mut watch = Stopwatch::start(spec.allocation.timed);
        let started = match files.claim() {
            Ok(true) => {
                let on_relay = |pid| drop(self.relays.insert(pid, id.clone()));
                let started =
                    self.provisions.start(spec, &files, cgroup.as_mut(), &mut watch, on_relay);
                started.map_err(Outcome::SetupFailed)
            }
            Ok(false) => Err(Outcome::ExitUnknown),
            Err(error) => Err(Outcome::SetupFailed(error)),
        };
        let (first, lineage) = match started {
            Ok((step, lineage)) => (Ok(step), lineage),
            Err(outcome) => (Err(outcome), None),
        };
        let has_process = first.is_ok();
        self.starting.extend(has_process.then(|| id.clone()));
        let mut allocation = Allocation::new(cgroup, first);
        // Otherwise a relay creates the process, and records that itself.
        if let Some(pid) = allocation.pid() {
            self.leaders.insert(pid, id.clone());
            self.or_warn(id, files.record_pid(pid));
        }
        allocation.lineage = lineage;
        allocation.has_own_relay = has_process;
        allocation.timings = watch.timings;
        allocation.grace = spec.allocation.grace;
        allocation.has_warning = spec.process.warning.is_some();
        allocation.deadline =
            spec.allocation.time_limit.and_then(|limit| Instant::now().checked_add(limit));
        self.live.insert(id.clone(), allocation);
        self.advance(id);
    }

    pub fn on_kill(&mut self, id: &LaunchId, grace: Duration, is_preempted: bool) {
        self.check_start(id);
        let warns = is_preempted && self.live.get(id).is_some_and(Allocation::can_be_warned);
        let asked = warns.then(|| relay::ask_to_warn(&self.config.files(id)));
        let is_signalled = matches!(asked, Some(Ok(())));
        self.or_warn(id, asked.unwrap_or(Ok(())));
        self.stop(id, grace, is_signalled);
    }

    /// `has_sigterm` if someone else has sent it, since a second one may cut a handler short.
    fn stop(&mut self, id: &LaunchId, grace: Duration, has_sigterm: bool) {
        // A task that has reached exec gets its grace, even if we have yet to look.
        self.check_start(id);
        let Some(allocation) = self.live.get_mut(id) else { return self.announce(id) };
        let signalled = allocation.on_kill(Instant::now(), grace, has_sigterm);
        self.or_warn(id, signalled);
        self.or_warn(id, relay::announce_termination(&self.config.files(id)));
        self.advance(id);
    }

    pub fn on_extend(&mut self, id: &LaunchId, left: Duration) {
        let Some(allocation) = self.live.get_mut(id) else { return };
        let later = Instant::now().checked_add(left);
        allocation.deadline = allocation.deadline.zip(later).map(|(old, new)| old.max(new));
        self.or_warn(id, relay::announce_extension(&self.config.files(id), left));
        self.advance(id);
    }

    pub fn on_release(&mut self, id: &LaunchId) {
        if self.ended.remove(id).is_none() && self.live.contains_key(id) {
            self.warn(format!("launch {id} cannot be released, because it has not ended"));
        }
    }

    pub fn on_shutdown(&mut self, how: Shutdown) {
        self.closing = true;
        for id in self.live.keys().cloned().collect::<Vec<_>>() {
            let Some(allocation) = self.live.get_mut(&id) else { continue };
            allocation.on_shutdown();
            let grace = if how == Shutdown::AtOnce { Duration::ZERO } else { allocation.grace };
            self.stop(&id, grace, how == Shutdown::ByServiceManager);
        }
    }

    /// For one of [`Self::awaited`] that is ready.
    pub fn on_ready(&mut self, id: &LaunchId) {
        match self.finishing.contains(id) {
            true => self.advance(id),
            false => self.check_start(id),
        }
    }

    fn check_start(&mut self, id: &LaunchId) {
        self.hear(id, Allocation::check_start);
    }

    /// `news` tells whether the command has just been found to have started.
    fn hear(&mut self, id: &LaunchId, news: impl FnOnce(&mut Allocation) -> bool) {
        let Some(allocation) = self.live.get_mut(id) else { return };
        let (known_pid, had_ended) = (allocation.pid(), allocation.has_ended());
        let has_started = news(allocation);
        if let (None, Some(pid)) = (known_pid, allocation.pid()) {
            self.leaders.insert(pid, id.clone());
        }
        if allocation.handshake().is_none() {
            self.starting.remove(id);
        }
        let has_ended = allocation.has_ended() && !had_ended;
        if has_started {
            self.announce(id);
        }
        if has_ended {
            self.advance(id);
        }
    }

    pub fn on_reaped(&mut self, reaped: Reaped) {
        if let Some(id) = self.relays.remove(&reaped.pid) {
            let has_failed = reaped.outcome != (Outcome::Exited { code: 0 });
            if has_failed {
                self.warn(format!("launch {id}: its relay ended as {:?}", reaped.outcome));
            }
            if let Some(allocation) = self.live.get_mut(&id) {
                allocation.has_own_relay = false;
                allocation.lost_relay |= has_failed;
            }
            return self.advance(&id);
        }
        let leader = self.leaders.get(&reaped.pid).and_then(|id| self.live.get(id));
        if leader.is_none_or(Allocation::has_ended) {
            // One that a relay created may have ended before we have read its pid.
            let is_unknown =
                |id: &&LaunchId| self.live.get(id).is_some_and(|it| it.pid().is_none());
            let unknown: Vec<_> = self.starting.iter().filter(is_unknown).cloned().collect();
            unknown.iter().for_each(|id| self.check_start(id));
        }
        // Any other is an orphan that came to us as subreaper, or a relay that stood by.
        if let Some(id) = self.leaders.get(&reaped.pid).cloned() {
            self.hear(&id, |allocation| allocation.on_reaped(reaped));
        }
    }

    pub fn on_time(&mut self, now: Instant) {
        if let Err(error) = self.provisions.on_time(now) {
            self.warn(error.to_string());
        }
        let due = self.checks.iter().take_while(|(at, _)| *at <= now);
        for id in due.map(|(_, id)| id.clone()).collect::<Vec<_>>() {
            match self.live.get_mut(&id).and_then(|it| it.reaches_limit(now).then_some(it.grace)) {
                Some(grace) => self.stop(&id, grace, false),
                None => self.advance(&id),
            }
        }
    }

    pub fn next_check(&self) -> Option<Instant> {
        let own = self.checks.first().map(|(at, _)| *at);
        own.into_iter().chain(self.provisions.next_check()).min()
    }

    pub fn awaited(&self) -> impl Iterator<Item = (&LaunchId, PollFd<'_>)> {
        let pipes =
            self.starting.iter().filter_map(|id| Some((id, self.live.get(id)?.handshake()?)));
        // Asking for no event still reports a hang-up.
        let pipes = pipes.map(|(id, pipe)| (id, PollFd::new(pipe, PollFlags::empty())));
        let answer = |id| Some((id, self.live.get(id)?.relay_answer()?));
        let answers = self.finishing.iter().filter_map(answer);
        pipes.chain(answers.map(|(id, stream)| (id, PollFd::new(stream, PollFlags::POLLIN))))
    }

    /// A shutdown has killed everything that can be killed.
    pub fn is_finished(&self) -> bool {
        self.closing && self.live.values().all(Allocation::is_stuck)
    }

    pub fn remove_what_tasks_left(&mut self) -> [Result<(), HostError>; 3] {
        self.provisions.remove_all_but(self.live.keys())
    }

    /// For the agent's next life, which will find another launcher.
    pub fn record_endings(&self) -> Vec<Result<(), HostError>> {
        let record =
            |(id, ending)| if_present(self.config.files(id).record_ending(ending)).map(drop);
        self.ended.iter().map(record).collect()
    }

    pub fn remove_root(&mut self) -> Result<(), HostError> {
        self.provisions.root.take().map_or(Ok(()), Root::remove)
    }

    pub fn warn(&mut self, message: String) {
        self.events.push(Event::Warning { message });
    }

    fn reason_to_refuse(&self) -> Option<String> {
        let (_, open_files) = self.provisions.inheritance.open_files;
        let starting =
            (self.starting.len() + self.finishing.len() + self.provisions.slots.len()) as u64;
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

    fn advance(&mut self, id: &LaunchId) {
        let Some(allocation) = self.live.get_mut(id) else { return };
        if let Some(at) = allocation.check_at.take() {
            self.checks.remove(&(at, id.clone()));
        }
        let now = Instant::now();
        let was_stuck = allocation.is_stuck();
        let mut problems = Vec::new();
        let (files, tmpdir) = (self.config.files(id), self.provisions.temp_folders.path(id));
        let result = allocation.advance(now, &files, &tmpdir, &self.leaders, &mut problems);
        if result.is_none() {
            let stuck_after = self.config.stuck_after;
            problems.extend(allocation.check_stuck(now, stuck_after, &self.leaders).err());
            allocation.check_at = allocation.next_check(now);
            self.checks.extend(allocation.check_at.map(|at| (at, id.clone())));
            self.finishing.extend(allocation.relay_answer().map(|_| id.clone()));
        }
        let newly_stuck = allocation.is_stuck() && !was_stuck;
        // Retries meet the same problem again and again.
        if !problems.is_empty() && !std::mem::replace(&mut allocation.warned, true) {
            problems.into_iter().for_each(|problem| self.or_warn(id, Err(problem)));
        }
        if let Some((outcome, usage)) = result {
            self.conclude(id, outcome, usage, now);
        } else if newly_stuck {
            self.announce(id);
        }
    }

    /// Nothing of the allocation is left.
    fn conclude(&mut self, id: &LaunchId, outcome: Outcome, usage: Usage, now: Instant) {
        let Some(mut allocation) = self.live.remove(id) else { return };
        self.finishing.remove(id);
        let slot = allocation.leave_slot();
        if let Some(slot) = self.or_warn(id, slot) {
            self.relays.remove(&slot.lineage.relay);
            let kept = self.provisions.slots.keep(now, slot);
            self.or_warn(id, kept);
        }
        if let Some(pid) = allocation.pid().filter(|pid| self.leaders.get(pid) == Some(id)) {
            self.leaders.remove(&pid);
        }
        self.provisions.take_back(id, now).into_iter().for_each(|it| self.or_warn(id, it));
        let ending = self.ending(id, allocation, outcome, usage);
        self.ended.insert(id.clone(), ending);
        self.announce(id);
    }

    fn ending(
        &mut self,
        id: &LaunchId,
        allocation: Allocation,
        outcome: Outcome,
        usage: Usage,
    ) -> Ending {
        let files = self.config.files(id);
        let (stdout_bytes, stderr_bytes) = self.or_warn(id, files.sizes());
        let stderr_tail = self.or_warn(id, files.tail(stderr_bytes));
        let Gaps { cut, lost_input, lost_output } = files.recorded_gaps().unwrap_or_else(|error| {
            self.warn(format!("launch {id}: {error}"));
            Gaps { lost_output: true, ..Gaps::default() }
        });
        let intervention = match allocation.is_shut_down {
            true => Some(Intervention::Shutdown),
            false => self.or_warn(id, files.recorded_intervention()),
        };
        Ending {
            outcome,
            usage,
            intervention,
            timed_out: allocation.timed_out,
            run_time: allocation.run_time(),
            lost_input,
            lost_output: lost_output || allocation.lost_relay,
            stdout_bytes: cut[0].unwrap_or(stdout_bytes),
            stderr_bytes: cut[1].unwrap_or(stderr_bytes),
            stderr_tail,
            timings: allocation.timings,
        }
    }

    fn state(&self, id: &LaunchId) -> Option<LaunchState> {
        let ended = || self.ended.get(id).cloned().map(LaunchState::Ended);
        self.live.get(id).map(Allocation::state).or_else(ended)
    }

    fn announce(&mut self, id: &LaunchId) {
        let (state, id) = (self.state(id), id.clone());
        self.events.push(match state {
            Some(LaunchState::Starting) => return,
            Some(LaunchState::Running { pid }) => {
                let timings = self.live.get_mut(&id).map(|it| std::mem::take(&mut it.timings));
                Event::Started { id, pid, timings: timings.unwrap_or_default() }
            }
            Some(LaunchState::Stuck { pids }) => Event::Stuck { id, pids },
            Some(LaunchState::Ended(ending)) => Event::Ended { id, ending },
            None => Event::NotFound { id },
        });
    }

    /// For failures that must not change how a launch ends.
    fn or_warn<T: Default>(&mut self, id: &LaunchId, result: Result<T, HostError>) -> T {
        result.unwrap_or_else(|error| {
            self.warn(format!("launch {id}: {error}"));
            T::default()
        })
    }
}
