//! The thread that carries out the core's effects on the machine, in their order.

mod accounts;
mod container;
mod link;
mod news;
mod pulls;
mod spans;
mod spec;
mod step_images;
mod visible_gpus;

use std::collections::BTreeSet;
use std::fmt::Display;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use bus_schema::AgentName;
use bus_schema::internal::{ImageSupport, Launch, LaunchId};
use bus_schema::v1::Reason;
use tender_host::HostError;
use tender_host::gpu::GpuClaim;
use tender_launcher::{self as launcher, Connection, LaunchSpec, LaunchState, Sender};
use tender_runtime::{Bus, Clock};
use tokio::sync::{mpsc, watch};
use tracing::{debug, error, info, warn};

pub(crate) use accounts::Accounts;
pub(crate) use container::image_support;
pub(crate) use link::host_id;
pub(crate) use news::outcome;
pub(crate) use step_images::await_image;

use self::link::Link;
use self::pulls::Pulls;
use self::spans::Spans;
use self::step_images::StepImage;
use crate::collector::{Chore, Collector, Sizes};
use crate::core::{Effect, Outcome, Progress, Record};
use crate::journal::Journal;
use crate::{AgentError, Config, Departure};

/// How soon an idle worker notices that its launcher has gone, or tries a failed journal again.
const IDLE_CHECK: Duration = Duration::from_millis(250);
const RECONNECT_DELAY: Duration = Duration::from_secs(1);
/// So many batches of effects share one sync of the journal.
const BATCHES_PER_COMMIT: usize = 256;
const OUTDATED: &str = "its launcher is of an earlier release; the agent waits for that launcher's \
                        tasks to end, and then replaces it and takes new tasks";

/// Why the agent can start no task through this launcher, if it cannot.
pub(crate) fn hindrance(launcher: &Sender) -> Option<String> {
    launcher.is_outdated().then(|| OUTDATED.into())
}

pub(crate) enum Work {
    Effects(Vec<Effect>),
    StepImage(Box<StepImage>),
    Depart(Departure),
}

/// The way back to the actor.
#[derive(Clone)]
pub(crate) struct News(pub(crate) mpsc::Sender<(LaunchId, Progress)>);

impl News {
    fn tell(&self, launch: LaunchId, progress: Progress) {
        if self.0.blocking_send((launch, progress)).is_err() {
            debug!(%launch, "the agent is stopping, and its next life will hear of this");
        }
    }

    fn end(&self, launch: LaunchId, outcome: Outcome) {
        self.tell(launch, Progress::Ended(outcome.into()));
    }
}

fn agent_error(agent: &AgentName, cause: impl Display) -> Outcome {
    let message = format!("the command never ran: on {agent}, {cause}; tell its operator");
    Outcome::NotRun { reason: Reason::AgentError, message }
}

pub(crate) struct Worker {
    config: Config,
    journal: Journal,
    clock: Clock,
    collector: Collector,
    accounts: Accounts,
    /// Or why there can be none.
    pulls: Result<Pulls, String>,
    news: News,
    spans: Spans,
    link: Option<Link>,
    reconnect_at: Instant,
    /// Why the present launcher can be given no task, if it cannot.
    pub(crate) hindrance: watch::Sender<Option<String>>,
    /// Launches that the launcher may have, and whose end is not in the journal yet.
    outstanding: BTreeSet<LaunchId>,
    /// Ends that the launcher keeps for us until the journal has them.
    to_forget: Vec<LaunchId>,
    journal_is_failing: bool,
}

impl Worker {
    pub(crate) fn new(
        config: Config,
        journal: Journal,
        clock: Clock,
        bus: Bus,
        news: News,
        sizes: Sizes,
    ) -> Result<Self, AgentError> {
        let pulls = match &config.machine.images {
            ImageSupport::Ready => {
                let opened = Pulls::open(&config, bus, |launch| journal.saved().is_live(launch));
                opened.map_err(|error| error.to_string()).inspect_err(|error| error!("{error}"))
            }
            ImageSupport::Unable(why) => Err(why.clone()),
        };
        Ok(Self {
            pulls,
            spans: Spans::recover(journal.saved()),
            collector: Collector::start(&config.launcher.tasks_dir, journal.saved(), sizes)?,
            config,
            journal,
            clock,
            accounts: Accounts::default(),
            news,
            link: None,
            reconnect_at: Instant::now(),
            hindrance: watch::Sender::default(),
            outstanding: BTreeSet::new(),
            to_forget: Vec::new(),
            journal_is_failing: false,
        })
    }

    /// Works until told to depart. Returns whether the launcher was stopped.
    pub(crate) fn run(
        mut self,
        connection: Connection,
        rebooted: bool,
        first: Vec<Effect>,
        queue: &Receiver<Work>,
    ) -> bool {
        self.carry_out(first);
        self.adopt(connection, rebooted);
        loop {
            let pull_check = self.pulls.as_ref().ok().and_then(Pulls::next_check);
            let first = match queue.recv_timeout(pull_check.unwrap_or(IDLE_CHECK)) {
                Ok(work) => Some(work),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => Some(Work::Depart(Departure::LeaveTasks)),
            };
            let (mut effects, mut departure) = (Vec::new(), None);
            for work in first.into_iter().chain(queue.try_iter().take(BATCHES_PER_COMMIT)) {
                match work {
                    Work::Effects(more) => effects.extend(more),
                    Work::StepImage(step) => self.pull_for(*step),
                    Work::Depart(how) => departure = Some(how),
                }
            }
            if departure.is_none() {
                self.mend_link();
            }
            self.carry_out(effects);
            if let Some(departure) = departure {
                return self.depart(departure);
            }
            self.tend_pulls();
        }
    }

    fn carry_out(&mut self, effects: Vec<Effect>) {
        let mut rest = Vec::new();
        for mut effect in effects {
            match &mut effect {
                Effect::Start(launch) => self.spans.on_admitted(launch, &self.config.name),
                Effect::Record(Record::Ended { status }) => {
                    self.spans.on_ended(status, &self.config.name)
                }
                _ => {}
            }
            match effect {
                Effect::Record(record) => self.journal.add(record),
                other => rest.push(other),
            }
        }
        let committed = self.journal.commit();
        if let (Err(error), false) = (&committed, self.journal_is_failing) {
            error!(agent = %self.config.name, "{error}; no task can start until it can");
        }
        self.journal_is_failing = committed.is_err();
        for effect in rest {
            match (effect, &committed) {
                (Effect::Start(launch), Ok(())) => self.start(*launch),
                (Effect::Start(launch), Err(error)) => {
                    self.news.end(launch.allocation.launch, agent_error(&self.config.name, error));
                }
                // The answer comes with the launcher's snapshot.
                (Effect::Inquire(launch), _) => drop(self.outstanding.insert(launch)),
                (Effect::Kill { launch, grace, is_preempted }, _) => {
                    self.kill(launch, grace.into(), is_preempted)
                }
                (Effect::Extend(launch), _) => self.extend(launch),
                (Effect::Forget(launch), _) => {
                    self.pulls.iter_mut().for_each(|pulls| pulls.release(launch));
                    self.to_forget.extend(self.outstanding.contains(&launch).then_some(launch));
                }
                (Effect::Measure(launch), _) => self.collector.add(Chore::Measure, launch),
                (Effect::Collect(launch), _) => self.collector.add(Chore::Remove, launch),
                (Effect::Record(_) | Effect::Post(_) | Effect::Exit(_), _) => {}
            }
        }
        if committed.is_ok() {
            for launch in std::mem::take(&mut self.to_forget) {
                self.outstanding.remove(&launch);
                self.ask(|launcher| launcher.release(host_id(launch)?));
            }
        }
    }

    fn start(&mut self, launch: Launch) {
        let (id, gpus) = (launch.allocation.launch, launch.allocation.gpus.clone());
        let account = spec::account(&launch, &self.config, &mut self.accounts);
        let spec = match (account, launch.process.image.clone(), &mut self.pulls) {
            (Err(outcome), ..) => Err(outcome),
            (Ok(account), None, _) => spec::build(launch, &self.config, account),
            (Ok(_), Some(_), Err(why)) => {
                Err(agent_error(&self.config.name, format!("no image can run: {why}")))
            }
            (Ok(account), Some(image), Ok(pulls)) => {
                let switches = !self.config.run_as.stays(&account);
                return pulls.add(launch, image, account, switches);
            }
        };
        self.launch(id, &gpus, spec);
    }

    fn launch(&mut self, id: LaunchId, gpus: &[String], spec: Result<LaunchSpec, Outcome>) {
        let agent = &self.config.name;
        match (spec, &self.link) {
            (Err(outcome), _) => self.news.end(id, outcome),
            (Ok(_), None) => self.news.end(id, agent_error(agent, "the launcher is not running")),
            (Ok(_), Some(link)) if link.sender.is_outdated() => {
                let message = format!("nothing ran on {agent}: {OUTDATED}; launch it again");
                self.news.end(id, Outcome::NotRun { reason: Reason::NeverStarted, message });
            }
            (Ok(mut spec), Some(link)) => {
                visible_gpus::announce(&mut spec, gpus, &self.config, link.filters_devices);
                let deadline = self.journal.saved().deadline(id);
                spec.allocation.time_limit = deadline.map(|at| at.since(self.clock.now()).into());
                let mark = |gpu: &String| {
                    GpuClaim::mark(gpu, self.journal.header().identity, spec.allocation.id.as_str())
                };
                spec.allocation.marks = gpus.iter().map(mark).collect();
                spec.allocation.timed = self.spans.on_handed_over(id);
                self.outstanding.insert(id);
                self.ask(|launcher| launcher.launch(spec));
            }
        }
    }

    fn kill(&mut self, launch: LaunchId, grace: Duration, is_preempted: bool) {
        if self.pulls.as_mut().is_ok_and(|pulls| pulls.withdraw(launch)) {
            let message = "it was killed while its image was being pulled".into();
            return self
                .news
                .end(launch, Outcome::NotRun { reason: Reason::KillRequested, message });
        }
        self.ask(|launcher| launcher.kill(host_id(launch)?, grace, is_preempted));
    }

    fn extend(&mut self, launch: LaunchId) {
        if let Some(deadline) = self.journal.saved().deadline(launch) {
            let left = deadline.since(self.clock.now()).into();
            self.ask(|launcher| launcher.extend(host_id(launch)?, left));
        }
    }

    fn pull_for(&mut self, step: StepImage) {
        let refusal = match (step.account(&self.config), &mut self.pulls) {
            _ if !self.outstanding.contains(&step.launch) => "the task is not running".into(),
            (_, Err(why)) => format!("{} can run no image: {why}", self.config.name),
            (Err(why), _) => why,
            (Ok(account), Ok(pulls)) => {
                let switches = !self.config.run_as.stays(&account);
                return pulls.add_step(step, account, switches);
            }
        };
        step.answer(Err(refusal), &[], &self.config);
    }

    fn tend_pulls(&mut self) {
        let Ok(pulls) = &mut self.pulls else { return };
        let done = pulls.advance();
        for (step, parts) in std::mem::take(&mut pulls.steps_done) {
            let gpus = self.journal.saved().gpus(step.launch);
            step.answer(parts, gpus, &self.config);
        }
        for (launch, progress) in pulls.reports() {
            self.news.tell(launch, Progress::Pulling(progress));
        }
        for (waited, parts) in done {
            let (id, gpus) =
                (waited.launch.allocation.launch, waited.launch.allocation.gpus.clone());
            let spec = parts.and_then(|parts| container::build(waited, parts, &self.config));
            self.launch(id, &gpus, spec);
        }
    }

    /// What a failed request leaves open, the next connection's snapshot settles.
    fn ask(&mut self, request: impl FnOnce(&mut Sender) -> Result<(), HostError>) {
        if let Some(Err(error)) = self.link.as_mut().map(|link| request(&mut link.sender)) {
            warn!(agent = %self.config.name, "{error}");
            self.link.take().into_iter().for_each(Link::close);
        }
    }

    fn mend_link(&mut self) {
        let is_outdated = self.link.as_ref().is_some_and(|link| link.sender.is_outdated());
        if is_outdated && self.outstanding.is_empty() {
            info!(agent = %self.config.name, "replacing a launcher of an earlier release");
            self.ask(Sender::shutdown);
            self.link.take().into_iter().for_each(Link::wait_for_end);
        }
        if let Some(link) = self.link.take_if(|link| link.is_broken()) {
            warn!(agent = %self.config.name, "lost the launcher, and will reach or start one");
            link.close();
        }
        if self.link.is_some() || Instant::now() < self.reconnect_at {
            return;
        }
        match launcher::connect_or_spawn(&self.config.launcher, &self.config.launcher_command) {
            Ok(connection) => self.adopt(connection, false),
            Err(error) => error!(agent = %self.config.name, "{error}"),
        }
        self.reconnect_at = Instant::now() + RECONNECT_DELAY;
    }

    /// Reports on every outstanding launch from a new connection's snapshot, then listens for more.
    fn adopt(&mut self, Connection { snapshot, sender, receiver }: Connection, rebooted: bool) {
        let mut missing = self.outstanding.clone();
        let mut settled = Vec::new();
        for (id, state) in snapshot.launches {
            match id.as_str().parse().ok().filter(|launch| missing.remove(launch)) {
                Some(launch) => {
                    self.spans.on_snapshot(launch, &state);
                    let progress = news::progress(state, &self.config.name);
                    progress.into_iter().for_each(|progress| self.news.tell(launch, progress));
                }
                None if matches!(state, LaunchState::Ended(_)) => settled.push(id),
                None => warn!(launch = %id, "the launcher has a task that the journal lacks"),
            }
        }
        for launch in missing {
            let progress = match self.recorded_ending(launch) {
                Some(ending) => news::ended(ending, &self.config.name),
                None => Progress::Ended(self.fate_of_missing(launch, rebooted).into()),
            };
            self.news.tell(launch, progress);
        }
        let hindrance = hindrance(&sender);
        hindrance.iter().for_each(|why| warn!("agent {} is draining: {why}", self.config.name));
        self.hindrance.send_replace(hindrance);
        match Link::new(
            sender,
            receiver,
            &snapshot.isolation,
            self.config.name.clone(),
            self.news.clone(),
            self.spans.clone(),
            self.hindrance.clone(),
        ) {
            Ok(link) => self.link = Some(link),
            Err(error) => error!(%error, "cannot start a thread to listen to the launcher"),
        }
        settled.into_iter().for_each(|id| self.ask(|launcher| launcher.release(id)));
    }

    fn recorded_ending(&self, launch: LaunchId) -> Option<launcher::Ending> {
        let read = host_id(launch).and_then(|id| self.config.launcher.files(&id).recorded_ending());
        read.inspect_err(|error| warn!(agent = %self.config.name, "{error}")).ok()?
    }

    /// The launcher makes its folder before its process, but a power cut can undo that.
    fn fate_of_missing(&self, launch: LaunchId, rebooted: bool) -> Outcome {
        if rebooted {
            return Outcome::Rebooted;
        }
        let folder = host_id(launch).map(|id| self.config.launcher.files(&id).folder.try_exists());
        match folder {
            Ok(Ok(false)) => Outcome::NeverStarted,
            _ => Outcome::Unknown(news::LAUNCHER_DIED.into()),
        }
    }

    fn depart(mut self, departure: Departure) -> bool {
        let stop_launcher = departure == Departure::EndTasks || self.outstanding.is_empty();
        if stop_launcher {
            self.ask(Sender::shutdown);
        }
        match self.link.take() {
            Some(link) if stop_launcher => link.wait_for_end(),
            Some(link) => link.close(),
            None => {}
        }
        stop_launcher
    }
}
