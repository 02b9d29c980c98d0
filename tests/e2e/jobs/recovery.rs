//! Jobs outlive the servers.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::json;

use super::*;
use crate::support::{Dev, assert_contains};

#[test]
fn jobs_and_their_followers_survive_a_killed_server_and_no_index_runs_twice() {
    let mut cluster = Dev::new().start();
    let ended = submit(&cluster, "", "echo kept; exit 4");
    await_state(&cluster, &ended, "failed");
    let script = format!("echo $TENDER_TASK_INDEX | tee -a ran; {UNTIL_GO}");
    let mut runner = cluster.spawn(&shell("run", "--array 10-39", &script));
    wait_until("four tasks to run", || runner.stdout().lines().count() == 4);
    let queued = submit(&cluster, "", "true");

    cluster.restart(Signal::SIGKILL);
    go(&cluster);

    let indexes: Vec<String> = (10..40).map(|index| index.to_string()).collect();
    assert_eq!(sorted_lines(&runner.wait().success()), indexes);
    assert_eq!(sorted_lines(&fs::read_to_string(cluster.path("ran")).unwrap()), indexes);
    cluster.run(&["wait", &queued]).success();
    assert_eq!(cluster.run(&["wait", &ended]).code, 4);
    assert_eq!(cluster.run(&["logs", &ended]).success(), "kept\n");

    // The log now holds the records of several writers.
    cluster.restart(Signal::SIGTERM);
    assert_eq!(submit(&cluster, "", "true"), "4");
}

#[test]
fn a_job_whose_id_was_printed_survives_the_server_and_nats_being_killed_at_once() {
    let mut cluster = Dev::new().start();
    let mut jobs = Vec::new();
    for _ in 0..2 {
        jobs.push(submit(&cluster, "", &format!("{UNTIL_GO}; echo $TENDER_JOB_ID")));
        // The kernel kills nats-server along with `tender dev`.
        cluster.restart(Signal::SIGKILL);
    }
    go(&cluster);
    for job in jobs {
        assert_eq!(cluster.run(&["logs", "-f", &job]).success(), format!("{job}\n"));
    }
}

#[test]
fn a_queue_that_is_fenced_off_starts_again_from_the_log() {
    let cluster = Dev::new().start();
    run(&cluster, "", "true").success();
    let rival = br#"{"format": 1, "epoch": 99, "entries": []}"#;
    cluster.framework("rival").request("tender.internal.jobs.opened", &[], rival);
    assert_eq!(run(&cluster, "", "echo $TENDER_JOB_ID").success(), "2\n");
    assert_contains(&cluster.dev.stderr(), "another server has written");
    assert_eq!(cluster.list(&["jobs"]).len(), 2);
}

#[test]
fn a_restart_while_an_agent_is_down_does_not_run_its_task_again() {
    let mut cluster = Dev::new().start();
    let options = ["--resources", "cpus=2,mem=4G,gpus=0", "--attribute", "rack=b"];
    let mut agent = cluster.agent("far", &options);
    let job =
        submit(&cluster, "--constraint rack==b", &format!("echo $TENDER_ATTEMPT; {UNTIL_GO}"));
    await_state(&cluster, &job, "running");
    agent.stop(Signal::SIGTERM);
    cluster.restart(Signal::SIGKILL);
    await_why(&cluster, &job, "cannot be reached");
    // By the time that a job has run, the new server has heard all the agents that it knows of.
    run(&cluster, "", "true").success();

    let _agent = cluster.agent("far", &options);
    go(&cluster);
    assert_eq!(cluster.run(&["logs", "-f", &job]).success(), "1\n");
}

#[test]
fn usage_outlives_the_records_of_old_jobs() {
    let mut cluster = Dev::new().start();
    let spec = json!({"command": ["x"], "role": "lab/old", "resources": {"cpus": 1, "gpus": 2}});
    let end =
        json!({"index": 0, "number": 1, "state": "finished", "verdict": "finished", "run_secs": 3});
    let changes = [
        json!({"submitted": {"user": "ann", "want": "old", "spec": spec}}),
        json!({"launched": {"indexes": "0"}}),
        json!({"attempt": end}),
    ];
    let entries = changes.map(|change| json!({"at_ms": 1, "change": change}));
    let record = json!({"format": 1, "epoch": 1, "entries": entries}).to_string();
    let past = cluster.framework("past");
    for job in 1..=10_150 {
        past.request(&format!("tender.internal.jobs.{job}"), &[], record.as_bytes());
    }
    for _ in 0..2 {
        cluster.restart(Signal::SIGTERM);
        let kept = || cluster.run(&["cancel", "150"]).stderr;
        wait_until("old jobs to be dropped", || kept().contains("no longer kept"));
        assert!(cluster.run(&["show", "150", "--json"]).success().contains(r#""command":["x"]"#));
        let info = || {
            cluster.framework("past").request("$JS.API.STREAM.INFO.tender_jobs", &[], b"").payload
        };
        // The jobs that are kept, two notes of removals, the total and the writer's opening record.
        wait_until("their records to go", || {
            serde_json::from_slice::<Value>(&info()).unwrap()["state"]["messages"] == 10_004
        });
        let listed = |filter| cluster.list(&["jobs", "--user", "ann", filter]).len();
        assert_eq!([listed("--all"), listed("--state=finished")], [10_150, 10_000]);
        let total = &cluster.list(&["usage"])[0];
        assert_eq!((&total["jobs"], &total["usage"]["gpu_secs"]), (&json!(10_150), &json!(60_900)));
    }
}
