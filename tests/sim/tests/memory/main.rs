//! The cores' memory stays flat once their bounded histories are full.

#![allow(clippy::unwrap_used, clippy::panic, reason = "this is all test code")]

mod rig;

use bus_schema::internal::{
    AgentNews, AgentReport, Epoch, RoleTable, ShardId, ShardRun, Time, ToShard,
};
use bus_schema::v1::Verb;
use bus_schema::{FrameworkId, Milli, Resources};
use serde_json::json;
use tender_allocator::{Allocator, Input};

use self::rig::Rig;

/// How much more is allocated after `work` than before.
fn growth(work: impl FnOnce()) -> i64 {
    allocation_counter::measure(work).bytes_current
}

#[test]
fn memory_is_flat_over_200_000_declines_and_revives() {
    let (mut rig, id) = (Rig::new(), "ann.picky".parse::<FrameworkId>().unwrap());
    rig.call(&id, Verb::Subscribe, &json!({})).unwrap();
    let mut call = |calls: u32| {
        for _ in 0..calls / 2 {
            rig.call(&id, Verb::Revive, &json!({})).unwrap();
            let offered = (0..1000).any(|_| {
                rig.pass(5);
                !rig.offers.is_empty()
            });
            assert!(offered, "`revive` brought no offer");
            let decline = json!({ "offers": std::mem::take(&mut rig.offers), "refuse_secs": 3600 });
            assert_eq!(rig.call(&id, Verb::Decline, &decline).unwrap(), json!({}));
        }
    };
    call(20_000);
    let grown = growth(|| call(200_000));
    assert!(grown < 100_000, "200,000 calls left {grown} more bytes allocated");
}

#[test]
fn memory_is_flat_over_100_000_finished_tasks() {
    let mut rig = Rig::new();
    rig.submit(171_000);
    let mut finish = |tasks: u64| {
        let finished = (0..100_000).any(|_| {
            rig.pass(1000);
            rig.finished >= tasks
        });
        assert!(finished, "only {} tasks have finished", rig.finished);
    };
    // An agent remembers its last 20,000 removals, and its launches of the last minute.
    finish(70_000);
    let grown = growth(|| finish(170_000));
    assert!(grown < 400_000, "100,000 tasks left {grown} more bytes allocated");
}

#[test]
fn an_idle_agent_costs_its_allocator_under_4_kib() {
    const AGENTS: i64 = 5000;
    let (run, total) = (
        ShardRun { shard: ShardId::FIRST, epoch: Epoch(1), started: Time(0) },
        Resources::new(Milli::whole(64), 1 << 20),
    );
    for gpus in [0, 8] {
        let mut allocator = Allocator::new(run, 1, RoleTable::default(), 1);
        let mut register = |name: String| {
            let machine =
                tender_sim::machine(&name, total.clone().with_gpus(Milli::whole(gpus)), "H100");
            let (machine, highest_epoch) = (Box::new(machine), run.epoch);
            let report = AgentReport {
                agent: name.parse().unwrap(),
                identity: 1,
                incarnation: Time(1),
                seq: 1,
                clock: Time(1),
                news: AgentNews::Register {
                    machine,
                    launches: Vec::new(),
                    count: 0,
                    highest_epoch,
                },
                gpu_use: Vec::new(),
                frameworks: Some(Vec::new()),
                proxies: Epoch(0),
            };
            allocator.handle(Time(0), Input::Message(ToShard::Agent(report)));
            let stored = allocator.take_roster_changes().into_iter().map(|it| it.0).collect();
            allocator.handle(Time(0), Input::Stored(stored));
        };
        let each = growth(|| (0..AGENTS).for_each(|at| register(format!("node-{at}")))) / AGENTS;
        println!("an idle agent with {gpus} GPUs takes {each} bytes");
        assert!(each < 4096, "an idle agent with {gpus} GPUs takes {each} bytes");
    }
}

#[test]
fn a_waiting_job_with_its_neighbours_8_kib_of_variables_takes_under_3_kib() {
    const JOBS: u64 = 3000;
    let mut core = tender_batch::core::Core::<()>::default();
    let mut submit = |id: u64| {
        let mut env = json!({"SEED": id.to_string()});
        (0..82).for_each(|it| env[format!("VARIABLE_{it:03}")] = format!("{it:88}").into());
        let resources = json!({"cpus": 1, "mem_mib": 64 + id / 10});
        let spec = json!({"command": ["true"], "resources": resources, "env": env});
        let (token, want) = (format!("{id:32}"), format!("job-{}", id / 10));
        let submitted = json!({"user": "ann", "token": token, "want": want, "spec": spec});
        let entry = json!({"at_ms": id, "change": {"submitted": submitted}});
        core.replay(id, bus_schema::v1::JobId(id), &serde_json::from_value(entry).unwrap());
    };
    let each = growth(|| (1..=JOBS).for_each(&mut submit)) / JOBS as i64;
    println!("a waiting job takes {each} bytes");
    assert!(each < 3072, "a waiting job takes {each} bytes");
}
