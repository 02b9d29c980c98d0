//! Getting running nats-servers to take a changed users file.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use async_nats::ConnectErrorKind;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::nats_config::{MAIN_FILE, USERS_FILE};
use super::{Host, Login, Setup};

const PATIENCE: Duration = Duration::from_secs(20);
const CHECK_EVERY: Duration = Duration::from_millis(20);

impl Setup {
    /// Reloads the nats-servers that run from this folder on this machine, and waits until they treat
    /// `login` as the folder now does. Returns what the operator must do for each of the others.
    pub async fn reload(&self, login: &Login) -> Result<Vec<String>> {
        let mut chores = Vec::new();
        for host in &self.state.hosts {
            let dir = self.host_dir(host);
            let outcome = match server_on(&dir.join(MAIN_FILE))? {
                Some(pid) => {
                    self.reload_one(pid, host, login).await.map_err(|it| format!("{it:#}"))
                }
                None if self.is_dev() => continue,
                None => Err("it does not run from this folder on this machine".into()),
            };
            chores.extend(outcome.err().map(|why| {
                format!(
                    "nats-server {host} does not have the change ({why}): copy {} to the same path \
                     there, and send it SIGHUP, as `systemctl reload` does",
                    dir.join(USERS_FILE).display()
                )
            }));
        }
        Ok(chores)
    }

    async fn reload_one(&self, pid: Pid, host: &Host, login: &Login) -> Result<()> {
        kill(pid, Signal::SIGHUP).with_context(|| format!("cannot signal process {pid}"))?;
        let is_valid = self.has(&login.nats_user(), &login.password);
        let connection = self.connection()?.with_password(login.nats_user(), &login.password);
        let deadline = Instant::now() + PATIENCE;
        loop {
            let state = match connection.options()?.connect(format!("nats://{host}")).await {
                Ok(_) if is_valid => return Ok(()),
                Ok(_) => "it still accepts the old password".into(),
                Err(it) if it.kind() == ConnectErrorKind::AuthorizationViolation && !is_valid => {
                    return Ok(());
                }
                Err(error) => error.to_string(),
            };
            if Instant::now() >= deadline {
                bail!("{} s after SIGHUP: {state}; see its log", PATIENCE.as_secs());
            }
            tokio::time::sleep(CHECK_EVERY).await;
        }
    }
}

/// By its command line, since a pid file would need a folder that nats-server can write.
fn server_on(config: &Path) -> Result<Option<Pid>> {
    let identity = |path: &Path| fs::metadata(path).map(|file| (file.dev(), file.ino()));
    let wanted = identity(config).with_context(|| format!("cannot read {}", config.display()))?;
    // Processes come and go, and those of other users are closed to us.
    let processes = fs::read_dir("/proc").context("cannot list processes")?.flatten();
    Ok(processes.into_iter().find_map(|process| {
        let pid = Pid::from_raw(process.file_name().to_str()?.parse().ok()?);
        (identity(&config_of(&process.path())?).ok()? == wanted).then_some(pid)
    }))
}

fn config_of(process: &Path) -> Option<PathBuf> {
    fs::read_to_string(process.join("comm")).ok().filter(|name| name.contains("nats"))?;
    let line = fs::read(process.join("cmdline")).ok()?;
    let mut words = line.split(|&byte| byte == 0 || byte == b'=');
    words.find(|word| matches!(*word, b"-c" | b"--c" | b"-config" | b"--config"))?;
    let path = Path::new(OsStr::from_bytes(words.next()?));
    Some(match path.strip_prefix("/") {
        Ok(from_root) => process.join("root").join(from_root),
        Err(_) => process.join("cwd").join(path),
    })
}
