//! Keeps the files of a NATS host as the keeper has them. It is a child of that host's nats-server.

use std::ffi::OsString;
use std::os::unix::process::parent_id;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tender_client::Connection;
use tokio::net::TcpStream;
use tracing::{info, warn};

use super::wire::{Asker, Question, digest};
use crate::cluster::doctor::checkup::{self, Post, Role};
use crate::cluster::nats::Tether;
use crate::cluster::own_program;
use crate::cluster::setup::{Setup, nats_config};

const ASK_EVERY: Duration = Duration::from_millis(500);
const PATIENCE: Duration = Duration::from_secs(3);

/// Prepares for a nats-server with these arguments, if they name a host's folder.
pub fn start(args: &[OsString]) -> Result<()> {
    let config = args.iter().skip_while(|it| *it != "-c" && *it != "--config").nth(1);
    let dir = config.and_then(|config| Path::new(config).parent());
    let Some(dir) = dir.filter(|dir| dir.join("env").exists()) else { return Ok(()) };
    nats_config::spare_lone_store(dir)?;
    // In the cluster's own folder, whoever makes a change writes the files and reloads.
    if !Setup::exists(&dir.join("../.."))? {
        let follower = Tether::command(&own_program()).arg("follow-keeper").arg(dir).spawn();
        follower.context("cannot start to follow the keeper")?;
    }
    Ok(())
}

struct Follower {
    dir: PathBuf,
    server: Pid,
    in_force: Vec<u8>,
    is_failing: bool,
}

pub async fn run(dir: &Path) -> Result<()> {
    let (dir, server) = (dir.canonicalize()?, Pid::from_raw(parent_id() as i32));
    let own = Connection::from_env_file(&dir.join("env"))?.servers()?;
    // Until it listens, SIGHUP would end it.
    while let Some(own) = own.first()
        && TcpStream::connect((own.host(), own.port())).await.is_err()
    {
        tokio::time::sleep(ASK_EVERY).await;
    }
    let (mut follower, mut turn) =
        (Follower { dir, server, in_force: Vec::new(), is_failing: false }, 0);
    loop {
        // Each host is tried in turn, since ours has no routes while its secrets are not the others'.
        if let Err(error) = follower.follow(turn).await {
            turn += 1;
            if !std::mem::replace(&mut follower.is_failing, true) {
                warn!("this host looks for the keeper, and meanwhile misses changes: {error:#}");
            }
            tokio::time::sleep(ASK_EVERY).await;
        }
    }
}

impl Follower {
    /// Returns once the files have changed, since our own credentials are among them.
    async fn follow(&mut self, turn: usize) -> Result<()> {
        let mut connection = Connection::from_env_file(&self.dir.join("env"))?;
        let urls = Vec::from_iter(connection.url.split(',').map(String::from));
        connection.url = urls[turn % urls.len()].clone();
        let keeper = Asker::connect(&connection).await??;
        let post = Post {
            role: Role::NatsHost,
            disk: nats_config::store_of(&self.dir)?,
            ..Post::default()
        };
        tokio::select! {
            outcome = self.poll(&keeper) => outcome,
            outcome = checkup::answer(&keeper.nats, &connection, post) => outcome,
        }
    }

    async fn poll(&mut self, keeper: &Asker) -> Result<()> {
        let id = self.dir.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let question =
            Question::HostFiles { id, dir: self.dir.clone(), digest: self.in_force.clone() };
        loop {
            let text = keeper.ask(&question, PATIENCE).await?.map_err(|it| anyhow!(it))?;
            if std::mem::take(&mut self.is_failing) {
                info!("this host follows the keeper");
            }
            if !text.is_empty() {
                nats_config::write(&self.dir, &serde_json::from_str(&text)?)?;
                kill(self.server, Signal::SIGHUP).context("cannot reload nats-server")?;
                self.in_force = digest(&text);
                return Ok(());
            }
            tokio::time::sleep(ASK_EVERY).await;
        }
    }
}
