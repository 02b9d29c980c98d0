//! Tasks' folders: the one that is prepared ahead, what they hold, and their removal.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::PathBuf;
use std::time::Duration;

use tender_launcher::{Outcome, TaskFiles};

use crate::environment::as_nobody;
use crate::support::{KILLED, NOBODY, Rig, SUCCESS, id, open_folder, shell, wait_until};

fn prepared(rig: &Rig) -> PathBuf {
    let folder = rig.config.tasks_dir.join(".next");
    wait_until("a folder is prepared", || folder.join("stderr").exists());
    folder
}

#[test]
fn a_prepared_folder_goes_to_the_next_task_and_its_user() {
    let Some(mut rig) = Rig::start() else { return };
    let inode = fs::metadata(prepared(&rig)).unwrap().ino();
    assert_eq!(rig.run(as_nobody(shell("task", "touch mine; echo ran"))).outcome, SUCCESS);
    let files = rig.files("task");
    assert_eq!(
        (fs::metadata(&files.folder).unwrap().ino(), &*rig.stdout("task")),
        (inode, "ran\n")
    );
    let access = [files.folder, files.sandbox, files.stdout, files.stderr]
        .map(|path| fs::metadata(path).map(|it| (it.uid(), it.mode() & 0o777)).unwrap());
    assert_eq!(access, [(0, 0o711), (NOBODY, 0o700), (NOBODY, 0o600), (NOBODY, 0o600)]);

    let next = prepared(&rig);
    rig.connection.sender.shutdown().unwrap();
    wait_until("the launcher removes it", || !next.exists());
}

#[test]
fn a_prepared_folder_lets_no_launch_run_twice_even_over_an_empty_folder() {
    let Some(mut rig) = Rig::start() else { return };
    prepared(&rig);
    fs::create_dir(rig.files("once").folder).unwrap();
    assert_eq!(rig.refused(shell("once", "true")), Outcome::ExitUnknown);
    rig.connection.sender.release(id("once")).unwrap();
}

#[test]
fn a_task_runs_whatever_a_cleaner_has_taken_of_the_prepared_folder() {
    let Some(mut rig) = Rig::start() else { return };
    let folder = prepared(&rig);
    fs::remove_dir(folder.join("sandbox")).and(fs::remove_file(folder.join("stdout"))).unwrap();
    assert_eq!(rig.run(shell("part", "touch mine; echo ran")).stdout_bytes, 4);
    fs::remove_dir_all(prepared(&rig)).unwrap();
    assert_eq!(rig.run(shell("whole", "touch mine; echo ran")).stdout_bytes, 4);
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
