//! What a task finds when it starts.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;

use bus_schema::v1::SoftLimits;
use tender_host::machine::{self, Account};
use tender_launcher::{LaunchSpec, Outcome};

use crate::roles;
use crate::support::{NOBODY, Rig, SUCCESS, command, shell, with};

pub fn as_nobody(spec: LaunchSpec) -> LaunchSpec {
    let mut user = Account::by_name("nobody").unwrap().unwrap();
    user.groups.insert(0, 4242);
    with(spec, |it| it.allocation.user = Some(user))
}

const UNTIDY: &str = "trap '' INT USR1; ulimit -Sn 300; export SECRET=x; exec 7</etc/passwd";

#[test]
fn a_task_inherits_nothing_from_the_launcher() {
    for role in ["launcher", "launcher-on-old-kernel"] {
        let Some(mut rig) = Rig::with(roles::after(UNTIDY, role), |_| {}) else { return };
        // `cat` then waits, so that it can be looked at from outside.
        let fifo = rig.folder.path().join("fifo");
        nix::unistd::mkfifo(&fifo, nix::sys::stat::Mode::S_IRWXU).unwrap();
        let pid = rig.begin(command("task", &["cat", "/proc/self/limits", fifo.to_str().unwrap()]));
        rig.first_line("task");
        let read = |name| fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap();
        let link = |name| fs::read_link(format!("/proc/{pid}/{name}")).unwrap();

        crate::support::wait_until("only the standard descriptors are open", || {
            fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count() == 3
        });
        assert_eq!(link("fd/0"), PathBuf::from("/dev/null"));
        assert_eq!(link("cwd"), rig.files("task").sandbox);
        let environ = read("environ");
        let names: Vec<_> = environ.split(['=', '\0']).step_by(2).collect();
        assert_eq!(names, ["PATH", "TMPDIR", ""]);
        let none = "0".repeat(16);
        let status = read("status");
        for line in
            [format!("SigBlk:\t{none}"), format!("SigIgn:\t{none}"), "NoNewPrivs:\t1".into()]
        {
            assert!(status.contains(&line), "no {line:?} in {status}");
        }
        assert_eq!(read("stat").split(' ').nth(5), Some(pid.to_string().as_str()), "its session");
        let limits = read("limits");
        let open_files = limits.lines().find(|line| line.starts_with("Max open files")).unwrap();
        assert_eq!(open_files.split_whitespace().nth(3), Some("300"));
    }
}

#[test]
fn a_task_runs_as_its_user_and_owns_only_its_sandbox() {
    let Some(mut rig) = Rig::start() else { return };
    let script = "id -u; id -g; id -G; touch mine; echo reopened >> /dev/stdout; \
                  ln -sf /etc/shadow ../stderr || rm -f ../stdout || echo kept";
    assert_eq!(rig.run(as_nobody(shell("task", script))).outcome, SUCCESS);
    assert_eq!(rig.stdout("task"), "65534\n65534\n65534 4242\nreopened\nkept\n");
    let files = rig.files("task");
    let owner_and_mode =
        |path| fs::symlink_metadata(path).map(|file| (file.uid(), file.mode() & 0o777));
    assert_eq!(owner_and_mode(files.sandbox.clone()).unwrap(), (NOBODY, 0o700));
    assert_eq!(owner_and_mode(files.stderr.clone()).unwrap(), (NOBODY, 0o600));
    assert_eq!(owner_and_mode(rig.config.dir.join("launcher.sock")).unwrap(), (0, 0o600));
    files.remove().unwrap();
    assert!(!files.folder.exists());
}

#[test]
fn folders_are_entered_with_the_users_permissions() {
    let Some(mut rig) = Rig::start() else { return };
    let private = rig.folder.path().join("private");
    fs::create_dir(&private).unwrap();
    fs::set_permissions(&private, Permissions::from_mode(0o700)).unwrap();
    let spec = with(as_nobody(shell("workdir", "true")), |it| {
        it.process.workdir = Some(private.display().to_string())
    });
    let Outcome::SetupFailed(error) = rig.refused(spec) else { panic!("set-up did not fail") };
    assert_eq!(
        (error.action.as_str(), error.errno),
        ("enter the working folder", Some(libc::EACCES))
    );

    fs::set_permissions(&rig.folder, Permissions::from_mode(0o700)).unwrap();
    let outcome = rig.refused(as_nobody(shell("sandbox", "true")));
    let advice = format!("may not pass through {};", rig.folder.path().display());
    assert!(
        matches!(&outcome, Outcome::SetupFailed(error) if error.cause.contains(&advice)),
        "{outcome:?}"
    );
}

#[test]
fn the_program_is_found_on_the_tasks_own_path() {
    let Some(mut rig) = Rig::start() else { return };
    std::os::unix::fs::symlink("/bin/sh", rig.folder.path().join("tool")).unwrap();
    let mut spec = command("task", &["tool", "-c", "exit 5"]);
    spec.process.env.insert("PATH".into(), format!("/no/such:{}", rig.folder.path().display()));
    assert_eq!(rig.run(spec).outcome, Outcome::Exited { code: 5 });
}

#[test]
fn the_socket_works_in_a_deep_folder() {
    let deepen = |config: &mut tender_launcher::Config| config.dir.push("deep/".repeat(60));
    let Some(mut rig) = Rig::with(roles::command("launcher"), deepen) else { return };
    assert_eq!(rig.run(shell("task", "true")).outcome, SUCCESS);
}

#[test]
fn accounts_and_disks_are_looked_up() {
    assert_eq!(Account::by_name("no-such-account").unwrap(), None);
    assert!(Account::by_name("root").unwrap().unwrap().groups.contains(&0));
    assert_eq!(Account::current().unwrap().uid, nix::unistd::geteuid().as_raw());
    let disk = machine::disk_space(&std::env::temp_dir()).unwrap();
    assert!(disk.total_mib >= disk.available_mib && disk.total_mib > 0);
}

#[test]
fn raised_soft_limits_are_kept_and_low_ones_are_not() {
    let setup = "ulimit -n 4000; ulimit -Ss 8192; ulimit -Sc 0";
    let Some(mut rig) = Rig::with(roles::after(setup, "launcher"), |_| {}) else { return };
    let mut seen = |name, open_files, stack_bytes, processes| {
        let mut spec = command(name, &["bash", "-c", "echo $(ulimit -Sn; ulimit -Ss; ulimit -Su)"]);
        let limits = spec.process.soft_limits.insert(SoftLimits::new());
        limits.open_files = open_files;
        limits.stack_bytes = stack_bytes;
        limits.processes = processes;
        rig.run(spec);
        rig.first_line(name)
    };
    let own = seen("own", None, None, None);
    assert!(own.starts_with("4000 8192 "), "{own}");
    assert_eq!(seen("low", Some(1024), Some(1 << 20), Some(50)), own);
    assert!(seen("raised", Some(3000), Some(16 << 20), None).starts_with("3000 16384 "));
    assert!(seen("too-high", Some(u64::MAX), None, None).starts_with("4000 "));
}
