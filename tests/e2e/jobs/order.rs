//! Priorities and dependencies.

use std::fs;

use super::*;
use crate::support::{Dev, assert_contains};

#[test]
fn higher_priorities_of_a_role_start_first() {
    let cluster = Dev::new().start();
    await_state(&cluster, &submit(&cluster, "--cpus 4", UNTIL_GO), "running");
    let queue = |priority: &str| {
        submit(
            &cluster,
            &format!("--cpus 4 --priority {priority}"),
            &format!("echo {priority} >> order"),
        )
    };
    let jobs = ["-1", "0", "7", "2"].map(queue);
    await_why(&cluster, &jobs[3], "0 of 4");
    go(&cluster);
    jobs.iter().for_each(|job| drop(cluster.run(&["wait", job]).success()));
    assert_eq!(fs::read_to_string(cluster.path("order")).unwrap(), "7\n2\n0\n-1\n");
}

#[test]
fn a_job_runs_after_others_and_ends_with_the_reason_if_one_fails() {
    let cluster = Dev::new().start();
    let good = submit(&cluster, "", &format!("{UNTIL_GO}; echo made > data"));
    let bad = submit(&cluster, "", &format!("{UNTIL_GO}; exit 1"));
    let next = submit(&cluster, &format!("--after {good}"), "cat data");
    let doomed = submit(&cluster, &format!("--after {good} --after {bad}"), "touch never");
    await_why(&cluster, &doomed, &format!("after job {good} (running), job {bad} (running)"));
    go(&cluster);
    assert_eq!(cluster.run(&["logs", "-f", &next]).success(), "made\n");
    let waited = cluster.run(&["wait", &doomed]);
    assert_eq!(waited.code, 130);
    assert_contains(&waited.stderr, &format!("after job {bad}, which failed (dependency_failed)"));
    assert!(!cluster.path("never").exists());
    assert_contains(&run(&cluster, "--after 99", "true").stderr, "there is no job 99");
}
