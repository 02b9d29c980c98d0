//! A launcher without root.

use std::os::unix::fs::chown;
use std::time::Duration;

use tender_host::cgroup::Isolation;
use tender_host::machine::Account;
use tender_launcher::{self as launcher, Config, ConnectError, LauncherCommand, Outcome};

use crate::endings::DAEMONIZE;
use crate::roles;
use crate::support::{KILLED, NOBODY, PATIENCE, Rig, SUCCESS, is_alive, open_folder, shell, with};

fn unprivileged(config: &Config) -> LauncherCommand {
    if !nix::unistd::geteuid().is_root() {
        return roles::command("launcher");
    }
    chown(&config.dir, Some(NOBODY), None).unwrap();
    roles::command("launcher-as-nobody")
}

pub fn start() -> Rig {
    let command = unprivileged(&Config::new(open_folder().path()));
    let allow = |config: &mut Config| {
        unprivileged(config);
        config.allow_unisolated = true;
    };
    Rig::with(command, allow).unwrap()
}

#[test]
fn it_refuses_to_start_unless_allowed() {
    let folder = open_folder();
    let config = Config { exit_with_pid: Some(std::process::id()), ..Config::new(folder.path()) };
    let error = launcher::connect_or_spawn(&config, &unprivileged(&config)).unwrap_err();
    assert!(
        matches!(&error, ConnectError::CannotIsolate { remedy, .. } if remedy.contains("as root"))
    );
}

#[test]
fn it_lists_what_it_does_not_enforce_and_never_runs_as_the_wrong_user() {
    let mut rig = start();
    let isolation = &rig.connection.snapshot.isolation;
    assert!(matches!(isolation, Isolation::Unisolated { .. }));
    let warning = isolation.warning().unwrap();
    assert!(["memory limits", "any GPU", "separate users"].iter().all(|gap| warning.contains(gap)));
    let spec =
        with(shell("root", "true"), |it| it.allocation.user = Account::by_name("root").unwrap());
    assert!(
        matches!(rig.refused(spec), Outcome::SetupFailed(error) if error.action.contains("user"))
    );
}

#[test]
fn it_kills_each_tasks_daemons_and_only_those() {
    let mut rig = start();
    rig.begin(shell("stays", &format!("{DAEMONIZE}; sleep 600")));
    let kept = rig.first_line("stays").parse().unwrap();
    assert_eq!(rig.run(shell("leaves", DAEMONIZE)).outcome, SUCCESS);
    assert!(!is_alive(rig.first_line("leaves").parse().unwrap()));
    assert!(is_alive(kept));
    rig.kill("stays", Duration::ZERO);
    assert_eq!(rig.ending("stays").outcome, KILLED);
    assert!(!is_alive(kept));

    rig.begin(shell("polite", "trap 'exit 4' TERM; echo ready; while :; do :; done"));
    rig.first_line("polite");
    rig.kill("polite", PATIENCE);
    assert_eq!(rig.ending("polite").outcome, Outcome::Exited { code: 4 });
}
