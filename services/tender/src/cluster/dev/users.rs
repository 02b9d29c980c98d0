//! The logins of `tender dev`: its administrator, and those that `tender user add` has added.

use std::net::Ipv4Addr;
use std::path::Path;

use anyhow::Result;
use bus_schema::internal::Directory;
use tender_runtime::{Clock, Store};

use super::folder::Kept;
use crate::cluster::setup::{Host, Kind, Login, PRIVATE, Setup, make_folder};

/// Writes nats-server's configuration, and credentials that name this port.
pub fn write(dir: &Path, kept: &Kept, port: u16) -> Result<()> {
    make_folder(dir, PRIVATE)?;
    let mut setup = Setup::open_or_begin(dir)?;
    let admin = Login {
        kind: Kind::Admin,
        name: kept.user.clone(),
        password: kept.password.clone(),
        token: None,
    };
    setup.state.dev_admin = Some(admin.name.clone());
    setup.state.hosts = vec![Host { name: Ipv4Addr::LOCALHOST.to_string(), port, route_port: 0 }];
    setup.state.logins.insert(admin.nats_user(), admin);
    setup.save()
}

/// While the administrator has the only login, any name that they speak for has their rights to roles.
pub async fn store(dir: &Path, store: &Store) -> Result<()> {
    let stored: Directory = store.get(Directory::KEY).await?.unwrap_or_default();
    let mut directory = stored.successor(Clock::start().now());
    directory.folder = dir.to_str().map(String::from);
    let setup = Setup::open(dir)?;
    directory.enforced |= setup.state.logins.len() > 1;
    if directory.users.is_empty() {
        // Any other login has lost its settings.
        directory.listed_only = directory.enforced;
        for login in setup.logins(Kind::Admin) {
            directory.users.entry(login.name.clone()).or_default().admin = true;
        }
    }
    drop(setup);
    Ok(store.put(Directory::KEY, &directory).await?)
}
