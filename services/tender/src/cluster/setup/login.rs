//! One credential.

use anyhow::{Result, anyhow};
use bus_schema::UserName;
use bus_schema::internal::{AGENT_LOGIN_PREFIX, SERVER_LOGIN_PREFIX};
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    User,
    Admin,
    Server,
    Agent,
}

impl Kind {
    pub fn is_person(self) -> bool {
        matches!(self, Self::User | Self::Admin)
    }

    pub fn folder(self) -> &'static str {
        match self {
            Self::User | Self::Admin => "users",
            Self::Server => "servers",
            Self::Agent => "agents",
        }
    }

    /// People, servers and agents have names of their own, which this keeps apart in NATS.
    pub fn nats_user(self, name: &UserName) -> String {
        match self {
            Self::User | Self::Admin => name.to_string(),
            Self::Server => format!("{SERVER_LOGIN_PREFIX}{name}"),
            Self::Agent => format!("{AGENT_LOGIN_PREFIX}{name}"),
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Login {
    pub kind: Kind,
    pub name: UserName,
    pub password: String,
}

impl Login {
    pub fn new(kind: Kind, name: UserName) -> Result<Self> {
        match kind {
            Kind::User | Kind::Admin => bus_schema::internal::check_user_name(&name)?,
            // Its dashboard speaks as this user.
            Kind::Server => drop(kind.nats_user(&name).parse::<UserName>()?),
            Kind::Agent => {}
        }
        Ok(Self { kind, name, password: new_password()? })
    }

    pub fn nats_user(&self) -> String {
        self.kind.nats_user(&self.name)
    }
}

pub fn new_password() -> Result<String> {
    let mut random = [0; 16];
    getrandom::fill(&mut random).map_err(|error| anyhow!("cannot make a password: {error}"))?;
    Ok(format!("{:032x}", u128::from_le_bytes(random)))
}
