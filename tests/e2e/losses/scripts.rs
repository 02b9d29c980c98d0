//! What runs is what was submitted, and it runs once.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use nix::sys::signal::Signal;
use serde_json::json;

use super::write_history;
use crate::jobs::{UNTIL_GO, go, run, submit};
use crate::support::*;

#[test]
fn a_script_runs_as_it_was_submitted_and_finds_the_files_beside_it() {
    if !can_isolate() {
        return;
    }
    let cluster = Dev::new().start();
    let first = submit(&cluster, "", UNTIL_GO);
    fs::create_dir(cluster.path("code")).unwrap();
    fs::write(cluster.path("code/beside.py"), "word = 'beside'").unwrap();
    let (script, program) = (cluster.path("code/job.sh"), cluster.path("code/job.py"));
    let mut jobs = Vec::new();
    for text in ["one", "two"] {
        let lines = format!("#!/bin/sh\necho {text} $(ls $(dirname $0) | head -1 | tr -d _)");
        fs::write(&script, lines).unwrap();
        fs::set_permissions(&script, Permissions::from_mode(0o755)).unwrap();
        fs::write(&program, format!("import beside; print('{text}', beside.word + '.py')"))
            .unwrap();
        let commands =
            [&["code/job.sh"][..], &["sh", "code/job.sh"], &["python3", "-B", "code/job.py"]];
        for command in commands {
            let job = cluster.run(&[&["submit", "--after", &first, "--"], command].concat());
            jobs.push((job.success(), format!("{text} beside.py\n")));
        }
    }
    fs::write(&script, "exit 1").unwrap();
    fs::write(&program, "exit(1)").unwrap();
    go(&cluster);
    for (job, printed) in jobs {
        assert_eq!(cluster.run(&["logs", "-f", job.trim()]).success(), printed);
    }
    assert_eq!(fs::read_to_string(script).unwrap(), "exit 1");
}

#[test]
fn a_script_stays_as_it_was_submitted_when_it_is_replaced_under_its_task() {
    let Some(hosts) = crate::failover::hosts::Hosts::with_nats_servers(1) else { return };
    let mount = "mkdir -p /var/lib/tender; mount -t tmpfs -o noexec,mode=755 hard /var/lib/tender";
    hosts.lab.run("root@a", mount).success();
    let _daemons = (hosts.server(&[]), hosts.agent("a", 1));
    let text = "#!/bin/sh
        for edit in sed git vim; do
            touch ready-$edit; until [ -e $edit ] && grep -qs 'f[i]rst' $0; do sleep 0.05; done
        done # first";
    fs::write(hosts.path("text"), text).unwrap();
    let user = "set -e; install text job.sh; job=$(tender submit --mem 64M -- ./job.sh)
        step() { until [ -e ready-$1 ]; do sleep 0.05; done; eval \"$2\"; touch $1; }
        step sed 'sed -i s/first/second/ job.sh'
        step git 'rm job.sh; echo third > job.sh'
        step vim 'mv job.sh job.sh~; echo fourth > job.sh'
        tender wait $job; cat job.sh";
    assert_eq!(hosts.lab.run("admin@head", user).success(), "fourth\n");
}

#[test]
fn a_submit_with_no_answer_says_how_to_repeat_it_and_the_job_runs_once() {
    let Some(hosts) = crate::failover::hosts::Hosts::with_nats_servers(1) else { return };
    let (server, _agent) = (hosts.server(&[]), hosts.agent("a", 1));
    hosts.run(&["run", "--mem", "64M", "--", "true"]).success();
    let job = ["--mem", "64M", "--", "sh", "-c", "echo $TENDER_JOB_ID >> ran"];
    server.signal(Signal::SIGSTOP);
    let unanswered = hosts.run(&[&["submit"], &job[..]].concat());
    server.signal(Signal::SIGCONT);
    assert_contains(&unanswered.stderr, "may exist");
    let token = unanswered.stderr.split_whitespace().last().unwrap();
    let id = hosts.run(&[&["submit", "--token", token], &job[..]].concat()).success();
    hosts.run(&["wait", id.trim()]).success();
    assert_eq!((hosts.lines("ran"), hosts.lab.list("jobs").len()), (vec!["2".into()], 2));
}

#[test]
fn a_task_goes_on_after_its_hundred_and_first_preemption() {
    let mut cluster = Dev::new().start();
    cluster.run(&["role", "set", "owner", "--guarantee", "cpus=4"]).success();
    let script = "echo $TENDER_ATTEMPT >> ran; [ $TENDER_ATTEMPT = 102 ] || sleep 600";
    let spec = json!({"command": ["/bin/sh", "-c", script], "workdir": cluster.path(""),
        "role": "guest", "preemptible": true, "resources": {"cpus": 4, "mem_mib": 64}});
    let mut changes =
        vec![json!({"submitted": {"user": cluster.user(), "want": "w", "spec": spec}})];
    for number in 1..=100 {
        let end = json!({"index": 0, "number": number, "state": "preempted", "verdict": "requeue"});
        changes.extend([json!({"launched": {"indexes": "0"}}), json!({"attempt": end})]);
    }
    write_history(&cluster, [(1, changes)].into_iter());
    cluster.restart(Signal::SIGTERM);
    let ran = || fs::read_to_string(cluster.path("ran")).unwrap_or_default();
    wait_until("the borrower to start", || ran() == "101\n");
    run(&cluster, "--role owner", "true").success();
    cluster.run(&["wait", "1"]).success();
    assert_eq!(ran(), "101\n102\n");
}
