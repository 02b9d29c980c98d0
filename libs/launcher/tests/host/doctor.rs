use tender_doctor::{self as doctor, Check, Verdict};
use tender_host::cgroup::DeviceControl;

use crate::discovery::with_stand_in;
use crate::roles;
use crate::support::{Rig, is_root};

fn examine(role: &str) -> Vec<Check> {
    doctor::examine(&roles::command(role), DeviceControl::Auto)
}

/// The `doctor` role.
pub fn print() {
    for Check { subject, verdict, detail, remedy } in examine("launcher") {
        println!("{verdict:?} {subject}: {detail}; {remedy:?}");
    }
}

#[test]
fn its_probes_show_that_confinement_holds() {
    let Some(_can_isolate) = Rig::start() else { return };
    let checks = examine("launcher");
    for subject in
        ["cgroup delegation", "device denial", "memory limit", "process limit", "CPU limit"]
    {
        let passed =
            checks.iter().any(|check| check.subject == subject && check.verdict == Verdict::Ok);
        assert!(passed, "{subject}: {checks:#?}");
    }
    assert_eq!(checks.last().unwrap().subject, "CPU limit");
}

#[test]
fn it_names_missing_device_nodes_with_a_remedy() {
    if is_root() {
        let report = with_stand_in("doctor", &[("MINORS", "200,201")]);
        assert!(report.contains("Ok NVML: driver 550.0-stand-in, 2 GPU(s)"), "{report}");
        let nodes =
            report.lines().find(|line| line.starts_with("Failure GPU device nodes")).unwrap();
        assert!(nodes.contains("/dev/nvidia201") && nodes.contains("nvidia-modprobe"), "{nodes}");
    }
}
