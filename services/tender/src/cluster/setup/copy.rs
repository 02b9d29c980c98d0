//! A cluster's folder in a backup.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::nats_config::LOCAL_FILE;
use super::{Setup, write_private};

/// All that the other files are not written from.
#[derive(Serialize, Deserialize)]
pub struct FolderCopy {
    state: Box<RawValue>,
    /// The operator's own settings, by NATS host.
    local: BTreeMap<String, String>,
}

impl Setup {
    pub fn copy(&self) -> Result<FolderCopy> {
        anyhow::ensure!(
            !self.is_dev(),
            "to keep a `tender dev` cluster, stop it and copy its folder"
        );
        let read = |host| {
            let path = self.host_dir(host).join(LOCAL_FILE);
            let text = fs::read_to_string(&path);
            Ok((host.id(), text.with_context(|| format!("cannot read {}", path.display()))?))
        };
        let local = self.state.all_hosts().map(read).collect::<Result<_>>()?;
        Ok(FolderCopy { state: to_raw_value(&self.state)?, local })
    }

    pub fn from_copy(dir: &Path, copy: FolderCopy) -> Result<()> {
        let mut setup = Self::open_or_begin(dir)?;
        setup.state = serde_json::from_str(copy.state.get()).context("cannot read its logins")?;
        // These go first, since the state's file shows that the folder is there.
        for host in setup.state.all_hosts() {
            let folder = setup.host_dir(host);
            super::make_folder(&folder, super::PRIVATE)?;
            let text = copy.local.get(&host.id()).context("it lacks a host's settings")?;
            write_private(&folder.join(LOCAL_FILE), text)?;
        }
        let first = setup.state.hosts.first().context("it names no NATS host")?;
        super::link_short_name(&setup.host_dir(first))?;
        setup.save()
    }
}
