//! Getting running nats-servers to take their changed files.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use async_nats::ConnectErrorKind;
use bus_schema::internal::with_generation;
use futures_util::future::join_all;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tender_client::{Connection, dial};

use super::nats_config::MAIN_FILE;
use super::{Host, NATS_HOSTS_LOGIN, Setup};

const PATIENCE: Duration = Duration::from_secs(20);
const FOLLOWERS_PATIENCE: Duration = Duration::from_secs(10);
const CHECK_EVERY: Duration = Duration::from_millis(50);

impl Setup {
    /// Saves, and waits until the nats-servers treat this password as the folder now does. Returns what
    /// the operator must know of each that does not.
    pub async fn put_in_force(&mut self, login: &str, password: &str) -> Result<Vec<String>> {
        self.save()?;
        self.await_hosts(&self.probe(&self.state.nats_name(login), password)).await
    }

    /// A way to try a password, which trusts the authorities that there are now.
    pub fn probe(&self, nats_user: &str, password: &str) -> Connection {
        let mut probe = Connection::new(self.state.url()).with_password(nats_user, password);
        probe.inline_ca = Some(self.state.inline_ca()).filter(|it| !it.is_empty());
        probe
    }

    /// With the password that the NATS hosts share, which is the old one during a rotation if `is_old`.
    pub fn hosts_probe(&self, is_old: bool) -> Connection {
        let state = &self.state;
        let old = state.old_password(&state.route_password).filter(|_| is_old);
        let generation = state.generation.saturating_sub(old.is_some().into());
        self.probe(
            &with_generation(NATS_HOSTS_LOGIN, generation),
            old.unwrap_or(&state.route_password),
        )
    }

    /// As [`Self::put_in_force`], for what is saved already.
    pub async fn await_hosts(&self, connection: &Connection) -> Result<Vec<String>> {
        let taken = connection.nats_user.as_ref().and_then(|user| self.state.password_of(user));
        let is_valid = taken == connection.password.as_deref();
        let (reloaded, has_keeper) = (self.reload()?, self.has_keeper()?);
        let waits = self.state.all_hosts().zip(reloaded).map(|(host, is_reloaded)| async move {
            let outcome = match (is_reloaded, has_keeper) {
                (true, _) => confirm(connection, host, is_valid, PATIENCE).await,
                (false, _) if self.is_dev() => Ok(()),
                (false, true) => confirm(connection, host, is_valid, FOLLOWERS_PATIENCE).await,
                (false, false) => Err(anyhow!("`tender keeper` is not running")),
            };
            outcome.err().map(|why| {
                format!(
                    "nats-server {host} does not have the change yet ({why:#}). It fetches that from \
                     the keeper while `tender nats-server` runs it. Otherwise copy {} to the same \
                     path there, and send it SIGHUP",
                    self.host_dir(host).display()
                )
            })
        });
        Ok(join_all(waits).await.into_iter().flatten().collect())
    }

    /// Reloads the nats-servers that run from this folder on this machine, and tells which those are.
    pub fn reload(&self) -> Result<Vec<bool>> {
        let reload = |host| {
            let Some(pid) = self.process_of(host)? else { return Ok(false) };
            kill(pid, Signal::SIGHUP)
                .with_context(|| format!("cannot reload nats-server {host}"))?;
            Ok(true)
        };
        self.state.all_hosts().map(reload).collect()
    }

    /// That host's nats-server, if it runs from this folder on this machine.
    pub fn process_of(&self, host: &Host) -> Result<Option<Pid>> {
        server_on(&self.host_dir(host).join(MAIN_FILE))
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
        let is_accepted = match dial(login.options()?, &[format!("nats://{host}").parse()?]).await {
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
