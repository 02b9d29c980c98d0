//! `tender invite`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bus_schema::{Seconds, quote};
use tender_cli::moments::{now_ms, written};
use tender_cli::terminal::print;

use super::token::{Token, word_for};
use crate::cluster::say;
use crate::cluster::setup::{DEFAULT_DIR, INVITE_PREFIX, Kind, Setup, make_stdout_private};

const LONGEST: Seconds = Seconds::new(365 * 86_400);

#[derive(clap::Args)]
pub struct Options {
    /// For one machine that runs a Tender server, instead of many agents
    #[arg(long, group = "what")]
    server: bool,
    /// For one login node, on which people need no credentials
    #[arg(long, group = "what")]
    login: bool,
    /// For one NATS host: two of them join a lone one, and then `tender grow` moves the data
    #[arg(long, group = "what")]
    nats: bool,
    /// How long the token can be used
    #[arg(long, value_name = "TIME", default_value = "1d", value_parser = tender_cli::values::duration)]
    valid: Seconds,
    /// List the tokens, and the machines that have joined by them
    #[arg(long, group = "what")]
    list: bool,
    /// Take a token back. Machines that have joined stay
    #[arg(long, value_name = "ID", group = "what")]
    revoke: Option<String>,
    /// The folder of `tender init`
    #[arg(long, value_name = "D", default_value = DEFAULT_DIR)]
    dir: PathBuf,
}

pub async fn run(options: Options) -> Result<()> {
    let mut setup = Setup::open(&options.dir)?;
    if options.list {
        return list(&setup).await;
    }
    if let Some(id) = options.revoke {
        let unknown =
            || format!("there is no token {}: `tender invite --list` shows them", quote(&id));
        let invite = setup.state.invites.remove(&id).with_context(unknown)?;
        put_in_force(&mut setup, &id, &invite.password).await?;
        say(format_args!("token {id} is revoked"));
        return Ok(());
    }
    setup.require_keeper()?;
    ensure!(options.valid <= LONGEST, "--valid: a token lasts at most a year");
    let kind = match options {
        Options { server: true, .. } => Kind::Server,
        Options { login: true, .. } => Kind::LoginNode,
        Options { nats: true, .. } => Kind::NatsHost,
        _ => Kind::Agent,
    };
    make_stdout_private()?;
    let expires_ms = now_ms() + options.valid.as_millis();
    let (id, password) = setup.state.invite(kind, expires_ms)?;
    put_in_force(&mut setup, &id, &password).await?;
    let whom = match kind {
        Kind::Server => "one server",
        Kind::LoginNode => "one login node",
        Kind::NatsHost => "one NATS host",
        _ => "agents",
    };
    say(format_args!(
        "token {id} lets {whom} join until {}, by `sudo tender join TOKEN`. Keep it secret",
        written(expires_ms)
    ));
    let (url, inline_ca) = (setup.state.url(), setup.state.inline_ca());
    print(Token { kind, id, password, url, inline_ca }.to_string()).await
}

async fn list(setup: &Setup) -> Result<()> {
    let invites = setup.state.invites.iter();
    let usable = invites.filter(|(_, it)| now_ms() < it.expires_ms && !it.is_spent());
    let mut tokens =
        BTreeMap::from_iter(usable.map(|(id, it)| (id, (it.kind, written(it.expires_ms), vec![]))));
    for login in setup.state.logins.values() {
        let Some(id) = &login.token else { continue };
        tokens
            .entry(id)
            .or_insert((login.kind, "no longer valid".into(), vec![]))
            .2
            .push(login.name.as_str());
    }
    let rows = tokens.iter().map(|(id, (kind, until, joined))| {
        format!("\n{id}  {:6}  {until:19}  {}", word_for(*kind), joined.join(","))
    });
    print(format!("ID        FOR     VALID UNTIL          JOINED{}", String::from_iter(rows))).await
}

async fn put_in_force(setup: &mut Setup, id: &str, password: &str) -> Result<()> {
    setup.put_in_force(&format!("{INVITE_PREFIX}{id}"), password).await?.iter().for_each(say);
    Ok(())
}
