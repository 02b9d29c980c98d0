//! The whole product on a kernel with nothing but cgroup v2, in QEMU.

use std::path::PathBuf;
use std::process::Command;

use crate::support::*;

/// What a script beside this file prints in a guest with these options.
fn in_guest(script: &str, options: &[&str]) -> Option<String> {
    let vm = repository().join("tests/vm");
    if !Command::new(vm.join("fetch")).output().unwrap().status.success() {
        cannot_run("tests/vm/fetch cannot get QEMU and a kernel");
        return None;
    }
    let nats = std::env::var_os("TENDER_NATS_SERVER");
    let nats = nats.map_or(PathBuf::from("/usr/sbin/nats-server"), PathBuf::from);
    let tender = PathBuf::from(env!("CARGO_BIN_EXE_tender"));
    let mut command = Command::new(vm.join("run"));
    for (variable, path) in
        [("TENDER", &*tender), ("TENDER_NATS_SERVER", &nats), ("LD_LIBRARY_PATH", nvml_stand_in())]
    {
        command.arg("--with").arg(path).arg("--env").arg(format!("{variable}={}", path.display()));
    }
    let output = command
        .args(options)
        .arg("--")
        .arg(repository().join("tests/e2e").join(script))
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{report}\n{}", String::from_utf8_lossy(&output.stderr));
    Some(report.into())
}

#[test]
fn tasks_get_cores_of_their_own_near_their_gpus_on_two_numa_nodes() {
    let Some(report) = in_guest("two_nodes.sh", &["--cpus", "4", "--numa"]) else { return };
    for expected in [
        "a fraction alone: 0-3\n",
        "GPU-stand-in-0: 2-3\n",
        "the fraction beside it: 0-1\n",
        "GPU-stand-in-1: 0\n",
        "the fraction beside both: 1\n",
        "the fraction after them: 0-3\n",
        "tasks left: 0\n",
    ] {
        assert_contains(&report, expected);
    }
}

#[test]
fn limits_memory_reports_and_the_device_filter_hold() {
    let Some(report) = in_guest("pure_v2.sh", &[]) else { return };
    for expected in [
        "limits: 50000 100000 67108864 0 4096\n",
        "it ran out of memory: its limit is 32 MiB",
        "greedy: 137\n",
        "GPU-stand-in-0 denied: 0\n",
        "GPU-stand-in-1 denied: 1\n",
        "none denied: 0 1\n",
        "exec opens only the GPU of its job\n",
        "a step opens only its share of the GPUs\n",
        "cgroups after dev: 0\n",
        "local: task 1 task 2\n",
        "cgroups after local: 0\n",
        "processes: 0\n",
        "attempt 2 after the reserve held\n",
        "others start beside a fork bomb\n",
        "user +cpu: limits: 50000 100000 67108864\n",
        "user +cpu: tender: without root, tasks are isolated only in part. Not enforced: device rules",
        "user -cpu: limits: 67108864\n",
        "user -cpu: tender: without root, tasks are isolated only in part. Not enforced: CPU limits, device",
        "cgroups after a user: 0\n",
    ] {
        assert_contains(&report, expected);
    }
    assert!(!report.contains("not isolated"), "{report}");
}
