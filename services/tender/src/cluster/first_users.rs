//! Begins a cluster's directory of users, before any server acts on it.

use std::time::Duration;

use anyhow::{Context, Result};
use async_nats::Client;
use bus_schema::UserName;
use bus_schema::internal::{Directory, SERVER_LOGIN_PREFIX, UserSettings, admin_subject};
use futures_util::{FutureExt, StreamExt};
use tender_client::Connection;
use tender_runtime::Store;

const ECHO_PATIENCE: Duration = Duration::from_secs(10);

/// Credentials that Tender wrote mean a cluster that enforces its users, even if its store was lost.
pub async fn begin(store: &Store, nats: &Client, connection: &Connection) -> Result<()> {
    let login = connection.nats_user.as_deref().unwrap_or_default();
    let has_tenders_logins = connection.admins.is_some() || login.starts_with(SERVER_LOGIN_PREFIX);
    if !has_tenders_logins || store.get::<Directory>(Directory::KEY).await?.is_some() {
        return Ok(());
    }
    // The lowest revision, so that it gives way to the directory of a server that outlived the store.
    let mut directory =
        Directory { revision: 1, enforced: true, listed_only: true, ..Directory::default() };
    for name in connection.admins.iter().flat_map(|names| names.split_terminator(',')) {
        let name: UserName = name.trim().parse().context("TENDER_ADMINS")?;
        if is_still_admin(nats, &name).await? {
            directory.users.insert(name, UserSettings { admin: true, ..UserSettings::default() });
        }
    }
    store.create(Directory::KEY, &directory).await?;
    Ok(())
}

/// Our credentials may be an old copy, so this asks NATS, whose permissions follow every change.
async fn is_still_admin(nats: &Client, name: &UserName) -> Result<bool> {
    let subjects = [admin_subject(name), nats.new_inbox()];
    let mut proof = nats.subscribe(subjects[0].clone()).await?;
    let mut end = nats.subscribe(subjects[1].clone()).await?;
    for subject in subjects {
        nats.publish(subject, "".into()).await?;
    }
    let ended = tokio::time::timeout(ECHO_PATIENCE, end.next()).await;
    ended.context("NATS does not say who the administrators are")?;
    Ok(tokio::task::unconstrained(proof.next()).now_or_never().flatten().is_some())
}
