//! Whom a task runs as, and what it cannot reach.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use nix::sys::stat::Mode;
use serde_json::json;

use crate::support::{
    Cluster, Dev, Output, Process, assert_contains, can_isolate, cgroup_roots, tender, wait_until,
};

/// It has credentials of its own, both in its environment and in the file that this returns.
fn start_agent(cluster: &Cluster) -> (Process, PathBuf, String) {
    let login = cluster.add_user("node", &["--agent"]);
    let file = cluster.dir().join("nats/agents/node/env");
    let mut command = tender(&["agent", "--name", "node", "--resources", "cpus=4,mem=8G,gpus=0"]);
    command.arg("--dir").arg(cluster.path("agents/node")).envs(&login.env);
    let mut agent = Process::spawn(command.env("TENDER_ENV_FILE", &file).env_remove("TENDER_LOG"));
    wait_until("the agent to register", || {
        assert!(agent.is_running());
        agent.stderr().contains("registered")
    });
    (agent, file, login.env["NATS_PASSWORD"].clone())
}

#[test]
fn a_task_runs_as_its_users_account_and_not_as_root() {
    if !can_isolate() {
        return;
    }
    let cluster = Dev::new().option("--agents", 0).start();
    let (agent, ..) = start_agent(&cluster);
    let ann = cluster.add_user("ann", &["--account", "daemon"]);
    let expected = Output::of(Command::new("id").arg("daemon")).success();
    assert_eq!(ann.run(&["run", "--", "id"]).success(), expected);
    let mut spark = ann.framework("spark");
    spark.call("subscribe", json!({}));
    let ended = spark.run(json!({"id": "t", "command": ["sh", "-c", "id >&2; false"]}));
    assert_eq!(ended["stderr_tail"], expected);

    cluster.run(&["user", "set", "ann", "--account", "root"]).success();
    let ended = spark.run(json!({"id": "u", "command": ["true"]}));
    assert_eq!(ended["state"], "failed");
    assert_contains(ended["message"].as_str().unwrap(), "would run as root");
    assert!(!agent.stderr().contains("NATS refused"), "{}", agent.stderr());
}

#[test]
fn a_task_cannot_read_the_agents_credentials_or_leave_its_cgroup() {
    if !can_isolate() {
        return;
    }
    let cluster = Dev::new().option("--agents", 0).start();
    let (agent, file, password) = start_agent(&cluster);
    let ann = cluster.add_user("ann", &["--account", "nobody"]);
    let script = r#"
        agent=$1 file=$2 folder=$3; shift 3
        env; cat "$file" /proc/self/environ; grep -rs NATS_ "$folder"
        for pid in $agent $PPID; do cat /proc/$pid/cmdline /proc/$pid/environ; ls /proc/$pid/fd; done
        before=$(cat /proc/self/cgroup)
        for root; do for tasks in "$root"/cgroup.procs "$root"/*/cgroup.procs; do echo $$ >"$tasks"; done; done
        [ "$before" = "$(cat /proc/self/cgroup)" ] && echo "it stayed"
    "#;
    let roots = cgroup_roots(&cluster.path("agents/node"));
    assert!(!roots.is_empty());
    let mut command =
        ann.command(&["run", "--", "sh", "-c", script, "sh", &agent.pid().to_string()]);
    let seen = Output::of(command.arg(&file).arg(cluster.path("")).args(roots));
    assert_contains(&seen.stdout, "it stayed");
    assert_contains(&seen.stderr, "cgroup.procs: Permission denied");
    assert_contains(&seen.stderr, "env: Permission denied");
    assert_eq!(seen.stderr.matches("environ: Permission denied").count(), 2, "{}", seen.stderr);
    assert!(!format!("{seen:?}").contains(&password), "{seen:?}");
}

#[test]
fn a_log_that_is_swapped_for_a_link_reveals_nothing() {
    if !can_isolate() {
        return;
    }
    let cluster = Dev::new().option("--agents", 0).start();
    let (_agent, secret, password) = start_agent(&cluster);
    let mut spark = cluster.add_user("ann", &["--account", "nobody"]).framework("spark");
    spark.call("subscribe", json!({}));
    let script = r#"pwd >&2; ln -sf "$0" ../stdout || ln -sf "$0" ../stderr || ln -s "$0" ../tail"#;
    let ended = spark.run(json!({"id": "t", "command": ["sh", "-c", script, secret]}));
    let said = ended["stderr_tail"].as_str().unwrap();
    assert_eq!(said.matches("Permission denied").count(), 3, "{said}");

    // The task could not, so this does it.
    let log = PathBuf::from(said.lines().next().unwrap()).with_file_name("stdout");
    let swaps: [&dyn Fn(); 3] =
        [&|| symlink(&secret, &log).unwrap(), &|| fs::hard_link(&secret, &log).unwrap(), &|| {
            nix::unistd::mkfifo(&log, Mode::S_IRWXU).unwrap()
        }];
    for swap in swaps {
        fs::remove_file(&log).unwrap();
        swap();
        let reply = spark.read_log("ann", &ended, json!({"stream": "stdout"}));
        assert_contains(reply["error"]["message"].as_str().unwrap(), "cannot read the log");
        assert!(reply["data"].is_null() && !reply.to_string().contains(&password), "{reply}");
    }
}
