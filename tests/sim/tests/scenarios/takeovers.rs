//! A proxy takes over from another, and tells their launches apart by their origins.

use bus_schema::FrameworkId;
use bus_schema::internal::{Post, Status, Time, ToAgent, ToProxy};
use bus_schema::v1::{TaskState, Verb};
use serde_json::{Value, from_value, json};
use tender_framework_proxy::{Call, Effect, Input, Proxy};

pub fn id() -> FrameworkId {
    "ann.sweep".parse().unwrap()
}

/// The proxy that takes over at `at`, after this one has had these calls.
pub fn successor(mut proxy: Proxy, verbs: &[Verb], at: u64) -> Proxy {
    let call =
        |verb: &Verb| Call { verb: verb.clone(), body: b"", session: None, traceparent: None };
    let effects = verbs.iter().flat_map(|verb| proxy.call(Time(at - 500), call(verb)).1);
    let stored =
        effects.filter_map(|it| if let Effect::Store(record) = it { record } else { None });
    Proxy::restore(id(), 1, Time(at), stored.last().unwrap())
}

/// What agent `a` says of task `t<seq>`.
pub fn news(seq: u64, origin: Value, state: TaskState) -> Input {
    let allocation = json!({
        "launch": {"offer": {"shard": 0, "started": 1, "seq": seq}, "index": 0}, "framework": id(),
        "task": format!("t{seq}"), "owner": "ann", "role": "ann", "resources": {}, "gpus": [],
        "ports": [], "preemptible": false, "grace": 1, "labels": {}, "origin": origin,
    });
    let statuses = vec![Status::new(from_value(allocation).unwrap(), state)];
    Input::Message(ToProxy::Statuses { agent: "a".parse().unwrap(), statuses, part: None })
}

pub fn kills(effects: &[Effect]) -> bool {
    effects.iter().any(|it| matches!(it, Effect::Post(Post::Agent(_, ToAgent::Kill { .. }))))
}

fn is_killed(proxy: &mut Proxy, seq: u64, origin: Value) -> bool {
    kills(&proxy.handle(Time(3000), news(seq, origin, TaskState::Running)))
}

#[test]
fn a_stored_teardown_spares_the_next_sessions_tasks() {
    let second = successor(Proxy::new(id(), 1, Time(500)), &[Verb::Subscribe], 2000);
    let mut third = successor(second, &[Verb::Teardown, Verb::Subscribe], 3000);
    assert!(is_killed(&mut third, 1, json!({"proxy": 500, "serial": 1})));
    assert!(!is_killed(&mut third, 2, json!({"proxy": 2000, "serial": 2_000_009})));
}
