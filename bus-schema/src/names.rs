//! Validated names. NATS lets `.`, `*` and `>` into any subject, so only these types may form one.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;

use crate::limits::{MAX_ID_BYTES, MAX_NAME_BYTES, MAX_ROLE_DEPTH};
use crate::{ParseError, quote};

pub(crate) fn check_word(text: &str) -> Result<(), String> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'-';
    if (1..=MAX_NAME_BYTES).contains(&text.len()) && text.bytes().all(allowed) {
        return Ok(());
    }
    Err(format!("use 1 to {MAX_NAME_BYTES} letters, digits, `_` or `-`"))
}

fn check_role(text: &str) -> Result<(), String> {
    if text.split('/').count() > MAX_ROLE_DEPTH {
        return Err(format!("use at most {MAX_ROLE_DEPTH} parts"));
    }
    text.split('/').try_for_each(check_word).map_err(|rule| format!("between slashes, {rule}"))
}

fn check_id(text: &str) -> Result<(), String> {
    if (1..=MAX_ID_BYTES).contains(&text.len()) && !text.contains('\0') {
        return Ok(());
    }
    Err(format!("use 1 to {MAX_ID_BYTES} bytes of text, with no NUL"))
}

/// Most names are short enough to lie inline, so copying or comparing one fetches nothing.
macro_rules! name {
    ($(#[$doc:meta])* $name:ident, $what:literal, $check:ident) => {
        $(#[$doc])*
        #[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(SmolStr);

        impl $name {
            #[inline]
            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $name {
            type Err = ParseError;

            fn from_str(text: &str) -> Result<Self, ParseError> {
                $check(text)
                    .map(|()| Self(text.into()))
                    .map_err(|rule| ParseError(format!("{} is not a valid {}: {rule}", quote(text), $what)))
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&self.0, f)
            }
        }

        serde_as_text!($name => serialize_str(as_str));
    };
}

name!(
    /// A user, spelt as their NATS user is.
    UserName, "user name", check_word
);
name!(
    /// The name that a user gives to a framework.
    FrameworkName, "framework name", check_word
);
name!(
    /// An agent.
    AgentName, "agent name", check_word
);
name!(
    /// A place in the tree of roles, such as `research/vision`.
    RoleName, "role", check_role
);
name!(
    /// A framework's own name for a task.
    TaskId, "task id", check_id
);
name!(
    /// A framework's own name for a want.
    WantId, "want id", check_id
);

impl RoleName {
    pub fn parent(&self) -> Option<RoleName> {
        self.0.rsplit_once('/').map(|(parent, _)| Self(parent.into()))
    }

    /// Whether this is `other` or lies beneath it.
    pub fn is_within(&self, other: &RoleName) -> bool {
        self.0.strip_prefix(&*other.0).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }
}

impl UserName {
    /// The name for a Unix account. What a name cannot hold becomes `_`, as in `first_last`.
    pub fn of_account(account: &str) -> Result<Self, ParseError> {
        let plain = account.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
        plain[..plain.len().min(MAX_NAME_BYTES)].parse()
    }
}

/// A user's default role bears their name.
impl From<&UserName> for RoleName {
    fn from(user: &UserName) -> Self {
        Self(user.0.clone())
    }
}

/// A framework, cluster-wide. It prints as `<user>.<name>`, as in subjects.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FrameworkId {
    pub user: UserName,
    pub name: FrameworkName,
}

impl FrameworkId {
    const BATCH: (&str, &str) = ("_tender", "batch");

    pub fn new(user: UserName, name: FrameworkName) -> Self {
        Self { user, name }
    }

    /// The framework that runs jobs. It alone may launch tasks for other users.
    pub fn batch() -> Self {
        Self::new(UserName(Self::BATCH.0.into()), FrameworkName(Self::BATCH.1.into()))
    }

    pub fn is_batch(&self) -> bool {
        (self.user.as_str(), self.name.as_str()) == Self::BATCH
    }
}

impl FromStr for FrameworkId {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let (user, name) = text.split_once('.').unwrap_or((text, ""));
        Ok(Self::new(user.parse()?, name.parse()?))
    }
}

impl fmt::Display for FrameworkId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.user, self.name)
    }
}
