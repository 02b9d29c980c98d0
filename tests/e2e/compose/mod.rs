//! What is in deploy/.

mod project;

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;
use std::time::Instant;

use self::project::{Project, docker};
use crate::failover::hosts::leases;
use crate::failover::probe::{Probe, over_within};
use crate::support::*;

const SERVERS: [&str; 2] = ["server-1", "server-2"];
const EVERY_AGENT: [&str; 3] = ["hostname==agent-a", "hostname==agent-b", "hostname==agent-c"];

/// One test, since bringing the cluster up takes longer than any of its parts.
#[test]
fn the_compose_cluster_runs_jobs_and_survives_kills_a_freeze_and_a_cut() {
    let Some(cluster) = Project::up() else { return };
    wait_until("three agents", || cluster.list("agents").len() == 3);
    let shards = cluster.list("agents").into_iter().map(|it| it["shard"].to_string());
    assert_eq!(BTreeSet::from_iter(shards).len(), 2);
    let job = ["run", "--rm", "-T", "cli", "run", "--mem", "64M", "--", "id", "-un"];
    assert_eq!(cluster.compose(&job), "task\n");
    cluster.compose(&["-f", "docker-compose.yml", "-f", "docker-compose.nvidia.yml", "config"]);
    let mut probe = cluster.probe();
    probe.subscribe();

    tasks_are_isolated(&cluster);
    a_task_outlives_its_agent(&cluster);
    a_server_is_frozen(&cluster);
    a_nats_server_is_killed(&cluster, &mut probe);
    an_agent_is_cut_off(&cluster);
    a_server_is_killed(&cluster, &mut probe);
}

#[track_caller]
fn submit(cluster: &Project, options: &str, script: &str) -> String {
    let options: Vec<_> = options.split_whitespace().collect();
    let args = [&["submit", "--mem", "64M"], &options[..], &["--", "sh", "-c", script]];
    cluster.run(&args.concat()).success().trim().to_owned()
}

#[track_caller]
fn await_state(cluster: &Project, listing: &str, (key, value): (&str, &str), state: &str) {
    wait_until(&format!("{value} among the {listing} to be {state}"), || {
        cluster.list(listing).iter().any(|row| row[key] == value && row["state"] == state)
    });
}

/// The server that holds the proxies' lease, and the other, once each holds half of the leases.
fn settled_servers(cluster: &Project) -> [&'static str; 2] {
    wait_for("the servers to share the leases", || {
        let held = SERVERS.map(|server| leases(&cluster.log(server)));
        let first = usize::from(held[1].contains("frameworks"));
        held.iter().all(|it| it.len() == 2).then_some([SERVERS[first], SERVERS[1 - first]])
    })
}

fn tasks_are_isolated(cluster: &Project) {
    let beyond_dockers = "head -c 100M /dev/zero >/dev/shm/big && rm /dev/shm/big";
    cluster.run(&["run", "--mem", "256M", "--", "sh", "-c", beyond_dockers]).success();
    cluster.exec("agent-a", "mknod -m 666 /dev/some-gpu c 60 0");
    let unconfined = cluster.exec("agent-a", "LC_ALL=C head -c 1 /dev/some-gpu 2>&1; true");
    assert_contains(&unconfined, "No such device");
    let script = "cat /proc/self/cgroup; export LC_ALL=C; head -c 1 /dev/some-gpu 2>&1; \
                  cat /etc/tender/cluster/agents/agent-a/env 2>&1; tail /dev/zero";
    let job = submit(cluster, "--constraint hostname==agent-a", script);
    assert_contains(&cluster.run(&["wait", &job]).stderr, "out_of_memory");
    let said = cluster.run(&["logs", &job]).stdout;
    assert_contains(&said, "'/dev/some-gpu' for reading: Operation not permitted");
    assert_contains(&said, "env: Permission denied");
    let own = cluster.exec("agent-a", "cat /proc/1/cgroup").replace("/tender.self", "");
    let confined: Vec<_> = said.lines().filter(|line| line.contains("/task-")).collect();
    let beneath_own = |line: &&str| {
        let (above, _) = line.split_once("/tender-").unwrap();
        own.lines().any(|it| it.trim_end_matches('/') == above)
    };
    assert!(!confined.is_empty() && confined.iter().all(beneath_own), "{said}\n{own}");
}

fn a_task_outlives_its_agent(cluster: &Project) {
    let script = "until [ -e /tmp/go ]; do sleep 0.1; done; exit 7";
    let job = submit(cluster, "--constraint hostname==agent-b", script);
    await_state(cluster, "jobs", ("id", &job), "running");
    cluster.exec("agent-b", "kill -9 $(cat /run/tender-agent.pid) && touch /tmp/go");
    assert_eq!(cluster.run(&["wait", &job]).code, 7);
}

fn a_server_is_killed(cluster: &Project, probe: &mut Probe) {
    for (which, what) in ["with the proxies", "without them"].into_iter().enumerate() {
        over_within(5, &format!("compose: the server {what} is killed"), || {
            let victim = cluster.container(settled_servers(cluster)[which]);
            probe.await_offers(&EVERY_AGENT);
            let killed = Instant::now();
            docker(&["kill", &victim]);
            probe.await_offers(&EVERY_AGENT);
            let outage = killed.elapsed();
            docker(&["start", &victim]);
            outage
        });
    }
}

fn a_server_is_frozen(cluster: &Project) {
    // Each task fills its agent, so a second one there finds the folder.
    let script = "mkdir /tmp/busy || exit 9; echo $TENDER_TASK_INDEX >> /tmp/ran; sleep 0.3; \
                  rmdir /tmp/busy";
    let job = submit(cluster, "--cpus 2 --array 1-45", script);
    let held = SERVERS.map(|server| leases(&cluster.log(server)).len());
    let most = usize::from(held[1] > held[0]);
    let (frozen, other) = (SERVERS[most], SERVERS[1 - most]);
    docker(&["pause", &cluster.container(frozen)]);
    wait_until("the other to take over", || leases(&cluster.log(other)).len() == 4);
    let later = submit(cluster, "--cpus 2 --array 46-60", script);
    docker(&["unpause", &cluster.container(frozen)]);
    wait_until("it to step down", || cluster.log(frozen).contains("gave way"));
    [job, later].iter().for_each(|job| drop(cluster.run(&["wait", job]).success()));
    let ran = ["a", "b", "c"]
        .into_iter()
        .map(|at| cluster.exec(&format!("agent-{at}"), "cat /tmp/ran || true"));
    let mut ran: Vec<u32> = ran.collect::<String>().lines().map(|it| it.parse().unwrap()).collect();
    ran.sort_unstable();
    assert_eq!(ran, Vec::from_iter(1..=60));
}

fn a_nats_server_is_killed(cluster: &Project, probe: &mut Probe) {
    over_within(15, "compose: the NATS server that leads the store is killed", || {
        probe.leader_of_three("tender_jobs");
        let victim = cluster.container(&probe.leader_of_three("KV_tender"));
        let killed = Instant::now();
        docker(&["kill", &victim]);
        probe.await_offers(&EVERY_AGENT);
        let outage = killed.elapsed();
        wait_until("a job to run", || {
            cluster.run(&["run", "--mem", "64M", "--", "true"]).code == 0
        });
        docker(&["start", &victim]);
        outage
    });
}

fn an_agent_is_cut_off(cluster: &Project) {
    let script = "echo $$ >> /tmp/pid-$TENDER_JOB_ID; until [ -e /tmp/go ]; do sleep 0.2; done";
    let [kept, doomed] =
        [(); 2].map(|()| submit(cluster, "--constraint hostname==agent-c", script));
    let pids = |job: &str| cluster.exec("agent-c", &format!("cat /tmp/pid-{job} || true"));
    let lives = |pid: &str| cluster.exec("agent-c", "ls /proc").lines().any(|it| it == pid.trim());
    let [kept_pid, doomed_pid] = [&kept, &doomed].map(|job| {
        await_state(cluster, "jobs", ("id", job), "running");
        wait_for("a task's pid", || Some(pids(job)).filter(|pid| !pid.is_empty()))
    });

    docker(&["network", "disconnect", &cluster.network(), &cluster.container("agent-c")]);
    await_state(cluster, "agents", ("name", "agent-c"), "unreachable");
    await_state(cluster, "tasks", ("agent", "agent-c"), "unreachable");
    cluster.run(&["cancel", &doomed]).success();
    assert!(lives(&kept_pid) && lives(&doomed_pid));

    docker(&["network", "connect", &cluster.network(), &cluster.container("agent-c")]);
    await_state(cluster, "agents", ("name", "agent-c"), "active");
    await_state(cluster, "tasks", ("agent", "agent-c"), "running");
    await_state(cluster, "jobs", ("id", &doomed), "cancelled");
    assert!(lives(&kept_pid) && !lives(&doomed_pid));
    cluster.exec("agent-c", "touch /tmp/go");
    cluster.run(&["wait", &kept]).success();
    assert_eq!(pids(&kept), kept_pid);
}

#[test]
fn the_systemd_units_are_valid_and_their_options_exist() {
    if Command::new("systemd-analyze").arg("--version").output().is_err() {
        return cannot_run("it needs systemd-analyze");
    }
    let folder = scratch();
    for service in ["nats", "server", "keeper", "login", "agent"] {
        let name = &format!("tender-{service}.service");
        let unit = fs::read_to_string(repository().join("deploy/systemd").join(name)).unwrap();
        if let Some(args) =
            unit.lines().find_map(|it| it.strip_prefix("ExecStart=/usr/bin/tender "))
        {
            // Whatever follows `nats-server` is for that program.
            let args: Vec<_> = args.split(' ').filter(|word| !word.starts_with('$')).collect();
            let args = if args[0] == "nats-server" { &args[..1] } else { &args };
            Output::of(tender(args).arg("--help")).success();
        }
        let path = folder.path().join(name);
        let unit = unit.replace("/usr/bin/tender", env!("CARGO_BIN_EXE_tender"));
        fs::write(&path, unit).unwrap();
        let said = Output::of(Command::new("systemd-analyze").arg("verify").arg(path));
        assert!(said.code == 0 && !said.stderr.contains("tender-"), "{}", said.stderr);
    }
}
