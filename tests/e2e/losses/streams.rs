//! Exit code 0 means that a task's input and output were whole.

use std::fs;
use std::io::{Write, pipe};

use crate::failover::hosts::Hosts;
use crate::jobs::{run, submit};
use crate::support::*;

const NUMBERS: &str = "seq 600000";

/// Four megabytes.
fn numbers() -> String {
    (1..=600_000).map(|number| format!("{number}\n")).collect()
}

/// `tender` runs a command line.
#[track_caller]
fn assert_only_a_live_reader_gets_all(tender: impl Fn(&[&str]) -> Output) {
    let job = ["--mem", "64M", "--", "sh", "-c", NUMBERS];
    assert!(tender(&[&["run"], &job[..]].concat()).success() == numbers());
    let id = tender(&[&["submit"], &job[..]].concat()).success();
    let ended = tender(&["wait", id.trim()]);
    assert_eq!(ended.code, 125);
    assert_contains(&ended.stderr, "output is lost");
    let dependant = tender(&["run", "--mem", "64M", "--after", id.trim(), "--", "echo", "ran"]);
    assert_eq!((dependant.code, &*dependant.stdout), (130, ""));
    for id in ["1", id.trim()] {
        let kept = tender(&["logs", id]);
        assert!(kept.code != 0 && numbers().starts_with(&kept.stdout), "{}", kept.stderr);
        assert_contains(&kept.stderr, "did not keep the rest");
    }
}

#[test]
fn output_past_the_cap_reaches_a_live_reader_and_is_otherwise_said_to_be_lost() {
    let cluster = Dev::new().option("--log-cap", "1M").start();
    assert_only_a_live_reader_gets_all(|args| cluster.run(args));
}

#[test]
fn output_on_a_full_disk_reaches_a_live_reader_and_is_otherwise_said_to_be_lost() {
    let Some(hosts) = Hosts::with_nats_servers(1) else { return };
    let mount = "for it in /var/lib/tender/agents/a/tasks /var/tmp; do
        mkdir -p $it; mount -t tmpfs -o size=1m small $it; done";
    hosts.lab.run("root@a", mount).success();
    let _daemons = (hosts.server(&[]), hosts.agent("a", 1));
    assert_only_a_live_reader_gets_all(|args| hosts.run(args));
    let own =
        hosts.run(&["run", "--mem", "64M", "--output", "/var/tmp/out", "--", "seq", "600000"]);
    assert_eq!(own.code, 125, "{own:?}");
    assert_contains(&own.stderr, "output is lost");
}

#[test]
fn opening_stderr_by_its_name_does_not_empty_the_output_file() {
    let cluster = Dev::new().start();
    for word in ["one", "two"] {
        let script = format!("echo {word}; echo x > /dev/stderr; echo y > /dev/stdout");
        run(&cluster, "--output out", &script).success();
    }
    assert_eq!(fs::read_to_string(cluster.path("out")).unwrap(), "one\nx\ny\ntwo\nx\ny\n");
}

#[test]
fn submit_leaves_stdin_unread_and_says_so() {
    let cluster = Dev::new().start();
    let (reader, mut writer) = pipe().unwrap();
    let submit = || {
        let mut command = cluster.command(&["submit", "--", "cat"]);
        Process::with_stdin(&mut command, reader.try_clone().unwrap()).wait().stderr
    };
    assert_eq!(submit(), "");
    writer.write_all(b"next line\n").unwrap();
    assert_contains(&submit(), "data on stdin");
    drop(writer);
    assert_eq!(std::io::read_to_string(&reader).unwrap(), "next line\n");
}

#[test]
fn logs_give_attempts_in_order() {
    let cluster = Dev::new().start();
    // The earlier ones take longer to read.
    let say = |what| format!("seq $((40000 / ${what})) >&2; echo ${what}");
    let array = submit(&cluster, "--array 1-8%1", &say("TENDER_TASK_INDEX"));
    let member = format!("[ $NODE_RANK = 0 ] || exit 0; {}; exit 1", say("TENDER_ATTEMPT"));
    let gang = submit(&cluster, "--gang 2 --retries 3", &member);
    for (job, printed) in [(array, "1\n2\n3\n4\n5\n6\n7\n8\n"), (gang, "1\n2\n3\n4\n")] {
        cluster.run(&["wait", &job]);
        assert_eq!(cluster.run(&["logs", &job]).success(), printed);
    }
}
