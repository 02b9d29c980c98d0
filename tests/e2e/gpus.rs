//! Finding GPUs, and keeping each task to those that it was given.
//!
//! With no driver, opening a device node gives EPERM when the cgroup denies it and ENXIO when it does
//! not, which shows the device rules at work without a GPU.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::process::Command;

use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::*;

/// Each GPU's minor, by UUID.
fn minors(agent: &Value) -> BTreeMap<String, u64> {
    let gpus = agent["gpus"].as_array().unwrap().iter();
    gpus.map(|gpu| (gpu["uuid"].as_str().unwrap().into(), gpu["minor"].as_u64().unwrap())).collect()
}

#[test]
fn gpus_are_found_with_no_flag_dealt_out_and_never_invented() {
    let cluster = Dev::new().gpus(3).option("--agents", 2).start();
    let agents = cluster.list(&["agents"]);
    let gpu = |index: u64| (format!("GPU-stand-in-{index}"), 2 - index);
    assert_eq!(minors(&agents[0]), [gpu(0), gpu(1)].into());
    assert_eq!(minors(&agents[1]), [gpu(2)].into());
    assert_eq!(agents[1]["gpus"][0]["model"], "NVIDIA H100 80GB HBM3");
    assert_eq!(
        (&agents[0]["total"]["gpus"], &agents[0]["total"]["ports"]),
        (&json!(2), &json!(500))
    );

    let mut framework = cluster.framework("classic");
    framework.call("subscribe", json!({}));
    let mut ranges = [0; 2].map(|_| framework.offer()["port_ranges"].to_string());
    ranges.sort();
    assert_eq!(ranges, ["[[31000,31499]]", "[[31500,31999]]"]);

    let _plain = cluster.agent("plain", &[]);
    assert_eq!(minors(&cluster.list(&["agents"])[2]), [gpu(0), gpu(1), gpu(2)].into());
    let mut greedy = cluster.command(&["agent", "--resources", "gpus=3", "--dir", "greedy"]);
    let refused = Output::of(greedy.env("LD_LIBRARY_PATH", nvml_stand_in()));
    assert_contains(&refused.stderr, "cannot offer gpus=3: 2 GPU(s) were found");
}

#[test]
fn a_broken_driver_is_loud_and_the_cpus_still_work() {
    let cluster = Dev::new().gpus(2).env("NVML_STAND_IN_INIT_ERROR", 18).start();
    assert_contains(&cluster.dev.stderr(), "GPUs cannot be used");
    assert_contains(&cluster.list(&["agents"])[0]["notices"].to_string(), "GPUs cannot be used");
    cluster.run(&["run", "--", "true"]).success();
}

/// Whether this host has the hierarchy for these device rules. If not, it has said so.
fn has_device_control(control: &str) -> bool {
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
    let sign = if control == "v1" { ",devices" } else { " cgroup2 " };
    if !mounts.contains(sign) {
        cannot_run(&format!("this host has no cgroup {control} hierarchy for devices"));
    }
    mounts.contains(sign) && can_isolate()
}

/// Prints the task's numbers, then its UUIDs, then the UUIDs that NVML gives for those numbers.
const RESOLVE: &str = r#"
import ctypes, os
nvml, numbers, found = ctypes.CDLL("libnvidia-ml.so.1"), os.environ["CUDA_VISIBLE_DEVICES"], []
assert os.environ["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID" and nvml.nvmlInit_v2() == 0
for number in numbers.split(","):
    gpu, uuid = ctypes.c_void_p(), ctypes.create_string_buffer(96)
    assert nvml.nvmlDeviceGetHandleByIndex_v2(int(number), ctypes.byref(gpu)) == 0
    assert nvml.nvmlDeviceGetUUID(gpu, uuid, 96) == 0
    found.append(uuid.value.decode())
os.write(1, f"{numbers} {os.environ['TENDER_GPU_UUIDS']} {','.join(found)}\n".encode())
"#;

/// A cluster on a machine with four GPUs, whose PCI order is that of neither their UUIDs nor their minors.
struct Shuffled {
    cluster: Cluster,
    nodes: TempDir,
}

impl Shuffled {
    const BUSES: &str = "30,10,40,20";

    fn start(dev: Dev) -> Self {
        // The temporary folder may be mounted nodev.
        let nodes = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        for minor in 0..4 {
            let node = nodes.path().join(format!("nvidia{minor}"));
            mknod(&node, SFlag::S_IFCHR, Mode::S_IRWXU, makedev(195, minor)).unwrap();
        }
        Self { cluster: dev.gpus(4).env("NVML_STAND_IN_BUSES", Self::BUSES).start(), nodes }
    }

    /// Each task's numbers, sorted, once it has been checked that they name its own GPUs.
    fn numbers(&self, options: &[&str]) -> Vec<String> {
        let mut run = self.cluster.command(&[&["run", "--mem", "128M"], options].concat());
        run.arg("--env").arg(format!("LD_LIBRARY_PATH={}", nvml_stand_in().display()));
        run.arg("--env").arg(format!("NVML_STAND_IN_NODES={}", self.nodes.path().display()));
        run.arg("--env").arg(format!("NVML_STAND_IN_BUSES={}", Self::BUSES));
        run.args(["--env", "NVML_STAND_IN_GPUS=4", "--", "/usr/bin/python3", "-c", RESOLVE]);
        let stdout = Output::of(&mut run).success();
        let check = |line: &str| {
            let [.., numbers, given, found] = line.split(' ').collect::<Vec<_>>()[..] else {
                panic!("{line}")
            };
            assert_eq!(given, found);
            numbers.to_owned()
        };
        let mut numbers: Vec<_> = stdout.lines().map(check).collect();
        numbers.sort();
        numbers
    }
}

#[test]
fn a_tasks_numbers_name_its_own_gpus_among_those_that_it_and_its_neighbours_can_open() {
    if !can_isolate() {
        return;
    }
    let machine = Shuffled::start(Dev::new());
    assert_eq!(machine.numbers(&["--gpus", "3"]), ["0,1,2"]);
    assert_eq!(machine.numbers(&["--gpus", "1", "--array", "1-4"]), ["0"; 4]);
    assert_eq!(machine.numbers(&["--gpus", "1", "--gang", "3"]), ["0", "1", "2"]);
}

#[test]
fn without_a_device_filter_the_numbers_count_every_gpu_of_the_machine() {
    if !can_isolate() {
        return;
    }
    let machine = Shuffled::start(Dev::new().option("--agents", 0));
    // A launcher that sees no cgroups cannot isolate.
    let hide = r#"umount -l /sys/fs/cgroup && exec "$0" agent --name bare "$@""#;
    let mut agent = Command::new("unshare");
    agent.args(["--mount", "sh", "-c", hide, env!("CARGO_BIN_EXE_tender"), "--allow-unisolated"]);
    agent.args(["--run-as", "root", "--dir"]).arg(machine.cluster.path("agents/bare"));
    agent.envs(&machine.cluster.env).env("TENDER_GPU_CLAIMS", machine.cluster.path("claims"));
    agent.env("LD_LIBRARY_PATH", nvml_stand_in()).env("NVML_STAND_IN_GPUS", "4");
    agent.env("NVML_STAND_IN_BUSES", Shuffled::BUSES).env("NVML_STAND_IN_MODELS", "T4,T4,T4,A10");
    let agent = Process::spawn(agent.args(["--resources", "cpus=4,mem=1G,gpus=3"]));
    wait_until("it to register", || agent.stderr().contains("registered"));
    assert_eq!(machine.numbers(&["--gpus", "1", "--gpu-model", "a10"]), ["1"]);
}

fn a_thousand_launches_open_only_their_gpus(control: &str) {
    if !has_device_control(control) {
        return;
    }
    // The temporary folder may be mounted nodev.
    let nodes = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    for minor in 0..8 {
        let node = nodes.path().join(format!("nvidia{minor}"));
        mknod(&node, SFlag::S_IFCHR, Mode::S_IRUSR, makedev(195, minor)).unwrap();
    }
    let dev = Dev::new().option("--resources", "cpus=4000,mem=4T").gpus(8);
    let cluster = dev.option("--device-control", control).start();
    let minor_of = minors(&cluster.list(&["agents"])[0]);

    let probe = r#"opened=$(LC_ALL=C cat nvidia? 2>&1); echo "$CUDA_VISIBLE_DEVICES;$TENDER_GPU_UUIDS;" $opened"#;
    let jobs = [("2", 2, 40), ("0.005", 1, 700), ("0", 0, 260)].map(|(gpus, given, tasks)| {
        let mut run = cluster.command(&["run", "--cpus", "0.5", "--mem", "32M", "--gpus", gpus]);
        run.args(["--array", &format!("1-{tasks}"), "--", "sh", "-c", probe]).current_dir(&nodes);
        (Process::spawn(run.env("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7")), given, tasks)
    });
    for (mut job, given, tasks) in jobs {
        let stdout = job.wait().success();
        assert_eq!(stdout.lines().count(), tasks);
        for line in stdout.lines() {
            let (numbers, line) = line.split_once(';').unwrap();
            assert_eq!(numbers, ["", "0", "0,1"][given]);
            let (visible, errors) = line.split_once(';').unwrap();
            let uuids = visible.split(',').filter(|uuid| !uuid.is_empty());
            let granted: BTreeSet<_> = uuids.map(|uuid| minor_of[uuid]).collect();
            let denied =
                |minor: &u64| errors.contains(&format!("nvidia{minor}: Operation not permitted"));
            let opened: BTreeSet<_> = (0..8).filter(|minor| !denied(minor)).collect();
            assert!(opened == granted && granted.len() == given, "{line}");
        }
    }
}

#[test]
fn a_thousand_launches_open_only_their_gpus_with_v1_rules() {
    a_thousand_launches_open_only_their_gpus("v1");
}

#[test]
fn a_thousand_launches_open_only_their_gpus_with_the_v2_filter() {
    a_thousand_launches_open_only_their_gpus("v2");
}

#[test]
fn a_step_opens_only_its_share_of_its_jobs_gpus() {
    for control in ["v1", "v2"].into_iter().filter(|it| has_device_control(it)) {
        let nodes = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        for minor in 0..3 {
            let node = nodes.path().join(format!("nvidia{minor}"));
            mknod(&node, SFlag::S_IFCHR, Mode::S_IRUSR, makedev(195, minor)).unwrap();
        }
        let cluster = Dev::new().gpus(3).option("--device-control", control).start();
        let script = r#"for gpus in 0 1 2; do ./srun -G$gpus cat nvidia? 2>&1 | grep -c "not permitted"; done"#;
        let line = format!(
            "{} slurm link . && ./salloc -Q -G2 sh -c '{script}'",
            env!("CARGO_BIN_EXE_tender")
        );
        let mut shell = cluster.shell(&line);
        assert_eq!(Output::of(shell.current_dir(&nodes)).success(), "3\n2\n1\n", "with {control}");
    }
}

#[test]
fn when_a_cgroup_step_fails_the_command_never_runs_and_the_update_names_the_step() {
    for (control, file, setting, step) in [
        ("v1", "devices.deny", "a", "allow the cgroup a device"),
        ("v2", "cgroup.max.descendants", "0", "create the task's cgroup"),
    ] {
        if !has_device_control(control) {
            continue;
        }
        let cluster = Dev::new().gpus(1).option("--device-control", control).start();
        let roots = cgroup_roots(&cluster.dir().join("agents/dev-1"));
        let file = roots.iter().map(|root| root.join(file)).find(|file| file.exists()).unwrap();
        // v1 refuses this until the launcher's trial cgroup has quite gone.
        wait_until("the kernel to take the setting", || fs::write(&file, setting).is_ok());
        let mut task = json!({"id": "t", "command": ["touch", cluster.path("ran")]});
        task["resources"] = json!({"cpus": 1, "mem_mib": 64, "gpus": 1});
        let update = cluster.declared_framework("confined").run(task);
        assert_eq!(update["reason"], "isolation_failed", "{update}");
        assert_contains(update["message"].as_str().unwrap(), step);
        assert!(!cluster.path("ran").exists());
    }
}

#[test]
fn a_daemon_is_gone_before_its_gpu_is_offered_again() {
    if !can_isolate() {
        return;
    }
    let cluster = Dev::new().gpus(1).start();
    let resources = json!({"cpus": 1, "mem_mib": 64, "gpus": 1});
    let daemon = "trap '' TERM HUP; echo $$ >pid.new; mv pid.new pid; exec sleep 600";
    let script = r#"(setsid sh -c "$0" &); until [ -e go ]; do sleep 0.05; done"#;
    let mut first = cluster.declared_framework("first");
    let command = ["sh", "-c", script, daemon];
    let task = json!({"id": "t", "command": command, "resources": resources, "workdir": cluster.path(".")});
    first.launch(task, &[]);
    let launch = first.update("t", "running")["launch"].as_str().unwrap().to_owned();
    let pid = wait_for("the daemon", || fs::read_to_string(cluster.path("pid")).ok());
    let roots = cgroup_roots(&cluster.dir().join("agents/dev-1"));
    let has_cgroup = |root: &Path| {
        let mut names = fs::read_dir(root).unwrap().map(|entry| entry.unwrap().file_name());
        names.any(|name| name.to_string_lossy().contains(&launch))
    };
    // `tender dev` gives no task a cpuset.
    let mut confining = roots.iter().filter(|root| !root.join("cpuset.mem_exclusive").exists());
    assert!(is_alive(pid.trim()) && confining.all(|root| has_cgroup(root)));

    let mut second = cluster.declared_framework("second");
    second.call("demand", json!({"wants": [{"id": "gpu", "resources": resources}]}));
    fs::write(cluster.path("go"), "").unwrap();
    second.next(|kind, offer| kind == "offers" && offer["want"] == "gpu");
    assert!(!is_alive(pid.trim()) && !roots.iter().any(|root| has_cgroup(root)));
    assert_eq!(first.final_update("t")["state"], "finished");
}
