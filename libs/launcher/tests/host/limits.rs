//! CPU, memory and process limits. These also run on a pure v2 kernel.

use std::fs;
use std::time::{Duration, Instant};

use tender_host::cgroup::Limits;
use tender_host::machine::{Machine, TaskBudget};
use tender_launcher::{LaunchSpec, Outcome};

use crate::roles;
use crate::support::{KILLED, LIMITS, Rig, SUCCESS, command, shell, wait_until, with};

const TAKE_256_MIB: &str = "s=x; i=0; while [ $i -lt 28 ]; do s=$s$s; i=$((i+1)); done";

fn limited(name: &str, script: &str, limits: Limits) -> LaunchSpec {
    with(shell(name, script), |it| it.allocation.confinement.limits = limits)
}

#[test]
fn a_task_over_its_memory_is_killed_and_counted() {
    let Some(mut rig) = Rig::start() else { return };
    let ending = rig.run(limited("hog", TAKE_256_MIB, Limits { mem_mib: 16, ..LIMITS }));
    assert_eq!((ending.outcome, ending.usage.oom_kills), (KILLED, 1));
    let peak = ending.usage.peak_memory_bytes.unwrap();
    assert!((8 << 20..17 << 20).contains(&peak), "{peak}");
    assert_eq!(rig.run(shell("modest", "true")).usage.oom_kills, 0);
}

#[test]
fn an_oom_kill_is_counted_when_the_parent_exits_zero() {
    let Some(mut rig) = Rig::start() else { return };
    let script = format!("({TAKE_256_MIB}); exit 0");
    let ending = rig.run(limited("parent", &script, Limits { mem_mib: 16, ..LIMITS }));
    assert_eq!((ending.outcome, ending.usage.oom_kills), (SUCCESS, 1));
}

#[test]
fn swap_gives_no_escape() {
    let Some(mut rig) = Rig::start() else { return };
    rig.begin(shell("task", "sleep 600"));
    let limits = [("memory.swap.max", 0), ("memory.memsw.limit_in_bytes", LIMITS.mem_mib << 20)];
    let present = |(file, value)| Some((rig.root_with(file)?, file, value));
    let found = limits.into_iter().chain([("memory.swappiness", 0)]).find_map(present);
    let (root, file, value) = found.unwrap();
    assert_eq!(
        fs::read_to_string(root.join("task-task").join(file)).unwrap(),
        format!("{value}\n")
    );
}

#[test]
fn a_task_cannot_exceed_its_processes() {
    let Some(mut rig) = Rig::start() else { return };
    let script = "for i in 1 2 3 4 5 6 7 8; do sleep 600 & echo $i; done";
    let ending = rig.run(limited("forks", script, Limits { max_pids: 4, ..LIMITS }));
    assert!(ending.stderr_tail.contains("fork"), "{ending:?}");
    assert_eq!(rig.stdout("forks"), "1\n2\n3\n");
}

#[test]
fn a_busy_task_is_throttled_to_its_cpus() {
    let Some(mut rig) = Rig::start() else { return };
    let began = Instant::now();
    rig.begin(limited("spin", "while :; do :; done", Limits { cpu_millis: 100, ..LIMITS }));
    let stat = rig.root_with("cpu.weight").or(rig.root_with("cpu.shares")).unwrap();
    wait_until("the task has been throttled ten times", || {
        let stat = fs::read_to_string(stat.join("task-spin/cpu.stat")).unwrap();
        let count = stat.lines().find_map(|line| line.strip_prefix("nr_throttled "));
        count.unwrap().parse::<u32>().unwrap() >= 10
    });
    rig.kill("spin", Duration::ZERO);
    let used = rig.ending("spin").usage.cpu_time.unwrap();
    assert!(used > Duration::from_millis(50) && used < began.elapsed() / 4, "{used:?}");
}

#[test]
fn a_limit_that_the_kernel_refuses_fails_the_launch_and_names_the_step() {
    let Some(mut rig) = Rig::start() else { return };
    // On v1 no quota may exceed the parent's. On v2 the parent withholds the controller.
    let (file, value, action) = match rig.root_with("cpu.cfs_quota_us") {
        Some(root) => (root.join("cpu.cfs_quota_us"), "50000", "quota"),
        None => {
            (rig.root_with("cpu.max").unwrap().join("cgroup.subtree_control"), "-cpu", "weight")
        }
    };
    fs::write(file, value).unwrap();
    let outcome = rig.refused(shell("task", "echo ran"));
    let Outcome::SetupFailed(error) = outcome else { panic!("set-up did not fail") };
    let message = error.to_string();
    assert!(
        message.starts_with(&format!("could not set the cgroup's CPU {action} (/")),
        "{message}"
    );
    assert!(!rig.files("task").stdout.exists());
}

#[test]
fn tasks_cannot_have_the_whole_machine_whatever_they_ask_for() {
    let Some(mut rig) = Rig::start() else { return };
    let limits = Limits { max_pids: 1 << 40, mem_mib: 1 << 30, ..LIMITS };
    rig.begin(limited("greedy", "sleep 600", limits));
    let read = |folder: &str, file| {
        let path = rig.root_with(file)?.join(folder).join(file);
        fs::read_to_string(path).unwrap().trim().parse::<u64>().ok()
    };
    let memory = read(".", "memory.max").or(read(".", "memory.limit_in_bytes")).unwrap() >> 20;
    assert!(TaskBudget::detect().unwrap().offered_mem_mib() < memory);
    assert!(memory < Machine::detect().unwrap().mem_mib);
    let threads = fs::read_to_string("/proc/sys/kernel/threads-max").unwrap();
    let (of_all, of_one) =
        (read(".", "pids.max").unwrap(), read("task-greedy", "pids.max").unwrap());
    assert!(of_one * 2 <= of_all && of_all < threads.trim().parse().unwrap(), "{of_one}, {of_all}");
}

#[test]
fn a_vanished_root_fails_the_launch() {
    let Some(mut rig) = Rig::start() else { return };
    fs::remove_dir(rig.root_with("memory.stat").unwrap()).unwrap();
    let outcome = rig.refused(shell("task", "echo ran"));
    assert!(
        matches!(outcome, Outcome::SetupFailed(error) if error.action == "create the task's cgroup")
    );
    assert!(!rig.files("task").stdout.exists());
}

#[test]
fn the_machine_is_no_larger_than_our_cgroup() {
    let Some(mut rig) = Rig::start() else { return };
    let binary = roles::command("machine").program;
    let spec = command("machine", &[binary.to_str().unwrap(), "--role", "machine"]);
    let limits = Limits { cpu_millis: 500, mem_mib: 100, ..LIMITS };
    assert_eq!(
        rig.run(with(spec, |it| it.allocation.confinement.limits = limits)).outcome,
        SUCCESS
    );
    assert!(
        rig.stdout("machine").contains("cpu_millis: 500, mem_mib: 100"),
        "{}",
        rig.stdout("machine")
    );
}
