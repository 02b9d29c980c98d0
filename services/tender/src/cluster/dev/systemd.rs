//! Asks systemd for a cgroup of our own, since a login session's is shared with its shell.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use crate::cluster::{own_program, say};

/// Set for the process that runs in the new scope, so that it does not ask again.
const IN_SCOPE: &str = "TENDER_IN_SCOPE";

/// Replaces this process with a copy in a delegated scope. It returns if there is none to be had.
pub fn enter_own_scope() {
    // Device rules need root, so without it a scope would isolate nothing.
    let can_ask = Path::new("/run/systemd/system").is_dir() && nix::unistd::geteuid().is_root();
    if !can_ask || std::env::var_os(IN_SCOPE).is_some() {
        return;
    }
    // A refusal after the exec would end us, so a trial comes first.
    let trial = in_scope().arg("true").stdin(Stdio::null()).stderr(Stdio::null()).status();
    if trial.is_ok_and(|status| status.success()) {
        let args = std::env::args_os().skip(1);
        let error = in_scope().arg(own_program()).args(args).env(IN_SCOPE, "1").exec();
        say(format_args!("cannot run systemd-run ({error}), so we stay in this cgroup"));
    }
}

fn in_scope() -> Command {
    let mut command = Command::new("systemd-run");
    command.args(["--scope", "--quiet", "--collect", "--property=Delegate=yes", "--"]);
    command
}
