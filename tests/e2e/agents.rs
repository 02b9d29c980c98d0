//! `tender agent`: its restarts, its name, its tasks' accounts and environment, and their logs.

mod recovery;

use std::fs;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use tender_launcher as launcher;

use crate::support::*;

const SMALL: [&str; 2] = ["--resources", "cpus=4,mem=4G,gpus=0"];

/// A task that exits with `code` once the file `go-<id>` exists.
fn waiting(cluster: &Cluster, id: &str, code: u8) -> Value {
    let script =
        format!("echo $$ >pid-{id}; until [ -e go-{id} ]; do sleep 0.05; done; exit {code}");
    json!({"id": id, "command": ["sh", "-c", script], "workdir": cluster.path(".")})
}

fn let_end(cluster: &Cluster, id: &str) {
    let pid = || fs::read_to_string(cluster.path(&format!("pid-{id}"))).ok()?.trim().parse().ok();
    let pid: u32 = wait_for("the task's pid", pid);
    fs::write(cluster.path(&format!("go-{id}")), "").unwrap();
    wait_until("the task to end", || !is_alive(pid));
}

#[test]
fn tasks_outlive_their_agent_and_their_exit_codes_arrive() {
    let cluster = Dev::new().option("--agents", 0).start();
    let mut agent = cluster.agent("node", &SMALL);
    let mut framework = cluster.declared_framework("restart");
    for (id, code) in [("during", 3), ("after", 4)] {
        framework.launch(waiting(&cluster, id, code), &[]);
        framework.update(id, "running");
    }
    agent.stop(Signal::SIGKILL);
    let_end(&cluster, "during");
    let mut agent = cluster.agent("node", &SMALL);
    assert_eq!(framework.final_update("during")["exit_code"], 3);
    assert_eq!(cluster.list(&["agents"])[0]["used"]["cpus"], 1);

    assert_contains(&agent.stop(Signal::SIGTERM).stderr, "its tasks run on");
    let mut agent = cluster.agent("node", &SMALL);
    let_end(&cluster, "after");
    assert_eq!(framework.final_update("after")["exit_code"], 4);

    let dir = cluster.path("agents/node");
    let cgroups = cgroup_roots(&dir);
    agent.stop(Signal::SIGTERM).success();
    assert!(launcher::connect(&dir).unwrap().is_none() && cgroups.iter().all(|it| !it.exists()));
}

#[test]
fn a_task_outlives_its_launcher_and_ends_as_exit_unknown() {
    if !can_isolate() {
        return;
    }
    let cluster = Dev::new().start();
    let mut framework = cluster.declared_framework("orphan");
    framework.launch(waiting(&cluster, "t", 0), &[]);
    framework.update("t", "running");
    let dir = cluster.dir().join("agents/dev-1");
    let launcher_pid = || Some(launcher::connect(&dir).ok()??.snapshot.launcher_pid);
    let first = launcher_pid().unwrap();
    kill(Pid::from_raw(first as i32), Signal::SIGKILL).unwrap();
    wait_until("another launcher", || launcher_pid().is_some_and(|pid| pid != first));
    assert_eq!(framework.run(json!({"id": "next", "command": ["true"]}))["state"], "finished");
    assert_eq!(cluster.list(&["agents"])[0]["used"]["cpus"], 1);
    let_end(&cluster, "t");
    assert_eq!(framework.final_update("t")["reason"], "exit_unknown");
}

#[test]
fn an_agent_that_has_lost_its_journal_will_not_guess_what_running_tasks_hold() {
    let cluster = Dev::new().option("--agents", 0).start();
    let mut agent = cluster.agent("node", &SMALL);
    let mut framework = cluster.declared_framework("amnesia");
    framework.launch(waiting(&cluster, "t", 0), &[]);
    framework.update("t", "running");
    agent.stop(Signal::SIGKILL);
    fs::remove_file(cluster.path("agents/node/journal")).unwrap();
    let output = cluster.run(&["agent", "--name", "node", "--dir", "agents/node"]);
    assert_contains(&output.stderr, "1 task(s) are running that the journal does not list");
}

#[test]
fn a_second_agent_of_one_name_or_in_one_folder_exits() {
    let cluster = Dev::new().start();
    let twin = cluster.run(&["agent", "--name", "dev-1", "--dir", "twin", "--allow-unisolated"]);
    assert_eq!(twin.code, 1);
    assert_contains(twin.stderr.lines().last().unwrap(), "dev-1");
    assert!(launcher::connect(&cluster.path("twin")).unwrap().is_none());
    let squatter = cluster.run(&["agent", "--name", "other", "--dir", "dev/agents/dev-1"]);
    assert_contains(&squatter.stderr, "another agent is using");
    cluster.run(&["run", "--", "true"]).success();
}

#[test]
fn a_task_runs_as_its_owner_and_never_as_root_by_default() {
    if !can_isolate() {
        return;
    }
    let cluster = Dev::new().option("--agents", 0).start();
    // With a second login, only an administrator can speak for others.
    cluster.add_user("ann", &[]);
    let _agent = cluster.spawn(&["agent", "--name", "node", "--dir", "agents/node"]);
    let run_as = |user: &str| {
        let mut framework = Framework::connect_as(&cluster.connection(), user, "accounts");
        framework.call("subscribe", json!({}));
        let script = "echo $(id -un) $USER >&2; touch here && exit 9";
        framework.run(json!({"id": "t", "command": ["sh", "-c", script]}))
    };
    let update = run_as("nobody");
    assert_eq!(
        (&update["stderr_tail"], &update["exit_code"]),
        (&json!("nobody nobody\n"), &json!(9))
    );
    for (user, words) in [("root", "--allow-root"), ("no-such-user", "no Unix account")] {
        let update = run_as(user);
        assert_eq!(update["reason"], "account_unusable", "{update}");
        assert_contains(update["message"].as_str().unwrap(), words);
    }
}

#[test]
fn a_task_sees_its_own_variables_under_tenders_and_none_of_the_agents() {
    let cluster = Dev::new().option("--agents", 0).start();
    let _agent = cluster.agent("node", &[SMALL[0], SMALL[1], "--port-range", "30100-30109"]);
    let mut framework = cluster.declared_framework("environment");
    let trace = "00-0af7651916cd43dd8448eb211c80319c-";
    let task = json!({
        "id": "t",
        "command": ["sh", "-c", "env >&2; exit 1"],
        "resources": {"cpus": 1, "mem_mib": 64, "ports": 2},
        "env": {"HOME": "/mine", "TENDER_AGENT": "mine", "CUDA_VISIBLE_DEVICES": "0"},
    });
    framework.launch(task, &[("traceparent", &format!("{trace}b7ad6b7169203331-01"))]);
    let update = framework.final_update("t");
    let env = update["stderr_tail"].as_str().unwrap();
    for line in [
        "HOME=/mine\n",
        "TENDER_AGENT=node\n",
        "TENDER_TASK_ID=t\n",
        "TENDER_PORTS=30100,30101\n",
        "CUDA_VISIBLE_DEVICES=\n",
        &format!("TRACEPARENT={trace}"),
        &format!("TENDER_SANDBOX={}/", cluster.path("agents/node/tasks").display()),
    ] {
        assert_contains(env, line);
    }
    assert!(!env.contains("NATS_"), "{env}");
}

#[test]
fn logs_are_followed_live_kept_afterwards_and_only_their_owners() {
    let cluster = Dev::new().start();
    let (mut framework, user) = (cluster.declared_framework("logs"), cluster.user());
    let script = "printf one; until [ -e go ]; do sleep 0.05; done; printf two";
    let task = json!({"id": "t", "command": ["sh", "-c", script], "workdir": cluster.path(".")});
    framework.launch(task, &[]);
    let update = framework.update("t", "running");
    let from = |offset: u64, wait_ms: u64| json!({"stream": "stdout", "offset": offset, "wait_ms": wait_ms});
    assert_eq!(
        framework.read_log(user, &update, from(0, 5000)),
        json!({"data": "b25l", "end": false, "offset": null})
    );
    assert_eq!(
        framework.read_log(user, &update, from(3, 50)),
        json!({"data": "", "end": false, "offset": null})
    );
    fs::write(cluster.path("go"), "").unwrap();
    framework.final_update("t");
    assert_eq!(
        framework.read_log(user, &update, from(3, 0)),
        json!({"data": "dHdv", "end": true, "offset": null})
    );
    assert_eq!(framework.read_log(user, &update, from(u64::MAX, 0))["end"], true);

    let eve = Framework::connect_as(&cluster.connection(), "eve", "logs");
    assert_eq!(eve.read_log("eve", &update, from(0, 0))["error"]["code"], "not_permitted");
    for (launch, code) in [("1-0-0-0", "not_found"), ("../journal", "bad_request")] {
        let update = json!({"agent": "dev-1", "launch": launch});
        assert_eq!(framework.read_log(user, &update, from(0, 0))["error"]["code"], code);
    }
}
