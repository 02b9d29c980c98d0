//! An agent after a torn journal, a full disk and a restart of its machine.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::Command;
use std::time::SystemTime;

use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tender_launcher as launcher;

use super::{SMALL, let_end, waiting};
use crate::support::*;

fn start(cluster: &Cluster, framework: &mut Framework, id: &str, code: u8) -> Value {
    framework.launch(waiting(cluster, id, code), &[]);
    framework.update(id, "running")
}

fn edit_journal(cluster: &Cluster, edit: impl FnOnce(String) -> String) {
    let path = cluster.path("agents/node/journal");
    fs::write(&path, edit(fs::read_to_string(&path).unwrap())).unwrap();
}

#[test]
fn a_torn_last_record_costs_no_task_and_no_exit_code() {
    let cluster = Dev::new().option("--agents", 0).start();
    let mut agent = cluster.agent("node", &SMALL);
    let mut framework = cluster.declared_framework("torn");
    start(&cluster, &mut framework, "ends", 3);
    start(&cluster, &mut framework, "runs", 4);
    agent.stop(Signal::SIGKILL);
    let_end(&cluster, "ends");
    edit_journal(&cluster, |text| text + r#"{"ended":{"status":{"allocation":{"lau"#);
    let mut agent = cluster.agent("node", &SMALL);
    assert_eq!(framework.final_update("ends")["exit_code"], 3);
    assert_contains(&agent.stop(Signal::SIGKILL).stderr, "torn last record");

    // What was written after the tear is whole.
    let agent = cluster.agent("node", &SMALL);
    assert!(!agent.stderr().contains("journal"), "{}", agent.stderr());
    let_end(&cluster, "runs");
    assert_eq!(framework.final_update("runs")["exit_code"], 4);
}

struct SmallDisk(PathBuf);

impl SmallDisk {
    fn mount(at: PathBuf) -> Self {
        fs::create_dir_all(&at).unwrap();
        let options = ["-t", "tmpfs", "-o", "size=1m,mode=755", "tmpfs"];
        Output::of(Command::new("mount").args(options).arg(&at)).success();
        Self(at)
    }

    fn fill(&self) {
        let error = File::create(self.0.join("ballast")).unwrap().write_all(&[0; 1 << 20]);
        assert_eq!(error.unwrap_err().kind(), io::ErrorKind::StorageFull);
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        if let Some(mut left) = launcher::connect(&self.0).unwrap() {
            left.sender.shutdown().unwrap();
            while left.receiver.recv().unwrap().is_some() {}
        }
        Output::of(Command::new("umount").arg("--lazy").arg(&self.0)).success();
    }
}

#[test]
fn on_a_full_disk_tasks_run_on_their_ends_arrive_and_launches_fail_until_there_is_room() {
    if !can_isolate() {
        return;
    }
    let cluster = Dev::new().option("--agents", 0).start();
    let disk = SmallDisk::mount(cluster.path("agents/node"));
    let mut agent = cluster.agent("node", &SMALL);
    let mut framework = cluster.declared_framework("full");
    for (id, code) in [("heard", 3), ("unheard", 4), ("after", 5)] {
        start(&cluster, &mut framework, id, code);
    }
    disk.fill();
    let refuse = |framework: &mut Framework, id: &str| {
        // The journal's last page may have room for a few more.
        let mut updates = (0..10)
            .map(|number| format!("{id}-{number}"))
            .map(|id| framework.run(json!({"id": id, "command": ["touch", cluster.path(&id)]})));
        let update = updates.find(|it| it["state"] != "finished").unwrap();
        assert_eq!(update["reason"], "agent_error", "{update}");
        let message = update["message"].as_str().unwrap();
        assert!(message.contains("journal") && message.contains("No space left"), "{message}");
        assert!(!cluster.path(update["task"].as_str().unwrap()).exists());
    };
    refuse(&mut framework, "refused");
    let_end(&cluster, "heard");
    assert_eq!(framework.final_update("heard")["exit_code"], 3);

    agent.stop(Signal::SIGKILL);
    let_end(&cluster, "unheard");
    let mut agent = cluster.agent("node", &SMALL);
    assert_eq!(framework.final_update("unheard")["exit_code"], 4);
    refuse(&mut framework, "refused-again");

    fs::remove_file(disk.0.join("ballast")).unwrap();
    assert_eq!(framework.run(json!({"id": "next", "command": ["true"]}))["state"], "finished");
    agent.stop(Signal::SIGKILL);
    let _agent = cluster.agent("node", &SMALL);
    let_end(&cluster, "after");
    assert_eq!(framework.final_update("after")["exit_code"], 5);
    wait_until("all to be free", || cluster.list(&["agents"])[0]["used"]["cpus"] == 0);
}

#[test]
fn after_a_reboot_tasks_are_lost_to_the_shutdown_and_only_stray_sandboxes_go() {
    let cluster = Dev::new().option("--agents", 0).start();
    let mut agent = cluster.agent("node", &SMALL);
    let mut framework = cluster.declared_framework("reboot");
    let tasks = cluster.path("agents/node/tasks");
    let folder = |update: Value| tasks.join(update["launch"].as_str().unwrap());
    let [old, recent] =
        ["old", "recent"].map(|id| folder(framework.run(json!({"id": id, "command": ["true"]}))));
    let lost = folder(start(&cluster, &mut framework, "t", 0));
    let journal = || fs::read_to_string(cluster.path("agents/node/journal")).unwrap();
    wait_until("the acknowledgements", || journal().matches("acknowledged").count() == 2);

    // No process is left, and the last folder that was made never reached the disk.
    agent.stop(Signal::SIGKILL);
    let mut left = launcher::connect(&cluster.path("agents/node")).unwrap().unwrap();
    left.sender.shutdown().unwrap();
    while left.receiver.recv().unwrap().is_some() {}
    fs::remove_dir_all(lost).unwrap();
    let stray = tasks.join("1-0-0-0");
    fs::create_dir(&stray).unwrap();
    File::open(&stray).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    edit_journal(&cluster, |text| {
        let mut lines: Vec<Value> = text.lines().map(|it| it.parse().unwrap()).collect();
        lines[0]["boot_id"] = "an earlier boot".into();
        lines.iter_mut().find_map(|it| it.get_mut("acknowledged")).unwrap()["at"] = 1.into();
        lines.iter().map(|line| format!("{line}\n")).collect()
    });

    let _agent = cluster.agent("node", &SMALL);
    let update = framework.final_update("t");
    assert_eq!((&update["state"], &update["reason"]), (&json!("lost"), &json!("machine_shutdown")));
    assert_contains(update["message"].as_str().unwrap(), "node was restarted");
    wait_until("the stray sandbox to go", || !stray.exists());
    assert!(old.exists() && recent.exists());
    assert_eq!(framework.run(json!({"id": "next", "command": ["true"]}))["state"], "finished");
}
