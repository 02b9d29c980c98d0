//! Jobs whose agent has gone silent.

use std::fs;
use std::io::{Write, pipe};
use std::time::{Duration, Instant};

use bus_schema::internal::timing::AGENT_LOST_AFTER;
use nix::sys::signal::Signal;

use crate::failover::hosts::Hosts;
use crate::support::*;

/// It notes each attempt in the file that is named as its job.
const WORK: &str = "echo attempt $TENDER_ATTEMPT; echo $TENDER_ATTEMPT $$ >> $TENDER_JOB_ID
    until [ -e go ]; do sleep 0.2; done";

fn await_attempts(hosts: &Hosts, job: &str, count: usize) -> Vec<String> {
    wait_until(&format!("attempt {count} of job {job}"), || hosts.lines(job).len() >= count);
    hosts.lines(job).iter().map(|line| line.split_once(' ').unwrap().1.to_owned()).collect()
}

#[test]
fn a_job_waits_for_its_silent_agent_until_that_is_forgotten_and_time_limits_hold_meanwhile() {
    let Some(hosts) = Hosts::with_nats_servers(1) else { return };
    let (_server, mut agent) = (hosts.server(&[]), hosts.agent("a", 2));
    let (plain, limited) = (hosts.submit("", WORK), hosts.submit("--time 8s", WORK));
    let pids = [&plain, &limited].map(|job| await_attempts(&hosts, job, 1).remove(0));
    agent.stop(Signal::SIGKILL);
    let _other = hosts.agent("c", 2);
    wait_until("the time limit to end its task", || !is_alive(&pids[1]));
    wait_until("`why` to name the agent", || {
        hosts.run(&["why", &plain]).success().contains("waits until that agent returns. If")
    });
    let mut agent = hosts.agent("a", 2);
    assert_contains(&hosts.run(&["wait", &limited]).stderr, "time limit");
    assert!(is_alive(&pids[0]) && hosts.lines(&plain).len() == 1);

    agent.stop(Signal::SIGKILL);
    wait_until("the agent to be forgotten", || hosts.run(&["forget", "a"]).code == 0);
    await_attempts(&hosts, &plain, 2);
    assert_contains(&hosts.run(&["logs", &plain]).stderr, "stdout of index 0 is missing");
    let _agent = hosts.agent("a", 2);
    wait_until("the first attempt to be killed", || !is_alive(&pids[0]));
    assert_eq!(hosts.run(&["logs", &plain]).success(), "attempt 1\nattempt 2\n");
}

#[test]
#[ignore = "it waits for ten minutes"]
fn a_job_outlasts_ten_minutes_without_its_agent_in_one_attempt() {
    let Some(hosts) = Hosts::with_nats_servers(1) else { return };
    let (mut server, mut agent) = (hosts.server(&[]), hosts.agent("a", 3));
    let jobs = ["", "--requeue-lost", "--preemptible"].map(|options| hosts.submit(options, WORK));
    let pids = jobs.each_ref().map(|job| await_attempts(&hosts, job, 1).remove(0));
    agent.stop(Signal::SIGKILL);
    let (_other, stopped) = (hosts.agent("c", 3), Instant::now());
    while hosts.lines(&jobs[1]).len() < 2 {
        assert!(stopped.elapsed() < Duration::from(AGENT_LOST_AFTER) + PATIENCE);
        std::thread::sleep(Duration::from_secs(1));
    }
    await_attempts(&hosts, &jobs[2], 2);
    server.stop(Signal::SIGKILL);
    let _server = hosts.server(&[]);
    hosts.run(&["run", "--mem", "64M", "--", "true"]).success();
    wait_until("`why` to name the agent", || {
        hosts.run(&["why", &jobs[0]]).success().contains("waits until that agent returns")
    });

    let _agent = hosts.agent("a", 3);
    wait_until("the replaced attempts to be killed", || !pids[1..].iter().any(is_alive));
    assert!(is_alive(&pids[0]));
    fs::write(hosts.path("go"), "").unwrap();
    jobs.iter().for_each(|job| drop(hosts.run(&["wait", job]).success()));
    assert_eq!(jobs.map(|job| hosts.lines(&job).len()), [1, 2, 2]);
}

#[test]
fn the_attempt_after_a_lost_one_gets_all_of_a_pipe() {
    let Some(hosts) = Hosts::with_nats_servers(1) else { return };
    let (_server, mut agent) = (hosts.server(&[]), hosts.agent("a", 1));
    let (reader, mut writer) = pipe().unwrap();
    let line = "exec tender run --mem 64M -- sh -c 'tee got-$TENDER_ATTEMPT | wc -l'";
    let mut run = Process::with_stdin(&mut hosts.lab.command("admin@head", line), reader);
    let half = "line\n".repeat(500);
    writer.write_all(half.as_bytes()).unwrap();
    wait_until("half to arrive", || hosts.lines("got-1").len() == 500);
    agent.stop(Signal::SIGKILL);
    writer.write_all(half.as_bytes()).unwrap();
    drop(writer);
    let _other = hosts.agent("c", 1);
    wait_until("the agent to be forgotten", || hosts.run(&["forget", "a"]).code == 0);
    assert_eq!(run.wait().success(), "1000\n");
}
