//! Passes: the logins that a login node hands to its people, and who is given one.
//!
//! Each is for one person on one node, so that the node never sees a person's own password or an
//! administrator's rights in NATS, and so that its removal takes them all back.

use anyhow::{Result, bail, ensure};
use bus_schema::internal::Directory;
use bus_schema::{UserName, quote};
use serde::{Deserialize, Serialize};

use super::{Kind, State};

/// Whoever has an account of such a name is not thereby the cluster's first administrator.
const NOT_PEOPLE: [&str; 2] = ["root", "admin"];

#[derive(Clone, Serialize, Deserialize)]
pub struct Pass {
    pub user: UserName,
    pub node: UserName,
    pub account: String,
    /// Those that it was last seen in.
    pub groups: Vec<String>,
    pub password: String,
}

impl Pass {
    /// It is no user name, so clients take theirs from `TENDER_USER`.
    pub fn nats_user(&self) -> String {
        format!("{}@{}", self.user, self.node)
    }

    pub fn holds_in(&self, users: &Directory) -> bool {
        runs_as(users, &self.user, &self.account)
            && !is_lent_by_admin(users, &self.user, &self.account)
    }
}

/// The tasks of whoever else runs as it could ask for this user's pass.
fn is_lent_by_admin(users: &Directory, user: &UserName, account: &str) -> bool {
    users.is_admin(user) && users.users.keys().any(|it| it != user && runs_as(users, it, account))
}

fn runs_as(users: &Directory, user: &UserName, account: &str) -> bool {
    let settings = users.users.get(user);
    settings.is_some_and(|it| it.account.as_deref().unwrap_or(user.as_str()) == account)
}

impl State {
    /// Whether the operator lets this account in. An administrator needs no group.
    pub fn allows(&self, account: &str, groups: &[String]) -> Result<()> {
        let shown = quote(account);
        ensure!(
            !NOT_PEOPLE.contains(&account),
            "the account {shown} stands for no person: use your own, or administer the cluster as \
             root on its head node"
        );
        let allowed = || Vec::from_iter(self.groups.iter().cloned()).join(", ");
        ensure!(
            self.logins.get(account).is_some_and(|login| login.kind == Kind::Admin)
                || groups.iter().any(|group| self.groups.contains(group)),
            "the account {shown} is in no group that may use this cluster ({}): an administrator can \
             add it to one, or allow another with `tender init --group`",
            if self.groups.is_empty() { "there is none yet".into() } else { allowed() }
        );
        Ok(())
    }

    /// The user that an allowed account is, or that it is to become if `users` lacks the name.
    pub fn user_of(&self, account: &str, users: &Directory) -> Result<UserName> {
        let (name, shown) = (UserName::of_account(account)?, quote(account));
        // A removal while the cluster was down has taken only the login.
        let is_barred = self.barred.contains(account);
        let is_own = runs_as(users, &name, account) && !is_lent_by_admin(users, &name, account);
        if is_own && (!is_barred || self.logins.contains_key(name.as_str())) {
            return Ok(name);
        }
        let remedy = format!("an administrator can run `tender user add NAME --account {shown}`");
        ensure!(!is_barred, "{shown} was removed from the cluster: {remedy}");
        let sharers = Vec::from_iter(users.users.keys().filter(|it| runs_as(users, it, account)));
        match sharers[..] {
            [] => {}
            [only] if !users.is_admin(only) => return Ok(only.clone()),
            _ => bail!(
                "the tasks of an administrator or of several users run as {shown}, so it stands for \
                 none of them: use a password file"
            ),
        }
        ensure!(!users.removed.contains(&name), "{name} was removed from the cluster: {remedy}");
        ensure!(
            !users.users.contains_key(&name),
            "the user {name} has another account than {shown}: {remedy}"
        );
        let mut people = self.logins.values().filter(|login| login.kind.is_person());
        let is_lost = |it: &UserName| !users.users.contains_key(it) && !users.removed.contains(it);
        if let Some(lost) = people.find(|login| is_lost(&login.name)).map(|login| &login.name) {
            bail!(
                "no user is created while stored settings are missing: an administrator must run \
                 `tender user set {lost} --new`, or remove {lost}"
            );
        }
        Ok(name)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::Login;
    use super::*;

    #[test]
    fn an_account_is_only_ever_a_user_whose_tasks_run_as_it() {
        let mut users: Directory = serde_json::from_value(json!({"removed": ["gone"], "users": {
            "admin": {"admin": true}, "boss": {"admin": true, "account": "ops"},
            "ann": {"account": "asmith"}, "bob": {}, "guest": {"account": "bob"},
            "first_last": {"account": "first.last"}, "left": {}, "chief": {"admin": true}, "ci": {"account": "chief"},
            "x": {"account": "svc"}, "y": {"account": "svc"},
        }}))
        .unwrap();
        let mut state = State::new().unwrap();
        state.barred.insert("left".into());
        state.logins.insert("bob".into(), Login::new(Kind::User, "bob".parse().unwrap()).unwrap());
        for (account, user) in [
            ("asmith", "ann"),
            ("bob", "bob"),
            ("first.last", "first_last"),
            ("eve@lab.edu", "eve_lab_edu"),
        ] {
            assert_eq!(state.user_of(account, &users).unwrap().as_str(), user);
        }
        for account in
            ["ops", "boss", "ann", "first_last", "first@last", "svc", "gone", "chief", "left", ""]
        {
            assert!(state.user_of(account, &users).is_err(), "{account}");
        }
        users.users.clear();
        for account in ["bob", "new"] {
            assert!(state.user_of(account, &users).unwrap_err().to_string().contains("missing"));
        }
    }
}
