//! The mark by which a server knows a cluster that it has served, and so a lost store from a new one.

use std::path::PathBuf;

use anyhow::{Context, Result};
use nix::unistd::geteuid;
use ring::digest::{SHA256, digest};
use tender_client::Connection;

use crate::cluster::setup::{PRIVATE, make_folder, write_private};

const REMEDY: &str = "give the server a folder that it can write to, with --dir";

pub struct Mark {
    folder: PathBuf,
    path: PathBuf,
}

impl Mark {
    pub fn new(folder: Option<PathBuf>, connection: &Connection) -> Result<Self> {
        let folder = match folder.or(std::env::var_os("STATE_DIRECTORY").map(Into::into)) {
            Some(folder) => folder,
            None if geteuid().is_root() => "/var/lib/tender/server".into(),
            None => tender_client::default_dev_dir()?.with_file_name("server"),
        };
        // A new cluster has new passwords, and an old one keeps them when its hosts change.
        let cluster = connection.password.as_ref().unwrap_or(&connection.url);
        let hash = digest(&SHA256, cluster.as_bytes());
        let name: String = hash.as_ref()[..8].iter().map(|byte| format!("{byte:02x}")).collect();
        Ok(Self { path: folder.join(format!("served-{name}")), folder })
    }

    pub fn exists(&self) -> Result<bool> {
        self.path
            .try_exists()
            .with_context(|| format!("cannot read {}; {REMEDY}", self.path.display()))
    }

    pub fn leave(&self) -> Result<()> {
        let text = "While this file is here, the server does not take an empty store for a new cluster's.\n";
        make_folder(&self.folder, PRIVATE)
            .and_then(|()| write_private(&self.path, text))
            .context(REMEDY)
    }
}
