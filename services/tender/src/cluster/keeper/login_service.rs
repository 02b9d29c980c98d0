//! `tender login-service`: gives each account on this machine its own credentials, as the kernel names it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::rc::{Rc, Weak};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use nix::unistd::{Group, Uid, User, getgrouplist};
use tender_client::Connection;
use tender_client::site::LOGIN_SOCKET;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixListener;
use tokio::sync::{Mutex, Semaphore, watch};
use tokio::time::Instant;
use tracing::{debug, info, warn};

use super::renewal::Renewal;
use super::wire::{Asker, Question};
use crate::cluster::connect;
use crate::cluster::doctor::checkup::{self, Post, Role};
use crate::cluster::setup::{Kind, machine_name};
use crate::cluster::signals::Stop;

const MAX_CALLERS: usize = 8192;
const MAX_CALLERS_OF_ONE_ACCOUNT: usize = 512;
const PATIENCE: Duration = Duration::from_secs(2);
/// A question is lost whenever the keeper reconnects. There is only one try for an account whose
/// credentials we have, and can give again if the keeper is away.
const TRIES: usize = 25;
const TRY_PAUSE: Duration = Duration::from_millis(200);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// The last answer for one account. Its callers take turns, so it has one question open at a time.
type Turn = Rc<Mutex<Option<Last>>>;
type Turns = Rc<RefCell<BTreeMap<u32, Turn>>>;

struct Last {
    asked: Instant,
    /// Another one means that the secrets have been rotated since.
    keeper: Weak<Asker>,
    account: String,
    credentials: String,
}

pub async fn run() -> Result<()> {
    let stop = Stop::on_signals()?;
    stop.unless(serve()).await.unwrap_or(Ok(()))
}

async fn serve() -> Result<()> {
    let file = Kind::LoginNode.unit_folder(&machine_name()?).join("env");
    let connection = Connection::from_env_file(&file);
    let connection =
        connection.context("a login node joins by a token of `tender invite --login`")?;
    let listener = listen().with_context(|| format!("cannot listen on {LOGIN_SOCKET}"))?;
    let (renewed, keeper) = watch::channel(Asker::connect_patiently(&connection).await?.into());
    let bus = connect::bus(&connection, "login service").await?;
    checkup::start(&bus, &connection, Post { role: Role::LoginNode, ..Post::default() });
    let (turns, room) = (Turns::default(), std::sync::Arc::new(Semaphore::new(MAX_CALLERS)));
    actix::spawn(follow(Renewal::start(bus.client(), &connection).await?, renewed, turns.clone()));
    info!("the login service is ready");
    loop {
        let place = room.clone().acquire_owned().await?;
        let stream = match listener.accept().await {
            Ok((stream, _)) => stream,
            Err(error) => {
                debug!(%error, "a caller was not accepted");
                tokio::time::sleep(ACCEPT_PAUSE).await;
                continue;
            }
        };
        let (keeper, turns) = (keeper.borrow().clone(), turns.clone());
        actix::spawn(async move {
            let mut stream = stream;
            let answer =
                async { credentials(stream.peer_cred()?.uid(), &keeper, &turns).await }.await;
            let text = answer.unwrap_or_else(|error| format!("{error:#}"));
            // It fits the socket's buffer, so no caller can hold us up.
            if let Err(error) = stream.write_all(text.as_bytes()).await {
                debug!(%error, "a caller has gone");
            }
            drop(place);
        });
    }
}

async fn follow(mut renewal: Renewal, keeper: watch::Sender<Rc<Asker>>, turns: Turns) {
    loop {
        let asker = match Asker::connect_patiently(&renewal.next().await).await {
            Ok(asker) => Rc::new(asker),
            Err(error) => {
                warn!("cannot use the new credentials: {error:#}");
                continue;
            }
        };
        keeper.send_replace(asker.clone());
        // What we keep for when the keeper is away has an old password, or too few hosts.
        let accounts = Vec::from_iter(turns.borrow().keys().copied());
        for uid in accounts {
            if let Err(error) = credentials(uid, &asker, &turns).await {
                debug!(uid, "an account has no new credentials: {error:#}");
            }
        }
    }
}

fn listen() -> Result<UnixListener> {
    let (path, everyone) = (Path::new(LOGIN_SOCKET), Permissions::from_mode);
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    fs::set_permissions(folder, everyone(0o755))?;
    if fs::exists(path)? {
        ensure!(
            std::os::unix::net::UnixStream::connect(path).is_err(),
            "another login service does"
        );
        fs::remove_file(path)?;
    }
    let listener = UnixListener::bind(path)?;
    fs::set_permissions(path, everyone(0o666))?;
    Ok(listener)
}

async fn credentials(uid: u32, keeper: &Rc<Asker>, turns: &Turns) -> Result<String> {
    let came = Instant::now();
    let is_needed =
        |it: &Turn| Rc::strong_count(it) > 1 || it.try_lock().is_ok_and(|it| it.is_some());
    turns.borrow_mut().retain(|_, turn| is_needed(turn));
    let turn = turns.borrow_mut().entry(uid).or_default().clone();
    ensure!(
        Rc::strong_count(&turn) <= MAX_CALLERS_OF_ONE_ACCOUNT,
        "your account has {MAX_CALLERS_OF_ONE_ACCOUNT} commands waiting to log in: try again"
    );
    let mut last = turn.lock().await;
    if let Some(last) = last.as_ref().filter(|last| last.asked >= came) {
        return Ok(last.credentials.clone());
    }
    let (asked, kept) = (Instant::now(), last.take());
    let (account, groups) = tokio::task::spawn_blocking(move || look_up(uid)).await??;
    let kept = kept.filter(|it| it.account == account);
    let is_current = kept.as_ref().is_some_and(|it| it.keeper.ptr_eq(&Rc::downgrade(keeper)));
    let question = Question::Admit { account: account.clone(), groups };
    let mut answer = keeper.ask(&question, PATIENCE).await;
    for _ in 1..TRIES {
        if answer.is_err() && !is_current {
            tokio::time::sleep(TRY_PAUSE).await;
            answer = keeper.ask(&question, PATIENCE).await;
        }
    }
    let (keeper, credentials) = match (answer, kept) {
        (Ok(answer), _) => (Rc::downgrade(keeper), answer.map_err(|refusal| anyhow!(refusal))?),
        (Err(error), None) => return Err(error),
        (Err(error), Some(kept)) => {
            debug!(account, "giving the last credentials again: {error:#}");
            (kept.keeper, kept.credentials)
        }
    };
    *last = Some(Last { asked, keeper, account, credentials: credentials.clone() });
    Ok(credentials)
}

/// The account's name, and those of its groups.
fn look_up(uid: u32) -> Result<(String, Vec<String>)> {
    let user = User::from_uid(Uid::from_raw(uid))?;
    let user = user.with_context(|| format!("the user id {uid} has no account on this machine"))?;
    // Tasks run by name, so a second account of one name would become the first.
    let is_its_own = User::from_name(&user.name)?.is_some_and(|it| it.uid == user.uid);
    ensure!(is_its_own, "another account on this machine is named {} too", user.name);
    let mut groups = Vec::new();
    for group in getgrouplist(&CString::new(user.name.as_str())?, user.gid)? {
        groups.extend(Group::from_gid(group)?.map(|group| group.name));
    }
    Ok((user.name, groups))
}
