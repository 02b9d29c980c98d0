//! What a cluster's folder holds. Every other file is written from this, so a lost one can be had again.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bus_schema::UserName;
use bus_schema::internal::with_generation;
use serde::{Deserialize, Serialize};

use super::invites::{INVITE_PREFIX, Invite};
use super::rotation::Overlap;
use super::tls::Authority;
use super::{Host, Kind, Login, Pass, STATE_FILE, new_password};

const FORMAT: u32 = 1;
/// By this the NATS hosts ask for their files. It has the password of their routes.
pub const NATS_HOSTS_LOGIN: &str = "_tender-nats";

#[derive(Default, Serialize, Deserialize)]
pub struct State {
    format: u32,
    /// Set if this is the folder in which `tender dev` runs its nats-server.
    #[serde(default)]
    pub dev_admin: Option<UserName>,
    pub hosts: Vec<Host>,
    /// NATS hosts that have joined a lone one, and wait for `tender grow`.
    #[serde(default)]
    pub joining: Vec<Host>,
    pub(super) route_password: String,
    pub(super) tls: Option<Authority>,
    /// The operator has chosen to go without.
    #[serde(default)]
    pub(super) no_tls: bool,
    /// By NATS user.
    pub logins: BTreeMap<String, Login>,
    /// By id.
    #[serde(default)]
    pub invites: BTreeMap<String, Invite>,
    /// The Unix groups whose members are given passes.
    #[serde(default)]
    pub groups: BTreeSet<String>,
    #[serde(default)]
    pub passes: Vec<Pass>,
    /// The Unix accounts of users who were removed.
    #[serde(default)]
    pub barred: BTreeSet<String>,
    /// How many rotations have begun.
    #[serde(default)]
    pub generation: u32,
    #[serde(default)]
    pub overlap: Option<Overlap>,
    /// The machines' logins that have not shown yet that they have their newest credentials.
    #[serde(default)]
    pub behind: BTreeSet<String>,
}

/// What NATS lets a password do.
#[derive(Clone, Copy)]
pub enum Rights<'a> {
    Login(&'a Login),
    Person(&'a UserName),
    NatsHost,
    OnlyAskKeeper,
}

impl State {
    pub(super) fn new() -> Result<Self> {
        Ok(Self { format: FORMAT, route_password: new_password()?, ..Self::default() })
    }

    /// The file is always whole, so this needs no lock.
    pub fn read(dir: &Path) -> Result<Self> {
        let path = dir.join(STATE_FILE);
        let read = || {
            let state: Self = serde_json::from_slice(&fs::read(&path)?)?;
            ensure!(state.format <= FORMAT, "a newer release of Tender wrote it");
            Ok(state)
        };
        read().with_context(|| format!("cannot read {}", path.display()))
    }

    /// Every NATS user, with a password that it takes.
    pub(super) fn nats_users(&self) -> impl Iterator<Item = (String, &str, Rights<'_>)> {
        let logins =
            self.logins.iter().map(|(user, it)| (user.clone(), &*it.password, Rights::Login(it)));
        let passes =
            self.passes.iter().map(|it| (it.nats_user(), &*it.password, Rights::Person(&it.user)));
        let hosts = (NATS_HOSTS_LOGIN.into(), &*self.route_password, Rights::NatsHost);
        let rotated = logins.chain(passes).chain(self.dev_admin.is_none().then_some(hosts));
        let rotated = rotated.flat_map(|(login, password, rights)| {
            let is_person = matches!(rights, Rights::Login(it) if it.kind.is_person());
            let names = self.names_of(&login, password, is_person).into_iter();
            names.map(move |(name, password)| (name, password, rights))
        });
        rotated.chain(
            self.invites.iter().map(|(id, it)| {
                (format!("{INVITE_PREFIX}{id}"), &*it.password, Rights::OnlyAskKeeper)
            }),
        )
    }

    /// The NATS user that takes a login's newest password.
    pub fn nats_name(&self, login: &str) -> String {
        with_generation(login, if login.starts_with(INVITE_PREFIX) { 0 } else { self.generation })
    }

    pub fn all_hosts(&self) -> impl Iterator<Item = &Host> + Clone {
        self.hosts.iter().chain(&self.joining)
    }

    pub fn password_of(&self, nats_user: &str) -> Option<&str> {
        self.nats_users().find(|it| it.0 == nats_user).map(|it| it.1)
    }

    /// Those that a person has, or that a login node has handed out.
    pub fn revoke_passes(&mut self, login: &Login) {
        self.passes.retain(|pass| match login.kind {
            Kind::User | Kind::Admin => pass.user != login.name,
            Kind::LoginNode => pass.node != login.name,
            Kind::Server | Kind::Agent | Kind::NatsHost => true,
        });
    }

    pub(super) fn url_of(&self, host: &Host) -> String {
        format!("{}://{host}", if self.tls.is_some() { "tls" } else { "nats" })
    }

    pub fn url(&self) -> String {
        Vec::from_iter(self.hosts.iter().map(|host| self.url_of(host))).join(",")
    }

    /// The authorities' certificates in PEM, unless there is no TLS.
    pub fn ca(&self) -> Option<String> {
        self.tls.as_ref().map(|authority| authority.certificates().collect())
    }

    /// The same as one word, or nothing without TLS.
    pub fn inline_ca(&self) -> String {
        let word = |pem: &str| String::from_iter(pem.lines().filter(|line| !line.starts_with('-')));
        Vec::from_iter(self.tls.iter().flat_map(Authority::certificates).map(word)).join(",")
    }

    /// The lines of an `env` file that needs no other file.
    pub fn credentials(&self, url: &str, nats_user: &str, password: &str) -> String {
        let ca = self.tls.as_ref().map(|_| format!("TENDER_CA={}\n", self.inline_ca()));
        let ca = ca.unwrap_or_default();
        format!("NATS_URL={url}\nNATS_USER={nats_user}\nNATS_PASSWORD={password}\n{ca}")
    }

    /// Those of a login, which name a file of certificates too if it is given.
    pub fn env_text(&self, login: &Login, ca_file: Option<&Path>) -> Result<String> {
        let user = login.nats_user();
        // Programs take a person's NATS_USER for their name.
        let is_plain = login.kind.is_person() && self.old_password(&login.password).is_none();
        let name = if is_plain { user.clone() } else { self.nats_name(&user) };
        let mut text = self.credentials(&self.url(), &name, &login.password);
        if name != user {
            text += &format!("TENDER_USER={user}\n");
        }
        if let Some(file) = ca_file.filter(|_| self.tls.is_some()) {
            text += &format!("NATS_CA={}\n", shlex::try_quote(&file.to_string_lossy())?);
        }
        if matches!(login.kind, Kind::Admin | Kind::Server) {
            let admins = self.logins.values().filter(|it| it.kind == Kind::Admin);
            let admins = Vec::from_iter(admins.map(|admin| admin.name.as_str()));
            text += &format!("TENDER_ADMINS={}\n", admins.join(","));
        }
        Ok(text)
    }
}
