//! Has runc create the container, and keeps only its mount namespace.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};

use nix::sys::prctl;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;
use tender_host::HostError;
use tender_host::error::{Action, Concern, During};

use crate::files::read_tail;

const ACTION: Action = Concern::Container.action("create the container");

pub(super) fn create(runtime: &Path, bundle: &Path) -> Result<File, HostError> {
    // The runtime leaves a process that waits to be started, and it must come to us.
    let was_subreaper = prctl::get_child_subreaper().during(ACTION)?;
    prctl::set_child_subreaper(true).during(ACTION)?;
    let waiting = run(runtime, bundle)?;
    let path = format!("/proc/{waiting}/ns/mnt");
    let namespace = File::open(&path).during_at(ACTION, &path)?;
    kill(waiting, Signal::SIGKILL).and_then(|()| waitpid(waiting, None)).during(ACTION)?;
    prctl::set_child_subreaper(was_subreaper).during(ACTION)?;
    Ok(namespace)
}

fn run(runtime: &Path, bundle: &Path) -> Result<Pid, HostError> {
    let (log_path, pid_path) = (bundle.join("runtime.log"), bundle.join("runtime.pid"));
    let log = File::options().read(true).append(true).create_new(true).open(&log_path);
    let log = log.during_at(ACTION, &log_path)?;
    let mut command = Command::new(runtime);
    // `--rootless` has it go on without cgroups of its own.
    command.args(["--rootless=true", "--root"]).arg(bundle.join("state"));
    command.args(["create", "--no-new-keyring", "--bundle"]).arg(bundle);
    // It names its cgroup after this, and must find none.
    command.arg("--pid-file").arg(&pid_path).arg(format!("tender-{}", std::process::id()));
    command.env_clear().stdin(Stdio::null());
    command.stdout(log.try_clone().during(ACTION)?).stderr(log.try_clone().during(ACTION)?);
    let status = command.status().during_at(ACTION, runtime)?;
    if !status.success() {
        let said = read_tail(&log).during_at(ACTION, &log_path)?;
        let said = String::from_utf8_lossy(&said);
        let last = said.lines().next_back().unwrap_or_default();
        return Err(HostError::new(ACTION, format!("runc ended with {status}: {last}")));
    }
    let pid = fs::read_to_string(&pid_path).during_at(ACTION, &pid_path)?;
    let pid = pid.trim().parse().ok().filter(|&pid| pid > 1);
    pid.map(Pid::from_raw).ok_or_else(|| HostError::new(ACTION, "runc named no process"))
}
