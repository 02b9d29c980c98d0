//! Draining and forgetting agents, and what waits for an agent that is away.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::support::*;

const SMALL: [&str; 2] = ["--resources", "cpus=4,mem=4G,gpus=0"];

fn state(cluster: &Cluster, agent: &str) -> Value {
    let rows = cluster.list(&["agents"]);
    rows.into_iter()
        .find(|row| row["name"] == agent)
        .map_or(Value::Null, |row| row["state"].clone())
}

/// Launches a task that never ends, and returns its pid.
fn launch_endless(cluster: &Cluster, framework: &mut Framework, id: &str) -> u32 {
    let command = ["sh", "-c", &format!("echo $$ >pid-{id}; exec sleep 1000")];
    framework.launch(json!({"id": id, "command": command, "workdir": cluster.path(".")}), &[]);
    framework.update(id, "running");
    let pid = || fs::read_to_string(cluster.path(&format!("pid-{id}"))).ok()?.trim().parse().ok();
    wait_for("the task's pid", pid)
}

#[test]
fn a_drained_agent_keeps_its_tasks_and_gets_no_more_even_after_a_restart() {
    let mut cluster = Dev::new().start();
    let mut framework = cluster.declared_framework("old");
    let pid = launch_endless(&cluster, &mut framework, "t");
    let mut waiting = cluster.spawn(&["drain", "dev-1", "--reason", "a new fan", "--wait"]);
    wait_until("the drain", || waiting.stdout().contains("dev-1 has 1 task,"));
    let job = cluster.run(&["submit", "--", "true"]).success();
    assert_contains(&cluster.run(&["why", job.trim()]).success(), "a new fan");
    assert!(is_alive(pid) && waiting.is_running());
    framework.call("kill", json!({"tasks": ["t"]}));
    assert_contains(&waiting.wait().success(), "dev-1 is empty");

    cluster.restart(Signal::SIGTERM);
    assert_eq!(state(&cluster, "dev-1"), "draining");
    assert_eq!(cluster.list(&["jobs"])[0]["state"], "queued");
    cluster.run(&["undrain", "dev-1"]).success();
    cluster.run(&["wait", job.trim()]).success();

    assert_contains(&cluster.run(&["drain", "nobody"]).stderr, "there is no agent named nobody");
    assert_contains(&cluster.run(&["forget", "dev-1"]).stderr, "only an unreachable agent");
}

#[test]
fn kills_teardowns_and_losses_are_stored_and_enforced_when_the_agent_returns() {
    let mut cluster = Dev::new().option("--agents", 0).start();
    let mut lost_agent = cluster.agent("lost", &SMALL);
    let mut keeper = cluster.declared_framework("keeper");
    let lost = launch_endless(&cluster, &mut keeper, "lost");
    cluster.run(&["drain", "lost"]).success();
    let mut away_agent = cluster.agent("away", &SMALL);
    let mut leaver = cluster.declared_framework("leaver");
    let [killed, spared] = ["killed", "spared"].map(|id| launch_endless(&cluster, &mut keeper, id));
    let torn_down = launch_endless(&cluster, &mut leaver, "t");

    lost_agent.stop(Signal::SIGKILL);
    away_agent.stop(Signal::SIGKILL);
    keeper.call("kill", json!({"tasks": ["killed"]}));
    leaver.call("teardown", json!({}));
    keeper.update("lost", "unreachable");
    wait_until("the agent to be unreachable", || state(&cluster, "lost") == "unreachable");
    assert_contains(&cluster.run(&["forget", "lost"]).success(), "its 1 task is lost");
    assert_contains(keeper.final_update("lost")["message"].as_str().unwrap(), "was forgotten");

    // Whatever the server only remembered is gone after this.
    cluster.restart(Signal::SIGKILL);
    assert_eq!(
        (state(&cluster, "lost"), state(&cluster, "away")),
        (Value::Null, json!("unreachable"))
    );
    assert!([lost, killed, torn_down].into_iter().all(is_alive));
    let _agents = ["lost", "away"].map(|name| cluster.agent(name, &SMALL));
    wait_until("three tasks to be killed", || ![lost, killed, torn_down].into_iter().any(is_alive));
    wait_until("the agent to serve again", || state(&cluster, "lost") == "active");
    let is_listed = || cluster.list(&["frameworks"]).iter().any(|row| row["framework"] == "leaver");
    wait_until("the teardown to end", || !is_listed());
    assert!(is_alive(spared));
}

#[test]
fn before_a_planned_drain_only_jobs_that_end_in_time_start() {
    let mut cluster = Dev::new().start();
    cluster.run(&["drain", "dev-1", "--at", "1h", "--reason", "new disks"]).success();
    cluster.restart(Signal::SIGTERM);
    let submit = |cluster: &Cluster, time: &[&str]| {
        cluster.run(&[&["submit"], time, &["--", "true"]].concat()).success().trim().to_owned()
    };
    let late = [submit(&cluster, &[]), submit(&cluster, &["--time", "61m"])];
    cluster.run(&["wait", &submit(&cluster, &["--time", "50m"])]).success();
    assert_eq!(state(&cluster, "dev-1"), "active");
    for job in &late {
        let why = cluster.run(&["why", job]).success();
        assert!(why.contains("ends before a planned drain") && why.contains("new disks"), "{why}");
    }
    cluster.run(&["drain", "dev-1", "--at", "2h"]).success();
    cluster.run(&["wait", &late[1]]).success();

    cluster.run(&["drain", "dev-1", "--at", "2s"]).success();
    wait_until("the drain to begin", || state(&cluster, "dev-1") == "draining");
    assert_contains(&cluster.run(&["drain", "dev-1", "--at", "1h"]).stderr, "is drained now");
    assert_contains(&cluster.run(&["drain", "dev-1", "--at", "2020-01-01"]).stderr, "has passed");
    assert_eq!(cluster.list(&["jobs", &late[0]])[0]["state"], "queued");
    cluster.run(&["undrain", "dev-1"]).success();
    cluster.run(&["wait", &late[0]]).success();
}
