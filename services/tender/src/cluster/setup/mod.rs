//! A cluster's folder: its logins and keys, and the files for NATS and for each login that follow from them.

mod files;
mod host;
pub mod init;
mod login;
mod nats_config;
mod permissions;
mod tls;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bus_schema::UserName;
use serde::{Deserialize, Serialize};

pub use self::files::write_private;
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
    /// `tender dev` runs the one nats-server, in the folder itself.
    pub dev: bool,
    pub hosts: Vec<Host>,
    route_password: String,
    tls: Option<Authority>,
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
                dev: false,
                hosts: Vec::new(),
                route_password: new_password()?,
                tls: None,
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

    pub fn logins(&self, kind: Kind) -> impl Iterator<Item = &Login> {
        self.state.logins.values().filter(move |login| login.kind == kind)
    }

    pub fn host_dir(&self, host: &Host) -> PathBuf {
        if self.state.dev { self.dir.clone() } else { self.dir.join("nats").join(host.id()) }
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
        for host in &self.state.hosts {
            nats_config::write(&self.state, host, &self.host_dir(host))?;
        }
        for login in self.state.logins.values() {
            let dir = self.login_dir(login);
            files::make_folder(&dir, files::PRIVATE)?;
            if let Some(authority) = &self.state.tls {
                write_private(&dir.join(CA_FILE), authority.certificate())?;
            }
            write_private(&self.env_file(login), &self.env_text(login))?;
        }
        Ok(())
    }

    pub fn env_text(&self, login: &Login) -> String {
        let scheme = if self.state.tls.is_some() { "tls" } else { "nats" };
        let urls = self.state.hosts.iter().map(|host| format!("{scheme}://{host}"));
        let mut lines = vec![
            format!("NATS_URL={}", urls.collect::<Vec<_>>().join(",")),
            format!("NATS_USER={}", login.nats_user()),
            format!("NATS_PASSWORD={}", login.password),
        ];
        if self.state.tls.is_some() {
            lines.push(format!("NATS_CA={}", self.login_dir(login).join(CA_FILE).display()));
        }
        if matches!(login.kind, Kind::Admin | Kind::Server) {
            let admins = self.logins(Kind::Admin).map(|admin| admin.name.as_str());
            lines.push(format!("TENDER_ADMINS={}", admins.collect::<Vec<_>>().join(",")));
        }
        lines.join("\n") + "\n"
    }
}
