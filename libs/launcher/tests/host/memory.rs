//! Whose memory ran out. These also run on a pure v2 kernel.

use std::fs;

use tender_host::cgroup::Limits;
use tender_launcher::LaunchSpec;

use crate::support::{KILLED, LIMITS, Rig, SUCCESS, shell, skip, with};

const HOG: &str = "exec dd if=/dev/zero of=/dev/null bs=100M count=1";

fn within(mem_mib: u64, name: &str, script: &str) -> LaunchSpec {
    with(shell(name, script), |it| it.allocation.confinement.limits = Limits { mem_mib, ..LIMITS })
}

/// Leaves all tasks together so much memory, as if that were all that the machine had.
fn shrink_the_machine(rig: &Rig, mem_mib: u64) {
    for file in ["memory.max", "memory.limit_in_bytes", "memory.memsw.limit_in_bytes"] {
        if let Some(root) = rig.root_with(file) {
            fs::write(root.join(file), (mem_mib << 20).to_string()).unwrap();
        }
    }
}

#[test]
fn a_kill_at_the_tasks_own_limit_is_told_from_one_above_it() {
    let Some(mut rig) = Rig::start() else { return };
    shrink_the_machine(&rig, 48);
    for (name, mem_mib, machine_ran_out) in [("own", 16, false), ("above", 512, true)] {
        let ending = rig.run(within(mem_mib, name, HOG));
        assert_eq!((ending.outcome, ending.usage.oom_kills), (KILLED, 1));
        assert_eq!(ending.usage.machine_ran_out, machine_ran_out, "{name}");
    }
}

#[test]
fn a_task_that_once_filled_its_limit_is_not_blamed_for_a_later_kill_from_above() {
    let Some(mut rig) = Rig::start() else { return };
    if fs::File::open("/dev/kmsg").is_err() {
        return skip("it needs the kernel's log");
    }
    // On disk, cached files do that.
    let fill = "dd if=/dev/zero of=big bs=1M count=200 conv=fsync && rm big && echo filled";
    let script = format!("{fill}; until [ -e go ]; do sleep 0.01; done; {HOG}");
    if nix::sys::statfs::statfs(rig.folder.path()).unwrap().filesystem_type()
        == nix::sys::statfs::TMPFS_MAGIC
    {
        return skip("it needs a temporary folder on a disk");
    }
    rig.begin(within(128, "task", &script));
    rig.first_line("task");
    shrink_the_machine(&rig, 48);
    fs::write(rig.files("task").sandbox.join("go"), "").unwrap();
    let usage = rig.ending("task").usage;
    assert!(usage.peak_memory_bytes.unwrap() > 127 << 20, "{usage:?}");
    assert_eq!((usage.oom_kills, usage.machine_ran_out), (1, true));
}

#[test]
fn shared_memory_counts_towards_the_tasks_limit() {
    let Some(mut rig) = Rig::start() else { return };
    let fill = |mib| format!("exec dd if=/dev/zero of=/dev/shm/big bs=1M count={mib}");
    assert_eq!(rig.run(within(32, "modest", &fill(16))).outcome, SUCCESS);
    let ending = rig.run(within(32, "greedy", &fill(64)));
    assert_eq!((ending.outcome, ending.usage.machine_ran_out), (KILLED, false));
}

#[test]
#[ignore = "shielding takes CAP_SYS_RESOURCE, so it runs on the pure v2 kernel"]
fn a_task_does_not_inherit_the_launchers_shield_from_the_oom_killer() {
    let Some(mut rig) = Rig::start() else { return };
    let launcher = rig.connection.snapshot.launcher_pid;
    fs::write(format!("/proc/{launcher}/oom_score_adj"), "-900").unwrap();
    // With stdin, the launcher creates the process and not the relay.
    for stdin in [false, true] {
        let name = stdin.to_string();
        let mut spec = shell(&name, "cat /proc/self/oom_score_adj");
        spec.process.stdin = stdin;
        rig.run(spec);
        assert_eq!(rig.stdout(&name), "0\n");
    }
}
