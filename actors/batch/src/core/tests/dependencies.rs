//! Jobs that run after others.

use bus_schema::v1::{JobReason, JobRef, JobState};

use super::*;

fn after(jobs: &[JobId]) -> JobSpec {
    spec_with(|spec| spec.after = jobs.into())
}

#[test]
fn a_job_waits_for_all_of_its_dependencies_and_says_so() {
    let mut bench = Bench::new();
    let earlier = [bench.submit(spec()), bench.submit(spec())];
    let later = bench.submit(spec_with(|spec| (spec.after, spec.gang) = (earlier.into(), Some(2))));
    assert_eq!(bench.counts(), [2]);
    bench.offer(&[9]);
    bench.update(exited("1.0.1", 0));
    bench.restart();
    let Ok(Answer::Why(why)) = bench.ask("ann", JobRequest::Why(JobRef::new(later))) else {
        panic!()
    };
    assert_eq!(why.causes[0].message, "it runs after job 2 (queued)");
    bench.update(exited("2.0.1", 0));
    assert_eq!(ids(&bench.offer(&[2])), ["3.0.1", "3.1.1"]);
    bench.submit(after(&earlier));
    assert_eq!(bench.counts(), [2, 1]);
}

#[test]
fn a_failure_ends_a_whole_chain_even_if_the_server_dies_in_between() {
    let mut bench = Bench::new();
    let first = bench.submit(spec());
    let last = (0..2000).fold(first, |earlier, _| bench.submit(after(&[earlier])));
    bench.offer(&[1]);
    let stored = bench.log.len();
    bench.update(exited("1.0.1", 3));
    bench.log.truncate(stored + 1);
    bench.restart();
    let row = bench.status(JobId(2)).job;
    assert_eq!((row.state, row.reason), (JobState::Cancelled, Some(JobReason::DependencyFailed)));
    assert_eq!(row.message, "it was to run after job 1, which failed");
    assert!(bench.status(last).job.message.ends_with("job 2000, which was cancelled"));
    let late = bench.submit(after(&[first]));
    assert_eq!(bench.status(late).job.exit_code, Some(130));
    assert!(bench.wants.is_empty());
}
