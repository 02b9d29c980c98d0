//! What jobs have used.

use bus_schema::v1::{ListUsage, Page, UsageRow};

use super::*;
use crate::core::queue::{KEPT_AT_LEAST, ROOM};

fn page(bench: &mut Bench, after: Option<String>) -> Page<UsageRow> {
    let mut list = ListUsage::new();
    list.after = after;
    match bench.ask("bob", JobRequest::Usage(list)) {
        Ok(Answer::Usage(page)) => page,
        other => panic!("{other:?}"),
    }
}

fn run_one(bench: &mut Bench, code: i32, peak_mem_mib: u64) {
    let mut end = exited(ids(&bench.offer(&[1]))[0], code);
    end.cpu_secs = Some(Seconds::new(3));
    end.run_secs = Some(Seconds::new(10));
    end.peak_mem_mib = Some(peak_mem_mib);
    bench.event(Event::Updates(vec![end.clone(), end]));
}

#[test]
fn every_attempt_counts_once_through_restarts_and_the_dropping_of_jobs() {
    let mut bench = Bench::new();
    let half_gpu = || spec_with(|spec| (spec.resources.gpus, spec.retries) = (Milli(500), 1));
    let job = bench.submit(half_gpu());
    run_one(&mut bench, 1, 40);
    run_one(&mut bench, 0, 20);
    let own = bench.status(job).job.usage;
    assert_eq!(
        (own.peak_mem_mib, own.cpu_secs, own.gpu_secs),
        (40, Seconds::new(6), Seconds::new(10))
    );

    for _ in 0..ROOM.items {
        let job = bench.submit(spec());
        bench.cancel(job, None).unwrap();
    }
    bench.submit(half_gpu());
    run_one(&mut bench, 1, 10);
    bench.pass(KEPT_AT_LEAST);
    assert!(bench.forgotten.contains(&job));
    run_one(&mut bench, 0, 10);
    let before = page(&mut bench, None);
    let UsageRow { jobs, usage, .. } = before.items[0];
    assert_eq!((jobs, usage.peak_mem_mib, usage.gpu_secs), (10_002, 40, Seconds::new(20)));

    bench.restart();
    assert_eq!(page(&mut bench, None), before);
    // As if the server had died before it removed any records.
    bench.forgotten.clear();
    bench.restart();
    assert_eq!(page(&mut bench, None), before);
}

#[test]
fn many_roles_come_in_pages() {
    let mut bench = Bench::new();
    for number in 0..501 {
        let role = format!("ann/{number}").parse().ok();
        let job = bench.submit(spec_with(|spec| spec.role = role));
        bench.cancel(job, None).unwrap();
    }
    let first = page(&mut bench, None);
    let second = page(&mut bench, first.next);
    assert_eq!((first.items.len(), second.items.len(), second.next), (500, 1, None));
}
