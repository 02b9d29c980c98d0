//! Holding, requeueing and updating jobs, and the options that say when they run.

use bus_schema::v1::{ChangeJob, JobRow, JobState, UpdateJob, Warning};

use super::*;

fn control(bench: &mut Bench, user: &str, control: Control, job: JobId) -> Result<Answer, Problem> {
    bench.ask(user, JobRequest::Control(control, ChangeJob::new(job)))
}

fn updating(job: JobId, change: impl FnOnce(&mut UpdateJob)) -> Input<()> {
    let mut update = UpdateJob::new(job);
    change(&mut update);
    Input::Request { from: caller("ann"), request: JobRequest::Update(Box::new(update)) }
}

fn row(bench: &mut Bench, job: JobId) -> JobRow {
    bench.status(job).job
}

fn running(task: &str, limit: Option<u64>) -> Update {
    let mut update = update(task, TaskState::Running, None);
    update.time_limit_secs = limit.map(Seconds::new);
    update
}

fn extensions(effects: &[Effect<()>]) -> Vec<Seconds> {
    let limit =
        |call: &Call| if let Call::Extend(it) = call { Some(it.time_limit_secs) } else { None };
    calls(effects).filter_map(limit).collect()
}

#[test]
fn a_held_job_asks_for_nothing_through_a_restart_and_an_administrators_hold_is_theirs_to_end() {
    let mut bench = Bench::new();
    let job = bench.submit(array("1-3"));
    bench.offer(&[1]);
    assert_eq!(
        control(&mut bench, "bob", Control::Hold, job).unwrap_err().code,
        Code::NotPermitted
    );
    control(&mut bench, "ann", Control::Hold, job).unwrap();
    control(&mut bench, "_tender", Control::Hold, job).unwrap();
    bench.restart();
    assert_eq!((bench.counts(), bench.why("bob", job)[0].code.clone()), (vec![1], Cause::JobHeld));
    assert_eq!(
        control(&mut bench, "ann", Control::Release, job).unwrap_err().code,
        Code::NotPermitted
    );
    control(&mut bench, "_tender", Control::Release, job).unwrap();
    assert_eq!(bench.counts(), [3]);
}

#[test]
fn a_requeue_costs_no_retry_and_its_repeat_ends_no_second_attempt() {
    let mut bench = Bench::new();
    let job = bench.submit(spec());
    let mut change = ChangeJob::new(job);
    change.token = Some("once".into());
    let request = JobRequest::Control(Control::Requeue, change);
    assert!(bench.ask("ann", request.clone()).unwrap_err().message.contains("queued already"));
    bench.offer(&[1]);
    bench.update(running("1.0.1", None));
    let effects = bench.feed(Input::Request { from: caller("ann"), request: request.clone() });
    assert_eq!(outline(&effects)[..3], ["Store", r#"Kill ["1.0.1"]"#, "Answer"]);
    bench.update(update("1.0.1", TaskState::Killed, Some(Reason::KillRequested)));
    assert_eq!(bench.offer(&[1])[0].env["TENDER_ATTEMPT"], "2");
    assert_eq!(outline(&bench.feed(Input::Request { from: caller("ann"), request })), ["Answer"]);
}

#[test]
fn a_requeue_of_one_index_outranks_its_exit_code_and_spares_the_others() {
    let mut bench = Bench::new();
    let mut change = ChangeJob::new(bench.submit(array("1-2")));
    change.indexes = "2".parse().ok();
    bench.offer(&[2]);
    bench.ask("ann", JobRequest::Control(Control::Requeue, change)).unwrap();
    bench.restart();
    bench.event(Event::Updates(vec![exited("1.1.1", 0), exited("1.2.1", 0)]));
    assert_eq!(ids(&bench.offer(&[2])), ["1.2.2"]);
}

#[test]
fn a_job_that_must_not_be_requeued_fails_once_it_has_begun() {
    let mut bench = Bench::new();
    let job = bench.submit(spec_with(|spec| spec.no_requeue = true));
    bench.offer(&[1]);
    bench.update(update("1.0.1", TaskState::Lost, Some(Reason::NeverStarted)));
    bench.pass(Seconds::new(60));
    assert_eq!(ids(&bench.offer(&[1])), ["1.0.2"]);
    bench.update(update("1.0.2", TaskState::Lost, Some(Reason::MachineShutdown)));
    assert_eq!(row(&mut bench, job).state, JobState::Failed);
}

#[test]
fn a_restored_job_kills_no_later_task_and_is_not_released_while_one_runs() {
    let mut bench = Bench::new();
    let job = bench.submit(array("1-3"));
    bench.offer(&[1]);
    bench.log.extend(bench.core.after_restore(Time(1), Time(2)).1);
    bench.restart();
    let effects = bench.event(Event::Updates(vec![running("1.1.1", None), running("1.2.1", None)]));
    assert!(!outline(&effects).iter().any(|it| it.starts_with("Kill")), "{effects:?}");
    assert!(bench.why("ann", job).iter().any(|it| it.message.contains("from a backup")));
    assert!(
        control(&mut bench, "ann", Control::Release, job)
            .unwrap_err()
            .message
            .contains("still run")
    );

    bench.event(Event::Updates(vec![exited("1.1.1", 0), exited("1.2.1", 0)]));
    control(&mut bench, "ann", Control::Release, job).unwrap();
    assert!(bench.wants.iter().all(|it| it.id.as_str() != "job-1"), "{:?}", bench.wants);
    let tasks = bench.offer(&[1]);
    assert_eq!((ids(&tasks), &*tasks[0].env["TENDER_ATTEMPT"]), (vec!["1.2.1000001"], "1"));
    // One whose agent was away until now.
    bench.update(running("1.3.1", None));
    let cancel = JobRequest::Cancel(CancelJob::new(job));
    let effects = bench.feed(Input::Request { from: caller("ann"), request: cancel });
    assert!(outline(&effects).contains(&r#"Kill ["1.3.1"]"#.into()), "{effects:?}");
}

#[test]
fn an_updated_job_leaves_its_running_tasks_in_the_want_that_they_count_against() {
    let mut bench = Bench::new();
    let (job, _like) = (bench.submit(array("1-3")), bench.submit(spec()));
    bench.offer(&[2]);
    let refused = answer_in(bench.feed(updating(job, |it| it.mem_mib = Some(128)))).unwrap();
    assert!(refused.unwrap_err().message.contains("is running"));
    bench.feed(updating(job, |it| it.priority = Some(5)));
    for _ in 0..2 {
        let wants: BTreeSet<_> = bench.wants.iter().map(|it| (it.priority, it.count)).collect();
        assert_eq!(wants, [(0, Some(3)), (5, Some(1))].into());
        bench.restart();
        bench.seq = 0;
    }
    bench.update(exited("1.1.1", 0));
    bench.update(exited("1.2.1", 0));
    assert_eq!(bench.counts(), [1, 1]);
}

#[test]
fn a_running_gang_that_is_updated_is_not_asked_for_twice() {
    let mut bench = Bench::new();
    let job = bench.submit(spec_with(|spec| spec.gang = Some(2)));
    bench.offer(&[2]);
    bench.feed(updating(job, |it| it.priority = Some(1)));
    assert_eq!((bench.counts(), bench.wants[0].priority), (vec![2], 0));
    for task in ["1.0.1", "1.1.1"] {
        bench.update(update(task, TaskState::Preempted, Some(Reason::Reclaimed)));
    }
    assert_eq!((bench.counts(), bench.wants[0].priority), (vec![2], 1));
}

#[test]
fn a_longer_limit_is_sent_until_the_agent_has_it_and_needs_the_roles_consent() {
    let mut bench = Bench::new();
    let job = bench.submit(spec_with(|spec| spec.time_limit_secs = Some(Seconds::new(60))));
    bench.offer(&[1]);
    bench.update(running("1.0.1", Some(60)));
    let hour = Seconds::new(3600);
    bench.refuse(Code::NotPermitted, |call| matches!(call, Call::Fit(_)));
    assert!(
        extensions(&bench.feed(updating(job, |it| it.time_limit_secs = Some(hour)))).is_empty()
    );
    bench.refuse(Code::Unavailable, |call| matches!(call, Call::Extend(_)));
    assert_eq!(
        extensions(&bench.feed(updating(job, |it| it.time_limit_secs = Some(hour)))),
        [hour]
    );
    assert_eq!(extensions(&bench.restart()), [hour]);
    bench.seq = 0;
    bench.update(running("1.0.1", Some(3600)));
    assert!(extensions(&bench.pass(Seconds::new(600))).is_empty());
    assert_eq!(row(&mut bench, job).time_left_secs, Some(Seconds::new(3000)));
}

#[test]
fn resumes_are_for_attempts_that_ran_out_of_time_and_retries_for_the_rest() {
    let mut bench = Bench::new();
    let job = bench.submit(spec_with(|spec| {
        spec.resumes = 2;
        spec.warning = Some(Warning::new("USR1".parse().unwrap(), Seconds::new(10)));
    }));
    let mut end_after = |reason, secs| {
        let mut end = update(ids(&bench.offer(&[1]))[0], TaskState::Failed, Some(reason));
        end.time_limit_secs = Some(Seconds::new(60));
        end.run_secs = Some(Seconds::new(secs));
        bench.update(end);
        row(&mut bench, job).state
    };
    assert_eq!(end_after(Reason::TimeLimit, 60), JobState::Queued);
    assert_eq!(end_after(Reason::ExitCode, 52), JobState::Queued);
    assert_eq!(end_after(Reason::TimeLimit, 60), JobState::Failed);
}

#[test]
fn each_kind_of_dependency_runs_or_is_cancelled_as_it_should() {
    for (code, expected) in [(0, [true, true, false]), (1, [false, true, true])] {
        let mut bench = Bench::new();
        let first = bench.submit(spec());
        let later = [
            spec_with(|spec| spec.after = vec![first]),
            spec_with(|spec| spec.after_any = vec![first]),
            spec_with(|spec| spec.after_failure = vec![first]),
        ];
        let later = later.map(|spec| bench.submit(spec));
        assert_eq!(bench.offer(&[4]).len(), 1);
        bench.update(exited("1.0.1", code));
        assert_eq!(later.map(|job| row(&mut bench, job).state == JobState::Queued), expected);
        assert_eq!(bench.offer(&[4]).len(), 2);
    }
}

#[test]
fn a_job_begins_at_its_time_also_after_a_restart() {
    let mut bench = Bench::new();
    let job = bench.submit(spec_with(|spec| spec.begin_at_ms = Some(60_000)));
    bench.restart();
    bench.pass(Seconds::new(59));
    assert_eq!((bench.counts(), row(&mut bench, job).waits_for), (vec![], Some(Cause::BeginTime)));
    bench.pass(Seconds::new(1));
    assert_eq!(bench.counts(), [1]);
}

#[test]
fn an_on_end_command_runs_once_wherever_the_log_stopped() {
    for entries_stored in [1, 2] {
        let mut bench = Bench::new();
        bench.submit(spec_with(|spec| spec.on_end = Some("notify".into())));
        bench.log.truncate(entries_stored);
        bench.restart();
        assert_eq!(ids(&bench.offer(&[4])), ["1.0.1"]);
        bench.update(exited("1.0.1", 3));
        bench.restart();
        bench.seq = 0;
        let [task] = &bench.offer(&[4])[..] else { panic!("not one task") };
        let told =
            ["JOB_ID", "STATE", "EXIT_CODE"].map(|it| &task.env[&format!("TENDER_ENDED_{it}")]);
        assert_eq!(
            (task.command[2].as_str(), told),
            ("notify", [&"1".into(), &"failed".into(), &"3".into()])
        );
    }
}
