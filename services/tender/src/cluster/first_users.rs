//! Begins a cluster's directory of users, before any server acts on it.

use anyhow::{Context, Result};
use bus_schema::UserName;
use bus_schema::internal::{Directory, SERVER_LOGIN_PREFIX, UserSettings};
use tender_client::Connection;
use tender_runtime::Store;

/// Credentials that Tender wrote mean a cluster that enforces its users, even if its store was lost.
pub async fn begin(store: &Store, connection: &Connection) -> Result<()> {
    let login = connection.nats_user.as_deref().unwrap_or_default();
    if connection.admins.is_none() && !login.starts_with(SERVER_LOGIN_PREFIX) {
        return Ok(());
    }
    // The lowest revision, so that it gives way to the directory of a server that outlived the store.
    let mut directory = Directory { revision: 1, enforced: true, ..Directory::default() };
    for name in connection.admins.iter().flat_map(|names| names.split_terminator(',')) {
        let name: UserName = name.trim().parse().context("TENDER_ADMINS")?;
        directory.users.insert(name, UserSettings { admin: true, ..UserSettings::default() });
    }
    if store.create(Directory::KEY, &directory).await? && login.starts_with(SERVER_LOGIN_PREFIX) {
        tracing::warn!(
            "no users are stored. If this cluster is not new, JetStream has lost its data: users \
             have their default roles and Unix accounts until `tender user set` is repeated"
        );
    }
    Ok(())
}
