//! Agents that are down or broken.

use bus_schema::internal::timing::AGENT_LOST_AFTER;
use bus_schema::v1::JobState;

use super::*;
use crate::core::faulty::SHUNNED_FOR;
use crate::core::job::MAX_FAULTY_LAUNCHES;

fn on(agent: &str, mut update: Update) -> Update {
    update.agent = agent.parse().ok();
    update
}

fn unconfined(task: &str) -> Update {
    on("agent", update(task, TaskState::Failed, Some(Reason::IsolationFailed)))
}

#[test]
fn a_started_task_that_nobody_knows_is_queued_again_only_once_it_is_lost() {
    let mut bench = Bench::new();
    let job = bench.submit(array("1-3"));
    let tasks = bench.offer(&[3]);
    let all = |state: TaskState, reason: Option<Reason>| {
        Event::Updates(
            ids(&tasks).iter().map(|id| update(id, state.clone(), reason.clone())).collect(),
        )
    };
    let unknown = |id| update(id, TaskState::Lost, Some(Reason::UnknownTask));
    bench.event(all(TaskState::Running, None));
    bench.restart();
    bench.event(all(TaskState::Unreachable, Some(Reason::UnknownTask)));
    assert!(bench.offer(&[3]).is_empty());

    assert_eq!(bench.update(update("1.1.1", TaskState::Running, None)), []);
    bench.cancel(job, Some("2")).unwrap();
    bench.update(unknown("1.2.1"));
    assert_eq!(bench.status(job).job.tasks.cancelled, 1);
    assert!(outline(&bench.pass(AGENT_LOST_AFTER)).contains(&r#"Reconcile ["1.3.1"]"#.into()));
    assert!(bench.offer(&[3]).is_empty());
    bench.update(unknown("1.3.1"));
    let again = bench.offer(&[3]);
    assert_eq!((ids(&again), &*again[0].env["TENDER_ATTEMPT"]), (vec!["1.3.2"], "2"));
}

#[test]
fn a_broken_agent_is_passed_over_and_costs_no_retry_while_another_works() {
    let mut bench = Bench::new();
    let job = bench.submit(array("1-2"));
    bench.offer(&[2]);
    bench.update(on("other", exited("1.1.1", 0)));
    bench.update(unconfined("1.2.1"));
    for _ in 0..MAX_FAULTY_LAUNCHES {
        assert!(bench.offer(&[1]).is_empty());
        bench.pass(SHUNNED_FOR);
        let tasks = bench.offer(&[1]);
        assert_eq!(tasks[0].env["TENDER_ATTEMPT"], "1");
        bench.update(unconfined(ids(&tasks)[0]));
    }
    assert_eq!(bench.status(job).job.state, JobState::Failed);
}

#[test]
fn the_failure_of_the_only_agent_is_reported_at_once() {
    let mut bench = Bench::new();
    let job = bench.submit(array("1-3"));
    bench.offer(&[1]);
    bench.update(on("agent", exited("1.1.1", 0)));
    for _ in 0..2 {
        let tasks = bench.offer(&[1]);
        bench.update(unconfined(ids(&tasks)[0]));
    }
    assert_eq!(bench.status(job).job.exit_code, Some(125));
}

#[test]
fn the_tasks_of_a_job_that_the_log_has_lost_run_on_until_it_is_cancelled() {
    let mut bench = Bench::new();
    assert_eq!(bench.update(update("7.1.1", TaskState::Running, None)), []);
    let refusal = bench.cancel(JobId(7), None).unwrap_err();
    assert!(refusal.message.contains("1 live task(s) are being killed"), "{refusal}");
    bench.update(update("7.1.1", TaskState::Killed, None));
    assert!(bench.cancel(JobId(7), None).unwrap_err().message.contains("no longer kept"));
}
