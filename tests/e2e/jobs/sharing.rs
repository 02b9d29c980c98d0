//! Past use, and what a waiting job is told.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::json;

use super::*;
use crate::support::{Dev, assert_contains};

fn past_cpu_secs(cluster: &Cluster, role: &str) -> f64 {
    let row = cluster.list(&["roles"]).into_iter().find(|row| row["name"] == role);
    row.map_or(0.0, |row| row["past_cpu_secs"].as_f64().unwrap())
}

#[test]
fn use_by_jobs_and_frameworks_counts_once_across_restarts_and_decides_who_is_next() {
    let mut cluster = Dev::new().start();
    let task =
        json!({"id": "t", "command": ["sleep", "1"], "resources": {"cpus": 2, "mem_mib": 64}});
    let ran = cluster.declared_framework("own").run(task)["run_secs"].as_f64().unwrap();
    let of_framework = wait_for("its use", || {
        Some(past_cpu_secs(&cluster, cluster.user())).filter(|&it| it > 0.0)
    });
    assert!((of_framework - 2.0 * ran).abs() < 0.01, "{of_framework} for {ran}");

    let long = submit(&cluster, "--role heavy --cpus 4", UNTIL_GO);
    wait_until("running work to count", || past_cpu_secs(&cluster, "heavy") > 8.0);
    for _ in 0..2 {
        let before = past_cpu_secs(&cluster, "heavy");
        cluster.restart(Signal::SIGKILL);
        wait_until("it to count again", || past_cpu_secs(&cluster, "heavy") > before);
        assert!((past_cpu_secs(&cluster, cluster.user()) - of_framework).abs() < 0.01);
    }

    let queue = |role| {
        submit(&cluster, &format!("--role {role} --cpus 4"), &format!("echo {role} >> order"))
    };
    let jobs = ["heavy", "light"].map(queue);
    await_why(&cluster, &jobs[0], "role light has used nothing lately, and role heavy has");
    await_why(&cluster, &jobs[1], "it is likely to start");
    go(&cluster);
    jobs.iter().for_each(|job| drop(cluster.run(&["wait", job]).success()));
    assert_eq!(fs::read_to_string(cluster.path("order")).unwrap(), "light\nheavy\n");
    let ran: f64 = [&long, &jobs[0]]
        .map(|job| row(&cluster, job)["usage"]["run_secs"].as_f64().unwrap())
        .iter()
        .sum();
    assert!((past_cpu_secs(&cluster, "heavy") - 4.0 * ran).abs() < 0.5);
}

#[test]
fn the_half_life_is_a_week_until_it_is_changed() {
    let mut cluster = Dev::new().start();
    assert_contains(&cluster.run(&["fair-share"]).success(), "half-life of 7d");
    assert_contains(&cluster.run(&["fair-share", "--half-life", "5s"]).stderr, "must be from 1m");
    run(&cluster, "--role lab", "sleep 0.1").success();
    assert!(past_cpu_secs(&cluster, "lab") > 0.0);
    cluster.run(&["fair-share", "--half-life", "none"]).success();
    cluster.restart(Signal::SIGTERM);
    assert_contains(&cluster.run(&["fair-share"]).success(), "does not count");
    assert_eq!(past_cpu_secs(&cluster, "lab"), 0.0);
}
