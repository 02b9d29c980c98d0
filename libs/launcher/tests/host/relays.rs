//! The process beside each task that holds its output.

use std::fs;

use nix::unistd::Pid;
use tender_launcher::Outcome;

use crate::support::{Rig, SUCCESS, is_alive, shell, sigkill, wait_until};

const AWAIT_GO: &str = "echo before; until [ -e go ]; do sleep 0.01; done";

pub fn relays(rig: &Rig) -> Vec<u32> {
    let launcher = Pid::from_raw(rig.connection.snapshot.launcher_pid as i32);
    let names = fs::read_dir("/proc").unwrap().map(|entry| entry.unwrap().file_name());
    let pids = names.filter_map(|name| name.to_str()?.parse::<u32>().ok());
    let is_relay = |pid: &u32| {
        nix::unistd::getsid(Some(Pid::from_raw(*pid as i32))) == Ok(launcher)
            && fs::read(format!("/proc/{pid}/cmdline"))
                .is_ok_and(|it| it.starts_with(b"task-relay\0"))
    };
    pids.filter(is_relay).collect()
}

/// Of the only task.
fn relay_of(rig: &Rig) -> u32 {
    wait_until("its relay has its name", || relays(rig).len() == 1);
    relays(rig)[0]
}

#[test]
fn output_is_captured_with_no_launcher_and_the_relay_then_leaves_by_itself() {
    let Some(mut rig) = Rig::start() else { return };
    rig.begin(shell("task", &format!("{AWAIT_GO}; seq 100000")));
    rig.first_line("task");
    let relay = relay_of(&rig);
    sigkill(rig.connection.snapshot.launcher_pid);
    fs::write(rig.files("task").sandbox.join("go"), "").unwrap();
    wait_until("the relay exits", || !is_alive(relay));
    assert!(rig.stdout("task").ends_with("\n100000\n"));
    rig.reconnect();
}

#[test]
fn a_task_whose_relay_is_killed_still_ends() {
    let Some(mut rig) = Rig::start() else { return };
    let pid = rig.begin(shell("task", &format!("{AWAIT_GO}; echo after")));
    rig.first_line("task");
    sigkill(relay_of(&rig));
    assert!(format!("{:?}", rig.event()).contains("its relay ended"));
    assert_eq!(fs::read_to_string(rig.files("task").folder.join("pid")).unwrap(), pid.to_string());
    fs::write(rig.files("task").sandbox.join("go"), "").unwrap();
    assert_eq!(rig.ending("task").outcome, Outcome::Signaled { signal: libc::SIGPIPE });
}

#[test]
fn a_pipe_held_outside_the_task_does_not_delay_its_end() {
    let Some(mut rig) = Rig::start() else { return };
    let pid = rig.begin(shell("task", AWAIT_GO));
    rig.first_line("task");
    let relay = relay_of(&rig);
    let _held = fs::File::create(format!("/proc/{pid}/fd/1")).unwrap();
    fs::write(rig.files("task").sandbox.join("go"), "").unwrap();
    assert_eq!(rig.ending("task").outcome, SUCCESS);
    wait_until("the relay exits", || !is_alive(relay));
}

#[test]
fn a_note_on_an_output_file_that_cannot_be_stored_is_no_loss_and_waits_for_no_reader() {
    let Some(mut rig) = Rig::start() else { return };
    let mut spec = shell("task", "echo kept");
    (spec.process.output, spec.process.live_output) = (Some("out".into()), true);
    spec.allocation.log_cap_bytes = Some(0);
    rig.launch(spec);
    let (_, ending) = rig.endings(1).pop_first().unwrap();
    assert_eq!((ending.outcome, ending.lost_output, ending.stderr_bytes), (SUCCESS, false, 0));
    assert_eq!(fs::read_to_string(rig.files("task").sandbox.join("out")).unwrap(), "kept\n");
}
