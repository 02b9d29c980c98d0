//! Which GPUs a task can open. Without a driver an allowed open gives ENXIO and a denied one EPERM.

use std::collections::BTreeSet;
use std::fs;
use std::time::{Duration, Instant};

use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use tender_host::cgroup::DeviceControl;
use tender_launcher::{Event, Outcome};

use crate::roles;
use crate::support::{KILLED, Rig, SUCCESS, shell, skip, with};

const GPUS: u32 = 8;
const CONTROL: u32 = 255;

fn nodes() -> impl Iterator<Item = u32> {
    (0..GPUS).chain([CONTROL])
}

/// Every subset of the GPUs comes up, the empty one too, which also overflows the filter cache.
fn gpus_of(task: u32) -> Vec<u32> {
    (0..GPUS).filter(|gpu| task >> gpu & 1 == 1).collect()
}

fn each_opens_exactly_its_gpus(rig: Option<Rig>, tasks: u32) {
    let Some(mut rig) = rig else { return };
    let mut script = String::new();
    for minor in nodes() {
        let node = rig.folder.path().join(format!("gpu{minor}."));
        mknod(&node, SFlag::S_IFCHR, Mode::S_IRWXU, makedev(195, minor.into())).unwrap();
        script += &format!("true < {}; ", node.display());
    }
    script += "echo done; exec sleep 600";

    let began = Instant::now();
    for task in 0..tasks {
        let mut spec = with(shell(&task.to_string(), &script), |it| {
            it.allocation.confinement.gpu_minors = gpus_of(task)
        });
        spec.process.env.insert("CUDA_VISIBLE_DEVICES".into(), "0,1,2,3,4,5,6,7".into());
        rig.launch(spec);
    }
    for _ in 0..tasks {
        let event = rig.event();
        assert!(matches!(event, Event::Started { .. }), "{event:?}");
    }
    println!("{tasks} tasks were all running after {:?}", began.elapsed());
    for task in 0..tasks {
        rig.first_line(&task.to_string());
    }
    for task in 0..tasks {
        rig.kill(&task.to_string(), Duration::ZERO);
    }

    for (task, ending) in rig.endings(tasks as usize) {
        let said = &ending.stderr_tail;
        if said.contains("Permission denied") {
            return skip("the temporary folder is mounted nodev; set TMPDIR");
        }
        let opened = |minor: &u32| !said.contains(&format!("gpu{minor}.: Operation not permitted"));
        let mut expected = BTreeSet::from_iter(gpus_of(task.parse().unwrap()));
        expected.extend((!expected.is_empty()).then_some(CONTROL));
        assert_eq!(
            nodes().filter(opened).collect::<BTreeSet<_>>(),
            expected,
            "task {task}: {said}"
        );
        assert_eq!(ending.outcome, KILLED);
    }
}

#[test]
fn a_thousand_concurrent_tasks_open_only_their_gpus_with_v1_rules() {
    each_opens_exactly_its_gpus(with_few_descriptors(DeviceControl::V1Rules), 1000);
}

#[test]
fn a_thousand_concurrent_tasks_open_only_their_gpus_with_the_v2_filter() {
    each_opens_exactly_its_gpus(with_few_descriptors(DeviceControl::V2Filter), 1000);
}

/// Fewer than there are tasks, as a hard limit.
fn with_few_descriptors(control: DeviceControl) -> Option<Rig> {
    let command = roles::after("ulimit -n 900", "launcher");
    Rig::with(command, |config| config.device_control = control)
}

#[test]
fn the_filter_holds_for_each_set_of_gpus() {
    each_opens_exactly_its_gpus(Rig::with_devices(DeviceControl::V2Filter), 80);
}

#[test]
fn the_filter_holds_where_clone3_is_blocked() {
    let command = roles::command("launcher-on-old-kernel");
    let rig = Rig::with(command, |config| config.device_control = DeviceControl::V2Filter);
    each_opens_exactly_its_gpus(rig, 16);
}

#[test]
fn harmless_devices_are_allowed_and_all_others_denied() {
    let Some(mut rig) = Rig::start() else { return };
    let harmless = "set -e; for d in null zero full random urandom; do true < /dev/$d; done";
    assert_eq!(rig.run(shell("harmless", harmless)).outcome, SUCCESS);

    // The block device has the numbers of /dev/null.
    for (name, kind, minor) in [("kmsg", SFlag::S_IFCHR, 11), ("ram", SFlag::S_IFBLK, 3)] {
        let node = rig.folder.path().join(name);
        mknod(&node, kind, Mode::S_IRWXU, makedev(1, minor)).unwrap();
        let ending = rig.run(shell(name, &format!("true < {}", node.display())));
        assert!(ending.stderr_tail.contains("Operation not permitted"), "{ending:?}");
    }
}

#[test]
fn a_gpu_that_v1_refuses_fails_the_launch() {
    let Some(mut rig) = Rig::with_devices(DeviceControl::V1Rules) else { return };
    let root = rig.root_with("devices.deny").unwrap();
    fs::write(root.join("devices.deny"), "c 195:1 rwm").unwrap();
    let spec = with(shell("task", "echo ran"), |it| it.allocation.confinement.gpu_minors = vec![1]);
    let Outcome::SetupFailed(error) = rig.refused(spec) else { panic!("set-up did not fail") };
    assert_eq!(error.action, "allow the cgroup a device");
    assert_eq!(error.value.as_deref(), Some("c 195:1 rwm"));
    assert!(!rig.files("task").stdout.exists());
}
