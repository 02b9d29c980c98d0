//! What one allocator tells its peers, of this release and of the one before.

use bus_schema::internal::{
    AgentNews, AgentReport, Epoch, Post, RoleTable, ShardId, ShardRun, Time, ToShard,
};
use bus_schema::v1::RoleSettings;
use serde_json::{Value, from_value, json};
use tender_allocator::{Allocator, Input, RosterRecord};

use crate::support::host;

fn run(shard: u16, epoch: u64) -> ShardRun {
    ShardRun { shard: ShardId(shard), epoch: Epoch(epoch), started: Time(0) }
}

fn limited(epoch: u64, shards: u16) -> Allocator {
    let mut settings = RoleSettings::new();
    settings.limit = "cpus=8".parse().unwrap();
    let roles = RoleTable { revision: 1, roles: [("lab".parse().unwrap(), settings)].into() };
    Allocator::new(run(0, epoch), shards, roles, 1)
}

fn registration(name: &str, epoch: u64) -> Input {
    let machine = Box::new(host(name, "cpus=1"));
    Input::Message(ToShard::Agent(AgentReport {
        proxies: Default::default(),
        agent: name.parse().unwrap(),
        identity: 1,
        incarnation: Time(1),
        seq: 1,
        clock: Time(1),
        news: AgentNews::Register {
            machine,
            launches: vec![],
            count: 0,
            highest_epoch: Epoch(epoch),
        },
        gpu_use: Vec::new(),
        frameworks: Some(Vec::new()),
    }))
}

fn message(json: Value) -> Input {
    Input::Message(from_value(json).unwrap())
}

/// Whether a tick sends a message of this name to a shard.
fn sends(allocator: &mut Allocator, at: u64, name: &str) -> bool {
    allocator.handle(Time(at), Input::Tick { connected: true }).iter().any(|post| {
        matches!(post, Post::Shard(_, it) | Post::AllShards(it) if json!(it).get(name).is_some())
    })
}

#[test]
fn digests_are_whole_while_a_peer_cannot_read_changes() {
    for (reads_changes, expected) in [(false, "Digest"), (true, "DigestChange")] {
        let mut allocator = limited(1, 2);
        let mut digest = json!({
            "from": run(1, 1), "seq": 1, "usage": [], "agents": [0, 0], "gpu_work_waits": false, "launching": false,
            "capacity": {"total": {}, "beside_gpus": {}, "beside_idle_gpus": {}, "agents_without_gpus": 0},
        });
        if reads_changes {
            digest["reads_changes"] = json!(true);
        }
        allocator.handle(Time(0), message(json!({ "Digest": digest })));
        assert!(sends(&mut allocator, 100, "Digest"));
        (0..9).for_each(|at| drop(allocator.handle(Time(100), registration(&format!("a{at}"), 1))));
        let stored = allocator.take_roster_changes().into_iter().map(|it| it.0).collect();
        allocator.handle(Time(100), Input::Stored(stored));
        assert!(sends(&mut allocator, 200, expected));
        assert!(sends(&mut allocator, 1200, "Digest"));
    }
}

#[test]
fn a_ledger_is_sent_changes_only_while_it_answers_and_says_that_it_reads_them() {
    let mut allocator = limited(1, 1);
    assert!(sends(&mut allocator, 0, "BudgetRequest"));
    let mut verdict = json!({"to": run(0, 1), "seq": 1, "granted": []});
    allocator.handle(Time(1), message(json!({ "BudgetVerdict": verdict })));
    assert!(sends(&mut allocator, 1000, "BudgetRequest"));
    (verdict["seq"], verdict["reads_changes"]) = (json!(2), json!(true));
    allocator.handle(Time(1001), message(json!({ "BudgetVerdict": verdict })));
    assert!(sends(&mut allocator, 2000, "BudgetChange"));
    assert!(sends(&mut allocator, 3000, "BudgetRequest"));
}

#[test]
fn a_successor_reports_no_usage_while_its_agents_are_still_arriving() {
    let mut allocator = limited(2, 1);
    let names = (0..20).map(|at| format!("a{at}").parse().unwrap());
    allocator.expect_agents(names.map(|name| (name, RosterRecord::default())));
    for at in 0..10 {
        allocator.handle(Time(at * 600), registration(&format!("a{at}"), 2));
        assert!(!sends(&mut allocator, at * 600 + 500, "BudgetRequest"));
    }
    assert!(sends(&mut allocator, 6400, "BudgetRequest"));
}

#[test]
fn the_successor_of_a_large_shard_waits_for_registrations_to_be_repeated() {
    let mut allocator = limited(2, 1);
    let names = (0..6000).map(|at| format!("a{at}").parse().unwrap());
    allocator.expect_agents(names.map(|name| (name, RosterRecord::default())));
    assert!((1..5).all(|second| !sends(&mut allocator, second * 1000, "BudgetRequest")));
    assert!(sends(&mut allocator, 5000, "BudgetRequest"));
}
