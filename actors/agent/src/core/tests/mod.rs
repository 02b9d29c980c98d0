//! A rig that drives the core and keeps its journal.

mod activity;
mod ahead;
mod launches;
mod machine;
mod registration;
mod seeded;

use bus_schema::internal::*;
use bus_schema::v1::Reason;
use bus_schema::{FrameworkId, Milli, PortSet, Resources, Seconds};

use super::{Agent, Effect, Input, Outcome, Progress, Saved, Settings};

const IDENTITY: u64 = 7;
const SHARD: ShardRun = ShardRun { shard: ShardId::FIRST, epoch: Epoch(2), started: Time(1) };

pub(crate) fn id(seq: u64) -> LaunchId {
    LaunchId { offer: OfferId { shard: ShardId::FIRST, started: Time(1), seq }, index: 0 }
}

fn framework() -> FrameworkId {
    FrameworkId::new("ada".parse().unwrap(), "sweep".parse().unwrap())
}

/// 1 CPU and 1 GiB.
pub(crate) fn allocation(seq: u64) -> Allocation {
    Allocation {
        origin: Default::default(),
        heir_of: None,
        owner_since: Time(0),
        launch: id(seq),
        framework: framework(),
        task: format!("t{seq}").parse().unwrap(),
        owner: "ada".parse().unwrap(),
        role: "ada".parse().unwrap(),
        want: None,
        resources: Resources::new(Milli::ONE, 1024),
        gpus: Vec::new(),
        ports: Vec::new(),
        preemptible: false,
        urgent: false,
        gang: None,
        time_limit: None,
        grace: Seconds::new(10),
        labels: Default::default(),
    }
}

pub(crate) fn on_gpu(seq: u64, uuid: &str, share: u64) -> Allocation {
    let allocation = allocation(seq);
    let resources = allocation.resources.clone().with_gpus(Milli(share));
    Allocation { resources, gpus: vec![uuid.into()], ..allocation }
}

fn on_port(seq: u64, port: u16) -> Allocation {
    let mut allocation = Allocation { ports: vec![port], ..allocation(seq) };
    allocation.resources.ports = 1;
    allocation
}

fn order(reason: Reason, grace: Option<u64>) -> KillOrder {
    KillOrder { message: reason.to_string(), reason, grace: grace.map(Seconds::new) }
}

/// 4 CPUs, 8 GiB, the GPUs `a` and `b` and the ports 1 and 2.
pub(crate) fn settings() -> Settings {
    let gpu = |(uuid, minor): (&str, u32)| Gpu {
        uuid: uuid.into(),
        minor,
        model: "H100".into(),
        mem_mib: None,
        slice: None,
        closeness: vec![0, 0],
        fault: None,
    };
    let mut total = Resources::new(Milli::whole(4), 8192).with_gpus(Milli::whole(2));
    total.ports = 2;
    let (gpus, ports) = ([("a", 1), ("b", 0)].map(gpu).into(), PortSet::range(1, 2));
    let machine = Machine { total, gpus, ports, ..Machine::default() };
    Settings { name: "gpu-1".parse().unwrap(), identity: IDENTITY, machine }
}

/// The effects of one input.
#[derive(Debug, Default)]
struct Seen(Vec<Effect>);

impl Seen {
    fn started(&self) -> Vec<LaunchId> {
        let started = |effect: &Effect| match effect {
            Effect::Start(launch) => Some(launch.allocation.launch),
            _ => None,
        };
        self.0.iter().filter_map(started).collect()
    }

    fn reports(&self) -> Vec<(ShardId, &AgentNews)> {
        let reports = self.0.iter().filter_map(|effect| match effect {
            Effect::Post(Post::Shard(shard, ToShard::Agent(report))) => {
                Some((*shard, &report.news))
            }
            _ => None,
        });
        reports.collect()
    }

    fn registered_with(&self) -> Vec<ShardId> {
        let reports = self.reports().into_iter();
        reports.filter(|(_, it)| matches!(it, AgentNews::Register { .. })).map(|it| it.0).collect()
    }

    fn released(&self) -> Vec<LaunchId> {
        let released = self.reports().into_iter().flat_map(|(_, news)| match news {
            AgentNews::Released(launches) => launches.clone(),
            _ => Vec::new(),
        });
        released.collect()
    }

    fn for_proxies(&self) -> Vec<&ToProxy> {
        let messages = self.0.iter().filter_map(|effect| match effect {
            Effect::Post(Post::Proxy(_, message)) => Some(message),
            _ => None,
        });
        messages.collect()
    }

    fn statuses(&self) -> Vec<Status> {
        let statuses = self.for_proxies().into_iter().flat_map(|message| match message {
            ToProxy::Statuses { statuses, .. } => statuses.clone(),
            _ => Vec::new(),
        });
        statuses.collect()
    }

    #[track_caller]
    fn status(&self) -> Status {
        let [status] = self.statuses().try_into().unwrap();
        status
    }
}

struct Rig {
    agent: Agent,
    now: Time,
    incarnation: Time,
    saved: Saved,
}

impl Rig {
    fn unwelcomed(settings: Settings) -> (Self, Seen) {
        let now = Time(1000);
        let (agent, effects) = Agent::start(now, settings, Saved::default());
        (Self { agent, now, incarnation: now, saved: Saved::default() }, Seen(effects))
    }

    fn new() -> Self {
        let (mut rig, _) = Self::unwelcomed(settings());
        rig.welcome();
        rig
    }

    fn restart(&mut self) -> Seen {
        self.now = self.now + Seconds::new(1);
        let effects;
        (self.agent, effects) = Agent::start(self.now, settings(), self.saved.clone());
        self.incarnation = self.now;
        Seen(effects)
    }

    fn feed(&mut self, input: Input) -> Seen {
        let effects = self.agent.handle(self.now, input);
        for effect in &effects {
            if let Effect::Record(record) = effect {
                self.saved.apply(record.clone());
            }
        }
        Seen(effects)
    }

    fn tell(&mut self, message: ToAgent) -> Seen {
        self.feed(Input::Message(message))
    }

    fn welcome(&mut self) -> Seen {
        self.tell(welcome(SHARD, self.incarnation))
    }

    fn pass(&mut self, seconds: u64) -> Seen {
        self.now = self.now + Seconds::new(seconds);
        self.feed(Input::Tick)
    }

    fn permitted(&self, allocation: Allocation) -> Launch {
        let until = self.now + timing::LAUNCH_WINDOW;
        let process = bus_schema::task::ProcessSpec::new(vec!["true".into()]);
        Launch::new(allocation, Permit { incarnation: self.incarnation, until }, process)
    }

    fn send(&mut self, launch: &Launch) -> Seen {
        self.tell(ToAgent::Launch { from: SHARD, launches: vec![launch.clone()] })
    }

    fn launch(&mut self, allocation: Allocation) -> Seen {
        self.send(&self.permitted(allocation))
    }

    fn refs(&self, seq: u64) -> Vec<LaunchRef> {
        vec![LaunchRef { launch: id(seq), until: self.now + timing::LAUNCH_WINDOW }]
    }

    fn kill(&mut self, seq: u64, order: KillOrder) -> Seen {
        self.tell(ToAgent::Kill {
            framework: framework(),
            launches: self.refs(seq),
            are_slots: false,
            order,
            proxies: Epoch(0),
        })
    }

    fn query(&mut self, seq: u64) -> Seen {
        self.tell(ToAgent::Query {
            framework: framework(),
            launches: self.refs(seq),
            proxies: Epoch(0),
        })
    }

    fn ack(&mut self, seq: u64) -> Seen {
        self.tell(ToAgent::Ack { launches: vec![id(seq)], proxies: Epoch(0) })
    }

    fn progress(&mut self, seq: u64, progress: Progress) -> Seen {
        self.feed(Input::Launcher(vec![(id(seq), progress)]))
    }

    fn end(&mut self, seq: u64, outcome: Outcome) -> Seen {
        self.progress(seq, Progress::Ended(outcome.into()))
    }
}

fn welcome(from: ShardRun, incarnation: Time) -> ToAgent {
    ToAgent::Welcome { from, incarnation, pause: Seconds::new(0), proxies: Epoch(0) }
}
