//! Agents, launchers and owners that go away, and tasks that will not.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use tender_host::cgroup::{DeviceControl, Limits};
use tender_launcher::{self as launcher, Event, LaunchState, Outcome};

use crate::endings::DAEMONIZE;
use crate::roles;
use crate::support::{
    KILLED, LIMITS, Rig, SUCCESS, id, is_alive, open_folder, roots_of, shell, sigkill, skip,
    wait_until, with,
};

#[test]
fn a_new_connection_learns_what_happened_meanwhile() {
    let Some(mut rig) = Rig::start() else { return };
    let pid = rig.begin(shell("runs", "sleep 600"));
    rig.begin(shell("ends", "until [ -e go ]; do sleep 0.01; done; exit 9"));
    rig.connection.sender.disconnect().unwrap();
    fs::write(rig.files("ends").sandbox.join("go"), "").unwrap();
    wait_until("the snapshot shows the end", || {
        rig.reconnect();
        matches!(&rig.connection.snapshot.launches[..], [_, (_, LaunchState::Ended(ending))]
            if ending.outcome == Outcome::Exited { code: 9 })
    });

    rig.connection.sender.release(id("ends")).unwrap();
    rig.connection.sender.release(id("runs")).unwrap();
    assert!(matches!(rig.event(), Event::Warning { message } if message.contains("has not ended")));
    rig.reconnect();
    assert_eq!(rig.connection.snapshot.launches, [(id("runs"), LaunchState::Running { pid })]);
}

#[test]
fn a_repeated_launch_never_runs_twice() {
    let Some(mut rig) = Rig::start() else { return };
    let spec = shell("once", "echo ran; sleep 600");
    assert_eq!(rig.begin(spec.clone()), rig.begin(spec.clone()));
    rig.first_line("once");
    rig.kill("once", Duration::ZERO);
    assert_eq!(rig.ending("once").outcome, KILLED);
    assert_eq!(rig.refused(spec.clone()), KILLED);
    rig.connection.sender.release(id("once")).unwrap();
    assert_eq!(rig.refused(spec), Outcome::ExitUnknown);
    assert_eq!(rig.stdout("once"), "ran\n");
}

#[test]
fn a_client_that_talks_nonsense_is_dropped_alone() {
    let Some(mut rig) = Rig::start() else { return };
    for nonsense in [&b"\xff\xff\xff\xff"[..], b"\0\0\0\x02{]"] {
        let mut client = UnixStream::connect(rig.config.dir.join("launcher.sock")).unwrap();
        client.write_all(nonsense).unwrap();
        client.read_to_end(&mut Vec::new()).unwrap();
        assert!(matches!(rig.event(), Event::Warning { message } if message.contains("dropped")));
    }
    assert_eq!(rig.run(shell("task", "true")).outcome, SUCCESS);
}

#[test]
fn a_new_launcher_adopts_the_tasks_of_a_dead_one() {
    let Some(mut rig) = Rig::start() else { return };
    let survivor = rig.begin(shell("survivor", &format!("{DAEMONIZE}; echo bye >&2; sleep 600")));
    let casualty = rig.begin(shell("casualty", "exec sleep 600"));
    rig.begin(shell("unwanted", "sleep 600"));
    let daemon = rig.first_line("survivor").parse().unwrap();
    wait_until("stderr is written", || fs::read(rig.files("survivor").stderr).unwrap().len() == 4);
    sigkill(rig.connection.snapshot.launcher_pid);
    sigkill(casualty);

    rig.reconnect();
    let launches = rig.connection.snapshot.launches.clone();
    assert!(launches.contains(&(id("survivor"), LaunchState::Running { pid: survivor })));
    // It, or its relay, may still have been dying when the new launcher looked.
    let ending = match launches.iter().find(|(launch, _)| *launch == id("casualty")).unwrap() {
        (_, LaunchState::Ended(ending)) => ending.clone(),
        _ => rig.ending("casualty"),
    };
    assert_eq!(ending.outcome, Outcome::ExitUnknown);

    sigkill(survivor);
    let ending = rig.ending("survivor");
    assert_eq!((ending.outcome, ending.stderr_tail.as_str()), (Outcome::ExitUnknown, "bye\n"));
    assert!(!is_alive(daemon));
    rig.kill("unwanted", Duration::from_secs(600));
    assert_eq!(rig.ending("unwanted").outcome, Outcome::ExitUnknown);
}

/// Starts the `dev` role, which `command` must lead to, and waits until its tasks run.
pub fn start_dev(mut command: Command, dirs: &[&Path]) -> Child {
    let mut dev = command.args(dirs).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut line = String::new();
    BufReader::new(dev.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    assert_eq!(line, "ready\n");
    dev
}

#[test]
fn sigkill_of_the_owner_leaves_no_task_and_no_cgroup() {
    let Some(_can_isolate) = Rig::start() else { return };
    let folder = open_folder();
    let mut dev = start_dev(roles::process("dev"), &[folder.path()]);
    let connection = launcher::connect(folder.path()).unwrap().unwrap();
    let [(_, LaunchState::Running { pid })] = connection.snapshot.launches[..] else {
        panic!("no task runs")
    };
    dev.kill().unwrap();
    wait_until("the launcher exits", || !is_alive(connection.snapshot.launcher_pid));
    dev.wait().unwrap();
    assert!(!is_alive(pid));
    assert!(roots_of(&connection).iter().all(|root| !root.exists()));
}

/// A v1 cgroup of the test's own, beneath the one that the test is in.
struct V1Cgroup(PathBuf);

impl V1Cgroup {
    fn new(controller: &str) -> Option<Self> {
        let memberships = fs::read_to_string("/proc/self/cgroup").unwrap();
        let own = memberships.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
            controllers.split(',').any(|name| name == controller).then_some(path)
        });
        let pid = std::process::id();
        let dir = own.map(|own| format!("/sys/fs/cgroup/{controller}{own}/tender-test-{pid}"));
        let created = dir.filter(|dir| fs::create_dir(dir).is_ok());
        if created.is_none() {
            skip(&format!("it needs a writable v1 {controller} hierarchy"));
        }
        created.map(|dir| Self(dir.into()))
    }
}

impl Drop for V1Cgroup {
    fn drop(&mut self) {
        wait_until("the test's cgroup is removed", || fs::remove_dir(&self.0).is_ok());
    }
}

#[test]
fn a_task_that_cannot_be_killed_is_stuck_until_it_dies() {
    let Some(freezer) = V1Cgroup::new("freezer") else { return };
    let impatient = |config: &mut launcher::Config| config.stuck_after = Duration::from_millis(100);
    let Some(mut rig) = Rig::with(roles::command("launcher"), impatient) else { return };
    let pid = rig.begin(shell("task", "exec sleep 600"));
    // The v1 freezer holds off even SIGKILL, as a hung driver does.
    let state = freezer.0.join("freezer.state");
    fs::write(freezer.0.join("cgroup.procs"), pid.to_string()).unwrap();
    fs::write(&state, "FROZEN").unwrap();
    wait_until("the task is frozen", || fs::read_to_string(&state).unwrap() == "FROZEN\n");
    rig.kill("task", Duration::ZERO);
    let event = rig.connection.receiver.recv();
    fs::write(&state, "THAWED").unwrap();
    assert_eq!(event, Ok(Some(Event::Stuck { id: id("task"), pids: vec![pid] })));
    assert_eq!(rig.ending("task").outcome, KILLED);
}

#[test]
fn on_v1_cpus_are_clamped_to_the_parent_and_daemons_are_killed() {
    let Some(parent) = V1Cgroup::new("cpu") else { return };
    fs::write(parent.0.join("cpu.cfs_quota_us"), "50000").unwrap();
    let command = roles::after(&format!("echo 0 > {}/tasks", parent.0.display()), "launcher");
    let rules = |config: &mut launcher::Config| config.device_control = DeviceControl::V1Rules;
    let Some(mut rig) = Rig::with(command, rules) else { return };

    let limits = Limits { cpu_millis: 64_000, ..LIMITS };
    assert_eq!(
        rig.run(with(shell("big", DAEMONIZE), |it| it.allocation.confinement.limits = limits))
            .outcome,
        SUCCESS
    );
    assert!(!is_alive(rig.first_line("big").parse().unwrap()));
}
