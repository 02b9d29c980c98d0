//! Starts a launcher process.

use std::fs::OpenOptions;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::absolute;
use std::process::{Command, Stdio};
use std::thread;

use tender_host::HostError;
use tender_host::cgroup::Scope;
use tender_host::error::During;

use super::client::PATIENCE;
use super::wire::{self, Startup};
use super::{Config, LauncherCommand, files};

pub(super) fn launcher(config: &Config, command: &LauncherCommand) -> Result<Startup, HostError> {
    let action = "start the launcher";
    let config = Config {
        dir: absolute(&config.dir).during_at(action, &config.dir)?,
        tasks_dir: absolute(&config.tasks_dir).during_at(action, &config.tasks_dir)?,
        ..config.clone()
    };
    // The scope stays for as long as the launcher, which may be longer than this process.
    if let Err(cause) = Scope::enter()
        && !config.allow_unisolated
    {
        return Ok(Startup::cannot_isolate(cause));
    }

    files::ensure_searchable(&config.dir)?;
    let log_path = config.log_path();
    let log = OpenOptions::new().append(true).create(true).mode(0o600).open(&log_path);
    let (mut ours, theirs) = UnixStream::pair().during(action)?;
    let mut child = Command::new(&command.program)
        .args(&command.args)
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .stderr(log.during_at(action, &log_path)?)
        .spawn()
        .during_at(action, &command.program)?;
    let reap = move || {
        if let Err(error) = child.wait() {
            eprintln!("could not wait for the launcher: {error}");
        }
    };
    thread::Builder::new().name("launcher-reaper".into()).spawn(reap).during(action)?;

    ours.set_read_timeout(Some(PATIENCE)).during(action)?;
    ours.write_all(&wire::encode(&config).during(action)?).during_at(action, &log_path)?;
    wire::read(&mut ours)
        .during_at(action, &log_path)?
        .ok_or_else(|| HostError::new(action, "it exited at once; see its log").at(&log_path))
}
