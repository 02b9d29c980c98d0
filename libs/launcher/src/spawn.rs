//! Starts a launcher process.

use std::fs::OpenOptions;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::absolute;
use std::process::{Command, Stdio};
use std::thread;

use tender_host::StepError;
use tender_host::cgroup::Scope;
use tender_host::error::During;

use super::client::PATIENCE;
use super::wire::{self, Startup};
use super::{Config, LauncherCommand, files};

pub(super) fn launcher(config: &Config, command: &LauncherCommand) -> Result<Startup, StepError> {
    let step = "start the launcher";
    let config = Config {
        dir: absolute(&config.dir).during_at(step, &config.dir)?,
        tasks_dir: absolute(&config.tasks_dir).during_at(step, &config.tasks_dir)?,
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
    let (mut ours, theirs) = UnixStream::pair().during(step)?;
    let mut child = Command::new(&command.program)
        .args(&command.args)
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .stderr(log.during_at(step, &log_path)?)
        .spawn()
        .during_at(step, &command.program)?;
    let reap = move || {
        if let Err(error) = child.wait() {
            eprintln!("could not wait for the launcher: {error}");
        }
    };
    thread::Builder::new().name("launcher-reaper".into()).spawn(reap).during(step)?;

    ours.set_read_timeout(Some(PATIENCE)).during(step)?;
    ours.write_all(&wire::encode(&config).during(step)?).during_at(step, &log_path)?;
    wire::read(&mut ours)
        .during_at(step, &log_path)?
        .ok_or_else(|| StepError::new(step, "it exited at once; see its log").at(&log_path))
}
