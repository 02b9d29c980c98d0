//! Nothing that one user does removes another's output, records or turn.

use std::time::{Duration, Instant};

use futures_util::{FutureExt, StreamExt};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::write_history;
use crate::failover::hosts::Hosts;
use crate::support::*;

fn finished_job(user: &str) -> Vec<Value> {
    let spec = json!({"command": ["x"], "role": user, "resources": {"cpus": 1}});
    vec![
        json!({"submitted": {"user": user, "want": "old", "spec": spec}}),
        json!({"launched": {"indexes": "0"}}),
        json!({"attempt": {"index": 0, "number": 1, "state": "finished", "verdict": "finished"}}),
    ]
}

#[test]
fn ten_thousand_jobs_push_out_only_their_own_users_records() {
    let mut cluster = Dev::new().start();
    let jobs = (1..=10_020).map(|job| (job, finished_job(if job == 1 { "ann" } else { "bob" })));
    write_history(&cluster, jobs);
    // The second server knows only from the log when they went.
    for _ in 0..2 {
        cluster.restart(Signal::SIGTERM);
        wait_until("old jobs to go", || {
            cluster.run(&["logs", "21"]).stderr.contains("removed at 2")
        });
        cluster.run(&["wait", "1"]).success();
        cluster.run(&["wait", "22"]).success();
    }
}

#[test]
fn when_space_is_needed_output_goes_from_whoever_has_the_most() {
    let Some(hosts) = Hosts::with_nats_servers(1) else { return };
    let mount =
        "mkdir -p /var/lib/tender; mount -t tmpfs -o size=40m,mode=755 small /var/lib/tender";
    hosts.lab.run("root@a", mount).success();
    let _daemons = (hosts.server(&[]), hosts.agent("a", 1));
    let add =
        "TENDER_ENV_FILE=/etc/tender/cluster/users/admin/env tender user add bob >/tmp/bob.env
        chown bob /tmp/bob.env";
    hosts.lab.run("root@head", add).success();
    let bob = |line: &str| {
        hosts.lab.run("bob@head", &format!("TENDER_ENV_FILE=/tmp/bob.env tender {line}"))
    };
    hosts.run(&["run", "--mem", "64M", "--", "echo", "older"]).success();
    for _ in 0..4 {
        bob("run --mem 64M -- head -c 3M /dev/zero >/dev/null").success();
    }
    wait_until("bob's oldest output to go", || bob("logs 2 >/dev/null").code != 0);
    assert_contains(&bob("logs 2").stderr, "removed this output at 2");
    bob("logs 5 >/dev/null").success();
    assert_eq!(hosts.run(&["logs", "1"]).success(), "older\n");
}

#[test]
#[ignore = "it runs 20,005 tasks"]
fn twenty_thousand_tasks_remove_no_output_while_there_is_space() {
    let cluster = Dev::new().option("--resources", "cpus=16,mem=8G,gpus=0").start();
    let bob = cluster.add_user("bob", &["--account", "nobody"]);
    cluster.run(&["run", "--", "echo", "kept"]).success();
    bob.run(&["submit", "--mem", "16M", "--array", "1-20005", "--", "echo"]).success();
    let deadline = Instant::now() + 10 * PATIENCE;
    while cluster.list(&["jobs"])[1]["state"] != "finished" {
        assert!(Instant::now() < deadline);
        std::thread::sleep(Duration::from_secs(1));
    }
    assert_eq!(cluster.run(&["logs", "1"]).success(), "kept\n");
}

#[test]
fn a_job_runs_while_most_of_another_users_requests_still_wait() {
    let mut cluster = Dev::new().start();
    write_history(&cluster, (1..=500).map(|job| (job, finished_job("bob"))));
    cluster.restart(Signal::SIGTERM);
    let bob = cluster.add_user("bob", &[]);
    cluster.run(&["run", "--", "true"]).success();
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    let runtime = runtime.worker_threads(1).enable_all().build().unwrap();
    let _entered = runtime.enter();
    let (_client, mut replies) = runtime.block_on(async {
        let connecting = bob.connection().options().unwrap().connect(&bob.env["NATS_URL"]);
        let client = connecting.await.unwrap();
        let replies = client.subscribe("_INBOX_bob.list").await.unwrap();
        for _ in 0..30_000 {
            let subject = "tender.v1.api.bob.job.list";
            client.publish_with_reply(subject, "_INBOX_bob.list", "".into()).await.unwrap();
        }
        client.flush().await.unwrap();
        (client, replies)
    });
    let is_page = |reply: &async_nats::Message| reply.payload.len() > 10_000;
    assert_eq!(cluster.run(&["run", "--", "echo", "served"]).success(), "served\n");
    let so_far = std::iter::from_fn(|| replies.next().now_or_never().flatten());
    let pages = so_far.filter(is_page).count();
    assert!((1..bus_schema::limits::MAX_QUEUED_REQUESTS / 2).contains(&pages), "{pages} pages");
}
