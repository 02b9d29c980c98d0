//! What a cluster's folder holds. Every other file is written from this, so a lost one can be had again.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bus_schema::UserName;
use serde::{Deserialize, Serialize};

use super::invites::{INVITE_PREFIX, Invite};
use super::tls::Authority;
use super::{Host, Kind, Login, Pass, STATE_FILE, new_password};

const FORMAT: u32 = 1;
/// By this the NATS hosts ask for changes of logins. It has the password of their routes.
pub const NATS_HOSTS_LOGIN: &str = "_tender-nats";

#[derive(Default, Serialize, Deserialize)]
pub struct State {
    format: u32,
    /// Set if this is the folder in which `tender dev` runs its nats-server.
    #[serde(default)]
    pub dev_admin: Option<UserName>,
    pub hosts: Vec<Host>,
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
}

/// What NATS lets a password do.
pub enum Rights<'a> {
    Login(&'a Login),
    Person(&'a UserName),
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

    /// Every NATS user, with its password.
    pub(super) fn nats_users(&self) -> impl Iterator<Item = (String, &str, Rights<'_>)> {
        let logins =
            self.logins.iter().map(|(user, it)| (user.clone(), &*it.password, Rights::Login(it)));
        let passes =
            self.passes.iter().map(|it| (it.nats_user(), &*it.password, Rights::Person(&it.user)));
        let invites =
            self.invites.iter().map(|(id, it)| (format!("{INVITE_PREFIX}{id}"), &*it.password));
        let hosts =
            self.dev_admin.is_none().then(|| (NATS_HOSTS_LOGIN.into(), &*self.route_password));
        let askers = invites.chain(hosts).map(|(user, word)| (user, word, Rights::OnlyAskKeeper));
        logins.chain(passes).chain(askers)
    }

    pub fn password_of(&self, nats_user: &str) -> Option<&str> {
        self.nats_users().find(|it| it.0 == nats_user).map(|it| it.1)
    }

    /// Those that a person has, or that a login node has handed out.
    pub fn revoke_passes(&mut self, login: &Login) {
        self.passes.retain(|pass| match login.kind {
            Kind::User | Kind::Admin => pass.user != login.name,
            Kind::LoginNode => pass.node != login.name,
            Kind::Server | Kind::Agent => true,
        });
    }

    pub(super) fn url_of(&self, host: &Host) -> String {
        format!("{}://{host}", if self.tls.is_some() { "tls" } else { "nats" })
    }

    pub fn url(&self) -> String {
        Vec::from_iter(self.hosts.iter().map(|host| self.url_of(host))).join(",")
    }

    /// The authority's certificate as one word of base64, or nothing without TLS.
    pub fn inline_ca(&self) -> String {
        let lines = self.tls.iter().flat_map(|authority| authority.certificate().lines());
        lines.filter(|line| !line.starts_with('-')).collect()
    }

    /// The lines of an `env` file that needs no other file.
    pub fn credentials(&self, url: &str, nats_user: &str, password: &str) -> String {
        let ca = self.tls.as_ref().map(|_| format!("TENDER_CA={}\n", self.inline_ca()));
        let ca = ca.unwrap_or_default();
        format!("NATS_URL={url}\nNATS_USER={nats_user}\nNATS_PASSWORD={password}\n{ca}")
    }
}
