//! Whether a launcher can confine tasks here, found out by starting one.

use std::env::temp_dir;
use std::path::{Path, PathBuf};

use nix::sys::statvfs::{FsFlags, statvfs};
use tender_host::HostError;
use tender_host::cgroup::{self, DeviceControl, Isolation, Layout, Scope};
use tender_host::error::During;
use tender_launcher::{self as launcher, Config, ConnectError, LauncherCommand};

use super::Check;
use super::probes::Prober;

const LAYOUT: &str = "cgroup layout";
const DELEGATION: &str = "cgroup delegation";
const LAUNCHER: &str = "launcher";

pub(super) fn examine(command: &LauncherCommand, device_control: DeviceControl) -> Vec<Check> {
    let mount = "mount /proc, and cgroup2 on /sys/fs/cgroup";
    let mut checks = match Layout::detect() {
        Ok(layout) if layout == Layout::default() => {
            return vec![Check::failure(LAYOUT, "no cgroup filesystem is mounted", mount)];
        }
        Ok(layout) => vec![Check::ok(LAYOUT, layout.describe())],
        Err(error) => return vec![Check::failure(LAYOUT, error, mount)],
    };
    match Scope::enter() {
        Ok(scope) => {
            let results =
                [in_temporary_folder(command, device_control, &mut checks), scope.leave()];
            let remedy = "check that TMPDIR is writable and /bin/sh exists, then run this again";
            let errors = results.into_iter().filter_map(Result::err);
            checks.extend(errors.map(|error| Check::failure(LAUNCHER, error, remedy)));
        }
        Err(error) => checks.push(Check::failure(DELEGATION, error, cgroup::remedy())),
    }
    checks
}

fn in_temporary_folder(
    command: &LauncherCommand,
    device_control: DeviceControl,
    checks: &mut Vec<Check>,
) -> Result<(), HostError> {
    let action = "use a temporary folder";
    // The device probe needs working device nodes, and /tmp is often mounted nodev.
    let has_devices =
        |dir: &PathBuf| statvfs(dir).is_ok_and(|fs| !fs.flags().contains(FsFlags::ST_NODEV));
    let parent =
        [temp_dir(), "/var/tmp".into()].into_iter().find(has_devices).unwrap_or_else(temp_dir);
    let folder = tempfile::Builder::new().prefix("tender-doctor-").tempdir_in(&parent);
    let folder = folder.during_at(action, &parent)?;
    with_launcher(folder.path(), command, device_control, checks)?;
    folder.close().during(action)
}

fn with_launcher(
    dir: &Path,
    command: &LauncherCommand,
    device_control: DeviceControl,
    checks: &mut Vec<Check>,
) -> Result<(), HostError> {
    let exit_with_pid = Some(std::process::id());
    let config = Config { device_control, exit_with_pid, ..Config::new(dir) };
    let connection = match launcher::connect_or_spawn(&config, command) {
        Ok(connection) => connection,
        Err(ConnectError::Failed(error)) => return Err(error),
        Err(ConnectError::CannotIsolate { cause, remedy }) => {
            checks.push(Check::failure(DELEGATION, cause, remedy));
            return Ok(());
        }
    };
    if let Isolation::Enforced { devices, caveats, .. } = &connection.snapshot.isolation {
        let mechanism =
            if *devices == DeviceControl::V1Rules { "v1 rules" } else { "a BPF filter" };
        let detail = format!("Tender can create cgroups, and denies devices with {mechanism}");
        checks.push(Check::ok(DELEGATION, detail));
        let remedy = "change the kernel's settings, or accept the gap";
        checks.extend(caveats.iter().map(|caveat| Check::warning(DELEGATION, caveat, remedy)));
    }
    let mut prober = Prober::new(connection, dir)?;
    let probed = prober.run_all(checks);
    probed.and(prober.stop())
}
