//! NATS servers that die, and JetStream that loses its data.

use std::fs;
use std::time::Instant;

use nix::sys::signal::Signal;
use serde_json::json;

use super::hosts::{Hosts, NATS_HOSTS};
use super::probe::over_within;
use super::{EVERY_AGENT, agents, weight_of};
use crate::support::{Process, assert_contains, wait_until};

const STREAMS: [&str; 2] = ["KV_tender", "tender_jobs"];

#[test]
fn on_three_nats_servers_an_election_costs_no_lease_and_no_job() {
    let Some(mut hosts) = Hosts::with_nats_servers(3) else { return };
    let servers = [hosts.spawn_server(&[]), hosts.spawn_server(&[])];
    let mut probe = hosts.probe();
    let _agents = agents(&hosts, 2);
    probe.subscribe();
    let mut jobs = Vec::new();
    for stream in STREAMS {
        over_within(15, &format!("the NATS server that leads {stream} is killed"), || {
            let [store, log] = STREAMS.map(|stream| probe.leader_of_three(stream));
            let leader = if stream == STREAMS[0] { store } else { log };
            let leader =
                NATS_HOSTS.iter().position(|it| leader == format!("{it}_lab_test")).unwrap();
            let submit = |probe: &super::probe::Probe, token: usize| {
                let job = json!({"command": ["sh", "-c", "echo $TENDER_JOB_ID >> ran"],
                    "workdir": "/home/admin", "resources": {"cpus": 0.1, "mem_mib": 64}});
                let body = json!({"job": job, "token": token.to_string()});
                probe.api("job.submit", body)["id"].as_str().unwrap().to_owned()
            };
            (0..5).for_each(|_| jobs.push(submit(&probe, jobs.len())));
            let killed = Instant::now();
            hosts.nats[leader].signal(Signal::SIGKILL);
            probe.await_offers(&EVERY_AGENT);
            let outage = killed.elapsed();
            (0..5).for_each(|_| jobs.push(submit(&probe, jobs.len())));
            hosts.nats[leader] = hosts.start_nats(leader);
            outage
        });
    }
    let logs = servers.iter().map(Process::stderr).collect::<String>();
    assert!(!logs.contains("gave way") && !logs.contains("cannot go on"), "{logs}");

    drop(servers);
    let _fresh = hosts.server(&[]);
    jobs.iter().for_each(|job| drop(hosts.run(&["wait", job]).success()));
    let mut ran = hosts.lines("ran");
    ran.sort_by_key(|id| id.parse::<u32>().unwrap());
    assert_eq!(ran, jobs);
}

#[test]
fn streams_with_one_replica_are_raised_to_three() {
    let Some(hosts) = Hosts::with_nats_servers(3) else { return };
    let mut single = hosts.server(&["--replicas", "1"]);
    let (probe, job) = (hosts.probe(), hosts.submit("", "echo kept"));
    assert_eq!(STREAMS.map(|name| probe.stream(name)["config"]["num_replicas"].take()), [1, 1]);
    single.stop(Signal::SIGTERM);

    let _server = hosts.server(&[]);
    STREAMS
        .iter()
        .chain(&["tender_accounts", "tender_archive"])
        .for_each(|stream| drop(probe.leader_of_three(stream)));
    let _agent = hosts.agent("a", 1);
    assert_eq!(hosts.run(&["logs", "-f", &job]).success(), "kept\n");
}

#[test]
fn a_cluster_that_cannot_hold_three_replicas_says_so() {
    let Some(hosts) = Hosts::with_nats_servers(2) else { return };
    let probe = hosts.probe();
    probe.request("$JS.API.STREAM.NAMES", "");
    let server = hosts.spawn_server(&[]);
    wait_until("the server to complain", || server.stderr().contains("--replicas 1"));
    assert!(probe.try_request("$JS.API.STREAM.INFO.KV_tender", "").is_none());
}

#[test]
fn a_cluster_heals_when_jetstream_loses_its_data() {
    let Some(mut hosts) = Hosts::with_nats_servers(1) else { return };
    // The agents will have seen an epoch that an empty store would not reach.
    hosts.server(&[]).stop(Signal::SIGTERM);
    let mut server = hosts.server(&[]);
    let _agents = agents(&hosts, 2);
    let mut probe = hosts.probe();
    probe.subscribe();
    hosts.run(&["role", "set", "lab", "--weight", "2"]).success();
    hosts.submit("", "echo >> ran; until [ -e go ]; do sleep 0.2; done; echo >> ended");
    wait_until("the task to run", || hosts.lines("ran").len() == 1);
    let wipe = |hosts: &mut Hosts| {
        hosts.kill_nats(0);
        fs::remove_dir_all(hosts.lab.disk("head").join("var/lib/tender-nats")).unwrap();
        hosts.nats[0] = hosts.start_nats(0);
    };

    // A server that lives through it stores again what it knows, bar the jobs.
    wipe(&mut hosts);
    wait_until("claims to be stored", || server.stderr().matches("stored again").count() >= 3);
    wait_until("a job to run", || hosts.run(&["run", "--mem", "64M", "--", "true"]).code == 0);
    assert_contains(&server.stderr(), "JetStream has lost its data");
    server.stop(Signal::SIGTERM);
    server = hosts.server(&[]);
    assert_eq!(weight_of(&hosts, "lab"), Some(2.0));
    probe.await_offers(&EVERY_AGENT);

    // One that starts on nothing learns the epochs from the agents.
    server.stop(Signal::SIGKILL);
    wipe(&mut hosts);
    let _server = hosts.server(&["--start-empty"]);
    probe.subscribe();
    probe.await_offers(&EVERY_AGENT);
    fs::write(hosts.path("go"), "").unwrap();
    wait_until("the first task to end by itself", || hosts.lines("ended").len() == 1);
    assert_eq!(hosts.lines("ran").len(), 1);
}
