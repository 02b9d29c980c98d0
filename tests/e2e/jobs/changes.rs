//! Finding, reading and changing jobs.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::json;

use super::*;
use crate::support::{Dev, Terminal, assert_contains, can_isolate};

#[track_caller]
fn shown(cluster: &Cluster, job: &str) -> Value {
    serde_json::from_str(&cluster.run(&["show", job, "--json"]).success()).unwrap()
}

#[track_caller]
fn await_file(cluster: &Cluster, name: &str, text: &str) {
    wait_until(&format!("{name} to hold {text:?}"), || {
        fs::read_to_string(cluster.path(name)).is_ok_and(|it| it == text)
    });
}

#[test]
fn changes_outlive_a_restart_are_refused_to_others_and_are_in_the_history() {
    let mut cluster = Dev::new().start();
    let job = &submit(&cluster, "--begin 1h --env SEED=7", "echo ran");
    let bob = cluster.add_worker("bob", &[]);
    for change in [&["hold", job][..], &["update", job, "--priority", "1"], &["requeue", job]] {
        assert_contains(&bob.run(change).stderr, "bob is not permitted");
    }
    assert_eq!(bob.json(&["show", job])["command"], Value::Null);
    assert_contains(&cluster.run(&["update", job, "--cpus", "64"]).stderr, "can never fit");
    cluster.run(&["update", job, "--name", "later", "--cpus", "2", "--time", "1h"]).success();
    cluster.run(&["hold", job, "--reason", "no data yet"]).success();
    cluster.restart(Signal::SIGKILL);

    let report = shown(&cluster, job);
    let fields = ["state", "held", "name", "time_limit_secs"].map(|it| report[it].clone());
    assert_eq!(json!(fields), json!(["queued", true, "later", 3600]));
    assert_eq!(
        (&report["resources"]["cpus"], &report["command"][2]),
        (&json!(2), &json!("echo ran"))
    );
    assert_contains(&cluster.run(&["jobs", "--me"]).success(), "(on hold)");
    let text = cluster.run(&["show", job]).success();
    assert_contains(&text, &format!("held: no data yet (by {})", cluster.user()));
    assert!(!text.contains("SEED=7"), "{text}");

    let theirs = bob.run(&["submit", "--begin", "1h", "--", "true"]).success();
    cluster.run(&["cancel", "--state", "queued"]).success();
    assert_eq!(cluster.list(&["jobs", "--state", "queued"])[0]["user"], "bob");
    cluster.run(&["cancel", "--user", "bob", "--reason", "maintenance"]).success();
    let told = bob.run(&["wait", theirs.trim()]).stderr;
    assert_contains(&told, &format!("{} cancelled it: maintenance", cluster.user()));
}

#[test]
fn a_running_job_gains_time_also_while_its_agent_is_down_and_is_warned_before_its_new_limit() {
    let cluster = Dev::new().option("--agents", 0).start();
    let mut agent = cluster.agent("a", &["--resources", "cpus=2,mem=4G,gpus=0"]);
    cluster.run(&["role", "set", "bob", "--max-time", "20s"]).success();
    let bob = cluster.add_worker("bob", &[]);
    let script = "trap 'echo warned' USR1; while :; do sleep 0.1; done";
    let job = bob.run(&shell("submit", "--time 15s --signal USR1@2s --grace 0", script)).success();
    let job = job.trim();
    await_state(&cluster, job, "running");
    assert_contains(&bob.run(&["update", job, "--time", "25s"]).stderr, "allows at most 20s");
    cluster.run(&["update", job, "--time", "25s"]).success();
    wait_until("its agent to have the limit", || {
        let it = row(&cluster, job);
        it["state"] != "running" || it["time_left_secs"].as_f64() > Some(15.0)
    });
    agent.stop(Signal::SIGKILL);
    let output = cluster
        .path("agents/a/tasks")
        .join(cluster.list(&["tasks"])[0]["launch"].as_str().unwrap());
    wait_until("its warning", || fs::read_to_string(output.join("stdout")).unwrap() == "warned\n");
    let _agent = cluster.agent("a", &["--resources", "cpus=2,mem=4G,gpus=0"]);
    assert_contains(&bob.run(&["wait", job]).stderr, "its time limit of 25s");
    assert!(row(&cluster, job)["usage"]["run_secs"].as_f64() > Some(24.0));
}

#[test]
fn a_job_is_signalled_measured_requeued_and_followed_by_its_on_end_command() {
    let cluster = Dev::new().start();
    let script =
        format!("trap 'echo got >signal' USR1; echo $TENDER_ATTEMPT >attempt; {UNTIL_GO}; exit 3");
    let on_end = "echo $TENDER_ENDED_JOB_ID $TENDER_ENDED_STATE $TENDER_ENDED_EXIT_CODE >ended";
    let options = ["submit", "--signal=USR1", "--grace=2s", "--on-end", on_end, "--"];
    let job = cluster.run(&[&options[..], &["sh", "-c", &script]].concat()).success();
    let job = job.trim();
    await_file(&cluster, "attempt", "1\n");
    cluster.run(&["signal", job, "usr1"]).success();
    await_file(&cluster, "signal", "got\n");
    if can_isolate() {
        let [task] = &cluster.list(&["top"])[..] else { panic!("not one task") };
        assert!(task["mem_used_mib"].as_u64() > Some(0) && task["cpus_used"].is_number(), "{task}");
    }
    assert!(cluster.list(&["usage"])[0]["usage"]["run_secs"].as_f64() > Some(0.0));
    fs::remove_file(cluster.path("signal")).unwrap();
    cluster.run(&["requeue", job]).success();
    await_file(&cluster, "attempt", "2\n");
    await_file(&cluster, "signal", "got\n");
    go(&cluster);
    await_file(&cluster, "ended", &format!("{job} failed 3\n"));
    let attempts = shown(&cluster, job)["attempts"].clone();
    assert_eq!([&attempts[0]["verdict"], &attempts[1]["verdict"]], ["requeue", "failed"]);
    assert_contains(&cluster.run(&["show", job]).success(), "of its memory at the most");
}

#[test]
fn one_index_of_a_sweep_is_read_and_what_failed_is_retried() {
    let cluster = Dev::new().start();
    let script =
        "echo start; echo seed $TENDER_TASK_INDEX$MORE; [ -e go ] || [ $TENDER_TASK_INDEX = 1 ]";
    let job = &submit(&cluster, "--array 1-3%2 --env MORE=!", script);
    assert_eq!(cluster.run(&["wait", job]).code, 1);
    let logs = |options: &[&str]| cluster.run(&[&["logs", job], options].concat()).success();
    assert_eq!(logs(&["--index", "2", "--prefix"]), "2: start\n2: seed 2!\n");
    assert_eq!(logs(&["--index", "3", "--tail", "1", "-f"]), "seed 3!\n");
    assert_contains(&cluster.run(&["logs", job, "--index", "9"]).stderr, "no index 9, only 1-3");
    go(&cluster);
    let retried = cluster.run(&["retry", job]);
    assert_contains(&retried.stderr, "--env MORE=");
    let again = cluster.run(&["logs", "-f", retried.stdout.trim()]).success();
    assert_eq!(sorted_lines(&again), ["seed 2", "seed 3", "start", "start"]);
}

#[test]
fn a_retry_keeps_to_what_the_job_depended_on_and_runs_cancelled_indexes_too() {
    let cluster = Dev::new().start();
    let first = &submit(&cluster, "", "test -e go");
    let second = &submit(&cluster, &format!("--after {first}"), "echo ran");
    assert_eq!(cluster.run(&["wait", second]).code, 130);
    assert_contains(&cluster.run(&["retry", second]).stderr, &format!("depends on job {first}"));

    let script = format!("[ $TENDER_TASK_INDEX = 1 ] || {UNTIL_GO}; echo out; echo err >&2");
    let array = &submit(&cluster, "--array 1-3%1", &script);
    wait_until("one to finish", || shown(&cluster, array)["tasks"]["finished"] == 1);
    cluster.run(&["cancel", array]).success();
    assert_eq!(cluster.run(&["wait", array]).code, 130);

    go(&cluster);
    let retry =
        |words: &[&str]| cluster.run(&[&["retry"], words].concat()).success().trim().to_owned();
    let again = retry(&[second, "--after", &retry(&[first])]);
    assert_eq!(cluster.run(&["logs", "-f", &again]).success(), "ran\n");
    let rest = &retry(&[array]);
    cluster.run(&["wait", rest]).success();
    let tails = cluster.run(&["logs", rest, "--tail", "1", "--prefix"]);
    assert_eq!([tails.stdout, tails.stderr], ["2: out\n3: out\n", "2: err\n3: err\n"]);
}

#[test]
fn the_tail_of_a_running_job_is_followed_and_a_gangs_progress_bars_show() {
    let cluster = Dev::new().start();
    let job = &submit(&cluster, "", &format!("seq 100000; touch wrote; {UNTIL_GO}; echo last"));
    let bars = &submit(&cluster, "--gang 2", &format!("printf '10%%\\r20%%\\r'; {UNTIL_GO}"));
    cluster.spawn(&["logs", "-f", bars]).await_saying("20%\r");
    wait_until("its output", || cluster.run(&["logs", job]).stdout.ends_with("100000\n"));
    let mut tail = cluster.spawn(&["logs", "-f", "--tail", "2", job]);
    tail.await_saying("100000");
    go(&cluster);
    assert_eq!(tail.wait().success(), "99999\n100000\nlast\n");
}

#[test]
fn the_end_of_an_ended_jobs_output_is_read_while_its_agent_is_away() {
    let cluster = Dev::new().option("--agents", 0).start();
    let mut agent = cluster.agent("a", &["--resources", "cpus=2,mem=4G,gpus=0"]);
    let jobs =
        [submit(&cluster, "", "echo short; echo oops >&2"), submit(&cluster, "", "seq 100000")];
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let client = runtime.block_on(tender_client::Client::connect(&cluster.connection())).unwrap();
    for job in &jobs {
        cluster.run(&["wait", job]).success();
        let launch = shown(&cluster, job)["attempts"][0]["launch"].as_str().unwrap().to_owned();
        let read = bus_schema::v1::ReadKept::new(
            job.parse().unwrap(),
            0,
            launch,
            bus_schema::v1::Stream::Stdout,
        );
        wait_until("its output to be copied", || runtime.block_on(client.read_kept(&read)).is_ok());
    }
    agent.stop(Signal::SIGTERM);
    let [short, long] = jobs.each_ref().map(|job| cluster.run(&["logs", job]));
    assert_eq!((short.code, &*short.stdout, &*short.stderr), (0, "short\n", "oops\n"));
    assert_eq!((long.code, long.stdout.len()), (1, 64 * 1024));
    assert!(long.stdout.ends_with("\n100000\n") && long.stderr.contains("is missing"));
    let bob = cluster.add_worker("bob", &[]);
    assert_contains(&bob.run(&["logs", &jobs[0]]).stderr, "not permitted");
}

#[test]
fn output_patterns_and_refusals_are_as_people_expect() {
    let cluster = Dev::new().start();
    run(&cluster, "--name a/b --output logs/%x-%j.out", "echo hi").success();
    assert_eq!(fs::read_to_string(cluster.path("logs/a_b-1.out")).unwrap(), "hi\n");
    let quiet = run(&cluster, "--array 1-20 --mem 64M --output /dev/null", "echo hi");
    assert_eq!((quiet.code, quiet.stderr.matches("the output is in").count()), (0, 1));
    let small = Dev::new().option("--resources", "cpus=8,mem=8G,gpus=0").start();
    assert_contains(
        &run(&small, "--cpus 8", "true").stderr,
        "16 GiB is the default, of 2 GiB for each CPU: --mem",
    );
}

#[test]
fn an_exclusive_job_takes_a_whole_machine_of_the_commonest_kind() {
    let cluster = Dev::new().option("--agents", 0).start();
    let _agents = [("a", "cpus=2,mem=4G"), ("b", "cpus=2,mem=5G"), ("big", "cpus=8,mem=9G")]
        .map(|(name, has)| cluster.agent(name, &["--resources", &format!("{has},gpus=0")]));
    let asked = |options: &str| {
        let job = submit(&cluster, options, "echo $TENDER_AGENT");
        let agent = cluster.run(&["logs", "-f", &job]).success();
        let resources = &shown(&cluster, &job)["resources"];
        json!([resources["cpus"], resources["mem_mib"], agent == "big\n"])
    };
    assert_eq!(asked("--exclusive"), json!([2, 4096, false]));
    assert_eq!(asked("--exclusive --cpus 3"), json!([8, 9216, true]));
    assert_eq!(asked("--mem all --constraint hostname==big"), json!([1, 9216, true]));
    assert_contains(&run(&cluster, "--exclusive --cpus 9", "true").stderr, "none that the job");
}

#[test]
fn every_table_fits_a_terminal_of_80_columns() {
    let cluster = Dev::new().gpus(2).start();
    let name = "--name a-very-long-name-that-a-sweep-has-made-up-for-it --cpus 4 --time 2h";
    await_state(&cluster, &submit(&cluster, name, UNTIL_GO), "running");
    submit(&cluster, "--cpus 2", "true");
    let script = "stty cols 80; for it in jobs top usage tasks agents gpus frameworks roles 'user list'; \
                  do $TENDER $it 2>/dev/null; done; echo the end";
    let mut terminal = Terminal::run(&cluster, script);
    terminal.expect("the end");
    println!("{}", terminal.screen());
    assert!(terminal.screen().lines().all(|line| line.chars().count() <= 80));
    ["a-very-long-name", "1h 59m", "dev-1", "(no room yet)"]
        .iter()
        .for_each(|part| assert_contains(terminal.screen(), part));
    go(&cluster);
}
