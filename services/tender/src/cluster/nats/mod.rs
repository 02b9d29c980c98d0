//! The nats-server of `tender dev`.

mod program;
mod tether;

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde::Deserialize;
use tokio::process::{Child, Command};
use tracing::warn;

pub use program::{INSTALL, exec, fetch, find, find_or_fetch, require_version};
pub use tether::Tether;

const START_PATIENCE: Duration = Duration::from_secs(120);
const STOP_PATIENCE: Duration = Duration::from_secs(10);
const START_CHECK: Duration = Duration::from_millis(5);

/// It listens on loopback, and does not outlive the thread that started it.
pub struct NatsServer {
    program: PathBuf,
    dir: PathBuf,
    port: u16,
    child: Child,
}

impl NatsServer {
    /// `dir` holds its configuration, and gets its data. Port 0 picks a free one.
    pub async fn start(program: PathBuf, dir: PathBuf, port: u16) -> Result<Self> {
        let (child, port) = launch(&program, &dir, port).await?;
        Ok(Self { program, dir, port, child })
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// Starts it again whenever it dies. It returns only an error.
    pub async fn supervise(&mut self) -> Result<()> {
        loop {
            let status = self.child.wait().await.context("cannot wait for nats-server")?;
            warn!("nats-server has ended with {status}, and is being started again");
            // One that dies as soon as it is up must not make us spin.
            tokio::time::sleep(Duration::from_millis(500)).await;
            (self.child, _) = launch(&self.program, &self.dir, self.port).await?;
        }
    }

    pub async fn stop(mut self) -> Result<()> {
        let Some(pid) = self.child.id() else { return Ok(()) };
        kill(Pid::from_raw(pid as i32), Signal::SIGINT).context("cannot stop nats-server")?;
        match tokio::time::timeout(STOP_PATIENCE, self.child.wait()).await {
            Ok(waited) => waited.map(drop).context("cannot wait for nats-server"),
            Err(_) => self.child.kill().await.context("cannot kill nats-server"),
        }
    }
}

async fn launch(program: &Path, dir: &Path, port: u16) -> Result<(Child, u16)> {
    let log = dir.join("log");
    if let Some(stale) = ports_file(dir)? {
        fs::remove_file(&stale).with_context(|| format!("cannot remove {}", stale.display()))?;
    }
    let port = if port == 0 { "-1".to_owned() } else { port.to_string() };
    let mut child = Command::from(Tether::command(program))
        .args(["--addr", &Ipv4Addr::LOCALHOST.to_string(), "--port", &port])
        .args(["--config", "nats.conf", "--ports_file_dir", "."])
        .current_dir(dir)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(File::create(&log).with_context(|| format!("cannot create {}", log.display()))?)
        // A Ctrl-C must not take it away before the rest has stopped.
        .process_group(0)
        .kill_on_drop(true)
        .spawn()
        .context("cannot start nats-server")?;
    let deadline = Instant::now() + START_PATIENCE;
    loop {
        if let Some(port) = ports_file(dir)?.as_deref().and_then(client_port) {
            return Ok((child, port));
        }
        if let Some(status) = child.try_wait().context("cannot wait for nats-server")? {
            let said = fs::read_to_string(&log).unwrap_or_else(|error| error.to_string());
            let last = said.lines().last().unwrap_or("it said nothing");
            bail!("{} ended with {status}: {last}", program.display());
        }
        ensure!(Instant::now() < deadline, "nats-server did not come up: see {}", log.display());
        tokio::time::sleep(START_CHECK).await;
    }
}

/// nats-server writes one, named after its pid, once it listens.
fn ports_file(dir: &Path) -> Result<Option<PathBuf>> {
    for entry in fs::read_dir(dir).with_context(|| format!("cannot list {}", dir.display()))? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "ports") {
            return Ok(Some(path));
        }
    }
    Ok(None)
}

/// `None` while the file is still being written.
fn client_port(ports_file: &Path) -> Option<u16> {
    #[derive(Deserialize)]
    struct Ports {
        nats: Vec<String>,
    }
    let ports: Ports = serde_json::from_slice(&fs::read(ports_file).ok()?).ok()?;
    ports.nats.first()?.rsplit_once(':')?.1.parse().ok()
}
