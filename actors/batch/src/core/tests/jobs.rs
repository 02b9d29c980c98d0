//! Single jobs and arrays.

use bus_schema::limits::{MAX_CALL_BYTES, MAX_MESSAGE_BYTES, MAX_WANTS};
use bus_schema::v1::{Cause, Finding, Follow, JobRef, JobState};

use super::*;
use crate::core::job::MAX_REQUEUES;
use crate::core::queue::{KEPT_AT_LEAST, ROOM};
use crate::core::spec::json_bytes;

#[test]
fn each_step_is_stored_before_it_is_acted_on() {
    let mut bench = Bench::new();
    let request = JobRequest::Submit(Box::new(Submit::new(spec())));
    let submitted = bench.feed(Input::Request { from: caller("ann"), request });
    assert_eq!(outline(&submitted), ["Fit", "Store", "Answer", "Demand"]);
    let offered = bench.event(Event::Offers(vec![offer(&bench.wants[0], "o", 1)]));
    assert_eq!(outline(&offered), ["Store", "Accept"]);
    assert_eq!(outline(&bench.update(exited("1.0.1", 0))), ["Store", "Demand", "Ack"]);
    assert!(bench.wants.is_empty());
    assert_eq!(outline(&bench.update(exited("1.0.1", 0))), ["Ack"]);
    assert_eq!(bench.status(JobId(1)).job.exit_code, Some(0));
}

#[test]
fn a_token_makes_one_job_for_each_user_also_across_a_restart() {
    let mut bench = Bench::new();
    let mut submit = Submit::new(spec());
    submit.token = Some("t".into());
    assert_eq!(bench.try_submit("ann", submit.clone()), Ok(JobId(1)));
    bench.restart();
    assert_eq!(bench.try_submit("ann", submit.clone()), Ok(JobId(1)));
    assert_eq!(bench.try_submit("bob", submit), Ok(JobId(2)));
}

#[test]
fn bad_jobs_are_refused_with_the_cause() {
    let big = |spec: &mut JobSpec, bytes| drop(spec.env.insert("A".into(), "x".repeat(bytes)));
    let cases = [
        (spec_with(|it| it.command.clear()), "command is empty"),
        (spec_with(|it| it.workdir = Some("here".into())), "absolute"),
        (spec_with(|it| drop(it.env.insert("A=B".into(), String::new()))), "\"A=B\""),
        (spec_with(|it| it.resources.gpus = Milli(1500)), "whole GPUs"),
        (spec_with(|it| it.umask = Some(0o1000)), "umask"),
        (spec_with(|it| it.after = vec![JobId(9)]), "there is no job 9"),
        (spec_with(|it| (it.stdin, it.gang) = (true, Some(2))), "one task"),
        (spec_with(|it| it.output = Some("out".into())), "no working folder"),
        (spec_with(|it| it.output = Some("/out-%q".into())), "holds \"%q\""),
        (spec_with(|it| (it.output, it.gang) = (Some("/%j-%%a".into()), Some(2))), "put %a"),
        (spec_with(|it| it.gang = Some(0)), "members"),
        (spec_with(|it| big(it, 300_000)), "environment"),
        (spec_with(|it| it.gang = Some(1025)), "1 to 1024 members"),
        (
            spec_with(|it| (it.gang, it.output) = (Some(1024), Some("/a".repeat(400) + "/%a"))),
            "too large for 1024",
        ),
        (
            spec_with(|it| {
                (it.gang, it.env) =
                    (Some(1024), (0..2500).map(|n| (format!("V{n}"), String::new())).collect())
            }),
            "too large for 1024",
        ),
        (spec_with(|it| (it.gang, ()) = (Some(1024), big(it, 250_000))), "its 1024 members"),
    ];
    let mut bench = Bench::new();
    for (spec, cause) in cases {
        let problem = bench.try_submit("ann", Submit::new(spec)).unwrap_err();
        assert!(problem.message.contains(cause), "{problem}");
    }
    assert!(bench.log.is_empty());
}

#[test]
fn a_job_that_never_fits_is_refused_with_the_numbers() {
    let mut bench = Bench::new();
    let mut standing = Standing::new("9 GPUs".into());
    standing.never_fits = true;
    standing.causes.push(Finding::new(Cause::NeverFits, "the most is 8".into()));
    bench.script = Box::new(move |_| Some(Ok(CallReply::Fits(standing.clone().into()))));
    let problem = bench.try_submit("ann", Submit::new(spec())).unwrap_err();
    assert_eq!(problem.code, Code::NeverFits);
    assert!(problem.message.contains("9 GPUs\n  the most is 8"));
}

#[test]
fn jobs_of_one_shape_share_a_want_in_order_of_arrival() {
    let mut bench = Bench::new();
    bench.submit(array("1-9:4%2"));
    bench.submit(array("7-8"));
    bench.try_submit("bob", Submit::new(spec())).unwrap();
    assert_eq!(bench.counts(), [4, 1]);
    let tasks = bench.offer(&[3]);
    assert_eq!(ids(&tasks), ["1.1.1", "1.5.1", "2.7.1"]);
    assert_eq!(tasks[1].user, Some("ann".parse().unwrap()));
    assert_eq!((&*tasks[1].env["TENDER_JOB_ID"], &*tasks[1].env["TENDER_TASK_INDEX"]), ("1", "5"));
    bench.update(exited("1.1.1", 0));
    let before = bench.wants.clone();
    bench.restart();
    assert_eq!(bench.wants, before);
    assert_eq!(ids(&bench.offer(&[9])), ["1.9.1", "2.8.1"]);
    let surplus = bench.event(Event::Offers(vec![offer(&bench.wants[0], "o", 1)]));
    assert_eq!(outline(&surplus), ["Decline", "Demand"]);
}

#[test]
fn retries_are_used_up_and_the_lowest_failed_index_gives_the_code() {
    let mut bench = Bench::new();
    let mut spec = array("1-4");
    spec.retries = 1;
    let job = bench.submit(spec);
    bench.offer(&[4]);
    bench
        .event(Event::Updates(["1.4.1", "1.3.1", "1.2.1", "1.1.1"].map(|id| exited(id, 9)).into()));
    assert_eq!(bench.offer(&[4])[0].env["TENDER_ATTEMPT"], "2");
    for (task, code) in [("1.4.2", 5), ("1.3.2", 7), ("1.2.2", 5), ("1.1.2", 0)] {
        bench.update(exited(task, code));
    }
    let status = bench.status(job);
    assert_eq!((status.job.state, status.job.exit_code), (JobState::Failed, Some(5)));
    let indexes: Vec<_> = status.failures.iter().map(|it| it.indexes.to_string()).collect();
    assert_eq!(indexes, ["2,4", "3"]);
}

#[test]
fn exit_codes_are_those_of_a_shell_and_a_failure_is_never_0() {
    let cases = [
        (Reason::ExecFailed, None, None, 127),
        (Reason::Signal, Some(11), None, 139),
        (Reason::OutOfMemory, None, Some(0), 137),
        (Reason::TimeLimit, None, Some(0), 143),
        (Reason::IsolationFailed, None, None, 125),
    ];
    let mut bench = Bench::new();
    for (reason, signal, exit_code, expected) in cases {
        let job = bench.submit(spec());
        let mut end = update(ids(&bench.offer(&[1]))[0], TaskState::Failed, Some(reason));
        end.signal = signal;
        end.exit_code = exit_code;
        bench.update(end);
        assert_eq!(bench.status(job).job.exit_code, Some(expected));
    }
}

#[test]
fn a_lost_task_is_queued_again_but_not_for_ever() {
    let mut bench = Bench::new();
    let job = bench.submit(spec());
    bench.refuse(Code::StaleOffer, |call| matches!(call, Call::Accept(_)));
    bench.offer(&[1]);
    bench.script = Box::new(|_| None);
    for attempt in 1..=MAX_REQUEUES {
        let tasks = bench.offer(&[1]);
        assert_eq!(tasks[0].env["TENDER_ATTEMPT"], attempt.to_string());
        bench.update(update(ids(&tasks)[0], TaskState::Lost, Some(Reason::AgentLost)));
    }
    assert_eq!(bench.status(job).job.state, JobState::Failed);
}

#[test]
fn a_launch_in_doubt_is_asked_about_and_not_repeated() {
    let mut bench = Bench::new();
    bench.submit(spec());
    bench.refuse(Code::OutcomeUnknown, |call| matches!(call, Call::Accept(_)));
    bench.offer(&[1]);
    let asked = r#"Reconcile ["1.0.1"]"#.to_owned();
    assert!(outline(&bench.pass(Seconds::new(2))).contains(&asked));
    assert!(outline(&bench.restart()).contains(&asked));
    assert!(bench.offer(&[1]).is_empty());
    bench.update(update("1.0.1", TaskState::Running, None));
    assert_eq!(outline(&bench.pass(Seconds::new(2))), ["Heartbeat"]);
    bench.seq += 1;
    assert!(outline(&bench.event(Event::Updates(vec![]))).contains(&asked));
}

#[test]
fn a_task_back_from_the_lost_is_killed_but_one_with_no_record_is_not() {
    let mut bench = Bench::new();
    bench.submit(spec());
    bench.offer(&[1]);
    bench.update(update("1.0.1", TaskState::Lost, Some(Reason::AgentLost)));
    let returned = bench.update(update("1.0.1", TaskState::Running, None));
    assert_eq!(outline(&returned), [r#"Kill ["1.0.1"]"#]);
    assert_eq!(bench.update(update("7.0.1", TaskState::Running, None)), []);
    assert_eq!(bench.submit(spec()), JobId(8));
}

#[test]
fn a_cancel_is_enforced_until_the_tasks_have_ended() {
    let mut bench = Bench::new();
    let job = bench.submit(array("1-1000000"));
    bench.offer(&[1]);
    bench.ask("ann", JobRequest::Cancel(CancelJob::new(job))).unwrap();
    assert_eq!(bench.counts(), [1]);
    assert!(outline(&bench.restart()).contains(&r#"Kill ["1.1.1"]"#.into()));
    bench.update(update("1.1.1", TaskState::Killed, Some(Reason::KillRequested)));
    let row = bench.status(job).job;
    assert_eq!((row.exit_code, row.tasks.cancelled), (Some(130), 1_000_000));
}

#[test]
fn only_the_owner_sees_inside_a_job_or_cancels_it() {
    let mut bench = Bench::new();
    let job = bench.submit(array("1-2"));
    bench.offer(&[1]);
    bench.update(exited("1.1.1", 1));
    let (own, other) = (bench.status(job), bench.status_for("bob", job).unwrap());
    assert!(own.spec.is_some() && own.failures.len() == 1);
    assert_eq!(other, JobStatus::new(own.job));
    let why = bench.ask("bob", JobRequest::Why(JobRef::new(job)));
    assert!(matches!(why, Ok(Answer::Why(why)) if why.failures.is_empty()));
    for request in [JobRequest::Cancel(CancelJob::new(job)), JobRequest::Follow(Follow::new(job))] {
        assert_eq!(bench.ask("bob", request).unwrap_err().code, Code::NotPermitted);
    }
}

#[test]
fn a_waiting_caller_is_answered_at_the_end_or_at_its_deadline() {
    let mut bench = Bench::new();
    let mut get = GetJob::new(bench.submit(spec()));
    get.wait_ms = u64::MAX;
    let wait = || Input::Request { from: caller("ann"), request: JobRequest::Status(get.clone()) };
    assert_eq!(bench.feed(wait()), []);
    assert!(answer_in(bench.pass(Seconds::new(5))).is_some());
    assert_eq!(bench.feed(wait()), []);
    bench.offer(&[1]);
    assert!(answer_in(bench.update(exited("1.0.1", 0))).is_some());
}

#[test]
fn calls_stay_within_their_limits_and_no_user_crowds_out_another() {
    let mut bench = Bench::new();
    let mut wide = array("1-5000");
    wide.env.insert("BIG".into(), "x".repeat(20_000));
    bench.submit(wide);
    let tasks = bench.offer(&[5000]);
    assert!(tasks.len() > 20 && json_bytes(&tasks) < MAX_CALL_BYTES);

    bench.refuse(Code::Unavailable, |call| matches!(call, Call::Demand(_)));
    for mem_mib in 1000..1000 + MAX_WANTS as u64 {
        bench.submit(spec_with(|spec| spec.resources.mem_mib = mem_mib));
    }
    bench.try_submit("bob", Submit::new(spec())).unwrap();
    bench.pass(Seconds::new(1));
    assert_eq!(bench.wants.len(), MAX_WANTS);
    assert_eq!(bench.wants.last().unwrap().role, Some("bob".parse().unwrap()));

    let Ok(Answer::Jobs(page)) = bench.ask("ann", JobRequest::List(Box::default())) else {
        panic!()
    };
    assert_eq!(page.next, Some(page.items.len().to_string()));
}

#[test]
fn the_oldest_ended_jobs_are_forgotten_and_their_ids_are_not_used_again() {
    let mut bench = Bench::new();
    for _ in 0..ROOM.items + 2 {
        let job = bench.submit(spec());
        bench.ask("ann", JobRequest::Cancel(CancelJob::new(job))).unwrap();
    }
    bench.pass(Seconds::new(1));
    assert!(bench.status_for("ann", JobId(1)).is_ok());
    bench.pass(KEPT_AT_LEAST);
    bench.restart();
    assert_eq!(bench.forgotten, [JobId(1), JobId(2)].into());
    assert!(bench.cancel(JobId(2), None).unwrap_err().message.contains("no longer kept"));
    assert_eq!(bench.submit(spec()), JobId(ROOM.items as u64 + 3));
}

#[test]
fn demand_is_declared_again_after_any_gap_and_in_each_new_session() {
    let mut bench = Bench::new();
    bench.submit(spec());
    // The first time, the gap comes before any event has been seen.
    for _ in 0..2 {
        bench.seq += 1;
        assert_eq!(outline(&bench.event(Event::Updates(vec![]))), ["Demand", "Revive"]);
        assert_eq!(bench.event(Event::Updates(vec![])), []);
    }
    bench.refuse(Code::StaleSession, |call| *call == Call::Heartbeat);
    bench.pass(Seconds::new(2));
    let effects = outline(&bench.pass(Seconds::new(1)));
    assert_eq!(effects[..4], ["Subscribe", "CheckLease", "Demand", "Revive"]);
}

#[test]
fn every_exit_code_keeps_its_indexes_and_the_answer_stays_small() {
    let mut bench = Bench::new();
    let job = bench.submit(array("1-255"));
    bench.offer(&[255]);
    for index in (1..=255).rev() {
        let mut end = exited(&format!("1.{index}.1"), index);
        end.message = "\x1b".repeat(9000);
        end.stderr_tail = "\x1b".repeat(9000);
        bench.update(end);
    }
    let failures = bench.status(job).failures;
    assert!(failures.iter().zip(1..).all(|(it, index)| it.indexes.iter().eq([index])));
    assert!(failures.len() == 255 && json_bytes(&failures) < MAX_MESSAGE_BYTES * 3 / 4);
}
