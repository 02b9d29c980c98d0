//! `tender keeper`: serves the cluster's folder to machines that join, to login nodes and to NATS hosts.
//!
//! Every change goes to the folder under its lock, as those of `tender user` do. A running cluster needs
//! no keeper.

mod desk;
pub mod follower;
mod host_desk;
pub mod invite;
pub mod join;
pub mod login_service;
pub mod renewal;
mod seal;
mod token;
pub mod wire;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use async_nats::Message;
use bus_schema::internal::{DIRECTORY, without_generation};
use futures_util::StreamExt;
use tender_client::Connection;
use tender_runtime::Bus;
use tracing::{debug, info, warn};

use self::desk::Desk;
use self::host_desk::HostDesk;
use self::seal::Seal;
use self::wire::Question;
use super::connect;
use super::doctor::checkup::{self, Post, Role};
use super::setup::{DEFAULT_DIR, NATS_HOSTS_LOGIN, Setup, State, nats_config};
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
    let (connection, mut url) = (setup.connection()?, setup.state.url());
    let first = setup.state.hosts.first().context("the folder names no NATS host")?;
    let store = nats_config::store_of(&setup.host_dir(first))?;
    drop(setup);
    let bus = connect::bus(&connection, "keeper").await?;
    let desk = Desk { dir: dir.into(), bus: bus.clone() };
    desk.open().await?.reload()?;

    let mut questions = bus.client().subscribe(wire::questions("*")).await?;
    let mut changes = bus.client().subscribe(DIRECTORY).await?;
    let mut tidying = tokio::time::interval(TIDY_EVERY);
    tidying.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    actix::spawn(serve_hosts(
        bus.client().subscribe(wire::questions("*")).await?,
        bus.clone(),
        dir.into(),
    ));
    checkup::start(&bus, &connection, Post { role: Role::Keeper, disk: store, ..Post::default() });
    let own = connection.user()?;
    info!("the keeper is ready");
    loop {
        let users_may_have_changed = tokio::select! {
            question = questions.next() => {
                let question = question.context("NATS has ended the subscription")?;
                if !is_from_host(&question) {
                    let password = State::read(dir)?.password_of(asker_of(&question)).map(String::from);
                    let serve = async |asked| desk.answer(asker_of(&question), asked).await;
                    answer(&bus, password, &question, serve).await;
                }
                continue;
            }
            Some(_) = changes.next() => true,
            _ = tidying.tick() => false,
        };
        let setup = desk.open().await?;
        ensure!(
            setup.state.logins.contains_key(own.as_str()),
            "its own login is removed: start it again"
        );
        if url != setup.state.url() {
            url = setup.state.url();
            bus.client().set_server_pool(Connection::new(&url).servers()?).await?;
        }
        desk.nudge(&setup).await?;
        if let Err(error) = desk.tidy(setup, users_may_have_changed).await {
            warn!("tokens and passes that are void may still work: {error:#}");
        }
    }
}

async fn serve_hosts(mut questions: async_nats::Subscriber, bus: Bus, dir: PathBuf) {
    let mut desk = HostDesk::default();
    while let Some(question) = questions.next().await {
        match is_from_host(&question).then(|| desk.refresh(&dir)) {
            Some(Ok(())) => {
                let password = desk.state.password_of(asker_of(&question)).map(String::from);
                answer(&bus, password, &question, async |asked| desk.answer(asked)).await;
            }
            Some(Err(error)) => warn!("cannot answer a NATS host: {error:#}"),
            None => {}
        }
    }
}

fn asker_of(question: &Message) -> &str {
    question.subject.rsplit('.').next().unwrap_or_default()
}

fn is_from_host(question: &Message) -> bool {
    without_generation(asker_of(question)) == NATS_HOSTS_LOGIN
}

async fn answer(
    bus: &Bus,
    password: Option<String>,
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
        let seal = password.as_deref().map(Seal::new).transpose()?;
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
