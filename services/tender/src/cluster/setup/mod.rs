//! A cluster's folder: its logins and keys, and the files for NATS and for each login that follow from them.

mod copy;
mod files;
mod head;
mod host;
pub mod init;
mod invites;
mod login;
mod nats_config;
mod passes;
mod permissions;
mod reload;
mod state;
mod tls;

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bus_schema::UserName;
use tender_client::Connection;

pub use self::copy::FolderCopy;
pub use self::files::{PRIVATE, make_folder, write_private};
pub use self::host::Host;
pub use self::invites::INVITE_PREFIX;
pub use self::login::{Kind, Login, new_password};
pub use self::nats_config::{USERS_FILE, users as users_file};
pub use self::passes::Pass;
pub use self::state::{NATS_HOSTS_LOGIN, State};

pub const DEFAULT_DIR: &str = tender_client::site::CLUSTER_DIR;
pub const STATE_FILE: &str = "cluster.json";
const CA_FILE: &str = "ca.pem";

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
            "{} is not a cluster's folder: run this where `tender init` was run, with its --dir",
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
        lock_file(&self.dir, "keeper.lock")
    }

    pub fn has_keeper(&self) -> Result<bool> {
        Ok(self.keepers_lock()?.try_lock_shared().is_err())
    }

    /// Adds a login with a new password, unless it is there.
    pub fn ensure_login(&mut self, kind: Kind, name: &UserName) -> Result<Login> {
        let new = Login::new(kind, name.clone())?;
        Ok(self.state.logins.entry(new.nats_user()).or_insert(new).clone())
    }

    /// Deletes its files. [`Setup::save`] must follow.
    pub fn remove_login(&mut self, login: &Login) -> Result<()> {
        self.state.logins.remove(&login.nats_user());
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

    pub fn has(&self, nats_user: &str, password: &str) -> bool {
        self.state.logins.get(nats_user).is_some_and(|login| login.password == password)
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
        if let Some(authority) = &mut self.state.tls {
            self.state.hosts.iter().try_for_each(|host| authority.certify(&host.name))?;
        }
        write_private(&self.dir.join(STATE_FILE), &serde_json::to_string_pretty(&self.state)?)?;
        if let Some(authority) = &self.state.tls {
            files::write(&self.dir.join(CA_FILE), authority.certificate(), 0o644)?;
        }
        for host in &self.state.hosts {
            nats_config::write(&self.state, host, &self.host_dir(host))?;
        }
        for login in self.state.logins.values() {
            let dir = self.login_dir(login);
            files::make_folder(&dir, files::PRIVATE)?;
            if let Some(authority) = &self.state.tls {
                write_private(&dir.join(CA_FILE), authority.certificate())?;
            }
            write_private(&self.env_file(login), &self.env_text(login, Some(&dir))?)?;
        }
        Ok(())
    }

    /// Credentials that are whole without the login's folder.
    pub fn portable_env_text(&self, login: &Login) -> Result<String> {
        self.env_text(login, Some(&self.dir))
    }

    pub fn env_text(&self, login: &Login, ca_folder: Option<&Path>) -> Result<String> {
        let mut text =
            self.state.credentials(&self.state.url(), &login.nats_user(), &login.password);
        if let Some(folder) = ca_folder.filter(|_| self.state.tls.is_some()) {
            let ca_file = folder.join(CA_FILE);
            text += &format!("NATS_CA={}\n", shlex::try_quote(&ca_file.to_string_lossy())?);
        }
        if matches!(login.kind, Kind::Admin | Kind::Server) {
            let admins = self.logins(Kind::Admin).map(|admin| admin.name.as_str());
            text += &format!("TENDER_ADMINS={}\n", admins.collect::<Vec<_>>().join(","));
        }
        Ok(text)
    }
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

fn hostname() -> Result<String> {
    Ok(nix::unistd::gethostname().context("cannot read the hostname")?.to_string_lossy().into())
}
