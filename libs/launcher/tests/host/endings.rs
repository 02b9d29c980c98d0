//! Every way in which a launch ends. These also run on a pure v2 kernel.

use std::fs;
use std::time::Duration;

use tender_host::Concern;
use tender_launcher::{Event, LaunchState, Outcome};

use crate::support::{KILLED, PATIENCE, Rig, SUCCESS, command, id, is_alive, shell, skip, with};

pub const DAEMONIZE: &str = "(setsid sh -c 'echo $$ > daemon; exec sleep 600' &); until [ -s daemon ]; do :; done; cat daemon";

#[test]
fn exit_codes_signals_and_output_are_reported() {
    let Some(mut rig) = Rig::start() else { return };
    let ending = rig.run(shell("code", "echo out; seq 2000 >&2; printf 'bad \\377' >&2; exit 3"));
    assert_eq!(ending.outcome, Outcome::Exited { code: 3 });
    assert_eq!((ending.stdout_bytes, ending.stderr_bytes), (4, 8898));
    assert!(ending.stderr_tail.ends_with("2000\nbad \u{fffd}"));
    assert_eq!(ending.stderr_tail.chars().count(), 2048);
    for signal in [libc::SIGUSR1, libc::SIGPIPE, 40] {
        let ending = rig.run(shell(&format!("signal-{signal}"), &format!("kill -{signal} $$")));
        assert_eq!(ending.outcome, Outcome::Signaled { signal });
    }
}

#[test]
fn a_command_that_cannot_run_never_starts() {
    let Some(mut rig) = Rig::start() else { return };
    let failed = |errno, path: &str| Outcome::ExecFailed { errno, path: path.into(), flaw: None };
    assert_eq!(rig.refused(command("missing", &["no-such"])), failed(libc::ENOENT, "no-such"));
    assert_eq!(rig.refused(command("data", &["/etc/passwd"])), failed(libc::EACCES, "/etc/passwd"));

    let mut bad_variable = shell("variable", "true");
    bad_variable.process.env.insert("A=B".into(), String::new());
    let nowhere = with(shell("workdir", "true"), |it| it.process.workdir = Some("/no/such".into()));
    for (spec, action, concern) in [
        (nowhere, "enter the working folder", Concern::Workdir),
        (command("empty", &[]), "accept the command", Concern::Command),
        (shell("nul", "a\0b"), "accept the command", Concern::Command),
        (bad_variable, "accept the environment", Concern::Command),
        (
            with(shell("minor", "true"), |it| it.allocation.confinement.gpu_minors = vec![255]),
            "allow the task's GPUs",
            Concern::Isolation,
        ),
    ] {
        let Outcome::SetupFailed(error) = rig.refused(spec) else {
            panic!("{action} did not fail")
        };
        assert_eq!((error.action.as_str(), error.concern), (action, concern));
    }
}

#[test]
fn a_double_forked_daemon_is_gone_before_the_end_is_reported() {
    let Some(mut rig) = Rig::start() else { return };
    assert_eq!(rig.run(shell("parent", DAEMONIZE)).outcome, SUCCESS);
    assert!(!is_alive(rig.first_line("parent").parse().unwrap()));
}

#[test]
fn the_grace_covers_every_process_of_the_task() {
    let Some(mut rig) = Rig::start() else { return };
    let child = "trap 'while kill -0 $PPID; do :; done; echo saved; exit' TERM; echo ready; \
                 while :; do :; done";
    rig.begin(command("task", &["sh", "-c", r#"sh -c "$0"; true"#, child]));
    rig.first_line("task");
    rig.kill("task", PATIENCE);
    assert_eq!(rig.ending("task").outcome, Outcome::Signaled { signal: libc::SIGTERM });
    assert_eq!(rig.stdout("task"), "ready\nsaved\n");
}

#[test]
fn a_task_that_ignores_sigterm_is_killed_after_the_shortest_grace() {
    let Some(mut rig) = Rig::start() else { return };
    rig.begin(shell("deaf", "trap '' TERM; echo ready; sleep 600"));
    rig.first_line("deaf");
    rig.kill("deaf", Duration::MAX);
    rig.kill("deaf", Duration::from_millis(50));
    assert_eq!(rig.ending("deaf").outcome, KILLED);
    rig.kill("stranger", Duration::ZERO);
    assert_eq!(rig.event(), Event::NotFound { id: id("stranger") });
}

#[test]
fn a_child_that_hangs_before_exec_blocks_nothing_and_can_be_killed() {
    let Some(mut rig) = Rig::start() else { return };
    let Some(root) = rig.root_with("cgroup.freeze") else { return skip("it needs cgroup v2") };
    fs::write(root.join("cgroup.freeze"), "1").unwrap();
    rig.launch(shell("hung", "echo ran"));
    assert!(matches!(rig.refused(command("other", &[])), Outcome::SetupFailed(_)));
    rig.reconnect();
    assert_eq!(rig.connection.snapshot.launches[0], (id("hung"), LaunchState::Starting));
    rig.kill("hung", PATIENCE);
    assert_eq!(rig.ending("hung").outcome, KILLED);
    assert_eq!(rig.stdout("hung"), "");
}
