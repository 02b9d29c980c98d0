//! Each way for a task to fail has its own reason, and a message to act on.

use std::fs;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use tender_launcher as launcher;

use crate::support::*;

#[track_caller]
fn assert_failed(update: &Value, reason: &str, words: &str) {
    assert_ended(update, "failed", reason, words);
}

#[track_caller]
fn assert_ended(update: &Value, state: &str, reason: &str, words: &str) {
    assert_eq!((&update["state"], &update["reason"]), (&json!(state), &json!(reason)), "{update}");
    assert_contains(update["message"].as_str().unwrap(), words);
}

#[test]
fn a_missing_binary_an_exit_code_a_signal_a_folder_and_a_time_limit_are_told_apart() {
    let cluster = Dev::new().start();
    let mut framework = cluster.declared_framework("failures");

    let update = framework.run(json!({"id": "missing", "command": ["no-such-program"]}));
    assert_failed(&update, "exec_failed", "\"no-such-program\" on dev-1: No such file");
    let update = framework.run(json!({"id": "data", "command": ["/etc/passwd"]}));
    assert_failed(&update, "exec_failed", "chmod +x");

    let script = "seq 5000 >&2; echo CUDA error >&2; exit 3";
    let update = framework.run(json!({"id": "exit", "command": ["sh", "-c", script]}));
    assert_failed(&update, "exit_code", "code 3");
    assert_eq!(update["exit_code"], 3);
    let tail = update["stderr_tail"].as_str().unwrap();
    assert!(tail.ends_with("5000\nCUDA error\n") && tail.len() <= 2048, "{tail}");

    let update = framework.run(json!({"id": "signal", "command": ["sh", "-c", "kill -USR1 $$"]}));
    assert_failed(&update, "signal", "signal 10 (SIGUSR1)");
    assert_eq!((&update["signal"], &update["exit_code"]), (&json!(10), &Value::Null));

    let update = framework.run(json!({"id": "dir", "command": ["true"], "workdir": "/no/where"}));
    assert_failed(&update, "workdir_unusable", "/no/where");

    let task = json!({"id": "slow", "command": ["sleep", "600"], "time_limit_secs": 0.5});
    assert_failed(&framework.run(task), "time_limit", "0.5s");
}

#[test]
fn running_out_of_memory_names_the_limit_even_if_only_a_child_was_killed() {
    if !can_isolate() {
        return;
    }
    let cluster = Dev::new().start();
    let mut framework = cluster.declared_framework("memory");
    let greedy = "dd if=/dev/zero of=/dev/null bs=256M count=1";
    for (id, script) in [("itself", format!("exec {greedy}")), ("child", format!("{greedy}; true"))]
    {
        let update = framework.run(json!({"id": id, "command": ["sh", "-c", script]}));
        assert_failed(&update, "out_of_memory", "64 MiB");
    }
}

#[test]
fn a_task_within_its_limit_is_lost_when_the_machine_runs_out_of_memory() {
    if !can_isolate() {
        return;
    }
    let cluster = Dev::new().start();
    for name in ["memory.max", "memory.limit_in_bytes", "memory.memsw.limit_in_bytes"] {
        let roots = cgroup_roots(&cluster.dir().join("agents/dev-1"));
        for file in roots.iter().map(|root| root.join(name)).filter(|file| file.exists()) {
            fs::write(file, "48M").unwrap();
        }
    }
    let mut task = json!({"id": "t", "command": ["dd", "if=/dev/zero", "of=/dev/null", "bs=100M"]});
    task["resources"] = json!({"cpus": 1, "mem_mib": 512});
    let update = cluster.declared_framework("memory").run(task);
    assert_ended(&update, "lost", "machine_out_of_memory", "within its limit of 512 MiB");
    assert!(!update["message"].as_str().unwrap().contains("ask for more"));
}

#[test]
fn a_launch_that_finds_no_process_id_says_so_in_its_update_and_the_log() {
    if !can_isolate() {
        return;
    }
    let cluster = Dev::new().option("--agents", 0).start();
    let agent = cluster.agent("a", &[]);
    let launcher = launcher::connect(&cluster.path("agents/a")).unwrap().unwrap();
    let roots = cgroup_roots(&cluster.path("agents/a"));
    let full = roots.iter().find(|root| root.join("pids.max").exists()).unwrap();
    let is_v1 = full.join("tasks").exists();
    let move_launcher = |to: &std::path::Path| {
        fs::write(to.join("cgroup.procs"), launcher.snapshot.launcher_pid.to_string()).unwrap()
    };
    fs::write(full.join("pids.max"), "0").unwrap();
    // On v1 a process joins its cgroup after its birth, so the limit must be on its parent.
    if is_v1 {
        move_launcher(full);
    }
    let update = cluster.declared_framework("pids").run(json!({"id": "t", "command": ["true"]}));
    if is_v1 {
        move_launcher(full.parent().unwrap());
    }
    assert_failed(&update, "agent_error", "run out of process ids");
    assert_contains(&agent.stderr(), "run out of process ids");
}

#[test]
fn the_message_owns_up_to_the_warning_and_tells_when_it_was_not_sent() {
    let cluster = Dev::new().start();
    let mut framework = cluster.declared_framework("warned");
    let mut run = |id, script, limit: u64| {
        let mut task = json!({"id": id, "command": ["sh", "-c", script], "time_limit_secs": limit});
        task["warning"] = json!({"signal": "USR1", "before_secs": limit - 1});
        framework.run(task)
    };
    let dies = "trap 'trap - USR1; kill -USR1 $$' USR1; while :; do sleep 0.05; done";
    assert_failed(&run("dies", dies, 600), "signal", "(SIGUSR1), which Tender sent as the warning");
    let deaf = run("deaf", "sleep 600", 4);
    assert_failed(&deaf, "time_limit", "none of its processes handled SIGUSR1");
}

#[test]
fn a_script_from_windows_is_named_as_that() {
    let cluster = Dev::new().start();
    let script = r"printf '#!/usr/bin/env sh\r\ntrue\r\n' > job.sh; chmod +x job.sh";
    cluster.run(&["run", "--", "sh", "-c", script]).success();
    let task = json!({"id": "t", "command": [cluster.path("job.sh")]});
    assert_failed(&cluster.declared_framework("f").run(task), "exec_failed", "ends in CR LF");
}

#[test]
fn a_launcher_that_is_stopped_while_its_agent_is_away_leaves_true_reasons() {
    let cluster = Dev::new().option("--agents", 0).start();
    let mut agent = cluster.agent("a", &["--resources", "cpus=2,mem=1G"]);
    let mut framework = cluster.declared_framework("f");
    let wait = "echo $$ > $0; until [ -e go-$0 ]; do sleep 0.05; done";
    for (id, script) in
        [("done", wait), ("cut", &format!("trap 'touch saved; exit 0' TERM; {wait}"))]
    {
        let task =
            json!({"id": id, "command": ["sh", "-c", script, id], "workdir": cluster.path("")});
        framework.launch(task, &[]);
        wait_until("it to start", || cluster.path(id).exists());
    }
    agent.stop(Signal::SIGKILL);
    fs::write(cluster.path("go-done"), "").unwrap();
    let mut left = wait_for("the first task to end", || {
        let left = launcher::connect(&cluster.path("agents/a")).unwrap().unwrap();
        let has_ended = |(_, state): &(_, _)| matches!(state, launcher::LaunchState::Ended(_));
        left.snapshot.launches.iter().any(has_ended).then_some(left)
    });
    kill(Pid::from_raw(left.snapshot.launcher_pid as i32), Signal::SIGTERM).unwrap();
    while left.receiver.recv().unwrap().is_some() {}

    let _agent = cluster.agent("a", &["--resources", "cpus=2,mem=1G"]);
    assert_eq!(framework.final_update("done")["state"], "finished");
    assert_ended(&framework.final_update("cut"), "lost", "machine_shutdown", "Tender ended it");
    assert!(cluster.path("saved").exists());
}

#[test]
fn an_agent_takes_no_task_while_its_launcher_is_being_stopped() {
    let cluster = Dev::new().start();
    let script = "trap '' TERM; echo ready; until [ -e go ]; do sleep 0.05; done";
    let mut slow = cluster.spawn(&["run", "--grace", "10m", "--", "sh", "-c", script]);
    let script = "[ -e go ] && exit; echo ready; exec sleep 600";
    let mut quick = cluster.spawn(&["run", "--", "sh", "-c", script]);
    wait_until("both to run", || [&slow, &quick].iter().all(|it| it.stdout().contains("ready")));
    let launcher = launcher::connect(&cluster.dir().join("agents/dev-1")).unwrap().unwrap();
    kill(Pid::from_raw(launcher.snapshot.launcher_pid as i32), Signal::SIGTERM).unwrap();
    wait_until("it to drain", || {
        cluster.list(&["agents"])[0].to_string().contains("its launcher is being stopped")
    });
    // Neither job has a retry, and each runs again under the next launcher.
    fs::write(cluster.path("go"), "").unwrap();
    assert_contains(&quick.wait().stderr, "machine_shutdown");
    assert_eq!(slow.wait().success(), "ready\nready\n");
}
