//! Real PyTorch, started by a bare `torchrun`.

use std::collections::BTreeSet;
use std::fs;

use serde_json::{Value, json};

use crate::support::{Lab, assert_contains, cannot_run, repository, wait_for, wait_until};

#[test]
fn torchrun_on_three_hosts_saves_at_its_time_limit_resumes_and_finishes() {
    if !repository().join("target/test-tools/torch/env").exists() {
        return cannot_run("it needs PyTorch, which tests/tools/torch installs");
    }
    let Some(lab) = Lab::up("--gpus 3") else { return };
    fs::write(lab.home("ann").join("train.py"), include_str!("train.py")).unwrap();

    // With one GPU of each host taken, no host has room for two members, and numbers that counted
    // all of a host's GPUs would be wrong.
    for host in ["n1", "n2", "n3"] {
        let options = format!("--gpus 1 --cpus 0.1 --mem 16M --constraint hostname=={host}");
        lab.run("bob@head", &format!("tender submit {options} -- sleep 600")).success();
    }
    wait_until("bob's tasks to run", || {
        lab.list("tasks").iter().filter(|task| task["state"] == "running").count() == 3
    });

    let line =
        "tender run --gang 3 --gpus 2 --time 40s --signal USR1@5s --retries 1 -- torchrun train.py";
    let run = lab.run("ann@head", line);
    assert_eq!(run.code, 0, "{run:?}");
    assert_contains(&run.stderr, "time limit");
    let ranks: Vec<Value> =
        run.stdout.lines().map(|it| serde_json::from_str(it).unwrap()).collect();
    let hosts: BTreeSet<_> = ranks.iter().map(|rank| rank["host"].as_str().unwrap()).collect();
    assert_eq!(hosts, ["n1.lab.test", "n2.lab.test", "n3.lab.test"].into());

    let tasks = lab.list("tasks --all");
    for rank in &ranks {
        assert_eq!((&rank["resumed_at"], &rank["attempt"]), (&json!(10), &json!("2")), "{rank}");
        assert_eq!(rank["world"], ranks.len());
        assert_eq!(rank["weights"], ranks[0]["weights"], "the ranks did not train together");
        let weights = rank["weights"].as_array().unwrap();
        assert!(weights.iter().all(|it| (it.as_f64().unwrap() - 1.0).abs() < 0.05), "{rank}");

        let agent = rank["host"].as_str().unwrap().strip_suffix(".lab.test").unwrap();
        let task = tasks.iter().find(|it| it["agent"] == agent && it["state"] == "finished");
        let uuids = |list: &Value| -> BTreeSet<_> {
            list.as_array().unwrap().iter().map(Value::to_string).collect()
        };
        assert_eq!(rank["visible"], rank["given"]);
        assert_eq!(uuids(&rank["given"]), uuids(&task.unwrap()["gpus"]));
        assert_eq!(uuids(&rank["given"]).len(), 2);
    }
}

#[test]
fn a_stopped_rank_is_named_and_its_gang_resumes_elsewhere_while_loading_is_no_stall() {
    if !repository().join("target/test-tools/torch/env").exists() {
        return cannot_run("it needs PyTorch, which tests/tools/torch installs");
    }
    let Some(lab) = Lab::up("--gpus 2 --agents n1,n2,n3,n4,n5") else { return };
    fs::write(lab.home("ann").join("hang.py"), include_str!("hang.py")).unwrap();
    let options = "--gpus 1 --cpus 0.5 --mem 1G --stall-timeout 50s --grace 1s";
    // Its second member only waits meanwhile.
    let load = "while sleep 1; do [ $NODE_RANK = 1 ] || head -c 1M /dev/zero >/dev/null; done";
    let loader = format!("tender submit --gang 2 --spread {options} -- sh -c '{load}'");
    let loader = lab.run("bob@head", &loader).success();
    let train = format!("exec tender run --gang 4 --spread {options} -- torchrun hang.py");
    let mut train = lab.spawn("ann@head", &train);
    let host = wait_for("a rank to stop", || {
        fs::read_to_string(lab.home("ann").join("stopped-on")).ok().filter(|it| !it.is_empty())
    });
    let agent = host.strip_suffix(".lab.test").unwrap();
    let named =
        format!("the others wait for rank 2 on {agent}, which has a process that is stopped");
    wait_until("why to name it", || lab.run("ann@head", "tender why 2").stdout.contains(&named));
    assert_contains(&lab.run("ann@head", "tender jobs").success(), "(stalled ");

    train.await_saying(&named);
    wait_until("a second attempt", || {
        lab.run("ann@head", "tender show 2").stdout.contains(" #2 on ")
    });
    let ranks = train.wait().success();
    assert_eq!(ranks.matches("resumed at 5").count(), 4, "{ranks}");
    assert!(!ranks.contains(&host), "{ranks}");
    let of_loader = lab.run("bob@head", &format!("tender show {loader}")).success();
    assert!(of_loader.contains("is running") && !of_loader.contains("progress"), "{of_loader}");
}
