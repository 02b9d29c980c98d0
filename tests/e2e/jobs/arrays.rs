//! Large arrays, cancelling by index, and the progress bar.

use std::fs;
use std::process::Command;

use nix::sys::signal::Signal;

use super::*;
use crate::support::{Dev, Process, assert_contains};

#[test]
fn ten_thousand_tasks_survive_a_killed_server_and_every_failure_is_reported() {
    let mut cluster = Dev::new().option("--resources", "cpus=32,mem=8G,gpus=0").start();
    let script = "echo $TENDER_TASK_INDEX >> ran
        case $TENDER_TASK_INDEX.$TENDER_ATTEMPT in
            ?007.*) echo bad seed >&2; exit 3;;
            424[0-2].*) kill -SEGV $$;;
            *50.1) exit 1;;
        esac";
    let job = submit(&cluster, "--array 1-10000 --retries 1 --mem 64M", script);
    let ran = cluster.path("ran");
    let runs = || fs::read_to_string(&ran).unwrap_or_default();
    let await_runs = |count| wait_until("tasks to run", || runs().lines().count() >= count);
    await_runs(1000);
    let mut waiter = cluster.spawn(&["wait", &job]);
    await_runs(2000);

    cluster.restart(Signal::SIGKILL);

    (3..=10).for_each(|thousands| await_runs(thousands * 1000));
    let waited = waiter.wait();
    assert_eq!(waited.code, 3);
    for report in [waited.stderr, cluster.run(&["why", &job]).success()] {
        assert_contains(&report, "of 10000 tasks, 12 failed, 9988 finished");
        assert_contains(
            &report,
            "indexes 1007-9007:1000; index 1007: the command exited with code 3",
        );
        assert_contains(&report, "| bad seed");
        assert_contains(&report, "indexes 4240-4242; index 4240: ");
        assert_contains(&report, "(signal, on dev-1, attempt 2)");
    }
    let mut times = vec![0; 10_001];
    runs().lines().for_each(|index| times[index.parse::<usize>().unwrap()] += 1);
    for (index, &times) in times.iter().enumerate().skip(1) {
        let is_retried =
            (index > 7 && index % 1000 == 7) || (4240..=4242).contains(&index) || index % 100 == 50;
        assert_eq!(times, 1 + u32::from(is_retried), "index {index}");
    }
}

#[test]
fn indexes_given_ahead_run_once_one_at_a_time_and_each_has_its_own_end_and_output() {
    let cluster = Dev::new().option("--resources", "cpus=1,mem=1G,gpus=0").start();
    // Index 150 outlasts the wait of those behind it.
    let script = r#"mkdir busy || exit 9
        echo $TENDER_TASK_INDEX $TENDER_ATTEMPT $(basename $(dirname $TENDER_SANDBOX))
        [ $TENDER_TASK_INDEX != 150 ] || sleep 1
        rmdir busy; [ $TENDER_TASK_INDEX != 77 ] || exit 7"#;
    let run = cluster.run(&["run", "--array", "1-300", "--mem", "64M", "--", "sh", "-c", script]);
    assert_eq!(run.code, 7, "{run:?}");
    assert_contains(&run.stderr, "of 300 tasks, 1 failed, 299 finished");
    let lines: Vec<Vec<_>> = run.stdout.lines().map(|line| line.split(' ').collect()).collect();
    let mut ran: Vec<_> = lines.iter().map(|it| (it[0].parse::<u32>().unwrap(), it[1])).collect();
    ran.sort();
    assert_eq!(ran, Vec::from_iter((1..=300).map(|index| (index, "1"))));
    // A launch's id ends in its place among those of its offer, which has one slot.
    assert!(lines.iter().any(|it| !it[2].ends_with("-0")), "none was given ahead");
}

#[test]
fn some_indexes_are_cancelled_and_the_rest_run() {
    let cluster = Dev::new().start();
    let job = submit(&cluster, "--array 1-9%3", &format!("{UNTIL_GO}; echo $TENDER_TASK_INDEX"));
    wait_until("three tasks to run", || row(&cluster, &job)["tasks"]["running"] == 3);
    let mistaken = cluster.run(&["cancel", &job, "--index", "1,10"]);
    assert_eq!(mistaken.code, 1);
    assert_contains(&mistaken.stderr, "has no index 10");
    cluster.run(&["cancel", &job, "--index", "3,7-9"]).success();
    wait_until("four to be cancelled", || row(&cluster, &job)["tasks"]["cancelled"] == 4);
    go(&cluster);
    let waited = cluster.run(&["wait", &job]);
    assert_eq!(waited.code, 130);
    assert_contains(&waited.stderr, "5 finished, 4 cancelled");
    assert_eq!(sorted_lines(&cluster.run(&["logs", &job]).success()), ["1", "2", "4", "5", "6"]);
}

#[test]
fn a_terminal_gets_a_progress_bar_and_a_pipe_does_not() {
    let cluster = Dev::new().start();
    let script = format!("[ $TENDER_TASK_INDEX = 1 ] || {UNTIL_GO}; echo out");
    let mut piped = cluster.spawn(&shell("run", "--array 1-2", &script));
    let line = format!("{} run --array 1-2 -- sh -c '{script}'", env!("CARGO_BIN_EXE_tender"));
    let mut command = Command::new("script");
    command.args(["--quiet", "--return", "--command", &line, "/dev/null"]);
    let mut terminal = Process::spawn(
        command.envs(&cluster.env).env("TERM", "xterm").current_dir(cluster.path("")),
    );
    wait_until("the bar", || {
        terminal.stdout().contains("[##########----------] 1/2 ended, 1 running")
    });
    go(&cluster);

    let shown = terminal.wait().success();
    let left_on_screen: Vec<_> = shown
        .split("\r\n")
        .map(|line| line.rsplit("\r\x1b[K").next().unwrap())
        .filter(|line| !line.starts_with("tender:") && !line.starts_with(' '))
        .collect();
    assert_eq!(left_on_screen, ["out", "out", ""]);
    let piped = piped.wait();
    assert!(!piped.stderr.contains(['\r', '\x1b', '#']), "{}", piped.stderr);
    assert_eq!(piped.success(), "out\nout\n");
}
