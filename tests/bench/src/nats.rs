//! A private nats-server, and the bare round trip that other costs are compared with.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use futures_util::StreamExt;
use tempfile::TempDir;
use tokio::sync::oneshot;

use crate::daemon::Daemon;
use crate::runtime;

const ECHO: &str = "echo";

/// This release of nats-server, from the tests' tools.
pub fn program(release: &str) -> PathBuf {
    let unpacked = Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/test-tools/nats"));
    unpacked.join(release).join("nats-server")
}

pub struct Nats {
    pub daemon: Daemon,
    pub url: String,
    pub dir: TempDir,
}

impl Nats {
    /// It listens on loopback, with JetStream in a temporary folder.
    pub fn start() -> Result<Self> {
        let dir = tempfile::tempdir()?;
        let named = std::env::var_os("TENDER_NATS_SERVER").map(PathBuf::from);
        let mut command = Command::new(named.unwrap_or(program("2.10")));
        let settings = dir.path().join("nats.conf");
        std::fs::write(&settings, "jetstream { sync_interval: always }\n")?;
        command.arg("--config").arg(settings);
        command.args(["--addr", "127.0.0.1", "--port", "-1", "--jetstream", "--store_dir"]);
        let mut daemon = Daemon::start(command.arg(dir.path()), &dir.path().join("nats.log"))?;
        let url = format!("nats://{}", daemon.says("Listening for client connections on ")?);
        daemon.says("Server is ready")?;
        Ok(Self { daemon, url, dir })
    }

    /// The mean time of `count` empty requests, one after another, that a second connection answers.
    pub fn round_trip(&self, count: u32) -> Result<Duration> {
        let ((ready, is_ready), (done, is_done)) = (oneshot::channel(), oneshot::channel::<()>());
        std::thread::scope(|scope| {
            let echo = scope.spawn(|| {
                runtime()?.block_on(async {
                    tokio::select! { ended = self.echo(ready) => ended, _ = is_done => Ok(()) }
                })
            });
            let mean = runtime().and_then(|runtime| runtime.block_on(self.ask(is_ready, count)));
            drop(done);
            echo.join().map_err(|_| anyhow!("the echo has panicked"))?.and(mean)
        })
    }

    async fn echo(&self, ready: oneshot::Sender<()>) -> Result<()> {
        let client = async_nats::connect(&self.url).await?;
        let mut requests = client.subscribe(ECHO).await?;
        // Hearing itself shows that the server knows the subscription.
        client.publish(ECHO, "".into()).await?;
        requests.next().await;
        ready.send(()).map_err(|()| anyhow!("nobody waits for the echo"))?;
        while let Some(request) = requests.next().await {
            client.publish(request.reply.context("no reply subject")?, request.payload).await?;
        }
        Ok(())
    }

    async fn ask(&self, is_ready: oneshot::Receiver<()>, count: u32) -> Result<Duration> {
        let client = async_nats::connect(&self.url).await?;
        is_ready.await?;
        client.request(ECHO, "".into()).await?;
        let began = Instant::now();
        for _ in 0..count {
            client.request(ECHO, "".into()).await?;
        }
        Ok(began.elapsed() / count.max(1))
    }
}
