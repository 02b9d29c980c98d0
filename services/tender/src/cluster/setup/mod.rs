//! A cluster's folder: its logins and keys, and the files for NATS and for each login that follow from them.

mod copy;
mod files;
mod host;
pub mod init;
mod login;
mod nats_config;
mod permissions;
mod reload;
mod tls;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bus_schema::UserName;
use serde::{Deserialize, Serialize};
use tender_client::Connection;

pub use self::copy::FolderCopy;
pub use self::files::{PRIVATE, make_folder, write_private};
pub use self::host::Host;
pub use self::login::{Kind, Login, new_password};
use self::tls::Authority;

pub const DEFAULT_DIR: &str = "/etc/tender/cluster";
const FORMAT: u32 = 1;
const STATE_FILE: &str = "cluster.json";
const CA_FILE: &str = "ca.pem";

/// Every other file is written from this, so a lost one can be had again.
#[derive(Serialize, Deserialize)]
pub struct State {
    format: u32,
    /// Set if this is the folder in which `tender dev` runs its nats-server.
    #[serde(default)]
    pub dev_admin: Option<UserName>,
    pub hosts: Vec<Host>,
    route_password: String,
    tls: Option<Authority>,
    /// The operator has chosen to go without.
    #[serde(default)]
    no_tls: bool,
    /// By NATS user.
    pub logins: BTreeMap<String, Login>,
}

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
        let lock = File::open(&dir).and_then(|folder| folder.lock().map(|()| folder));
        let lock = lock.with_context(|| format!("cannot lock {}", dir.display()))?;
        let path = dir.join(STATE_FILE);
        let unreadable = || format!("cannot read {}", path.display());
        let state: State = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => State {
                format: FORMAT,
                dev_admin: None,
                hosts: Vec::new(),
                route_password: new_password()?,
                tls: None,
                no_tls: false,
                logins: BTreeMap::new(),
            },
            read => {
                serde_json::from_slice(&read.with_context(unreadable)?).with_context(unreadable)?
            }
        };
        ensure!(state.format <= FORMAT, "{}: a newer release of Tender wrote it", unreadable());
        Ok(Self { dir, state, _lock: lock })
    }

    /// Adds a login with a new password, unless it is there.
    pub fn ensure_login(&mut self, kind: Kind, name: &UserName) -> Result<Login> {
        let new = Login::new(kind, name.clone())?;
        Ok(self.state.logins.entry(new.nats_user()).or_insert(new).clone())
    }

    /// Deletes its files. [`Setup::save`] must follow.
    pub fn remove_login(&mut self, login: &Login) -> Result<()> {
        self.state.logins.remove(&login.nats_user());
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
            write_private(&self.env_file(login), &self.env_text(login, &dir)?)?;
        }
        Ok(())
    }

    /// Credentials that are whole without the login's folder.
    pub fn portable_env_text(&self, login: &Login) -> Result<String> {
        self.env_text(login, &self.dir)
    }

    fn env_text(&self, login: &Login, ca_folder: &Path) -> Result<String> {
        let scheme = if self.state.tls.is_some() { "tls" } else { "nats" };
        let urls = self.state.hosts.iter().map(|host| format!("{scheme}://{host}"));
        let mut lines = vec![
            format!("NATS_URL={}", urls.collect::<Vec<_>>().join(",")),
            format!("NATS_USER={}", login.nats_user()),
            format!("NATS_PASSWORD={}", login.password),
        ];
        if let Some(authority) = &self.state.tls {
            let ca_file = ca_folder.join(CA_FILE);
            lines.push(format!("NATS_CA={}", shlex::try_quote(&ca_file.to_string_lossy())?));
            let body = authority.certificate().lines().filter(|line| !line.starts_with('-'));
            lines.push(format!("TENDER_CA={}", body.collect::<String>()));
        }
        if matches!(login.kind, Kind::Admin | Kind::Server) {
            let admins = self.logins(Kind::Admin).map(|admin| admin.name.as_str());
            lines.push(format!("TENDER_ADMINS={}", admins.collect::<Vec<_>>().join(",")));
        }
        Ok(lines.join("\n") + "\n")
    }
}
