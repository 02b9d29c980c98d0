use std::ffi::CString;
use std::path::PathBuf;

use nix::unistd::{self, Gid, User};
use serde::{Deserialize, Serialize};

use crate::HostError;
use crate::error::During;

const ACTION: &str = "look up the Unix account";

/// A Unix account. Looking one up may ask a directory server, so the launcher never does.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    /// Every group, the primary one included.
    pub groups: Vec<u32>,
    pub home: PathBuf,
    pub shell: PathBuf,
}

impl Account {
    /// `None` means that this machine has no such account.
    pub fn by_name(name: &str) -> Result<Option<Self>, HostError> {
        let user = User::from_name(name).during(ACTION).map_err(|error| error.with_value(name))?;
        user.map(Self::with_groups).transpose()
    }

    pub fn by_uid(uid: u32) -> Result<Option<Self>, HostError> {
        User::from_uid(uid.into()).during(ACTION)?.map(Self::with_groups).transpose()
    }

    /// The account of this process. One with no passwd entry, as in a container, is named by its uid.
    pub fn current() -> Result<Self, HostError> {
        let uid = unistd::geteuid();
        if let Some(account) = Self::by_uid(uid.as_raw())? {
            return Ok(account);
        }
        Ok(Self {
            name: uid.to_string(),
            uid: uid.as_raw(),
            gid: unistd::getegid().as_raw(),
            groups: unistd::getgroups().during(ACTION)?.into_iter().map(Gid::as_raw).collect(),
            home: "/".into(),
            shell: "/bin/sh".into(),
        })
    }

    fn with_groups(user: User) -> Result<Self, HostError> {
        let name = CString::new(user.name.as_str()).during(ACTION)?;
        let groups = unistd::getgrouplist(&name, user.gid).map_err(|error| {
            HostError::os("list the account's groups", error).with_value(&user.name)
        })?;
        Ok(Self {
            name: user.name,
            uid: user.uid.as_raw(),
            gid: user.gid.as_raw(),
            groups: groups.into_iter().map(Gid::as_raw).collect(),
            home: user.dir,
            shell: user.shell,
        })
    }
}
