//! Getting running nats-servers to take a changed users file.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use async_nats::ConnectErrorKind;
use futures_util::future::join_all;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tender_client::Connection;

use super::nats_config::{MAIN_FILE, USERS_FILE};
use super::{Host, Setup};

const PATIENCE: Duration = Duration::from_secs(20);
const FOLLOWERS_PATIENCE: Duration = Duration::from_secs(10);
const CHECK_EVERY: Duration = Duration::from_millis(50);

impl Setup {
    /// Saves, and waits until the nats-servers treat this password as the folder now does. Returns what
    /// the operator must know of each that does not.
    pub async fn put_in_force(&mut self, nats_user: &str, password: &str) -> Result<Vec<String>> {
        self.save()?;
        let is_valid = self.state.password_of(nats_user) == Some(password);
        let connection = &self.connection()?.with_password(nats_user, password);
        let (reloaded, has_keeper, this) = (self.reload()?, self.has_keeper()?, &*self);
        let waits = self.state.hosts.iter().zip(reloaded).map(|(host, is_reloaded)| async move {
            let outcome = match (is_reloaded, has_keeper) {
                (true, _) => confirm(connection, host, is_valid, PATIENCE).await,
                (false, _) if this.is_dev() => Ok(()),
                (false, true) => confirm(connection, host, is_valid, FOLLOWERS_PATIENCE).await,
                (false, false) => Err(anyhow!("`tender keeper` is not running")),
            };
            outcome.err().map(|why| {
                format!(
                    "nats-server {host} does not have the change yet ({why:#}). It fetches that from \
                     the keeper while `tender nats-server` runs it. Otherwise copy {} to the same \
                     path there, and send it SIGHUP",
                    this.host_dir(host).join(USERS_FILE).display()
                )
            })
        });
        Ok(join_all(waits).await.into_iter().flatten().collect())
    }

    /// Reloads the nats-servers that run from this folder on this machine, and tells which those are.
    pub fn reload(&self) -> Result<Vec<bool>> {
        let reload = |host| {
            let Some(pid) = server_on(&self.host_dir(host).join(MAIN_FILE))? else {
                return Ok(false);
            };
            kill(pid, Signal::SIGHUP)
                .with_context(|| format!("cannot reload nats-server {host}"))?;
            Ok(true)
        };
        self.state.hosts.iter().map(reload).collect()
    }
}

async fn confirm(
    login: &Connection,
    host: &Host,
    is_valid: bool,
    patience: Duration,
) -> Result<()> {
    let deadline = Instant::now() + patience;
    loop {
        let is_accepted = match login.options()?.connect(format!("nats://{host}")).await {
            Ok(_) => true,
            Err(it) if it.kind() == ConnectErrorKind::AuthorizationViolation => false,
            Err(error) => return Err(error.into()),
        };
        if is_accepted == is_valid {
            return Ok(());
        }
        ensure!(Instant::now() < deadline, "{} s have passed; see its log", patience.as_secs());
        tokio::time::sleep(CHECK_EVERY).await;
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
