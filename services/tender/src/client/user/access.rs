//! The two places where users are kept: the cluster has their settings, and its folder their logins.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use bus_schema::internal::SERVER_LOGIN_PREFIX;
use nix::unistd::geteuid;
use tender_client::{Client, Connection};

use crate::cluster::connect::names_no_cluster;
use crate::cluster::setup::{DEFAULT_DIR, Setup};

pub struct Access {
    client: Option<Client>,
    /// Or why there is none, as for a cluster whose NATS was set up by hand.
    pub folder: Result<Setup, String>,
}

impl Access {
    /// Whoever can read a folder has all its credentials, and so needs no others.
    pub async fn find(dir: Option<PathBuf>) -> Result<Self> {
        let in_folder = |dir: &Path| Ok(Self { client: None, folder: Ok(Setup::open(dir)?) });
        ensure!(
            dir.is_some() || Client::in_job().is_none(),
            "not_permitted: a job is not permitted to manage users"
        );
        let connection = match (dir, Connection::from_env()) {
            (Some(dir), _) => return in_folder(&dir),
            (None, Ok(found)) if names_no_cluster() && is_a_servers(&found) => {
                return in_folder(Path::new(DEFAULT_DIR));
            }
            (None, Err(_))
                if names_no_cluster() && geteuid().is_root() && Path::new(DEFAULT_DIR).exists() =>
            {
                return in_folder(Path::new(DEFAULT_DIR));
            }
            (None, connection) => connection?,
        };
        let client = Client::connect(&connection).await?;
        let caller = client.whoami().await?;
        ensure!(
            caller.admin || caller.open,
            "not_permitted: {} is not permitted to manage users: ask an administrator",
            caller.name
        );
        let dir = caller.folder.as_deref().unwrap_or(DEFAULT_DIR);
        let folder = Setup::open(Path::new(dir)).and_then(|setup| {
            let password = connection.password.as_deref().unwrap_or_default();
            let is_ours = setup.has(caller.name.as_str(), password);
            ensure!(
                is_ours,
                "{dir} does not hold your login: name the cluster's folder with --dir"
            );
            Ok(setup)
        });
        Ok(Self { client: Some(client), folder: folder.map_err(|error| format!("{error:#}")) })
    }

    pub async fn client(&self) -> Result<Client> {
        if let Some(client) = &self.client {
            return Ok(client.clone());
        }
        let setup = self.folder.as_ref().map_err(|why| anyhow!("{why}"))?;
        let client = Client::connect(&setup.connection()?).await;
        client.context("the cluster must be running, since it keeps people's settings")
    }

    pub fn setup(&mut self) -> Result<&mut Setup> {
        self.folder.as_mut().map_err(|why| {
            anyhow!("{why}. If NATS was set up by hand, manage logins there and the rest with `tender user set`")
        })
    }
}

/// As root finds on the head node. The folder then serves even while the cluster is down.
fn is_a_servers(found: &Connection) -> bool {
    found.nats_user.as_ref().is_some_and(|user| user.starts_with(SERVER_LOGIN_PREFIX))
        && Setup::exists(Path::new(DEFAULT_DIR)).is_ok_and(|exists| exists)
}
