//! `run`, `submit`, `wait`, `logs` and `cancel`.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use super::*;
use crate::support::{Dev, assert_contains, tender};

#[test]
fn a_job_runs_as_it_would_have_here_and_its_output_comes_back_unchanged() {
    let cluster = Dev::new().start();
    let script = r#"printf '%s' "$(pwd) $MINE $EXTRA ${NATS_PASSWORD-none} $TENDER_JOB_ID \
$TENDER_TASK_INDEX $TENDER_ATTEMPT"; printf oops >&2"#;
    let mut command = cluster.command(&shell("run", "--env EXTRA=a=b", script));
    let output = Output::of(command.env("MINE", "kept").env("TENDER_JOB_ID", "stale"));
    assert!(output.stderr.ends_with("oops"), "{output:?}");
    let here = cluster.path("").canonicalize().unwrap();
    assert_eq!(output.success(), format!("{} kept a=b none 1 0 1", here.display()));
    assert_eq!(run(&cluster, "--workdir /usr", "pwd").success(), "/usr\n");

    let written =
        cluster.command(&shell("run", "", "head -c 1000000 /dev/urandom | tee bytes")).output();
    let bytes = fs::read(cluster.path("bytes")).unwrap();
    assert!(bytes.len() == 1_000_000 && written.unwrap().stdout == bytes);
    assert!(cluster.command(&["logs", "3"]).output().unwrap().stdout == bytes);
}

#[test]
fn run_and_wait_exit_as_the_job_did_and_say_why() {
    let cluster = Dev::new().start();
    for (script, code, reason) in [("exit 3", 3, "exit_code"), ("kill -SEGV $$", 139, "signal")] {
        let output = run(&cluster, "", script);
        assert_eq!((output.code, &*output.stdout), (code, ""), "{output:?}");
        assert_contains(&output.stderr, reason);
    }
    let missing = cluster.run(&["run", "--", "no-such-program"]);
    assert_eq!(missing.code, 127);
    assert_contains(&missing.stderr, "no-such-program");
    let homeless = run(&cluster, "--workdir /no/such/folder", "true");
    assert_eq!(homeless.code, 125);
    assert_contains(&homeless.stderr, "/no/such/folder");

    let script = "i=$TENDER_TASK_INDEX; echo trouble in $i >&2; [ $i = 2 ] || exit $((i + 10))";
    let job = submit(&cluster, "--array 2-4", script);
    assert_eq!(cluster.run(&["wait", &job]).code, 13);
    let why = cluster.run(&["why", &job]).success();
    for part in ["2 failed, 1 finished", "index 3", "index 4", "| trouble in 3"] {
        assert_contains(&why, part);
    }
    let unknown = cluster.run(&["wait", "999"]);
    assert_eq!(unknown.code, 125);
    assert_contains(&unknown.stderr, "no job 999");
}

#[test]
fn an_array_comes_out_in_whole_lines_within_its_limit_and_is_retried() {
    let cluster = Dev::new().start();
    let script = "printf 'a%s ' $TENDER_TASK_INDEX; sleep 0.3; printf 'b\\nlast'";
    let output = run(&cluster, "--array 1,4-8:4", script).success();
    assert_eq!(sorted_lines(&output), ["a1 b", "a4 b", "a8 b", "last", "last", "last"]);
    run(&cluster, "--array 1-4%1", "mkdir alone && sleep 0.05 && rmdir alone").success();
    let retried = run(&cluster, "--retries 2", "echo try $TENDER_ATTEMPT; [ $TENDER_ATTEMPT = 3 ]");
    assert_contains(&retried.stderr, "tried again");
    assert_eq!(retried.success(), "try 1\ntry 2\ntry 3\n");

    let many = run(&cluster, "--array 1000-1299 --cpus 0.25", "echo $TENDER_TASK_INDEX").success();
    assert!(sorted_lines(&many).into_iter().eq((1000..1300).map(|index| index.to_string())));
}

#[test]
fn logs_are_read_while_a_job_runs_and_followed_to_its_end() {
    let cluster = Dev::new().start();
    let job = submit(&cluster, "", &format!("echo first; {UNTIL_GO}; echo second"));
    let mut follower = cluster.spawn(&["logs", "-f", &job]);
    wait_until("the first line", || follower.stdout() == "first\n");
    assert_eq!(cluster.run(&["logs", &job]).success(), "first\n");
    go(&cluster);
    assert_eq!(follower.wait().success(), "first\nsecond\n");
    assert_eq!(cluster.run(&["wait", &job]).success(), "");
}

#[test]
fn cancel_ctrl_c_and_a_closed_pipe_each_end_the_job() {
    let cluster = Dev::new().start();
    let job = submit(&cluster, "--array 1-1000000", "sleep 600");
    await_state(&cluster, &job, "running");
    cluster.run(&["cancel", &job]).success();
    assert_eq!(cluster.run(&["wait", &job]).code, 130);
    cluster.run(&["cancel", &job]).success();

    let script = format!("trap 'echo bye; exit 0' TERM; echo up; {UNTIL_GO}");
    let mut runner = cluster.spawn(&shell("run", "", &script));
    wait_until("the job to start", || runner.stdout() == "up\n");
    runner.press_ctrl_c();
    let output = runner.wait();
    assert_eq!((output.code, &*output.stdout), (130, "up\nbye\n"));

    let mut command = cluster.command(&shell("run", "", "while echo more; do sleep 0.05; done"));
    let mut runner = command.stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(runner.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    assert_eq!(runner.wait().unwrap().code(), Some(141));
    await_state(&cluster, "3", "cancelled");
}

#[test]
fn a_time_limit_ends_a_task_that_ignores_sigterm_after_its_grace() {
    let cluster = Dev::new().start();
    let output = run(&cluster, "--time 1s --grace 0.2", "trap '' TERM; sleep 600");
    assert_eq!(output.code, 137);
    assert_contains(&output.stderr, "time_limit");
}

#[test]
fn mistakes_are_explained_before_any_cluster_is_needed() {
    let cases = [
        ("", 125, "tender dev"),
        ("--gpu-model h100", 125, "--gpus"),
        ("--mem 16", 2, "16G"),
        ("--time 90", 2, "90m"),
        ("--array 9-1", 2, "backwards"),
        ("--constraint rack=a", 2, "KEY==A"),
    ];
    for (options, code, hint) in cases {
        let output = Output::of(&mut tender(&shell("run", options, "true")));
        assert_eq!(output.code, code, "{options}");
        assert_contains(&output.stderr, hint);
    }
}
