//! `tender user` and `tender whoami`.

mod access;
mod logins;
mod show;

use std::path::PathBuf;

use anyhow::Result;
use bus_schema::v1::SetUser;
use bus_schema::{RoleName, UserName};

pub use show::whoami;

use self::access::Access;
use super::list::Format;
use crate::cluster::setup::Kind;

#[derive(clap::Args)]
pub struct Args {
    /// The folder of `tender init` or `tender dev` [default: that of the cluster in use]
    #[arg(long, value_name = "D", global = true)]
    dir: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Make credentials for a person, a server or an agent, and print them
    Add {
        #[command(flatten)]
        who: Who,
        /// Make them an administrator
        #[arg(long, conflicts_with = "machine")]
        admin: bool,
        #[command(flatten)]
        settings: Settings,
    },
    /// Change a user; what is not named is kept
    Set {
        #[command(flatten)]
        who: Who,
        /// Whether they are an administrator
        #[arg(long, value_name = "true|false", conflicts_with = "machine")]
        admin: Option<bool>,
        #[command(flatten)]
        settings: Settings,
        /// Roles to close to them again
        #[arg(long, value_name = "ROLES", value_delimiter = ',', conflicts_with = "machine")]
        close: Vec<RoleName>,
        /// Replace the password, and print the new credentials
        #[arg(long)]
        new_password: bool,
        /// NAME is not listed yet, and has a login that was made by hand
        #[arg(long, conflicts_with = "machine")]
        new: bool,
    },
    /// Revoke credentials; a person's jobs are cancelled and their frameworks torn down
    Remove(Who),
    /// List people, with their roles and accounts
    List(Format),
}

#[derive(clap::Args)]
struct Who {
    #[arg(value_parser = name)]
    name: UserName,
    /// NAME is that of a server's credentials
    #[arg(long, group = "machine")]
    server: bool,
    /// NAME is an agent's
    #[arg(long, group = "machine")]
    agent: bool,
    /// NAME is a login node's
    #[arg(long, group = "machine")]
    login: bool,
}

impl Who {
    fn kind(&self) -> Kind {
        match self {
            Self { server: true, .. } => Kind::Server,
            Self { agent: true, .. } => Kind::Agent,
            Self { login: true, .. } => Kind::LoginNode,
            _ => Kind::User,
        }
    }
}

#[derive(clap::Args)]
#[group(conflicts_with = "machine")]
struct Settings {
    /// The role of jobs and frameworks that name none, or none for that of their own name
    #[arg(long, value_name = "ROLE")]
    role: Option<RoleName>,
    /// More roles that they may use, with all beneath them
    #[arg(long, value_name = "ROLES", value_delimiter = ',')]
    open: Vec<RoleName>,
    /// The Unix account of their tasks, or none for that of their own name
    #[arg(long, value_name = "ACCOUNT")]
    account: Option<String>,
}

impl Settings {
    fn change(self, name: &UserName, admin: Option<bool>) -> SetUser {
        let mut change = SetUser::new(name.clone());
        change.admin = admin;
        change.open = self.open;
        change.default_role =
            self.role.map(|it| if it.as_str() == "none" { name.into() } else { it });
        change.account = self.account.map(|it| if it == "none" { name.to_string() } else { it });
        change
    }
}

pub async fn run(Args { dir, command }: Args) -> Result<()> {
    let mut access = Access::find(dir).await?;
    match command {
        Command::Add { who, admin, settings } => {
            let kind = if admin { Kind::Admin } else { who.kind() };
            logins::add(&mut access, kind, settings.change(&who.name, Some(admin))).await
        }
        Command::Set { who, admin, settings, close, new_password, new } => {
            if who.kind().is_person() && !new {
                logins::require_listed(&access, &who.name).await?;
            }
            let mut change = settings.change(&who.name, admin);
            change.close = close;
            logins::set(&mut access, who.kind(), change, new_password).await
        }
        Command::Remove(who) => logins::remove(&mut access, who.kind(), &who.name).await,
        Command::List(format) => show::list(&access.client().await?, format).await,
    }
}

fn name(text: &str) -> Result<UserName> {
    text.parse().map_err(|error| match UserName::of_account(text) {
        Ok(user) => anyhow::anyhow!("{error}. The user of such an account is named {user}"),
        Err(_) => anyhow::anyhow!("{error}"),
    })
}
