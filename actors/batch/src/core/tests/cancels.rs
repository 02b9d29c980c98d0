//! Cancelling some of an array.

use bus_schema::Indexes;
use bus_schema::v1::JobState;
use fastrand::Rng;

use super::*;

#[test]
fn running_retried_and_untried_indexes_are_cancelled_and_the_rest_go_on() {
    let mut bench = Bench::new();
    let mut spec = array("1-6");
    spec.retries = 1;
    let job = bench.submit(spec);
    bench.offer(&[3]);
    bench.update(exited("1.2.1", 1));
    bench.cancel(job, Some("1-2,5")).unwrap();
    let stored = bench.log.len();
    bench.cancel(job, Some("1-2,5")).unwrap();
    assert_eq!(bench.log.len(), stored);
    assert!(outline(&bench.restart()).contains(&r#"Kill ["1.1.1"]"#.into()));
    bench.update(update("1.1.1", TaskState::Killed, Some(Reason::KillRequested)));
    assert_eq!(ids(&bench.offer(&[9])), ["1.4.1", "1.6.1"]);
    bench.event(Event::Updates(["1.3.1", "1.4.1", "1.6.1"].map(|id| exited(id, 0)).into()));
    let row = bench.status(job).job;
    assert_eq!((row.state, row.tasks.finished, row.tasks.cancelled), (JobState::Cancelled, 3, 3));
}

#[test]
fn a_mistaken_cancel_does_nothing() {
    let mut bench = Bench::new();
    let (single, many) = (bench.submit(spec()), bench.submit(array("0-99999")));
    let cases = [
        (single, "0", "not an array"),
        (many, "", "empty"),
        (many, "5,100000", "no index 100000, only 0-99999"),
        (many, "0-99999:3", "10000 ranges"),
    ];
    for (job, indexes, cause) in cases {
        let problem = bench.cancel(job, Some(indexes)).unwrap_err();
        assert!(problem.message.contains(cause), "{problem}");
    }
    assert_eq!(bench.counts(), [100_001]);
}

#[test]
fn each_index_runs_once_unless_it_was_cancelled_first() {
    for seed in 0..100 {
        let (mut rng, mut bench) = (Rng::with_seed(seed), Bench::new());
        let job = bench.submit(array("0-78:2%5"));
        let mut owed: BTreeSet<u32> = (0..=78).step_by(2).collect();
        while !bench.wants.is_empty() {
            match rng.u8(..4) {
                0 => drop(bench.restart()),
                1 => {
                    let some: Indexes = (0..3).map(|_| rng.u32(..40) * 2).collect();
                    bench.cancel(job, Some(&some.to_string())).unwrap();
                    owed.retain(|&index| !some.contains(index));
                }
                _ => {
                    for task in bench.offer(&[rng.u32(1..4)]) {
                        let index = task.env["TENDER_TASK_INDEX"].parse().unwrap();
                        assert!(owed.remove(&index), "seed {seed}");
                        bench.update(exited(task.id.as_str(), 0));
                    }
                }
            }
            assert_eq!(bench.status(job).job.tasks.queued, owed.len() as u64, "seed {seed}");
        }
        assert!(owed.is_empty() && bench.status(job).job.state.is_final(), "seed {seed}");
    }
}
