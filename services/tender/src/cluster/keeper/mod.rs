//! `tender keeper`: serves the cluster's folder to machines that join, to login nodes and to NATS hosts.
//!
//! Every change goes to the folder under its lock, as those of `tender user` do. A running cluster needs
//! no keeper.

mod desk;
pub mod follower;
pub mod invite;
pub mod join;
pub mod login_service;
mod seal;
mod token;
pub mod wire;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use async_nats::Message;
use bus_schema::internal::DIRECTORY;
use futures_util::StreamExt;
use tender_runtime::Bus;
use tracing::{debug, info, warn};

use self::desk::Desk;
use self::seal::Seal;
use self::wire::Question;
use super::connect;
use super::setup::{DEFAULT_DIR, NATS_HOSTS_LOGIN, STATE_FILE, Setup, State, users_file};
use super::signals::Stop;

const TIDY_EVERY: Duration = Duration::from_secs(2);

#[derive(clap::Args)]
pub struct Options {
    /// The folder of `tender init`
    #[arg(long, value_name = "D", default_value = DEFAULT_DIR)]
    dir: PathBuf,
}

pub async fn run(Options { dir }: Options) -> Result<()> {
    let stop = Stop::on_signals()?;
    stop.unless(serve(&dir)).await.unwrap_or(Ok(()))
}

async fn serve(dir: &Path) -> Result<()> {
    let mut setup = Setup::open(dir)?;
    ensure!(!setup.is_dev(), "`tender dev` needs no keeper");
    let lock = setup.keepers_lock()?;
    lock.try_lock().context("another keeper serves this folder")?;
    // An earlier release may have written the files.
    setup.save()?;
    let connection = setup.connection()?;
    drop(setup);
    let bus = connect::bus(&connection, "keeper").await?;
    let desk = Desk { dir: dir.into(), bus: bus.clone() };
    desk.open().await?.reload()?;

    let mut questions = bus.client().subscribe(wire::questions("*")).await?;
    let mut changes = bus.client().subscribe(DIRECTORY).await?;
    let mut tidying = tokio::time::interval(TIDY_EVERY);
    tidying.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    // Apart from the rest, since every change waits for the NATS hosts to fetch it.
    actix::spawn(serve_hosts(
        bus.client().subscribe(wire::questions(NATS_HOSTS_LOGIN)).await?,
        bus.clone(),
        dir.into(),
    ));
    let own = connection.nats_user.as_deref().zip(connection.password.as_deref());
    info!("the keeper is ready");
    loop {
        let users_may_have_changed = tokio::select! {
            question = questions.next() => {
                let question = question.context("NATS has ended the subscription")?;
                if asker_of(&question) != NATS_HOSTS_LOGIN {
                    answer(&bus, dir, &question, async |asked| desk.answer(asker_of(&question), asked).await).await;
                }
                continue;
            }
            Some(_) = changes.next() => true,
            _ = tidying.tick() => false,
        };
        let setup = desk.open().await?;
        ensure!(
            own.is_some_and(|(user, word)| setup.has(user, word)),
            "its own login has changed: start it again"
        );
        if let Err(error) = desk.tidy(setup, users_may_have_changed).await {
            warn!("tokens and passes that are void may still work: {error:#}");
        }
    }
}

async fn serve_hosts(mut questions: async_nats::Subscriber, bus: Bus, dir: PathBuf) {
    let (mut source, mut text, mut digest) = (Vec::new(), String::new(), Vec::new());
    while let Some(question) = questions.next().await {
        let users = async |asked| {
            let Question::Users { digest: theirs } = asked else {
                bail!("a NATS host may not ask that")
            };
            let now = std::fs::read(dir.join(STATE_FILE))?;
            if now != source {
                text = users_file(&State::read(&dir)?)?;
                (source, digest) = (now, wire::digest(&text));
            }
            Ok(if theirs == digest { String::new() } else { text.clone() })
        };
        answer(&bus, &dir, &question, users).await;
    }
}

fn asker_of(question: &Message) -> &str {
    question.subject.rsplit('.').next().unwrap_or_default()
}

async fn answer(
    bus: &Bus,
    dir: &Path,
    question: &Message,
    serve: impl AsyncFnOnce(Question) -> Result<String>,
) {
    let asker = asker_of(question);
    // The sender picks the reply subject, and we may publish anywhere.
    let own = wire::answers(asker) + ".";
    let Some(reply) = question.reply.clone().filter(|it| it.starts_with(&own)) else {
        return debug!(asker, "the reply subject is not the asker's own");
    };
    let sealed = async || {
        let seal = State::read(dir)?.password_of(asker).map(Seal::new).transpose()?;
        let opened = seal.and_then(|seal| Some((seal.open(&question.payload, &[])?, seal)));
        let Some((asked, seal)) = opened else { return Ok(Vec::new()) };
        let outcome = match serde_json::from_slice(&asked) {
            Ok(asked) => serve(asked).await.map_err(|error| format!("{error:#}")),
            Err(error) => Err(format!("the keeper cannot read the question: {error}")),
        };
        seal.close(wire::encode(&outcome)?, &question.payload)
    };
    let send = async || anyhow::Ok(bus.client().publish(reply, sealed().await?.into()).await?);
    if let Err(error) = send().await {
        warn!(asker, "cannot answer: {error:#}");
    }
}
