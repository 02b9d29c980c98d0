//! A new proxy counts the launches on a large shard without flooding it.

use std::collections::{BTreeSet, VecDeque};

use bus_schema::AgentName;
use bus_schema::internal::{AgentPage, CountPart, Post, ShardId, Time, ToAgent, ToProxy, ToShard};
use bus_schema::v1::Verb;
use tender_framework_proxy::{Effect, Input, Proxy};

use crate::takeovers::{id, successor};

const AGENTS: usize = 800;
const BEGAN: u64 = 2000;

/// Returns the most questions that were on their way at once, and after how long offers were sought.
fn count(is_silent: impl Fn(usize) -> bool) -> (usize, u64) {
    count_in_line(is_silent, BEGAN)
}

fn count_in_line(is_silent: impl Fn(usize) -> bool, go_at: u64) -> (usize, u64) {
    let names: Vec<AgentName> =
        (0..AGENTS).map(|it| format!("a{it:03}").parse().unwrap()).collect();
    let mut proxy = successor(Proxy::new(id(), 1, Time(500)), &[Verb::Subscribe], BEGAN).in_line();
    let mut unheard: BTreeSet<_> = (0..AGENTS).filter(|&at| !is_silent(at)).collect();
    let (mut on_their_way, mut most) = (VecDeque::new(), 0);
    for now in (BEGAN..BEGAN + 60_000).step_by(10) {
        let mut inputs = vec![Input::Tick { connected: true }];
        inputs.extend((proxy.needs_a_go() && now >= go_at).then_some(Input::Go));
        if let Some((at, answer)) = on_their_way.pop_front() {
            let is_new = Option::is_none_or(at, |at| unheard.remove(&at));
            assert!(is_new, "agent {at:?} was asked twice");
            inputs.push(Input::Message(answer));
        }
        for effect in proxy.handle_all(Time(now), inputs) {
            match effect {
                Effect::Post(Post::Agent(agent, ToAgent::Count { round, .. })) => {
                    let at = names.binary_search(&agent).unwrap();
                    let part = Some(CountPart { round, index: 0, parts: 1 });
                    let answer = ToProxy::Statuses { agent, statuses: Vec::new(), part };
                    on_their_way.extend((!is_silent(at)).then_some((Some(at), answer)));
                }
                Effect::Post(Post::Shard(_, ToShard::Framework(note))) => {
                    if note.demand.is_some_and(|demand| !demand.classic.is_empty()) {
                        assert_eq!(
                            unheard.len(),
                            0,
                            "offers were sought while agents still answer"
                        );
                        return (most, now - BEGAN);
                    }
                    on_their_way.extend(note.page.map(|query| {
                        let (agents, started) = (names.clone(), Time(1));
                        let page = AgentPage {
                            fenced: true,
                            query,
                            agents,
                            more: false,
                            whole: true,
                            started,
                        };
                        let (shard, page) = (ShardId::FIRST, Some(page));
                        (None, ToProxy::Census { shard, all_heard: true, page })
                    }));
                }
                _ => {}
            }
        }
        most = most.max(on_their_way.len());
    }
    panic!("offers were never sought again")
}

#[test]
fn an_eighth_of_the_agents_are_asked_at_a_time() {
    let (most, millis) = count(|_| false);
    assert_eq!(most, AGENTS / 8);
    assert!(millis < 10 * AGENTS as u64 + 500, "{millis}");
}

#[test]
fn silent_agents_keep_no_other_from_being_counted_before_offers_resume() {
    let patterns: [fn(usize) -> bool; 3] = [|at| at < 300, |at| at % 3 == 0, |at| at % 50 == 0];
    for is_silent in patterns {
        let (most, millis) = count(is_silent);
        assert!(most <= AGENTS / 8 && millis < 20_000, "{most} at once, {millis} ms");
    }
}

#[test]
fn a_large_count_waits_for_its_go_but_not_for_ever_and_offers_wait_for_it() {
    let (_, at_once) = count(|_| false);
    for (go_after, waits) in [(4000, 3900..4100), (60_000, 5000..7000)] {
        let (_, millis) = count_in_line(|_| false, BEGAN + go_after);
        assert!(waits.contains(&(millis - at_once)), "{millis} against {at_once}");
    }
}
