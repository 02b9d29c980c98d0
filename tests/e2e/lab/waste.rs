//! GPUs that are held and not used, and shared ones of which a task takes too much.

use std::fs;

use crate::support::{Lab, assert_contains, wait_for, wait_until};

#[test]
fn an_idle_holder_is_shown_and_is_ended_only_for_work_that_waits() {
    let Some(lab) = Lab::up("--gpus 2 --agents n1") else { return };
    lab.run("root@n1", "echo 0,90 >/dev/nvml-stand-in/UTILISATION").success();
    lab.run("admin@head", "tender role set ann --idle-gpu-timeout 30s").success();
    let submit = "tender submit --gpus 1 --cpus 0.1 --mem 16M -- sleep 600";
    lab.run("ann@head", &format!("{submit}; {submit}")).success();
    let job = wait_for("a job to be idle for longer than its role allows", || {
        lab.list("jobs").into_iter().find(|it| it["idle_secs"].as_f64() > Some(40.0))
    });
    let (job, ann) =
        (job["id"].as_str().unwrap(), |line: &str| lab.run("ann@head", line).success());
    assert_eq!(ann("tender jobs").matches("(GPUs idle ").count(), 1);
    assert_contains(&ann(&format!("tender why {job}")), "its GPUs have been idle for");

    let got = lab
        .run("bob@head", "tender run --gpus 1 --cpus 0.1 --mem 16M -- printenv TENDER_GPU_UUIDS");
    assert_eq!(got.success(), "GPU-n1-0\n");
    let shown = ann(&format!("tender show {job}"));
    for words in ["gpu_idle", "ended for a job of bob", "of its GPU time was idle"] {
        assert_contains(&shown, words);
    }
    assert_eq!(lab.list("jobs").iter().filter(|it| it["state"] == "running").count(), 1);
    let usage = lab.list("usage").into_iter().find(|it| it["user"] == "ann").unwrap();
    let [idle, held] = ["gpu_idle_secs", "gpu_secs"].map(|it| usage["usage"][it].as_f64().unwrap());
    assert!(40.0 < idle && idle < held * 0.6, "{usage}");
}

#[test]
fn a_task_above_its_part_of_a_gpu_is_warned_and_ended_and_its_neighbour_lives() {
    let Some(lab) = Lab::up("--gpus 1 --agents n1") else { return };
    let start = |name: &str| {
        let task = format!("echo $$:$(($TENDER_GPU_MEM_MIB + $0)) >{name}; exec sleep 600");
        let over = if name == "greedy" { 1024 } else { 0 };
        let run = lab.spawn(
            "ann@head",
            &format!("exec tender run --gpus 0.25 --cpus 0.1 --mem 16M -- sh -c '{task}' {over}"),
        );
        let file = lab.home("ann").join(name);
        wait_until("a task to start", || {
            fs::read_to_string(&file).is_ok_and(|it| it.ends_with('\n'))
        });
        run
    };
    let (mut modest, mut greedy) = (start("modest"), start("greedy"));
    let listed = "cd /home/ann; echo $(cat modest)+$(cat greedy) >/dev/nvml-stand-in/PIDS";
    lab.run("root@n1", listed).success();
    let ended = greedy.wait();
    assert_eq!(ended.code, 143);
    for words in [
        "where its part is 19.91 GiB",
        "is ended unless it frees some",
        "has been above that for 20s",
    ] {
        assert_contains(&ended.stderr, words);
    }
    assert!(modest.is_running() && modest.stderr().is_empty());

    let run = "tender run --cpus 0.1 --mem 64M";
    let fraction = "echo [$XLA_PYTHON_CLIENT_MEM_FRACTION]";
    let nested =
        format!("{run} --gpus 0.5 -- sh -c '{fraction}; {run} -- sh -c \"$0\"' '{fraction}'");
    assert_eq!(lab.run("ann@head", &nested).success(), "[0.4921]\n[]\n");
}
