//! Keeps the users of a NATS host as the keeper has them. It is a child of that host's nats-server.

use std::ffi::OsString;
use std::os::unix::process::parent_id;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tender_client::Connection;
use tracing::{info, warn};

use super::wire::{Asker, Question, digest};
use crate::cluster::nats::Tether;
use crate::cluster::own_program;
use crate::cluster::setup::{Setup, USERS_FILE, write_private};

const ASK_EVERY: Duration = Duration::from_millis(500);
const PATIENCE: Duration = Duration::from_secs(5);

/// If these arguments of nats-server name a copy of a host's folder. In the cluster's own folder,
/// whoever makes a change writes the file and reloads.
pub fn start(args: &[OsString]) -> Result<()> {
    let config = args.iter().skip_while(|it| *it != "-c" && *it != "--config").nth(1);
    let Some(dir) = config.and_then(|config| Path::new(config).parent()) else { return Ok(()) };
    if dir.join("env").exists() && !Setup::exists(&dir.join("../.."))? {
        let follower = Tether::command(&own_program()).arg("follow-keeper").arg(dir).spawn();
        follower.context("cannot start to follow the keeper")?;
    }
    Ok(())
}

pub async fn run(dir: &Path) -> Result<()> {
    let server = Pid::from_raw(parent_id() as i32);
    let keeper = Asker::connect_patiently(&Connection::from_env_file(&dir.join("env"))?).await?;
    let (mut in_force, mut was_failing) = (Vec::new(), false);
    loop {
        let mut follow = async || {
            let question = Question::Users { digest: in_force.clone() };
            let text = keeper.ask(&question, PATIENCE).await?.map_err(|it| anyhow!(it))?;
            if !text.is_empty() {
                write_private(&dir.join(USERS_FILE), &text)?;
                kill(server, Signal::SIGHUP).context("cannot reload nats-server")?;
                in_force = digest(&text);
            }
            anyhow::Ok(())
        };
        let outcome = follow().await;
        match (std::mem::replace(&mut was_failing, outcome.is_err()), outcome) {
            (false, Err(error)) => warn!("this host misses changes of logins: {error:#}"),
            (true, Ok(())) => info!("this host follows the keeper again"),
            _ => {}
        }
        tokio::time::sleep(ASK_EVERY).await;
    }
}
