//! Adding, changing and removing users.

use super::{Directory, UserSettings, check_user_name};
use crate::codec::Encoding;
use crate::internal::Time;
use crate::limits::MAX_MESSAGE_BYTES;
use crate::v1::{Code, Problem, SetUser};
use crate::{UserName, quote};

const MAX_OPENED_ROLES: usize = 256;
const MAX_ACCOUNT_BYTES: usize = 256;
const MAX_REMOVED_KEPT: usize = 1000;
/// It travels as one message, and must have room for every removal.
const MAX_BYTES: usize = MAX_MESSAGE_BYTES / 8 * 7;

fn bad(message: String) -> Problem {
    Problem::new(Code::BadRequest, message)
}

fn check_account(account: &str) -> Result<(), Problem> {
    let is_odd = |c: char| c.is_control() || c.is_whitespace() || ":/".contains(c);
    if !(1..=MAX_ACCOUNT_BYTES).contains(&account.len()) || account.contains(is_odd) {
        return Err(bad(format!("{} cannot be the name of a Unix account", quote(account))));
    }
    Ok(())
}

impl Directory {
    /// A later one by the clock too, so that it outranks those of a store that was lost.
    pub fn successor(&self, now: Time) -> Self {
        Self { revision: self.revision.saturating_add(1).max(now.0), ..self.clone() }
    }

    pub fn with_user(&self, change: SetUser, now: Time) -> Result<Self, Problem> {
        let SetUser { name, admin, default_role, open, close, account } = change;
        check_user_name(&name)?;
        account.as_deref().map(check_account).transpose()?;
        let mut next = Self { enforced: true, ..self.successor(now) };
        next.removed.retain(|removed| *removed != name);
        let may_have_been_anothers = self.listed_only || self.removed.contains(&name);
        let since = Time(if may_have_been_anothers { next.revision } else { 0 });
        let new = UserSettings { since, ..UserSettings::default() };
        let settings = next.users.entry(name.clone()).or_insert(new);
        settings.admin = admin.unwrap_or(settings.admin);
        settings.default_role =
            default_role.or(settings.default_role.take()).filter(|it| it.as_str() != name.as_str());
        settings.account = account.or(settings.account.take()).filter(|it| it != name.as_str());
        settings.opened.extend(open);
        settings.opened.retain(|role| !close.iter().any(|closed| role.is_within(closed)));
        if settings.opened.len() > MAX_OPENED_ROLES {
            let message = format!(
                "at most {MAX_OPENED_ROLES} roles can be opened to a user: open one above them"
            );
            return Err(Problem::new(Code::TooLarge, message));
        }
        let roles = next.roles(&name);
        for closed in &close {
            if let Some(above) = roles.iter().find(|role| closed.is_within(role)) {
                return Err(bad(format!(
                    "role {closed} would stay open to {name}, who has {above} as their own role, \
                     their default role or an opened one: change that too"
                )));
            }
        }
        if Encoding::Json.encode(&next)?.len() > MAX_BYTES {
            let message = format!("the users' settings may have {MAX_BYTES} bytes: remove some");
            return Err(Problem::new(Code::TooLarge, message));
        }
        next.with_an_admin()
    }

    /// It may be repeated.
    pub fn without_user(&self, name: &UserName, now: Time) -> Result<Self, Problem> {
        check_user_name(name)?;
        let mut next = self.successor(now);
        // Or their account would come back from a login node, as a new user of its own name.
        let account = next.users.remove(name).and_then(|settings| settings.account);
        let alias = account.and_then(|account| UserName::of_account(&account).ok());
        let alias = alias.filter(|it| self.listed_only && !next.users.contains_key(it));
        for name in alias.into_iter().filter(|it| check_user_name(it).is_ok()).chain([name.clone()])
        {
            next.removed.retain(|removed| *removed != name);
            next.removed.push_back(name);
            if next.removed.len() > MAX_REMOVED_KEPT {
                next.removed.pop_front();
            }
        }
        next.with_an_admin()
    }

    fn with_an_admin(self) -> Result<Self, Problem> {
        if self.users.values().any(|settings| settings.admin) {
            return Ok(self);
        }
        Err(bad("that would leave the cluster with no administrator: first make one, with \
                 `tender user set NAME --admin true`"
            .into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(directory: &Directory, change: &str) -> Result<Directory, Problem> {
        directory.with_user(serde_json::from_str(change).unwrap(), Time(0))
    }

    fn with_boss() -> Directory {
        set(&Directory::default(), r#"{"name": "boss", "admin": true}"#).unwrap()
    }

    fn may_use(directory: &Directory, user: &str, role: &str) -> bool {
        directory.may_use(&user.parse().unwrap(), &role.parse().unwrap())
    }

    #[test]
    fn a_user_has_their_own_role_their_default_those_opened_and_all_beneath() {
        let change = r#"{"name": "ann", "default_role": "lab/a", "open": ["web"]}"#;
        let directory = set(&with_boss(), change).unwrap();
        for role in ["ann", "ann/x", "lab/a", "lab/a/b", "web/x"] {
            assert!(may_use(&directory, "ann", role), "{role}");
        }
        for role in ["anna", "lab", "lab/ab", "boss", "x/ann"] {
            assert!(!may_use(&directory, "ann", role), "{role}");
            assert!(
                may_use(&directory, "boss", role) && may_use(&Directory::default(), "ann", role)
            );
        }
        assert!(!may_use(&directory, "_tender-agent-a", "web"));
    }

    #[test]
    fn closing_a_role_never_leaves_it_open() {
        let directory = set(&with_boss(), r#"{"name": "ann", "open": ["lab/a", "web"]}"#).unwrap();
        let closed = set(&directory, r#"{"name": "ann", "close": ["lab"]}"#).unwrap();
        assert!(!may_use(&closed, "ann", "lab/a") && may_use(&closed, "ann", "web"));
        assert!(set(&directory, r#"{"name": "ann", "close": ["web/x"]}"#).is_err());
    }

    #[test]
    fn a_removal_also_bars_the_name_of_their_account_unless_that_is_anothers() {
        let listed = Directory { listed_only: true, ..with_boss() };
        for (account, removed) in [("a.smith", &["a_smith", "ann"][..]), ("boss", &["ann"])] {
            let with = set(&listed, &format!(r#"{{"name": "ann", "account": "{account}"}}"#));
            let without = with.unwrap().without_user(&"ann".parse().unwrap(), Time(0)).unwrap();
            assert_eq!(Vec::from_iter(without.removed.iter().map(UserName::as_str)), removed);
        }
    }

    #[test]
    fn an_administrator_always_remains() {
        assert!(set(&Directory::default(), r#"{"name": "ann"}"#).is_err());
        assert!(set(&with_boss(), r#"{"name": "boss", "admin": false}"#).is_err());
        assert!(with_boss().without_user(&"boss".parse().unwrap(), Time(0)).is_err());
    }

    #[test]
    fn reserved_names_and_impossible_accounts_are_refused() {
        assert!(set(&with_boss(), r#"{"name": "_tender-server-x"}"#).is_err());
        assert!(set(&with_boss(), r#"{"name": "ann", "account": ""}"#).is_err());
    }
}
