//! GPUs that go out of service and come back.

mod readiness;
mod recovery;

use std::fs::{self, OpenOptions, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

pub use self::readiness::agent_with_own_dev;
use crate::support::*;

const QUICK: [&str; 6] =
    ["--resources", "cpus=8,mem=8G", "--gpu-probation", "1s", "--gpu-timeout", "2s"];

/// Changes what the stand-in for NVML says, while it runs.
struct Driver(TempDir);

impl Driver {
    fn new(gpus: u32, dev_agents: u32) -> (Self, Cluster) {
        let folder = scratch();
        let dev = Dev::new().gpus(gpus).env("NVML_STAND_IN_DIR", folder.path().display());
        (Self(folder), dev.option("--agents", dev_agents).start())
    }

    fn set(&self, name: &str, list: &str) {
        let draft = self.0.path().join("draft");
        fs::write(&draft, list).unwrap();
        fs::rename(draft, self.0.path().join(name)).unwrap();
    }

    fn raise_xid(&self, gpu: u32, xid: u32) {
        let file = OpenOptions::new().append(true).create(true).open(self.0.path().join("XIDS"));
        file.unwrap().write_all(format!("{gpu} {xid}\n").as_bytes()).unwrap();
    }
}

/// Waits until each of the agent's GPUs has a fault with these words, or none for "".
#[track_caller]
fn await_faults(cluster: &Cluster, agent: &str, faults: &[&str]) {
    let fits = |(gpu, words): (&Value, &&str)| match gpu["fault"].as_str() {
        Some(fault) => !words.is_empty() && fault.contains(words) && gpu["healthy"] == false,
        None => words.is_empty() && gpu["healthy"] == true,
    };
    wait_until(&format!("the GPUs of {agent} to have the faults {faults:?}"), || {
        let mut gpus = cluster.list(&["gpus"]);
        gpus.retain(|gpu| gpu["agent"] == agent);
        gpus.len() == faults.len() && gpus.iter().zip(faults).all(fits)
    });
}

#[track_caller]
fn gpu_of_a_job(cluster: &Cluster) -> String {
    let run = ["run", "--gpus", "1", "--", "sh", "-c", "printf $TENDER_GPU_UUIDS"];
    cluster.run(&run).success()
}

/// Starts a task `t` that exits with 3 once the file `go` exists, and returns its pid.
fn hold_gpus(cluster: &Cluster, gpus: f64) -> (Framework, String) {
    let mut framework = cluster.declared_framework("holder");
    let script = "echo $$ >new; mv new pid; until [ -e go ]; do sleep 0.05; done; exit 3";
    let mut task =
        json!({"id": "t", "command": ["sh", "-c", script], "workdir": cluster.path(".")});
    task["resources"] = json!({"cpus": 1, "mem_mib": 64, "gpus": gpus});
    framework.launch(task, &[]);
    let pid = wait_for("the task's pid", || fs::read_to_string(cluster.path("pid")).ok());
    (framework, pid.trim().to_owned())
}

/// Waits until the agent has read its first GPU afresh, and has told the cluster.
fn await_reading(driver: &Driver, cluster: &Cluster, utilisation: u8) {
    driver.set("UTILISATION", &utilisation.to_string());
    wait_until("a new reading", || cluster.list(&["gpus"])[0]["utilisation"] == utilisation);
}

#[test]
fn each_fault_takes_only_its_gpu_out_until_that_checks_clean() {
    let (driver, cluster) = Driver::new(5, 0);
    let agent = cluster.agent("node", &QUICK);
    let (mut holder, _) = hold_gpus(&cluster, 5.0);
    [13, 31, 43, 45, 63, 68, 92, 94, 109].into_iter().for_each(|xid| driver.raise_xid(4, xid));
    driver.raise_xid(0, 74);
    driver.set("ECC", "0,1,0,0,-1");
    driver.set("LOST", "0,0,1,0");
    driver.set("HANG", "0,0,0,1,0");
    let faults = ["Xid 74", "uncorrectable ECC", "vanished", "did not answer", ""];
    await_faults(&cluster, "node", &faults);
    assert_contains(&cluster.run(&["gpus"]).success(), "out of service: it reported Xid 74");
    assert!(!agent.stderr().contains("GPU-stand-in-4"), "{}", agent.stderr());

    fs::write(cluster.path("go"), "").unwrap();
    let update = holder.final_update("t");
    assert_eq!(update["exit_code"], 3);
    let blame = "Its GPU GPU-stand-in-0 on node is out of service: it reported Xid 74";
    assert_contains(update["message"].as_str().unwrap(), blame);
    await_faults(&cluster, "node", &["", faults[1], faults[2], faults[3], ""]);

    let job = cluster.run(&["submit", "--gpus", "5", "--", "true"]).success();
    let why = || cluster.run(&["why", job.trim()]).success();
    wait_until("`tender why` to name the fault", || why().contains("1 agent has GPUs out of"));
    assert_contains(&why(), "node has GPU-stand-in-1 (it has had an uncorrectable ECC error");
    let threads = fs::read_dir(format!("/proc/{}/task", agent.pid())).unwrap();
    let names = threads.filter_map(|it| fs::read_to_string(it.unwrap().path().join("comm")).ok());
    assert_eq!(names.filter(|name| name == "gpu-3\n").count(), 1);

    ["ECC", "LOST", "HANG"].into_iter().for_each(|name| driver.set(name, "0"));
    cluster.run(&["wait", job.trim()]).success();
    await_faults(&cluster, "node", &[""; 5]);
}

#[test]
fn an_agent_stops_and_starts_beside_a_hung_gpu_and_forgets_no_fault() {
    let (driver, cluster) = Driver::new(4, 0);
    let options = ["--resources", "cpus=8,mem=8G,gpus=4", "--gpu-timeout", "2s"];
    let mut agent = cluster.agent("node", &options);
    driver.raise_xid(0, 119);
    driver.set("HANG", "0,1,0");
    driver.set("LOST", "0,0,1,0");
    let faults = ["Xid 119", "did not answer", "vanished", ""];
    await_faults(&cluster, "node", &faults);
    agent.stop(Signal::SIGTERM).success();

    let mut agent = cluster.agent("node", &options);
    await_faults(&cluster, "node", &faults);
    assert_eq!(gpu_of_a_job(&cluster), "GPU-stand-in-3");
    ["LOST", "HANG"].into_iter().for_each(|name| driver.set(name, "0"));
    await_faults(&cluster, "node", &["Xid 119", "", "", ""]);
    agent.stop(Signal::SIGKILL);

    // As after a restart of the machine.
    let (record, boot) = (cluster.path("agents/node/gpus.json"), tender_host::machine::boot_id());
    fs::write(&record, fs::read_to_string(&record).unwrap().replace(&boot.unwrap(), "old"))
        .unwrap();
    driver.set("HANG", "0,0,0,1");
    let _agent = cluster.agent("node", &["--gpu-timeout", "2s"]);
    await_faults(&cluster, "node", &["", "", ""]);
    assert_contains(&cluster.run(&["gpus"]).stderr, "GPU 3 is left out: NVML did not answer");
}

#[test]
fn a_gpu_that_a_stranger_uses_is_not_offered_unless_the_operator_allows_it() {
    let (driver, cluster) = Driver::new(2, 0);
    let stranger = Process::spawn(Command::new("sleep").arg("600"));
    driver.set("PIDS", &format!("{},", stranger.pid()));
    let mut agent = cluster.agent("node", &QUICK);
    await_faults(&cluster, "node", &[&format!("process {}", stranger.pid()), ""]);
    assert_eq!(gpu_of_a_job(&cluster), "GPU-stand-in-1");
    driver.set("PIDS", ",");
    await_faults(&cluster, "node", &["", ""]);

    // A remote-display daemon also draws.
    driver.set("GRAPHICS_PIDS", &format!("{},", stranger.pid()));
    driver.set("PIDS", &stranger.pid().to_string());
    await_faults(&cluster, "node", &["", "which Tender did not start"]);
    await_reading(&driver, &cluster, 1);
    await_faults(&cluster, "node", &["", "which Tender did not start"]);
    driver.set("GRAPHICS_PIDS", ",");
    agent.stop(Signal::SIGTERM);

    driver.set("PIDS", &stranger.pid().to_string());
    let _agent = cluster.agent("node", &[&QUICK[..], &["--allow-busy-gpus"]].concat());
    cluster.run(&["run", "--gpus", "2", "--", "true"]).success();
}

#[test]
fn tasks_and_an_mps_server_are_no_strangers_but_those_beside_them_are() {
    if fs::read_link("/proc/self/ns/pid").unwrap().to_str() != Some("pid:[4026531836]") {
        // Here the agent cannot tell who a pid is, which the next test covers.
        return cannot_run("it needs the machine's own pid namespace");
    }
    if !can_isolate() {
        return;
    }
    let (driver, cluster) = Driver::new(3, 0);
    let server = cluster.path("nvidia-cuda-mps-server");
    std::os::unix::fs::symlink("/bin/sh", &server).unwrap();
    let server = Process::spawn(Command::new(server).args(["-c", "while :; do sleep 1; done"]));
    let agent = cluster.agent("node", &QUICK);
    let (_holder, task) = hold_gpus(&cluster, 3.0);
    let (server, us) = (server.pid(), std::process::id());
    driver.set("PIDS", &format!("{task}+{server},{task},{server}"));
    await_reading(&driver, &cluster, 1);
    driver.set("MPS_PIDS", &format!("{task},,{us}"));
    driver.set("PIDS", &format!("{task}+{server},{task}+{us},{server}"));
    let stranger = format!("process {us} (");
    await_faults(&cluster, "node", &["", &stranger, &stranger]);
    assert!(!agent.stderr().contains("GPU-stand-in-0"), "{}", agent.stderr());
}

#[test]
fn an_agent_in_a_container_does_not_take_its_tasks_for_strangers() {
    if !can_isolate() {
        return;
    }
    let (driver, cluster) = Driver::new(2, 0);
    let plain = cluster.command(&["agent", "--name", "node", "--dir", "node", "--run-as", "root"]);
    let mut command = Command::new("unshare");
    // The shell stops the agent in good order, which then removes its cgroups.
    let script = r#""$@" & until [ -e stop ]; do sleep 0.05; done; kill $!; wait"#;
    command.args(["--pid", "--mount-proc", "--kill-child", "sh", "-c", script, "sh"]);
    command.arg(plain.get_program()).args(plain.get_args()).current_dir(cluster.path("."));
    command.envs(plain.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.env("LD_LIBRARY_PATH", nvml_stand_in()).env("NVML_STAND_IN_DIR", driver.0.path());
    let mut container = Process::spawn(&mut command);
    await_faults(&cluster, "node", &["", ""]);
    let (mut holder, _) = hold_gpus(&cluster, 1.0);
    let held: Vec<_> = cluster.list(&["gpus"]).iter().map(|gpu| gpu["used"] == 1).collect();
    // NVML gives the machine's pids, and in the container this one is the shell.
    driver.set("PIDS", "1");
    let faults: Vec<_> = held.iter().map(|&held| if held { "" } else { "process 1," }).collect();
    await_faults(&cluster, "node", &faults);
    await_reading(&driver, &cluster, 1);
    await_faults(&cluster, "node", &faults);
    fs::write(cluster.path("go"), "").unwrap();
    holder.final_update("t");
    fs::write(cluster.path("stop"), "").unwrap();
    container.wait().success();
}

#[test]
fn tender_dev_only_warns_of_a_stranger_and_readings_are_listed() {
    let dev = Dev::new().gpus(1).env("NVML_STAND_IN_PIDS", std::process::id());
    let dev = dev.env("NVML_STAND_IN_UTILISATION", 87).env("NVML_STAND_IN_USED_MIB", 3072);
    let cluster = dev.start();
    assert_eq!(gpu_of_a_job(&cluster), "GPU-stand-in-0");
    assert_contains(&cluster.dev.stderr(), "which Tender did not start, is using it");
    wait_until("a reading", || cluster.list(&["gpus"])[0]["mem_used_mib"] == 3072);
    let table = cluster.run(&["gpus"]).success();
    assert!(["3 GiB", "87%", "healthy"].iter().all(|cell| table.contains(cell)), "{table}");
}

#[test]
fn a_gpu_belongs_to_one_live_agent_and_to_a_stopped_one_while_its_tasks_run() {
    if !can_isolate() {
        return;
    }
    let claims = scratch();
    fs::set_permissions(&claims, Permissions::from_mode(0o1777)).unwrap();
    let dev = Dev::new().gpus(2).env("TENDER_GPU_CLAIMS", claims.path().display());
    let cluster = dev.option("--agents", 0).start();
    let one_gpu = ["--resources", "cpus=2,mem=2G,gpus=1"];
    let mut first = cluster.agent("first", &one_gpu);
    let (mut holder, _) = hold_gpus(&cluster, 1.0);

    // Another user may not be able to reach the build's folder.
    let home = cluster.path("nobody");
    fs::create_dir(&home).unwrap();
    std::os::unix::fs::chown(&home, Some(65534), None).unwrap();
    let library = "libnvidia-ml.so.1";
    Output::of(
        Command::new("cp")
            .arg(env!("CARGO_BIN_EXE_tender"))
            .arg(nvml_stand_in().join(library))
            .arg(&home),
    )
    .success();
    let mut command = Command::new(home.join("tender"));
    command.args(["agent", "--name", "second", "--allow-unisolated", "--dir", "agent"]);
    command.env_clear().envs(&cluster.env).current_dir(&home).uid(65534).gid(65534);
    command.env("LD_LIBRARY_PATH", &home).env("TENDER_GPU_CLAIMS", claims.path());
    let mut second = Process::spawn(command.env("NVML_STAND_IN_DIR", &home));
    let taken = ["belongs to agent first", ""];
    await_faults(&cluster, "second", &taken);

    first.stop(Signal::SIGKILL);
    let assert_stays = |faults: &[&str], readings: [u8; 2]| {
        for utilisation in readings {
            fs::write(home.join("UTILISATION"), utilisation.to_string()).unwrap();
            let read = |gpu: &Value| gpu["utilisation"] == utilisation;
            wait_until("the second agent to look again", || {
                cluster.list(&["gpus"]).iter().any(read)
            });
        }
        await_faults(&cluster, "second", faults);
    };
    assert_stays(&taken, [1, 2]);
    let files = fs::read_dir(&claims).unwrap().map(|entry| entry.unwrap().path());
    let claim = files.into_iter().find(|it| fs::read_to_string(it).unwrap().contains("first"));
    fs::write(claim.as_ref().unwrap(), "spoilt").unwrap();
    assert_stays(&["belongs to another agent", ""], [3, 4]);
    fs::remove_file(claim.unwrap()).unwrap();
    assert_stays(&["belongs to another agent", ""], [5, 6]);
    assert!(!second.stderr().contains("back in service"), "{}", second.stderr());

    fs::write(cluster.path("go"), "").unwrap();
    await_faults(&cluster, "second", &["", ""]);
    let _first = cluster.agent("first", &one_gpu);
    assert_eq!(holder.final_update("t")["exit_code"], 3);
    await_faults(&cluster, "first", &["belongs to agent second"]);
    second.stop(Signal::SIGTERM).success();
    await_faults(&cluster, "first", &[""]);
}
