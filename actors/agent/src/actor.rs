//! The actor around the core.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::mpsc::SyncSender;

use actix::{Actor, ActorFutureExt, Addr, AsyncContext, Context, Handler, Message, WrapFuture};
use bus_schema::internal::{
    AGENTS_DIRECTORY, Allocation, Directory, LaunchId, Time, ToAgent, directory_ask_subject,
    directory_subject,
};
use bus_schema::v1::{Code, Empty, Problem, Reply, TaskUse, UseSample};
use bus_schema::{AgentName, Milli, Resources, UserName, subject};
use nix::sys::statvfs::statvfs;
use tender_launcher::{self as launcher, TaskFiles};
use tender_runtime::{Bus, Clock, Inbound, Request, RuntimeError, Service, Tick};
use tokio::sync::{Semaphore, watch};
use tracing::debug;

use crate::attach::{self, AttachReply, AttachRequest};
use crate::core::{Agent, Disk, Effect, Input, Progress};
use crate::job_socket::FindTask;
use crate::logs::LogRequest;
use crate::meters::{MEASURE_EVERY, Meters};
use crate::network;
use crate::task_scripts::{Held, ScriptEnded, TaskScripts};
use crate::worker::{Work, await_image, host_id};

/// Each holds one of the runtime's 512 blocking threads, which log readers need too.
const MAX_ATTACHERS: usize = 384;
/// The default range is gone through every 8 s.
const PORTS_PROBED_PER_TICK: usize = 32;

/// What the rest of the process can see of an agent.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(crate) struct Condition {
    pub(crate) welcome: bool,
    pub(crate) answered: bool,
    pub(crate) running: usize,
    pub(crate) used: Resources,
    pub(crate) gpu_shares: Vec<Milli>,
    pub(crate) unacknowledged: usize,
    /// For each GPU, whether a launch holds any of it.
    pub(crate) gpus_held: Vec<bool>,
    pub(crate) failure: Option<String>,
}

pub(crate) struct AgentActor {
    name: AgentName,
    core: Agent,
    bus: Bus,
    /// `None` until a server has sent it.
    users: Option<Directory>,
    was_connected: bool,
    clock: Clock,
    worker: SyncSender<Work>,
    condition: watch::Sender<Condition>,
    launcher: launcher::Config,
    /// Dropped when the launch ends, which wakes those who wait for its output.
    followed: BTreeMap<LaunchId, watch::Sender<()>>,
    attachers: Arc<Semaphore>,
    meters: Meters,
    /// `None` while a round is under way.
    next_measuring: Option<Time>,
    /// The machine's ports, in the order in which they are next probed.
    ports: VecDeque<u16>,
    scripts: TaskScripts,
    /// Why it is drained, apart from a failure of those.
    sickness: Option<String>,
}

impl AgentActor {
    pub(crate) fn new(
        config: &crate::Config,
        core: Agent,
        bus: Bus,
        clock: Clock,
        worker: SyncSender<Work>,
        scripts: TaskScripts,
        sickness: Option<String>,
    ) -> Self {
        Self {
            name: config.name.clone(),
            core,
            bus,
            users: None,
            was_connected: true,
            clock,
            worker,
            condition: watch::Sender::default(),
            launcher: config.launcher.clone(),
            followed: BTreeMap::new(),
            attachers: Arc::new(Semaphore::new(MAX_ATTACHERS)),
            meters: Meters::default(),
            next_measuring: Some(Time(0)),
            ports: config.machine.ports.iter().collect(),
            scripts,
            sickness,
        }
    }

    pub(crate) fn condition(&self) -> watch::Receiver<Condition> {
        self.condition.subscribe()
    }

    pub(crate) async fn follow_users(
        actor: &Addr<Self>,
        service: &mut Service,
        bus: &Bus,
        name: &AgentName,
    ) -> Result<(), RuntimeError> {
        for subject in [directory_subject(name), AGENTS_DIRECTORY.to_owned()] {
            service.pump::<Directory>(bus, subject, actor.clone().recipient()).await?;
        }
        bus.publish(directory_ask_subject(name), &Empty::new());
        Ok(())
    }

    fn screen(&self, request: &mut Request) -> Result<(), Problem> {
        let Some(users) = &self.users else {
            request.screen(&Directory { enforced: true, ..Directory::default() })?;
            let message = format!("{} has yet to hear who the users are: try again", self.name);
            return Err(Problem::new(Code::Unavailable, message));
        };
        request.screen(users)
    }

    fn feed(&mut self, input: Input) {
        self.feed_after(Vec::new(), input);
    }

    fn feed_after(&mut self, mut work: Vec<Effect>, input: Input) {
        if self.condition.borrow().failure.is_some() {
            return;
        }
        let mut failure = None;
        for effect in self.core.handle(self.clock.now(), input) {
            match effect {
                Effect::Post(post) if self.bus.is_connected() => self.bus.post(post),
                // All of it is repeated, and queued it would arrive stale and in a flood.
                Effect::Post(_) => {}
                Effect::Exit(message) => failure = Some(message),
                other => work.extend(self.scripts.screen_effect(other)),
            }
        }
        if !work.is_empty() && self.worker.try_send(Work::Effects(work)).is_err() {
            // Going on would leave the journal behind what we tell others.
            failure = Some("the agent's disk or its launcher has stopped responding".into());
        }
        let (used, gpu_shares) = self.core.held();
        let condition = Condition {
            welcome: self.core.is_welcome(),
            answered: self.core.is_answered(),
            used,
            gpu_shares,
            running: self.core.allocations().len(),
            unacknowledged: self.core.unacknowledged(),
            gpus_held: self.core.gpus_held(),
            failure,
        };
        self.condition
            .send_if_modified(|old| std::mem::replace(old, condition.clone()) != condition);
    }

    fn health(&self) -> Input {
        Input::Health(self.sickness.clone().or_else(|| self.scripts.failure()))
    }

    fn hear(&mut self, news: Vec<(LaunchId, Progress)>) {
        let screen = |(launch, progress)| match self.core.live_allocation(launch) {
            Some(live) => (launch, self.scripts.screen_news(live, progress)),
            None => (launch, progress),
        };
        let news = news.into_iter().map(screen).collect();
        self.pass_on(news);
    }

    fn pass_on(&mut self, news: Vec<(LaunchId, Progress)>) {
        for (launch, _) in news.iter().filter(|(_, it)| matches!(it, Progress::Ended(_))) {
            self.followed.remove(launch);
        }
        self.feed(Input::Launcher(news));
    }

    fn probe_ports(&mut self, ports: Vec<u16>) {
        let free = ports.into_iter().filter(|&port| self.core.may_probe(port));
        let probed: Vec<_> = free.map(|port| (port, network::is_taken(port))).collect();
        if !probed.is_empty() {
            self.feed(Input::Ports(probed));
        }
    }

    fn probe_next_ports(&mut self, count: usize) {
        let count = count.min(self.ports.len());
        self.probe_ports(self.ports.iter().take(count).copied().collect());
        self.ports.rotate_left(count);
    }

    /// The files of a launch, for its owner. `None` means that the request is not ours to answer.
    fn files_for(
        &self,
        launch: LaunchId,
        caller: &UserName,
        may_read_any: bool,
    ) -> Result<Option<TaskFiles>, Problem> {
        let since = self.users.as_ref().map(|users| users.since(caller));
        match self.core.owner_of(launch) {
            Some(owner) if may_read_any || Some(owner) == since.map(|it| (caller, it)) => {}
            Some(_) => {
                let message =
                    format!("launch {launch} is another user's, so that is not permitted");
                return Err(Problem::new(Code::NotPermitted, message));
            }
            // The agent that rightly has our name will answer.
            None if !self.core.is_welcome() => return Ok(None),
            None => {
                let (agent, why) =
                    (&self.name, "its disk needed the space, and its owner kept the most there");
                let message = match self.core.removed_at(launch) {
                    Some(at) => format!("{agent} removed this output at {at}, when {why}"),
                    None => format!(
                        "{agent} does not know launch {launch}: it has not arrived there, or was \
                         removed long ago, when {why}"
                    ),
                };
                return Err(Problem::new(Code::NotFound, message));
            }
        }
        let id = host_id(launch).map_err(|it| Problem::new(Code::BadRequest, it.to_string()))?;
        Ok(Some(self.launcher.files(&id)))
    }

    fn is_admin(&self, user: &UserName, request: &Request) -> bool {
        !request.is_from_a_job() && self.users.as_ref().is_some_and(|users| users.is_admin(user))
    }

    fn measure_all(&mut self, ctx: &mut Context<Self>) {
        let now = self.clock.now();
        if self.next_measuring.take_if(|at| *at <= now).is_none() {
            return;
        }
        self.meters.forget_oldest(|launch| self.core.is_live(launch));
        let long_running = self.core.allocations().filter_map(|&Allocation { launch, .. }| {
            let (began, gpus) =
                self.core.running(launch).filter(|it| it.0 + MEASURE_EVERY <= now)?;
            Some((launch, began, gpus, self.launcher.files(&host_id(launch).ok()?)))
        });
        let (tasks, clock) = (long_running.collect::<Vec<_>>(), self.clock);
        let measuring = tokio::task::spawn_blocking(move || {
            let measured = tasks.into_iter().map(|(launch, began, gpus, files)| {
                let sample = attach::measure(&files, clock.now(), &gpus);
                let sample = sample.inspect_err(|error| debug!(%launch, %error, "not measured"));
                (launch, began, sample.ok().flatten())
            });
            measured.collect::<Vec<_>>()
        });
        ctx.spawn(measuring.into_actor(self).map(|measured, actor, _| {
            actor.next_measuring = Some(actor.clock.now() + MEASURE_EVERY);
            let mut all_vitals = Vec::new();
            for (launch, began, found) in measured.into_iter().flatten() {
                let (sample, vitals) = found.unzip();
                sample.into_iter().for_each(|sample| actor.meters.add(launch, began, sample));
                all_vitals.push((launch, vitals.flatten()));
            }
            actor.feed(Input::Vitals(all_vitals));
        }));
    }

    /// What is kept, and for a task that runs also this moment.
    fn measurer(
        &self,
        launch: LaunchId,
        files: TaskFiles,
    ) -> impl FnOnce() -> Result<TaskUse, Problem> + use<> {
        let (kept, running, clock) =
            (self.meters.samples(launch), self.core.running(launch), self.clock);
        move || {
            let mut used = TaskUse::new();
            used.samples = kept.unwrap_or_default();
            if let Some((began, gpus)) = running {
                used.samples.extend(used.samples.is_empty().then(|| UseSample::new(began.0)));
                used.samples.extend(attach::measure(&files, clock.now(), &gpus)?.map(|it| it.0));
            }
            Ok(used)
        }
    }

    fn serve_attach(&mut self, request: &Request) -> Result<(), Problem> {
        let mut attach = AttachRequest::parse(request)?;
        let may_ask_any = attach.is_open_to_admins() && self.is_admin(&attach.caller, request);
        let Some(files) = self.files_for(attach.launch, &attach.caller, may_ask_any)? else {
            return Ok(());
        };
        let (agent, bus, reply) = (self.name.clone(), self.bus.clone(), request.reply.clone());
        let turn = self.attachers.clone().try_acquire_owned().map_err(|_| {
            let message = format!("{agent} is serving {MAX_ATTACHERS} such requests: try again");
            Problem::new(Code::TooFast, message)
        })?;
        if let Some(readers) = self.followed.get(&attach.launch).filter(|_| attach.is_typing()) {
            readers.send_replace(());
        }
        let measurer = attach.is_about_use().then(|| self.measurer(attach.launch, files.clone()));
        let worker = self.worker.clone();
        actix::spawn(async move {
            let outcome = tokio::task::spawn_blocking(move || match measurer {
                Some(measure) => {
                    measure().map(|used| Reply::new(AttachReply::Use(used), Vec::new()))
                }
                None => {
                    let (launch, owner) = (attach.launch, attach.caller.clone());
                    if let Some(step) = attach.step_with_image()
                        && let Some(wait) = await_image(&worker, launch, owner, step)?
                    {
                        return Ok(Reply::new(AttachReply::waiting_for(wait), Vec::new()));
                    }
                    attach.carry_out(&files, &agent)
                }
            });
            let failed = |error| Err(Problem::new(Code::Unavailable, format!("{error}")));
            bus.respond(&reply, outcome.await.unwrap_or_else(failed));
            drop(turn);
        });
        Ok(())
    }

    fn serve_log(&mut self, request: &Request) -> Result<(), Problem> {
        let log = LogRequest::parse(request)?;
        let launch = log.launch;
        let Some(files) =
            self.files_for(launch, &log.caller, self.is_admin(&log.caller, request))?
        else {
            return Ok(());
        };
        let life = self.core.is_live(launch);
        let life = life.then(|| self.followed.entry(launch).or_default().subscribe());
        let (bus, reply) = (self.bus.clone(), request.reply.clone());
        actix::spawn(async move {
            let chunk = log.read(files, life).await;
            bus.respond(&reply, chunk.map(|chunk| Reply::new(chunk, log.warnings)));
        });
        Ok(())
    }
}

impl Actor for AgentActor {
    type Context = Context<Self>;

    fn started(&mut self, _: &mut Context<Self>) {
        self.probe_next_ports(usize::MAX);
    }
}

impl Message for Input {
    type Result = ();
}

impl Handler<Input> for AgentActor {
    type Result = ();

    fn handle(&mut self, input: Input, _: &mut Context<Self>) {
        match input {
            Input::Launcher(news) => self.hear(news),
            Input::Health(sickness) => {
                self.sickness = sickness;
                self.feed(self.health());
            }
            other => self.feed(other),
        }
    }
}

impl Handler<ScriptEnded> for AgentActor {
    type Result = ();

    fn handle(&mut self, ended: ScriptEnded, _: &mut Context<Self>) {
        let held = self.scripts.on_ended(ended);
        // A drain goes before the release, so that nothing new is sent here.
        if let Some(Held::Start(launch)) = held {
            return self.feed_after(
                vec![Effect::Start(Arc::unwrap_or_clone(launch).into())],
                self.health(),
            );
        }
        self.feed(self.health());
        match held {
            Some(Held::NoStart(id, why)) => self.hear(vec![(id, Progress::Ended(why.into()))]),
            Some(Held::End(id, ending)) => self.pass_on(vec![(id, Progress::Ended(*ending))]),
            _ => {}
        }
    }
}

impl Handler<Inbound<ToAgent>> for AgentActor {
    type Result = ();

    fn handle(&mut self, mut inbound: Inbound<ToAgent>, _: &mut Context<Self>) {
        if inbound.message == ToAgent::Resume {
            self.scripts.forget_failure();
            return self.feed(self.health());
        }
        if let ToAgent::Launch { launches, .. } = &mut inbound.message {
            let has_no_logins = !self.bus.client().server_info().auth_required;
            launches.iter_mut().for_each(|it| it.owner_is_claimed |= has_no_logins);
            // Another program may have taken one since it was last probed.
            self.probe_ports(launches.iter().flat_map(|it| it.allocation.ports.clone()).collect());
        }
        self.feed(Input::Message(inbound.message));
    }
}

impl Handler<Inbound<Directory>> for AgentActor {
    type Result = ();

    fn handle(&mut self, Inbound { message, .. }: Inbound<Directory>, _: &mut Context<Self>) {
        if self.users.as_ref().is_none_or(|users| message.revision > users.revision) {
            self.users = Some(message);
        }
    }
}

impl Handler<FindTask> for AgentActor {
    type Result = Option<LaunchId>;

    fn handle(&mut self, FindTask(task): FindTask, _: &mut Context<Self>) -> Option<LaunchId> {
        let mut of_jobs = self.core.allocations().filter(|it| it.framework.is_batch());
        of_jobs.find(|it| it.task.as_str() == task).map(|it| it.launch)
    }
}

impl Handler<Tick> for AgentActor {
    type Result = ();

    fn handle(&mut self, _: Tick, ctx: &mut Context<Self>) {
        self.measure_all(ctx);
        let connected = self.bus.is_connected();
        if !std::mem::replace(&mut self.was_connected, connected) && connected {
            self.feed(Input::Reconnected);
        }
        self.probe_next_ports(PORTS_PROBED_PER_TICK);
        self.feed(Input::Tick);
        match statvfs(&self.launcher.tasks_dir) {
            Ok(found) => {
                let [size, free] = [found.blocks(), found.blocks_available()]
                    .map(|blocks| blocks.saturating_mul(found.fragment_size()));
                self.feed(Input::Disk(Disk { size, free }));
            }
            Err(errno) => debug!(%errno, "no output is removed while its disk cannot be measured"),
        }
    }
}

impl Handler<Request> for AgentActor {
    type Result = ();

    fn handle(&mut self, mut request: Request, _: &mut Context<Self>) {
        let served = self.screen(&mut request).and_then(|()| {
            match subject::is_attach_request(&request.subject) {
                true => self.serve_attach(&request),
                false => self.serve_log(&request),
            }
        });
        if let Err(problem) = served {
            self.bus.refuse(&request.reply, problem);
        }
    }
}
