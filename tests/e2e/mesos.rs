//! The Mesos gateway, with avmesos and pymesos. The scenarios themselves are in tests/mesos.

use std::collections::BTreeMap;
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::images::{Image, Registry, can_run_images};
use crate::support::*;

/// `None` if the clients are not installed, which it has said.
#[track_caller]
fn python() -> Option<Command> {
    let tools = repository().join("target/test-tools/mesos");
    if !tools.join("installed").exists() {
        cannot_run("run tests/tools/mesos first");
        return None;
    }
    let mut python = Command::new(tools.join("bin/python"));
    python.args(["-B", "-u"]).arg(repository().join("tests/mesos/scenarios.py"));
    python.env("TENDER", env!("CARGO_BIN_EXE_tender")).env("no_proxy", "*");
    python.env_remove("TENDER_ENV_FILE");
    Some(python)
}

#[track_caller]
fn address_in(process: &Process) -> String {
    wait_for("the gateway's address", || {
        let log = process.stderr();
        let (_, rest) = log.split_once("the Mesos gateway is")?.1.split_once("http://")?;
        Some(rest.split_once(char::is_whitespace)?.0.to_owned())
    })
}

/// Plays a scenario against the open gateway of `tender dev`.
#[track_caller]
fn play(dev: Dev, scenario: &[&str]) {
    let Some(mut python) = python() else { return };
    let cluster = dev.option("--mesos-port", 0).start();
    assert_contains(&cluster.dev.stderr(), "needs no credentials");
    python.envs(&cluster.env).env("GATEWAY", address_in(&cluster.dev)).args(scenario);
    print!("{}", Output::of(&mut python).success());
}

/// It has no login of its own.
fn gateway(cluster: &Cluster, address: &str) -> Process {
    let mut command = tender(&["mesos-gateway", "--listen", address]);
    Process::spawn(command.env("NATS_URL", &cluster.env["NATS_URL"]).env("TENDER_LOG", "debug"))
}

fn passwords(cluster: &Cluster) -> BTreeMap<&'static str, String> {
    let add = |name| cluster.add_worker(name, &["--open", "eng_ml"]).env["NATS_PASSWORD"].clone();
    [("ANN", add("ann")), ("BOB", add("bob"))].into()
}

#[test]
fn avmesos_and_pymesos_launch_kill_and_learn_why_a_task_failed() {
    play(Dev::new(), &["life_of_tasks"]);
}

#[test]
fn a_gpu_task_runs_in_a_docker_image_while_later_offers_get_empty_launches() {
    if !can_run_images() {
        return;
    }
    let (registry, data) = (Registry::open(), scratch());
    let settings = json!({"Env": ["PATH=/bin"], "Entrypoint": ["sh", "-c"]});
    let (image, _) =
        registry.push("cuda", &Image::busybox().layer("touch marker", "gzip"), settings);
    play(Dev::new().gpus(2), &["gpu_task_in_image", &image, data.path().to_str().unwrap()]);
}

#[test]
fn twenty_declining_frameworks_do_not_keep_a_busy_one_from_the_cluster() {
    let dev = Dev::new().option("--agents", 4).option("--resources", "cpus=197,mem=64G,gpus=0");
    play(dev, &["incident_of_2017"]);
}

#[test]
fn an_all_gpu_cluster_serves_a_framework_that_has_not_opted_in() {
    play(Dev::new().option("--resources", "cpus=20,mem=8G").gpus(2), &["all_gpu_cluster"]);
}

#[test]
fn offers_follow_roles_filters_and_the_failover_timeout() {
    let Some(mut python) = python() else { return };
    let cluster = Dev::new().option("--agents", 0).option("--mesos-port", 0).start();
    let options = ["--resources", "cpus=4,mem=1G,gpus=0", "--attribute", "rack=7"];
    let _agent = cluster.agent("racked", &[&options[..], &["--attribute", "zone=east"]].concat());
    python.envs(&cluster.env).env("GATEWAY", address_in(&cluster.dev));
    Output::of(python.arg("offers_and_failover")).success();
}

#[test]
fn tasks_outlive_a_killed_gateway() {
    let Some(mut python) = python() else { return };
    let cluster = Dev::new().start();
    let mut first = gateway(&cluster, "127.0.0.1:0");
    let address = address_in(&first);
    python.envs(&cluster.env).env("GATEWAY", &address);
    let mut framework = Process::spawn(python.arg("gateway_restart"));
    wait_until("its tasks to run", || {
        assert!(framework.is_running(), "the framework has ended");
        framework.stdout().contains("running")
    });
    first.stop(Signal::SIGKILL);
    let _second = gateway(&cluster, &address);
    framework.wait().success();
}

#[test]
fn credentials_are_required_keep_users_apart_and_are_never_logged() {
    let Some(mut python) = python() else { return };
    let cluster = Dev::new().start();
    let (passwords, mut gateway) = (passwords(&cluster), gateway(&cluster, "127.0.0.1:0"));
    python.envs(&cluster.env).envs(&passwords).env("GATEWAY", address_in(&gateway));
    Output::of(python.arg("credentials")).success();
    let stopped = gateway.stop(Signal::SIGTERM);
    assert_eq!(stopped.code, 0);
    assert_contains(&stopped.stderr, "has subscribed");
    assert!(passwords.values().all(|password| !stopped.stderr.contains(password)));
}

#[test]
fn bad_requests_web_pages_and_a_client_that_stops_reading_harm_nobody() {
    play(Dev::new(), &["bad_callers"]);
}

#[test]
fn an_update_is_repeated_and_an_idle_framework_keeps_its_connections() {
    play(Dev::new(), &["patience"]);
}
