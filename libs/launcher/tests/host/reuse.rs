//! Relays and cgroups that serve one task after another keep nothing of the last.

use std::fs;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tender_host::cgroup::Limits;
use tender_host::machine::Account;
use tender_launcher::relay::{self, Answer, Request};
use tender_launcher::{Event, LaunchSpec, Outcome};

use crate::roles;
use crate::support::{
    KILLED, LIMITS, NOBODY, Rig, SUCCESS, command, id, is_alive, roots_of, shell, sigkill,
    wait_until,
};

pub fn relays(rig: &Rig) -> Vec<u32> {
    let launcher = Pid::from_raw(rig.connection.snapshot.launcher_pid as i32);
    let names = fs::read_dir("/proc").unwrap().map(|entry| entry.unwrap().file_name());
    let is_relay = |pid: &u32| {
        nix::unistd::getsid(Some(Pid::from_raw(*pid as i32))) == Ok(launcher)
            && fs::read(format!("/proc/{pid}/cmdline"))
                .is_ok_and(|it| it.starts_with(b"task-relay"))
    };
    names.filter_map(|name| name.to_str()?.parse().ok()).filter(is_relay).collect()
}

fn idle_relay(rig: &mut Rig) -> u32 {
    assert_eq!(rig.run(shell("first", "echo one; echo uno >&2")).outcome, SUCCESS);
    let [relay] = relays(rig)[..] else { panic!("there is not one relay") };
    relay
}

pub fn signal(pid: u32, signal: Signal) {
    kill(Pid::from_raw(pid as i32), signal).unwrap();
    let is_stopped = || fs::read_to_string(format!("/proc/{pid}/stat")).unwrap().contains(") T ");
    wait_until("it has stopped", || signal != Signal::SIGSTOP || is_stopped());
}

/// The launcher takes requests in order, so it has then taken all before.
fn await_requests(rig: &mut Rig) {
    rig.kill("unknown", Duration::ZERO);
    assert_eq!(rig.event(), Event::NotFound { id: id("unknown") });
}

#[test]
fn one_relay_serves_tasks_of_several_users_and_keeps_them_apart() {
    for role in ["launcher", "launcher-on-old-kernel"] {
        let Some(mut rig) = Rig::with(roles::command(role), |_| {}) else { return };
        let relay = idle_relay(&mut rig);
        let script = "echo $(id -u) $PPID $(ls /proc/$$/fd)";
        let nobody = LaunchSpec { user: Account::by_name("nobody").unwrap(), ..shell("a", script) };
        assert_eq!(rig.run(nobody).stderr_tail, "");
        rig.run(shell("b", script));
        let launcher = rig.connection.snapshot.launcher_pid;
        assert!(rig.stdout("a").starts_with(&format!("{NOBODY} {launcher} 0 1 2")));
        assert!(rig.stdout("b").starts_with(&format!("0 {launcher} 0 1 2")));
        assert_eq!((rig.stdout("first").as_str(), relays(&rig)), ("one\n", vec![relay]));

        rig.begin(shell("live", "exec sleep 600"));
        let ask = |name| relay::ask(&rig.files(name), &Request::Terminating, &[]).unwrap().0;
        assert_eq!((ask("first"), ask("live")), (Answer::Gone, Answer::Done));
        drop(rig);
        assert!(!is_alive(relay));
    }
}

#[test]
fn idle_relays_and_spare_cgroups_go() {
    let Some(mut rig) = Rig::start() else { return };
    let names = ["a", "b", "c"];
    for name in names {
        rig.begin(shell(name, "exec sleep 600"));
    }
    names.iter().for_each(|name| rig.kill(name, Duration::ZERO));
    rig.endings(names.len());
    wait_until("one relay is left", || relays(&rig).len() == 1);
    for root in roots_of(&rig.connection) {
        let is_bare = || !fs::read_dir(&root).unwrap().any(|it| it.unwrap().path().is_dir());
        wait_until("no cgroup is left", is_bare);
    }
}

#[test]
fn each_task_of_a_burst_has_its_own_limits_and_usage() {
    let Some(mut rig) = Rig::start() else { return };
    let heavy = "x=$(head -c 30000000 /dev/zero | tr '\\0' x)";
    let heavy = rig.run(shell("heavy", heavy)).usage;
    for max_pids in 10..20 {
        // Each size twice, so that a spare's weight is wrong and right by turns.
        let (name, cpus) = (format!("n{max_pids}"), 1 + max_pids / 2 % 2);
        let limits = Limits { max_pids, cpu_millis: 1000 * cpus, ..LIMITS };
        let (weight, of_one) = match rig.root_with("cpu.shares") {
            Some(root) => (root.join(format!("task-{name}/cpu.shares")), 1024),
            None => ("cpu.weight".into(), 100),
        };
        let own = rig.root_with("pids.max").unwrap().join(format!("task-{name}"));
        let script = format!("cd {own:?}; grep -qx $$ cgroup.procs && cat pids.max {weight:?}");
        let light = rig.run(LaunchSpec { limits, ..shell(&name, &script) }).usage;
        assert_eq!(rig.stdout(&name), format!("{max_pids}\n{}\n", cpus * of_one));
        assert!(light.peak_memory_bytes.unwrap() < heavy.peak_memory_bytes.unwrap() / 2);
        assert!(light.cpu_time.unwrap() < heavy.cpu_time.unwrap());
    }
}

#[test]
fn a_task_starts_after_its_idle_relay_was_killed_or_a_command_was_missing() {
    let Some(mut rig) = Rig::start() else { return };
    sigkill(idle_relay(&mut rig));
    assert!(format!("{:?}", rig.event()).contains("an idle relay ended"));
    assert_eq!(rig.run(shell("second", "true")).outcome, SUCCESS);
    assert!(matches!(rig.refused(command("third", &["/missing"])), Outcome::ExecFailed { .. }));
    let mut large = shell("large", "echo ${#LARGE}");
    large.env.insert("LARGE".into(), "x".repeat(100_000));
    assert_eq!(rig.run(shell("fourth", "true")).outcome, SUCCESS);
    assert_eq!((rig.run(large).outcome, rig.stdout("large")), (SUCCESS, "100000\n".into()));
}

#[test]
fn a_kill_reaches_a_task_that_its_relay_has_yet_to_create() {
    let Some(mut rig) = Rig::start() else { return };
    let relay = idle_relay(&mut rig);
    signal(relay, Signal::SIGSTOP);
    rig.launch(shell("task", "exec sleep 600"));
    rig.kill("task", Duration::from_secs(600));
    await_requests(&mut rig);
    signal(relay, Signal::SIGCONT);
    assert_eq!(rig.ending("task").outcome, KILLED);
}

#[test]
fn a_launch_whose_relay_dies_with_it_in_hand_ends_as_unknown() {
    let Some(mut rig) = Rig::start() else { return };
    let relay = idle_relay(&mut rig);
    signal(relay, Signal::SIGSTOP);
    rig.launch(shell("task", "exec sleep 600"));
    await_requests(&mut rig);
    sigkill(relay);
    let (mut outcome, mut is_warned) = (None, false);
    while outcome.is_none() || !is_warned {
        match rig.event() {
            Event::Ended { ending, .. } => outcome = Some(ending.outcome),
            Event::Warning { message } => is_warned = message.contains("its relay ended"),
            other => panic!("unexpected {other:?}"),
        }
    }
    assert_eq!(outcome, Some(Outcome::ExitUnknown));
}

#[test]
fn every_exit_code_of_a_burst_arrives() {
    let Some(mut rig) = Rig::start() else { return };
    (0..200).for_each(|code| rig.launch(shell(&code.to_string(), &format!("exit {code}"))));
    for (name, ending) in rig.endings(200) {
        assert_eq!(ending.outcome, Outcome::Exited { code: name.parse().unwrap() });
    }
}

#[test]
fn a_kill_that_crosses_the_news_of_a_start_gives_the_grace() {
    let Some(mut rig) = Rig::start() else { return };
    let (relay, launcher) = (idle_relay(&mut rig), rig.connection.snapshot.launcher_pid);
    signal(relay, Signal::SIGSTOP);
    rig.launch(shell("task", "trap 'exit 7' TERM; echo ready; while :; do sleep 0.01; done"));
    await_requests(&mut rig);
    signal(launcher, Signal::SIGSTOP);
    signal(relay, Signal::SIGCONT);
    rig.first_line("task");
    rig.kill("task", Duration::from_secs(600));
    signal(launcher, Signal::SIGCONT);
    assert!(matches!(rig.event(), Event::Started { .. }));
    assert_eq!(rig.ending("task").outcome, Outcome::Exited { code: 7 });
}
