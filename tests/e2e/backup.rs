//! A head node that is lost, and restored from a backup that was taken under load.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::support::{Lab, assert_contains, wait_until};

#[test]
fn a_backup_taken_under_load_restores_on_a_fresh_head_and_agents_return_with_their_tasks() {
    let Some(lab) = Lab::up("--bare --agents n1,n2") else { return };
    let start = |host, what, word| {
        let mut process = lab.start(host, what, &[]);
        process.await_saying(word);
        process
    };
    let mut head = [start("head", "nats", "is ready"), start("head", "server", "is ready")];
    let _agents = ["n1", "n2"].map(|host| start(host, "agent", "has registered"));
    let admin = |line: &str| lab.run("admin@head", line);
    let submit = |rest: &str| {
        admin(&format!("tender submit --cpus 0.1 --mem 16M {rest}")).success().trim().to_owned()
    };
    let row = |id: &str| -> Value { lab.list(&format!("jobs {id}")).remove(0) };
    let runs = |id: &str| wait_until("a job to run", || row(id)["state"] == "running");
    let usage_of =
        |role: &str| lab.list("usage").into_iter().find(|it| it["role"] == role).unwrap();

    admin("tender role set past --weight 3").success();
    lab.run("root@head", "tender user add ann --open past").success();
    let failed = submit(
        "--role past --array 1-3 --env SECRET=1 -- sh -c 'sleep 0.2; exit $TENDER_TASK_INDEX'",
    );
    admin(&format!("tender wait {failed}"));
    let waits = "-- sh -c 'echo >>ran-$TENDER_JOB_ID; until [ -e end ]; do sleep 0.1; done'";
    let (running, later) = (submit(waits), submit(&format!("--hold {waits}")));
    runs(&running);
    let (failure, usage, users) = (row(&failed), usage_of("past"), lab.list("user list"));

    let mut load =
        lab.spawn("admin@head", "while tender submit --cpus 0.1 --mem 16M -- true; do :; done");
    wait_until("some load", || load.stdout().lines().count() > 40);
    let follow = "exec tender run --cpus 0.1 --mem 16M -- sh -c 'echo up >&2; until [ -e end ]; do sleep 0.1; done'";
    let mut follower = lab.spawn("admin@head", follow);
    follower.await_saying("up");
    let acknowledged = load.stdout();
    lab.run("root@head", "tender backup /home/backup && [ $(stat -c %a /home/backup) = 600 ]")
        .success();
    assert_contains(
        &lab.run("root@head", "tender restore /home/backup").stderr,
        "holds a cluster's data",
    );
    load.stop(Signal::SIGTERM);
    admin(&format!("tender release {later}")).success();
    let unknown = submit(waits);
    [&later, &unknown].into_iter().for_each(|id| runs(id));

    head.iter_mut().rev().for_each(|process| drop(process.stop(Signal::SIGKILL)));
    lab.run(
        "root@head",
        "rm -r /etc/tender /var/lib/tender-nats /var/lib/tender; head -c -9 /home/backup >/tmp/cut",
    )
    .success();
    assert_contains(&lab.run("root@head", "tender restore /tmp/cut").stderr, "damaged, cut short");
    let mut restore = lab.spawn("root@head", "exec tender restore /home/backup");
    restore.await_saying("start NATS");
    let mut nats = lab
        .spawn("root@head", "exec tender nats-server -c /etc/tender/cluster/nats/head/nats.conf");
    nats.await_saying("is ready");
    let held = restore.wait().success();
    let _server = start("head", "server", "is ready");

    assert!([&running, &later].iter().all(|id| held.lines().any(|it| it == *id)), "{held}");
    let jobs = lab.list("jobs --all");
    for id in acknowledged.lines() {
        let job =
            jobs.iter().find(|job| job["id"] == id).unwrap_or_else(|| panic!("job {id} is lost"));
        assert!(job["state"] == "finished" || held.lines().any(|it| it == id), "{job}");
    }
    assert_eq!((row(&failed), usage_of("past"), lab.list("user list")), (failure, usage, users));
    assert!(lab.list("roles").iter().any(|it| it["name"] == "past" && it["weight"] == 3));
    wait_until("the agents to return with their tasks", || {
        let tasks = lab.list("tasks");
        let is_running = |id: &&String| {
            tasks.iter().any(|it| it["labels"]["job"] == **id && it["state"] == "running")
        };
        [&running, &later, &unknown].iter().all(is_running)
    });
    let next = submit("-- true");
    assert!(next.parse::<u64>().unwrap() > unknown.parse::<u64>().unwrap() + 100_000, "{next}");
    admin(&format!("tender wait {next}")).success();
    assert_contains(&admin(&format!("tender release {later}")).stderr, "still run");

    fs::write(lab.home("admin").join("end"), "").unwrap();
    admin(&format!("tender wait {running}")).success();
    follower.wait().success();
    wait_until("the later job to be free", || admin(&format!("tender release {later}")).code == 0);
    admin(&format!("tender wait {later}")).success();
    let attempts = |id| fs::read(lab.home("admin").join(format!("ran-{id}"))).unwrap().len();
    assert_eq!([&running, &later, &unknown].map(attempts), [1, 2, 1]);
}
