//! A proxy gets messages that were meant for an earlier task, or tell of an earlier time.

use bus_schema::internal::timing::AGENT_LOST_AFTER;
use bus_schema::internal::{Epoch, Post, Time, ToProxy};
use bus_schema::v1::{TaskState, Verb};
use serde_json::{Value, json};
use tender_framework_proxy::{Call, Effect, Input, Proxy};

use crate::takeovers::{id, kills, news, successor};

const BORN: u64 = 2000;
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
fn a_proxys_commands_bear_its_epoch_and_it_steps_down_for_a_later_one() {
    let mut proxy = knowing(500, TaskState::Running).under_lease(Epoch(4));
    let epochs = call(&mut proxy, Verb::Kill, json!({"tasks": ["t1"]})).into_iter().map(|effect| {
        if let Effect::Post(Post::Agent(_, command)) = effect { command.proxies() } else { None }
    });
    assert_eq!(epochs.flatten().collect::<Vec<_>>(), [Epoch(4)]);
    let steps_down = |epoch| {
        let effects = proxy.handle(NOW, Input::Message(ToProxy::Outranked(Epoch(epoch))));
        effects.iter().any(|it| matches!(it, Effect::StepDown(_)))
    };
    assert_eq!([4, 5].map(steps_down), [false, true]);
}

#[test]
fn a_task_that_is_called_lost_is_killed_in_case_its_agent_is_back() {
    let (agent, silence) = ("a".parse().unwrap(), AGENT_LOST_AFTER);
    let loss = Input::Message(ToProxy::AgentSilent { agent, silence, forgotten: true });
    assert!(kills(&knowing(500, TaskState::Running).handle(NOW, loss)));
}
