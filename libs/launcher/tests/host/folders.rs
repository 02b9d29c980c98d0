//! Tasks' folders: whose they are, what they hold, and their removal.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::time::Duration;

use tender_launcher::{Outcome, TaskFiles};

use crate::environment::as_nobody;
use crate::support::{KILLED, NOBODY, Rig, SUCCESS, id, open_folder, shell, wait_until};

#[test]
fn a_task_owns_its_sandbox_and_output_but_not_the_folder_around_them() {
    let Some(mut rig) = Rig::start() else { return };
    assert_eq!(rig.run(as_nobody(shell("task", "touch mine; echo ran"))).outcome, SUCCESS);
    assert_eq!(rig.stdout("task"), "ran\n");
    let files = rig.files("task");
    let access = [files.folder, files.sandbox, files.stdout, files.stderr]
        .map(|path| fs::metadata(path).map(|it| (it.uid(), it.mode() & 0o777)).unwrap());
    assert_eq!(access, [(0, 0o711), (NOBODY, 0o700), (NOBODY, 0o600), (NOBODY, 0o600)]);
}

#[test]
fn no_launch_runs_twice_even_over_an_empty_folder() {
    let Some(mut rig) = Rig::start() else { return };
    fs::create_dir_all(rig.files("once").folder).unwrap();
    assert_eq!(rig.refused(shell("once", "true")), Outcome::ExitUnknown);
    rig.connection.sender.release(id("once")).unwrap();
}

#[test]
fn a_task_that_runs_on_has_its_pid_recorded() {
    let Some(mut rig) = Rig::start() else { return };
    let pid = rig.begin(shell("task", "sleep 600")).to_string();
    let file = rig.files("task").folder.join("pid");
    wait_until("it is recorded", || fs::read_to_string(&file).is_ok_and(|text| text == pid));
    rig.kill("task", Duration::ZERO);
    assert_eq!(rig.ending("task").outcome, KILLED);
}

#[test]
fn removal_takes_whatever_a_folder_holds_and_follows_no_symlink() {
    let dir = open_folder();
    let fill = |name: &str, extra: Option<&str>| {
        let files = TaskFiles::new(dir.path().join(name));
        fs::create_dir_all(&files.sandbox).unwrap();
        for name in ["stdout", "stderr", "relay.sock"].into_iter().chain(extra) {
            fs::write(files.folder.join(name), "x").unwrap();
        }
        files
    };
    let kept = fill("kept", None);
    let link = TaskFiles::new(dir.path().join("link"));
    symlink(&kept.folder, &link.folder).unwrap();
    let linking = fill("linking", None);
    symlink(&kept.folder, linking.sandbox.join("out")).unwrap();
    let absent = TaskFiles::new(dir.path().join("absent"));
    for files in [fill("usual", None), fill("long", Some("pid")), link, linking, absent] {
        files.remove().unwrap();
    }
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
    assert_eq!(fs::read_dir(kept.folder).unwrap().count(), 4);
}
