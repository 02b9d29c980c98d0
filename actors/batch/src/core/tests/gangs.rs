//! Gangs start, fail and are queued again as one.

use bus_schema::limits::{MAX_CALL_BYTES, MAX_GANG};
use bus_schema::v1::{JobState, RejectedTask};

use super::*;
use crate::core::spec::json_bytes;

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
        let for_torchrun = ["MASTER_ADDR", "MASTER_PORT", "NNODES", "NODE_RANK"];
        assert_eq!(for_torchrun.map(|name| &task.env[&format!("PET_{name}")]), env);
        assert_eq!(task.env["TENDER_HOSTS"], "host-o0,host-o1,host-o1");
        assert_eq!(task.env["TENDER_TASK_INDEX"], rank.to_string());
        let listed = [JobSpec::VARIABLES, JobSpec::GANG_VARIABLES, &["OMP_NUM_THREADS"]].concat();
        assert!(task.env.keys().all(|name| listed.contains(&name.as_str())), "{:?}", task.env);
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

#[test]
fn a_gang_whose_machine_goes_down_is_queued_again_whichever_end_is_heard_first() {
    let down = update("1.2.1", TaskState::Lost, Some(Reason::MachineShutdown));
    for first in 0..3 {
        let (mut bench, job) = gang_of_three(0);
        bench.offer(&[3]);
        let mut ends = vec![exited("1.0.1", 1), brought_down("1.1.1"), down.clone()];
        ends.rotate_left(first);
        bench.event(Event::Updates(ends));
        let [why] = &bench.why("ann", job)[..] else { panic!() };
        assert!(why.message.starts_with("member 2 was interrupted"), "{why:?}");
        assert!(why.message.contains("machine_shutdown"), "{why:?}");
        assert_eq!(ids(&bench.offer(&[3])), ["1.0.2", "1.1.2", "1.2.2"]);
    }
}

#[test]
fn why_reports_the_refusal_that_kept_a_gang_from_starting() {
    let (mut bench, job) = gang_of_three(0);
    bench.script = Box::new(|call| {
        let mut reply = Accepted::new();
        let codes = [(2, Code::ExceedsOffer), (0, Code::IncompleteGang), (1, Code::IncompleteGang)];
        let rejected = |(index, code): (u32, Code)| {
            RejectedTask::new(format!("1.{index}.1"), code.clone(), format!("it is {code}"))
        };
        reply.rejected = codes.map(rejected).into();
        matches!(call, Call::Accept(_)).then_some(Ok(CallReply::Accepted(reply)))
    });
    bench.offer(&[3]);
    let [why] = &bench.why("ann", job)[..] else { panic!() };
    assert_eq!(why.code, Cause::LaunchRefused);
    assert!(why.message.contains("its launch was refused: it is exceeds_offer"), "{why:?}");
}

#[test]
fn the_largest_gang_fits_one_call_though_its_offers_come_in_two_events() {
    let (mut bench, mut spec) = (Bench::new(), spec());
    spec.gang = Some(MAX_GANG);
    spec.output = Some(format!("/{}/%j-%a.log", "d".repeat(250)));
    spec.env.insert("BIG".into(), "x".repeat(100_000));
    bench.submit(spec);
    let offer = |at| offer(&bench.wants[0], &format!("19b76daa800-15-{at:08}"), 1);
    let mut offers: Vec<_> = (0..MAX_GANG).map(offer).collect();
    offers[699].more = true;
    let rest = offers.split_off(700);
    assert_eq!(bench.event(Event::Offers(offers)), []);
    let effects = bench.event(Event::Offers(rest));
    let Some(Call::Accept(accept)) = calls(&effects).next() else { panic!() };
    assert!(json_bytes(accept) < MAX_CALL_BYTES);
    let last = accept.copies[1022].clone().of(&accept.tasks[0]);
    assert_eq!(last.output, Some(format!("/{}/1-1023.log", "d".repeat(250))));
    assert_eq!(last.env["TENDER_HOSTS"].split(',').count(), 1024);
}

#[test]
fn a_gang_that_runs_its_command_once_ends_as_that_does() {
    for (code, state) in [(0, JobState::Finished), (3, JobState::Failed)] {
        let mut bench = Bench::new();
        let job = bench.submit(spec_with(|spec| (spec.gang, spec.once) = (Some(2), true)));
        let tasks = bench.offer(&[1, 1]);
        assert_eq!(
            [tasks[0].command == spec().command, tasks[1].command == spec().command],
            [true, false]
        );
        assert!(!tasks[0].env.contains_key("MASTER_ADDR"));
        bench.update(exited("1.0.1", code));
        let effects = [bench.restart(), bench.pass(Seconds::new(2))].concat();
        assert!(outline(&effects).contains(&r#"Kill ["1.1.1"]"#.into()), "{effects:?}");
        bench.update(update("1.1.1", TaskState::Killed, Some(Reason::KillRequested)));
        let row = bench.status(job).job;
        assert_eq!((row.state, row.exit_code), (state, Some(code as u8)));
    }
}

#[test]
fn a_gang_that_must_not_be_requeued_fails_if_one_member_began_and_another_never_did() {
    let mut bench = Bench::new();
    let job = bench.submit(spec_with(|spec| (spec.gang, spec.no_requeue) = (Some(2), true)));
    bench.offer(&[2]);
    bench.update(update("1.1.1", TaskState::Lost, Some(Reason::NeverStarted)));
    bench.update(update("1.0.1", TaskState::Running, None));
    bench.update(brought_down("1.0.1"));
    assert_eq!(bench.status(job).job.state, JobState::Failed);
}
