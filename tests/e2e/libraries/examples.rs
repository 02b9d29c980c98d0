//! Each example framework runs every task once, while the cluster is killed under it.

use std::fs;
use std::process::Command;

use nix::sys::signal::Signal;

use super::{cargo, complete, python_with, target_dir};
use crate::support::{Dev, Process, repository, wait_until};

const SEEDS: usize = 60;

fn finishes_through_two_crashes(mut sweep: Command) {
    let mut cluster = Dev::new().start();
    // The gates keep work back for after each crash. Up to them tasks start and end at full speed.
    let script = format!(
        r#"cd {}; echo seed-$SEED >> ran
        gate() {{ while [ $SEED -ge $1 ] && [ ! -e gate-$1 ]; do sleep 0.05; done; }}
        gate 30; gate 55"#,
        cluster.path("").display()
    );
    sweep.args([&SEEDS.to_string(), "sh", "-c", &script]).envs(&cluster.env);
    let mut sweep = Process::spawn(&mut sweep);
    let log = cluster.path("ran");
    let ran = || fs::read_to_string(&log).unwrap_or_default();
    for (started, gate) in [(8, "gate-30"), (38, "gate-55")] {
        wait_until("the framework to be mid-way", || {
            assert!(sweep.is_running(), "{}", sweep.stdout());
            ran().lines().count() >= started
        });
        // This kills the server, and with it NATS and the agent.
        cluster.restart(Signal::SIGKILL);
        fs::write(cluster.path(gate), "").unwrap();
    }

    let told = sweep.wait().success();
    let sorted_seeds = |text: &str| {
        let seed = |line: &str| line.split(['-', ' ']).nth(1).unwrap().parse().unwrap();
        let mut seeds: Vec<usize> = text.lines().map(seed).collect();
        seeds.sort_unstable();
        seeds
    };
    assert_eq!(sorted_seeds(&ran()), Vec::from_iter(0..SEEDS), "the tasks that ran");
    assert_eq!(sorted_seeds(&told), Vec::from_iter(0..SEEDS), "the ends that were told");
    assert!(told.lines().all(|line| line.contains(" finished")), "{told}");
    assert!(cluster.list(&["tasks"]).is_empty());
}

#[test]
fn the_rust_example_runs_every_task_once_while_the_server_is_killed() {
    // With the whole workspace selected, its dependencies are the ones that are built already.
    let build = ["build", "--workspace", "--locked", "--example", "sweep", "--target-dir"];
    complete(cargo().args(build).arg(target_dir()).current_dir(repository()));
    finishes_through_two_crashes(Command::new(target_dir().join("debug/examples/sweep")));
}

#[test]
fn the_python_example_runs_every_task_once_while_the_server_is_killed() {
    let Some(mut python) = python_with("nats") else { return };
    python.arg(repository().join("clients/python/examples/sweep.py"));
    finishes_through_two_crashes(python);
}
