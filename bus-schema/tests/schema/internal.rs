//! Internal messages travel as bincode, which several serde attributes break without a word.

use bus_schema::codec::Encoding;
use bus_schema::internal::*;
use bus_schema::v1::{
    Cause, GpuRow, Offer, OfferedGpu, Reason, RescindReason, RoleSettings, TaskState,
};
use bus_schema::{AgentName, FrameworkId, Milli, PortSet, Resources, Seconds};

use crate::damage::survives_damage;
use crate::{Message, assert_round_trips};

const RUN: ShardRun = ShardRun { shard: ShardId(1), epoch: Epoch(2), started: Time(1 << 40) };
const OFFER: OfferId = OfferId { shard: RUN.shard, started: RUN.started, seq: 300 };
const LAUNCH: LaunchId = LaunchId { offer: OFFER, index: 4 };
const PERMIT: Permit = Permit { incarnation: Time(5), until: Time(6) };

#[track_caller]
fn check<T: Message>(messages: impl IntoIterator<Item = T>) {
    for message in messages {
        assert_round_trips(&message);
        survives_damage(&message);
    }
}

fn name<T: std::str::FromStr<Err: std::fmt::Debug>>(text: &str) -> T {
    text.parse().unwrap()
}

fn resources() -> Resources {
    Resources::new(Milli(1500), 1024).with_gpus(Milli(500))
}

fn allocation() -> Allocation {
    Allocation {
        heir_of: None,
        origin: Origin { proxy: 1, serial: 2, epoch: RUN.epoch },
        owner_since: Time(3),
        launch: LAUNCH,
        framework: FrameworkId::batch(),
        task: name("t"),
        owner: name("ann"),
        role: name("a/b"),
        want: Some(name("w")),
        resources: resources(),
        gpus: vec!["GPU-1".into()],
        ports: vec![31000],
        preemptible: true,
        urgent: false,
        gang: None,
        time_limit: Some(Seconds::new(60)),
        grace: Seconds::from_millis(500),
        labels: [("k".into(), "v".into())].into(),
    }
}

fn launch() -> Launch {
    let mut process = bus_schema::task::ProcessSpec::new(vec!["true".into()]);
    process.env.insert("A".into(), "b".into());
    Launch::new(allocation(), PERMIT, process)
}

fn shape() -> Shape {
    Shape {
        spread: true,
        gpu_mem_mib: Some(8),
        mig: Some("1g.10gb".into()),
        is_sized_by_gpu: true,
        grouping: Some(Grouping::Within("rack".into())),
        priority: -3,
        role: name("a"),
        resources: resources(),
        constraints: vec![name("rack!=a|b")],
        preemptible: false,
        time_limit: None,
        gang: Some(2),
        outranks: 1,
        preempts_after: Some(Seconds::new(60)),
        owner: Some(name("ann")),
    }
}

#[test]
fn messages_to_agents() {
    let launches = vec![LaunchRef { launch: LAUNCH, until: Time(9) }];
    let order = KillOrder { reason: Reason::Reclaimed, message: "m".into(), grace: None };
    check([
        ToAgent::RollCall { from: RUN, shards: 2 },
        ToAgent::Launch { from: RUN, launches: vec![launch()] },
        ToAgent::Kill {
            framework: FrameworkId::batch(),
            launches,
            are_slots: true,
            order,
            proxies: RUN.epoch,
        },
        ToAgent::Ack { launches: vec![LAUNCH], proxies: RUN.epoch },
    ]);
}

#[test]
fn messages_to_shards() {
    let machine = Machine { total: resources(), ports: PortSet::range(1, 9), ..Machine::default() };
    let news = AgentNews::Register {
        machine: Box::new(machine),
        launches: vec![(allocation(), Seconds::new(3))],
        count: 1,
        highest_epoch: RUN.epoch,
    };
    let (incarnation, clock) = (Time(1), Time(2));
    let report = AgentReport {
        agent: name("a"),
        identity: u64::MAX,
        incarnation,
        seq: 1,
        clock,
        news,
        gpu_use: vec![GpuUse::default()],
        frameworks: Some(vec![FrameworkId::batch()]),
        proxies: RUN.epoch,
    };
    let launched = Outcome::Launched { launches: vec![launch()], hit_headroom: false };
    let note = FrameworkNote {
        framework: FrameworkId::batch(),
        term: 1,
        epoch: RUN.epoch,
        seq: 2,
        outcomes: vec![(OFFER, launched), (OFFER, Outcome::Lapsed)],
        demand: None,
        census: true,
        page: Some(AgentPageQuery { round: 1, after: Some(name("a")) }),
        missing: vec![name("b")],
    };
    let mut settings = RoleSettings::new();
    settings.limit = name("gpus=0,mem=1G,custom.x=0.5");
    let roles = RoleTable { half_life: None, revision: 1, roles: [(name("a/b"), settings)].into() };
    check([ToShard::Agent(report), ToShard::Framework(note), ToShard::Roles(roles)]);
}

#[test]
fn messages_to_proxies() {
    let mut offer = Offer::new(OFFER.to_string(), name("a"), name("r"), resources());
    offer.gpu_devices.push(OfferedGpu::new("GPU-1".into(), "H100".into(), Milli::ONE));
    check([GpuRow::new("GPU-1".into(), 0, "H100".into(), true)]);
    let news = ShardNews {
        grants: vec![Grant {
            id: OFFER,
            permit: PERMIT,
            round: 1,
            offer,
            gpu_shares: vec![("MIG-1".into(), bus_schema::Milli(142))],
        }],
        recalls: vec![(OFFER, RescindReason::Expired)],
        availabilities: vec![(name("w"), Availability::default(), vec![Place::default()])],
    };
    let statuses = vec![Status::new(allocation(), TaskState::Running)];
    check([
        ToProxy::Shard { from: RUN, term: 1, news },
        ToProxy::Statuses { agent: name("a"), statuses, part: None },
    ]);
}

#[test]
fn questions_to_shards_and_their_answers() {
    let inquiries = vec![Inquiry::Want { id: name("w"), shape: shape() }];
    check([ShardQuery::RoleUsage, ShardQuery::Explain { framework: None, inquiries }]);
    check([ShardQuery::CouldFit(Box::new(shape()))]);
    check([ShardAnswer::CouldFit(true)]);
    let predicate = ("is busy".into(), "are busy".into());
    let group = AgentGroup {
        has_room: true,
        cause: Cause::Busy,
        predicate,
        agents: 2,
        examples: vec![(1, "a".into())],
    };
    check([ShardAnswer::Explanations(vec![ShardExplanation {
        groups: vec![group],
        ..ShardExplanation::default()
    }])]);
}

#[test]
fn ids_come_back_from_their_text() {
    assert_eq!((name(&OFFER.to_string()), name(&LAUNCH.to_string())), (OFFER, LAUNCH));
}

#[test]
fn another_shard_takes_agents_only_for_itself() {
    for agent in (0..500).map(|number| name::<AgentName>(&format!("node-{number}"))) {
        assert!([ShardId::of(&agent, 4), ShardId(4)].contains(&ShardId::of(&agent, 5)));
    }
}

#[test]
fn what_launches_share_is_sent_once_and_they_arrive_whole() {
    let member = |index: u32| {
        let mut member = launch();
        member.allocation.launch.index = index;
        member.process.command.push("c".repeat(20_000));
        member
            .process
            .env
            .extend([("BIG".into(), "x".repeat(20_000)), ("RANK".into(), index.to_string())]);
        member.process.env.extend(index.is_multiple_of(3).then(|| ("SOME".into(), String::new())));
        member.process.output = Some(format!("/{index}.log"));
        let neighbours =
            Neighbours { id: LAUNCH, members: index / 100, gpus: vec!["g".repeat(40); 64] };
        member.neighbours = (index >= 100).then_some(neighbours);
        member.process.umask = (index == 500).then_some(0);
        member
    };
    let launches: Vec<_> = (0..1024).map(member).collect();
    let launched =
        |some: &[Launch]| Outcome::Launched { launches: some.into(), hit_headroom: true };
    let outcomes =
        launches.chunks(2).flat_map(|two| [(OFFER, launched(two)), (OFFER, Outcome::Lapsed)]);
    let note = FrameworkNote {
        framework: FrameworkId::batch(),
        term: 1,
        epoch: RUN.epoch,
        seq: 2,
        outcomes: outcomes.collect(),
        demand: None,
        census: false,
        page: None,
        missing: Vec::new(),
    };
    let command = ToAgent::Launch { from: RUN, launches };
    for encoding in [Encoding::Json, Encoding::Bincode] {
        let (to_shard, to_agent) =
            (encoding.encode(&note).unwrap(), encoding.encode(&command).unwrap());
        assert!(to_shard.len().max(to_agent.len()) < bus_schema::limits::MAX_MESSAGE_BYTES);
        assert!(encoding.decode::<FrameworkNote>(&to_shard).unwrap() == note);
        assert!(encoding.decode::<ToAgent>(&to_agent).unwrap() == command);
    }
}
