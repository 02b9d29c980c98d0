//! `tender join`.

use std::io::Read;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use async_nats::ConnectErrorKind;
use bus_schema::UserName;
use nix::unistd::geteuid;
use tender_client::Connection;

use super::token::{Token, word_for};
use super::wire::{Asker, Question};
use crate::cluster::setup::nats_config::{self, DEFAULT_STORE, HostFiles};
use crate::cluster::setup::{
    DEFAULT_DIR, Kind, PRIVATE, Setup, hostname, link_short_name, machine_name, make_folder,
    write_private,
};
use crate::cluster::{say, units};

/// Machines that join together are served one after another.
const PATIENCE: Duration = Duration::from_secs(600);
const MAX_TOKEN_BYTES: u64 = 64 * 1024;

#[derive(clap::Args)]
pub struct Options {
    /// From `tender invite`, or - to read it from stdin, where other accounts cannot see it
    token: String,
}

pub async fn run(Options { mut token }: Options) -> Result<()> {
    if token == "-" {
        token.clear();
        let read = std::io::stdin().take(MAX_TOKEN_BYTES).read_to_string(&mut token);
        read.context("cannot read the token")?;
    }
    let (token, name): (Token, _) = (token.parse()?, machine_name()?);
    ensure!(geteuid().is_root(), "run this as root, since it writes to {DEFAULT_DIR}");
    ensure!(
        !Setup::exists(Path::new(DEFAULT_DIR))?,
        "this is a head node: to run jobs here too, use `tender init --agent {name} --start`"
    );
    let (folder, invited) = (token.kind.unit_folder(&name), token.connection());
    let file = folder.join("env");
    let held = file.exists().then(|| Connection::from_env_file(&file)).transpose()?;
    ensure!(
        held.as_ref().is_none_or(|it| is_same_cluster(it, &invited)),
        "this machine has credentials of another cluster, or from before a rotation: to give them up, \
         stop its services and remove {}",
        folder.display()
    );
    let keeper = Asker::connect(&invited).await?.map_err(|error| match error.kind() {
        ConnectErrorKind::AuthorizationViolation => anyhow!(
            "the token has expired, was revoked or has been used: get another from `tender invite`"
        ),
        _ => anyhow!("cannot reach the token's cluster at {}: {error}", invited.address()),
    })?;
    if token.kind == Kind::NatsHost {
        return join_nats(&keeper, &name).await;
    }
    let question = Question::Join { name: name.clone(), held: held.and_then(|it| it.password) };
    let text = keeper.ask(&question, PATIENCE).await?.map_err(|refusal| anyhow!(refusal))?;
    make_folder(&folder, PRIVATE)?;
    write_private(&file, &text)?;
    say(format_args!("{name} has joined, and its credentials are in {}", file.display()));
    units::start(&[word_for(token.kind)], &Connection::from_env_file(&file)?, &name).await
}

/// A machine that was away may have missed new hosts or a new authority.
fn is_same_cluster(held: &Connection, invited: &Connection) -> bool {
    let overlap = |a: &str, b: &str| a.split(',').any(|it| b.split(',').any(|other| it == other));
    match (&held.inline_ca, &invited.inline_ca) {
        (Some(held), Some(invited)) => overlap(held, invited),
        _ => overlap(&held.url, &invited.url),
    }
}

async fn join_nats(keeper: &Asker, name: &UserName) -> Result<()> {
    let answer = keeper.ask(&Question::JoinNats { hostname: hostname()? }, PATIENCE).await?;
    let (id, files): (String, HostFiles) =
        serde_json::from_str(&answer.map_err(|refusal| anyhow!(refusal))?)?;
    let folder = Kind::NatsHost.unit_folder(name).with_file_name(&id);
    nats_config::write(&folder, &files)?;
    nats_config::begin_local(&folder, &Path::new(DEFAULT_STORE).join(id))?;
    link_short_name(&folder)?;
    say(format_args!(
        "{name} has joined. If the cluster has one NATS host, run `sudo tender grow` on the head \
         node once two have joined"
    ));
    units::start(&["nats"], &Connection::from_env_file(&folder.join("env"))?, name).await
}
