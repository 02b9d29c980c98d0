//! The benchmarks over NATS still run. Nothing here is timed.

#![allow(clippy::unwrap_used, clippy::panic, reason = "this is all test code")]

use std::process::Command;

fn report(arguments: &str) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tender-bench"));
    let output = command.args(arguments.split(' ')).args(["--runs", "1"]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn figure(report: &str, name: &str) -> f64 {
    let (_, rest) = report.split_once(name).unwrap_or_else(|| panic!("no {name} in {report}"));
    rest.trim_start_matches([':', ' ']).split([' ', ',', '\n']).next().unwrap().parse().unwrap()
}

#[test]
fn throughput_and_each_shards_time_are_reported() {
    let report = report("throughput --agents 40 --frameworks 2 --wants 20 --shards 2 --secs 2");
    for name in
        ["task lifecycles a second", "serial round trips a second", "shard-0", "shard-1", "NATS"]
    {
        assert!(figure(&report, name) > 0.0, "{report}");
    }
}

#[test]
fn a_full_cluster_is_measured_and_fails_over() {
    let report = report("full --agents 40 --frameworks 2 --task-secs 4 --secs 2 --connections 2");
    for name in ["in its slot, p99", "new framework's task, p99", "seconds until full again"] {
        assert!(figure(&report, name) >= 0.0, "{report}");
    }
    assert_eq!(figure(&report, "tasks that did not finish"), 0.0, "{report}");
}

#[test]
fn agents_with_their_own_logins_outlast_a_nats_server_and_a_tender_server() {
    let report = report("full --secured --plain --agents 20 --frameworks 2 --task-secs 4 --secs 2");
    assert!(figure(&report, "NATS KiB for each idle agent").is_finite(), "{report}");
    for name in ["NATS dies: agents not listed as active", "failover: agents not listed as active"]
    {
        assert_eq!(figure(&report, name), 0.0, "{report}");
    }
}

#[test]
fn finding_jobs_is_measured_among_few_and_many() {
    let report = report("history --ended 200 --waiting 40 --users 2");
    for name in ["jobs --me", "show of an ended job", "show of a waiting job", "a month's usage"] {
        assert!(figure(&report, name) > 0.0, "{report}");
    }
}

#[test]
fn a_submit_is_measured_in_a_short_queue_and_a_deep_one() {
    let report = report("queue --waiting 1000 --users 4");
    for name in ["a submit in the deep queue", "KiB for a waiting job"] {
        assert!(figure(&report, name).is_finite(), "{report}");
    }
}
