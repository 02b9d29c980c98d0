//! A proxy gets messages that were meant for an earlier task, or tell of an earlier time.

use bus_schema::internal::timing::AGENT_LOST_AFTER;
use bus_schema::internal::{Post, Time, ToAgent, ToProxy};
use bus_schema::v1::{TaskState, Verb};
use serde_json::{Value, json};
use tender_framework_proxy::{Call, Effect, Input, Proxy};

use crate::upgrades::{id, kills, news, successor};

const BORN: u64 = 2000;
const SUCCESSOR: u64 = 8000;
const NOW: Time = Time(9000);

/// It has heard of task `t1`, which the proxy born at `accepted_by` launched.
fn knowing(accepted_by: u64, state: TaskState) -> Proxy {
    let mut proxy = successor(Proxy::new(id(), 1, Time(500)), &[Verb::Subscribe], BORN);
    proxy.handle(NOW, Input::Tick { connected: true });
    proxy.handle(NOW, news(1, json!({"proxy": accepted_by, "serial": 1}), state));
    proxy
}

fn call(proxy: &mut Proxy, verb: Verb, body: Value) -> Vec<Effect> {
    let body = body.to_string().into_bytes();
    let (answer, effects) =
        proxy.call(NOW, Call { verb, body: &body, session: None, traceparent: None });
    answer.unwrap();
    effects
}

#[test]
fn a_successors_task_is_killed_only_if_this_proxy_lives_on() {
    let kill = |proxy: &mut Proxy| kills(&call(proxy, Verb::Kill, json!({"tasks": ["t1"]})));
    assert!(kill(&mut knowing(500, TaskState::Running)));
    let mut replaced = knowing(SUCCESSOR, TaskState::Running);
    assert!(!kill(&mut replaced));
    let mut later = (1..=40).map(|step| Time(NOW.0 + 100 * step));
    assert!(later.any(|now| kills(&replaced.handle(now, Input::Tick { connected: true }))));
}

#[test]
fn an_ack_of_a_successors_update_closes_nothing() {
    let closes = |version: u64| {
        let ack = json!({"updates": [{"task": "t1", "version": version}]});
        let effects = call(&mut knowing(500, TaskState::Finished), Verb::Ack, ack);
        effects.iter().any(|it| matches!(it, Effect::Post(Post::Agent(_, ToAgent::Ack { .. }))))
    };
    let versions = [BORN * 1000 + 1, SUCCESSOR * 1000 + 1, (1 << 53) - 1];
    assert_eq!(versions.map(closes), [true, false, true]);
}

#[test]
fn a_task_that_is_called_lost_is_killed_in_case_its_agent_is_back() {
    let (agent, silence) = ("a".parse().unwrap(), AGENT_LOST_AFTER);
    let loss = Input::Message(ToProxy::AgentSilent { agent, silence, forgotten: true });
    assert!(kills(&knowing(500, TaskState::Running).handle(NOW, loss)));
}
