//! Which indexes are given ahead, and what becomes of those that come back.

use bus_schema::v1::ChangeJob;

use super::*;

/// Its first index has run for so long, and two slots are then offered.
fn launched_after(spec: JobSpec, millis: u64) -> (Bench, Vec<Task>) {
    let mut bench = Bench::new();
    bench.submit(spec);
    assert_eq!(ids(&bench.offer(&[1])), ["1.1.1"]);
    let mut ended = exited("1.1.1", 0);
    ended.run_secs = Some(Seconds::from_millis(millis));
    bench.update(ended);
    let tasks = bench.offer(&[2]);
    (bench, tasks)
}

#[test]
fn only_long_plain_arrays_give_ahead_and_fewer_the_longer_their_tasks() {
    let with = |change: fn(&mut JobSpec)| {
        let mut spec = array("1-1000");
        change(&mut spec);
        spec
    };
    let cases = [
        (array("1-1000"), 1, 30),
        (array("1-1000"), 100, 4),
        (array("1-1000"), 300, 0),
        (array("1-60"), 1, 0),
        (array("1-1000%100"), 1, 0),
        (with(|spec| spec.no_requeue = true), 1, 0),
        (with(|spec| spec.resources.ports = 1), 1, 0),
        (with(|spec| spec.resources.gpus = Milli::ONE), 1, 0),
    ];
    for (number, (spec, millis, expected)) in cases.into_iter().enumerate() {
        let (_, tasks) = launched_after(spec, millis);
        let ahead = tasks.iter().filter(|task| task.ahead).count();
        assert_eq!((tasks.len() - ahead, ahead), (2, expected), "case {number}");
    }
}

#[test]
fn no_slot_is_given_more_than_its_part_of_what_is_left() {
    let (mut bench, _) = launched_after(array("1-300"), 1);
    let tasks = bench.offer(&[48]);
    assert_eq!(tasks.len(), 48 + 48 * ((300 - 33 - 48) / 50));
}

#[test]
fn an_index_that_waits_is_queued_and_one_that_comes_back_has_had_no_attempt() {
    let mut spec = array("1-1000");
    spec.output = Some("/out/%a".into());
    let (mut bench, tasks) = launched_after(spec, 1);
    assert_eq!(
        (tasks[2].output.as_deref(), &*tasks[2].env["TENDER_TASK_INDEX"]),
        (Some("/out/4"), "4")
    );
    bench.update(update("1.4.1", TaskState::Lost, Some(Reason::NotReached)));
    bench.cancel(JobId(1), Some("5")).unwrap();
    bench.update(update("1.5.1", TaskState::Killed, Some(Reason::NotReached)));
    let attempts = bench.log.iter().filter(|(_, it)| matches!(it.change, Change::Attempt(_)));
    assert_eq!(attempts.count(), 1);
    bench.restart();
    bench.update(update("1.6.1", TaskState::Unreachable, Some(Reason::AgentSilent)));

    let counts = bench.status(JobId(1)).job.tasks;
    assert_eq!((counts.running, counts.queued, counts.finished, counts.cancelled), (3, 995, 1, 1));
    assert!(bench.why("ann", JobId(1)).iter().all(|it| it.code != Cause::LaunchRefused));
    let next = bench.offer(&[2]);
    assert_eq!((ids(&next), &*next[0].env["TENDER_ATTEMPT"]), (vec!["1.4.2", "1.34.1"], "1"));
}

#[test]
fn a_requeue_repeats_only_the_indexes_that_are_known_to_have_slots() {
    let (mut bench, _) = launched_after(array("1-1000"), 1);
    bench.update(exited("1.2.1", 0));
    bench.update(update("1.4.1", TaskState::Staging, None));
    assert_eq!(bench.status(JobId(1)).job.tasks.running, 2);
    let requeue = JobRequest::Control(Control::Requeue, ChangeJob::new(JobId(1)));
    bench.ask("ann", requeue).unwrap();
    (3..=6).for_each(|index| drop(bench.update(exited(&format!("1.{index}.1"), 0))));
    assert_eq!(ids(&bench.offer(&[3]))[..3], ["1.3.2", "1.4.2", "1.34.1"]);
}
