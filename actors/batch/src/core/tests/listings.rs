//! Finding jobs, their history, and their usage over a period.

use bus_schema::v1::{JobState, ListJobs, ListUsage, RECENT_JOBS};

use super::*;
use crate::core::queue::{KEPT_AT_LEAST, ROOM};

fn listed(bench: &mut Bench, filter: impl FnOnce(&mut ListJobs)) -> Vec<u64> {
    let mut list = Box::<ListJobs>::default();
    filter(&mut list);
    let Ok(Answer::Jobs(page)) = bench.ask("bob", JobRequest::List(list)) else { panic!() };
    page.items.iter().map(|row| row.id.0).collect()
}

#[test]
fn filters_narrow_a_listing_and_a_recent_one_has_only_the_last_few_ends() {
    let mut bench = Bench::new();
    for _ in 0..30 {
        let job = bench.submit(spec());
        bench.pass(Seconds::new(1));
        bench.cancel(job, None).unwrap();
    }
    bench.submit(spec_with(|spec| spec.role = "ann/deep".parse().ok()));
    bench.try_submit("bob", Submit::new(spec_with(|spec| spec.name = Some("x".into())))).unwrap();
    assert_eq!(listed(&mut bench, |it| it.user = "bob".parse().ok()), [32]);
    assert_eq!(listed(&mut bench, |it| it.name = Some("x".into())), [32]);
    assert_eq!(listed(&mut bench, |it| it.ids = vec![JobId(9), JobId(2), JobId(99)]), [2, 9]);
    assert_eq!(listed(&mut bench, |it| it.states = vec![JobState::Queued]), [31, 32]);
    assert_eq!(listed(&mut bench, |it| it.role = "ann".parse().ok()).len(), 31);
    assert_eq!(listed(&mut bench, |it| it.since_ms = Some(29_500)), [30, 31, 32]);
    assert_eq!(listed(&mut bench, |it| it.recent = true).len(), RECENT_JOBS + 2);
    bench.pass(Seconds::new(90_000));
    assert_eq!(listed(&mut bench, |it| it.recent = true), [31, 32]);
}

#[test]
fn usage_counts_lost_and_running_attempts_in_the_period_in_which_they_ran() {
    let mut bench = Bench::new();
    bench.submit(spec_with(|spec| spec.resources.gpus = Milli::whole(2)));
    bench.offer(&[1]);
    bench.update(update("1.0.1", TaskState::Running, None));
    bench.pass(Seconds::new(600));
    bench.update(update("1.0.1", TaskState::Lost, Some(Reason::AgentLost)));
    bench.offer(&[1]);
    bench.update(update("1.0.2", TaskState::Running, None));
    bench.pass(Seconds::new(9));
    for _ in 0..2 {
        let mut gpu_secs = |since_ms, until_ms| {
            let mut list = ListUsage::new();
            (list.since_ms, list.until_ms) = (since_ms, until_ms);
            let Ok(Answer::Usage(page)) = bench.ask("bob", JobRequest::Usage(list)) else {
                panic!()
            };
            page.items.first().map(|row| row.usage.gpu_secs.as_millis() / 1000)
        };
        assert_eq!(gpu_secs(None, None), Some(1218));
        assert_eq!(gpu_secs(Some(500_001), Some(604_001)), Some(208));
        assert_eq!(gpu_secs(Some(700_000), None), None);
        bench.restart();
    }
}

#[test]
fn an_archived_job_keeps_its_history_for_its_owner_and_only_its_row_for_others() {
    let mut bench = Bench::new();
    let job = bench.submit(spec_with(|spec| drop(spec.env.insert("KEY".into(), "secret".into()))));
    let mut cancel = CancelJob::new(job);
    cancel.reason = Some("the disk is full".into());
    bench.ask("_tender", JobRequest::Cancel(cancel)).unwrap();
    assert_eq!(bench.status(job).job.message, "_tender cancelled it: the disk is full");
    for _ in 0..ROOM.items {
        let other = bench.submit(spec());
        bench.cancel(other, None).unwrap();
    }
    let effects = bench.pass(KEPT_AT_LEAST);
    let archived =
        effects.iter().find_map(|it| if let Effect::Archive(it) = it { Some(it) } else { None });
    let mut get = GetJob::new(job);
    (get.with_spec, get.with_history) = (true, true);
    let seen_by = |user: &str| {
        let reader = bench.core.rights(&caller(user));
        let Answer::Status(status) = archived.unwrap().clone().answer(&reader, Some(&get)) else {
            panic!()
        };
        status
    };
    let (own, others) = (seen_by("ann"), seen_by("bob"));
    let history: Vec<_> = own.history.iter().map(|it| it.message.as_str()).collect();
    assert_eq!(history, ["submitted", "cancelled: the disk is full", "ended as cancelled"]);
    assert!(own.spec.as_ref().is_some_and(|spec| spec.env.is_empty() && !spec.command.is_empty()));
    assert_eq!(*others, JobStatus::new(own.job));
}
