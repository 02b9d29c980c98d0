//! The runtime against a real nats-server.

#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "this is all test code")]

mod bus;
mod lease;
mod store;

use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use async_nats::ConnectOptions;
use tempfile::TempDir;
use tender_runtime::{Bus, ServerContext};

const PATIENCE: Duration = Duration::from_secs(60);

struct Nats {
    child: Child,
    dir: TempDir,
}

impl Nats {
    fn start() -> Self {
        let dir = tempfile::tempdir().unwrap();
        Self { child: Self::spawn(&dir), dir }
    }

    fn crash_and_restart(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
        std::fs::remove_file(self.ports_file().unwrap()).unwrap();
        self.child = Self::spawn(&self.dir);
    }

    fn spawn(dir: &TempDir) -> Child {
        let in_sbin = Some(PathBuf::from("/usr/sbin/nats-server")).filter(|path| path.exists());
        let named = std::env::var_os("TENDER_NATS_SERVER").map(PathBuf::from);
        Command::new(named.or(in_sbin).unwrap_or_else(|| "nats-server".into()))
            .args(["--addr", "127.0.0.1", "--port", "-1", "--jetstream"])
            .args(["--store_dir", ".", "--ports_file_dir", "."])
            .current_dir(dir)
            .stderr(Stdio::null())
            .spawn()
            .expect("these tests need nats-server")
    }

    fn ports_file(&self) -> Option<PathBuf> {
        let mut files = std::fs::read_dir(&self.dir).unwrap().map(|entry| entry.unwrap().path());
        files.find(|path| path.extension().is_some_and(|it| it == "ports"))
    }

    fn url(&self) -> Option<String> {
        let ports = self.ports_file()?;
        let ports: serde_json::Value = serde_json::from_slice(&std::fs::read(ports).ok()?).ok()?;
        ports["nats"][0].as_str().map(String::from)
    }

    /// A connection of its own.
    async fn context(&self) -> ServerContext {
        let url = soon(async {
            loop {
                match self.url() {
                    Some(url) => return url,
                    None => tokio::time::sleep(Duration::from_millis(10)).await,
                }
            }
        });
        let bus = Bus::connect(ConnectOptions::new(), url.await).await.unwrap();
        ServerContext::open(bus, 1).await.unwrap()
    }
}

impl Drop for Nats {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.expect("it did not happen in time")
}

fn with_nats(test: impl AsyncFnOnce(&mut Nats)) {
    let mut nats = Nats::start();
    actix::System::new().block_on(test(&mut nats));
}
