//! What may wait for the next tick in a long array, and what may not.

use bus_schema::v1::Follow;

use super::*;
use crate::core::pace::{LONG_QUEUE, WORTH_A_MESSAGE};

const TICK: Seconds = Seconds::from_millis(100);
const AT_ONCE: [&str; 3] = ["Store", "Demand", "Ack"];

fn running(spec: JobSpec, slots: u32) -> Bench {
    let mut bench = Bench::new();
    bench.submit(spec);
    assert_eq!(bench.offer(&[slots]).len(), slots as usize);
    bench
}

#[test]
fn results_of_a_long_array_share_one_demand_and_one_ack() {
    let mut bench = running(array("1-1000"), 2);
    assert_eq!(outline(&bench.update(exited("1.1.1", 0))), ["Store"]);
    assert_eq!(ids(&bench.offer(&[1])), ["1.3.1"]);
    assert_eq!(outline(&bench.update(exited("1.2.1", 1))), ["Store"]);
    assert_eq!(bench.counts(), [1000]);
    let effects = bench.pass(TICK);
    assert_eq!(outline(&effects), ["Demand", "Ack"]);
    assert!(calls(&effects).any(|call| matches!(call, Call::Ack(ack) if ack.updates.len() == 2)));
    assert_eq!(bench.counts(), [998]);
}

#[test]
fn a_result_that_lets_a_task_start_or_comes_near_the_end_does_not_wait() {
    let mut limited = running(array("1-1000%100"), 2);
    assert_eq!(outline(&limited.update(exited("1.1.1", 0))), ["Store", "Ack"]);
    let mut retried = running(
        spec_with(|spec| {
            spec.array = array("1-1000").array;
            spec.retries = 1;
        }),
        2,
    );
    assert_eq!(outline(&retried.update(exited("1.1.1", 1))), ["Store", "Ack"]);
    let mut short = running(array(&format!("1-{LONG_QUEUE}")), 2);
    assert_eq!(outline(&short.update(exited("1.1.1", 0))), AT_ONCE);
}

#[test]
fn a_new_job_is_declared_at_once_and_takes_the_waiting_acks_along() {
    let mut bench = running(array("1-1000"), 2);
    bench.update(exited("1.1.1", 0));
    bench.submit(spec());
    assert_eq!(bench.counts(), [1000]);
    assert!(bench.core.session.acks.is_empty());
}

#[test]
fn only_so_many_results_wait() {
    // One accept does not hold so many.
    let mut bench = running(array("1-1000"), WORTH_A_MESSAGE as u32 / 2);
    bench.offer(&[WORTH_A_MESSAGE as u32 / 2]);
    for index in 1..WORTH_A_MESSAGE {
        assert_eq!(outline(&bench.update(exited(&format!("1.{index}.1"), 0))), ["Store"]);
    }
    assert_eq!(outline(&bench.update(exited(&format!("1.{WORTH_A_MESSAGE}.1"), 0))), AT_ONCE);
}

#[test]
fn a_follower_of_a_long_array_is_told_on_a_tick() {
    let mut bench = running(array("1-1000"), 2);
    let mut follow = Follow::new(JobId(1));
    follow.wait_ms = 2000;
    let request = JobRequest::Follow(follow);
    assert!(bench.feed(Input::Request { from: caller("ann"), request }).is_empty());
    assert_eq!(outline(&bench.update(exited("1.1.1", 0))), ["Store"]);
    assert_eq!(outline(&bench.pass(TICK)), ["Demand", "Ack", "AnswerFromLog"]);
}
