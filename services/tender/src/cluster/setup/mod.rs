//! A cluster's folder: its logins and keys, and the files for NATS and for each login that follow from them.

mod copy;
mod files;
mod head;
mod host;
pub mod init;
mod invites;
mod login;
pub mod nats_config;
mod passes;
mod permissions;
mod reload;
mod rotation;
mod state;
mod tls;

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bus_schema::UserName;
use tender_client::Connection;

pub use self::copy::FolderCopy;
pub use self::files::{PRIVATE, make_folder, make_stdout_private, write_private};
pub use self::head::link_short_name;
pub use self::host::Host;
pub use self::invites::INVITE_PREFIX;
pub use self::login::{Kind, Login, new_password};
pub use self::passes::Pass;
pub use self::state::{NATS_HOSTS_LOGIN, State};

pub const DEFAULT_DIR: &str = tender_client::site::CLUSTER_DIR;
pub const STATE_FILE: &str = "cluster.json";
const CA_FILE: &str = "ca.pem";
const KEEPERS_LOCK: &str = "keeper.lock";

/// It is locked for as long as this lives.
pub struct Setup {
    dir: PathBuf,
    pub state: State,
    _lock: File,
}

impl Setup {
    pub fn exists(dir: &Path) -> Result<bool> {
        let path = dir.join(STATE_FILE);
        path.try_exists().with_context(|| format!("cannot read {}", path.display()))
    }

    /// Opens the folder of `tender init`, or that of `tender dev`.
    pub fn open(dir: &Path) -> Result<Self> {
        for dir in [dir, &dir.join("nats")] {
            if Self::exists(dir)? {
                return Self::open_or_begin(dir);
            }
        }
        anyhow::bail!(
            "{} is not a cluster's folder: run this on the head node, where `tender init` was run, with its --dir if it had one",
            dir.display()
        )
    }

    /// Opens the folder, or begins a new one with no hosts and no logins.
    pub fn open_or_begin(dir: &Path) -> Result<Self> {
        let dir = std::path::absolute(dir)?;
        files::make_folder(&dir, files::PASSABLE)?;
        let lock = lock_file(&dir, "lock")?;
        lock.lock().with_context(|| format!("cannot lock {}", dir.display()))?;
        let state = if Self::exists(&dir)? { State::read(&dir)? } else { State::new()? };
        Ok(Self { dir, state, _lock: lock })
    }

    /// The keeper locks this for as long as it runs.
    pub fn keepers_lock(&self) -> Result<File> {
        lock_file(&self.dir, KEEPERS_LOCK)
    }

    pub fn has_keeper(&self) -> Result<bool> {
        keeper_runs(&self.dir)
    }

    pub fn require_keeper(&self) -> Result<()> {
        anyhow::ensure!(
            self.has_keeper()?,
            "machines get credentials from `tender keeper`, which does not run here: `tender init --start` starts it"
        );
        Ok(())
    }

    /// Adds a login with a new password, unless it is there.
    pub fn ensure_login(&mut self, kind: Kind, name: &UserName) -> Result<Login> {
        let new = Login::new(kind, name.clone())?;
        Ok(self.state.logins.entry(new.nats_user()).or_insert(new).clone())
    }

    /// Deletes its files. [`Setup::save`] must follow.
    pub fn remove_login(&mut self, login: &Login) -> Result<()> {
        self.state.logins.remove(&login.nats_user());
        self.state.behind.remove(&login.nats_user());
        self.state.revoke_passes(login);
        let dir = self.login_dir(login);
        // Its contents first, since the folder may be a mount point that cannot go.
        for file in [self.env_file(login), dir.join(CA_FILE)].iter().filter(|file| file.exists()) {
            fs::remove_file(file).with_context(|| format!("cannot remove {}", file.display()))?;
        }
        if let Err(error) = fs::remove_dir(&dir) {
            tracing::debug!(%error, dir = %dir.display(), "a folder with no credentials stays");
        }
        Ok(())
    }

    pub fn is_dev(&self) -> bool {
        self.state.dev_admin.is_some()
    }

    pub fn has(&self, login: &str, password: &str) -> bool {
        self.state.logins.get(login).is_some_and(|it| {
            it.password == password || self.state.old_password(&it.password) == Some(password)
        })
    }

    /// With an administrator's rights.
    pub fn connection(&self) -> Result<Connection> {
        let dev_admin = self.state.dev_admin.as_ref();
        let dev_admin = dev_admin.and_then(|name| self.state.logins.get(name.as_str()));
        let login = dev_admin.or_else(|| self.logins(Kind::Server).next());
        let login =
            login.context("the folder has no login for servers: run `tender init` again")?;
        Ok(Connection::from_env_file(&self.env_file(login))?)
    }

    pub fn logins(&self, kind: Kind) -> impl Iterator<Item = &Login> {
        self.state.logins.values().filter(move |login| login.kind == kind)
    }

    pub fn host_dir(&self, host: &Host) -> PathBuf {
        if self.is_dev() { self.dir.clone() } else { self.dir.join("nats").join(host.id()) }
    }

    pub fn env_file(&self, login: &Login) -> PathBuf {
        self.login_dir(login).join("env")
    }

    fn login_dir(&self, login: &Login) -> PathBuf {
        self.dir.join(login.kind.folder()).join(login.name.as_str())
    }

    /// Stores the state, and then brings every other file in line with it.
    pub fn save(&mut self) -> Result<()> {
        self.save_for_hosts()?;
        let ca = self.state.ca();
        for login in self.state.logins.values() {
            let dir = self.login_dir(login);
            files::make_folder(&dir, files::PRIVATE)?;
            ca.iter().try_for_each(|ca| write_private(&dir.join(CA_FILE), ca))?;
            let text = self.state.env_text(login, Some(&dir.join(CA_FILE)))?;
            write_private(&self.env_file(login), &text)?;
        }
        Ok(())
    }

    /// Leaves the logins' files as they are, for while NATS does not take the new ones.
    pub fn save_for_hosts(&mut self) -> Result<()> {
        let hosts = Vec::from_iter(self.state.all_hosts().cloned());
        if let Some(authority) = &mut self.state.tls {
            hosts.iter().try_for_each(|host| authority.certify(&host.name))?;
        }
        self.save_state()?;
        self.state
            .ca()
            .iter()
            .try_for_each(|ca| files::write(&self.dir.join(CA_FILE), ca, 0o644))?;
        let users = nats_config::users(&self.state)?;
        hosts.iter().try_for_each(|host| {
            let dir = self.host_dir(host);
            nats_config::write(&dir, &nats_config::files(&self.state, host, &dir, &users)?)
        })
    }

    /// For a change that no other file shows.
    pub fn save_state(&self) -> Result<()> {
        write_private(&self.dir.join(STATE_FILE), &serde_json::to_string_pretty(&self.state)?)
    }

    /// Credentials that are whole without the login's folder.
    pub fn portable_env_text(&self, login: &Login) -> Result<String> {
        self.state.env_text(login, Some(&self.dir.join(CA_FILE)))
    }
}

pub fn keeper_runs(dir: &Path) -> Result<bool> {
    Ok(lock_file(dir, KEEPERS_LOCK)?.try_lock_shared().is_err())
}

/// It is private, since whoever can open a file can hold its lock for ever.
fn lock_file(dir: &Path, name: &str) -> Result<File> {
    let file = File::options().create(true).append(true).mode(0o600).open(dir.join(name));
    file.with_context(|| format!("cannot open the cluster's folder, {}", dir.display()))
}

/// What units call this machine: its hostname, up to the first dot.
pub fn machine_name() -> Result<UserName> {
    let hostname = hostname()?;
    let name = hostname.split('.').next().unwrap_or_default().parse();
    name.context("the hostname cannot name this machine")
}

pub fn hostname() -> Result<String> {
    Ok(nix::unistd::gethostname().context("cannot read the hostname")?.to_string_lossy().into())
}
