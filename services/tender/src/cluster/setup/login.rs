//! One credential.

use std::path::PathBuf;

use anyhow::{Result, anyhow, bail};
use bus_schema::UserName;
use bus_schema::internal::{AGENT_LOGIN_PREFIX, SERVER_LOGIN_PREFIX};
use serde::{Deserialize, Serialize};

use super::{DEFAULT_DIR, NATS_HOSTS_LOGIN};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    User,
    Admin,
    Server,
    Agent,
    LoginNode,
    /// Only of a token: the NATS hosts share one login.
    NatsHost,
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
            Self::LoginNode => "login-nodes",
            Self::NatsHost => "nats",
        }
    }

    /// That of `tender user` for this kind.
    pub fn flag(self) -> &'static str {
        match self {
            Self::User | Self::Admin | Self::NatsHost => "",
            Self::Server => "--server",
            Self::Agent => "--agent",
            Self::LoginNode => "--login",
        }
    }

    /// The machine's own folder for a login of this kind, in which its unit looks.
    pub fn unit_folder(self, machine: &UserName) -> PathBuf {
        let name = if self == Self::Server { "default" } else { machine.as_str() };
        [DEFAULT_DIR, self.folder(), name].iter().collect()
    }

    /// People, servers and agents have names of their own, which this keeps apart in NATS.
    pub fn nats_user(self, name: &UserName) -> String {
        match self {
            Self::User | Self::Admin => name.to_string(),
            Self::Server => format!("{SERVER_LOGIN_PREFIX}{name}"),
            Self::Agent => format!("{AGENT_LOGIN_PREFIX}{name}"),
            Self::LoginNode => format!("_tender-login-{name}"),
            Self::NatsHost => NATS_HOSTS_LOGIN.into(),
        }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Login {
    pub kind: Kind,
    pub name: UserName,
    pub password: String,
    /// The id of the token by which this machine joined.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
}

impl Login {
    pub fn new(kind: Kind, name: UserName) -> Result<Self> {
        match kind {
            Kind::User | Kind::Admin => bus_schema::internal::check_user_name(&name)?,
            // Its dashboard speaks as this user.
            Kind::Server => drop(kind.nats_user(&name).parse::<UserName>()?),
            Kind::Agent | Kind::LoginNode => {}
            Kind::NatsHost => bail!("the token is for a NATS host"),
        }
        Ok(Self { kind, name, password: new_password()?, token: None })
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
