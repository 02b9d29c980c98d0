//! What we ask of systemd: cgroups of our own, and whether the machine is going down.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;
use tender_host::cgroup::Scope;
use tender_launcher::LauncherCommand;

use super::nats::Tether;
use super::{own_program, say};

/// Set for the process that runs in the new scope, so that it does not ask again.
const IN_SCOPE: &str = "TENDER_IN_SCOPE";
/// Tender shares the machine's threads out itself. systemd's default would cap all tasks at 15%.
const SCOPE: [&str; 5] =
    ["--scope", "--quiet", "--collect", "--property=Delegate=yes", "--property=TasksMax=infinity"];
/// What a task may need to save its work. systemd stops these only once the tasks have gone.
const NEEDED_BY_TASKS: &str = "local-fs.target remote-fs.target autofs.service network.target \
    network-online.target nss-user-lookup.target nvidia-persistenced.service \
    nvidia-fabricmanager.service";

pub fn is_running() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

/// systemd sends the same SIGTERM for a restart of the unit as for a reboot, so it has to be asked.
pub async fn is_machine_stopping() -> bool {
    if !is_running() {
        return false;
    }
    match tokio::process::Command::new("systemctl").arg("is-system-running").output().await {
        Ok(answer) => answer.stdout.trim_ascii() == b"stopping",
        Err(error) => {
            tracing::warn!(%error, "cannot ask systemctl whether the machine is going down");
            false
        }
    }
}

/// If we share our cgroup, as with a login's shell, replaces this process with a copy in a delegated
/// scope. It returns if there is none to be had, and the launcher then says what cannot be enforced.
pub fn enter_own_scope() {
    // Within a task, a new scope would be outside the task's limits.
    let must_stay = [IN_SCOPE, "TENDER_TASK_ID"].iter().any(|it| std::env::var_os(it).is_some());
    if must_stay || !is_running() || !Scope::is_shared().is_ok_and(|shared| shared) {
        return;
    }
    // A refusal after the exec would end us, so a trial comes first.
    let trial = in_scope().arg("true").stdin(Stdio::null()).stderr(Stdio::null()).status();
    if trial.is_ok_and(|status| status.success()) {
        let error = hold_login().err().unwrap_or_else(|| {
            let args = std::env::args_os().skip(1);
            in_scope().arg(own_program()).args(args).env(IN_SCOPE, "1").exec()
        });
        say(format_args!("cannot move to a systemd scope ({error}), so we stay in this cgroup"));
    }
}

/// The same for an agent that root started by hand. One that is part of a service must stop with it.
pub fn enter_own_scope_from_login() {
    if geteuid().is_root() && own_unit().is_ok_and(|unit| unit.ends_with(".scope")) {
        enter_own_scope();
    }
}

fn in_scope() -> Command {
    let mut command = Command::new("systemd-run");
    command.args((!geteuid().is_root()).then_some("--user")).args(SCOPE).arg("--");
    command
}

/// A user's scopes are stopped once no process is left in any of their logins. So that `nohup` works,
/// one stays behind for as long as we live.
fn hold_login() -> std::io::Result<()> {
    if !geteuid().is_root() {
        let mut sleep = Tether::command(Path::new("sleep"));
        sleep.arg("infinity").stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        sleep.process_group(0).spawn()?;
    }
    Ok(())
}

/// On cgroup v2, systemd cannot start a unit again while tasks' cgroups are left beneath it.
///
/// A shutdown runs the start-up order backwards: first the agent, which gives each task its grace, then
/// this scope, and then what tasks need.
pub fn in_launcher_scope(launcher: LauncherCommand) -> Result<LauncherCommand> {
    ensure!(is_running(), "--launcher-scope needs systemd, which does not run here: leave it out");
    let properties = [
        format!("Before={}", own_unit()?),
        format!("After={NEEDED_BY_TASKS} {}", optional_mounts()?),
        // Between SIGTERM and SIGKILL, for tasks that no agent has ended.
        "TimeoutStopSec=90s".into(),
        // tender.slice has as much, to hand on to the launcher and the relays.
        "MemoryMin=128M".into(),
    ];
    let properties = properties.map(|property| format!("--property={property}").into());
    let names = ["--slice=tender.slice", "--description=Tender launcher and tasks", "--"];
    let args = SCOPE.map(Into::into).into_iter().chain(properties).chain(names.map(Into::into));
    let args = args.chain([launcher.program.into_os_string()]).chain(launcher.args).collect();
    Ok(LauncherCommand { program: "systemd-run".into(), args })
}

/// File systems with `nofail` are wanted by their target, but are not ordered before it.
fn optional_mounts() -> Result<String> {
    let mut show = Command::new("systemctl");
    show.args(["show", "--value", "--property=Wants", "local-fs.target", "remote-fs.target"]);
    let shown = show.stderr(Stdio::inherit()).output().context("cannot run systemctl")?;
    ensure!(shown.status.success(), "systemctl could not list the machine's file systems");
    Ok(String::from_utf8_lossy(&shown.stdout).replace('\n', " "))
}

fn own_unit() -> Result<String> {
    let cgroups = std::fs::read_to_string("/proc/self/cgroup").context("cannot find our cgroup")?;
    let unit = unit_in(&cgroups).context("this process is in none of systemd's units")?;
    Ok(unit.into())
}

/// The last line is that of cgroup v2, or else of systemd's own v1 hierarchy.
fn unit_in(cgroups: &str) -> Option<&str> {
    let is_unit = |name: &&str| name.ends_with(".service") || name.ends_with(".scope");
    cgroups.lines().last()?.rsplit('/').find(is_unit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_unit_is_the_innermost_one() {
        let unit = unit_in("1:pids:/\n0::/system.slice/gpu-agent.service/tender.self\n");
        assert_eq!(unit, Some("gpu-agent.service"));
        let unit = unit_in("0::/user.slice/user@1000.service/app.slice/terminal.scope\n");
        assert_eq!(unit, Some("terminal.scope"));
        assert_eq!(unit_in("0::/\n"), None);
    }
}
