//! Every launch that the launcher knows, and what each request, exit and timer does to them.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags};
use tender_host::cgroup::{Confinement, Root, TaskCgroup};
use tender_host::error::{Concern, During, if_present};
use tender_host::timings::Stopwatch;
use tender_host::{HostError, Timing};

use super::child::Child;
use super::early::EarlyExits;
use super::handshake::{Handshake, Report};
use super::namespace::{self, NamespaceKeeper};
use super::neighbours::Groups;
use super::next_cgroup::NextCgroup;
use super::next_folder::NextFolder;
use super::plan::{Inheritance, Plan};
use super::relay::{Birth, Relays};
use super::sys::{self, Reaped};
use super::task::{Leaders, Task};
use super::tmpdir::{self, TempFolders};
use super::{relay, stdio};
use crate::files::Gaps;
use crate::wire::Known;
use crate::{
    Config, Ending, Event, Intervention, LaunchId, LaunchSpec, LaunchState, Outcome, TaskFiles,
    Usage,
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
    /// `None` when running unisolated.
    root: Option<Root>,
    inheritance: Inheritance,
    next_folder: NextFolder,
    next_cgroup: NextCgroup,
    temp_folders: TempFolders,
    neighbours: Groups,
    live: BTreeMap<LaunchId, Task>,
    ended: BTreeMap<LaunchId, Ending>,
    /// Each costs a descriptor, until its exec.
    handshakes: BTreeMap<LaunchId, Handshake>,
    /// Of timed launches, until their start or end is announced.
    timings: BTreeMap<LaunchId, Vec<Timing>>,
    leaders: Leaders,
    relays: Relays,
    early_exits: EarlyExits,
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
    ) -> Result<Self, HostError> {
        let survivors = root.as_ref().map_or(Ok(Vec::new()), Root::survivors)?;
        let survivors = (survivors.into_iter())
            .map(|(name, cgroup)| Ok((LaunchId::new(name)?, cgroup)))
            .collect::<Result<BTreeMap<_, _>, HostError>>()?;
        let temp_folders = TempFolders::open(&config.dir)?;
        let leftovers = temp_folders.leftovers(survivors.keys())?;
        if !leftovers.is_empty() {
            tmpdir::remove_in_background(&leftovers)?;
        }
        let mut launches = Self {
            temp_folders,
            neighbours: Groups::adopting(&config, survivors.keys())?,
            next_folder: NextFolder::new(&config.tasks_dir, Instant::now()),
            next_cgroup: NextCgroup::default(),
            config,
            root,
            relays: Relays::new(inheritance.open_files.1),
            inheritance,
            live: BTreeMap::new(),
            ended: BTreeMap::new(),
            handshakes: BTreeMap::new(),
            timings: BTreeMap::new(),
            leaders: Leaders::new(),
            early_exits: EarlyExits::default(),
            checks: BTreeSet::new(),
            closing: false,
            events: Vec::new(),
        };
        for (id, cgroup) in survivors {
            // No process comes before its folder, so this launch was only expected.
            if launches.config.files(&id).folder.try_exists().is_ok_and(|exists| !exists)
                && launches.or_warn(&id, cgroup.remove())
            {
                continue;
            }
            launches.live.insert(id.clone(), Task::adopted(cgroup));
            launches.advance(&id);
        }
        Ok(launches)
    }

    pub fn snapshot(&self) -> Vec<Known> {
        let ids = self.live.keys().chain(self.ended.keys());
        ids.filter_map(|id| Some((id.clone(), self.state(id)?))).collect()
    }

    pub fn on_expect(&mut self, id: LaunchId, confinement: Confinement) {
        let is_welcome = self.state(&id).is_none() && self.reason_to_refuse().is_none();
        if let Some(root) = self.root.as_mut().filter(|_| is_welcome) {
            let prepared = self.next_cgroup.prepare(root, id.clone(), confinement);
            self.or_warn(&id, prepared);
        }
    }

    pub fn on_launch(&mut self, spec: &mut LaunchSpec) {
        let id = &spec.id.clone();
        if self.state(id).is_some() {
            return self.announce(id);
        }
        if let Some(cause) = self.reason_to_refuse() {
            let removed = self.next_cgroup.remove();
            self.or_warn(id, removed);
            let outcome = Outcome::SetupFailed(HostError::new(
                Concern::Agent.action("take on another launch"),
                cause,
            ));
            let ending = self.ending(id, outcome, Usage::default(), None, self.closing);
            return self.events.push(Event::Ended { id: id.clone(), ending });
        }
        let files = self.config.files(id);
        let cgroup = self.root.as_ref().map(|root| root.task(id.as_str()));
        let mut watch = Stopwatch::start(spec.options.timed);
        let is_confined = self.next_cgroup.take(spec);
        let is_confined = self.or_warn(id, is_confined);
        let spawned = match self.next_folder.claim(&files, Instant::now()) {
            Ok(true) => (self.spawn(spec, &files, cgroup.as_ref(), is_confined, &mut watch))
                .map_err(Outcome::SetupFailed),
            Ok(false) => Err(Outcome::ExitUnknown),
            Err(error) => Err(Outcome::SetupFailed(error)),
        };
        if spec.options.timed {
            self.timings.insert(id.clone(), watch.timings);
        }
        let mut task = match spawned {
            Ok(None) => Task::new(cgroup, None),
            Ok(Some((pid, handshake))) => {
                self.or_warn(id, files.record_pid(pid));
                self.leaders.insert(pid, id.clone());
                self.handshakes.insert(id.clone(), handshake);
                Task::new(cgroup, Some(pid))
            }
            Err(outcome) => Task::unborn(cgroup, outcome),
        };
        task.grace = spec.options.grace;
        task.deadline = spec.options.time_limit.and_then(|limit| Instant::now().checked_add(limit));
        self.live.insert(id.clone(), task);
        self.advance(id);
    }

    pub fn on_kill(&mut self, id: &LaunchId, grace: Duration) {
        self.stop(id, grace, false);
    }

    /// `has_sigterm` if someone else has sent it, since a second one may cut a handler short.
    fn stop(&mut self, id: &LaunchId, grace: Duration, has_sigterm: bool) {
        // A task that has reached exec gets its grace, even if we have yet to look.
        self.hear_of_birth(id);
        let has_hung_up = self.handshakes.get(id).map_or(Ok(false), Handshake::has_hung_up);
        if self.or_warn(id, has_hung_up) {
            self.on_handshake_closed(id);
        }
        let Some(task) = self.live.get_mut(id) else { return self.announce(id) };
        let signalled = task.on_kill(Instant::now(), grace, has_sigterm);
        self.or_warn(id, signalled);
        self.or_warn(id, relay::announce_termination(&self.config.files(id)));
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
            let Some(task) = self.live.get_mut(&id) else { continue };
            task.on_shutdown();
            let grace = if how == Shutdown::AtOnce { Duration::ZERO } else { task.grace };
            self.stop(&id, grace, how == Shutdown::ByServiceManager);
        }
    }

    /// One of [`Self::awaited`] is ready.
    pub fn on_ready(&mut self, id: &LaunchId) {
        if self.handshakes.contains_key(id) {
            return self.on_handshake_closed(id);
        }
        self.hear_of_birth(id);
        self.advance(id);
    }

    fn hear_of_birth(&mut self, id: &LaunchId) {
        let birth = self.relays.birth(id).unwrap_or_else(|error| {
            self.warn(format!("launch {id}: {error}"));
            Some(Birth::Unknown)
        });
        birth.into_iter().for_each(|birth| self.on_birth(id, birth));
        if !self.relays.is_creating() {
            self.early_exits.clear();
        }
    }

    fn on_birth(&mut self, id: &LaunchId, birth: Birth) {
        let Birth::Told(pid, handshake) = birth else { return self.on_lost_sight(id) };
        self.handshakes.insert(id.clone(), handshake);
        let Some(pid) = pid else {
            self.on_handshake_closed(id);
            return self.live.get_mut(id).into_iter().for_each(Task::on_unborn);
        };
        self.live.entry(id.clone()).and_modify(|task| task.pid = Some(pid));
        self.leaders.insert(pid, id.clone());
        let is_unreaped = sys::is_unreaped(pid).during("look for the task's process");
        if !self.or_warn(id, is_unreaped) {
            match self.early_exits.take(pid) {
                Some(reaped) => self.on_reaped(reaped),
                None => self.on_lost_sight(id),
            }
        }
    }

    fn on_lost_sight(&mut self, id: &LaunchId) {
        self.handshakes.remove(id);
        self.live.get_mut(id).into_iter().for_each(Task::on_lost_sight);
    }

    fn on_handshake_closed(&mut self, id: &LaunchId) {
        let (Some(handshake), Some(task)) = (self.handshakes.remove(id), self.live.get_mut(id))
        else {
            return;
        };
        let before = task.state();
        let report = handshake.finish_timed(self.timings.get_mut(id).unwrap_or(&mut Vec::new()));
        task.on_report(report.unwrap_or_else(|error| Report::Failed(Outcome::SetupFailed(error))));
        if task.state() != before {
            self.announce(id);
        }
    }

    /// It may have died before it did that.
    fn record_pid_for_relay(&mut self, id: &LaunchId) {
        self.hear_of_birth(id);
        if let Some(pid) = self.live.get(id).and_then(|task| task.pid) {
            self.or_warn(id, self.config.files(id).record_pid(pid));
        }
    }

    pub fn on_reaped(&mut self, reaped: Reaped) {
        if let Some(task) = self.relays.on_reaped(reaped.pid) {
            if reaped.outcome != (Outcome::Exited { code: 0 }) {
                let whose =
                    task.as_ref().map_or("an idle".into(), |id| format!("launch {id}: its"));
                self.warn(format!("{whose} relay ended as {:?}", reaped.outcome));
                task.iter().for_each(|id| self.record_pid_for_relay(id));
                let bereft = task.as_ref().and_then(|id| self.live.get_mut(id));
                bereft.into_iter().for_each(|task| task.lost_relay = true);
            }
            return task.iter().for_each(|id| self.advance(id));
        }
        let Some(id) = self.leaders.get(&reaped.pid).cloned() else {
            // Unless a relay has yet to tell us of it, it is an orphan that came to us as subreaper.
            if self.relays.is_creating() {
                self.early_exits.keep(reaped);
            }
            return;
        };
        self.on_handshake_closed(&id);
        if let Some(task) = self.live.get_mut(&id) {
            task.on_reaped(reaped);
        }
        self.advance(&id);
    }

    pub fn on_time(&mut self, now: Instant) {
        self.relays.on_time(now);
        let of_root = self.root.as_mut().map_or(Ok(()), |root| root.on_time(now));
        let results = [
            of_root,
            self.next_folder.on_time(now),
            self.next_cgroup.on_time(now),
            self.neighbours.on_time(now),
        ];
        for error in results.into_iter().filter_map(Result::err) {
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
        let of_root = self.root.as_ref().and_then(Root::next_check);
        let prepared = [self.next_folder.next_check(), self.next_cgroup.next_check()];
        [own, of_root, self.relays.next_check(), self.neighbours.next_check()]
            .into_iter()
            .chain(prepared)
            .flatten()
            .min()
    }

    pub fn awaited(&self) -> impl Iterator<Item = (&LaunchId, PollFd<'_>)> {
        // Asking for no event still reports a hang-up.
        let pipes = self.handshakes.iter().map(|(id, it)| (id, it.as_fd(), PollFlags::empty()));
        let lines = self.relays.awaited().map(|(id, line)| (id, line, PollFlags::POLLIN));
        pipes.chain(lines).map(|(id, fd, events)| (id, PollFd::new(fd, events)))
    }

    /// A shutdown has killed everything that can be killed.
    pub fn is_finished(&self) -> bool {
        self.closing && self.live.values().all(Task::is_stuck)
    }

    pub fn let_idle_relays_go(&mut self) {
        self.relays.let_idle_go();
    }

    pub fn dismiss_relays(&mut self) -> Result<(), HostError> {
        self.relays.dismiss()
    }

    pub fn remove_preparations(&mut self) -> [Result<(), HostError>; 2] {
        [self.next_folder.remove(), self.next_cgroup.remove()]
    }

    pub fn remove_what_tasks_left(&mut self) -> [Result<(), HostError>; 2] {
        let leftovers = self.temp_folders.leftovers(self.live.keys());
        [leftovers.and_then(|folders| tmpdir::remove(&folders)), self.neighbours.remove_all()]
    }

    /// For the agent's next life, which will find another launcher.
    pub fn record_endings(&self) -> Vec<Result<(), HostError>> {
        let record =
            |(id, ending)| if_present(self.config.files(id).record_ending(ending)).map(drop);
        self.ended.iter().map(record).collect()
    }

    pub fn remove_root(&mut self) -> Result<(), HostError> {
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
        } else if starting
            > open_files.saturating_sub(SPARE_DESCRIPTORS + self.relays.descriptors() as u64)
        {
            Some(format!(
                "{starting} tasks are still starting; raise the limit of {open_files} open files"
            ))
        } else {
            None
        }
    }

    /// `None` means that a relay is creating the process.
    fn spawn(
        &mut self,
        spec: &mut LaunchSpec,
        files: &TaskFiles,
        cgroup: Option<&TaskCgroup>,
        is_confined: bool,
        watch: &mut Stopwatch,
    ) -> Result<Option<(u32, Handshake)>, HostError> {
        self.temp_folders.provide(spec)?;
        if let Some(group) =
            spec.options.neighbours.as_ref().filter(|_| namespace::is_possible(cgroup))
        {
            self.neighbours.join(spec, group, files)?;
        }
        let (plan, options) = (Plan::new(spec, files)?, &spec.options);
        let output = watch.lap("sandbox.create", files.populate(plan.user.as_ref()))?;
        plan.script.iter().try_for_each(|script| script.write_copy(plan.user.as_ref()))?;
        if let (Some(root), Some(cgroup), false) = (&mut self.root, cgroup, is_confined) {
            root.confine(cgroup, &spec.confinement(), watch)?;
        }
        let inheritance = &self.inheritance;
        let task = relay::Task { spec, plan: &plan, files, cgroup, inheritance };
        if self.relays.can_take(task) {
            return watch.lap("relay.start", self.relays.delegate(task, output)).map(|()| None);
        }
        let (stdio, ends) = stdio::connect(options.stdin, options.pty, &plan)?;
        let keeper = NamespaceKeeper::new(cgroup)?;
        watch.lap("relay.start", self.relays.start_single(task, ends, keeper.as_ref(), output))?;
        Child { plan: &plan, stdio: &stdio, cgroup, keeper: keeper.as_ref(), inheritance }
            .spawn()
            .map(Some)
    }

    fn advance(&mut self, id: &LaunchId) {
        let Some(task) = self.live.get_mut(id) else { return };
        if let Some(at) = task.check_at.take() {
            self.checks.remove(&(at, id.clone()));
        }
        let (now, was_stuck, mut problems) = (Instant::now(), task.is_stuck(), Vec::new());
        let relay = relay::Handle { relays: &mut self.relays, id, files: &self.config.files(id) };
        let (root, tmpdir) = (self.root.as_mut(), self.temp_folders.path(id));
        let result = task.advance(now, relay, &tmpdir, root, &self.leaders, &mut problems);
        if result.is_none() {
            problems.extend(task.check_stuck(now, self.config.stuck_after, &self.leaders).err());
            task.check_at = task.next_check(now);
            self.checks.extend(task.check_at.map(|at| (at, id.clone())));
        }
        let (pid, newly_stuck) = (task.pid, task.is_stuck() && !was_stuck);
        let (run_time, is_shut_down) = (task.run_time(), task.is_shut_down);
        let (timed_out, lost_relay) = (task.timed_out, task.lost_relay);
        // Retries meet the same problem again and again.
        if !problems.is_empty() && !std::mem::replace(&mut task.warned, true) {
            problems.into_iter().for_each(|problem| self.or_warn(id, Err(problem)));
        }
        if let Some((outcome, usage)) = result {
            self.live.remove(id);
            self.relays.give_up(id);
            if let Some(pid) = pid.filter(|pid| self.leaders.get(pid) == Some(id)) {
                self.leaders.remove(&pid);
            }
            let removed = self.neighbours.on_ended(id, now);
            self.or_warn(id, removed);
            let ending = self.ending(id, outcome, usage, run_time, is_shut_down);
            let lost_output = ending.lost_output || lost_relay;
            self.ended.insert(id.clone(), Ending { timed_out, lost_output, ..ending });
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
        is_shut_down: bool,
    ) -> Ending {
        let files = self.config.files(id);
        let (stdout_bytes, stderr_bytes) = self.or_warn(id, files.sizes());
        let stderr_tail = self.or_warn(id, files.tail(stderr_bytes));
        let Gaps { cut, lost_input, lost_output } = files.recorded_gaps().unwrap_or_else(|error| {
            self.warn(format!("launch {id}: {error}"));
            Gaps { lost_output: true, ..Gaps::default() }
        });
        let timings = self.timings.remove(id).unwrap_or_default();
        let intervention = match is_shut_down {
            true => Some(Intervention::Shutdown),
            false => self.or_warn(id, files.recorded_intervention()),
        };
        Ending {
            outcome,
            usage,
            intervention,
            timed_out: false,
            run_time,
            lost_input,
            lost_output,
            stdout_bytes: cut[0].unwrap_or(stdout_bytes),
            stderr_bytes: cut[1].unwrap_or(stderr_bytes),
            stderr_tail,
            timings,
        }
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
                Event::Started { timings: self.timings.remove(&id).unwrap_or_default(), id, pid }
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
