use std::fs::{self, File};
use std::io::{ErrorKind, Write, pipe};

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::noise;
use crate::support::*;

#[test]
fn stdin_arrives_whole_and_in_order_though_the_agent_restarts() {
    let cluster = Dev::new().option("--agents", 0).start();
    let mut agent = cluster.agent("a", &["--resources", "cpus=1,mem=2G,gpus=0"]);
    let ((reader, mut writer), sent) = (pipe().unwrap(), noise(3 << 20));
    let mut run = cluster.command(&["run", "--", "sh", "-c", "cat > got; echo ended"]);
    let mut run = Process::with_stdin(&mut run, reader);
    let (first, second) = sent.split_at(1 << 20);
    writer.write_all(first).unwrap();
    agent.stop(Signal::SIGKILL);
    let _agent = cluster.agent("a", &["--resources", "cpus=1,mem=2G,gpus=0"]);
    writer.write_all(second).unwrap();
    drop(writer);
    assert_eq!(run.wait().success(), "ended\n");
    assert!(fs::read(cluster.path("got")).unwrap() == sent);
}

#[test]
fn stdin_that_is_not_read_holds_up_its_writer_and_not_the_job() {
    let cluster = Dev::new().start();
    let (reader, mut writer) = pipe().unwrap();
    fcntl(&writer, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).unwrap();
    let script = "for i in 1 2 3 4 5 6 7 8 9 10; do echo $i; sleep 0.1; done; exit 3";
    let mut run =
        Process::with_stdin(&mut cluster.command(&["run", "--", "sh", "-c", script]), reader);
    let mut written = 0;
    wait_until("the job to end", || {
        loop {
            match writer.write(&[0; 4096]) {
                Ok(count) => written += count,
                Err(error) if error.kind() == ErrorKind::WouldBlock => return !run.is_running(),
                Err(_) => return true,
            }
        }
    });
    assert_eq!(run.wait().code, 3);
    assert!(written < 512 << 10, "{written} bytes were taken");

    let (silent, _writer) = pipe().unwrap();
    let run = |args: &[&str]| {
        Process::with_stdin(&mut cluster.command(args), silent.try_clone().unwrap())
            .wait()
            .success()
    };
    assert_eq!(run(&["run", "--", "echo", "hi"]), "hi\n");
    assert_eq!(run(&["run", "--array", "1-2", "--", "cat"]), "");
}

#[test]
fn a_retry_reads_a_file_from_its_start() {
    let cluster = Dev::new().start();
    fs::write(cluster.path("input"), "all of it\n").unwrap();
    let script = "cat; [ $TENDER_ATTEMPT = 2 ]";
    let mut run = cluster.command(&["run", "--retries", "1", "--", "sh", "-c", script]);
    let mut run = Process::with_stdin(&mut run, File::open(cluster.path("input")).unwrap());
    assert_eq!(run.wait().success(), "all of it\nall of it\n");
}

#[test]
fn a_job_in_the_background_of_a_shell_neither_stops_nor_hangs() {
    let cluster = Dev::new().start();
    let mut terminal = Terminal::run(&cluster, "PS1='> ' exec bash --norc -i");
    terminal.press("$TENDER run -- cat & wait $!; echo code $?\n");
    terminal.expect("code 0");

    terminal.press("$TENDER run -- sh -c 'echo $((6*7)); read it; echo got $it; sleep 1'\n");
    terminal.expect("42");
    terminal.press("this\n");
    terminal.expect("got this");
    terminal.press("\x1a");
    terminal.expect("Stopped");
    terminal.press("bg; wait %%; echo code $?\n");
    terminal.expect("code 0");
}

#[test]
fn repeated_input_is_taken_once_and_bad_requests_are_refused() {
    let cluster = Dev::new().start();
    let mut framework = cluster.declared_framework("typist");
    framework.launch(json!({"id": "t", "command": ["cat"], "stdin": true}), &[]);
    let running = framework.update("t", "running");
    let ask = |operation, body: Value| framework.attach(cluster.user(), &running, operation, body);
    for _ in 0..2 {
        assert_eq!(ask("write", json!({"data": "YWJj"})), json!({"offset": 3, "closed": false}));
    }
    for (operation, body, code) in [
        ("write", json!({"offset": u64::MAX, "data": "YWJj"}), "bad_request"),
        ("write", json!({"data": "A".repeat(400_000)}), "too_large"),
        ("resize", json!({"size": {"rows": 1, "columns": 1}}), "bad_request"),
        ("exec", json!({"exec": "e", "command": []}), "bad_request"),
        ("read", json!({"exec": "unknown"}), "not_found"),
        ("dance", json!({}), "unknown_verb"),
    ] {
        assert_eq!(ask(operation, body)["error"]["code"], code, "{operation}");
    }
    ask("write", json!({"offset": 2, "data": "Y2Rl", "end": true}));
    let ended = framework.final_update("t");
    let log = framework.read_log(cluster.user(), &ended, json!({"stream": "stdout"}));
    assert_eq!(log["data"], "YWJjZGU=", "abcde");
}
