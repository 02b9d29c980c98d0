//! The stored list of users, and what each may do.

mod changes;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::Time;
use crate::v1::{Code, Identity, Problem, UserRow};
use crate::{FrameworkId, RoleName, UserName};

/// NATS lets servers hear this subject unless it confines the person of this name.
pub fn admin_subject(name: &UserName) -> String {
    format!("tender.internal.admin.{name}")
}

/// Names that begin so are Tender's own.
const RESERVED_PREFIX: &str = "_tender";
pub const SERVER_LOGIN_PREFIX: &str = "_tender-server-";
pub const AGENT_LOGIN_PREFIX: &str = "_tender-agent-";

/// NATS takes one password for each name, so that of the first rotation goes by `ann+1`.
pub fn with_generation(login: &str, generation: u32) -> String {
    if generation == 0 { login.into() } else { format!("{login}+{generation}") }
}

pub fn without_generation(nats_user: &str) -> &str {
    let parts = nats_user.rsplit_once('+').filter(|(_, number)| number.parse::<u32>().is_ok());
    parts.map_or(nats_user, |(login, _)| login)
}

pub fn check_user_name(name: &UserName) -> Result<(), Problem> {
    if name.as_str().starts_with(RESERVED_PREFIX) {
        let message =
            format!("names that begin with {RESERVED_PREFIX} are Tender's own: choose another");
        return Err(Problem::new(Code::BadRequest, message));
    }
    Ok(())
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct UserSettings {
    pub admin: bool,
    pub default_role: Option<RoleName>,
    pub opened: BTreeSet<RoleName>,
    pub account: Option<String>,
    /// When the name was given to this person, if someone else may have had it. Jobs and tasks bear it.
    pub since: Time,
}

/// The default is that of a cluster that was set up by hand, and keeps no users.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Directory {
    pub revision: u64,
    /// Until it is, anyone may use and change any role. Afterwards a name that is not listed is that of
    /// an ordinary user.
    pub enforced: bool,
    /// Tender made every login, and listed it first. So a name that is not listed has lost its
    /// settings, and is refused.
    pub listed_only: bool,
    pub users: BTreeMap<UserName, UserSettings>,
    /// Oldest first. They are refused even by way of a nats-server that still lets them in.
    pub removed: VecDeque<UserName>,
    /// As in [`Identity`].
    pub folder: Option<String>,
}

impl Directory {
    pub const KEY: &str = "users";

    pub fn is_admin(&self, user: &UserName) -> bool {
        self.users.get(user).is_some_and(|settings| settings.admin)
            || user.as_str().starts_with(SERVER_LOGIN_PREFIX)
            || *user == FrameworkId::batch().user
    }

    /// Whether they may use and change any role, and be answered in the default inbox.
    pub fn is_trusted(&self, user: &UserName) -> bool {
        !self.enforced || self.is_admin(user)
    }

    /// `action` completes "only an administrator may …".
    pub fn require_admin(&self, user: &UserName, action: &str) -> Result<(), Problem> {
        if self.is_trusted(user) {
            return Ok(());
        }
        let message = format!("{user} is not permitted to {action}: ask an administrator");
        Err(Problem::new(Code::NotPermitted, message))
    }

    /// As it holds for a request from inside a job of this user, who is then no administrator.
    #[must_use]
    pub fn in_job_of(self: &Arc<Self>, user: &UserName) -> Arc<Self> {
        let mut users = self.clone();
        if self.is_admin(user) {
            let changed = Arc::make_mut(&mut users);
            changed.enforced = true;
            changed.users.entry(user.clone()).or_default().admin = false;
        }
        users
    }

    pub fn require_present(&self, user: &UserName) -> Result<(), Problem> {
        if self.removed.contains(user) {
            let message =
                format!("{user} was removed from the cluster, and is not permitted to use it");
            return Err(Problem::new(Code::NotPermitted, message));
        }
        let is_own = user.as_str().starts_with(RESERVED_PREFIX) || self.is_admin(user);
        if self.listed_only && !is_own && !self.users.contains_key(user) {
            let message = format!(
                "{user} is not permitted, since the cluster has no settings for them. If its store \
                 was lost, an administrator must give them again with `tender user set {user} --new`"
            );
            return Err(Problem::new(Code::NotPermitted, message));
        }
        Ok(())
    }

    /// Whether anyone could have spoken as this user.
    pub fn is_only_claimed(&self, user: &UserName) -> bool {
        !self.enforced && !self.users.contains_key(user)
    }

    /// As [`UserSettings::since`].
    pub fn since(&self, user: &UserName) -> Time {
        self.users.get(user).map(|settings| settings.since).unwrap_or_default()
    }

    pub fn default_role(&self, user: &UserName) -> RoleName {
        let chosen = self.users.get(user).and_then(|settings| settings.default_role.clone());
        chosen.unwrap_or_else(|| user.into())
    }

    /// `None` stands for the account of their own name.
    pub fn account(&self, user: &UserName) -> Option<String> {
        self.users.get(user)?.account.clone()
    }

    fn roles(&self, user: &UserName) -> BTreeSet<RoleName> {
        let opened = self.users.get(user).into_iter().flat_map(|it| it.opened.iter().cloned());
        opened.chain([user.into(), self.default_role(user)]).collect()
    }

    pub fn may_use(&self, user: &UserName, role: &RoleName) -> bool {
        self.is_trusted(user) || self.roles(user).iter().any(|open| role.is_within(open))
    }

    pub fn require_role(&self, user: &UserName, role: &RoleName) -> Result<(), Problem> {
        if self.may_use(user, role) {
            return Ok(());
        }
        let message = format!(
            "{user} is not permitted to use role {role}: `tender whoami` lists their roles, and an \
             administrator can run `tender user set {user} --open {role}`"
        );
        Err(Problem::new(Code::NotPermitted, message))
    }

    pub fn row(&self, user: &UserName) -> UserRow {
        let account = self.account(user).unwrap_or_else(|| user.to_string());
        let mut row = UserRow::new(user.clone(), self.default_role(user), account);
        row.admin = self.is_admin(user);
        row.roles = self.roles(user).into_iter().collect();
        row
    }

    pub fn identity(&self, user: &UserName) -> Identity {
        let UserRow { name, default_role, account, admin, roles } = self.row(user);
        let (open, folder) = (!self.enforced && !admin, self.folder.clone().filter(|_| admin));
        Identity { name, default_role, account, admin, roles, open, folder }
    }

    /// All that an agent needs to know.
    pub fn for_agents(&self) -> Self {
        let known = |&UserSettings { admin, since, .. }| UserSettings {
            admin,
            since,
            ..UserSettings::default()
        };
        Self {
            revision: self.revision,
            enforced: self.enforced,
            listed_only: self.listed_only,
            users: self.users.iter().map(|(name, it)| (name.clone(), known(it))).collect(),
            removed: self.removed.clone(),
            folder: None,
        }
    }
}
