//! `tender join`.

use std::io::Read;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use async_nats::ConnectErrorKind;
use nix::unistd::geteuid;
use tender_client::Connection;

use super::token::{Token, word_for};
use super::wire::{Asker, Question};
use crate::cluster::setup::{
    DEFAULT_DIR, PRIVATE, Setup, machine_name, make_folder, write_private,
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
        held.as_ref()
            .is_none_or(|it| (&it.url, &it.inline_ca) == (&invited.url, &invited.inline_ca)),
        "this machine belongs to another cluster: to leave that, stop its services and remove {}",
        folder.display()
    );
    let keeper = Asker::connect(&invited).await?.map_err(|error| match error.kind() {
        ConnectErrorKind::AuthorizationViolation => anyhow!(
            "the token has expired, was revoked or has been used: get another from `tender invite`"
        ),
        _ => anyhow!("cannot reach the token's cluster at {}: {error}", invited.address()),
    })?;
    let question = Question::Join { name: name.clone(), held: held.and_then(|it| it.password) };
    let text = keeper.ask(&question, PATIENCE).await?.map_err(|refusal| anyhow!(refusal))?;
    make_folder(&folder, PRIVATE)?;
    write_private(&file, &text)?;
    say(format_args!("{name} has joined, and its credentials are in {}", file.display()));
    units::start(&[word_for(token.kind)], &Connection::from_env_file(&file)?, &name).await
}
