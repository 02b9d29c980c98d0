//! Programs other than the command line: the Python example, the Rust client and raw requests.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use bus_schema::v1::{Accept, Code, Event, JobSpec, Submit, Subscribe, Task, TaskState};
use bus_schema::{Milli, Resources};
use futures_util::StreamExt;
use serde_json::json;
use tender_client::Client;

use super::*;
use crate::support::{
    Dev, PATIENCE, Process, assert_contains, cannot_run, repository, scratch, tender,
};

fn python() -> PathBuf {
    let installed = Some(repository().join("target/test-tools/venv/bin/python"));
    let chosen = std::env::var_os("TENDER_TEST_PYTHON").map(PathBuf::from);
    chosen.or(installed.filter(|path| path.exists())).unwrap_or("python3".into())
}

#[test]
fn the_python_example_uses_the_verbs_and_sees_its_task_finish() {
    let probe = Command::new(python()).args(["-c", "import nats"]).output();
    if !probe.is_ok_and(|output| output.status.success()) {
        return cannot_run("it needs Python with nats-py");
    }
    let cluster = Dev::new().option("--shards", 2).option("--agents", 4).start();
    let mut command = Command::new(python());
    command.arg(repository().join("examples/framework.py")).envs(&cluster.env);
    let output = Output::of(&mut command).success();
    for step in ["subscribe", "decline", "suppress", "revive", "accept", "hello finished", "ack"] {
        assert_contains(&output, step);
    }
}

#[test]
fn the_rust_client_runs_a_framework_and_repeats_a_submit_safely() {
    let cluster = Dev::new().start();
    let resources = Resources::new(Milli::ONE, 64);
    let scenario = async {
        let client = Client::connect(&cluster.connection()).await.unwrap();
        let subscribe = async || client.subscribe("own".parse().unwrap(), &Subscribe::new()).await;
        let (framework, mut events) = subscribe().await.unwrap();
        let mut tasks =
            vec![Task::new("t".parse().unwrap(), vec!["true".into()], resources.clone())];
        loop {
            match events.next().await.unwrap().unwrap().event {
                Event::Offers(offers) if !tasks.is_empty() => {
                    let mut accept = Accept::new();
                    accept.offers.push(offers[0].id.clone());
                    accept.tasks.append(&mut tasks);
                    assert_eq!(framework.accept(&accept).await.unwrap().body.rejected, []);
                }
                Event::Updates(updates)
                    if updates.iter().any(|it| it.state == TaskState::Finished) =>
                {
                    break;
                }
                _ => {}
            }
        }
        let (successor, _) = subscribe().await.unwrap();
        assert_eq!(framework.heartbeat().await.unwrap_err().code(), Some(Code::StaleSession));
        successor.teardown().await.unwrap();

        let mut submit = Submit::new(JobSpec::new(vec!["true".into()], resources.clone()));
        submit.token = Some("once".into());
        let (first, second) =
            tokio::join!(client.submit_with_token(&submit), client.submit_with_token(&submit));
        assert_eq!(first, second);
        assert_eq!(client.wait(first.unwrap()).await.unwrap().job.exit_code, Some(0));
        assert_eq!(client.jobs().await.unwrap().len(), 1);
    };
    let runtime = tokio::runtime::Runtime::new().unwrap();
    runtime.block_on(async { tokio::time::timeout(PATIENCE, scenario).await }).unwrap();
}

#[test]
fn bad_requests_about_jobs_get_a_code_each() {
    let cluster = Dev::new().start();
    let job = submit(&cluster, "", UNTIL_GO);
    let (bus, user) = (cluster.framework("raw"), cluster.user());
    let slip = json!({"job": {"command": ["x"], "resources": {"cpus": 1, "mem_mib": 1, "gpu": 1}}});
    let cases = [
        ("submit", slip.to_string(), "unknown_field"),
        ("submit", "{".into(), "bad_request"),
        ("launch", String::new(), "unknown_verb"),
        ("status", json!({"id": "77"}).to_string(), "not_found"),
        ("follow", json!({"id": job, "cursor": "x"}).to_string(), "bad_request"),
    ];
    for (operation, body, code) in cases {
        let reply =
            bus.request(&format!("tender.v1.api.{user}.job.{operation}"), &[], body.as_bytes());
        assert_eq!(serde_json::from_slice::<Value>(&reply.payload).unwrap()["error"]["code"], code);
    }

    let refused = Output::of(cluster.command(&["jobs"]).env("NATS_PASSWORD", "wrong"));
    assert_eq!(refused.code, 1);
    assert_contains(&refused.stderr, "NATS_PASSWORD");
}

#[test]
fn what_nats_forbids_is_said_to_be_forbidden() {
    let folder = scratch();
    let config = r#"listen: "127.0.0.1:-1", authorization { users: [
        {user: ann, password: pw, permissions: {publish: {deny: ">"}}}
        {user: bob, password: pw, permissions: {subscribe: {deny: "_INBOX_bob.>"}}}
    ] }"#;
    fs::write(folder.path().join("conf"), config).unwrap();
    let nats = || {
        let program = std::env::var_os("TENDER_NATS_SERVER").unwrap_or("nats-server".into());
        let mut command = Command::new(program);
        command.env("PATH", std::env::var("PATH").unwrap() + ":/usr/sbin");
        command
    };
    if nats().arg("--version").output().is_err() {
        return cannot_run("it needs nats-server on PATH or in TENDER_NATS_SERVER");
    }
    let server = Process::spawn(nats().arg("-c").arg(folder.path().join("conf")));
    let address = wait_for("nats-server to listen", || {
        let log = server.stderr();
        Some(log.split_once("client connections on ")?.1.split_once('\n')?.0.to_owned())
    });
    for user in ["ann", "bob"] {
        let settings = [("NATS_URL", &*address), ("NATS_USER", user), ("NATS_PASSWORD", "pw")];
        assert_contains(&Output::of(tender(&["jobs"]).envs(settings)).stderr, "not permitted");
    }
}
