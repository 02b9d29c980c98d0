//! The folder of `tender dev`: its lock, what it keeps between starts, and the `env` file.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bus_schema::UserName;
use serde::{Deserialize, Serialize};
use tender_host::machine::Account;

use crate::cluster::setup::{new_password, write_private};

const FORMAT: u32 = 1;
const KEPT_FILE: &str = "dev.json";
const ENV_FILE: &str = "env";

#[derive(Serialize, Deserialize)]
pub struct Kept {
    format: u32,
    pub user: UserName,
    pub password: String,
    pub port: Option<u16>,
    pub http_port: Option<u16>,
}

pub struct Folder {
    path: PathBuf,
    temporary: bool,
    _lock: File,
}

impl Folder {
    /// A temporary one must be empty, since it is removed at the end.
    pub fn open(path: PathBuf, temporary: bool) -> Result<Self> {
        let shown = path.display();
        // Other users' tasks pass through it to their sandboxes.
        let made = DirBuilder::new().recursive(true).mode(0o711).create(&path);
        made.with_context(|| format!("cannot create {shown}"))?;
        ensure!(!temporary || fs::read_dir(&path)?.next().is_none(), "{shown} is not empty");
        let lock = File::open(&path).with_context(|| format!("cannot open {shown}"))?;
        match lock.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                bail!("`tender dev` is already running in {shown}: stop it, or pass another --dir")
            }
            Err(TryLockError::Error(error)) => bail!("cannot lock {shown}: {error}"),
        }
        let folder = Self { path, temporary, _lock: lock };
        // One that was killed has left it, and it must mean "ready".
        folder.remove_env()?;
        Ok(folder)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// What the last start kept, or else new credentials.
    pub fn kept(&self) -> Result<Kept> {
        let path = self.path.join(KEPT_FILE);
        let unreadable = || format!("cannot read {}", path.display());
        let kept: Kept = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return new_credentials(),
            read => {
                serde_json::from_slice(&read.with_context(unreadable)?).with_context(unreadable)?
            }
        };
        ensure!(kept.format <= FORMAT, "{}: a newer release of Tender wrote it", unreadable());
        Ok(kept)
    }

    pub fn keep(&self, kept: &Kept) -> Result<()> {
        write_private(&self.path.join(KEPT_FILE), &serde_json::to_string_pretty(kept)?)
    }

    pub fn write_env(&self, url: &str, kept: &Kept, http_url: &str) -> Result<PathBuf> {
        let (path, Kept { user, password, .. }) = (self.path.join(ENV_FILE), kept);
        let text = format!(
            "NATS_URL={url}\nNATS_USER={user}\nNATS_PASSWORD={password}\nTENDER_HTTP={http_url}\n"
        );
        write_private(&path, &text).map(|()| path)
    }

    pub fn remove_env(&self) -> Result<()> {
        let path = self.path.join(ENV_FILE);
        match fs::remove_file(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => removed.with_context(|| format!("cannot remove {}", path.display())),
        }
    }

    pub fn close(self) -> Result<()> {
        let removed = if self.temporary { tender_host::remove_tree(&self.path) } else { Ok(()) };
        removed.with_context(|| format!("cannot remove {}", self.path.display()))
    }
}

fn new_credentials() -> Result<Kept> {
    Ok(Kept {
        format: FORMAT,
        user: Account::current()?.name.parse().or_else(|_| "dev".parse())?,
        password: new_password()?,
        port: None,
        http_port: None,
    })
}
