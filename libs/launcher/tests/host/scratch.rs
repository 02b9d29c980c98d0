//! A task's `/dev/shm` and `TMPDIR`, and the mounts that pass between it and the host.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tender_launcher::{Config, LaunchSpec, Neighbours};

use crate::environment::as_nobody;
use crate::roles;
use crate::support::{KILLED, NOBODY, Rig, SUCCESS, id, shell, sigkill, wait_until};

/// Makes 20,000 nested folders, none of which its owner may list or change.
const NEST: &str = "import os
for _ in range(20000):
    os.mkdir('d'); os.chdir('d'); os.chmod('..', 0o100)
open('file', 'w'); os.chmod('.', 0)";

fn neighbour(name: &str, group: &str, members: u32, script: &str) -> LaunchSpec {
    let mut spec = as_nobody(shell(name, script));
    spec.allocation.neighbours = Some(Neighbours { id: id(group), members });
    spec
}

/// Starts a task that stays, and returns its `TMPDIR`, which is not empty.
fn tmpdir_of_new(rig: &mut Rig, name: &str) -> (u32, PathBuf) {
    let pid = rig.begin(as_nobody(shell(name, "dirname $(mktemp); exec sleep 600")));
    (pid, rig.first_line(name).into())
}

fn gangs_mounts(rig: &Rig) -> usize {
    let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
    mounts.matches(rig.config.dir.to_str().unwrap()).count()
}

#[test]
fn each_task_has_a_dev_shm_that_no_other_task_and_not_the_host_sees() {
    let Some(mut rig) = Rig::start() else { return };
    let of_host = tempfile::NamedTempFile::new_in("/dev/shm").unwrap();
    let name = format!("/dev/shm/of-task-{}", std::process::id());
    rig.begin(as_nobody(shell("first", &format!("touch {name}; ls /dev/shm/*; exec sleep 600"))));
    assert_eq!(rig.first_line("first"), name);
    // With stdin, the launcher creates the process and not the relay.
    let mut second = as_nobody(shell("second", "ls -A /dev/shm"));
    second.process.stdin = true;
    assert_eq!((rig.run(second).outcome, rig.stdout("second")), (SUCCESS, String::new()));
    assert!(!Path::new(&name).exists() && of_host.path().exists());
}

#[test]
fn a_sandbox_a_working_folder_and_an_output_file_in_the_hosts_dev_shm_still_work() {
    let folder = tempfile::tempdir_in("/dev/shm").unwrap();
    let in_shm = |config: &mut Config| config.tasks_dir = folder.path().join("tasks");
    let Some(mut rig) = Rig::with(roles::command("launcher"), in_shm) else { return };
    let (workdir, sandbox) = (folder.path().join("work"), rig.files("task").sandbox);
    fs::create_dir(&workdir).unwrap();
    let mut spec = shell("task", &format!("touch here {}/there; echo done", sandbox.display()));
    spec.process.workdir = Some(workdir.join(".").display().to_string());
    spec.process.output = Some(folder.path().join("log").display().to_string());
    assert_eq!(rig.run(spec).outcome, SUCCESS);
    assert!(workdir.join("here").exists() && sandbox.join("there").exists());
    assert_eq!(fs::read_to_string(folder.path().join("log")).unwrap(), "done\n");
}

#[test]
fn neighbours_share_one_dev_shm_until_the_last_has_ended() {
    let Some(mut rig) = Rig::start() else { return };
    assert_eq!(rig.run(neighbour("a", "a", 3, "echo left > /dev/shm/word")).outcome, SUCCESS);
    rig.begin(neighbour("b", "a", 3, "cat /dev/shm/word; exec sleep 600"));
    assert_eq!(rig.first_line("b"), "left");
    let peep = format!("ls /dev/shm; ls {}/a", rig.config.dir.join("shm").display());
    let stranger = rig.run(neighbour("x", "x", 1, &peep));
    assert_eq!(stranger.stdout_bytes, 0);
    assert!(stranger.stderr_tail.contains("Permission denied"), "{stranger:?}");

    sigkill(rig.connection.snapshot.launcher_pid);
    rig.reconnect();
    assert_eq!(rig.run(neighbour("c", "a", 3, "test -s /dev/shm/word")).outcome, SUCCESS);
    assert_eq!(gangs_mounts(&rig), 1);
    rig.kill("b", Duration::ZERO);
    rig.ending("b");
    assert_eq!(gangs_mounts(&rig), 0);
}

#[test]
fn a_mount_that_the_host_makes_later_reaches_a_task_and_none_goes_back() {
    // The launcher's "host" is a namespace whose mounts are shared, as systemd makes them.
    let mut command = roles::after("mount --make-rshared /", "launcher");
    command.args.splice(0..0, ["--mount".into(), command.program.into()]);
    command.program = "unshare".into();
    let Some(mut rig) = Rig::with(command, |_| {}) else { return };
    let launcher = rig.connection.snapshot.launcher_pid;
    let [late, own] =
        ["late", "own"].map(|name| rig.folder.path().join(name).display().to_string());
    let script = format!(
        "mkdir {late} {own}; mount -t tmpfs of-task {own}; echo ready; \
         until [ -e {late}/there ]; do sleep 0.01; done"
    );
    rig.begin(shell("task", &script));
    rig.first_line("task");
    let mounts = |pid| fs::read_to_string(format!("/proc/{pid}/mounts")).unwrap();
    assert!(!mounts(launcher).contains("of-task"));
    let shm_count = |pid| mounts(pid).matches(" /dev/shm ").count();
    assert_eq!(shm_count(launcher), shm_count(std::process::id()));

    let mut on_host = std::process::Command::new("nsenter");
    on_host.args(["--mount", "--target", &launcher.to_string(), "sh", "-c"]);
    on_host.arg(format!("mount -t tmpfs late {late} && touch {late}/there"));
    assert!(on_host.status().unwrap().success());
    let ending = rig.ending("task");
    assert_eq!((ending.outcome, &*ending.stderr_tail), (SUCCESS, ""));
}

#[test]
fn a_root_launcher_that_may_not_mount_runs_no_task() {
    let Some(mut rig) = Rig::with(roles::command("launcher-without-unshare"), |_| {}) else {
        return;
    };
    let outcome = format!("{:?}", rig.refused(shell("task", "true")));
    assert!(outcome.contains("give the task its own mounts"), "{outcome}");
}

#[test]
fn tmpdir_is_short_private_and_gone_at_the_end_unless_the_task_names_its_own() {
    let Some(mut rig) = Rig::start() else { return };
    let (_, tmpdir) = tmpdir_of_new(&mut rig, "task");
    let found = fs::metadata(&tmpdir).unwrap();
    assert_eq!((found.uid(), found.mode() & 0o7777), (NOBODY, 0o700));
    assert!(tmpdir.as_os_str().len() < 30, "{tmpdir:?}");
    rig.kill("task", Duration::ZERO);
    assert_eq!(rig.ending("task").outcome, KILLED);
    assert!(!tmpdir.exists());

    let mut own = shell("own", "mktemp");
    own.process.env.insert("TMPDIR".into(), rig.folder.path().display().to_string());
    rig.run(own);
    let made = PathBuf::from(rig.first_line("own"));
    assert!(made.starts_with(rig.folder.path()) && made.exists());
}

#[test]
fn a_new_launcher_removes_the_tmpdirs_that_a_reboot_left_and_no_others() {
    let (Some(mut rig), Some(mut other)) = (Rig::start(), Rig::start()) else { return };
    let (_, of_other_agent) = tmpdir_of_new(&mut other, "task");
    let (_, of_survivor) = tmpdir_of_new(&mut rig, "survivor");
    let (_, left) = tmpdir_of_new(&mut rig, "task");
    rig.kill("task", Duration::ZERO);
    rig.ending("task");
    sigkill(rig.connection.snapshot.launcher_pid);
    // As after a reboot, it is there and its task has no cgroup.
    fs::create_dir_all(left.join("inner")).unwrap();

    rig.reconnect();
    wait_until("it is removed", || !left.exists());
    assert!(of_other_agent.exists() && of_survivor.exists());
    rig.kill("survivor", Duration::ZERO);
    rig.ending("survivor");
    assert!(!of_survivor.exists());
}

#[test]
fn deep_and_unreadable_trees_are_removed_with_or_without_root() {
    let mut rig = crate::unisolated::start();
    let script = r#"echo $TMPDIR; python3 -c "$NEST" && cd $TMPDIR && python3 -c "$NEST""#;
    let mut spec = shell("task", script);
    spec.process.env.insert("NEST".into(), NEST.into());
    assert_eq!(rig.run(spec).outcome, SUCCESS);
    let tmpdir = PathBuf::from(rig.first_line("task"));
    wait_until("the TMPDIR is removed", || !tmpdir.exists());
    rig.files("task").remove().unwrap();
    assert!(!rig.files("task").folder.exists());
}

#[test]
fn a_wide_tree_is_removed_and_nothing_that_its_links_lead_to() {
    let (kept, top) =
        (tempfile::NamedTempFile::new().unwrap(), tempfile::tempdir().unwrap().keep());
    for index in 0..1500 {
        let folder = top.join(index.to_string());
        fs::create_dir(&folder).unwrap();
        std::os::unix::fs::symlink(kept.path(), folder.join("link")).unwrap();
    }
    tender_host::remove_tree(&top).unwrap();
    assert!(!top.exists() && kept.path().exists());
}
