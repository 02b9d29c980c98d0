//! What one allocator tells its peers.

use bus_schema::internal::{
    AgentNews, AgentReport, Epoch, Post, RoleTable, ShardId, ShardRun, Time, ToProxy, ToShard,
};
use bus_schema::v1::{RoleSettings, Verb};
use serde_json::{Value, from_value, json};
use tender_allocator::{Allocator, Input, RosterRecord};
use tender_framework_proxy::{Call, Effect, Proxy};

use crate::support::host;

fn run(shard: u16, epoch: u64) -> ShardRun {
    ShardRun { shard: ShardId(shard), epoch: Epoch(epoch), started: Time(0) }
}

fn limited(epoch: u64, shards: u16) -> Allocator {
    let mut settings = RoleSettings::new();
    settings.limit = "cpus=8".parse().unwrap();
    let roles = RoleTable {
        half_life: None,
        revision: 1,
        roles: [("lab".parse().unwrap(), settings)].into(),
    };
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
fn a_digest_is_whole_once_a_second_and_only_changes_in_between() {
    let mut allocator = limited(1, 2);
    assert!(sends(&mut allocator, 100, "Digest"));
    (0..9).for_each(|at| drop(allocator.handle(Time(100), registration(&format!("a{at}"), 1))));
    let stored = allocator.take_roster_changes().into_iter().map(|it| it.0).collect();
    allocator.handle(Time(100), Input::Stored(stored));
    assert!(sends(&mut allocator, 200, "DigestChange"));
    assert!(sends(&mut allocator, 1200, "Digest"));
}

#[test]
fn a_ledger_is_sent_changes_only_while_it_answers() {
    let mut allocator = limited(1, 1);
    assert!(sends(&mut allocator, 0, "BudgetRequest"));
    let verdict = json!({"to": run(0, 1), "seq": 1, "granted": []});
    allocator.handle(Time(1), message(json!({ "BudgetVerdict": verdict })));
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

#[test]
fn an_agent_with_too_many_frameworks_to_list_is_named_to_every_new_proxy() {
    let mut allocator = limited(1, 1);
    let Input::Message(ToShard::Agent(crowded)) = registration("crowded", 1) else { panic!() };
    let crowded = ToShard::Agent(AgentReport { frameworks: None, ..crowded });
    allocator.handle_all(Time(0), [registration("empty", 1), Input::Message(crowded)]);
    let note = json!({"Framework": {
        "framework": {"user": "ann", "name": "sweep"}, "term": 1, "epoch": 1, "seq": 1, "outcomes": [],
        "census": true, "page": {"round": 1}, "missing": [],
    }});
    let posts = allocator.handle(Time(1), message(note));
    let named = posts.into_iter().find_map(|post| match post {
        Post::Proxy(_, ToProxy::Census { page, .. }) => Some(page?.agents),
        _ => None,
    });
    assert_eq!(named, Some(vec!["crowded".parse().unwrap()]));
}

#[test]
fn a_shard_that_is_behind_reviews_few_requests_until_it_has_caught_up() {
    let mut proxy = Proxy::new(crate::takeovers::id(), 1, Time(0));
    let want = |at| json!({"id": format!("w{at}"), "resources": {"cpus": 1, "mem_mib": 1}});
    let demand = json!({"wants": Vec::from_iter((0..50).map(want))});
    let mut heap = Vec::new();
    for (verb, body) in [(Verb::Subscribe, json!({})), (Verb::Demand, demand)] {
        let body = body.to_string().into_bytes();
        let call = Call { verb, body: &body, session: None, traceparent: None };
        for effect in proxy.call(Time(1), call).1 {
            if let Effect::Post(Post::Shard(_, note)) = effect {
                heap.push(Input::Message(note));
            }
        }
    }
    heap.extend((0..100).map(|at| registration(&format!("a{at}"), 1)));
    let answered = |posts: Vec<Post>| -> usize {
        let count = |post| match post {
            Post::Proxy(_, ToProxy::Shard { news, .. }) => news.availabilities.len(),
            _ => 0,
        };
        posts.into_iter().map(count).sum()
    };
    let mut allocator = Allocator::new(run(0, 1), 1, RoleTable::default(), 1);
    let at_first = answered(allocator.handle_all(Time(2), heap));
    let then = answered(allocator.handle(Time(3), Input::Tick { connected: true }));
    assert!((1..=8).contains(&at_first) && at_first + then == 50, "{at_first} and {then}");
}
