//! Runs this same binary on a kernel that has only cgroup v2.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use tender_host::gpu::{self, Discovery};

use crate::recovery::start_dev;
use crate::roles;
use crate::support::{open_folder, repository, skip, wait_until};

const IN_THE_GUEST: [&str; 11] = [
    "memory::a_kill",
    "memory::shared",
    "memory::a_task_does_not",
    "limits::",
    "endings::",
    "devices::the_filter_holds",
    "devices::harmless",
    "doctor::its_probes",
    "recovery::a_new_launcher_adopts",
    "unisolated::it_kills",
    "pure_v2::guest_",
];

fn vm() -> Option<Command> {
    let fetch = Command::new(repository().join("tests/vm/fetch")).output().unwrap();
    if !fetch.status.success() {
        skip(&format!("QEMU could not be fetched: {}", String::from_utf8_lossy(&fetch.stderr)));
        return None;
    }
    Some(Command::new(repository().join("tests/vm/run")))
}

#[test]
fn limits_endings_and_devices_hold_on_a_pure_v2_kernel() {
    let Some(mut vm) = vm() else { return };
    vm.args(["--env", "CI=true", "--env", "TENDER_TEST_GUEST=1", "--"]);
    let output =
        vm.arg(std::env::current_exe().unwrap()).args(IN_THE_GUEST).arg("--include-ignored");
    let output = output.output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    println!("{report}");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    for filter in IN_THE_GUEST {
        assert!(report.contains(&format!("test {filter}")), "nothing ran for {filter}");
    }
}

#[test]
fn the_vm_passes_on_output_and_the_exit_code() {
    let Some(mut vm) = vm() else { return };
    let script = r#"sleep 600 & echo "$WORD"; ls /sys/class/net >&2; exit 7"#;
    let output = vm.args(["--env", "WORD=it's", "--", "sh", "-c", script]).output().unwrap();
    assert_eq!(output.status.code(), Some(7), "{output:?}");
    assert_eq!((&output.stdout[..], &output.stderr[..]), (&b"it's\n"[..], &b"lo\n"[..]));
}

fn assert_in_guest() {
    assert!(std::env::var_os("TENDER_TEST_GUEST").is_some(), "this would change the real machine");
}

/// A cgroup such as systemd delegates, and a command that starts the `dev` role inside it.
fn delegated(name: &str) -> (PathBuf, Command) {
    assert_in_guest();
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+cpu +memory +pids").unwrap();
    let scope = Path::new("/sys/fs/cgroup").join(name);
    fs::create_dir(&scope).unwrap();
    let (dev, mut command) = (roles::command("dev"), Command::new("sh"));
    command.args(["-c", r#"echo 0 > "$0/cgroup.procs" && exec "$@""#]).arg(&scope);
    command.arg(dev.program).args(dev.args);
    (scope, command)
}

fn is_untouched(scope: &Path) -> bool {
    fs::read_dir(scope).unwrap().all(|entry| !entry.unwrap().path().is_dir())
        && fs::read_to_string(scope.join("cgroup.subtree_control")).unwrap().trim().is_empty()
}

#[test]
#[ignore = "runs inside the VM"]
fn guest_a_shared_scope_is_left_as_it_was_found_even_after_sigkill() {
    for killed in [false, true] {
        let (scope, command) = delegated(&format!("killed-{killed}"));
        let folders = [open_folder(), open_folder()];
        let mut dev = start_dev(command, &[folders[0].path(), folders[1].path()]);
        let own = fs::read_to_string(format!("/proc/{}/cgroup", dev.id())).unwrap();
        assert_eq!(own, format!("0::/killed-{killed}/tender.self\n"));
        if killed {
            dev.kill().unwrap();
        }
        assert_eq!(dev.wait().unwrap().success(), !killed);
        wait_until("the scope is as it was", || is_untouched(&scope));
    }
}

#[test]
#[ignore = "runs inside the VM"]
fn guest_a_process_that_is_not_ours_is_never_moved() {
    let (scope, mut command) = delegated("shared");
    let mut stranger = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    fs::write(scope.join("cgroup.procs"), stranger.id().to_string()).unwrap();
    let output = command.output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("1 other process"), "{output:?}");
    assert!(is_untouched(&scope));
    stranger.wait().unwrap();
}

#[test]
#[ignore = "runs inside the VM"]
fn guest_gpu_nodes_without_nvml_are_reported() {
    assert_in_guest();
    assert!(matches!(gpu::discover(), Discovery::NoGpus));
    mknod("/dev/nvidia0", SFlag::S_IFCHR, Mode::S_IRWXU, makedev(195, 0)).unwrap();
    assert!(
        matches!(gpu::discover(), Discovery::Unusable { cause, .. } if cause.contains("nvidia0"))
    );
}
