//! The tables and their JSON.

use serde_json::json;

use super::*;
use crate::support::{Dev, assert_contains};

#[test]
fn listings_show_a_running_job_and_no_terminal_escapes() {
    let cluster = Dev::new().start();
    let job = submit(&cluster, "--name \x1b[2Jwipe --cpus 1.5", UNTIL_GO);
    await_state(&cluster, &job, "running");

    let task = &cluster.list(&["tasks"])[0];
    let agent = &cluster.list(&["agents"])[0];
    let expected = [cluster.user(), "batch", cluster.user(), "running"];
    assert_eq!(["user", "framework", "role", "state"].map(|field| task[field].clone()), expected);
    assert_eq!((&task["agent"], &agent["state"]), (&agent["name"], &json!("active")));
    assert_eq!((&agent["used"]["cpus"], &agent["used"]["mem_mib"]), (&json!(1.5), &json!(3072)));
    assert_eq!(cluster.list(&["frameworks"])[0]["framework"], "batch");
    let cells = [
        ("jobs", r"\u{1b}[2Jwipe"),
        ("tasks", "1.0.1"),
        ("agents", "1.5/4"),
        ("gpus", "UUID"),
        ("frameworks", "batch"),
        ("roles", cluster.user()),
    ];
    for (listing, cell) in cells {
        let table = cluster.run(&[listing]).success();
        assert!(!table.contains('\x1b'));
        assert_contains(&table, cell);
    }

    go(&cluster);
    cluster.run(&["wait", &job]).success();
    assert!(cluster.list(&["tasks"]).is_empty());
    assert_eq!(cluster.list(&["tasks", "--all"])[0]["state"], "finished");
}

#[test]
fn why_explains_a_framework() {
    let cluster = Dev::new().start();
    let framework = cluster.framework("idle");
    framework.call("subscribe", json!({"suppressed": true}));
    assert_contains(&cluster.run(&["why", "--framework", "idle"]).success(), "suppress");
    let absent = cluster.run(&["why", "--framework", "absent"]);
    assert_eq!(absent.code, 1);
    assert_contains(&absent.stderr, "absent");
}
