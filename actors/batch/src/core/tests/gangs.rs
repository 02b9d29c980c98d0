//! Gangs start, fail and are queued again as one.

use bus_schema::v1::JobState;

use super::*;

fn gang_of_three(retries: u32) -> (Bench, JobId) {
    let mut bench = Bench::new();
    let job = bench.submit(spec_with(|spec| (spec.gang, spec.retries) = (Some(3), retries)));
    (bench, job)
}

fn brought_down(task: &str) -> Update {
    update(task, TaskState::Failed, Some(Reason::GangFailed))
}

#[test]
fn members_start_together_and_know_where_to_meet() {
    let (mut bench, _) = gang_of_three(0);
    assert!(bench.wants[0].gang);
    assert!(bench.offer(&[2]).is_empty());
    let tasks = bench.offer(&[1, 2]);
    assert_eq!(tasks[0].port_numbers, [31000]);
    for (rank, (task, offer)) in tasks.iter().zip(["o0", "o1", "o1"]).enumerate() {
        let env = ["MASTER_ADDR", "MASTER_PORT", "NNODES", "NODE_RANK"].map(|name| &task.env[name]);
        assert_eq!(env, ["host-o0", "31000", "3", &rank.to_string()]);
        assert_eq!(task.offer.as_deref(), Some(offer));
    }
}

#[test]
fn the_first_failure_is_blamed_even_if_its_news_comes_late() {
    let (mut bench, job) = gang_of_three(0);
    bench.offer(&[3]);
    bench.update(brought_down("1.0.1"));
    bench.update(exited("1.2.1", 4));
    assert_eq!(bench.counts(), [3]);
    assert!(outline(&bench.pass(Seconds::new(2))).contains(&r#"Kill ["1.1.1"]"#.into()));
    assert_eq!(outline(&bench.update(exited("1.1.1", 1))), ["Store", "Demand", "Ack"]);
    let status = bench.status(job);
    assert_eq!((status.job.exit_code, status.failures[0].example.index), (Some(4), 2));
}

#[test]
fn a_preempted_gang_runs_again_whole_and_keeps_its_retry() {
    let (mut bench, job) = gang_of_three(1);
    bench.offer(&[3]);
    let preempted = update("1.2.1", TaskState::Preempted, Some(Reason::Reclaimed));
    bench.event(Event::Updates(vec![exited("1.0.1", 0), exited("1.1.1", 1), preempted]));
    bench.restart();
    assert_eq!(ids(&bench.offer(&[3])), ["1.0.2", "1.1.2", "1.2.2"]);
    bench.event(Event::Updates(vec![
        exited("1.0.2", 1),
        brought_down("1.1.2"),
        brought_down("1.2.2"),
    ]));
    let tasks = bench.offer(&[3]);
    bench.event(Event::Updates(ids(&tasks).into_iter().map(|task| exited(task, 0)).collect()));
    let row = bench.status(job).job;
    assert_eq!((row.state, row.tasks.finished), (JobState::Finished, 3));
}

#[test]
fn a_gang_that_ends_with_nobody_at_fault_is_queued_again() {
    let (mut bench, job) = gang_of_three(0);
    bench.offer(&[3]);
    bench.event(Event::Updates(["1.0.1", "1.1.1", "1.2.1"].map(brought_down).into()));
    assert_eq!(bench.status(job).job.tasks.queued, 3);
}
