//! Tasks that follow each other closely keep nothing of one another.

use std::fs;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tender_host::cgroup::Limits;
use tender_host::machine::Account;
use tender_launcher::{Event, Outcome};

use crate::roles;
use crate::support::{LIMITS, NOBODY, Rig, SUCCESS, shell, wait_until, with};

pub fn signal(pid: u32, signal: Signal) {
    kill(Pid::from_raw(pid as i32), signal).unwrap();
    let is_stopped = || fs::read_to_string(format!("/proc/{pid}/stat")).unwrap().contains(") T ");
    wait_until("it has stopped", || signal != Signal::SIGSTOP || is_stopped());
}

#[test]
fn tasks_of_several_users_are_the_launchers_children_and_inherit_no_descriptor() {
    for role in ["launcher", "launcher-on-old-kernel"] {
        let Some(mut rig) = Rig::with(roles::command(role), |_| {}) else { return };
        let script = "echo $(id -u) $PPID $(ls /proc/$$/fd)";
        let nobody = Account::by_name("nobody").unwrap();
        assert_eq!(
            rig.run(with(shell("a", script), |it| it.allocation.user = nobody)).stderr_tail,
            ""
        );
        rig.run(shell("b", script));
        let launcher = rig.connection.snapshot.launcher_pid;
        assert!(rig.stdout("a").starts_with(&format!("{NOBODY} {launcher} 0 1 2")));
        assert!(rig.stdout("b").starts_with(&format!("0 {launcher} 0 1 2")));
    }
}

#[test]
fn each_task_of_a_burst_has_its_own_limits_and_usage() {
    let Some(mut rig) = Rig::start() else { return };
    let heavy = "x=$(head -c 30000000 /dev/zero | tr '\\0' x)";
    let heavy = rig.run(shell("heavy", heavy)).usage;
    for max_pids in 10..14 {
        let (name, cpus) = (format!("n{max_pids}"), 1 + max_pids % 2);
        let limits = Limits { max_pids, cpu_millis: 1000 * cpus, ..LIMITS };
        let (weight, of_one) = match rig.root_with("cpu.shares") {
            Some(root) => (root.join(format!("task-{name}/cpu.shares")), 1024),
            None => ("cpu.weight".into(), 100),
        };
        let own = rig.root_with("pids.max").unwrap().join(format!("task-{name}"));
        let script = format!("cd {own:?}; grep -qx $$ cgroup.procs && cat pids.max {weight:?}");
        let light = with(shell(&name, &script), |it| it.allocation.confinement.limits = limits);
        let light = rig.run(light).usage;
        assert_eq!(rig.stdout(&name), format!("{max_pids}\n{}\n", cpus * of_one));
        assert!(light.peak_memory_bytes.unwrap() < heavy.peak_memory_bytes.unwrap() / 2);
        assert!(light.cpu_time.unwrap() < heavy.cpu_time.unwrap());
    }
}

#[test]
fn a_large_environment_arrives_whole() {
    let Some(mut rig) = Rig::start() else { return };
    let mut large = shell("large", "echo ${#LARGE}");
    large.process.env.insert("LARGE".into(), "x".repeat(100_000));
    assert_eq!((rig.run(large).outcome, rig.stdout("large")), (SUCCESS, "100000\n".into()));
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
    let launcher = rig.connection.snapshot.launcher_pid;
    // The process waits before exec until someone reads this.
    let fifo = rig.folder.path().join("fifo");
    nix::unistd::mkfifo(&fifo, nix::sys::stat::Mode::S_IRWXU).unwrap();
    let mut task = shell("task", "trap 'exit 7' TERM; echo ready; while :; do sleep 0.01; done");
    task.process.output = Some(fifo.display().to_string());
    rig.launch(task);
    wait_until("its process exists", || rig.files("task").folder.join("pid").exists());
    signal(launcher, Signal::SIGSTOP);
    let mut output = fs::File::open(fifo).unwrap();
    std::io::Read::read_exact(&mut output, &mut [0; 6]).unwrap();
    rig.kill("task", Duration::from_secs(600));
    signal(launcher, Signal::SIGCONT);
    assert!(matches!(rig.event(), Event::Started { .. }));
    assert_eq!(rig.ending("task").outcome, Outcome::Exited { code: 7 });
}
