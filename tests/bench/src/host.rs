//! One actor for all the emulated agents that share a thread.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use actix::{Actor, Addr, Context, Handler};
use bus_schema::internal::{ALL_AGENTS, Launch, LaunchId, Post, Time, ToAgent, agent_subject};
use tender_agent::GpuState;
use tender_agent::core::{Agent, Effect, Input, Outcome, Progress, Saved, Settings, TICK};
use tender_runtime::{Bus, Clock, Inbound, InboundBatch, RuntimeError, Service, Tick};
use tokio::sync::watch;

use crate::fleet::{Condition, Slots};
use crate::machine::{GPU_MEM_MIB, run_time, utilisation};

/// How late a task may end.
const STEP: Duration = Duration::from_millis(10);
const ANY_AGENT: &str = "tender.internal.agent.*";
const SIGTERM: i32 = 15;

/// A connection, and the members that use it.
struct Link {
    bus: Bus,
    members: Range<usize>,
    was_connected: bool,
}

/// Tells the host on which link messages came.
struct Door {
    link: usize,
    host: Addr<Host>,
}

struct Arrived(usize, InboundBatch<ToAgent>);

struct Member {
    link: usize,
    core: Agent,
    gpus: Vec<String>,
    tasks: BTreeMap<LaunchId, Task>,
    /// When tasks ended whose places no other has taken, oldest first.
    vacated: VecDeque<Time>,
    has_new_readings: bool,
}

struct Task {
    ends: Option<Time>,
    gpus: Vec<String>,
    utilisation: u8,
}

pub struct Host {
    links: Vec<Link>,
    clock: Clock,
    members: Vec<Member>,
    by_subject: HashMap<String, usize>,
    endings: BTreeSet<(Time, usize, LaunchId)>,
    /// When each member next has something to do. Ticking them all would cost more than the server.
    alarms: Vec<Time>,
    next_link_check: Time,
    has_counted_gaps: bool,
    slots: Arc<Slots>,
    condition: watch::Sender<Condition>,
}

impl Host {
    /// The agents live for as long as the service does, each group on its own connection. If one group
    /// is all of its fleet, one subscription serves it.
    pub async fn serve(
        groups: Vec<(Bus, Vec<Settings>)>,
        is_alone: bool,
        condition: watch::Sender<Condition>,
        slots: Arc<Slots>,
    ) -> Result<Service, RuntimeError> {
        let (context, mut service) = (Context::<Self>::new(), Service::new());
        let mailbox = actix::AsyncContext::address(&context);
        let mut host = Self {
            links: Vec::new(),
            clock: Clock::start(),
            members: Vec::new(),
            by_subject: HashMap::new(),
            endings: BTreeSet::new(),
            alarms: Vec::new(),
            next_link_check: Time(0),
            has_counted_gaps: false,
            slots,
            condition,
        };
        let mut first_effects = Vec::new();
        for (link, (bus, agents)) in groups.into_iter().enumerate() {
            let door = Door { link, host: mailbox.clone() }.start();
            let subjects: Vec<_> = agents.iter().map(|it| agent_subject(&it.name)).collect();
            let own = subjects.iter().map(String::as_str);
            let own = if is_alone { vec![ANY_AGENT] } else { own.collect() };
            for subject in own.into_iter().chain([ALL_AGENTS]) {
                service.pump_batches::<ToAgent>(&bus, subject, door.clone().recipient()).await?;
            }
            let members = host.members.len()..host.members.len() + agents.len();
            host.by_subject.extend(subjects.into_iter().zip(members.clone()));
            host.links.push(Link { bus, members, was_connected: true });
            for settings in agents {
                let gpus = settings.machine.gpus.iter().map(|gpu| gpu.uuid.clone()).collect();
                let (core, effects) = Agent::start(host.clock.now(), settings, Saved::default());
                let (tasks, vacated) = Default::default();
                let has_new_readings = true;
                host.members.push(Member { link, core, gpus, tasks, vacated, has_new_readings });
                first_effects.push(effects);
            }
        }
        host.alarms = vec![Time(0); host.members.len()];
        first_effects.into_iter().enumerate().for_each(|(at, effects)| host.carry_out(at, effects));
        context.run(host);
        service.tick(STEP, mailbox.recipient());
        Ok(service)
    }

    fn post(&self, at: usize, post: Post) {
        let bus = &self.links[self.members[at].link].bus;
        if bus.is_connected() {
            bus.post(post);
        }
    }

    fn feed(&mut self, at: usize, input: Input) {
        let core = &mut self.members[at].core;
        let (was_welcome, now) = (core.is_welcome(), self.clock.now());
        let effects = core.handle(now, input);
        if core.is_welcome() && !was_welcome {
            self.condition.send_modify(|condition| condition.welcomed += 1);
        }
        self.carry_out(at, effects);
        let member = &self.members[at];
        let is_busy =
            member.has_new_readings || member.core.allocations().any(|it| it.time_limit.is_some());
        let report = member.core.next_report();
        self.alarms[at] =
            self.alarms[at].min(if is_busy { report.min(now + TICK) } else { report });
    }

    /// Stands in for the launcher. There is no journal, and no sandbox to collect.
    fn carry_out(&mut self, at: usize, effects: Vec<Effect>) {
        let mut effects = VecDeque::from(effects);
        while let Some(effect) = effects.pop_front() {
            let mut news = Vec::new();
            match effect {
                Effect::Post(post) => self.post(at, post),
                Effect::Start(launch) => news = self.begin(at, &launch),
                Effect::Kill { launch, .. } => {
                    news.extend(self.end(at, launch, Outcome::Signaled(SIGTERM)));
                }
                Effect::Exit(cause) => self.condition.send_modify(|it| it.failure = Some(cause)),
                _ => {}
            }
            if !news.is_empty() {
                let core = &mut self.members[at].core;
                effects.extend(core.handle(self.clock.now(), Input::Launcher(news)));
            }
        }
    }

    fn begin(&mut self, at: usize, launch: &Launch) -> Vec<(LaunchId, Progress)> {
        let (id, now) = (launch.allocation.launch, self.clock.now());
        let ends = run_time(&launch.process.command).map(|time| now + time);
        let task =
            Task { ends, gpus: launch.allocation.gpus.clone(), utilisation: utilisation(launch) };
        self.members[at].tasks.insert(id, task);
        self.slots.started.fetch_add(1, Relaxed);
        self.slots.in_gangs.fetch_add(launch.allocation.gang.is_some().into(), Relaxed);
        self.slots.preemptible.fetch_add(launch.allocation.preemptible.into(), Relaxed);
        // It fails only once the watcher has seen enough.
        self.slots.watcher.get().into_iter().for_each(|it| drop(it.send(launch.clone())));
        if let Some(vacated) = self.members[at].vacated.pop_front() {
            self.slots.gaps.add(Duration::from(now.since(vacated)).as_secs_f64());
        }
        self.members[at].has_new_readings = !self.members[at].gpus.is_empty();
        self.endings.extend(ends.map(|ends| (ends, at, id)));
        let mut news = vec![(id, Progress::Started)];
        if ends == Some(now) {
            news.extend(self.end(at, id, Outcome::Exited(0)));
        }
        news
    }

    fn end(&mut self, at: usize, id: LaunchId, outcome: Outcome) -> Option<(LaunchId, Progress)> {
        let (ends, now) = (self.members[at].tasks.remove(&id)?.ends, self.clock.now());
        if let Some(ends) = ends {
            self.endings.remove(&(ends, at, id));
        }
        self.slots.ended.fetch_add(1, Relaxed);
        self.members[at].vacated.push_back(ends.map_or(now, |ends| ends.min(now)));
        self.members[at].has_new_readings = !self.members[at].gpus.is_empty();
        Some((id, Progress::Ended(outcome.into())))
    }
}

impl Member {
    /// Stands in for NVML.
    fn readings(&self) -> Input {
        let reading = |uuid: &String| {
            let holders = self.tasks.values().filter(|task| task.gpus.contains(uuid));
            let percent = holders.map(|task| task.utilisation).max().unwrap_or(0);
            let mem_used_mib = Some(GPU_MEM_MIB * u64::from(percent) / 100);
            let (uuid, utilisation) = (uuid.clone(), Some(percent));
            GpuState { uuid, utilisation, mem_used_mib, ..GpuState::default() }
        };
        Input::Gpus(self.gpus.iter().map(reading).collect())
    }
}

impl Actor for Host {
    type Context = Context<Self>;
}

impl Actor for Door {
    type Context = Context<Self>;
}

impl Handler<InboundBatch<ToAgent>> for Door {
    type Result = ();

    fn handle(&mut self, batch: InboundBatch<ToAgent>, _: &mut Context<Self>) {
        self.host.do_send(Arrived(self.link, batch));
    }
}

impl actix::Message for Arrived {
    type Result = ();
}

impl Handler<Arrived> for Host {
    type Result = ();

    fn handle(&mut self, Arrived(link, InboundBatch(batch)): Arrived, _: &mut Context<Self>) {
        for Inbound { subject, message } in batch {
            if let Some(&at) = self.by_subject.get(subject.as_str()) {
                self.feed(at, Input::Message(message));
            } else if subject.as_str() == ALL_AGENTS {
                let members = self.links[link].members.clone();
                members.for_each(|at| self.feed(at, Input::Message(message.clone())));
            }
        }
    }
}

impl Handler<Tick> for Host {
    type Result = ();

    fn handle(&mut self, _: Tick, _: &mut Context<Self>) {
        let now = self.clock.now();
        if now >= self.next_link_check {
            self.next_link_check = now + TICK;
            let is_back = |link: &mut Link| {
                let connected = link.bus.is_connected();
                let was_away = !std::mem::replace(&mut link.was_connected, connected);
                (was_away && connected).then(|| link.members.clone())
            };
            let back: Vec<_> = self.links.iter_mut().filter_map(is_back).flatten().collect();
            back.into_iter().for_each(|at| self.feed(at, Input::Reconnected));
        }
        while let Some(&(ends, at, launch)) = self.endings.first()
            && ends <= now
        {
            self.endings.pop_first();
            let news = self.end(at, launch, Outcome::Exited(0));
            self.feed(at, Input::Launcher(news.into_iter().collect()));
        }
        if self.slots.are_gaps_wanted.load(Relaxed)
            && !std::mem::replace(&mut self.has_counted_gaps, true)
        {
            for &vacated in self.members.iter().flat_map(|member| &member.vacated) {
                self.slots.gaps.add(Duration::from(now.since(vacated)).as_secs_f64());
            }
            self.slots.hosts_counted.fetch_add(1, Relaxed);
        }
        for at in 0..self.members.len() {
            if self.alarms[at] > now {
                continue;
            }
            if std::mem::take(&mut self.members[at].has_new_readings) {
                self.feed(at, self.members[at].readings());
            }
            self.alarms[at] = Time(u64::MAX);
            self.feed(at, Input::Tick);
        }
    }
}
