//! Each way for a task to fail has its own reason, and a message to act on.

use serde_json::{Value, json};

use crate::support::*;

#[track_caller]
fn assert_failed(update: &Value, reason: &str, words: &str) {
    assert_eq!(
        (&update["state"], &update["reason"]),
        (&json!("failed"), &json!(reason)),
        "{update}"
    );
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
