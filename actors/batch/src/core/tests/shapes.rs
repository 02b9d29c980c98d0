//! More waiting shapes than a demand holds.

use bus_schema::limits::{MAX_CALL_BYTES, MAX_WANTS};

use super::*;
use crate::core::spec::json_bytes;
use crate::core::wants::{GANGS_OF_A_SHAPE, TURN};

/// Without a demand for each, which would take long.
fn submit_all(bench: &mut Bench, specs: impl Iterator<Item = JobSpec>) {
    bench.refuse(Code::Unavailable, |call| matches!(call, Call::Demand(_)));
    for spec in specs {
        bench.submit(spec);
    }
    bench.script = Box::new(|_| None);
    bench.pass(Seconds::from_millis(100));
}

fn sized(mem_mib: u64) -> JobSpec {
    spec_with(|spec| spec.resources.mem_mib = mem_mib)
}

#[test]
fn only_the_first_of_many_identical_gangs_are_declared() {
    let mut bench = Bench::new();
    submit_all(&mut bench, (0..1005).map(|_| spec_with(|spec| spec.gang = Some(2))));
    bench.submit(spec());
    assert_eq!(bench.counts(), [vec![2; GANGS_OF_A_SHAPE], vec![1]].concat());
    let why = bench.why("ann", JobId(1005));
    assert!(why[0].message.starts_with("1004 jobs of ann and of this shape go first"), "{why:?}");
    bench.offer(&[2]);
    assert_eq!(bench.wants[GANGS_OF_A_SHAPE].id.as_str(), format!("job-{}", GANGS_OF_A_SHAPE + 1));
}

#[test]
fn a_job_in_another_role_is_declared_at_once() {
    let mut bench = Bench::new();
    submit_all(&mut bench, (1..1500).map(sized));
    bench.submit(spec_with(|spec| spec.role = "ann/other".parse().ok()));
    assert_eq!(bench.wants.last().unwrap().role, "ann/other".parse().ok());
}

#[test]
fn every_shape_gets_a_turn_while_the_oldest_keep_their_place() {
    let wordy = |mem_mib| {
        let mut spec = sized(mem_mib);
        spec.constraints = vec![format!("rack!={}", "x".repeat(4000)).parse().unwrap()];
        spec
    };
    for (count, spec) in [(2000, &sized as &dyn Fn(u64) -> JobSpec), (200, &wordy)] {
        let mut bench = Bench::new();
        submit_all(&mut bench, (1..=count).map(spec));
        let mut seen = BTreeSet::new();
        for _ in 0..8 {
            assert!(bench.wants.len() <= MAX_WANTS && json_bytes(&bench.wants) < MAX_CALL_BYTES);
            assert_eq!(bench.wants[0].id.as_str(), "job-1");
            seen.extend(bench.wants.iter().map(|want| want.id.clone()));
            bench.pass(TURN);
        }
        assert_eq!(seen.len() as u64, count);
    }
}

#[test]
fn a_new_shape_gets_the_next_turn_and_keeps_it_while_it_launches() {
    let mut bench = Bench::new();
    submit_all(&mut bench, (100..2100).map(sized));
    let want = format!("job-{}", bench.submit(array("1-100")));
    bench.pass(TURN);
    for _ in 0..10 {
        let last = bench.wants.last().unwrap().clone();
        assert_eq!(last.id.as_str(), want);
        bench.pass(Seconds::new(1));
        assert_eq!(launched(&bench.event(Event::Offers(vec![offer(&last, "o", 1)]))).len(), 1);
    }
}

#[test]
fn a_job_that_must_wait_for_a_turn_costs_no_demand_and_one_of_a_higher_priority_is_declared_at_once()
 {
    let mut bench = Bench::new();
    submit_all(&mut bench, (100..2100).map(sized));
    bench.refuse(Code::Unavailable, |call| matches!(call, Call::Demand(_)));
    bench.submit(sized(1));
    assert!(!bench.core.queue.wants.changed && bench.core.session.declared.is_some());
    bench.script = Box::new(|_| None);
    bench.submit(spec_with(|spec| spec.priority = 1));
    assert_eq!(bench.wants.last().unwrap().priority, 1);
}

#[test]
fn a_stream_of_changes_among_so_many_gathers_until_a_tick() {
    let mut bench = Bench::new();
    submit_all(&mut bench, (100..2100).map(sized));
    (0..100).for_each(|_| _ = bench.submit(sized(100)));
    assert!((2..40).contains(&bench.counts()[0]));
    bench.pass(Seconds::from_millis(100));
    assert_eq!(bench.counts()[0], 101);
}
